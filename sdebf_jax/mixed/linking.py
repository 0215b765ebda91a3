"""A model's evidence as a ratio to that of a similar one, from a few draws that both share.

Each model's posterior is a density f on standard normals, one for each parameter that it frees.
Give each model N(0, 1) on the normals that only the other has. Then Z' / Z is the mean of f' / f
over the first posterior. What the approximations miss is much the same in both, and cancels.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from sdebf_jax.inference.estimators.modes import LogDensity
from sdebf_jax.inference.spaces.space import log_sum
from sdebf_jax.kernels.interfaces import LogEvidence
from sdebf_jax.kernels.priors import LOG_ROOT_TWO_PI
from sdebf_jax.mixed.approximation import Approximation
from sdebf_jax.mixed.refinement import Correction, Gains, Remembered, Stopping, mean_error, scatter

MOST_SHARED = 2048  # draws
UNLIKE = 1.0  # nats of scatter in the log ratio, beyond which two posteriors are too different
MOVED = 0.4  # times that scatter and the corrections', the error of sharing those corrections


class Pivot(NamedTuple):
    """The model to which others are linked."""

    approximation: Approximation
    evidence: LogEvidence  # with its corrections
    goal: float  # the error that was aimed at
    log_density: Remembered  # at MOST_SHARED posterior draws of its normals, in random order
    gains: Remembered  # `Gains` at the same draws
    tilt: np.ndarray  # (MOST_SHARED,): the part of those for which the draws are already weighted
    scatter: float  # of the corrections over its posterior


class Link(NamedTuple):
    """The other model's evidence, and its posterior."""

    evidence: LogEvidence
    thetas: np.ndarray  # (count, D)
    weights: np.ndarray  # (count,)


@np.errstate(all="ignore")
def link(
    pivot: Pivot, other: Approximation, log_density: LogDensity, limits: Stopping, seed: int
) -> Link | None:
    """None if the models are too unlike, or would be linked no better than `limits.error`."""
    mode, free = pivot.approximation.mode, other.mode.free
    normals = np.random.default_rng(seed).standard_normal((MOST_SHARED, len(free)))
    normals[:, mode.free] = pivot.log_density.points
    standard = (-(normals**2) / 2 - LOG_ROOT_TWO_PI) @ (1.0 * mode.free - free)
    logs = Remembered(log_density, normals[:, free])
    sizes = limits.sizes(mode.evaluator, MOST_SHARED)
    for size in sizes:
        ratios = logs.first(size) + standard[:size] - pivot.log_density.first(size)
        spread = scatter(ratios)
        # The shared draws are themselves a sample of the pivot's, which no number of them mends.
        error, floor = mean_error(ratios), spread / math.sqrt(pivot.evidence.ess)
        within_reach = math.hypot(spread / math.sqrt(sizes[-1]), floor)
        if not (spread < UNLIKE and within_reach < max(limits.goal, limits.error)):
            return None
        if error <= limits.goal:
            break
    thetas, weights = other.transport(logs.points[:size])[0], softmax(ratios)
    moved = Correction(0.0, MOVED * spread * pivot.scatter)
    if moved.error > limits.goal:
        moved = min(moved, _moved(pivot, thetas, ratios, limits), key=lambda one: one.error)
    evidence = pivot.evidence._replace(
        value=pivot.evidence.value + log_sum(ratios) - math.log(size) + moved.value,
        error=math.hypot(pivot.evidence.error, error, floor, moved.error),
        ess=min(1 / (weights @ weights), pivot.evidence.ess),
    )
    return Link(evidence, thetas, weights)


def _moved(pivot: Pivot, thetas: np.ndarray, ratios: np.ndarray, limits: Stopping) -> Correction:
    """How much more the finer likelihoods add to the other model's evidence than to the pivot's.

    It is the log of Z' / Z under them less the same without, both from the first few draws.
    """
    evaluator, signs = pivot.approximation.mode.evaluator, np.array([1, -1, -1, 1])
    theirs = Remembered(pivot.gains.function, thetas)
    for size in limits.sizes(Gains(evaluator), len(thetas)):
        mine, other = (one.first(size) - pivot.tilt[:size] for one in (pivot.gains, theirs))
        logs = np.array([ratios[:size] + other, mine, ratios[:size], np.zeros(size)])
        error = max(float(np.linalg.norm(signs @ softmax(logs, axis=1))), mean_error(other - mine))
        if not error > limits.goal:
            break
    return Correction(signs @ [log_sum(row) for row in logs], np.nan_to_num(error, nan=np.inf))
