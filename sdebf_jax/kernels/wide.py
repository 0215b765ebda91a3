"""How an accelerator adds up a wide block, where what costs is a trip to memory or a collision."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sdebf_jax.kernels.fused import THREADS
from sdebf_jax.kernels.moments import BasisReducer, member_sums
from sdebf_jax.kernels.reducers import Increment, Reducer, Running


def add_steps(
    reducers: Sequence[Reducer],
    sums: Sequence[Running],
    steps: Sequence[Increment],
    other: Sequence[jax.Array],
) -> tuple[list[Running], jax.Array]:
    """Each reducer's `update` for some steps, by one reduction over the members for all of them.

    Args:
        reducers: Those that cannot write out their terms are updated as usual.
        sums: One for each reducer.
        steps: Consecutive increments.
        other: A further term (members, groups) of each step.

    Returns:
        The new sums, and the total of `other` in each group.
    """
    terms: list[Any] = [
        [each.terms(step) if isinstance(each, BasisReducer) else None for each in reducers]
        for step in steps
    ]
    if steps[0].g.ndim > 1:  # the terms hold their covariates, so those of all steps add
        terms = [jax.tree.map(_plus, *terms)]
    leaves, structure = jax.tree.flatten((terms, _plus(*other)))
    totals, other_total = jax.tree.unflatten(structure, member_sums(leaves))

    def updated(reducer: Any, own: Running, *totals: Any) -> Running:
        if totals[0] is None:
            for step in steps:
                own = reducer.update(own, step)
        else:
            for step, total in zip(steps, totals, strict=False):
                own = reducer.added(own, step, total)
        return own

    return list(map(updated, reducers, sums, *totals)), other_total


def add_by_span(total: jax.Array, span: jax.Array, by_group: jax.Array) -> jax.Array:
    """Add `by_group` (..., groups) to the entries `span` of `total`, if they lie within it.

    Additions to one entry wait for each other, so a tile of `THREADS` neighbouring groups that
    lies within one span makes only one.
    """
    if len(span) % THREADS == 0:
        tiles, beyond = span.reshape(-1, THREADS), total.shape[-1]
        whole = (tiles == tiles[:, :1]).all(axis=1)
        by_tile = by_group.reshape(*by_group.shape[:-1], -1, THREADS).sum(axis=-1)
        total = total.at[..., jnp.where(whole, tiles[:, 0], beyond)].add(by_tile, mode="drop")
        span = jnp.where(whole[:, None], beyond, tiles).ravel()
    return total.at[..., span].add(by_group, mode="drop")


def _plus(first: jax.Array, *rest: jax.Array) -> jax.Array:
    return sum(rest, first)
