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
REFITS = 3  # of one component, before there are more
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
    least = min(max(least, 2 ** math.ceil(math.log2(UNEVEN / goal**2))), most)
    mixture, pilots, size = proposal.mixture, [], FIRST
    while least >= FIRST and _drawn(pilots) + size <= PILOT_SHARE * most:
        pilots.append(_pilot(log_density, mixture, rng, size))
        efficiency = 1 / np.sum(softmax(pilots[-1].log_weights) ** 2) / size
        late, every = len(pilots) > REFITS, functools.reduce(adapting.Heights.joined, pilots)
        if late and not efficiency > FAIR:
            mixture = adapting.refitted(adapting.widened(mixture, every), every)
        mixture, size = adapting.refitted(mixture, every), _drawn(pilots)
        needed = max((1 / efficiency - 1) / goal**2, least)
        enough = FAIR if len(pilots) >= REFITS else EFFICIENT
        if not efficiency < enough or needed < 2 * size or size > LARGEST_PILOT:
            break
    limits = goal, most - _drawn(pilots), least, max(goal, HARMLESS)
    drawn = importance.integrate(lambda z: (log_density(z), z), mixture, rng, *limits)
    # The replicates' scatter misses a heavy tail, which could hold as much again as its top.
    error = math.hypot(drawn.evidence.error, drawn.weights.max() / 2)
    return drawn.amended(error=error), Proposal(mixture, proposal.free)


def _pilot(
    log_density: importance.LogDensity, mixture: Mixture, rng: np.random.Generator, count: int
) -> adapting.Heights:
    guarded = mixture.guarded()
    points = guarded.draw(rng.random((count, mixture.dimension + 2)))
    heights = log_density(points)
    return adapting.Heights(points, heights, heights - guarded.log_density(points))


def _drawn(pilots: list[adapting.Heights]) -> int:
    return sum(len(pilot.points) for pilot in pilots)
