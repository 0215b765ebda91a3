"""Simulate and reduce in one step, keeping no paths.

Individuals are stepped in blocks of shape (members, groups). A group lies within one span of one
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

from sdebf_jax.kernels import table
from sdebf_jax.kernels.cohorts import Cohorts
from sdebf_jax.kernels.moments import (
    Increment,
    Moments,
    blank_moments,
    step_moments,
    to_statistics,
    with_shared,
)
from sdebf_jax.kernels.sde import System
from sdebf_jax.kernels.staging import one_function
from sdebf_jax.kernels.walk import State, Step, Walk, rows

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
    grids: tuple[table.Grid, ...]  # each summed to a `Table`
    centre: ArrayLike  # (p,): the sums use (g - centre) / scale
    scale: ArrayLike
    # Sum the truth's drift times dt in place of dX. Then u estimates its own expectation with less
    # noise, and the log likelihood is the truth's V / 2.
    expected: ArrayLike
    cohorts: Cohorts | None  # for grids of very different lengths

    @property
    def sizes(self) -> list[int]:
        """The number of functions in each basis."""
        state = jax.ShapeDtypeStruct((1,), jnp.result_type(self.centre))
        return [len(jax.eval_shape(psi, state)) for psi in self.bases]


class Sums(NamedTuple):
    """Sums over the individuals of spans, with one leading row for each span.

    A span in which a path exploded keeps that path, so its other sums are not to be used.
    """

    statistics: tuple[Any, ...]  # one `Statistics` or `Table` for each drift
    log_likelihood: Any  # U - V / 2 at the truth
    exploded: Any  # paths whose state or sums overflowed or became NaN
    first_exploded: Any  # the lowest such individual, or NOBODY
    reflections: Any  # steps reflected at zero


class _Totals(NamedTuple):
    """`Sums` with the statistics still packed."""

    moments: list[Moments]
    tables: list[jax.Array]
    log_likelihood: jax.Array
    exploded: jax.Array
    first_exploded: jax.Array
    reflections: jax.Array


class _Carry(NamedTuple):
    state: State
    moments: list[Moments]
    tables: list[jax.Array]
    truth: jax.Array  # each individual's log likelihood so far


def reduce_spans(
    reduction: Reduction, spans: Spans, members: int, groups: int, native: bool
) -> Sums:
    """Simulate the individuals of `spans` and sum them, in memory that follows the block's size.

    Args:
        reduction: The system and the drifts. Bases come first in the result.
        spans: Of any sizes, zero too; the loop's length is not compiled in.
        members: Individuals in a group.
        groups: Groups in a block.
        native: Whether all functions are built in, so that a CPU may run the loop as one function.
    """
    replicate, *limits = (jnp.uint32(values) for values in spans)
    count, p, cohorts = len(replicate), len(reduction.system.covariates), reduction.cohorts
    # A run is the part of one span that lies in one cohort, numbered by rank within the cohort.
    start, stop = (ends if cohorts is None else cohorts.rank(ends).ravel() for ends in limits)
    sizes = (stop - start + (members - 1)) // members
    ends = jnp.cumsum(sizes, dtype=jnp.uint32)
    lane = jnp.arange(members, dtype=jnp.uint32)[:, None]

    def add_block(block: jax.Array, total: _Totals) -> _Totals:
        group = block * groups + jnp.arange(groups, dtype=jnp.uint32)
        # A spare group or lane repeats the last real one, so it can explode only if that one does.
        real = jnp.minimum(group, ends[-1] - 1)
        run = jnp.searchsorted(ends, real, side="right")
        rank = (start[run] + (real - ends[run] + sizes[run]) * members)[None] + lane
        live = (rank < stop[run][None]) & (group == real)[None]
        rank, span = jnp.minimum(rank, stop[run][None] - 1), run % count
        individual = rank if cohorts is None else cohorts.individual(run[None] // count, rank)
        walk = Walk(reduction.system, replicate[span], individual)
        end = _reduce_block(reduction, walk, span, live, total.tables, native)

        truth = end.truth.sum(0)
        exploded = live & _exploded(end.state.x, (end.moments, truth))
        reflections = 0 if end.state.reflections is None else end.state.reflections
        span = jnp.where(group == real, span, count)

        def add(total: jax.Array, more: jax.Array) -> jax.Array:
            return total.at[..., span].add(more, mode="drop")

        first = jnp.where(exploded, individual, NOBODY).min(0)
        return _Totals(
            jax.tree.map(add, total.moments, end.moments),
            end.tables,
            add(total.log_likelihood, truth),
            add(total.exploded, exploded.sum(0, dtype=int)),
            total.first_exploded.at[span].min(first, mode="drop"),
            add(total.reflections, jnp.where(live, reflections, 0).sum(0, dtype=int)),
        )

    zero, none = jnp.zeros(count, jnp.result_type(reduction.centre)), jnp.zeros(count, int)
    total = _Totals(
        [blank_moments(1 + p, k, count, zero.dtype) for k in reduction.sizes],
        [table.blank(grid, p, count) for grid in reduction.grids],
        *(zero, none, jnp.full(count, NOBODY), none),
    )
    total = lax.fori_loop(jnp.uint32(0), (ends[-1] + (groups - 1)) // groups, add_block, total)
    tables = (table.to_tables(sums, p) for sums in total.tables)
    return Sums((*map(to_statistics, total.moments), *tables), *total[2:])


def _reduce_block(
    reduction: Reduction,
    walk: Walk,
    span: jax.Array,
    live: jax.Array,
    tables: list[jax.Array],
    native: bool,
) -> _Carry:
    """Each group's moments, and the tables of all spans with this block added.

    Shared covariates multiply a group's moments, not each member's.
    """
    x, p, sizes = walk.start.x, len(reduction.system.covariates), reduction.sizes
    centre, inverse_scale = jnp.asarray(reduction.centre), 1 / jnp.asarray(reduction.scale)
    shared = reduction.system.shares_covariates

    def change(step: Step) -> jax.Array:
        return jnp.where(reduction.expected, step.drift * step.dt, step.x_next - step.x)

    def scaled(g: jax.Array) -> jax.Array:
        return (g - rows(centre, g)) * rows(inverse_scale, g)

    def increment(step: Step, weight: jax.Array, covariates: bool) -> Increment:
        g = scaled(step.g) if covariates else jnp.zeros((0, *x.shape), x.dtype)
        return Increment(step.x, change(step), step.dt, g, weight)

    def two_steps(pair: jax.Array, carry: _Carry) -> _Carry:
        state, totals, tables, truth = carry
        state, steps = walk.advance(state, pair)
        for step in steps:
            weight = live.astype(x.dtype) / step.sigma**2
            truth += step.drift * weight * (change(step) - step.drift * step.dt / 2)
            this = functools.partial(increment, step, weight, not shared)
            moments = [step_moments(pair, psi, this) for psi in reduction.bases]
            if shared and p:
                moments = [with_shared(each, scaled(step.g)) for each in moments]
            totals = jax.tree.map(jnp.add, totals, moments)
            tables = [
                table.accumulate(sums, grid, span[None], increment(step, weight, True))
                for sums, grid in zip(tables, reduction.grids, strict=True)
            ]
        return _Carry(state, totals, tables, truth)

    moments = [blank_moments(1 + p, k, x.shape[1], x.dtype) for k in sizes]
    pairs = jnp.uint32((walk.steps + 1) // 2)

    def every_step(tables: list[jax.Array]) -> _Carry:
        start = _Carry(walk.start, moments, tables, jnp.zeros_like(x))
        return lax.fori_loop(jnp.uint32(0), pairs, two_steps, start)

    return one_function(every_step, tables) if native else every_step(tables)


def _exploded(x: jax.Array, sums: Any) -> jax.Array:
    """The paths that are not finite, or else the largest of a group whose sums are not."""
    each = [jnp.isfinite(a).reshape(-1, x.shape[1]).all(0) for a in jax.tree.leaves(sums)]
    finite, size = jnp.stack(each).all(0), jnp.abs(x)
    return ~jnp.isfinite(x) | (~finite[None] & (size == size.max(0)[None]))
