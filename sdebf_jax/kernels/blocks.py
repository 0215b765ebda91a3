"""The kernels of a pass over a panel: every sum of one block of its increments."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from sdebf_jax.kernels._cpu import stored
from sdebf_jax.kernels.reducers import Increment, Reducer, Running, finish_one

_MEMBERS = 8  # increments of a tile that share an accumulator


class TotalsReducer(NamedTuple):
    """Sums what is free of the drift, to a dict with the keys of `_terms`."""

    def init(self, step: Increment, owners: int) -> Running:
        return Running(jax.tree.map(jnp.zeros_like, self._terms(step)))

    def update(self, sums: Running, step: Increment) -> Running:
        return Running(jax.tree.map(jnp.add, sums.by_group, self._terms(step)))

    def finish(self, sums: Running) -> dict[str, jax.Array]:
        return {name: jnp.moveaxis(a.sum(axis=-2), -1, 0) for name, a in sums.by_group.items()}

    def _terms(self, step: Increment) -> dict[str, jax.Array]:
        return {
            "variation": step.weight * step.dx**2 / jnp.where(step.dt > 0, step.dt, 1),
            "exposure": step.weight * step.dt,
            "state": step.weight * jnp.abs(step.x) * step.dt,
            "g": step.g,
            "g_squared": step.g**2,
        }


@functools.partial(jax.jit, static_argnames="tile")
def sum_block(
    tile: int,
    reducers: tuple[Reducer, ...],
    shape: Partial,
    centre: jax.Array,
    scale: jax.Array,
    filled: jax.Array,
    *block: jax.Array,
) -> list[Any]:
    """Each reducer's statistics of a block, summed a tile at a time.

    Args:
        tile: Increments whose working arrays stay in cache. It divides the block's size.
        reducers: What to sum.
        shape: The diffusion is sigma = base * shape(x). Where that is not positive, sums are NaN.
        centre: (p,): the sums use the covariates (g - centre) / scale.
        scale: (p,).
        filled: Entries beyond this many are padding.
        block: x, dx, dt, g and base, each (size,) but g (p, size). Padding has dx = dt = 0.
    """
    tiles = [
        a.reshape(*a.shape[:-1], a.shape[-1] // tile, _MEMBERS, tile // _MEMBERS) for a in block
    ]

    def increments(index: Any) -> Increment:
        x, dx, dt, g, base = (a[..., index, :, :] for a in tiles)
        sigma = base * shape(x)
        sigma = jnp.where((sigma > 0) & (sigma < jnp.inf), sigma, jnp.nan)
        z = (g - centre[:, None, None]) * (1 / scale[:, None, None])
        return Increment(x, dx, dt, jnp.where(dt[None] > 0, z, 0), stored(lambda: 1 / sigma**2))

    def add_tile(index: jax.Array, sums: list[Running]) -> list[Running]:
        step = increments(index)
        return [reducer.update(own, step) for reducer, own in zip(reducers, sums, strict=True)]

    start = [reducer.init(increments(0), 1) for reducer in reducers]
    end = lax.fori_loop(0, -(-filled // tile), add_tile, start)
    return list(map(finish_one, reducers, end))


@jax.jit
def sum_flat(reducers: tuple[Reducer, ...], step: Increment) -> list[Any]:
    """Each reducer's statistics of a few flat increments, all at once."""
    return [finish_one(each, each.update(each.init(step, 1), step)) for each in reducers]
