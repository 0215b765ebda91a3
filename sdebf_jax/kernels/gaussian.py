"""Exact Gaussian integrals of a quadratic log likelihood, log L(e) = a.e - e'Ae / 2.

Batches lie along the last axis, where they vectorise. The factorisations are plain `jnp`, because
batched LAPACK calls are slow at these sizes and can deadlock on a CPU.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdebf_jax.kernels.elementary import log
from sdebf_jax.kernels.interfaces import Quadratic
from sdebf_jax.kernels.statistics import Statistics

MAX_TOURNAMENTS = 16
RIDGE = 32  # units in the last place


def project(stats: Statistics, beta: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The likelihood of xi given beta: log L = a.xi - xi'A xi / 2.

    Args:
        stats: `u` (q, k) and `V` (q, k, q, k).
        beta: (k,), or (k, batch).

    Returns:
        `a` (q,) and `A` (q, q), each followed by the batch axis if there is one.

    >>> stats = Statistics(jnp.array([[2.0]]), jnp.ones((1, 1, 1, 1)))
    >>> [value.item() for value in project(stats, jnp.array([3.0]))]
    [6.0, 9.0]
    """
    a = jnp.einsum("lk,k...->l...", stats.u, beta, precision="highest")
    pairs = beta[:, None] * beta[None, :]
    return a, jnp.einsum("lkmj,kj...->lm...", stats.V, pairs, precision="highest")


def integrate_out(
    a: jax.Array, A: jax.Array, mean: jax.Array, count: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Average the likelihood over its last `count` coordinates, each N(mean, 1).

    Args:
        a: (q,), or (q, batch).
        A: (q, q), or (q, q, batch).
        mean: (q,), or any shape (q, ...) that broadcasts against `a`.
        count: How many coordinates to integrate, as a Python integer.

    Returns:
        A constant, and `a` and `A` of the log likelihood that is left.

    >>> round(integrate_out(jnp.ones(1), jnp.ones((1, 1)), jnp.zeros(1), 1)[0].item(), 4)
    -0.0966
    """
    a, A, mean = map(jnp.asarray, (a, A, mean))
    q = len(a)

    def pivot(j: jax.Array | int, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        total, a, A = state
        row, h, m, curvature = A[j], a[j], mean[j], A[j, j]
        precision = 1 + curvature
        # (h + m)^2 / precision - m^2, arranged so that a narrow prior cancels nothing.
        gain = (h * (h + 2 * m) - curvature * m**2) / precision
        scaled = row / precision[None]
        return (
            total + (gain - log(precision)) / 2,
            a - scaled * (h + m)[None],
            A - scaled[:, None] * row[None, :],
        )

    start = (jnp.zeros_like(a[0]), a, A)
    # A single pivot is left to fuse with the slices below, which then skip its row and column.
    total, a, A = pivot(q - 1, start) if count == 1 else lax.fori_loop(q - count, q, pivot, start)
    return total, a[: q - count], A[: q - count, : q - count]


def standardised(quadratic: Quadratic, mean: jax.Array, sd: jax.Array) -> Quadratic:
    """The likelihood of eta, where e = mean + sd * eta and all three have shape (q,)."""
    a, A, constant = quadratic
    pull = jnp.sum(A * mean[None], axis=1)
    constant += jnp.sum(mean * (a - pull / 2))
    return Quadratic((a - pull) * sd, A * sd[:, None] * sd[None, :], constant)


def log_mean_likelihood(quadratic: Quadratic, mean: jax.Array, sd: jax.Array) -> jax.Array:
    """log E L for independent coefficients e ~ N(mean, sd^2)."""
    a, A, constant = standardised(quadratic, mean, sd)
    return constant + integrate_out(a, A, jnp.zeros_like(a), len(a))[0]


def posterior_draw(
    quadratic: Quadratic, mean: jax.Array, sd: jax.Array, normal: jax.Array
) -> jax.Array:
    """A draw of e from N(mean, sd^2) times the likelihood, given standard normals (q,)."""
    a, A, _ = standardised(quadratic, mean, sd)
    q, index = len(a), jnp.arange(len(a))

    def eliminate(j: jax.Array, rows: jax.Array) -> jax.Array:
        row = rows[j] * lax.rsqrt(jnp.maximum(rows[j, j], 1))  # less than 1 only by rounding
        return (rows - jnp.where(index > j, row[:q], 0)[:, None] * row[None]).at[j].set(row)

    # With precision I + A = U'U, the rows become (U, U'^-1 a), and U eta = U'^-1 a + normal.
    rows = lax.fori_loop(0, q, eliminate, jnp.column_stack([A + jnp.eye(q, dtype=A.dtype), a]))

    def substitute(done: jax.Array, eta: jax.Array) -> jax.Array:
        j = q - 1 - done
        rest = rows[j, q] + normal[j] - jnp.sum(rows[j, :q] * eta)
        return eta.at[j].set(rest / jnp.maximum(rows[j, j], 1))

    return mean + sd * lax.fori_loop(0, q, substitute, jnp.zeros_like(a))


def diagonalise(A: jax.Array, vectors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Eigenvalues of semidefinite `A` (q, q, batch), and `vectors` (q, m, batch) in its eigenbasis.

    Jacobi rotations keep small eigenvalues accurate however unequal the scales of the coordinates.
    """
    size = A.shape[0]
    if size == 1:
        return A[0], vectors
    # Collinear coordinates get a tiny positive eigenvalue. With zero, the rounding error in their
    # slope would pass for a likelihood that rises without limit.
    A = A * (1 + RIDGE * jnp.finfo(A.dtype).eps * jnp.eye(size, dtype=A.dtype)[:, :, None])
    if size % 2:
        A = jnp.pad(A, ((0, 1), (0, 1), (0, 0)))
        vectors = jnp.pad(vectors, ((0, 1), (0, 0), (0, 0)))
    q = A.shape[0]
    half = q // 2
    # Row i meets row i + half. Reseating them like a round-robin tournament visits every pair.
    seats = [0, half, *range(1, half - 1), *range(half + 1, q), half - 1] if half > 1 else [0, 1]
    first = np.array(seats) % half
    is_second = (np.array(seats) >= half)[:, None]

    def entries(A: jax.Array, rows: np.ndarray, columns: np.ndarray) -> jax.Array:
        return A.reshape(q * q, -1)[rows * q + columns]

    def rotate(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        A, vectors = state
        top = np.arange(half)
        off = (entries(A, top, top + half) + entries(A, top + half, top)) / 2
        gap = (entries(A, top + half, top + half) - entries(A, top, top)) / 2
        root = jnp.abs(gap) + jnp.sqrt(gap**2 + off**2)
        tan = jnp.where(gap < 0, -off, off) / jnp.where(root > 0, root, 1)
        cos = 1 / jnp.sqrt(1 + tan**2)
        cos, sin = cos[first], (tan * cos)[first]
        left, right = jnp.where(is_second, sin, cos), jnp.where(is_second, cos, -sin)

        def rows(M: jax.Array) -> jax.Array:
            return left[:, None] * M[first] + right[:, None] * M[first + half]

        return rows(rows(A).swapaxes(0, 1)), rows(vectors)

    def unfinished(state: tuple[jax.Array, ...]) -> jax.Array:
        done, A, _ = state
        diagonal = jnp.abs(entries(A, np.arange(q), np.arange(q)))
        limit = jnp.finfo(A.dtype).eps ** 2 * diagonal[:, None] * diagonal[None, :]
        # Rounding leaves an antisymmetric part, which no rotation removes and no result feels.
        large = (limit < ((A + A.swapaxes(0, 1)) / 2) ** 2) & ~np.eye(q, dtype=bool)[:, :, None]
        return (done < MAX_TOURNAMENTS) & large.any()

    def tournament(state: tuple) -> tuple:
        done, A, vectors = state
        return (done + 1, *lax.fori_loop(0, q - 1, rotate, (A, vectors)))

    _, A, vectors = lax.while_loop(unfinished, tournament, (jnp.int32(0), A, vectors))
    # The padding row is never mixed with another, and a whole tournament returns it to its seat.
    return jnp.abs(entries(A, np.arange(size), np.arange(size))), vectors[:size]
