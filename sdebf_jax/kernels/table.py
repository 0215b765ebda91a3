"""The reducer for drifts that are not linear in their coefficients.

The state is one-dimensional, so cut its range into cells and keep, for each cell, the Chebyshev
moments of the data. The Ito sums of any function b(x) are then those of its piecewise polynomial
interpolant: their cost no longer depends on the number of increments, and the top moments
measure the error.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial.chebyshev import cheb2poly

from sdebf_jax.kernels._cpu import joined, one_function, stored
from sdebf_jax.kernels.elementary import log
from sdebf_jax.kernels.moments import moment_count, times_covariates, unpacked
from sdebf_jax.kernels.reducers import Increment, Running
from sdebf_jax.runtime import on_cpu

ORDER = 8  # moments per cell; `_powers` goes no higher
_ANGLES = np.pi * (np.arange(ORDER) + 0.5) / ORDER
_NODES = np.cos(_ANGLES)
_TO_COEFFICIENTS = np.linalg.inv(np.cos(np.outer(_ANGLES, np.arange(ORDER))))
# Row j holds the coefficients of T_j in the powers of x.
_FROM_POWERS = np.array(
    [np.pad(cheb2poly(unit), (0, ORDER - 1 - j)) for j, unit in enumerate(np.eye(ORDER))]
)
_FARTHEST = 1e20  # half-widths from a cell, so that no moment overflows by itself
_STRAIGHT = 0.01  # below it, asinh(t) is t in float32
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


class _Located(NamedTuple):
    """Where in the tables some increments belong."""

    owner: jax.Array  # (groups,)
    cell: jax.Array  # (members, groups)
    position: jax.Array  # (members, groups): within the cell, from -1 to 1


class TableReducer(NamedTuple):
    """Sums increments to a `Table`.

    It keeps `outside` by group, and the moments of position^j as (owners, terms, cells x ORDER).
    """

    grid: Grid

    def init(self, step: Increment, owners: int) -> Running:
        shape = owners, moment_count(1 + len(step.g), 1), (len(self.grid.edges) - 1) * ORDER
        return Running(jnp.zeros(step.x.shape[-1], step.x.dtype), jnp.zeros(shape, step.x.dtype))

    def update(self, sums: Running, step: Increment) -> Running:
        edges, x, shared = jnp.asarray(self.grid.edges), jnp.atleast_2d(step.x), step.g.ndim == 1
        owner = jnp.zeros(x.shape[1], int) if step.owner is None else step.owner
        nearest = stored(_nearest_edge, self.grid, x)
        at = _Located(jnp.uint32(owner), *stored(_locate, edges, nearest, x))
        by_dx, by_dt = (jnp.reshape(step.weight * d, (1, *x.shape)) for d in (step.dx, step.dt))
        outside = (by_dt[0] > 0) & ((x < edges[0]) | (x > edges[-1]))
        g = step.g.reshape(len(step.g), *((1, 1) if shared else x.shape))

        if not on_cpu():
            terms = jnp.moveaxis(jnp.concatenate(_terms(g, by_dx, by_dt)), 0, -1)
            cells = sums.by_owner.reshape(*sums.by_owner.shape[:2], -1, ORDER)
            products = terms[..., None] * _powers(at.position)[..., None, :]
            tables = cells.at[at.owner[None], :, at.cell].add(products).reshape(sums.by_owner.shape)
        elif shared:  # XLA's scatter is slower than these loops, which call no function of a user's
            factors = joined(_terms, g, *jnp.ones((2, 1, 1, 1), x.dtype))[:, 0]
            terms = stored(lambda: jnp.where(np.arange(2)[:, None, None] == 0, by_dx, by_dt))
            add = functools.partial(_add_shared, at, terms, factors, 1 + len(g))
            tables = one_function(add, sums.by_owner)
        else:
            add = functools.partial(_add_each, at, joined(_terms, g, by_dx, by_dt), 0, x.shape[1])
            tables = one_function(add, sums.by_owner)
        return Running(sum(outside, sums.by_group), tables)

    def finish(self, sums: Running) -> Table:
        (owners, count, _), cells = sums.by_owner.shape, len(self.grid.edges) - 1
        q = next(q for q in range(count) if moment_count(q, 1) == count)
        powers = sums.by_owner.reshape(owners, count, cells, ORDER)
        mix = _FROM_POWERS.astype(powers.dtype)
        terms = jnp.einsum("otcp,jp->tocj", powers, mix, precision="highest").reshape(count, 1, -1)
        (u, V), shape = unpacked(terms[:q], terms[q:]), (owners, cells, ORDER, q)
        return Table(u.reshape(shape), V.reshape(*shape, q), sums.by_group)


def _terms(g: jax.Array, by_dx: jax.Array, by_dt: jax.Array) -> list[jax.Array]:
    """The factors (1, g) of u times `by_dx`, then their products in pairs times `by_dt`."""
    of_u, of_V = times_covariates(list(g[:, None]), [by_dx], [by_dt])
    return of_u + of_V


def _nearest_edge(grid: Grid, x: jax.Array) -> jax.Array:
    """The inner edge that is nearest to each state, on the grid's scale."""

    def level(x: jax.Array) -> jax.Array:  # asinh, in a form that vectorises
        t = jnp.float32(jnp.clip((x - grid.centre) * (1 / grid.scale), -_LARGEST, _LARGEST))
        far = jnp.sign(t) * log(jnp.abs(t) + jnp.sqrt(1 + t * t))
        return jnp.where(jnp.abs(t) < _STRAIGHT, t, far)

    cells = len(grid.edges) - 1
    low, high = stored(level, jnp.asarray(grid.edges)[::cells])
    return jnp.clip(jnp.int32((level(x) - low) * (cells / (high - low)) + 0.5), 1, cells - 1)


def _locate(edges: jax.Array, nearest: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each state's cell, and its position there."""
    cell = stored(lambda: jnp.uint32(nearest - (x < edges.at[nearest].get(mode="clip"))))
    left, right = (edges.at[cell + side].get(mode="promise_in_bounds") for side in (0, 1))
    return cell, jnp.clip((2 * x - left - right) / (right - left), -_FARTHEST, _FARTHEST)


def _powers(position: jax.Array) -> jax.Array:
    """(..., ORDER): position^j, as a product over the binary digits of j."""
    x, j = position[..., None], lax.broadcast_to_rank(jnp.arange(ORDER), position.ndim + 1)
    return jnp.where(j & 1, x, 1) * jnp.where(j & 2, x**2, 1) * jnp.where(j & 4, x**4, 1)


def _add_each(
    at: _Located, terms: jax.Array, first: Any, stop: Any, tables: jax.Array
) -> jax.Array:
    """Add `terms` (terms, members, groups) times the powers, for groups `first` to `stop` - 1."""
    members, zero = np.uint32(len(at.cell)), np.uint32(0)

    def entry(values: jax.Array, i: jax.Array) -> jax.Array:
        values = lax.broadcast_to_rank(values, 3)
        return lax.dynamic_slice(values, (zero, i % members, i // members), (len(values), 1, 1))

    def corner(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        return entry(at.owner, i).squeeze(), ORDER * entry(at.cell, i).squeeze()

    def add(i: jax.Array, state: tuple) -> tuple:
        tables, (owner, column) = state  # XLA adds in place only at indices that the loop carries
        added = entry(terms, i).reshape(1, -1, 1) * _powers(entry(at.position, i)[0])
        added += lax.dynamic_slice(tables, (owner, zero, column), added.shape)
        return lax.dynamic_update_slice(tables, added, (owner, zero, column)), corner(i + 1)

    first, stop = jnp.uint32(first * members), jnp.uint32(stop * members)
    return lax.fori_loop(first, stop, add, (tables, corner(first)))[0]


def _add_shared(
    at: _Located, terms: jax.Array, factors: jax.Array, q: int, tables: jax.Array
) -> jax.Array:
    """Likewise when all share their covariates, whose `factors` (terms, 1) then multiply sums.

    Each run of groups with one owner sums only its two `terms`, those of dx and dt.
    """
    groups, of_u = np.arange(len(at.owner), dtype=np.uint32), np.arange(len(factors))[:, None] < q

    def add_run(state: tuple) -> tuple:
        first, owner, tables = state
        stop = jnp.where((groups > first) & (at.owner != owner), groups, len(groups)).min()
        blank = jnp.zeros((1, 2, tables.shape[2]), tables.dtype)
        plain = _add_each(at._replace(owner=0 * at.owner), terms, first, stop, blank)
        added = factors[None] * jnp.where(of_u[None], plain[:, :1], plain[:, 1:])
        added += lax.dynamic_slice_in_dim(tables, owner, 1)
        following = lax.dynamic_index_in_dim(at.owner, stop, keepdims=False)
        return stop, following, lax.dynamic_update_slice_in_dim(tables, added, owner, 0)

    start = groups[0], at.owner[0], tables
    return lax.while_loop(lambda state: state[0] < len(groups), add_run, start)[2]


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
