"""Ever finer rules for the mean of a function of r standard normals.

A spherical rule has Gauss-Laguerre radii, each with the +- axes of some orthogonal frames. In a few
dimensions, the finer rules are products of Gauss-Hermite's. Every individual turns its rule at
random, so that what the rule misses in angle does not add up over a panel.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import special

from sdebf_jax.kernels.mixed import NormalRule
from sdebf_jax.mixed.readings import Teams

FIRST_AXES = 2  # of the coarsest rule, which in more dimensions is only part of a frame
SPHERICAL = ((1, 1), (2, 1), (3, 2), (5, 4), (8, 8))  # the radii, and the frames at each
PRODUCTS, PRODUCTS_UP_TO = (2, 3, 5, 8), 3  # the radii along each axis, and the dimensions


class Rule(NamedTuple):
    """One rung of the ladder."""

    radii: int
    axes: int | None  # at each radius; None for a product rule

    def pairs(self, dimension: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """One of each pair of +- points (count, dimension), and the pairs' shares (count,)."""
        if self.axes is None:
            line = np.column_stack(special.roots_hermitenorm(2 * self.radii))
            grid = np.array(list(itertools.product(line[self.radii :], *[line] * (dimension - 1))))
            points, weights = grid[:, :, 0], grid[:, :, 1].prod(axis=1)
        else:
            halved_squares, shares = special.roots_genlaguerre(self.radii, dimension / 2 - 1)
            frames = _orthogonal(rng, self.radii * -(-self.axes // dimension), dimension)
            directions = frames.reshape(self.radii, -1, dimension)[:, : self.axes]
            points = np.vstack(np.sqrt(2 * halved_squares)[:, None, None] * directions)
            weights = np.repeat(shares, self.axes)
        return points, weights / weights.sum()


def ladder(dimension: int) -> list[Rule]:
    """Every rule, from the coarsest on."""
    if not dimension:
        return [Rule(1, 1)]
    rules = [Rule(radii, frames * dimension) for radii, frames in SPHERICAL]
    if dimension <= PRODUCTS_UP_TO:
        rules = rules[: 1 + (dimension > FIRST_AXES)] + [Rule(radii, None) for radii in PRODUCTS]
    return [Rule(1, FIRST_AXES), *rules] if dimension > FIRST_AXES else rules


def nodes(live: np.ndarray, level: int, teams: Teams) -> NormalRule:
    """Rule `level` of the ladder, for the random effects that are `live` (r,) bool."""
    r, dimension, n = len(live), int(live.sum()), len(teams.seats)
    # Every rule is padded to one size, so that all share their compiled code.
    most = max(r * np.prod(SPHERICAL[-1]), (2 * PRODUCTS[-1]) ** PRODUCTS_UP_TO // 2)
    points, weights, turns, count = np.zeros((most, r)), np.ones(most), np.zeros((n, r, r)), 1
    if dimension:
        rng = np.random.default_rng(level)
        own, shares = ladder(dimension)[level].pairs(dimension, rng)
        count = len(own)
        points[:count, :dimension], weights[:count] = own, shares
        turns[:, live, :dimension] = _orthogonal(rng, n, dimension)
    return NormalRule(points, np.log(weights / 2), count, teams.seated(turns))


def _orthogonal(rng: np.random.Generator, count: int, dimension: int) -> np.ndarray:
    """(count, dimension, dimension), uniformly distributed."""
    Q, R = np.linalg.qr(rng.standard_normal((count, dimension, dimension)))
    return Q * np.sign(np.diagonal(R, 0, 1, 2))[:, None]
