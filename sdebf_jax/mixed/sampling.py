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
EFFICIENT = 0.15  # the effective share of the draws, beyond which refitting gains too little
UNEVEN = 0.15  # the least variance that weights of mean 1 are taken to have
TO_SPLIT = 4  # effective draws for each parameter of a component, from which it is split
PILOT_SHARE = 0.4  # of the budget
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

    def run(mixture: Mixture, most: int, trial: int, efficient: float) -> Sample:
        """Give up after `trial` draws, unless that share of them is effective."""

        def abandon(drawn: Sample) -> bool:
            return len(drawn.weights) == trial and drawn.evidence.ess < efficient * trial

        limits = goal, most, least, max(goal, HARMLESS), abandon
        drawn = importance.integrate(lambda z: (log_density(z), z), mixture, rng, *limits)
        # The replicates' scatter misses a heavy tail, which could hold as much again as its top.
        return drawn.amended(error=math.hypot(drawn.evidence.error, drawn.weights.max() / 2))

    # Where the goal is close, a few draws could seem to meet it by chance.
    least = min(max(least, 2 ** math.ceil(math.log2(UNEVEN / goal**2))), most)
    mixture, trial, spent = proposal.mixture, max(FIRST, 2 ** math.ceil(math.log2(least))), 0
    while True:
        patient = spent + trial > PILOT_SHARE * most or trial > LARGEST_PILOT
        drawn = run(mixture, most - spent, trial, 0 if patient else EFFICIENT)
        met = drawn.sound and drawn.evidence.error <= goal
        if patient or met or len(drawn.weights) != trial or not np.isfinite(drawn.evidence.value):
            return drawn, Proposal(mixture, proposal.free)
        # Clipping keeps one lucky draw from capturing the whole fit.
        weights = np.minimum(drawn.weights, np.sort(drawn.weights)[-math.isqrt(trial) // 4])
        if spent and drawn.evidence.ess > TO_SPLIT * mixture.dimension * len(mixture.share):
            mixture = mixture.split()
        for _ in range(EM_STEPS if weights.any() else 0):
            mixture = mixture.refitted(drawn.points, weights)
        spent, trial = spent + trial, 2 * trial
