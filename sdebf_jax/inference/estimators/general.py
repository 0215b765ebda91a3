"""Importance sampling for any drift and prior, from a proposal built on the posterior's modes."""

import dataclasses
import math

import numpy as np

from sdebf_jax.inference.estimators import coordinates, importance
from sdebf_jax.inference.estimators.importance import Sample
from sdebf_jax.inference.estimators.mixture import MAX_COMPONENTS, Mixture
from sdebf_jax.inference.estimators.modes import Modes, find_modes
from sdebf_jax.inference.estimators.problems import Problems
from sdebf_jax.inference.estimators.target import Target, target
from sdebf_jax.kernels import table
from sdebf_jax.model.bases import Curve

CANDIDATES = 2048
STARTS = 48
MAX_SEARCHES = 6
CORRECTABLE, SAME_MODES = 0.08, 3.0  # interpolation errors, in nats


def search(density: Target, rng: np.random.Generator) -> tuple[Modes, bool]:
    """The modes, and whether the search looks complete.

    It goes on, with more candidates, while new starts find mass that the earlier ones missed.
    """
    d, modes = density.dimension, None
    for attempt in range(MAX_SEARCHES):
        key = rng.integers(2**32, size=2, dtype=np.uint32)
        z = np.asarray(coordinates.draw(density.coordinates, key, CANDIDATES)[0])[density.free].T
        # The data can carry a mode far into the prior's tails.
        z = np.vstack([z, 2.5 * rng.standard_normal((CANDIDATES * 2 ** min(attempt, 3), d))])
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
    problem: Problems,
    rng: np.random.Generator,
    goal: float,
    most: int,
    least: int = 2048,
    found: tuple[Modes, bool] | None = None,
) -> tuple[Sample, Problems]:
    """Estimate the evidence of the only problem, keeping draws of the free rows of z.

    A non-linear drift's table is refined until it is close; a finer one corrects what remains.
    `found` is the result of `search` on a coarser table.

    Returns:
        The sample, and the problem on the table that it was drawn for.
    """
    density = target(problem)

    def labelled(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return density.log_posterior(points), points

    complete = True
    if density.dimension == 0:
        point = np.zeros((1, 0))
        sample = Sample(point, np.ones(1), density.log_posterior(point)[0], 0.0, math.nan, True)
    else:
        modes, complete = found or search(density, rng)
        if found:
            modes = find_modes(density.log_posterior, modes.point)
        mixture = importance.adapt(density.log_posterior, Mixture.about(modes, axes=False), rng)
        sample = importance.integrate(labelled, mixture, rng, goal, 1024, 1024)
    probes = sample.resampled(256, rng)
    finest, interpolation = problem, interpolation_error(problem, probes)
    if interpolation > CORRECTABLE and problem.summary.refine is not None:
        keep = density.dimension > 0 and interpolation < SAME_MODES
        return sample_target(
            _finer(problem), rng, goal, most, least, (modes, complete) if keep else None
        )
    if density.dimension:
        sample = importance.integrate(labelled, mixture, rng, goal, most, least)
    while interpolation > goal and finest.summary.refine is not None:
        finest = _finer(finest)
        interpolation = interpolation_error(finest, probes)

    value, error = sample.log_value, math.hypot(sample.error, interpolation)
    if finest is not problem:
        points = sample.resampled(2048, rng)
        ratios = np.exp(target(finest).log_posterior(points) - density.log_posterior(points))
        value += math.log(ratios.mean())
        error = math.hypot(error, ratios.std() / math.sqrt(min(len(ratios), sample.ess)))
    return sample._replace(log_value=value, error=error, sound=sample.sound and complete), problem


def _finer(problem: Problems) -> Problems:
    assert problem.summary.refine is not None
    return dataclasses.replace(problem, summary=problem.summary.refine())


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
