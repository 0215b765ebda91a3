"""Importance sampling for any likelihood and prior, from a proposal built on the posterior's modes.

Points are the entries of the prior's coordinates z that an `Integrand` leaves to be sampled.
"""

import functools
import math

import jax
import numpy as np

from sdebf_jax.inference.estimators import importance
from sdebf_jax.inference.estimators.mixture import MAX_COMPONENTS, Mixture
from sdebf_jax.inference.estimators.modes import Modes, find_modes
from sdebf_jax.inference.estimators.results import Sample, estimate, failed
from sdebf_jax.kernels.integrand import Integrand
from sdebf_jax.kernels.interfaces import Estimator, Params, Prior, Status
from sdebf_jax.runtime import in_batches, jax_key

CANDIDATES = 2048
STARTS = 48
MAX_SEARCHES = 6
TAIL_SCALE = 2.5  # of further candidates, since the data can carry a mode far into the tails
UNEXPLAINED = 1e-3  # share of the mass that new starts may add to a complete search
FAR = 25  # squared standard deviations, beyond those that the dimension accounts for


def sample(
    integrand: Integrand, rng: np.random.Generator, goal: float, most: int, least: int
) -> Sample:
    """Estimate the evidence to a standard error of `goal`, with `least` to `most` draws."""
    density = functools.partial(log_posterior, jax.device_put(integrand), integrand.sampled)
    params = functools.partial(params_at, integrand)
    if not integrand.sampled.any():
        point = np.zeros((1, 0))
        found = estimate(density(point)[0], 0.0, math.nan, Status.OK, Estimator.IMPORTANCE)
        return Sample(point, np.ones(1), found, params)
    modes, complete = search(integrand, rng)
    if modes is None:
        return Sample(np.zeros((0, 0)), np.zeros(0), failed(Status.UNDEFINED_DRIFT))
    mixture = importance.adapt(density, Mixture.about(modes, axes=False), rng)
    drawn = importance.integrate(lambda z: (density(z), z), mixture, rng, goal, most, least)
    drawn = drawn._replace(params=params)
    return drawn if complete else drawn.amended(status=Status.INCOMPLETE_SEARCH)


def search(integrand: Integrand, rng: np.random.Generator) -> tuple[Modes | None, bool]:
    """The modes, or None if no candidate has any likelihood; and whether the search looks complete.

    It goes on, with more candidates, while new starts find mass that the earlier ones missed.
    """
    sampled, modes = integrand.sampled, None
    density = functools.partial(log_posterior, jax.device_put(integrand), sampled)
    for attempt in range(MAX_SEARCHES):
        z = np.asarray(prior_points(integrand.prior, jax_key(int(rng.integers(2**63)))))[sampled].T
        wide = rng.standard_normal((CANDIDATES * 2 ** min(attempt, 3), sampled.sum()))
        z = np.vstack([z, TAIL_SCALE * wide])
        height = density(z)
        if not len(finite := np.flatnonzero(np.isfinite(height))):
            return modes, False
        likeliest = np.argsort(-(height + np.sum(z**2, axis=1) / 2))[: STARTS // 2]
        highest = np.argsort(-height)[: STARTS // 3]
        starts = z[np.concatenate([highest, likeliest, finite[: STARTS // 6]])]
        if modes is not None:
            starts = np.vstack([modes.point[:MAX_COMPONENTS], starts])
        before, modes = modes, find_modes(density, starts)
        if before is not None and _unexplained(before, modes) < UNEXPLAINED:
            return modes, True
    return modes, False


def log_posterior(integrand: Integrand, sampled: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Prior times likelihood at `points` (count, sampled entries)."""
    return in_batches(functools.partial(_log_posterior, integrand), _embedded(sampled, points))


def params_at(integrand: Integrand, points: np.ndarray, rng: np.random.Generator) -> Params:
    """The coefficients at `points` (count, sampled entries), along a last axis."""
    z, normal = (
        _embedded(integrand.sampled, points),
        rng.normal(size=(integrand.collapsed, len(points))),
    )
    return in_batches(functools.partial(_params, integrand), z, normal)


@jax.jit
def prior_points(prior: Prior, key: jax.Array) -> jax.Array:
    """(d, CANDIDATES) draws of z."""
    return prior.draw(key, CANDIDATES)


def _embedded(sampled: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(d, count): all of z."""
    z = np.zeros((len(sampled), len(points)))
    z[sampled] = points.T
    return z


@jax.jit
def _log_posterior(integrand: Integrand, z: jax.Array) -> jax.Array:
    return jax.vmap(lambda z: integrand.log_likelihood(z) + integrand.log_prior(z), 1)(z)


@jax.jit
def _params(integrand: Integrand, z: jax.Array, normal: jax.Array) -> Params:
    return jax.vmap(integrand.params, 1, -1)(z, normal)


def _unexplained(before: Modes, after: Modes) -> float:
    """The share of the mass in modes that lie far from all those found before."""
    offsets = after.point[None] - before.point[:, None]
    distance = np.sum((offsets @ np.linalg.inv(before.root).mT) ** 2, axis=2).min(axis=0)
    mass = np.exp(after.log_mass - after.log_mass.max())
    return float(mass[distance > FAR + 2 * offsets.shape[2]].sum() / mass.sum())
