"""Importance sampling of a function of standard normals, within a budget of draws.

The normals are those of `Approximation.transport`, so the first proposal is nearly right. Where it
is not, it is refitted, and the next model of the same drift inherits the result.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from sdebf_jax.inference.estimators import importance
from sdebf_jax.inference.estimators.mixture import Mixture
from sdebf_jax.inference.estimators.results import Sample
from sdebf_jax.mixed import adapting

FEWEST, FIRST, LARGEST_PILOT = 64, 256, 2048  # draws
EFFICIENT, FAIR = 0.5, 0.2  # effective shares of the draws: enough at first, and after refitting
TRUSTED = 4
UNEVEN = 0.15  # the least variance that weights of mean 1 are taken to have
PILOT_SHARE = 0.4  # of the budget
HARMLESS = 0.05  # the share of the weight that one draw may have


class Proposal(NamedTuple):
    """A mixture on the normals of the entries `free` (D,) of theta."""

    mixture: Mixture
    free: np.ndarray

    @classmethod
    def standard(cls, free: np.ndarray) -> "Proposal":
        d = int(free.sum())
        freedom = np.array([8.0 + d])
        return cls(Mixture(np.ones(1), np.zeros((1, d)), np.eye(d)[None], freedom, None), free)

    def on(self, free: np.ndarray) -> "Proposal":
        """Its marginal on the entries that both have, and standard in the others."""
        old, count = self.mixture, len(self.mixture.share)
        centre, covariance = np.zeros((count, len(free))), np.tile(np.eye(len(free)), (count, 1, 1))
        centre[:, self.free] = old.centre
        each = np.arange(count)
        covariance[np.ix_(each, self.free, self.free)] = old.root @ old.root.mT
        root = np.linalg.cholesky(covariance[np.ix_(each, free, free)])
        return Proposal(Mixture(old.share, centre[:, free], root, old.freedom, None), free)


def sample(
    log_density: importance.LogDensity,
    proposal: Proposal,
    rng: np.random.Generator,
    goal: float,
    most: int,
    least: int = FEWEST,
) -> tuple[Sample, Proposal]:
    """Integrate to a standard error of `goal`, with at most about `most` draws in all.

    The estimate comes from the last proposal's draws alone.
    """

    # Where the goal is close, a few draws could seem to meet it by chance.
    least = min(max(least, _doubling(UNEVEN / goal**2)), most)
    mixture, rounds, size = proposal.mixture, [], FIRST

    def kept(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values.append(log_density(points))
        return values[-1], points

    while True:
        spent, values = sum(len(one.points) for one in rounds), []
        last = spent + size > PILOT_SHARE * most or least < FIRST
        limits = goal, most - spent if last else size, least, max(goal, HARMLESS)
        drawn = importance.integrate(kept, mixture, rng, *limits)
        # The replicates' scatter misses a heavy tail, which could hold as much again as its top.
        error, count = math.hypot(drawn.evidence.error, drawn.weights.max() / 2), len(drawn.points)
        if last or (drawn.sound and error <= 1.1 * goal and count >= least):
            return drawn.amended(error=error), Proposal(mixture, proposal.free)
        heights = np.concatenate(values)
        rounds.append(adapting.Heights(drawn.points, heights, heights - mixture.guarded().log_density(drawn.points)))
        mixture, efficiency = adapting.improved(mixture, functools.reduce(adapting.Heights.joined, rounds))
        size = spent + count
        needed = _doubling(max((1 / efficiency - 1) / goal**2, least))
        if needed <= TRUSTED * size:
            size = 2 * needed


def _doubling(count: float) -> int:
    """The next power of two."""
    return 2 ** math.ceil(math.log2(count))
