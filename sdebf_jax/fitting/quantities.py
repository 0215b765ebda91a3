"""The rate, level, half-life and sigma of a plain model, each with its 95% interval.

At covariates g, a linear drift is pull(g) - rate(g) (x - c), where c is a typical state. So its
level is c + pull / rate. Both pull and rate are affine in g. Everything here is NumPy, so nothing
is compiled.
"""

import math

import numpy as np
from scipy import special

from sdebf_jax.inference.estimates import Estimate, half_life, ratio
from sdebf_jax.inference.fitted import Fitted, Quantity
from sdebf_jax.inference.prepared import Prepared
from sdebf_jax.inference.summary import Summary

UPPER = 0.975  # the upper end of a 95% interval
PILOT = 4096  # states from which the mean of log x is taken


def quantities(prepared: Prepared, fitted: Fitted) -> dict[str, Estimate]:
    """What the JSON holds under "estimates", for one model at its maximum."""
    count, noise, drift = prepared.increments.count, prepared.noise, fitted.summary.drift
    freedom, reach = math.inf, float(special.ndtri(UPPER))
    if noise.scale_estimated:  # Student's interval, with the unbiased variance
        freedom = max(count - prepared.reduction.fullest().parameters, 1)
        reach = float(special.stdtrit(freedom, UPPER)) * math.sqrt(count / freedom)
    found = _of_line(fitted, reach) if drift.polynomial and drift.size == 2 else {}
    return found | _sigma(prepared, freedom)


def _of_line(fitted: Fitted, reach: float) -> dict[str, Estimate]:
    """The rate, level and half-life at the covariates' means, and what moves the level."""
    summary, subset = fitted.summary, fitted.regression.subset
    centre, unit = summary.basis.mixing[:, 1]  # the basis is psi = (1, (x - centre) / unit)

    def pull(columns: np.ndarray) -> Quantity:
        return fitted.weight(np.array([1.0, 0.0]), columns)

    def rate(columns: np.ndarray) -> Quantity:
        return fitted.weight(np.array([0.0, -1 / unit]), columns)

    def quotient(top: Quantity, bottom: Quantity) -> Estimate:
        gradients = np.array([top.gradient, bottom.gradient])
        covariance = gradients @ fitted.covariance @ gradients.T
        found = ratio(np.array([top.value, bottom.value]), covariance, reach)
        lost = math.isnan(fitted.error(top) + fitted.error(bottom))
        return Estimate(found.value, math.nan, math.nan) if lost else found

    means, *units = np.eye(1 + len(summary.names))
    value, margin = rate(means).value, reach * fitted.error(rate(means))
    found = {"rate": Estimate(value, value - margin, value + margin)}
    found["level"] = Estimate(*(float(centre) + end for end in quotient(pull(means), rate(means))))
    found["half_life"] = half_life(found["rate"])
    if not subset.shifts.any():  # multipliers alone leave the level where it is
        return found
    for j in np.flatnonzero(subset.multipliers | subset.shifts).tolist():
        # level(end) - level(start) = (pull(step) - rate(step) pull / rate (start)) / rate(end).
        # With start = end that is the slope, and for an indicator it is the change from 0 to 1.
        step, start, end = units[j] / summary.scale[j], means, means
        if lines := _indicators(summary, j):
            start = means - sum(units[k] * summary.centre[k] / summary.scale[k] for k in lines)
            end = start + step
        offset = pull(start).over(rate(start))
        found[f"level:{summary.names[j]}"] = quotient(
            pull(step).minus(rate(step).times(offset)), rate(end)
        )
    return found


def _indicators(summary: Summary, j: int) -> tuple[int, ...]:
    """The columns of the category that column j belongs to. One of 0s and 1s is its own."""
    mean, variance = summary.centre[j], summary.scale[j] ** 2
    own = (j,) if math.isclose(variance, mean * (1 - mean), rel_tol=1e-9) else ()
    return next((lines for lines in summary.categories if j in lines), own)


def _sigma(prepared: Prepared, freedom: float) -> dict[str, Estimate]:
    """The diffusion's constant factor, unless the panel's own sigma varies.

    An estimate s from n increments has n s^2 / sigma^2 ~ chi-square on `freedom` degrees.
    """
    noise, increments = prepared.noise, prepared.increments
    scale, count = float(noise.scale), float(increments.count)
    if noise.family == "column" and (column := increments.panel.sigma) is not None:
        first = float(column[increments.used.argmax()])
        if np.any(column != first, where=increments.used):
            return {}
        scale *= first
    if not noise.scale_estimated:
        return {"sigma": Estimate(scale, scale, scale)}
    if noise.factors is not None:  # unequal sigmas leave fewer degrees (Satterthwaite)
        variances = noise.factors[increments.active] ** 2
        share = np.mean(variances) ** 2 / np.mean(variances**2)
        count, freedom = count * share, freedom * share
    margins = np.abs(np.log(count / special.chdtri(freedom, [1 - UPPER, UPPER]))) / 2
    if noise.power_error is not None:  # the data fix scale x^power at the mean of log x
        lever = np.mean(np.log(increments.sample(PILOT).x))
        margins = np.hypot(margins, special.ndtri(UPPER) * noise.power_error * lever)
    return {"sigma": Estimate(scale, scale / math.exp(margins[0]), scale * math.exp(margins[1]))}
