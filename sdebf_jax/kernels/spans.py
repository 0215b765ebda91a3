"""Simulate and reduce in one step, keeping no paths.

Individuals are stepped in blocks of shape (members, groups). A group lies within one span of one
replicate, so its members can be summed at every step, and a block may mix any spans.
"""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from sdebf_jax.kernels import wide
from sdebf_jax.kernels._cpu import one_function
from sdebf_jax.kernels.fused import thread_loop
from sdebf_jax.kernels.readings import sum_readings
from sdebf_jax.kernels.reducers import Increment, Reducer, Running
from sdebf_jax.kernels.sde import System
from sdebf_jax.kernels.true_density import SigmaRule
from sdebf_jax.kernels.walk import State, Step, Walk, rows

NOBODY = np.uint32(2**32 - 1)


class Kernel(enum.StrEnum):
    """How the loop over time is compiled. All give the same sums, to rounding."""

    NATIVE = "native"  # for a CPU, as `one_function`: all the task's functions must be built in
    LOOP = "loop"  # for a CPU, with any functions
    PLAIN = "plain"  # for any accelerator, by XLA
    FUSED = "fused"  # for a Hopper GPU or a later one, by `thread_loop`

    @property
    def for_cpu(self) -> bool:
        return self in (Kernel.NATIVE, Kernel.LOOP)


class Spans(NamedTuple):
    """Individuals `start <= i < stop` of `replicate`, as integer arrays of one length."""

    replicate: Any
    start: Any
    stop: Any


class Cohorts(NamedTuple):
    """Individuals whose time grids have similar lengths, so that short ones need not wait for long.

    Individual i has grid i % m. Its rank is the number of its cohort's members that come before it.
    """

    grids: ArrayLike  # (cohorts, m): a cohort's own come first, in order
    before: ArrayLike  # (cohorts, m + 1): how many of its grids lie below each number

    def rank(self, individual: jax.Array) -> jax.Array:
        """(cohorts, n): how many members of each cohort lie below each individual."""
        before = jnp.asarray(self.before)
        cycle, grid = jnp.divmod(individual, np.uint32(before.shape[1] - 1))
        return cycle[None] * before[:, -1:] + before[:, grid]

    def individual(self, cohort: jax.Array, rank: jax.Array) -> jax.Array:
        """The member of each cohort that has each rank."""
        grids = jnp.asarray(self.grids)
        cycle, place = jnp.divmod(rank, jnp.asarray(self.before)[cohort, -1])
        return cycle * np.uint32(grids.shape[1]) + grids[cohort, place]


class StreamTask(NamedTuple):
    """What to simulate, and what to sum."""

    system: System
    reducers: tuple[Reducer, ...]
    centre: ArrayLike  # (p,): the sums use (g - centre) / scale
    scale: ArrayLike
    # Sum the truth's drift times dt in place of dX. Then u estimates its own expectation with less
    # noise, and the log likelihood is the truth's V / 2.
    expected: ArrayLike
    cohorts: Cohorts | None  # None if all grids have similar lengths
    rule: SigmaRule | None = None  # for the truth's density, if the data are imperfect
    # (stages,) increasing numbers of steps, all even but the last, at which to give the sums so
    # far. Zeros pad it. A kernel can stop only for perfect data on one time grid.
    stops: ArrayLike | None = None


class Sums(NamedTuple):
    """Sums over the individuals of spans, with one leading row for each span.

    If the task has stops, those are a second axis.
    A span in which a path exploded keeps that path, so its other sums are not to be used.
    """

    statistics: tuple[Any, ...]  # one `Statistics` or `Table` for each drift
    log_likelihood: Any  # U - V / 2 at the truth
    exploded: Any  # paths whose state or sums overflowed or became NaN
    first_exploded: Any  # the lowest such individual, or NOBODY
    reflections: Any  # steps reflected at zero


class _Block(NamedTuple):
    replicate: jax.Array  # (groups,)
    span: jax.Array  # (groups,)
    individual: jax.Array  # (members, groups)
    live: jax.Array  # (members, groups): False for a lane that is spare
    begun: State | None = None  # for a stage of the walk: where it starts,
    stage: tuple[jax.Array, jax.Array] | None = None  # and its first step and its end


def reduce_spans(task: StreamTask, spans: Spans, members: int, groups: int, kernel: Kernel) -> Sums:
    """Simulate the individuals of `spans` and sum them, in memory that follows the block's size.

    Args:
        task: The system and the reducers.
        spans: Of any sizes, zero too; the loop's length is not compiled in.
        members: Individuals in a group.
        groups: Groups in a block.
        kernel: How to compile the loop.

    Raises:
        NotImplementedError: If the fused kernel does not cover the task.
    """
    replicate, *limits = (jnp.uint32(values) for values in spans)
    count, cohorts = len(replicate), task.cohorts
    stages = 1 if task.stops is None else jnp.size(task.stops)
    size = count * stages  # rows of sums: each span's stages in turn
    # A run is the part of one span that lies in one cohort, numbered by rank within the cohort.
    start, stop = (ends if cohorts is None else cohorts.rank(ends).ravel() for ends in limits)
    sizes = (stop - start + (members - 1)) // members
    ends = jnp.cumsum(sizes, dtype=jnp.uint32)
    search = "scan" if kernel.for_cpu else "scan_unrolled"
    lane = jnp.arange(members, dtype=jnp.uint32)[:, None]

    def add_block(block: jax.Array, total: Sums) -> Sums:
        group = block * groups + jnp.arange(groups, dtype=jnp.uint32)
        # A spare group or lane repeats the last real one, so it can explode only if that one does.
        real = jnp.minimum(group, ends[-1] - 1)
        run = jnp.searchsorted(ends, real, side="right", method=search)
        rank = (start[run] + (real - ends[run] + sizes[run]) * members)[None] + lane
        live = (rank < stop[run][None]) & (group == real)[None]
        rank, span = jnp.minimum(rank, stop[run][None] - 1), run % count
        individual = rank if cohorts is None else cohorts.individual(run[None] // count, rank)
        these = _Block(replicate[span], span, individual, live)
        if task.stops is None:
            return add_steps(total, these, jnp.where(group == real, span, size))[1]

        def add_stage(k: jax.Array, carry: tuple[State, Sums]) -> tuple[State, Sums]:
            part = these._replace(
                span=span * stages + k, begun=carry[0], stage=(edges[k], edges[k + 1])
            )
            return add_steps(carry[1], part, jnp.where(group == real, part.span, size))

        edges = jnp.pad(jnp.uint32(task.stops), (1, 0))
        first = Walk(task.system, these.replicate, individual).start
        empty = jnp.sum(edges[1:] == 0, dtype=jnp.uint32)
        return lax.fori_loop(empty, jnp.uint32(stages), add_stage, (first, total))[1]

    def add_steps(total: Sums, these: _Block, span: jax.Array) -> tuple[State, Sums]:
        """Walk a block, and add each group's sums to its row `span`, if there is such a row."""
        state, sums, truth = _sum_block(task, these, total.statistics, kernel)
        individual, live = these.individual, these.live
        exploded = live & _exploded(state.x, ([own.by_group for own in sums], truth))
        reflections = 0 if state.reflections is None else state.reflections

        def add(total: jax.Array, by_group: jax.Array) -> jax.Array:
            if kernel.for_cpu:
                return total.at[..., span].add(by_group, mode="drop")
            return wide.add_by_span(total, span, by_group)

        first = jnp.where(exploded, individual, NOBODY).min(0)
        return state, Sums(
            tuple(
                Running(jax.tree.map(add, old.by_group, new.by_group), new.by_owner)
                for old, new in zip(total.statistics, sums, strict=True)
            ),
            add(total.log_likelihood, truth),
            add(total.exploded, exploded.sum(0, dtype=int)),
            total.first_exploded.at[jnp.where(first == NOBODY, size, span)].min(first, mode="drop"),
            add(total.reflections, jnp.where(live, reflections, 0).sum(0, dtype=int)),
        )

    # Until the end, `statistics` holds running sums with one group for each span.
    zero, none = jnp.zeros((1, size), jnp.result_type(task.centre)), jnp.zeros(size, int)
    blank = Increment(zero, zero, zero, jnp.asarray(task.centre), zero, owner=none)
    running = tuple(reducer.init(blank, size) for reducer in task.reducers)
    total = Sums(running, zero[0], none, jnp.full(size, NOBODY), none)
    total = lax.fori_loop(jnp.uint32(0), (ends[-1] + (groups - 1)) // groups, add_block, total)
    finished = zip(task.reducers, total.statistics, strict=True)
    total = total._replace(statistics=tuple(reducer.finish(sums) for reducer, sums in finished))
    return total if task.stops is None else _so_far(total, stages)


def _so_far(each: Sums, stages: int) -> Sums:
    """(spans, stages), from a row for each stage by itself. Reflections are running counts."""
    each = jax.tree.map(lambda a: a.reshape(-1, stages, *a.shape[1:]), each)
    return Sums(
        jax.tree.map(lambda a: a.cumsum(axis=1), each.statistics),
        each.log_likelihood.cumsum(axis=1),
        lax.cummax(each.exploded, axis=1),
        lax.cummin(each.first_exploded, axis=1),
        each.reflections,
    )


def _sum_block(
    task: StreamTask, block: _Block, totals: tuple[Running, ...], kernel: Kernel
) -> tuple[State, list[Running], jax.Array]:
    """Walk one block to its end.

    Returns:
        The last state; each reducer's sums, by group of this block alone and by owner added to
        `totals`; and each group's log likelihood at the truth, (groups,).
    """
    if kernel is not Kernel.FUSED:
        return _sum_steps(task, block, totals, kernel)
    if task.rule is not None or any(total.by_owner is not None for total in totals):
        raise NotImplementedError("Imperfect data and tables of moments need the plain kernel.")

    def one_thread(group: _Block) -> Any:
        alone = jax.tree.map(lambda a: a[..., None], group)._replace(stage=block.stage)
        return jax.tree.map(lambda a: a[..., 0], _sum_steps(task, alone, totals, kernel))

    return jax.vmap(one_thread, -1, -1)(block._replace(stage=None))


def _sum_steps(
    task: StreamTask, block: _Block, totals: tuple[Running, ...], kernel: Kernel
) -> tuple[State, list[Running], jax.Array]:
    """`_sum_block` for the whole block, or for one thread of the fused kernel."""
    replicate, span, individual, live, begun, stage = block
    # In the plain kernel a group's members lie side by side. XLA would reduce columns through a
    # GPU's shared memory, which cannot hold all the sums.
    by_rows = kernel is Kernel.PLAIN and task.rule is None
    walk = Walk(
        task.system, *((replicate[:, None], individual.T) if by_rows else (replicate, individual))
    )
    centre, inverse_scale = jnp.asarray(task.centre), 1 / jnp.asarray(task.scale)

    def by_columns(tree: Any) -> Any:
        return jax.tree.map(lambda a: a.mT if by_rows and a.ndim > 1 else a, tree)

    def increment(step: Step) -> Increment:
        dx = jnp.where(task.expected, step.drift * step.dt, step.x_next - step.x)
        g = (step.g - rows(centre, step.g)) * rows(inverse_scale, step.g)
        return Increment(step.x, dx, step.dt, g, live.astype(dx.dtype) / step.sigma**2, span)

    def log_likelihood(step: Step, this: Increment) -> jax.Array:
        return step.drift * this.weight * (this.dx - step.drift * (step.dt / 2))

    def two_steps(pair: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, sums, truth = carry
        state, steps = walk.advance(state, pair)
        if not kernel.for_cpu:
            steps = by_columns(steps)
            increments = list(map(increment, steps))
            terms = list(map(log_likelihood, steps, increments))
            sums, more = wide.add_steps(task.reducers, sums, increments, terms)
            return state, sums, truth + more[None]
        for step in steps:
            this = increment(step)
            truth += log_likelihood(step, this)
            sums = [each.update(own, this) for each, own in zip(task.reducers, sums, strict=True)]
        return state, sums, truth

    def add(sums: list[Running], this: Increment) -> list[Running]:
        g = (this.g - rows(centre, this.g)) * rows(inverse_scale, this.g)
        this = this._replace(g=g, weight=live * this.weight, owner=span)
        return [each.update(own, this) for each, own in zip(task.reducers, sums, strict=True)]

    def blank(total: jax.Array) -> jax.Array:
        return jnp.zeros((*total.shape[:-1], len(span)), total.dtype)

    by_group = [jax.tree.map(blank, total.by_group) for total in totals]
    done, steps = stage or (0, walk.steps)
    first, pairs = jnp.uint32(done // 2), jnp.uint32((steps + 1) // 2)

    def every_step(by_owner: list[Any]) -> tuple[Any, ...]:
        sums = list(map(Running, by_group, by_owner))
        if task.rule is not None:
            state, sums, truth = sum_readings(walk, task.rule, task.expected, add, sums)
            return state, sums, live * truth
        truth = jnp.zeros_like(walk.start.x, shape=None if kernel.for_cpu else (1, len(span)))
        start = walk.start if begun is None else by_columns(begun), sums, truth
        if kernel is Kernel.FUSED:
            turns = jnp.where(live.any(), pairs - first, 0)
            return thread_loop(turns, lambda turn, carry: two_steps(first + turn, carry), start)
        return lax.fori_loop(first, pairs, two_steps, start)

    by_owner = [total.by_owner for total in totals]
    native = kernel is Kernel.NATIVE
    state, sums, truth = one_function(every_step, by_owner) if native else every_step(by_owner)
    return by_columns(state), sums, truth.sum(0)


def _exploded(x: jax.Array, sums: Any) -> jax.Array:
    """The paths that are not finite, or else the largest of a group whose sums are not."""
    each = [jnp.isfinite(a).reshape(-1, x.shape[1]).all(0) for a in jax.tree.leaves(sums)]
    finite, size = jnp.stack(each).all(0), jnp.abs(x)
    return ~jnp.isfinite(x) | (~finite[None] & (size == size.max(0)[None]))
