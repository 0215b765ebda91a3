"""The likelihood of Euler increments, and the one-pass statistics that replace the data.

Every function takes flat increments: the state `x` at the left end, the change `dx`, the time step
`dt` and the diffusion coefficient `sigma` at the left end, each of shape (m,). An entry with
`dx = dt = 0` adds nothing, so padding only needs a valid `x` and `sigma`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Statistics(NamedTuple):
    """Sufficient statistics of a drift sum_lk w_lk g_l(z) psi_k(x): log L = w.u - w'Vw / 2.

    They add over increments, individuals and devices. Index 0 of the covariate axes is g_0 = 1.
    """

    u: jax.Array  # (q, k): sum f dx / sigma^2, with f = g (x) psi
    V: jax.Array  # (q, k, q, k): sum f f' dt / sigma^2


def ito_sums(
    drift: jax.Array, dx: jax.Array, dt: jax.Array, sigma: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """U and V of the paper's (2.4) as left-point sums, given the drift at each left end.

    >>> x, dx, dt = jnp.array([1.0, 2.0]), jnp.array([1.0, -1.0]), jnp.array([0.1, 0.9])
    >>> [round(float(value), 4) for value in ito_sums(x, dx, dt, jnp.ones(2))]
    [-1.0, 3.7]
    """
    weighted = drift / sigma**2
    return jnp.sum(weighted * dx), jnp.sum(weighted * drift * dt)


def log_likelihood(drift: jax.Array, dx: jax.Array, dt: jax.Array, sigma: jax.Array) -> jax.Array:
    """The log density U - V / 2 against the driftless process, the paper's (2.5)."""
    U, V = ito_sums(drift, dx, dt, sigma)
    return U - V / 2


def with_intercept(g: jax.Array) -> jax.Array:
    """Put a row of ones above covariates of shape (p, ...)."""
    return jnp.concatenate([jnp.ones_like(g, shape=(1, *g.shape[1:])), g])


def sufficient_statistics(
    psi: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    dx: jax.Array,
    dt: jax.Array,
    g: jax.Array,
    sigma: jax.Array,
) -> Statistics:
    """Reduce increments to `(u, V)`.

    Args:
        psi: The basis, taking states (m,) to (k, m).
        x: States at the left ends, (m,).
        dx: Changes of state, (m,).
        dt: Time steps, (m,).
        g: Transformed covariates at the left ends, (p, m), without the intercept.
        sigma: Diffusion coefficients at the left ends, (m,).
    """
    features = with_intercept(g)[:, None, :] * (psi(x) / sigma[None, :])[None, :, :]
    q, k, m = features.shape
    flat = features.reshape(q * k, m)
    u = jnp.matmul(flat, dx / sigma, precision="highest")
    V = jnp.matmul(flat * dt[None, :], flat.T, precision="highest")
    return Statistics(u.reshape(q, k), V.reshape(q, k, q, k))


def bilinear_log_likelihood(stats: Statistics, xi: jax.Array, beta: jax.Array) -> jax.Array:
    """log L at w = xi (x) beta, from the statistics alone.

    `xi` is (q, ...) and `beta` (k, ...), with any batch along the trailing axes. The sums are
    written out over each pair once, so that a small model fuses into a single vectorised loop.
    """
    (q, k), (u, V) = stats.u.shape, stats
    V = V + V.transpose(0, 3, 2, 1)
    pairs = [
        (i, j, beta[i] * beta[j] / (2 if i == j else 1)) for i in range(k) for j in range(i, k)
    ]
    total = jnp.zeros_like(xi[0])
    for a in range(q):
        row = sum(u[a, i] * beta[i] for i in range(k))
        for b in range(a, q):
            weight = sum(V[a, i, b, j] * pair for i, j, pair in pairs)
            row -= weight * xi[b] / (2 if a == b else 1)
        total += row * xi[a]
    return total
