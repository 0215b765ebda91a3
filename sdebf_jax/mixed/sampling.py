"""Importance sampling of a function of standard normals, within a budget of draws.

The normals are those of `Approximation.transport`, so the first proposal is nearly right. Where it
is not, it is refitted, and the next model of the same drift inherits the result.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sdebf_jax.inference.estimators import importance
from sdebf_jax.inference.estimators.mixture import Mixture
from sdebf_jax.inference.estimators.results import Sample
from sdebf_jax.mixed import adapting

FEWEST, FIRST = 64, 256  # draws: the least, and those of the first round
TRUSTED = 4  # times the draws that it was fitted to, which a proposal may go on to make
SLACK = 1.1  # times the goal: an error that is not worth another round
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
    scouts: np.ndarray,
    rng: np.random.Generator,
    goal: float,
    most: int,
    least: int = FEWEST,
) -> tuple[Sample, Proposal]:
    """Integrate to a standard error of `goal`, with at most about `most` draws in all.

    Each round that falls short refits the proposal. The estimate is the last round's alone.
    `scouts` (count, d) are points where the first proposal may be too thin.
    """
    # Where the goal is close, a few draws could seem to meet it by chance.
    least = min(max(least, _doubling(UNEVEN / goal**2)), most)
    mixture, seen, size, spent = proposal.mixture, None, FIRST, 0
    if adapts := least >= FIRST:
        scouts = np.vstack([mixture.centre[mixture.share.argmax()], scouts])
        mixture = adapting.scouted(mixture, scouts, log_density(scouts))
    while True:
        last = not adapts or spent + size > PILOT_SHARE * most
        limits = goal, most - spent if last else size, least, max(goal, HARMLESS)
        drawn, new = _round(log_density, mixture, rng, *limits)
        if last or (drawn.sound and drawn.evidence.error <= SLACK * goal and size >= least):
            return drawn, Proposal(mixture, proposal.free)
        seen = seen.joined(new) if seen else new
        mixture, efficiency = adapting.improved(mixture, seen)
        spent, needed = len(seen.points), _doubling(max((1 / efficiency - 1) / goal**2, least))
        size = 2 * needed if needed <= TRUSTED * spent else spent


def _round(
    log_density: importance.LogDensity, mixture: Mixture, rng: np.random.Generator, *limits: Any
) -> tuple[Sample, adapting.Heights]:
    """`importance.integrate`, and the density's heights at its draws."""

    def labelled(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        heights = log_density(points)
        return heights, np.column_stack([heights, points])

    drawn = importance.integrate(labelled, mixture, rng, *limits)
    heights, points = drawn.points[:, 0], drawn.points[:, 1:]
    # The replicates' scatter misses a heavy tail, which could hold as much again as its top.
    error = math.hypot(drawn.evidence.error, drawn.weights.max() / 2)
    seen = adapting.Heights(points, heights, heights - mixture.guarded().log_density(points))
    return drawn._replace(points=points).amended(error=error), seen


def _doubling(count: float) -> int:
    """The next power of two."""
    return 2 ** math.ceil(math.log2(count))
