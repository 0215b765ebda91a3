"""Estimate what a family of diffusions leaves open, from the largest model's residuals."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from sdebf_jax.data.increments import Increments
from sdebf_jax.inference.faults import explain
from sdebf_jax.inference.fitted_diffusion import FittedDiffusion
from sdebf_jax.inference.maximum import best_fit
from sdebf_jax.inference.reduction import Reduction, reduce
from sdebf_jax.inference.sigma.exponent import best_power
from sdebf_jax.inference.sigma.shrinkage import check_lengths, shrink
from sdebf_jax.inference.summary import Subsets
from sdebf_jax.model import diffusions
from sdebf_jax.model.drifts import Drift

MAX_ROUNDS = 50  # of fitting the drift and the diffusion in turn
# Moves of the exponent in one round, in standard errors: one that ends the rounds, and one that
# is still accepted after the last. A non-linear drift's maximum is found less precisely.
SETTLED_LINEAR, SETTLED_NON_LINEAR, ACCEPTED = 1e-6, 1e-2, 0.05
GAIN = 0.01  # nats in one round, below which individuals' sigmas have settled


def fit_family(
    increments: Increments,
    drifts: Sequence[Drift],
    largest: Subsets,
    diffusion: diffusions.Diffusion,
) -> tuple[FittedDiffusion, Reduction]:
    """Estimate what one family leaves open, and reduce the data under the result."""
    if diffusion.name == "column" and increments.panel.sigma is None:
        raise ValueError("This panel has no sigma column. Name one when reading it.")
    if diffusion.name == "individual":
        return _by_individual(increments, drifts, largest)
    if diffusion.power is None:
        return _with_power(increments, drifts, largest, diffusion.scale)
    start = FittedDiffusion(
        diffusion.name, diffusion.shape, diffusion.scale or 1.0, diffusion.power
    )
    return reduce_under(increments, drifts, largest, start, rescale=diffusion.scale is None)


def reduce_under(
    increments: Increments,
    drifts: Sequence[Drift],
    largest: Subsets,
    fitted: FittedDiffusion,
    rescale: bool,
) -> tuple[FittedDiffusion, Reduction]:
    """The statistics under `fitted`, after estimating its scale afresh if `rescale`."""
    reduction = reduce(increments, drifts, bool(largest.shifts.any()), fitted)
    if not rescale:
        return fitted, reduction
    factor = residual_scale(increments, reduction, largest)
    fitted = dataclasses.replace(fitted, scale=fitted.scale * factor, scale_estimated=True)
    return fitted, reduction.rescaled(factor)


def residual_scale(increments: Increments, reduction: Reduction, largest: Subsets) -> float:
    """The maximum likelihood factor on sigma."""
    # Start from the quadratic variation, so that a non-linear fit sees data of the right size.
    count, rough = increments.count, math.sqrt(reduction.totals.variation / increments.count)
    if rough == 0:
        raise ValueError("The state never changes, so there is nothing to analyse.")
    fit = best_fit(reduction.rescaled(rough), largest)
    unexplained = 1 - 2 * fit.log_likelihood / count
    if count <= fit.parameters or not unexplained > 1e-12:
        raise ValueError(
            f"The largest model fits these {count:,} increments exactly, so sigma cannot be "
            "estimated. Give sigma, or use fewer terms."
        )
    return rough * math.sqrt(unexplained)


def _with_power(
    increments: Increments, drifts: Sequence[Drift], largest: Subsets, scale: float | None
) -> tuple[FittedDiffusion, Reduction]:
    """The joint maximum over drift, scale and exponent, by maximising over each in turn."""
    if increments.panel.state.min(where=increments.used, initial=np.inf) <= 0:
        explain(increments, (), (), FittedDiffusion("power", diffusions.sqrt().shape))
    tolerance = SETTLED_LINEAR if all(drift.linear for drift in drifts) else SETTLED_NON_LINEAR
    found = best_power(increments, lambda block: block.dx / np.sqrt(block.dt), 0.0, None)
    for _ in range(MAX_ROUNDS):
        power = found.power
        fitted = FittedDiffusion("power", diffusions.power(power).shape, scale or 1.0, power)
        fitted, reduction = reduce_under(increments, drifts, largest, fitted, rescale=scale is None)
        found = best_power(increments, best_fit(reduction, largest).innovations, power, scale)
        if abs(found.power - power) <= tolerance * found.error:
            break
    if not abs(found.power - power) <= ACCEPTED * found.error:
        raise ValueError(
            "The exponent of the diffusion 'power' does not settle on these data. Use 'sqrt' or "
            "'proportional', or give the exponent: diffusions.power(exponent)."
        )
    return dataclasses.replace(fitted, power_error=found.error), reduction


def _by_individual(
    increments: Increments, drifts: Sequence[Drift], largest: Subsets
) -> tuple[FittedDiffusion, Reduction]:
    """Each individual's sigma and the drift, by fitting each in turn."""
    counts, flat = check_lengths(increments), diffusions.constant().shape
    fitted, reduction = reduce_under(
        increments, drifts, largest, FittedDiffusion("individual", flat), rescale=True
    )
    before = -math.inf
    for _ in range(MAX_ROUNDS):
        sigma, strength, value = shrink(
            increments, best_fit(reduction, largest).innovations, counts
        )
        scale = math.sqrt(counts @ sigma**2 / increments.count)
        factors = np.where(counts > 0, sigma / scale, 1.0)
        fitted = dataclasses.replace(
            fitted, scale=scale, factors=factors, shrinkage_increments=strength, marginal=value
        )
        reduction = reduce_under(increments, drifts, largest, fitted, rescale=False)[1]
        if value - before < GAIN:
            break
        before = value
    return fitted, reduction
