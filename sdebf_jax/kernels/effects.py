"""What the data do not show: each individual's random effects, and each reading's error.

    dX_i = [phi_i(g) b(X_i - m_i) + shifts_i . g] dt + sigma(X_i) exp(s_i + slopes . g) dW

For a drift that is tied to zero, c_i b(X_i / c_i) takes the place of b(X_i - m_i).
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sdebf_jax.kernels import noise
from sdebf_jax.kernels.euler import drift_with_covariates
from sdebf_jax.kernels.sde import RandomEffect, ReadingPlan, System


def draw(effect: RandomEffect, replicate: jax.Array, individual: jax.Array) -> jax.Array:
    """Each individual's departure from the population's value."""
    normal = noise.normals(noise.replicate_key(effect.key, replicate), individual, 0)
    return jnp.asarray(effect.sd) * normal


def reading_error(
    readings: ReadingPlan, replicate: jax.Array, individual: jax.Array, reading: jax.Array
) -> jax.Array:
    """The error in each individual's reading of that number, counted from 0."""
    normal = noise.normals(noise.replicate_key(readings.key, replicate), individual, reading)
    return jnp.asarray(readings.error) * normal


def own_drift(system: System, departures: Sequence[Any], x: jax.Array, g: Any, t: Any) -> jax.Array:
    """The drift at states x, covariates g (p, ...) and time t, with a departure for each effect."""
    xi = list(jnp.asarray(system.xi))
    shifts = None if system.shifts is None else list(jnp.asarray(system.shifts))
    size = None
    for effect, departure in zip(system.effects, departures, strict=True):
        if effect.role == "level":
            x = x - departure
        elif effect.role == "size":
            size = jnp.exp(departure)
            x = x / size
        elif effect.role == "xi":
            xi[effect.index] += departure
        elif shifts is not None:
            shifts[effect.index] += departure
    b = system.drift(x, system.beta, t) if system.timed else system.drift(x, system.beta)
    b = jnp.asarray(b, x.dtype)
    return drift_with_covariates(b if size is None else size * b, g, xi, shifts)


def own_sigma(system: System, departure: Any, sigma: jax.Array, g: Any) -> jax.Array:
    """The design's `sigma` times exp(departure + slopes . g). Either term may be absent."""
    if departure is not None:
        sigma = sigma * jnp.exp(departure)
    if system.sigma_slopes is not None:
        slopes = jnp.asarray(system.sigma_slopes)
        sigma = sigma * jnp.exp(sum(slope * g_l for slope, g_l in zip(slopes, g, strict=True)))
    return sigma
