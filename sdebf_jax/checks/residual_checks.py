"""Checks of a model's residuals.

A check is raised when its effect is large enough to matter, and also too large to be chance.
The first condition keeps clean data quiet at a large n, and the second at a small one.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from sdebf_jax.checks.excerpt import ramps
from sdebf_jax.checks.sample import RateSteps, ResidualSample, inverse_root
from sdebf_jax.checks.significance import (
    FALSE_ALARM,
    chi_square_bound,
    normal_bound,
    weighted_bound,
)
from sdebf_jax.checks.verdict import Check, skipped


class Thresholds(NamedTuple):
    """The sizes at which an effect is a caution, and a failure."""

    caution: float
    fail: float


AUTOCORRELATION = Thresholds(0.05, 0.15)
KURTOSIS = Thresholds(1.0, 20.0)
SPREAD_RATIO = Thresholds(1.25, 2.5)
SIGMA_RATIO = Thresholds(1.1, 1.5)
RATE_STEP = Thresholds(0.25, 0.5)
ERROR_RATIO = Thresholds(1.3, 3.0)
OWN_LEVEL = Thresholds(0.2, 0.5)
SIGMA_VARIATION = Thresholds(0.15, 0.6)

FEWEST = 10  # increments, or pairs of them, in anything that is compared
CLEAR = 3.0  # standard errors, at which an estimated rate is taken to be real
SURE_RATE_STEP = 0.1  # what a rate times the step must pass by that many
JUMP = 5.0  # standard deviations
JUMP_SHARE = 0.25  # of the variance, without which heavy tails are only a caution
NOTABLE_JUMP_SHARE = 0.1
SENTINEL_JUMPS = 4  # that must touch one state, and carry JUMP_SHARE of the large steps' variance
UNEVEN_STEPS = 1.5  # the longest over the shortest
QUANTILE_POINTS = 2048


def _graded(
    code: str,
    value: float,
    thresholds: Thresholds,
    significant: object,
    finding: str,
    remedy: str,
    size: float | None = None,
) -> Check:
    """The check of an effect `value`, which is judged by `size` if that is given."""
    size = value if size is None else size
    if not size >= thresholds.caution:
        return Check(code, "ok", float(value), finding)
    if not significant:
        return Check(code, "ok", float(value), f"{finding} That may be chance.")
    return Check(
        code, "fail" if size >= thresholds.fail else "caution", float(value), finding, remedy
    )


def autocorrelation(data: ResidualSample) -> Check:
    """The correlation of neighbouring residuals."""
    followed = np.flatnonzero(np.diff(data.rows) == 1)
    before, after = data.z[followed], data.z[followed + 1]
    products = before * after
    if np.count_nonzero(products) < FEWEST:
        return skipped("autocorrelation", "Too few increments follow one another.")
    total = products.sum()
    rho = total / math.sqrt((before @ before) * (after @ after))
    # One jump that is undone at once makes the whole sum, and is the next check's business.
    significant = abs(total) > normal_bound() * math.sqrt(products @ products)
    finding, size = f"Neighbouring residuals have correlation {rho:z.2f}.", abs(rho)
    if rho >= 0:
        remedy = (
            "The state has momentum or was smoothed, or a slow covariate is missing, and each "
            "inflates the evidence. Use the raw readings, thin them, or add the covariate."
        )
    else:
        if significant and _sensor_explains_reversion(data, -total):
            finding += " That alone would give most of the fitted mean reversion."
            size = math.inf
        remedy = "Sensor noise or rounding does that, and passes for mean reversion"
        if size >= AUTOCORRELATION.fail:
            remedy += ": the model does not apply at this time step"
        remedy += ". Keep only every k-th reading."
    return _graded("autocorrelation", rho, AUTOCORRELATION, significant, finding, remedy, size)


def _sensor_explains_reversion(data: ResidualSample, anticorrelation: float) -> bool:
    """Whether -sum z_t z_(t+1), the `anticorrelation`, is over half of the pull to the mean.

    A sensor's error of variance v lowers both sum dx_t dx_(t+1) and sum x dx by v an increment.
    """
    block, rate = data.block, data.rate_steps.values
    weights = 1 / ((data.sigma * data.size) ** 2 * block.dt)
    spread = weights * (block.x - np.average(block.x, weights=weights)) ** 2
    pull, error = -rate @ spread, math.sqrt(spread.sum())
    return bool(pull * math.sqrt(data.weight) > CLEAR * error and anticorrelation > pull / 2)


def tails(data: ResidualSample) -> Check:
    """The excess kurtosis, and the share of the variance that jumps carry."""
    count, (extreme_z, _) = len(data.z), data.at_extremes
    rows, z = np.append(data.rows, data.extremes), np.append(data.z, extreme_z)
    weights = np.append(np.full(count, data.weight), np.ones(len(extreme_z)))
    squares = z**2 / np.average(z**2, weights=weights)
    excess = np.average(squares**2, weights=weights) - 3
    # The kurtosis of a small normal sample is skewed; the last factor follows its 99.9% point.
    significant = excess > 3.3 * math.sqrt(24 / count) * (1 + 5 / math.sqrt(count))
    finding = f"The residuals have excess kurtosis {excess:z.1f}."
    share = np.average(squares * (squares > JUMP**2), weights=weights)
    if significant and excess >= KURTOSIS.caution:
        where = data.increments.describe(int(rows[squares.argmax()]))
        largest = f"{math.sqrt(squares.max()):.1f} standard deviations"
        finding += f" The largest, of {largest}, is the step from {where}."
        if share >= NOTABLE_JUMP_SHARE:
            finding += f" Jumps carry {share:.0%} of the variance."
    remedy = f"Mark any false readings as missing. {_other_diffusion(data)}"
    if (value := _repeated_end(data, rows, squares)) is not None:
        remedy = (
            f"Many jumps are to or from exactly {value:.12g}. If that stands for no reading, "
            f'declare it: --missing "{data.increments.panel.state_name}={value:.12g}".'
        )
    size = excess if share >= JUMP_SHARE else min(excess, KURTOSIS.caution)
    return _graded("heavy_tails", excess, KURTOSIS, significant, finding, remedy, size)


def _repeated_end(data: ResidualSample, rows: np.ndarray, squares: np.ndarray) -> float | None:
    """An extreme state at which many of the large steps begin or end: a likely sentinel."""
    large = squares > (JUMP - 1) ** 2
    ends = data.increments.panel.state[np.array([rows[large], rows[large] + 1])]
    for value in (ends.min(), ends.max()) if large.any() else ():
        touching = (ends == value).any(axis=0)
        share = squares[large] @ touching / squares[large].sum()
        if touching.sum() >= SENTINEL_JUMPS and share >= JUMP_SHARE:
            return float(value)
    return None


def _other_diffusion(data: ResidualSample) -> str:
    if data.prepared.noise.comparison is not None:
        return "Try a transformed state."
    return "Try the diffusion 'auto', or transform the state."


def variance(data: ResidualSample) -> Check:
    """How the residuals' spread differs between low, middle and high values of each column."""
    block, squares = data.block, data.z**2
    columns = [("the state", block.x), *zip(map(repr, data.increments.names), block.g, strict=True)]
    if block.dt.max() > UNEVEN_STEPS * block.dt.min():
        columns.append(("the length of the step", block.dt))
    kurtosis, found = max(float(np.mean(np.square(squares))), 3.0), []
    for name, values in columns:
        thinned = values[:: len(values) // QUANTILE_POINTS | 1]  # an odd stride
        edges = [*np.quantile(thinned, [0.2, 0.8]), thinned.mean()]
        bins = np.sum([values > edge for edge in edges], axis=0, dtype=np.uint8)
        counts, sums = np.bincount(bins), np.bincount(bins, squares)
        counts, sums = counts[counts >= FEWEST], sums[counts >= FEWEST]
        if len(counts) < 2:
            continue
        logs = np.log(np.maximum(sums / counts, 1e-12))
        # Bartlett's statistic, with Box's allowance for the kurtosis.
        statistic = counts @ (math.log(max(sums.sum() / counts.sum(), 1e-12)) - logs)
        bound = chi_square_bound(len(counts) - 1, len(columns)) * (kurtosis - 1) / 2
        found.append((statistic > bound, math.exp(np.ptp(logs) / 2), name))
    if not found:
        return skipped("variance", "Too few increments to compare their spreads.")
    significant, ratio, name = max(found)
    finding = f"The residuals' spread changes with {name}, by a factor of {ratio:.2f}."
    remedy = {
        "the state": _other_diffusion(data),
        "the length of the step": (
            "Variance should grow in proportion to the step. Look for sensor noise on the short "
            "steps, or leave out the long ones with a smaller max gap."
        ),
    }.get(name, "Give a sigma column that follows it, or analyse its levels apart.")
    return _graded("variance", ratio, SPREAD_RATIO, significant, finding, remedy)


def given_sigma(data: ResidualSample) -> Check:
    """The residuals' size against a sigma that was given. It needs no sample."""
    fit = data.fitted
    if data.prepared.noise.scale_estimated:
        return skipped("sigma", "Sigma is estimated.")
    freedom = data.increments.count - fit.parameters
    squares = max(data.prepared.reduction.totals.variation - 2 * fit.log_likelihood, 0)
    ratio, below = math.sqrt(squares / freedom), special.chdtr(freedom, squares)
    significant = min(below, 1 - below) < FALSE_ALARM / 2
    finding = f"The residuals are {ratio:.3g} times as large as the given sigma implies."
    remedy = (
        f"That {'overstates' if ratio > 1 else 'understates'} every evidence. Check sigma's "
        "units, which are the state's per square root of time, or let it be estimated."
    )
    size = max(ratio, 1 / max(ratio, 1e-12))
    return _graded("sigma", ratio, SIGMA_RATIO, significant, finding, remedy, size)


def sampling(data: ResidualSample) -> Check:
    """The mean of |d drift / dx| dt, for the fitted drift and for a cubic that may fit better."""
    found = []
    for rate, error in (data.rate_steps, _cubic_rate_steps(data)):
        size = float(np.mean(np.abs(rate)))
        found.append((size - CLEAR * error > SURE_RATE_STEP, size))
    significant, size = max(found) if any(flag for flag, _ in found) else found[0]
    finding = f"The drift's rate times the time step is {size:.2g}."
    remedy = (
        "The sampling is too sparse for a likelihood that holds the drift still over each step: "
        f"rates are off by roughly {min(size / 2, 1):.0%}, and the drift's shape is distorted. "
        "Observe more often."
    )
    return _graded("coarse_sampling", size, RATE_STEP, significant, finding, remedy)


def _cubic_rate_steps(data: ResidualSample) -> RateSteps:
    """Those of a cubic in the state, with a sandwich error that allows for any variance."""
    block, spread = data.block, data.block.x.std()
    if not spread:
        return RateSteps(np.zeros(1), 0.0)
    u, ones = (block.x - block.x.mean()) / spread, np.ones(len(block.x))
    unit = np.sqrt(block.dt) / data.sigma
    design, moves = np.array([ones, u, u**2, u**2 * u]) * unit, block.dx / block.dt * unit
    root = inverse_root(design @ design.T)
    design = root.T @ design
    coefficients = design @ moves
    scores = design * (moves - coefficients @ design)
    slopes = root[1:].T @ np.array([ones, 2 * u, 3 * u**2]) * (block.dt / spread)
    variance = np.sum((scores @ scores.T) * (slopes @ slopes.T)) / len(u)
    return RateSteps(coefficients @ slopes, math.sqrt(variance * len(u) / (len(u) - 4)))


def individual_drifts(data: ResidualSample) -> Check:
    """Standard errors clustered by individual, as a multiple of the model's."""
    if len(data.starts) < 2 or not data.root.size:
        return skipped("individual_drifts", "This needs two individuals and a fitted drift.")
    # Each line is how one coefficient's estimate responds to the residuals, scaled to unit length.
    names, contrasts = data.fitted.contrasts()
    responses = contrasts @ data.root @ data.root.T @ data.design
    lengths = np.linalg.norm(responses, axis=1, keepdims=True)
    responses /= np.where(lengths > 0, lengths, np.inf)
    scatter = np.sum(data.by_individual(responses * data.z) ** 2, axis=1)
    shares = data.by_individual(responses**2)
    significant = scatter > weighted_bound(shares, len(shares))
    # The excess grows with the length of a path, of which only a part may have been read.
    read = data.block.individual[data.starts]
    rows = int(np.sum(np.diff(data.increments.panel.offsets)[read] - 1))
    whole = max(rows * data.increments.count / len(data.increments.used) / len(data.z), 1)
    ratios = np.sqrt(np.where(significant, 1 + (scatter - 1) * whole, scatter))
    worst = int(np.argmax(ratios * significant if significant.any() else ratios))
    finding = (
        f"Clustered by individual, the standard error of {names[worst]} is "
        f"{ratios[worst]:.1f} times the model's."
    )
    remedy = (
        "Individuals differ, which inflates the evidence. Add covariates that describe them, and "
        "look at the ranking's stability."
    )
    return _graded(
        "individual_drifts", ratios[worst], ERROR_RATIO, significant[worst], finding, remedy
    )


def individual_levels(data: ResidualSample) -> Check:
    """The share of the mean reversion that is towards each individual's own past mean.

    Pooling individuals whose levels differ biases the rate, and can leave clustered errors as they
    were. The past mean is known before each step, so under the model it predicts nothing.
    """
    block, counts = data.block, data.lengths
    if len(counts) < 5 or len(data.z) < 3 * len(counts):
        return skipped("individual_levels", "This needs five individuals with a few increments.")
    x, unit = block.x - block.x.mean(), np.sqrt(block.dt) / (data.sigma * data.size)
    sums = np.cumsum(x)
    past = (sums - np.repeat((sums - x)[data.starts], counts)) / (ramps(counts) + 1)
    others, pull = np.vstack([data.design, unit, x * unit]), (past - x) * unit
    root = inverse_root(others @ others.T)
    pull -= (root @ (root.T @ (others @ pull))) @ others
    if not pull.any():
        return skipped("individual_levels", "The states do not move.")
    products = pull * data.z
    # Like a unit-root statistic, this one is biased upward by about 1 / sqrt(individuals).
    bound = normal_bound() + 2 / math.sqrt(len(counts))
    significant = products.sum() > bound * math.sqrt(products @ products)
    own = max(float(products.sum() / (pull @ pull)), 0.0)
    # A pull too slow to act within the length of a path has no effect.
    pooled = max(
        abs(float(np.mean(data.rate_steps.values / block.dt))),
        len(counts) / float(block.dt.sum()) / data.weight,
    )
    share = own / (own + pooled)
    finding = f"About {share:.0%} of the mean reversion is to each individual's own level."
    remedy = (
        "A common level makes the rate too low. Subtract each individual's baseline, or add "
        "covariates that explain it as shifts."
    )
    return _graded("individual_levels", share, OWN_LEVEL, significant, finding, remedy)


def individual_sigmas(data: ResidualSample) -> Check:
    """The coefficient of variation of sigma between individuals, less what chance gives."""
    counts = data.lengths
    if len(counts) < 2 or len(data.z) < 2 * len(counts):
        return skipped("individual_sigmas", "This needs two individuals with a few increments.")
    squares = data.z**2
    means = data.by_individual(squares) / counts
    between = counts @ (means - 1) ** 2 / (len(counts) - 1)
    within = max(
        np.sum((squares - np.repeat(means, counts)) ** 2) / (len(squares) - len(counts)), 2
    )
    excess = max(float(between - within), 0.0) * len(counts) / len(squares)
    variation = math.sqrt(math.expm1(math.log1p(excess) / 4))  # as if sigma were log-normal
    # Mean squares of few increments have heavy tails, which leave fewer degrees of freedom.
    freedom = (len(counts) - 1) / (1 + 6 * np.mean(1 / counts))
    significant = between / within > chi_square_bound(freedom) / freedom
    finding = f"Sigma varies between individuals by about {variation:.0%}."
    remedy = "Noisy individuals get too much weight. Use the diffusion 'individual'."
    return _graded("individual_sigmas", variation, SIGMA_VARIATION, significant, finding, remedy)


def dependence(data: ResidualSample) -> Check:
    """The correlation between different individuals' residuals at the same time."""
    if len(data.starts) < 2:
        return skipped("dependence", "This needs two individuals.")
    _, moment, counts = np.unique(
        data.increments.panel.time[data.rows], return_inverse=True, return_counts=True
    )
    shared = counts > 1
    if shared.sum() < 2:
        return skipped("dependence", "The individuals are not observed at the same times.")
    sums, squares = np.bincount(moment, data.z)[shared], np.bincount(moment, data.z**2)[shared]
    counts = counts[shared]
    if not squares.any():
        return skipped("dependence", "The residuals at shared times are all zero.")
    rho = (sums @ sums - squares.sum()) / (squares @ (counts - 1))
    significant = sums @ sums / squares.sum() > weighted_bound(squares / squares.sum())
    together = counts @ counts / counts.sum() * data.increments.individuals / len(data.starts)
    ratio = math.sqrt(1 + max(rho, 0) * (together - 1))
    finding = f"Individuals' residuals at the same time have correlation {rho:z.3f}."
    remedy = (
        f"They share shocks or a trend in time, so errors can be {ratio:.1f} times the model's, "
        "most of all for a covariate that they share. Add what drives them as a covariate, or "
        "subtract the common part from the state."
    )
    return _graded("dependence", rho, ERROR_RATIO, significant, finding, remedy, ratio)


CHECKS = {
    "autocorrelation": autocorrelation,
    "heavy_tails": tails,
    "variance": variance,
    "sigma": given_sigma,
    "coarse_sampling": sampling,
    "individual_drifts": individual_drifts,
    "individual_levels": individual_levels,
    "individual_sigmas": individual_sigmas,
    "dependence": dependence,
}
