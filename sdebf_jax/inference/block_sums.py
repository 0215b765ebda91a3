"""The kernel of the pass over a panel: every sum of one block of increments."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from sdebf_jax.kernels import table
from sdebf_jax.kernels.moments import (
    FEW_SUMS,
    Increment,
    Moments,
    blank_moments,
    moment_count,
    step_moments,
    to_statistics,
)
from sdebf_jax.kernels.staging import batch_jit, one_function, stage
from sdebf_jax.kernels.statistics import Statistics
from sdebf_jax.model.bases import Basis, Curve
from sdebf_jax.model.whitelist import built_in

MEMBERS = 8  # increments of a tile that share an accumulator


class BlockSums(NamedTuple):
    statistics: dict[int, Any]  # for each drift
    totals: jax.Array  # those of `reduction.Totals`
    first: jax.Array  # (p,) sums of the standardised columns
    second: jax.Array  # (p,) and of their squares


@batch_jit(0)
def block_sums(
    tile: int,
    filled: jax.Array,
    placed: dict[int, Basis | Curve],
    shape: Partial,
    centre: jax.Array,
    scale: jax.Array,
    *block: jax.Array,
) -> BlockSums:
    """Sum the first `filled` entries of a block (x, dx, dt, g, sigma / shape), a tile at a time."""
    q, groups = 1 + len(centre), tile // MEMBERS
    tiled = [a.reshape(*a.shape[:-1], a.shape[-1] // tile, MEMBERS, groups) for a in block]

    def add_tile(index: jax.Array, sums: BlockSums) -> BlockSums:
        x, dx, dt, g, base = (a[..., index, :, :] for a in tiled)
        sigma = base * shape(x)
        sigma = jnp.where((sigma > 0) & (sigma < jnp.inf), sigma, jnp.nan)
        z = (g - centre[:, None, None]) * (1 / scale[:, None, None])
        z, weight = stage(index, lambda: (jnp.where(dt[None] > 0, z, 0), 1 / sigma**2))
        step = Increment(x, dx, dt, z, weight)
        totals = dx**2 / jnp.where(dt > 0, dt, 1), dt, jnp.abs(x) * dt
        return BlockSums(
            {j: _added(index, sums.statistics[j], one, step) for j, one in placed.items()},
            [a + b * weight for a, b in zip(sums.totals, totals, strict=True)],  # type: ignore
            sums.first + z,
            sums.second + z**2,
        )

    zero, columns = jnp.zeros((MEMBERS, groups)), jnp.zeros((q - 1, MEMBERS, groups))
    running = {j: _blank(one, q, groups) for j, one in placed.items()}
    start = BlockSums(running, [zero] * 3, columns, columns)  # type: ignore[arg-type]
    loop = functools.partial(lax.fori_loop, 0, -(-filled // tile), add_tile, start)
    called = shape, [one.psi for one in placed.values() if isinstance(one, Basis)]
    native = built_in(called) and Statistics not in map(type, running.values())
    end = one_function(loop) if native else loop()
    return BlockSums(
        {j: _finished(sums, q) for j, sums in end.statistics.items()},
        jnp.stack([total.sum() for total in end.totals]),
        end.first.sum((1, 2)),
        end.second.sum((1, 2)),
    )


def _blank(drift: Basis | Curve, q: int, groups: int) -> Moments | Statistics | jax.Array:
    """A few sums are fastest in registers, and many as a matrix product."""
    if isinstance(drift, Curve):
        return table.blank(drift.grid, q - 1, 1)
    if moment_count(q, k := len(drift.mixing)) <= FEW_SUMS:
        return blank_moments(q, k, groups, float)
    return Statistics(jnp.zeros((q, k)), jnp.zeros((q, k, q, k)))


def _added(index: jax.Array, sums: Any, drift: Basis | Curve, step: Increment) -> Any:
    if isinstance(drift, Curve):
        return table.accumulate(sums, drift.grid, jnp.int32(0), step)
    if isinstance(sums, Moments):
        return jax.tree.map(jnp.add, sums, step_moments(index, drift.psi, lambda: step))
    x, dx, dt, g, weight = (lax.collapse(a, a.ndim - 2) for a in step)
    return jax.tree.map(jnp.add, sums, drift.reduce(x, dx, dt, g, lax.rsqrt(weight)))


def _finished(sums: Any, q: int) -> Statistics | table.Table:
    if isinstance(sums, Statistics):
        return sums
    if isinstance(sums, Moments):
        return jax.tree.map(lambda a: a.sum(axis=0), to_statistics(sums))
    return jax.tree.map(lambda a: a[0], table.to_tables(sums, q - 1))
