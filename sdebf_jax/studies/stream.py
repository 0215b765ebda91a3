"""Streamed sums: simulate spans of individuals and reduce them for several drifts at once."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from sdebf_jax.counts import LARGEST, check_count
from sdebf_jax.kernels.cohorts import Cohorts
from sdebf_jax.kernels.moments import moment_count
from sdebf_jax.kernels.spans import NOBODY, Reduction, Spans, Sums, reduce_spans
from sdebf_jax.kernels.table import ORDER
from sdebf_jax.model.bases import Basis, Curve
from sdebf_jax.model.design import Design, Truth
from sdebf_jax.model.whitelist import built_in
from sdebf_jax.runtime import bucket, on_cpu
from sdebf_jax.studies.devices import (
    GROUP,
    Capacity,
    capacity,
    distribute,
    from_first_process,
    whole_vectors,
)
from sdebf_jax.studies.recording import record
from sdebf_jax.studies.system import build_system

__all__ = [
    "NOBODY",
    "Pilot",
    "Spans",
    "Sums",
    "Unit",
    "add",
    "pilot",
    "segments",
    "stream",
    "total",
]

_PILOT_INDIVIDUALS, _PILOT_POINTS, _PILOT_STATES = 256, 2**21, 2**16
_LIGHT = 48  # numbers for each individual and step that a device's `lanes` allows for
_LONG = 20_000  # steps beyond which idle lanes cost more than compiling a narrower block


class Pilot(NamedTuple):
    """A first look at a design, for placing drifts and scaling covariates."""

    states: np.ndarray  # a sample, with its extremes
    centre: np.ndarray  # (p,) mean of each g_l
    scale: np.ndarray  # (p,) its standard deviation, or 1 if it has none


class Unit(NamedTuple):
    """One piece of a stream: the next individuals of some consecutive spans."""

    index: np.ndarray  # type: ignore[assignment]  # (m,) positions in the spans asked for
    spans: Spans  # the individuals summed here; a span is finished once `stop` is its own
    sums: Sums  # m rows

    @property
    def individuals(self) -> int:
        """The number of paths simulated."""
        return int(np.sum(self.spans.stop - self.spans.start))


def segments(replicates: Iterable[int], n: Sequence[int]) -> Spans:
    """The spans [0, n_0), [n_0, n_1), ... of each replicate in turn.

    >>> [values.tolist() for values in segments([0, 1], [10, 100])]
    [[0, 0, 1, 1], [0, 10, 0, 10], [10, 100, 10, 100]]
    """
    which, edges = np.array(list(replicates), np.int64), np.array([0, *n])
    return Spans(
        np.repeat(which, len(n)), *(np.tile(e, len(which)) for e in (edges[:-1], edges[1:]))
    )


def pilot(design: Design, truth: Truth, *, seed: int) -> Pilot:
    """Simulate a few individuals that belong to no replicate. Every process gets the same result.

    Raises:
        ValueError: If all of them explode.
    """
    system = build_system(design, truth, seed, purpose="pilot")
    affordable = _PILOT_POINTS // int(system.grid.steps.mean() * (1 + len(design.names)))
    offsets, states, g = record(system, 0, min(max(affordable, 1), _PILOT_INDIVIDUALS))[:3]
    states, g = from_first_process((states, g))
    sound = np.repeat(np.isfinite(states[offsets[1:] - 1]), np.diff(offsets))
    if not sound.any():
        raise ValueError(
            f"Every trial path exploded, the first at step {np.isfinite(states).argmin()}. "
            "Take more steps or a shorter horizon, or check the true drift."
        )
    states, left_ends = states[sound], sound.copy()
    left_ends[offsets[1:] - 1] = False
    g = g.compress(left_ends, axis=1)
    # A stride that shares no factor with a path's length visits all times evenly.
    stride = max(len(states) // _PILOT_STATES, 1)
    while math.gcd(stride, design.steps + 1) > 1:
        stride += 1
    return Pilot(
        np.append(states[::stride], [states.min(), states.max()]),
        g.mean(axis=1),
        np.where(np.ptp(g, axis=1) > 0, g.std(axis=1), 1.0),
    )


def stream(
    design: Design,
    truth: Truth,
    placed: Sequence[Basis | Curve],
    spans: Spans,
    *,
    seed: int,
    centre: ArrayLike = 0.0,
    scale: ArrayLike = 1.0,
    expected: bool = False,
    halved: bool = False,
    chunk: int | None = None,
    devices: Sequence[Any] | None = None,
) -> Iterator[Unit]:
    """Simulate `spans` in order on all devices and processes, and yield their sums piece by piece.

    The individuals are those of `simulate`. To resume or extend a run, ask for the spans that
    remain. Sums agree to rounding however the work is cut up.

    Args:
        design: The experiment.
        truth: The drift that generates the data.
        placed: Drifts, each of which gets an entry in `Sums.statistics`. Equal ones share the work.
        spans: Any individuals of any replicates. An empty span appears in no unit.
        seed: Fixes all noise.
        centre: The statistics use the covariates (g - centre) / scale, in the design's order.
        scale: See `centre`.
        expected: Sum the truth's drift times dt in place of dX, over individuals independent of
            the data's. The truth's V is then twice `Sums.log_likelihood`.
        halved: Halve the time step, on the same Brownian paths.
        chunk: Most individuals in a unit, rounded up to 10. By default it suits the device.
        devices: This process's devices, by default all. Every process must make the same call
            and receives every unit.
    """
    spans = _checked(spans)
    if chunk is not None:
        check_count(chunk, "chunk", 1)
    system = build_system(design, truth, seed, purpose="expected" * expected, halved=halved)
    bases, curves, order = _distinct(placed)
    centre, scale = (
        np.broadcast_to(np.asarray(v, float), len(design.names)) for v in (centre, scale)
    )
    steps, device = system.grid.steps, (devices or jax.local_devices())[0]
    cohorts = Cohorts.of(steps)
    # An accelerator stops to test a loop on every turn, unless the count is compiled in.
    if cohorts or on_cpu():
        system = dataclasses.replace(system, steps=None)
    psis, grids = tuple(basis.psi for basis in bases), tuple(curve.grid for curve in curves)
    reduction = Reduction(system, psis, grids, centre, scale, np.bool_(expected), cohorts)
    room = Capacity(*map(int, from_first_process(np.array(capacity(device)))))
    room = room if chunk is None else room._replace(members=GROUP)
    plan = _plan(reduction, [len(basis.mixing) for basis in bases], steps, spans, room)
    if chunk is not None:
        plan = plan._replace(limit=-(-chunk // plan.members))

    idle = (np.full(plan.width, -1), Spans(*np.zeros((3, plan.width), np.int64)))
    settings = plan.members, plan.groups, built_in(reduction)
    results = distribute(_reduce_share, reduction, _shares(spans, plan), idle, settings, devices)

    def unit(index: np.ndarray, part: Spans, sums: Sums) -> Unit:
        used = np.count_nonzero(index >= 0)
        sums = sums._replace(statistics=tuple(sums.statistics[i] for i in order))
        return jax.tree.map(lambda a: a[:used], Unit(index, part, sums))

    return (unit(*share, sums) for share, sums in results)


def add(totals: Sums | None, unit: Unit, rows: int) -> Sums:
    """Add a unit to `totals` in place, which has one row for each span, or make it if None."""
    if totals is None:
        totals = jax.tree.map(lambda a: np.zeros((rows, *a.shape[1:]), a.dtype), unit.sums)
        totals.first_exploded[:] = NOBODY
    add_rows(totals, unit.index, unit.sums)
    return totals


@np.errstate(invalid="ignore", over="ignore")  # `exploded` reports these
def add_rows(totals: Sums, index: Any, more: Sums) -> None:
    """Add `more` to the rows `index` of `totals`, in place."""
    first = np.minimum(totals.first_exploded[index], more.first_exploded)
    for sums, added in zip(jax.tree.leaves(totals), jax.tree.leaves(more), strict=True):
        sums[index] += added
    totals.first_exploded[index] = first


def total(
    design: Design, truth: Truth, placed: Sequence[Basis | Curve], spans: Spans, **options: Any
) -> Sums:
    """The sums of each span: all of `stream`, which takes the same arguments, added up.

    >>> sums = total(Design(steps=4), Truth("zero"), [], segments([0], [5, 20]), seed=1)
    >>> sums.log_likelihood.tolist(), sums.exploded.tolist()
    ([0.0, 0.0], [0, 0])
    """
    totals = None
    for unit in stream(design, truth, placed, spans, **options):
        totals = add(totals, unit, len(spans.start))
    if totals is None:
        raise ValueError("The spans hold no individuals.")
    return totals


def _reduce_share(reduction: Reduction, share: tuple[Any, Spans], *settings: Any) -> Sums:
    return reduce_spans(reduction, share[1], *settings)


def _checked(spans: Spans) -> Spans:
    values = np.array(spans)
    if values.ndim != 2 or (values.size and values.dtype.kind not in "iu"):
        raise ValueError("Replicates and numbers of individuals must be lists of whole numbers.")
    if (values < 0).any() or (values > LARGEST).any() or (values[1] > values[2]).any():
        raise ValueError(
            f"Replicates and numbers of individuals must lie from 0 to {LARGEST:,}, "
            "and no span may stop before it starts."
        )
    return Spans(*values.astype(np.int64))


def _distinct(
    placed: Sequence[Basis | Curve],
) -> tuple[tuple[Any, ...], tuple[Any, ...], list[int]]:
    """The distinct bases, one curve for each distinct grid, and each drift's place among them."""

    def identity(drift: Basis | Curve) -> tuple[Any, ...]:
        leaves, structure = jax.tree.flatten(drift.psi if isinstance(drift, Basis) else drift.grid)
        return structure, *((np.shape(a), np.asarray(a).tobytes()) for a in leaves)

    bases = {identity(drift): drift for drift in placed if isinstance(drift, Basis)}
    curves = {identity(drift): drift for drift in placed if not isinstance(drift, Basis)}
    known = [*bases, *curves]
    order = [known.index(identity(drift)) for drift in placed]
    return tuple(bases.values()), tuple(curves.values()), order


class _Plan(NamedTuple):
    """How a stream is cut up. The first three are compiled in."""

    members: int  # of a group
    groups: int  # in a block
    width: int  # most spans in a unit
    limit: int  # most groups in a unit


def _plan(
    reduction: Reduction, sizes: list[int], steps: np.ndarray, spans: Spans, room: Capacity
) -> _Plan:
    """Sizes from rough counts of float64s, for bases of these sizes and grids of these steps.

    On a CPU the compiled sizes depend on the spans only when paths are very long.
    """
    system = reduction.system
    q = 1 + len(system.covariates)
    nodes = ORDER * sum(len(grid.edges) for grid in reduction.grids)
    per_span = 4 + (q + q * q) * (sum(k * k for k in sizes) + nodes)
    moments = sum(moment_count(q, k) for k in sizes)
    tabulated = len(reduction.grids) * (ORDER + 2 * moment_count(q, 1))
    per_step = 6 + sum(k + k * k for k in sizes) + tabulated + moments // GROUP
    per_step += 0 if system.shares_covariates else 3 * q + q * q

    counts, long = spans.stop - spans.start, steps.max() > _LONG
    typical = counts.sum() / max(np.count_nonzero(counts), 1)
    members = 1 if long and typical < GROUP / 2 else GROUP
    if typical >= 10 * room.members:
        members = room.members
    cached = max(room.lanes // members * _LIGHT // max(per_step, _LIGHT), 64)
    groups = whole_vectors(min(cached, room.memory // (8 * (3 * moments + members * per_step))))
    if long:
        groups = bucket(int(_groups(spans, members).sum() * steps.mean() / steps.max()), 1, groups)
    width = max(min(8 * groups, room.memory // (64 * per_span), 2**13), 1)
    work = max((per_step + 4 * tabulated) // 12, 1) * groups * members
    blocks = max(room.path_steps / work, steps.max() + 8) // (steps.mean() + 8)
    return _Plan(members, groups, width, groups * int(blocks))


def _groups(spans: Spans, members: int) -> np.ndarray:
    return -((spans.start - spans.stop) // members)


def _shares(spans: Spans, plan: _Plan) -> Iterator[tuple[np.ndarray, Spans]]:
    """Cut spans into runs of at most `limit` groups and `width` spans, padded to that width."""
    members, block, width, limit = plan
    index = np.flatnonzero(spans.stop > spans.start)
    replicate, start, stop = (values[index] for values in spans)
    edges = np.cumsum([0, *_groups(Spans(replicate, start, stop), members)])
    done = 0
    while done < edges[-1]:
        first = np.searchsorted(edges, done, side="right") - 1
        reach = min(done + limit, edges[min(int(first) + width, len(index))])
        if reach < edges[-1] and reach - done > block:
            reach -= (reach - done) % block
        these = slice(first, np.searchsorted(edges, reach))
        low, high = (start[these] + members * (at - edges[these]) for at in (done, reach))
        table = np.zeros((4, width), np.int64)
        table[0] = -1
        table[:, : these.stop - first] = (
            index[these],
            replicate[these],
            np.maximum(low, start[these]),
            np.minimum(high, stop[these]),
        )
        yield table[0], Spans(*table[1:])
        done = reach
