"""Checks of a model's residuals.

A check is raised when its effect is large enough to matter, and also too large to be noise. The
first condition keeps clean data quiet at a large n, and the second at a small one.
"""

import math

import numpy as np

from sdebf_jax.checks.examined import (
    Examined,
    chi_square_bound,
    inverse_root,
    normal_bound,
    weighted_bound,
)
from sdebf_jax.checks.excerpt import ramps
from sdebf_jax.checks.verdict import Check

# The sizes at which each effect is a caution, and a failure.
AUTOCORRELATION = (0.05, 0.15)
KURTOSIS = (1.0, 20.0)
SPREAD_RATIO = (1.25, 2.5)
SIGMA_RATIO = (1.1, 1.5)
RATE_STEP = (0.25, 0.5)
ERROR_RATIO = (1.3, 3.0)
OWN_LEVEL = (0.2, 0.5)
SIGMA_VARIATION = (0.15, 0.6)

JUMP = 5.0  # standard deviations
JUMP_SHARE = 0.25  # of the variance, without which heavy tails are only a caution
FEWEST = 10  # increments, or pairs of them, in anything that is compared


def graded(
    code: str,
    value: float,
    limits: tuple[float, float],
    significant: object,
    finding: str,
    remedy: str,
    size: float | None = None,
) -> Check:
    """The check of an effect `value`, which is judged by `size` if that is given."""
    size = value if size is None else size
    if not (significant and size >= limits[0]):
        noise = " That may be chance." * bool(size >= limits[0])
        return Check(code, "ok", float(value), finding + noise)
    return Check(code, "fail" if size >= limits[1] else "caution", float(value), finding, remedy)


def skipped(code: str, why: str) -> Check:
    return Check(code, "skipped", math.nan, why)


def autocorrelation(data: Examined) -> Check:
    """The correlation of neighbouring residuals."""
    before, after = data.z[data.neighbours], data.z[data.neighbours + 1]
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
        if significant and _noise_explains_reversion(data, -total):
            finding += " That alone would give most of the fitted mean reversion."
            size = math.inf
        remedy = (
            "Sensor noise or rounding does that, and passes for mean reversion"
            f"{': the model does not apply at this time step' * bool(size >= AUTOCORRELATION[1])}. "
            "Keep only every k-th reading."
        )
    return graded("autocorrelation", rho, AUTOCORRELATION, significant, finding, remedy, size)


def _noise_explains_reversion(data: Examined, noise: float) -> bool:
    """Noise of variance v lowers both sum dx_t dx_(t+1) and sum x dx by v for each increment."""
    block, rate = data.block, data.rates[0]
    weights = 1 / ((data.sigma * data.size) ** 2 * block.dt)
    spread = weights * (block.x - np.average(block.x, weights=weights)) ** 2
    pull, error = -rate @ spread, math.sqrt(spread.sum())
    return bool(pull * math.sqrt(data.weight) > 3 * error and noise > pull / 2)


def tails(data: Examined) -> Check:
    """The excess kurtosis, and the share of the variance that jumps carry."""
    rows, z, count = data.rows, data.z, len(data.z)
    weights = np.full(count, data.weight)
    if len(data.extremes):
        rows = np.append(rows, data.extremes)
        z = np.append(z, data.residuals(data.increments.at(data.extremes)))
        weights = np.append(weights, np.ones(len(data.extremes)))
    squares = z**2 / np.average(z**2, weights=weights)
    excess = np.average(squares**2, weights=weights) - 3
    # The kurtosis of a small normal sample is skewed; the last factor follows its 99.9% point.
    significant = excess > 3.3 * math.sqrt(24 / count) * (1 + 5 / math.sqrt(count))
    finding = f"The residuals have excess kurtosis {excess:z.1f}."
    share = np.average(squares * (squares > JUMP**2), weights=weights)
    if significant and excess >= KURTOSIS[0]:
        where = data.increments.describe(int(rows[squares.argmax()]))
        largest = f"{math.sqrt(squares.max()):.1f} standard deviations"
        finding += f" The largest, of {largest}, is the step from {where}."
        finding += f" Jumps carry {share:.0%} of the variance." * bool(share >= 0.1)
    remedy = f"Mark any false readings as missing. {_other_diffusion(data)}"
    if (value := _repeated_end(data, rows, squares)) is not None:
        remedy = (
            f"Many jumps are to or from exactly {value:.12g}. If that stands for no reading, "
            f'declare it: --missing "{data.increments.panel.state_name}={value:.12g}".'
        )
    size = excess if share >= JUMP_SHARE else min(excess, KURTOSIS[0])
    return graded("heavy_tails", excess, KURTOSIS, significant, finding, remedy, size)


def _repeated_end(data: Examined, rows: np.ndarray, squares: np.ndarray) -> float | None:
    """An extreme state at which many of the large steps begin or end: a likely sentinel."""
    large = squares > (JUMP - 1) ** 2
    ends = data.increments.panel.state[np.array([rows[large], rows[large] + 1])]
    for value in (ends.min(), ends.max()) if large.any() else ():
        touching = (ends == value).any(axis=0)
        if touching.sum() >= 4 and squares[large] @ touching >= squares[large].sum() / 4:
            return float(value)
    return None


def _other_diffusion(data: Examined) -> str:
    tried = data.prepared.noise.comparison is not None
    return (
        "Try a transformed state." if tried else "Try the diffusion 'auto', or transform the state."
    )


def variance(data: Examined) -> Check:
    """How the residuals' spread differs between low, middle and high values of each column."""
    block, squares = data.block, data.z**2
    columns = [("the state", block.x), *zip(map(repr, data.increments.names), block.g, strict=True)]
    if block.dt.max() > 1.5 * block.dt.min():
        columns.append(("the length of the step", block.dt))
    found = []
    for name, values in columns:
        thinned = values[:: max(len(values) // 2048, 1) | 1]
        edges = [*np.quantile(thinned, [0.2, 0.8]), thinned.mean()]
        bins = np.sum([values > edge for edge in edges], axis=0, dtype=np.uint8)
        counts, sums = np.bincount(bins), np.bincount(bins, squares)
        counts, sums = counts[counts >= FEWEST], sums[counts >= FEWEST]
        if len(counts) < 2:
            continue
        logs = np.log(np.maximum(sums / counts, 1e-12))
        # Bartlett's statistic, with Box's allowance for the kurtosis.
        statistic = counts @ (math.log(max(sums.sum() / counts.sum(), 1e-12)) - logs)
        bound = chi_square_bound(len(counts) - 1, len(columns)) * (data.kurtosis - 1) / 2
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
    return graded("variance", ratio, SPREAD_RATIO, significant, finding, remedy)


def given_sigma(data: Examined) -> Check:
    """The residuals' size against a sigma that was given. It needs no sample."""
    noise, fit = data.prepared.noise, data.fitted.estimate
    if noise.scale_estimated:
        return skipped("sigma", "Sigma is estimated.")
    freedom = data.increments.count - fit.parameters
    squares = max(data.prepared.reduction.totals.variation - 2 * fit.log_likelihood, 0)
    ratio, spread = math.sqrt(squares / freedom), 2 / (9 * freedom)
    significant = abs(ratio ** (2 / 3) - 1 + spread) > normal_bound() * math.sqrt(spread)
    finding = f"The residuals are {ratio:.3g} times as large as the given sigma implies."
    remedy = (
        f"That {'overstates' if ratio > 1 else 'understates'} every evidence. Check sigma's "
        "units, which are the state's per square root of time, or let it be estimated."
    )
    size = max(ratio, 1 / max(ratio, 1e-12))
    return graded("sigma", ratio, SIGMA_RATIO, significant, finding, remedy, size)


def sampling(data: Examined) -> Check:
    """The mean of |d drift / dx| dt, for the fitted drift and for a cubic that may fit better."""
    found = []
    for rate, error in (data.rates, _cubic_rates(data)):
        size = float(np.mean(np.abs(rate)))
        found.append((size - 3 * error > 0.4 * RATE_STEP[0], size))
    significant, size = max(found) if any(flag for flag, _ in found) else found[0]
    finding = f"The drift's rate times the time step is {size:.2g}."
    remedy = (
        "The sampling is too sparse for a likelihood that holds the drift still over each step: "
        f"rates are off by roughly {min(size / 2, 1):.0%}, and the drift's shape is distorted. "
        "Observe more often."
    )
    return graded("coarse_sampling", size, RATE_STEP, significant, finding, remedy)


def _cubic_rates(data: Examined) -> tuple[np.ndarray, float]:
    """`Examined.rates` for a cubic in the state, with errors that allow for any variance."""
    block, spread = data.block, data.block.x.std()
    if not spread:
        return np.zeros(1), 0.0
    u, ones = (block.x - block.x.mean()) / spread, np.ones(len(block.x))
    unit = np.sqrt(block.dt) / data.sigma
    design, moves = np.array([ones, u, u**2, u**2 * u]) * unit, block.dx / block.dt * unit
    root = inverse_root(design @ design.T)
    design = root.T @ design
    coefficients = design @ moves
    scores = design * (moves - coefficients @ design)
    slopes = root[1:].T @ np.array([ones, 2 * u, 3 * u**2]) * (block.dt / spread)
    variance = np.sum((scores @ scores.T) * (slopes @ slopes.T)) / len(u)
    return coefficients @ slopes, math.sqrt(variance * len(u) / (len(u) - 4))


def individual_drifts(data: Examined) -> Check:
    """Standard errors clustered by individual, as a multiple of the model's."""
    if len(data.starts) < 2 or not data.root.size:
        return skipped("individual_drifts", "This needs two individuals and a fitted drift.")
    # Each line is how one coefficient's estimate responds to the residuals, scaled to unit length.
    responses = data.root @ data.root.T @ data.design
    lengths = np.linalg.norm(responses, axis=1, keepdims=True)
    responses /= np.where(lengths > 0, lengths, np.inf)
    scatter = np.sum(np.add.reduceat(responses * data.z, data.starts, axis=1) ** 2, axis=1)
    shares = np.add.reduceat(responses**2, data.starts, axis=1)
    significant = scatter > weighted_bound(shares, len(shares))
    # The excess grows with the length of a path, of which only a part may have been read.
    read = data.block.individual[data.starts]
    rows = int(np.sum(np.diff(data.increments.panel.offsets)[read] - 1))
    whole = max(rows * data.increments.count / len(data.increments.used) / len(data.z), 1)
    ratios = np.sqrt(np.where(significant, 1 + (scatter - 1) * whole, scatter))
    worst = int(np.argmax(ratios * significant if significant.any() else ratios))
    finding = (
        f"Clustered by individual, the standard error of {data.fitted.names[worst]} is "
        f"{ratios[worst]:.1f} times the model's."
    )
    remedy = (
        "Individuals differ, which inflates the evidence. Add covariates that describe them, and "
        "look at the ranking's stability."
    )
    return graded(
        "individual_drifts", ratios[worst], ERROR_RATIO, significant[worst], finding, remedy
    )


def individual_levels(data: Examined) -> Check:
    """The share of the mean reversion that is towards each individual's own past mean.

    Pooling individuals whose levels differ biases the rate, and can leave clustered errors as they
    were. The past mean is known before each step, so under the model it predicts nothing.
    """
    block, counts = data.block, np.diff(data.starts, append=len(data.z))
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
        abs(float(np.mean(data.rates[0] / block.dt))),
        len(counts) / float(block.dt.sum()) / data.weight,
    )
    share = own / (own + pooled)
    finding = f"About {share:.0%} of the mean reversion is to each individual's own level."
    remedy = (
        "A common level makes the rate too low. Subtract each individual's baseline, or add "
        "covariates that explain it as shifts."
    )
    return graded("individual_levels", share, OWN_LEVEL, significant, finding, remedy)


def individual_sigmas(data: Examined) -> Check:
    """The coefficient of variation of sigma between individuals, less what chance gives."""
    counts = np.diff(data.starts, append=len(data.z))
    if len(counts) < 2 or len(data.z) < 2 * len(counts):
        return skipped("individual_sigmas", "This needs two individuals with a few increments.")
    squares = data.z**2
    means = np.add.reduceat(squares, data.starts) / counts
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
    return graded("individual_sigmas", variation, SIGMA_VARIATION, significant, finding, remedy)


def dependence(data: Examined) -> Check:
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
    return graded("dependence", rho, ERROR_RATIO, significant, finding, remedy, ratio)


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
