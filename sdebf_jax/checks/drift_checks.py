"""Checks of the fitted drift: its shape, and whether it changes much within a step."""

import math

import numpy as np

from sdebf_jax.checks.remedies import allow
from sdebf_jax.checks.sample import ALLOWED, CLEAR, RateSteps, Residuals, inverse_root
from sdebf_jax.checks.significance import chi_square_bound
from sdebf_jax.checks.verdict import Check, Thresholds, graded, skipped

RATE_STEP = Thresholds(0.25, 0.5)
MISSED_SHAPE = Thresholds(0.05, 0.7)
SURE_RATE_STEP = 0.1  # what a rate times the step must pass by `CLEAR` standard errors
DEGREE = 5  # of the polynomial that looks for a missed shape


def shape(data: Residuals) -> Check:
    """The residuals' multiple correlation with a polynomial in the rank of the last reading."""
    x = data.block.x
    ranks = 2 * np.searchsorted(np.sort(x), x) / len(x) - 1
    design = np.polynomial.legendre.legvander(ranks, DEGREE).T * data.unit
    design = inverse_root(design @ design.T).T @ design
    scores = design * data.z
    total, root = scores.sum(axis=1), inverse_root(scores @ scores.T)
    significant = np.sum((total @ root) ** 2) > chi_square_bound(len(total))
    size = math.sqrt(total @ total / len(x))
    finding = f"The residuals have correlation {size:.2f} with a curve in the state."
    remedy = "The drift misses that shape. Let another compete, such as poly:5 or a formula."
    return graded("drift_shape", size, MISSED_SHAPE, significant, finding, remedy)


def sampling(data: Residuals) -> Check:
    """The mean of |d drift / dx| dt, for the fitted drift and for a cubic that may fit better."""
    if data.allows("long steps"):
        return skipped("coarse_sampling", ALLOWED)
    found = []
    # Measurement error would pass for a steep cubic.
    for rate, error in [data.rate_steps, *([] if data.allows("error") else [_cubic(data)])]:
        size = float(np.mean(np.abs(rate)))
        found.append((size - CLEAR * error > SURE_RATE_STEP, size))
    significant, size = max(found) if any(flag for flag, _ in found) else found[0]
    finding = f"The drift's rate times the time step is {size:.2g}."
    remedy = (
        "The sampling is too sparse for a likelihood that holds the drift still over each step: "
        f"rates are off by roughly {min(size / 2, 1):.0%}, and the drift's shape is distorted. "
        f"{allow(data, 'use --transition exact')}"
    )
    return graded("coarse_sampling", size, RATE_STEP, significant, finding, remedy)


def _cubic(data: Residuals) -> RateSteps:
    """d drift / dx times dt for a cubic, with a sandwich error that allows for any variance."""
    block, spread = data.block, data.block.x.std()
    if not spread:
        return RateSteps(np.zeros(1), 0.0)
    u, ones = (block.x - block.x.mean()) / spread, np.ones(len(block.x))
    unit = data.unit
    design, moves = np.array([ones, u, u**2, u**2 * u]) * unit, block.dx / block.dt * unit
    root = inverse_root(design @ design.T)
    design = root.T @ design
    coefficients = design @ moves
    scores = design * (moves - coefficients @ design)
    slopes = root[1:].T @ np.array([ones, 2 * u, 3 * u**2]) * (block.dt / spread)
    variance = np.sum((scores @ scores.T) * (slopes @ slopes.T)) / len(u)
    return RateSteps(coefficients @ slopes, math.sqrt(variance * len(u) / (len(u) - 4)))
