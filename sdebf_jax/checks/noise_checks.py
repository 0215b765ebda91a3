"""Checks of the residuals' size: their tails, what their spread follows, and a given sigma."""

import math

import numpy as np
from scipy import special

from sdebf_jax.checks.remedies import allow, is_code, other_diffusion, scale_end
from sdebf_jax.checks.sample import FEWEST, Residuals
from sdebf_jax.checks.significance import FALSE_ALARM, chi_square_bound
from sdebf_jax.checks.verdict import Check, Thresholds, graded, skipped
from sdebf_jax.wording import fold

KURTOSIS = Thresholds(1.0, 20.0)
SPREAD_RATIO = Thresholds(1.25, 2.5)
SIGMA_RATIO = Thresholds(1.1, 1.5)

JUMP = 5.0  # standard deviations
JUMP_SHARE = 0.25  # of the variance, without which heavy tails are only a caution
NOTABLE_JUMP_SHARE = 0.1
SENTINEL_JUMPS = 4  # that must touch one state, and carry JUMP_SHARE of the large steps' variance
UNEVEN_STEPS = 1.5  # the longest over the shortest
QUANTILE_POINTS = 2048
STATE, STEP = "the state", "the length of the step"


def tails(data: Residuals) -> Check:
    """The excess kurtosis, and the share of the variance that jumps carry."""
    count, extreme_z = len(data.z), data.extreme_z
    rows, z = np.append(data.rows, data.extremes), np.append(data.z, extreme_z)
    weights = np.append(np.full(count, data.weight), np.ones(len(extreme_z)))
    squares = z**2 / np.average(z**2, weights=weights)
    excess = np.average(squares**2, weights=weights) - 3
    # The kurtosis of a small normal sample is skewed; the last factor follows its 99.9% point.
    significant = excess > 3.3 * math.sqrt(24 / count) * (1 + 5 / math.sqrt(count))
    finding = f"The residuals have excess kurtosis {excess:z.1f}."
    share = np.average(squares * (squares > JUMP**2), weights=weights)
    if significant and excess >= KURTOSIS.caution:
        where = data.increments.panel.describe(int(rows[squares.argmax()]))
        largest = f"{math.sqrt(squares.max()):.1f} standard deviations"
        finding += f" The largest, of {largest}, is the step from {where}."
        if share >= NOTABLE_JUMP_SHARE:
            finding += f" Jumps carry {share:.0%} of the variance."
    remedy = scale_end(data) or f"Look for false readings. {other_diffusion(data)}"
    if (value := _repeated_end(data, rows, squares)) is not None:
        remedy = (
            f"Many jumps are to or from exactly {value:.12g}. If that stands for no reading, "
            f'declare it: --missing "{data.increments.panel.state_name}={value:.12g}".'
        )
    size = excess if share >= JUMP_SHARE else min(excess, KURTOSIS.caution)
    return graded("heavy_tails", excess, KURTOSIS, significant, finding, remedy, size)


def _repeated_end(data: Residuals, rows: np.ndarray, squares: np.ndarray) -> float | None:
    """A state off the scale at which many of the large steps begin or end: a likely sentinel."""
    large = squares > (JUMP - 1) ** 2
    ends = data.increments.panel.state[np.array([rows[large], rows[large] + 1])]
    for value in (ends.min(), ends.max()) if large.any() else ():
        touching = (ends == value).any(axis=0)
        share = squares[large] @ touching / squares[large].sum()
        if touching.sum() >= SENTINEL_JUMPS and share >= JUMP_SHARE and is_code(data, value):
            return float(value)
    return None


def variance(data: Residuals) -> Check:
    """How the residuals' spread differs between low, middle and high values of each column."""
    block, squares, names = data.block, data.z**2, list(map(repr, data.increments.names))
    columns = [(STATE, block.x), *zip(names, block.g, strict=True)]
    if block.dt.max() > UNEVEN_STEPS * block.dt.min():
        columns.append((STEP, block.dt))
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
    if name == STATE:
        remedy = scale_end(data) or other_diffusion(data)
    elif name != STEP:
        groups = data.increments.groups
        covariate = next(one for one in groups if names.index(name) in groups[one])
        remedy = f'Let sigma depend on it, with --sigma-covariates "{covariate}".'
        if fold(covariate) in map(fold, data.prepared.allowances.sigma_covariates):
            remedy = "Log sigma is not linear in it. Transform it, or make it a category."
    elif not data.allows("error"):
        remedy = f"Sensor noise does that. {allow(data, 'use --measurement-error auto')}"
    elif not data.allows("long steps"):
        remedy = f"Long steps do that. {allow(data, 'use --transition exact')}"
    else:
        remedy = (
            "Short and long steps follow different laws, as when the state decides the time of the "
            "next reading. See whether the result holds under a smaller --max-gap."
        )
    return graded("variance", ratio, SPREAD_RATIO, significant, finding, remedy)


def given_sigma(data: Residuals) -> Check:
    """The residuals' size against a sigma that was given."""
    if data.prepared.noise.scale_estimated:
        return skipped("sigma", "Sigma is estimated.")
    squares, freedom = data.chi_square
    ratio, below = math.sqrt(squares / freedom), special.chdtr(freedom, squares)
    significant = min(below, 1 - below) < FALSE_ALARM / 2
    finding = f"The residuals are {ratio:.3g} times as large as the given sigma implies."
    remedy = (
        f"That {'overstates' if ratio > 1 else 'understates'} every evidence. Check sigma's "
        "units, which are the state's per square root of time, or let it be estimated."
    )
    size = max(ratio, 1 / max(ratio, 1e-12))
    return graded("sigma", ratio, SIGMA_RATIO, significant, finding, remedy, size)
