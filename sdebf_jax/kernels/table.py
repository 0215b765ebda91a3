"""One-pass statistics for drifts that are not linear in their coefficients.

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

from sdebf_jax.kernels.moments import Increment, Moments, moment_count, to_statistics
from sdebf_jax.kernels.staging import joined, one_function, stage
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
    step = Increment(x, dx, dt, g, jnp.asarray(sigma) ** -2)
    sums = accumulate(blank(grid, len(g), 1), grid, jnp.int32(0), step)
    return jax.tree.map(lambda a: a[0], to_tables(sums, len(g)))


def blank(grid: Grid, p: int, count: int) -> jax.Array:
    """Running sums for `count` tables with p covariates: (count, cells, terms, ORDER).

    The terms are the `Moments` of a constant basis, and `outside`.
    """
    shape = count, len(grid.edges) - 1, moment_count(1 + p, 1) + 1, ORDER
    return jnp.zeros(shape, jnp.result_type(grid.edges))


def accumulate(sums: jax.Array, grid: Grid, owner: jax.Array, step: Increment) -> jax.Array:
    """Add each increment to the running sums of the table that `owner` names."""
    x, dx, dt, g, weight = step
    edges, turn = jnp.asarray(grid.edges), x.ravel()[0] > 0
    cell = stage(turn, lambda: _cell(grid, x))

    def position() -> jax.Array:
        left, right = (edges.at[cell + side].get(mode="promise_in_bounds") for side in (0, 1))
        return jnp.clip((2 * x - left - right) / (right - left), -_FARTHEST, _FARTHEST).ravel()

    def polynomials() -> jax.Array:
        square = local[:, None] ** 2
        even = functools.reduce(lambda value, row: value * square + row[None], _HORNER, 0.0)
        return even * jnp.where(np.arange(ORDER)[None] % 2, local[:, None], 1)

    def factors() -> list[jax.Array]:
        ones_g = [1.0, *g]
        rows = [a * weight * dx for a in ones_g]
        rows += [a * b * weight * dt for a, b in combinations_with_replacement(ones_g, 2)]
        rows.append(((dt * weight > 0) & ((x < edges[0]) | (x > edges[-1]))).astype(x.dtype))
        return [jnp.broadcast_to(row, x.shape).reshape(1, -1) for row in rows]

    local = stage(turn, position)
    terms, chebyshev = joined(turn, factors), stage(turn, polynomials)
    index = (owner * sums.shape[1] + cell).ravel()
    return _add_products(lax.collapse(sums, 0, 2), index, terms, chebyshev).reshape(sums.shape)


def to_tables(sums: jax.Array, p: int) -> Table:
    """The tables that running sums stand for, along a first axis."""
    terms = jnp.moveaxis(sums, 2, 0).reshape(sums.shape[2], 1, -1)
    u, V = to_statistics(Moments(terms[: 1 + p], terms[1 + p : -1]))
    shape = (*sums.shape[:2], ORDER, 1 + p)
    return Table(u.reshape(shape), V.reshape(*shape, 1 + p), sums[:, :, -1, 0].sum(axis=1))


def _cell(grid: Grid, x: jax.Array) -> jax.Array:
    """The cell of each state: a guess in float32, which vectorises, and then its correction."""

    def level(x: jax.Array) -> jax.Array:
        t = jnp.float32(jnp.clip((x - grid.centre) * (1 / grid.scale), -1e18, 1e18))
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

    if on_cpu():  # where XLA's scatter is slower than this loop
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
