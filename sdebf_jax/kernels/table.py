"""The reducer for drifts that are not linear in their coefficients.

The state is one-dimensional, so cut its range into cells and keep, for each cell, the Chebyshev
moments of the data. The Ito sums of any function b(x) are then those of its piecewise polynomial
interpolant: their cost no longer depends on the number of increments, and the top moments
measure the error.
"""

import functools
from itertools import combinations_with_replacement
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdebf_jax.kernels._cpu import joined, one_function, stored
from sdebf_jax.kernels.moments import moment_count, unpacked
from sdebf_jax.kernels.reducers import Increment, Running
from sdebf_jax.runtime import on_cpu

ORDER = 8  # moments per cell
_ANGLES = np.pi * (np.arange(ORDER) + 0.5) / ORDER
_NODES = np.cos(_ANGLES)
_TO_COEFFICIENTS = np.linalg.inv(np.cos(np.outer(_ANGLES, np.arange(ORDER))))
# Column j holds T_j, less a factor x if j is odd, as a polynomial in x^2 from its top coefficient.
_POWERS = [
    np.polynomial.chebyshev.cheb2poly(unit)[j % 2 :: 2] for j, unit in enumerate(np.eye(ORDER))
]
_HORNER = np.array([np.pad(row, (0, ORDER // 2 - len(row))) for row in _POWERS]).T[::-1]
_FARTHEST = 1e20  # half-widths from a cell, so that no moment overflows by itself
_LARGEST = 1e18  # a number whose square float32 holds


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


class TableReducer(NamedTuple):
    """Sums increments to a `Table`, by way of one array (owners, cells, terms, ORDER)."""

    grid: Grid

    def init(self, step: Increment, owners: int) -> Running:
        shape = owners, len(self.grid.edges) - 1, moment_count(1 + len(step.g), 1) + 1, ORDER
        return Running(by_owner=jnp.zeros(shape, step.x.dtype))

    def update(self, sums: Running, step: Increment) -> Running:
        edges, tables = jnp.asarray(self.grid.edges), sums.by_owner
        cell = stored(_cell, self.grid, step.x)
        chebyshev = stored(_chebyshev, stored(_position, edges, cell, step.x))
        row = cell if step.owner is None else step.owner[None] * tables.shape[1] + cell
        terms = joined(_terms, edges, step)
        rows = _add_products(lax.collapse(tables, 0, 2), row.ravel(), terms, chebyshev)
        return Running(by_owner=rows.reshape(tables.shape))

    def finish(self, sums: Running) -> Table:
        owners, cells, count, _ = sums.by_owner.shape
        q = next(q for q in range(count) if moment_count(q, 1) + 1 == count)
        terms = jnp.moveaxis(sums.by_owner, 2, 0).reshape(count, 1, -1)
        u, V = unpacked(terms[:q], terms[q:-1])
        shape, outside = (owners, cells, ORDER, q), sums.by_owner[:, :, -1, 0].sum(axis=1)
        return Table(u.reshape(shape), V.reshape(*shape, q), outside)


def _terms(edges: jax.Array, step: Increment) -> list[jax.Array]:
    """What multiplies T_j(x), each (1, m): the moments of a constant basis, and `outside`."""
    x, weight, ones_g = step.x, step.weight, [1.0, *step.g]
    terms = [a * weight * step.dx for a in ones_g]
    terms += [a * b * weight * step.dt for a, b in combinations_with_replacement(ones_g, 2)]
    terms.append(((step.dt * weight > 0) & ((x < edges[0]) | (x > edges[-1]))).astype(x.dtype))
    return [jnp.broadcast_to(term, x.shape).reshape(1, -1) for term in terms]


def _position(edges: jax.Array, cell: jax.Array, x: jax.Array) -> jax.Array:
    """(m,): where each state lies in its cell, from -1 to 1."""
    left, right = (edges.at[cell + side].get(mode="promise_in_bounds") for side in (0, 1))
    return jnp.clip((2 * x - left - right) / (right - left), -_FARTHEST, _FARTHEST).ravel()


def _chebyshev(position: jax.Array) -> jax.Array:
    """(m, ORDER): T_j at each position."""
    square = position[:, None] ** 2
    even = functools.reduce(lambda value, row: value * square + row[None], _HORNER, 0.0)
    return even * jnp.where(np.arange(ORDER)[None] % 2, position[:, None], 1)


def _cell(grid: Grid, x: jax.Array) -> jax.Array:
    """The cell of each state: a guess in float32, which vectorises, and then its correction."""

    def level(x: jax.Array) -> jax.Array:  # asinh, as XLA vectorises it
        t = jnp.float32(jnp.clip((x - grid.centre) * (1 / grid.scale), -_LARGEST, _LARGEST))
        return jnp.sign(t) * jnp.log1p(jnp.abs(t) + t * t / (1 + jnp.sqrt(1 + t * t)))

    edges, cells = jnp.asarray(grid.edges), len(grid.edges) - 1
    low, high = level(edges[0]), level(edges[-1])
    nearest = jnp.clip(jnp.int32((level(x) - low) * (cells / (high - low)) + 0.5), 1, cells - 1)
    return nearest - (x < edges.at[nearest].get(mode="promise_in_bounds"))


def _add_products(
    sums: jax.Array, index: jax.Array, left: jax.Array, right: jax.Array
) -> jax.Array:
    """Add the outer product of `left[:, i]` and `right[i]` to `sums[index[i]]`, for each i."""

    def add(i: jax.Array, sums: jax.Array) -> jax.Array:
        def at(values: jax.Array, i: jax.Array, axis: int = 0) -> jax.Array:
            return lax.dynamic_index_in_dim(values, jnp.uint32(i), axis, keepdims=False)

        row = jnp.uint32(at(index, i))
        added = at(sums, row) + at(left, i, 1)[:, None] * at(right, i)[None]
        return lax.dynamic_update_index_in_dim(sums, added, row, 0)

    if (
        on_cpu()
    ):  # where XLA's scatter is slower than this loop, which calls no function of a user's
        return one_function(functools.partial(lax.fori_loop, 0, len(index), add), sums)
    return sums.at[index].add(left.T[:, :, None] * right[:, None])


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
