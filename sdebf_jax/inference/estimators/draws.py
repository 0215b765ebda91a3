"""Posterior draws of one model's drift, for any drift and prior."""

from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from sdebf_jax.inference.estimators import methods
from sdebf_jax.inference.estimators.directions import conditional_draws
from sdebf_jax.inference.estimators.problems import Problems
from sdebf_jax.inference.estimators.target import Quadratic, Target, in_batches, target
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.model import families, priors
from sdebf_jax.model.bases import Basis
from sdebf_jax.runtime import float64


class Draws(NamedTuple):
    """Equally weighted draws of the drift (multipliers . c) function(x, outer) + shifts . c.

    Here c = (1, (g - centre) / scale) are the summary's standardised columns. Only the product is
    identified, not `multipliers` and `outer` apart.
    """

    multipliers: np.ndarray  # (draws, q)
    shifts: np.ndarray  # (draws, q)
    outer: np.ndarray  # (draws, size)
    function: Partial
    ess: float  # of the weighted sample that they were taken from; NaN after SMC
    reliable: bool


@float64()
def posterior_draws(
    summary: Summary,
    subset: Subsets,
    prior: priors.Default | priors.Each,
    count: int,
    seed: int = 0,
    index: int = 0,
) -> Draws:
    """Draw from the posterior of model `index` of `subset` on the only data set of `summary`."""
    problem = Problems.cross(summary, subset, prior).take([index])
    rng = methods.generator(problem, seed)
    sampler = methods.Importance(max(2**17, 8 * count), tolerance=0.05)
    sample, general = sampler.sample(problem, rng, least=max(4 * count, 2048))
    if not sample.sound:
        tempered = methods.SMC().sample(general or problem, rng)
        if tempered.sound:
            sample, general = tempered, general or problem
    kept, T = sample.resampled(count, rng), problem.slots.shape[1]
    inner, outer = (kept[:, :T], kept[:, T:]) if general is None else _unfold(general, kept, rng)

    placed = summary.placed
    if isinstance(placed, Basis):
        outer, function = outer @ problem.outer_map()[0].T, Partial(families.combine, placed.psi)
    else:
        function = placed.standard if problem.default else placed.b
    columns, M = problem.columns()[0], problem.multipliers
    multipliers, shifts = inner[:, :M] @ columns[:M], inner[:, M:] @ columns[M:]
    return Draws(multipliers, shifts, outer, function, sample.ess, sample.sound)


def _unfold(
    problem: Problems, points: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The inner and outer blocks at a target's points. A collapsed inner block is drawn."""
    density = target(problem)
    theta, (a, A, unit, outer) = in_batches(Partial(_quadratic, density), density.embed(points))
    eta = theta[: density.slots].T
    if density.collapsed:
        eta = conditional_draws(a.T, A.T, np.asarray(density.inner_mean()), rng)
    return eta * unit.T, outer.T


@jax.jit
def _quadratic(density: Target, z: jax.Array) -> tuple[jax.Array, Quadratic]:
    theta = density.coordinates.coefficients(z)
    return theta, density.quadratic(theta)
