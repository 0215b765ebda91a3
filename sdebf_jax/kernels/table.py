"""One-pass statistics for drifts that are not linear in their coefficients.

The state is one-dimensional, so cut its range into cells and keep, for each cell, the Chebyshev
moments of the data. The Ito sums of any function b(x) are then those of its piecewise polynomial
interpolant: their cost no longer depends on the number of increments, and the top moments
measure the error.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdebf_jax.kernels.statistics import with_intercept

ORDER = 8  # moments per cell
_ANGLES = np.pi * (np.arange(ORDER) + 0.5) / ORDER
_NODES = np.cos(_ANGLES)
_TO_COEFFICIENTS = np.linalg.inv(np.cos(np.outer(_ANGLES, np.arange(ORDER))))


class Grid(NamedTuple):
    """Cells of equal width in asinh((x - centre) / scale), so that long tails take few cells."""

    centre: jax.Array
    scale: jax.Array
    edges: jax.Array  # (cells + 1,), in the units of the state


class Table(NamedTuple):
    """Moments of the increments in each cell. They add over increments."""

    u: jax.Array  # (cells, ORDER, q): sum T_j(x) g dx / sigma^2
    V: jax.Array  # (cells, ORDER, q, q): sum T_j(x) g g' dt / sigma^2
    outside: jax.Array  # increments that start beyond the grid, where b is extrapolated


def tabulate(
    grid: Grid, x: jax.Array, dx: jax.Array, dt: jax.Array, g: jax.Array, sigma: jax.Array
) -> Table:
    """Reduce flat increments, shaped as for `sufficient_statistics`, to a `Table`."""
    cells = grid.edges.shape[0] - 1
    low, high = (jnp.arcsinh((grid.edges[end] - grid.centre) / grid.scale) for end in (0, -1))
    position = (jnp.arcsinh((x - grid.centre) / grid.scale) - low) / (high - low)
    cell = jnp.clip(jnp.floor(position * cells), 0, cells - 1).astype(jnp.int32)
    left, right = grid.edges[cell], grid.edges[cell + 1]
    local = (2 * x - left - right) / (right - left)
    chebyshev = [jnp.ones_like(local), local]
    while len(chebyshev) < ORDER:
        chebyshev.append(2 * local * chebyshev[-1] - chebyshev[-2])
    weights = jnp.stack(chebyshev, axis=1) / sigma[:, None] ** 2

    ones_g = with_intercept(g).T
    q = ones_g.shape[1]
    rows, columns = np.triu_indices(q)
    terms = jnp.concatenate(
        [ones_g * dx[:, None], ones_g[:, rows] * ones_g[:, columns] * dt[:, None]], axis=1
    )
    sums = jax.ops.segment_sum(weights[:, :, None] * terms[:, None, :], cell, cells)
    pair = np.zeros((q, q), np.int32)
    pair[rows, columns] = pair[columns, rows] = q + np.arange(rows.size)
    outside = (dt > 0) & ((x < grid.edges[0]) | (x > grid.edges[-1]))
    return Table(sums[:, :, :q], sums[:, :, pair], jnp.sum(outside, dtype=x.dtype))


def nodes(grid: Grid) -> np.ndarray:
    """The states at which a function is interpolated, (cells, ORDER). For use on the host."""
    edges = np.asarray(grid.edges)[:, None]
    return (edges[1:] + edges[:-1]) / 2 + (edges[1:] - edges[:-1]) / 2 * _NODES


def node_weights(table: Table, order: int = ORDER) -> tuple[np.ndarray, np.ndarray]:
    """`u` (nodes, q) and `V` (nodes, q, q) such that sum b g dx / sigma^2 = sum b(node) u[node].

    For use on the host. A lower `order` drops the top moments; the change in a sum estimates its
    interpolation error.
    """
    mix, q = _TO_COEFFICIENTS[:order].T, table.u.shape[-1]
    u, V = (mix @ np.reshape(x, (len(x), ORDER, -1))[:, :order] for x in (table.u, table.V))
    return u.reshape(-1, q), V.reshape(-1, q, q)
