"""Importance sampling for any drift and prior, from a proposal built on the posterior's modes."""

import dataclasses
import math

import numpy as np

from sdebf_jax.inference import coordinates, importance
from sdebf_jax.inference.importance import Sample
from sdebf_jax.inference.mixture import MAX_COMPONENTS, Mixture
from sdebf_jax.inference.modes import Modes, find_modes
from sdebf_jax.inference.problems import Problems
from sdebf_jax.inference.target import Target, target
from sdebf_jax.kernels import table
from sdebf_jax.model.placed import Curve

CANDIDATES = 2048
STARTS = 48
MAX_SEARCHES = 4


def search(density: Target, rng: np.random.Generator) -> tuple[Modes, bool]:
    """The modes, and whether the search looks complete.

    It goes on, with more candidates, while new starts find mass that the earlier ones missed.
    """
    d, modes = density.dimension, None
    for attempt in range(MAX_SEARCHES):
        key = rng.integers(2**32, size=2, dtype=np.uint32)
        z = np.asarray(coordinates.draw(density.coordinates, key, CANDIDATES)[0])[density.free].T
        # The data can carry a mode far into the prior's tails.
        z = np.vstack([z, 2.5 * rng.standard_normal((CANDIDATES * 2**attempt, d))])
        height = density.log_posterior(z)
        likely = np.argsort(-(height + np.sum(z**2, axis=1) / 2))[: STARTS // 2]
        finite = np.flatnonzero(np.isfinite(height))
        if not len(finite):
            raise ValueError(
                "The drift is undefined on these states for every draw from the prior."
            )
        starts = z[
            np.concatenate([np.argsort(-height)[: STARTS // 3], likely, finite[: STARTS // 6]])
        ]
        if modes is not None:
            starts = np.vstack([modes.point[:MAX_COMPONENTS], starts])
        before, modes = modes, find_modes(density.log_posterior, starts)
        if before is not None and _unexplained(before, modes) < 1e-3:
            return modes, True
    assert modes is not None
    return modes, False


def sample_target(
    problem: Problems, rng: np.random.Generator, goal: float, most: int, least: int = 2048
) -> tuple[Sample, Problems]:
    """Estimate the evidence of the only problem, keeping draws of the free rows of z.

    Returns:
        The sample, and the problem on the table that was fine enough for it.
    """
    density = target(problem)
    complete = True
    if density.dimension == 0:
        point = np.zeros((1, 0))
        pilot = Sample(point, np.ones(1), density.log_posterior(point)[0], 0.0, math.nan, True)
    else:
        modes, complete = search(density, rng)
        mixture = importance.adapt(density.log_posterior, Mixture.about(modes, axes=False), rng)

        def labelled(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return density.log_posterior(points), points

        pilot = importance.integrate(labelled, mixture, rng, goal, 1024, 1024)
    interpolation = interpolation_error(problem, pilot.resampled(256, rng))
    if interpolation > goal and problem.summary.refine is not None:
        finer = dataclasses.replace(problem, summary=problem.summary.refine())
        return sample_target(finer, rng, goal, most, least)
    sample = pilot
    if density.dimension:
        sample = importance.integrate(labelled, mixture, rng, goal, most, least)
    error = math.hypot(sample.error, interpolation)
    return sample._replace(error=error, sound=sample.sound and complete), problem


def interpolation_error(problem: Problems, points: np.ndarray, collapse: bool = True) -> float:
    """How far a table's top moments move the log likelihood, at posterior draws."""
    if not isinstance(problem.summary.placed, Curve):
        return 0.0
    fine, coarse = (
        target(problem, collapse, order).log_posterior(points)
        for order in (table.ORDER, table.ORDER - 2)
    )
    used = np.isfinite(fine)
    return float(np.sqrt(np.mean((fine[used] - coarse[used]) ** 2))) if used.any() else math.inf


def _unexplained(before: Modes, after: Modes) -> float:
    """The share of the mass in modes that lie far from all those found before."""
    offsets = after.point[None] - before.point[:, None]
    distance = np.sum((offsets @ np.linalg.inv(before.root).mT) ** 2, axis=2).min(axis=0)
    mass = np.exp(after.log_mass - after.log_mass.max())
    return float(mass[distance > 25 + 2 * offsets.shape[2]].sum() / mass.sum())
