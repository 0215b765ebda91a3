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
from sdebf_jax.mixed.refinement import mean_error, scatter

MOST_SHARED = 512  # draws
UNLIKE = 1.0  # nats of scatter in the log ratio, beyond which two posteriors are too different
MOVED = 0.4  # times that scatter and the corrections', the error of sharing those corrections


class Pivot(NamedTuple):
    """The model to which others are linked."""

    approximation: Approximation
    evidence: LogEvidence  # with its corrections
    goal: float  # the error that was aimed at
    normals: np.ndarray  # (MOST_SHARED, its free parameters): posterior draws, in random order
    log_density: LogDensity
    scatter: float  # of the corrections over its posterior
    known: list[float]  # `log_density` at as many of `normals` as have been used


class Link(NamedTuple):
    """The other model's evidence, and its posterior."""

    evidence: LogEvidence
    normals: np.ndarray  # (count, its free parameters)
    weights: np.ndarray  # (count,)


@np.errstate(all="ignore")
def link(
    pivot: Pivot, log_density: LogDensity, free: np.ndarray, goal: float, most: int, seed: int
) -> Link | None:
    """With up to `most` draws, for an error of `goal`; None if the models are too unlike."""
    mode = pivot.approximation.mode
    theirs, size = mode.free, min(mode.evaluator.batch, len(pivot.normals))
    normals = np.random.default_rng(seed).standard_normal((len(pivot.normals), len(free)))
    normals[:, theirs] = pivot.normals
    standard = (-(normals**2) / 2 - LOG_ROOT_TWO_PI) @ (1.0 * theirs - free)
    logs = np.zeros(0)
    while True:
        if len(pivot.known) < size:
            pivot.known.extend(pivot.log_density(pivot.normals[len(pivot.known) : size]))
        logs = np.append(logs, log_density(normals[len(logs) : size, free]))
        ratios = logs + standard[:size] - pivot.known[:size]
        if not (spread := scatter(ratios)) < UNLIKE:
            return None
        if (error := mean_error(ratios)) <= goal or 2 * size > min(most, len(normals)):
            break
        size *= 2
    weights = softmax(ratios)
    evidence = pivot.evidence._replace(
        value=pivot.evidence.value + log_sum(ratios) - math.log(size),
        error=math.hypot(pivot.evidence.error, error, MOVED * spread * pivot.scatter),
        ess=min(1 / (weights @ weights), pivot.evidence.ess),
    )
    return Link(evidence, normals[:size, free], weights)
