"""Checks that individuals are as alike, and as independent, as the model takes them to be."""

import math

import numpy as np

from sdebf_jax.checks.remedies import allow
from sdebf_jax.checks.sample import ALLOWED, Residuals, earlier, inverse_root
from sdebf_jax.checks.significance import chi_square_bound, normal_bound, weighted_bound
from sdebf_jax.checks.verdict import Check, Thresholds, graded, skipped
from sdebf_jax.data.columns import ramps

ERROR_RATIO = Thresholds(1.3, 3.0)
OWN_LEVEL = Thresholds(0.2, 0.5)
SIGMA_VARIATION = Thresholds(0.15, 0.6)
SHARED = 0.2  # a covariate's correlation between individuals, from which shared shocks mimic it


def individual_drifts(data: Residuals) -> Check:
    """Standard errors clustered by individual, as a multiple of the model's."""
    if data.allows("rate") and data.allows("level") and data.allows("responses"):
        return skipped("individual_drifts", ALLOWED)
    names, responses = data.responses
    if len(data.starts) < 2 or not responses.size:
        return skipped("individual_drifts", "This needs two individuals and a fitted drift.")
    lengths = np.linalg.norm(responses, axis=1, keepdims=True)
    responses = responses / np.where(lengths > 0, lengths, np.inf)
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
        f"Individuals differ, which inflates the evidence. {allow(data, 'add auto to --random')}"
    )
    return graded(
        "individual_drifts", ratios[worst], ERROR_RATIO, significant[worst], finding, remedy
    )


def individual_levels(data: Residuals) -> Check:
    """The share of the mean reversion that is towards each individual's own past mean.

    Pooling individuals whose levels differ biases the rate, and can leave clustered errors as they
    were. The past mean is known before each step, so under the model it predicts nothing.
    """
    if data.allows("level"):
        return skipped("individual_levels", ALLOWED)
    block, counts = data.block, data.lengths
    if len(counts) < 5 or len(data.z) < 3 * len(counts):
        return skipped("individual_levels", "This needs five individuals with a few increments.")
    x, unit = block.x - block.x.mean(), data.unit
    past = (earlier(x, data.starts) + x) / (ramps(counts) + 1)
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
    remedy = f"A common level makes the rate too low. {allow(data, 'add level to --random')}"
    return graded("individual_levels", share, OWN_LEVEL, significant, finding, remedy)


def individual_sigmas(data: Residuals) -> Check:
    """The coefficient of variation of sigma between individuals, less what chance gives."""
    if data.allows("sigma"):
        return skipped("individual_sigmas", ALLOWED)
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
    remedy = f"Noisy individuals get too much weight. {allow(data, 'add sigma to --random')}"
    return graded("individual_sigmas", variation, SIGMA_VARIATION, significant, finding, remedy)


def dependence(data: Residuals) -> Check:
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
        "most of all for a covariate that they share. Add what drives them as a covariate."
    )
    if not data.prepared.allowances.plain and not _shares_a_covariate(data, moment):
        ratio = min(ratio, ERROR_RATIO.caution)  # the shocks cancel between individuals
    return graded("dependence", rho, ERROR_RATIO, significant, finding, remedy, ratio)


def _shares_a_covariate(data: Residuals, moment: np.ndarray) -> bool:
    """Whether any column is correlated between individuals at the same `moment` (m,)."""
    others = np.bincount(moment)[moment] - 1
    for g in data.block.g - data.block.g.mean(axis=1, keepdims=True):
        if g @ (np.bincount(moment, g)[moment] - g) > SHARED * (others @ g**2):
            return True
    return False
