"""The exponent of sigma = scale x^power, by maximum likelihood from given residuals.

With e the squared innovations and L = log x, the log likelihood in the power g is

    -g sum L - (N / 2) log sum e exp(-2 g L)       with the scale estimated,
    -g sum L - sum e exp(-2 g L) / (2 scale^2)     with the scale known.

Both are concave.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sdebf_jax.data.increments import Block, Increments
from sdebf_jax.inference.residuals import pieces

LARGEST = 10.0  # exponent, in size
BINS = 512  # of L


class Exponent(NamedTuple):
    power: float
    error: float  # the larger of the model's standard error and the sandwich one


def best_power(
    increments: Increments,
    innovations: Callable[[Block], np.ndarray],
    near: float,
    scale: float | None,
) -> Exponent:
    """Maximise over the power in one pass, for positive states.

    The sums are binned by L in a way that keeps the slope at `near` exact, so that repeating the
    call from its own result converges to the exact maximum.

    Args:
        increments: The data.
        innovations: (dx - drift dt) / sqrt(dt) of a block.
        near: The last estimate of the power.
        scale: The scale, if it is known.
    """
    from scipy.optimize import brentq  # slow to import

    states, used = increments.panel.state, increments.used
    low = math.log(states.min(where=used, initial=np.inf))
    high = math.log(states.max(where=used, initial=0))
    origin = 0.0 if scale else (low + high) / 2
    if max(abs(low - origin), abs(high - origin)) < 1e-9:
        raise _undetermined()
    sums = np.zeros((5, BINS + 1))
    for block in pieces(increments):
        L = np.log(block.x) - origin
        e = (innovations(block) * np.exp(-near * L) / (scale or 1.0)) ** 2
        cell = ((L + origin - low) * (BINS / max(high - low, 1e-9))).astype(np.intp).clip(0, BINS)
        sums += [np.bincount(cell, weights, BINS + 1) for weights in (None, L, e, e * L, e**2)]
    total, mean = increments.count, sums[1].sum() / increments.count
    count, _, mass, moment, fourth = sums[:, sums[2] > 0]
    if not len(mass):
        raise _undetermined()
    at = moment / mass  # each bin's mean L, weighted by e

    def factors(power: float) -> np.ndarray:
        """What turns each bin's e into squared standardised residuals under this power."""
        logs = -2 * (power - near) * at
        if scale:
            return np.exp(np.minimum(logs, 300))
        weights = np.exp(logs - logs.max())
        return weights * total / (weights @ mass)

    def slope(power: float) -> float:
        return factors(power) @ moment - total * mean

    if not slope(-LARGEST) > 0 > slope(LARGEST):
        raise _undetermined()
    power = brentq(slope, -LARGEST, LARGEST, xtol=1e-14)
    spread, weight = (at - (0.0 if scale else mean)) ** 2, factors(power)
    information = 2 * spread @ (weight * mass)
    if not information > 0:
        raise _undetermined()
    scatter = spread @ (weight**2 * fourth - 2 * weight * mass + count)
    return Exponent(power, float(math.sqrt(max(information, scatter)) / information))


def _undetermined() -> ValueError:
    return ValueError(
        f"These states do not determine an exponent between {-LARGEST:g} and {LARGEST:g} for the "
        "diffusion 'power'. Use 'constant', or give the exponent: diffusions.power(exponent)."
    )
