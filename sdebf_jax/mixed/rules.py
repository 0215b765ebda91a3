"""Ever finer rules for the mean of a function of r standard normals.

A rule has Gauss-Laguerre radii, each with the +- axes of some orthogonal frames. Every individual
turns it at random, so that what it misses in angle does not add up over a panel.
"""

import numpy as np
from scipy import special

from sdebf_jax.kernels.mixed import NormalRule
from sdebf_jax.mixed.readings import Teams

FIRST_AXES = 2  # of the coarsest rule, which in more dimensions is only part of a frame
RULES = ((1, 1), (2, 1), (3, 2), (5, 4), (8, 8))  # the radii, and the frames at each


def ladder(dimension: int) -> list[tuple[int, int]]:
    """The radii, and the axes at each, of every rule from the coarsest on."""
    rules = [(radii, frames * dimension) for radii, frames in RULES]
    if dimension > FIRST_AXES:
        return [(1, FIRST_AXES), *rules]
    return rules if dimension else [(1, 1)]


def nodes(live: np.ndarray, level: int, teams: Teams) -> NormalRule:
    """Rule `level` of the ladder, for the random effects that are `live` (r,) bool."""
    r, dimension, n = len(live), int(live.sum()), len(teams.seats)
    (radii, axes), most = ladder(dimension)[level], max(r * RULES[-1][0] * RULES[-1][1], 1)
    points, weights, turns = np.zeros((most, r)), np.ones(most), np.zeros((n, r, r))
    if dimension:
        rng = np.random.default_rng(level)
        halved_squares, shares = special.roots_genlaguerre(radii, dimension / 2 - 1)
        frames = _orthogonal(rng, radii * -(-axes // dimension), dimension)
        directions = frames.reshape(radii, -1, dimension)[:, :axes]
        scaled = np.sqrt(2 * halved_squares)[:, None, None] * directions
        points[: radii * axes, :dimension] = scaled.reshape(-1, dimension)
        weights[: radii * axes] = np.repeat(shares / shares.sum() / axes, axes)
        turns[:, live, :dimension] = _orthogonal(rng, n, dimension)
    return NormalRule(points, np.log(weights / 2), radii * axes, teams.seated(turns))


def _orthogonal(rng: np.random.Generator, count: int, dimension: int) -> np.ndarray:
    """(count, dimension, dimension), uniformly distributed."""
    Q, R = np.linalg.qr(rng.standard_normal((count, dimension, dimension)))
    return Q * np.sign(np.diagonal(R, 0, 1, 2))[:, None]
