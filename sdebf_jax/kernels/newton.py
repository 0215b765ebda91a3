"""Maximum likelihood of the paper's model, by Newton's method, for many data sets at once.

The likelihood is quadratic in xi, so xi is solved for exactly and only the drift's own
coefficients are searched, by Newton's method. That removes the ridge (c xi, beta / c) and most of
the iterations.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdebf_jax.kernels.statistics import Statistics

UNROLLED = 8  # the longest sum that is written out
POWER_STEPS = 4
MAX_STEPS = 200


class BilinearFit(NamedTuple):
    """The maximum likelihood point of its ridge with |xi| = |beta| and xi_0 >= 0."""

    xi: jax.Array  # (q,)
    beta: jax.Array  # (k,)
    log_likelihood: jax.Array
    converged: jax.Array


def whitener(A: jax.Array) -> jax.Array:
    """A triangular W with W A W' = I, for semidefinite A, by Gram-Schmidt in plain `jnp`.

    The row of a coordinate that earlier ones explain is zero.
    """
    size = len(A)
    floor = jnp.finfo(A.dtype).eps ** 0.8 * jnp.diagonal(A)

    def eliminate(j: jax.Array, rows: jax.Array) -> jax.Array:
        pivot = rows[j, j]
        kept = pivot > floor[j]
        scale = kept * lax.rsqrt(jnp.where(kept, pivot, 1))
        row, below = rows[j] * scale, jnp.arange(size)[:, None] - j
        return jnp.where(below == 0, row[None], rows - (below > 0) * row[:size, None] * row[None])

    rows = jnp.concatenate([A, jnp.eye(size, dtype=A.dtype)], axis=1)
    return lax.fori_loop(0, size, eliminate, rows, unroll=size <= 2)[:, size:]


@jax.jit
def maximum_likelihood(stats: Statistics, starts: jax.Array | None = None) -> BilinearFit:
    """Maximise `bilinear_log_likelihood` over xi and beta. Use `vmap` for many data sets.

    Derivatives in `stats` are exact: those of the log likelihood by the envelope theorem, and those
    of xi and beta by implicit differentiation. The latter are NaN where the point has none, as
    when two covariates repeat each other, or the search did not converge.

    Args:
        stats: One data set's `(u, V)`, in any units.
        starts: (starts, k) values of beta. By default k + 1 directions are tried.

    >>> stats = Statistics(jnp.array([[2.0], [1.0]]), jnp.eye(2).reshape(2, 1, 2, 1))
    >>> found = maximum_likelihood(stats)
    >>> round(float(found.log_likelihood), 4), round(float(found.xi[1] / found.xi[0]), 4)
    (2.5, 0.5)
    """
    return _maximum(stats, starts)


@jax.custom_jvp
def _maximum(stats: Statistics, starts: jax.Array | None) -> BilinearFit:
    u, V = stats
    k = u.shape[1]
    # Whiten both factors, and scale the likelihood to order 1.
    by_column = jnp.einsum("lklj->lkj", V)
    traces = jnp.einsum("lkk->l", by_column)[:, None, None]
    gram = jnp.sum(by_column / jnp.where(traces > 0, traces, 1), axis=0)
    terms = whitener(gram)
    u, V = _mixed(Statistics(u.T, V.transpose(1, 0, 3, 2)), terms)
    u, V = u.T, V.transpose(1, 0, 3, 2)
    columns = whitener(jnp.einsum("lkmk->lm", V) / k)
    u, V = _mixed(Statistics(u, V), columns)
    size = jnp.linalg.norm(u)
    u = u / jnp.where(size > 0, size, 1)
    if starts is None:
        leading = jnp.asarray(np.sqrt(np.arange(1, k + 1)), u.dtype)
        for _ in range(POWER_STEPS):  # the answer, were V a Kronecker product
            leading = times(u.T, times(u, leading))
        points = jnp.concatenate([leading[None], jnp.eye(k, dtype=u.dtype)])
    else:
        points = jnp.matmul(
            starts, jnp.matmul(gram, terms.T, precision="highest"), precision="highest"
        )
    runs, settled = jax.vmap(_newton, (None, 0))(Statistics(u, V), points)
    # Among runs that tie to rounding, prefer one that converged.
    best = jnp.argmax(runs.value + 64 * jnp.finfo(u.dtype).eps * settled)
    value, xi = runs.value[best], runs.xi[best]
    xi, beta = size * times(columns.T, xi), times(terms.T, runs.beta[best])
    balance = jnp.sqrt(jnp.linalg.norm(beta) / jnp.linalg.norm(xi))
    balance = jnp.where(size > 0, jnp.copysign(balance, xi[0]), 1)
    converged = settled[best] & jnp.isfinite(size + jnp.sum(stats.V))
    return BilinearFit(xi * balance, beta / balance, value * size**2, converged)


@_maximum.defjvp
def _maximum_jvp(
    primals: tuple[Statistics, jax.Array | None], tangents: tuple[Statistics, jax.Array | None]
) -> tuple[BilinearFit, BilinearFit]:
    """The score stays zero, so theta = (xi, beta) moves by -Hessian^-1 times its change."""
    stats, found = primals[0], _maximum(*primals)
    theta, q = jnp.concatenate([found.xi, found.beta]), len(found.xi)

    def height(theta: jax.Array, stats: Statistics) -> jax.Array:
        w = jnp.outer(theta[:q], theta[q:]).ravel()
        return times(w, stats.u.ravel() - times(stats.V.reshape(len(w), len(w)), w) / 2)

    # Both are linear in the statistics.
    gain, pull = jax.value_and_grad(height)(theta, tangents[0])
    curvature = -jax.hessian(height)(theta, stats)
    # Stiffen the ridge (c xi, beta / c). Afterwards leave out the move along it, so |xi| = |beta|.
    ridge, diagonal = jnp.concatenate([found.xi, -found.beta]), jnp.diagonal(curvature)
    stiff = diagonal * ridge
    root = whitener(curvature + jnp.outer(stiff, stiff) / times(stiff, ridge))
    move = times(root.T, times(root, pull))
    move -= ridge * (times(ridge, move) / times(ridge, ridge))
    # A column of zeros, which pads a smaller model, keeps its coefficient of zero.
    regular = found.converged & jnp.all((jnp.diagonal(root) > 0) | (diagonal == 0))
    move *= jnp.where(regular, 1, jnp.nan)
    unchanged: Any = np.zeros((), jax.dtypes.float0)  # the tangent of a boolean
    return found, BilinearFit(move[:q], move[q:], gain, unchanged)


class _Local(NamedTuple):
    """The profile likelihood about a unit vector beta."""

    beta: jax.Array
    xi: jax.Array
    value: jax.Array
    slope: jax.Array  # its length
    step: jax.Array  # Newton's, or a unit vector uphill where the profile is not concave


def _expand(stats: Statistics, beta: jax.Array) -> _Local:
    u, V = stats
    half = times(V, beta)
    W = whitener(times(half.swapaxes(1, 2), beta))
    xi = times(W.T, times(W, times(u, beta)))
    residual = u - times(half, xi)
    value, slope = times(times(u + residual, beta), xi) / 2, times(residual.T, xi)

    # With xi held the curvature is B. Solving for xi takes away C'C.
    B = times(times(V.transpose(1, 3, 0, 2), xi), xi)
    C = times(W[None], (residual - times(half.transpose(2, 1, 0), xi)).T[:, None])
    # The profile does not change along beta, so stiffen that direction, and any that has no data.
    ridge = beta[:, None] * (beta - slope)[None] - slope[:, None] * beta[None]
    ridge += jnp.finfo(u.dtype).eps ** 0.5 * jnp.eye(len(beta), dtype=u.dtype)
    roots = jax.vmap(whitener)(jnp.stack([B - times(C[:, None], C[None]) + ridge, B]))
    concave = jnp.all(jnp.diagonal(roots[0]) > 0)
    root = jnp.where(concave, roots[0], roots[1])
    step = times(root.T, times(root, slope))
    step = jnp.where(concave, step, _unit(step - beta * times(beta, step)))
    return _Local(beta, xi, value, _length(slope), step)


def _newton(stats: Statistics, start: jax.Array) -> tuple[_Local, jax.Array]:
    """Climb on the unit sphere with steps of a trusted length. Also says if it converged."""
    eps = jnp.finfo(start.dtype).eps

    def climbing(state: tuple[_Local, jax.Array, jax.Array]) -> jax.Array:
        here, radius, steps = state
        return (here.slope > eps**0.5) & (radius > eps) & (steps < MAX_STEPS)

    def climb(state: tuple[_Local, jax.Array, jax.Array]) -> tuple[_Local, jax.Array, jax.Array]:
        here, radius, steps = state
        length = jnp.minimum(_length(here.step), radius)
        there = _expand(stats, _unit(here.beta + length * _unit(here.step)))
        gain = there.value - here.value
        taken = (gain > 0) | ((gain > -(eps**0.5) * here.value) & (there.slope < here.slope))
        radius = jnp.where(taken, jnp.clip(2 * length, radius, 1), length / 4)
        return jax.tree.map(functools.partial(jnp.where, taken), there, here), radius, steps + 1

    # The first turn has no step, and only expands about the start.
    zero = jnp.zeros((), start.dtype)
    unknown = _Local(start, jnp.zeros_like(stats.u[:, 0]), zero - jnp.inf, zero + 1, 0 * start)
    end = lax.while_loop(climbing, climb, (unknown, zero + 0.5, jnp.int32(0)))[0]
    return end, end.slope <= eps**0.5


def times(left: jax.Array, right: jax.Array) -> jax.Array:
    """Sum a product over its last axis. It fuses under `vmap`, where tiny `matmul`s are slow."""
    right = lax.broadcast_to_rank(right, left.ndim)
    if right.shape[-1] > UNROLLED:
        return jnp.sum(left * right, axis=-1)
    return functools.reduce(jnp.add, (left[..., j] * right[..., j] for j in range(right.shape[-1])))


def _length(vector: jax.Array) -> jax.Array:
    return jnp.sqrt(times(vector, vector))


def _unit(vector: jax.Array) -> jax.Array:
    length = _length(vector)
    return vector / jnp.where(length > 0, length, 1)


def _mixed(stats: Statistics, rows: jax.Array) -> Statistics:
    """The statistics of new columns, which are `rows` of weights on the old."""
    V = jnp.einsum("al,lkmj,bm->akbj", rows, stats.V, rows, precision="highest")
    return Statistics(jnp.matmul(rows, stats.u, precision="highest"), V)
