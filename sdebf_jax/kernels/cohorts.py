"""Sort individuals by the length of their time grids, so that short ones need not wait for long."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

SPREAD = 4  # the longest grid of a cohort is under this many times its shortest


def cohort_of(steps: np.ndarray) -> np.ndarray:
    """A number from 0 for each grid, given its steps. The longest grids come first.

    >>> cohort_of(np.array([1000, 30, 400, 2])).tolist()
    [0, 1, 0, 2]
    """
    levels = np.floor(np.log(steps.max() / steps) / np.log(SPREAD))
    return np.unique(levels, return_inverse=True)[1]


class Cohorts(NamedTuple):
    """Numbers the individuals of each cohort in order, when individual i has grid i % m."""

    grids: ArrayLike  # (cohorts, m): a cohort's own come first, in order
    before: ArrayLike  # (cohorts, m + 1): how many of its grids lie below each number

    @classmethod
    def of(cls, steps: np.ndarray) -> "Cohorts | None":
        """None if all grids are alike."""
        cohort = cohort_of(steps)
        own = cohort == np.arange(cohort.max() + 1)[:, None]
        before = np.pad(own.cumsum(axis=1, dtype=np.uint32), ((0, 0), (1, 0)))
        grids = np.argsort(~own, axis=1, kind="stable").astype(np.uint32)
        return cls(grids, before) if len(own) > 1 else None

    def rank(self, individual: jax.Array) -> jax.Array:
        """(cohorts, n): how many members of each cohort lie below each individual."""
        before = jnp.asarray(self.before)
        cycle, grid = jnp.divmod(individual, np.uint32(before.shape[1] - 1))
        return cycle[None] * before[:, -1:] + before[:, grid]

    def individual(self, cohort: jax.Array, rank: jax.Array) -> jax.Array:
        """The member of each cohort that has each rank."""
        grids = jnp.asarray(self.grids)
        cycle, place = jnp.divmod(rank, jnp.asarray(self.before)[cohort, -1])
        return cycle * np.uint32(grids.shape[1]) + grids[cohort, place]
