"""Importance sampling of a function of standard normals, within a budget of draws.

The normals are those of `Approximation.transport`, so the first proposal is nearly right. Where it
is not, it is refitted, and the next model of the same drift inherits the result.
"""

import math
from typing import NamedTuple

import numpy as np

from sdebf_jax.inference.estimators import importance
from sdebf_jax.inference.estimators.mixture import Mixture
from sdebf_jax.inference.estimators.results import Sample

FEWEST, FIRST, LARGEST_PILOT = 64, 512, 8192  # draws
EFFICIENT = 0.4  # the effective share of the draws, beyond which refitting gains too little
BENT = 0.2  # and that below which a refitted proposal gets more components
PILOT_SHARE = 0.5  # of the budget
EM_STEPS = 4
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
        covariance[np.ix_(range(count), self.free, self.free)] = old.root @ old.root.mT
        root = np.linalg.cholesky(covariance[np.ix_(range(count), free, free)])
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

    def run(mixture: Mixture, most: int, least: int) -> Sample:
        limits = goal, most, least, max(goal, HARMLESS)
        drawn = importance.integrate(lambda z: (log_density(z), z), mixture, rng, *limits)
        # The replicates' scatter misses a heavy tail, which could hold as much again as its top.
        return drawn.amended(error=math.hypot(drawn.evidence.error, drawn.weights.max() / 2))

    def efficiency(drawn: Sample) -> float:
        return float(drawn.evidence.ess) / len(drawn.weights)

    mixture, size = proposal.mixture, min(FIRST, most)
    drawn = run(mixture, size, min(least, size))
    best, record, spent = mixture, efficiency(drawn), size
    enough = drawn.sound and drawn.evidence.error <= goal and len(drawn.weights) >= least
    if enough or size >= most or not np.isfinite(drawn.evidence.value):
        return drawn, proposal
    pilots = 0
    while spent + size <= PILOT_SHARE * most:
        # Clipping keeps one lucky draw from capturing the whole fit.
        weights = np.minimum(drawn.weights, np.sort(drawn.weights)[-math.isqrt(size) // 4])
        ample = (
            drawn.evidence.ess
            > importance.DRAWS_TO_SPLIT * mixture.dimension * len(mixture.share) / 2
        )
        if pilots > 1 and ample and efficiency(drawn) < BENT:
            mixture = mixture.split()
        for _ in range(EM_STEPS if weights.any() else 0):
            mixture = mixture.refitted(drawn.points, weights)
        # Stop once the draws that the goal asks for are no more than another pilot would take.
        needed = len(drawn.weights) * (drawn.evidence.error / goal) ** 2
        size, pilots = min(2 * size, LARGEST_PILOT), pilots + 1
        if drawn.sound and (efficiency(drawn) > EFFICIENT or needed < 4 * size):
            best = mixture
            break
        drawn, spent = run(mixture, size, size), spent + size
        if efficiency(drawn) > record / 2:
            best, record = mixture, max(record, efficiency(drawn))
    drawn = run(best, max(most - spent, FIRST), min(max(least, FIRST), most))
    return drawn, Proposal(best, proposal.free)
