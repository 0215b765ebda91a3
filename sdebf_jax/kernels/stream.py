"""Simulate and reduce in one step, keeping no paths.

Individuals are stepped in blocks of shape (GROUP, groups). A group lies within one span of one
replicate, so its members can be summed at every step, and a block may mix any spans.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from sdebf_jax.kernels.moments import (
    Increment,
    moment_count,
    step_moments,
    to_statistics,
    with_shared,
)
from sdebf_jax.kernels.paths import State, Step, System, Walk, rows
from sdebf_jax.kernels.staging import zeros_like

GROUP = 10  # grids of n are decimal, so spans of them fill their groups
STRETCH = 128  # most steps that are stored at once
NOBODY = np.uint32(2**32 - 1)


class Spans(NamedTuple):
    """Individuals `start <= i < stop` of `replicate`, as integer arrays of one length."""

    replicate: Any
    start: Any
    stop: Any


class Reduction(NamedTuple):
    """What to simulate, and what to sum."""

    system: System
    bases: tuple[Partial, ...]  # each a psi, summed to `Statistics`
    others: tuple[Any, ...]  # each with `reduce(x, dx, dt, g, sigma)`, giving arrays that add
    centre: ArrayLike  # (p,): the sums use (g - centre) / scale
    scale: ArrayLike


class Sums(NamedTuple):
    """Sums over the individuals of spans, with one leading row for each span.

    A span in which a path exploded keeps that path, so its other sums are not to be used.
    """

    statistics: tuple[Any, ...]  # one `Statistics` or `Table` for each drift
    log_likelihood: Any  # U - V / 2 at the truth
    exploded: Any  # paths whose state or sums overflowed or became NaN
    first_exploded: Any  # the lowest such individual, or NOBODY
    reflections: Any  # steps reflected at zero


class _Carry(NamedTuple):
    pair: jax.Array
    state: State
    moments: list[jax.Array]
    truth: jax.Array  # each individual's log likelihood so far


def reduce_spans(reduction: Reduction, spans: Spans, groups: int, expected: bool = False) -> Sums:
    """Simulate the individuals of `spans` and sum them, in memory that follows `groups`.

    Args:
        reduction: The system and the drifts. Bases come first in the result.
        spans: Of any sizes, zero too; the loop's length is not compiled in.
        groups: Groups in a block.
        expected: Sum the truth's drift times dt in place of dX. Then u estimates its own
            expectation with less noise, and the log likelihood is the truth's V / 2.
    """
    replicate, start, stop = (jnp.uint32(values) for values in spans)
    sizes = (stop - start + (GROUP - 1)) // GROUP
    ends = jnp.cumsum(sizes, dtype=jnp.uint32)
    lane = jnp.arange(GROUP, dtype=jnp.uint32)[:, None]

    @jax.jit  # traced once, for its shapes and for the loop
    def one_block(block: jax.Array) -> tuple[jax.Array, Sums]:
        group = block * groups + jnp.arange(groups, dtype=jnp.uint32)
        span = jnp.searchsorted(ends, group, side="right")  # past the last for a spare group
        individual = (start[span] + (group - ends[span] + sizes[span]) * GROUP)[None] + lane
        # A spare lane repeats its group's last individual, so it can explode only if that one does.
        last = (stop[span] - 1)[None]
        walk = Walk(reduction.system, replicate[span], jnp.minimum(individual, last))
        return span, _reduce_block(reduction, walk, individual <= last, expected)

    def add_block(block: jax.Array, total: Sums) -> Sums:
        span, sums = one_block(block)
        added = jax.tree.map(lambda a, b: a.at[span].add(b, mode="drop"), total, sums)
        first = total.first_exploded.at[span].min(sums.first_exploded, mode="drop")
        return added._replace(first_exploded=first)

    shapes = one_block.eval_shape(jnp.uint32(0))[1]
    total = jax.tree.map(lambda a: jnp.zeros((len(sizes), *a.shape[1:]), a.dtype), shapes)
    total = total._replace(first_exploded=jnp.full(len(sizes), NOBODY))
    return lax.fori_loop(jnp.uint32(0), (ends[-1] + (groups - 1)) // groups, add_block, total)


def _reduce_block(reduction: Reduction, walk: Walk, live: jax.Array, expected: bool) -> Sums:
    """The sums of each group. Time passes in stretches, after each of which stored steps are used.

    Shared covariates multiply a group's moments once a stretch, not each member's at every step.
    """
    x, p = walk.start.x, len(reduction.system.covariates)
    centre, inverse_scale = jnp.asarray(reduction.centre), 1 / jnp.asarray(reduction.scale)
    sizes = [len(jax.eval_shape(psi, x)) for psi in reduction.bases]
    deferred = walk.shared is not None and p > 0
    pairs = (reduction.system.steps + 1) // 2
    stretches = -(-pairs // (STRETCH // 2))
    length = -(-pairs // stretches)

    def change(step: Step) -> jax.Array:
        return step.drift * step.dt if expected else step.x_next - step.x

    def scaled(g: jax.Array) -> jax.Array:
        return (g - rows(centre, g)) * rows(inverse_scale, g)

    def increment(step: Step, weight: jax.Array) -> Increment:
        g = scaled(step.g) if walk.shared is None else jnp.zeros((0, *x.shape), x.dtype)
        return Increment(step.x, change(step), step.dt, g, weight)

    def two_steps(carry: _Carry, _: None) -> tuple[_Carry, Any]:
        state, steps = walk.advance(carry.state, carry.pair)
        totals, truth, stored = carry.moments, carry.truth, []
        for step in steps:
            weight = live.astype(x.dtype) / step.sigma**2
            truth += step.drift * weight * (change(step) - step.drift * step.dt / 2)
            this = functools.partial(increment, step, weight)
            moments = [step_moments(carry.pair, psi, this) for psi in reduction.bases]
            totals = totals if deferred else _add(totals, moments)
            stored.append((moments if deferred else [], step if reduction.others else None))
        return _Carry(carry.pair + 1, state, totals, truth), stored

    def tabulated(steps: Step) -> list[Any]:
        def flat(step: Step) -> list[jax.Array]:
            g = jnp.broadcast_to(rows(scaled(step.g), x[None]), (p, *x.shape))
            dx, dt = jnp.where(live, change(step), 0), jnp.where(live, step.dt, 0)
            return [step.x, dx, dt, g, jnp.broadcast_to(step.sigma, x.shape)]

        by_group = [jnp.moveaxis(a, (0, -1), (-1, 0)) for a in jax.vmap(flat)(steps)]
        increments = [lax.collapse(a, a.ndim - 2) for a in by_group]
        return [jax.vmap(other.reduce)(*increments) for other in reduction.others]

    def one_stretch(_: int, sums: tuple[_Carry, list[Any]]) -> tuple[_Carry, list[Any]]:
        carry, tables = sums
        left = 2 * (carry.pair + jnp.arange(length, dtype=jnp.uint32))
        carry, stored = lax.scan(two_steps, carry, length=length)
        for half, (moments, steps) in enumerate(stored):
            if walk.shared is not None and deferred:
                g = jax.vmap(scaled)(walk.shared.at[left + half].get(mode="clip"))
                more = [with_shared(each, g, k) for each, k in zip(moments, sizes, strict=True)]
                carry = carry._replace(moments=_add(carry.moments, more))
            if reduction.others:
                tables = _add(tables, tabulated(steps))
        return carry, tables

    moments = [jnp.zeros((moment_count(1 + p, k), x.shape[1]), x.dtype) for k in sizes]
    one = x.T[:, :1]
    example = one, one, one, jnp.zeros((len(one), p, 1), x.dtype), one
    tables = zeros_like(lambda: [jax.vmap(other.reduce)(*example) for other in reduction.others])
    start = _Carry(jnp.uint32(0), walk.start, moments, jnp.zeros_like(x))
    end, tables = lax.fori_loop(0, stretches, one_stretch, (start, tables))

    full = [to_statistics(each, 1 + p, k) for each, k in zip(end.moments, sizes, strict=True)]
    statistics, truth = (*full, *tables), end.truth.sum(0)
    exploded = live & _exploded(end.state.x, (statistics, truth))
    reflections = 0 if end.state.reflections is None else end.state.reflections
    return Sums(
        statistics,
        truth,
        exploded.sum(0, dtype=int),
        jnp.where(exploded, walk.individual, NOBODY).min(0),
        jnp.where(live, reflections, 0).sum(0, dtype=int),
    )


def _add(left: list[Any], right: list[Any]) -> list[Any]:
    return jax.tree.map(jnp.add, left, right)


def _exploded(x: jax.Array, sums: Any) -> jax.Array:
    """The paths that are not finite, or else the largest of a group whose sums are not."""
    finite = [jnp.isfinite(a).all(tuple(range(1, a.ndim))) for a in jax.tree.leaves(sums)]
    size = jnp.abs(x)
    return ~jnp.isfinite(x) | (~jnp.stack(finite).all(0)[None] & (size == size.max(0)[None]))
