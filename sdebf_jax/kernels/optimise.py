"""Maximum likelihood by optax's L-BFGS, from several starts at once.

The likelihood is quadratic in xi, so xi is solved for exactly and only the drift's own
coefficients are searched. That removes the ridge (c xi, beta / c) and most of the iterations.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdebf_jax.kernels.statistics import Statistics

UNROLLED = 8  # the largest matrix whose elimination is written out
POWER_STEPS = 4


class Maximum(NamedTuple):
    """Where one run of the optimiser ended."""

    point: jax.Array
    value: jax.Array  # -inf if the start was not valid
    converged: jax.Array  # the value is finite and the gradient is small
    steps: jax.Array


class BilinearFit(NamedTuple):
    """The maximum likelihood point of its ridge with |xi| = |beta| and xi_0 >= 0."""

    xi: jax.Array  # (q,)
    beta: jax.Array  # (k,)
    log_likelihood: jax.Array
    converged: jax.Array


def maximise(
    objective: Callable[[jax.Array], jax.Array], start: jax.Array, max_steps: int = 200
) -> Maximum:
    """Run L-BFGS on a function whose value and curvature are of order 1. Add `vmap` for starts."""
    import optax

    def loss(point: jax.Array) -> jax.Array:
        return -objective(point)

    solver = optax.lbfgs(memory_size=min(max(len(start), 2), 10))
    tolerance = jnp.finfo(start.dtype).eps ** 0.5

    def step(carry: tuple[Maximum, jax.Array, Any, jax.Array]) -> tuple[Any, ...]:
        (point, height, _, steps), grad, state, _ = carry
        move, state = solver.update(grad, state, point, value=-height, grad=grad, value_fn=loss)
        value, slope = (optax.tree_utils.tree_get(state, name) for name in ("value", "grad"))
        taken = jnp.isfinite(value + jnp.sum(slope)) & (value <= tolerance - height)
        moved, grad = jnp.where(taken, point + move, point), jnp.where(taken, slope, grad)
        small = jnp.linalg.norm(grad) < tolerance
        going = ~small & jnp.any(moved != point) & (steps + 1 < max_steps)
        return (
            Maximum(moved, jnp.where(taken, -value, height), small, steps + 1),
            grad,
            state,
            going,
        )

    value, grad = jax.value_and_grad(loss)(start)
    valid = jnp.isfinite(value + jnp.sum(grad))
    small = valid & (jnp.linalg.norm(grad) < tolerance)
    first = Maximum(start, jnp.where(valid, -value, -jnp.inf), small, jnp.int32(0))
    # Optax makes some of its state in the default float type, whatever that of the point.
    state = jax.tree.map(
        lambda x: x.astype(start.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x,
        solver.init(start),
    )
    return lax.while_loop(lambda carry: carry[3], step, (first, grad, state, valid & ~small))[0]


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
    if size > UNROLLED:
        return lax.fori_loop(0, size, eliminate, rows)[:, size:]
    return functools.reduce(lambda rows, j: eliminate(j, rows), range(size), rows)[:, size:]  # type: ignore[arg-type]


def profile(a: jax.Array, A: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The maximum of a.xi - xi'A xi / 2, and the xi that attains it.

    The gradient in xi is zero there, so derivatives of the maximum need not pass through it.
    """
    W = whitener(lax.stop_gradient(A))
    xi = _times(W.T, _times(W, lax.stop_gradient(a)))
    return jnp.sum(xi * (a - _times(A, xi) / 2)), xi


@jax.jit
def maximum_likelihood(stats: Statistics, starts: jax.Array | None = None) -> BilinearFit:
    """Maximise `bilinear_log_likelihood` over xi and beta. Use `vmap` for many data sets.

    Args:
        stats: One data set's `(u, V)`, in any units.
        starts: (starts, k) values of beta. By default k + 1 directions are tried.

    >>> stats = Statistics(jnp.array([[2.0], [1.0]]), jnp.eye(2).reshape(2, 1, 2, 1))
    >>> found = maximum_likelihood(stats)
    >>> round(float(found.log_likelihood), 4), round(float(found.xi[1] / found.xi[0]), 4)
    (2.5, 0.5)
    """
    u, V = stats
    q, k = u.shape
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
    by_pair = V.transpose(0, 2, 1, 3).reshape(q * q, k * k)

    def best_xi(beta: jax.Array) -> tuple[jax.Array, jax.Array]:
        pairs = (beta[:, None] * beta[None, :]).ravel()
        return profile(_times(u, beta), _times(by_pair, pairs).reshape(q, q))

    if starts is None:
        leading = jnp.asarray(np.sqrt(np.arange(1, k + 1)), u.dtype)
        for _ in range(POWER_STEPS):  # the answer, were V a Kronecker product
            leading = _times(u.T, _times(u, leading))
        points = jnp.concatenate([leading[None], jnp.eye(k, dtype=u.dtype)])
    else:
        points = jnp.matmul(
            starts, jnp.matmul(gram, terms.T, precision="highest"), precision="highest"
        )
    lengths = jnp.linalg.norm(points, axis=1, keepdims=True)
    points = points / jnp.where(lengths > 0, lengths, 1)
    runs = jax.vmap(lambda start: maximise(lambda beta: best_xi(beta)[0], start))(points)
    # Among runs that tie to rounding, prefer one that converged.
    best = jnp.argmax(runs.value + 64 * jnp.finfo(u.dtype).eps * runs.converged)
    value, xi = best_xi(runs.point[best])
    xi, beta = size * _times(columns.T, xi), _times(terms.T, runs.point[best])
    balance = jnp.sqrt(jnp.linalg.norm(beta) / jnp.linalg.norm(xi))
    balance = jnp.where(size > 0, jnp.copysign(balance, xi[0]), 1)
    converged = runs.converged[best] & jnp.isfinite(size + jnp.sum(stats.V))
    return BilinearFit(xi * balance, beta / balance, value * size**2, converged)


def _times(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """A product that fuses under `vmap`, where a batch of tiny `matmul`s is slow."""
    if len(vector) > UNROLLED:
        return jnp.matmul(matrix, vector, precision="highest")
    return functools.reduce(jnp.add, (matrix[:, j] * vector[j] for j in range(len(vector))))


def _mixed(stats: Statistics, rows: jax.Array) -> Statistics:
    """The statistics of new columns, which are `rows` of weights on the old."""
    V = jnp.einsum("al,lkmj,bm->akbj", rows, stats.V, rows, precision="highest")
    return Statistics(jnp.matmul(rows, stats.u, precision="highest"), V)
