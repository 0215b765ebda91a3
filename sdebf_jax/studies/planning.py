"""How a stream is cut up to suit a device.

Individuals of one span form groups, which are summed together. A block of groups is stepped at
once, and a share, some blocks' worth of spans, is one call on one device.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sdebf_jax.kernels.fused import THREADS
from sdebf_jax.kernels.sde import System
from sdebf_jax.kernels.spans import Cohorts, Kernel, Spans, Sums
from sdebf_jax.kernels.true_density import SigmaRule
from sdebf_jax.model.bases import Basis, Curve
from sdebf_jax.runtime import bucket
from sdebf_jax.studies.devices import GROUP, Capacity, whole_vectors

_COHORT_RATIO = 4  # the longest grid of a cohort is under this many times its shortest
_LONG = 20_000  # steps beyond which idle lanes cost more than compiling a narrower block
_WALK = 6  # numbers that stepping one individual holds, without covariates or sums
_PLAIN_STEP = 12  # numbers in the step by which `Capacity.path_steps` counts work
_LIGHT_STEP = 48  # most numbers in a step that `Capacity.lanes` allows for
_SET_UP = 8  # starting and finishing a block costs about this many steps
_FEWEST_GROUPS = 64  # in a block, for its loops to vectorise well
_ROWS = (100, 1000)  # the plain kernel's larger groups
_FULL_GROUPS = 5  # a typical span must fill this many of them to get them
_MOST_SPANS = 2**13  # in a share
_SPANS_PER_GROUP = 8  # a share has room for this many blocks of spans of one group
_LONGEST_CALL = 32  # times `Capacity.path_steps`, which keeps an interrupt prompt
_COPIES = 8  # of a share's sums that may be in memory at once
_BYTES = 8  # of a float64


class Plan(NamedTuple):
    """The sizes of a stream's pieces. All but `limit` are compiled in."""

    members: int  # of a group
    groups: int  # in a block
    width: int  # most spans in a share
    limit: int  # most groups in a share


class Share(NamedTuple):
    """The next individuals of some consecutive spans, padded with empty spans to (width,)."""

    position: np.ndarray  # among the spans asked for, or -1 for padding
    spans: Spans


def plan(
    system: System,
    placed: Sequence[Basis | Curve],
    spans: Spans,
    room: Capacity,
    chunk: int | None,
    rule: SigmaRule | None,
    kernel: Kernel,
) -> Plan:
    """Sizes from rough counts of the numbers held, with at most `chunk` individuals in a share.

    On a CPU the compiled sizes depend on the spans only when paths are very long.
    """
    p, steps = len(system.covariates), system.grid.steps
    per_span, per_group = sum_numbers(placed, p), sum(d.footprint(1 + p).per_group for d in placed)
    per_step = _step_numbers(system, placed, rule)

    counts, long = spans.stop - spans.start, steps.max() > _LONG
    typical = counts.sum() / max(np.count_nonzero(counts), 1)
    members = GROUP
    if long and typical < GROUP / 2:
        members = 1
    elif kernel is Kernel.FUSED and not system.shares_covariates:
        members = GROUP // 2  # whose covariates need registers too
    elif kernel is Kernel.PLAIN and chunk is None:
        members = max([GROUP, *(row for row in _ROWS if typical >= _FULL_GROUPS * row)])

    cached = room.lanes // members * _LIGHT_STEP // max(per_step, _LIGHT_STEP)
    # A group holds its running sums, one step's, and their total.
    fitting = room.memory // (_BYTES * (3 * per_group + members * per_step))
    groups = whole_vectors(min(max(cached, _FEWEST_GROUPS), fitting))
    all_groups = int(_groups(spans, members).sum())
    if long:
        groups = bucket(int(all_groups * steps.mean() / steps.max()), 1, groups)
    if kernel is Kernel.FUSED or (kernel is Kernel.PLAIN and groups > THREADS):
        groups = max(groups - groups % THREADS, THREADS)
    width = min(
        _SPANS_PER_GROUP * groups, room.memory // (_COPIES * _BYTES * per_span), _MOST_SPANS
    )

    at_each_step = max(per_step // _PLAIN_STEP, 1) * groups * members  # a block's work
    least = max(room.path_steps / at_each_step, steps.max() + _SET_UP) / (steps.mean() + _SET_UP)
    blocks = _blocks_in_call(all_groups / groups, int(least), room.calls)
    limit = groups * blocks if chunk is None else -(-chunk // members)
    return Plan(members, groups, max(width, 1), limit)


def _blocks_in_call(blocks: float, least: int, threads: int) -> int:
    """Of so many `blocks`, such that each thread makes the same few calls and all end together.

    Each call holds the interpreter's lock for a fixed time, so more threads need longer calls.

    >>> _blocks_in_call(640, 25, threads=2), _blocks_in_call(640, 25, threads=16)
    (80, 40)
    """
    longest = least * min(2 * threads, _LONGEST_CALL)
    calls = threads * max(math.ceil(blocks / (threads * longest)), 1)
    return max(math.ceil(blocks / calls), least)


def work(
    system: System, placed: Sequence[Basis | Curve], spans: Spans, rule: SigmaRule | None
) -> float:
    """Roughly what the whole stream costs, in plain path-steps."""
    each = max(_step_numbers(system, placed, rule) // _PLAIN_STEP, 1)
    return each * float(np.sum(spans.stop - spans.start)) * system.grid.steps.mean()


def sum_numbers(placed: Sequence[Basis | Curve], p: int) -> int:
    """The numbers in one row of `Sums`, with p covariates."""
    return len(Sums._fields) - 1 + sum(drift.footprint(1 + p).per_data_set for drift in placed)


def _step_numbers(system: System, placed: Sequence[Basis | Curve], rule: SigmaRule | None) -> int:
    """The numbers that one individual holds during a step."""
    q = 1 + len(system.covariates)
    footprints = [drift.footprint(q) for drift in placed]
    per_group = sum(each.per_group for each in footprints)
    per_step = _WALK + sum(each.per_increment for each in footprints) + per_group // GROUP
    if not system.shares_covariates:
        per_step += 3 * q + q * q  # each one's z, g and noise, and the products of g
    if rule is not None:  # a filter at each node, before and after a step
        per_step += 2 * np.size(rule.nodes) * (2 + len(system.effects)) ** 2
    return per_step


def idle_share(plan: Plan) -> Share:
    """A share of no individuals."""
    return Share(np.full(plan.width, -1), Spans(*np.zeros((3, plan.width), np.int64)))


def shares(spans: Spans, plan: Plan) -> Iterator[Share]:
    """Cut spans into shares, which hold whole blocks where they can."""
    position = np.flatnonzero(spans.stop > spans.start)
    replicate, start, stop = (values[position] for values in spans)
    edges = np.cumsum([0, *_groups(Spans(replicate, start, stop), plan.members)])
    done = 0  # groups
    while done < edges[-1]:
        first = np.searchsorted(edges, done, side="right") - 1
        reach = min(done + plan.limit, edges[min(int(first) + plan.width, len(position))])
        if reach < edges[-1] and reach - done > plan.groups:
            reach -= (reach - done) % plan.groups
        these = slice(first, np.searchsorted(edges, reach))
        low, high = (start[these] + plan.members * (at - edges[these]) for at in (done, reach))
        share, used = idle_share(plan), slice(these.stop - first)
        share.position[used] = position[these]
        share.spans.replicate[used] = replicate[these]
        share.spans.start[used] = np.maximum(low, start[these])
        share.spans.stop[used] = np.minimum(high, stop[these])
        yield share
        done = reach


def cohort_of(steps: np.ndarray) -> np.ndarray:
    """A number from 0 for each grid, given its steps. The longest grids come first.

    >>> cohort_of(np.array([1000, 30, 400, 2])).tolist()
    [0, 1, 0, 2]
    """
    levels = np.floor(np.log(steps.max() / steps) / np.log(_COHORT_RATIO))
    return np.unique(levels, return_inverse=True)[1]


def cohorts(steps: np.ndarray) -> Cohorts | None:
    """The cohorts of grids with these steps (m,), or None if they form one."""
    cohort = cohort_of(steps)
    own = cohort == np.arange(cohort.max() + 1)[:, None]
    before = np.pad(own.cumsum(axis=1, dtype=np.uint32), ((0, 0), (1, 0)))
    grids = np.argsort(~own, axis=1, kind="stable").astype(np.uint32)
    return Cohorts(grids, before) if len(own) > 1 else None


def _groups(spans: Spans, members: int) -> np.ndarray:
    return -((spans.start - spans.stop) // members)
