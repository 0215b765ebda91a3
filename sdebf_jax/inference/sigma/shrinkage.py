"""A sigma for each individual, shrunk towards the others' by empirical Bayes.

Weighting an individual by the inverse of its own sample variance overstates every evidence when
that variance comes from few increments. So precisions 1 / sigma_i^2 are taken to be gamma
distributed, as if each individual had `strength` more increments of variance `typical`. Both are
fitted by marginal likelihood, and each individual gets its posterior mean precision:

    sigma_i^2 = (strength typical + sum e_i) / (strength + m_i).

Least squares under these weights is the EM step for the likelihood with the sigmas integrated out.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from sdebf_jax.data.increments import Block, Increments
from sdebf_jax.inference.residuals import pieces
from sdebf_jax.wording import some

FEWEST = 5  # increments that the median individual needs
STRENGTHS = (0.1, 1e7)  # the bounds of the search


class Shrunk(NamedTuple):
    sigma: np.ndarray  # (n,), for the panel's individuals
    strength: float  # the increments that the population is worth to each individual
    log_likelihood: float  # of the innovations, with the sigmas integrated out


def check_lengths(increments: Increments) -> np.ndarray:
    """Each individual's number of increments, once they are seen to be enough."""
    panel, starts = increments.panel, increments.panel.offsets[:-1]
    counts = np.add.reduceat(increments.used, starts, dtype=np.int64)
    if (median := np.median(counts[counts > 0])) < FEWEST:
        raise ValueError(
            f"The diffusion 'individual' needs at least {FEWEST} increments for most individuals, "
            f"and the median is {median:g}. Use 'constant', or give known sigmas in a column."
        )
    flat = np.maximum.reduceat(panel.state, starts) == np.minimum.reduceat(panel.state, starts)
    if (stuck := flat & (counts >= FEWEST)).any():
        raise ValueError(
            f"The state never changes for the individuals {some(panel.ids[stuck][:6])}, so their "
            "own sigma would be zero. Leave them out, or use the diffusion 'constant'."
        )
    return counts


def shrink(
    increments: Increments, innovations: Callable[[Block], np.ndarray], counts: np.ndarray
) -> Shrunk:
    """Estimate every sigma from one pass over the innovations."""
    from scipy import optimize  # slow to import

    squares = np.zeros(len(counts))
    for block in pieces(increments):
        first = block.individual[0]
        sums = np.bincount(block.individual - first, innovations(block) ** 2)
        squares[first : first + len(sums)] += sums
    total = increments.count
    pooled = squares.sum() / total
    e, m = squares[counts > 0] / pooled, counts[counts > 0]
    lengths, repeats = np.unique(m / 2, return_counts=True)

    def loss(point: np.ndarray) -> float:
        """Minus the log marginal likelihood, which is multivariate t for each individual."""
        strength, typical = np.exp(point)
        gammas = special.gammaln(lengths) - special.betaln(strength / 2, lengths)
        fit = (strength + m) @ np.log1p(e / (strength * typical))
        return (fit + total * math.log(math.pi * strength * typical)) / 2 - repeats @ gammas

    found = optimize.minimize(
        lambda point: loss(point) / len(m),
        [math.log(10), 0.0],
        method="Nelder-Mead",
        bounds=[np.log(STRENGTHS), (-60, 5)],
        options={"initial_simplex": [[2, 0], [3, 0], [2, -0.5]], "xatol": 1e-4, "fatol": 1e-9},
    )
    strength, typical = np.exp(found.x)
    variance = (strength * typical * pooled + squares) / (strength + counts)
    return Shrunk(np.sqrt(variance), float(strength), -loss(found.x) - total * math.log(pooled) / 2)
