"""Checks of the residuals' order in time: momentum, longer memory, and a trend or a cycle."""

import math
from typing import NamedTuple

import numpy as np

from sdebf_jax.checks.remedies import allow
from sdebf_jax.checks.sample import CLEAR, FEWEST, Residuals
from sdebf_jax.checks.significance import chi_square_bound, normal_bound
from sdebf_jax.checks.verdict import Check, Thresholds, graded, skipped

AUTOCORRELATION = Thresholds(0.05, 0.15)
SHORT_AUTOCORRELATION = Thresholds(0.05, 0.5)  # where own rates take up most of what it does
MEMORY = Thresholds(0.1, 0.5)
CYCLE = Thresholds(0.05, 0.7)

SHORT = 20  # increments in a path, or typical steps in the span of time
LAGS = range(2, 25)
MOST_STEPS = 2**16  # in the span of time: finer cycles are not sought
CELLS = 8  # of the grid on which times are placed, in a typical step
FINE = 4  # frequencies that are tried for each that is independent
MANY_WAVES = 16  # independent ones, from which their median power measures the background


class Lagged(NamedTuple):
    """The products of residuals that are some steps apart."""

    total: float
    rho: float  # their correlation
    score: float  # the total in standard errors


def _lagged(data: Residuals, lag: int) -> Lagged | None:
    """The products of residuals `lag` steps apart, or None if there are too few pairs."""
    first = np.flatnonzero(data.rows[lag:] - data.rows[:-lag] == lag)
    before, after = data.z[first], data.z[first + lag]
    products = before * after
    if np.count_nonzero(products) < FEWEST:
        return None
    total = float(products.sum())
    # By this error, one jump that is undone at once is never significant. It is a heavy tail.
    error = math.sqrt(products @ products)
    return Lagged(total, total / math.sqrt((before @ before) * (after @ after)), total / error)


def autocorrelation(data: Residuals) -> Check:
    """The correlation of neighbouring residuals."""
    if (found := _lagged(data, 1)) is None:
        return skipped("autocorrelation", "Too few increments follow one another.")
    rho, significant = found.rho, abs(found.score) > normal_bound()
    finding, size = f"Neighbouring residuals have correlation {rho:z.2f}.", abs(rho)
    if rho >= 0:
        remedy = (
            "The state has momentum or was smoothed, or a slow covariate is missing, and each "
            "inflates the evidence. Use the raw readings, thin them, or add the covariate."
        )
    elif data.allows("error"):
        remedy = (
            "The model's measurement error does not explain that. Look for false readings, or for "
            "an error whose size varies, which a transformed state may even out."
        )
    else:
        if significant and _sensor_explains_reversion(data, -found.total):
            finding += " That alone would give most of the fitted mean reversion."
            size = math.inf
        remedy = "Sensor noise or rounding does that, and passes for mean reversion"
        if size >= AUTOCORRELATION.fail:
            remedy += ": the model does not apply at this time step"
        remedy += f". {allow(data, 'use --measurement-error auto')}"
    short = data.allows("rate") and len(data.z) < SHORT * len(data.starts)
    limits = SHORT_AUTOCORRELATION if short else AUTOCORRELATION
    return graded("autocorrelation", rho, limits, significant, finding, remedy, size)


def _sensor_explains_reversion(data: Residuals, anticorrelation: float) -> bool:
    """Whether -sum z_t z_(t+1), the `anticorrelation`, is over half of the pull to the mean.

    A sensor's error of variance v lowers both sum dx_t dx_(t+1) and sum x dx by v an increment.
    """
    block, rate = data.block, data.rate_steps.values
    weights = (data.unit / block.dt) ** 2
    spread = weights * (block.x - np.average(block.x, weights=weights)) ** 2
    pull, error = -rate @ spread, math.sqrt(spread.sum())
    return bool(pull * math.sqrt(data.weight) > CLEAR * error and anticorrelation > pull / 2)


def memory(data: Residuals) -> Check:
    """The largest correlation of residuals that are more than one step apart."""
    if autocorrelation(data).raised:
        return skipped("memory", "Neighbouring residuals are already correlated.")
    found = {lag: one for lag in LAGS if (one := _lagged(data, lag))}
    if not found:
        return skipped("memory", "The paths are too short.")
    bound = chi_square_bound(1, len(found))
    significant, size, lag = max(
        (one.score**2 > bound, abs(one.rho), k) for k, one in found.items()
    )
    finding = f"Residuals {lag} steps apart have correlation {found[lag].rho:z.2f}."
    remedy = (
        "The state remembers more than its last value, as with a cycle or a delay. "
        "Add what drives that as a covariate."
    )
    return graded("memory", found[lag].rho, MEMORY, significant, finding, remedy, size)


def cycle(data: Residuals) -> Check:
    """The residuals' correlation with the wave in time that fits them best, for all individuals.

    This is the peak of a least squares periodogram. A wave longer than the data is a trend.
    """
    time = data.increments.panel.time[data.rows]
    if not (span := float(np.ptp(time))):
        return skipped("cycle", "Every increment starts at the same time.")
    steps = math.ceil(min(span / np.median(data.block.dt), MOST_STEPS))
    cells = np.rint((time - time.min()) * (CELLS * steps / span)).astype(int)
    waves = np.arange(1, FINE * steps // 2 + 1)  # wave k has the period FINE span / k
    power = _periodogram(cells, data.unit, data.z, FINE * CELLS * steps, waves)
    # Shared shocks and momentum raise many waves at once, and have their own checks.
    background = np.median(power) / math.log(4) if steps >= 2 * MANY_WAVES else 1.0
    rho = max(found.rho, 0) if (found := _lagged(data, 1)) else 0
    background = max(background, (1 + rho) / max(1 - rho, 1e-9))
    significant = power.max() > background * chi_square_bound(2, steps)
    size, period = math.sqrt(power.max() / len(time)), FINE * span / waves[power.argmax()]
    if period > span or steps < SHORT:  # a few times cannot tell a cycle from a bend
        what, cure = "a trend in time", "Put t in the drift's formula, or add time as a covariate"
    else:
        what = f"a cycle of period about {float(f'{period:.3g}'):g}"
        what += f" {unit}" if (unit := data.increments.panel.time_unit) else ""
        cure = "Add its sine and cosine, or what drives it, as covariates"
    finding = f"The residuals have correlation {size:.2f} with {what}."
    remedy = f"The drift misses it, which biases the rate. {cure}."
    return graded("cycle", size, CYCLE, significant, finding, remedy)


def _periodogram(
    cells: np.ndarray, unit: np.ndarray, z: np.ndarray, length: int, waves: np.ndarray
) -> np.ndarray:
    """(waves,): the sum of squares of z (m,) that each wave in the drift explains.

    The regressors are `unit` (m,) times the cosine and the sine of 2 pi wave cell / length, less
    their parts along `unit`. For independent standard normals z, each sum is chi-square on 2.
    """
    unit = unit / np.linalg.norm(unit)
    sums = np.fft.rfft(np.bincount(cells, unit * (z - unit * (unit @ z))), length)[waves]
    window = np.fft.rfft(np.bincount(cells, unit**2), length)
    # For the centred wave e, these are the means of |e|^2 and of e^2. They give its two axes.
    whole, square = 1 - np.abs(window[waves]) ** 2, window[2 * waves] - window[waves] ** 2
    turned = sums * np.exp(-0.5j * np.angle(square))
    major, minor = (np.maximum((whole + sign * np.abs(square)) / 2, 1e-9) for sign in (1, -1))
    return turned.real**2 / major + turned.imag**2 / minor
