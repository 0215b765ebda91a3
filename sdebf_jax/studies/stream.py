"""Streamed sums: simulate spans of individuals and reduce them for several drifts at once."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from sdebf_jax.counts import LARGEST, check_count
from sdebf_jax.kernels.spans import Spans, StreamTask, Sums
from sdebf_jax.model.bases import Basis, Curve
from sdebf_jax.model.design import Design, Truth
from sdebf_jax.runtime import accelerated, bucket, calls_in_flight, float64, local_devices
from sdebf_jax.studies import denominator, kernel_choice, planning
from sdebf_jax.studies.chunks import Chunk, added_up
from sdebf_jax.studies.devices import Capacity, capacity, distribute
from sdebf_jax.studies.planning import Share
from sdebf_jax.studies.processes import from_first_process
from sdebf_jax.studies.recording import pilot_paths
from sdebf_jax.studies.system import build_system

_PILOT_STATES = 2**16
_WORTH_A_GPU = 2**34  # plain path-steps: a CPU is done with fewer before a GPU's kernels compile
_STAGES = 8  # stops are padded to this many, so that more horizons seldom need new code


class Pilot(NamedTuple):
    """A first look at a design, for placing drifts and scaling covariates."""

    states: np.ndarray  # a sample, with its extremes
    centre: np.ndarray  # (p,) mean of each g_l
    scale: np.ndarray  # (p,) its standard deviation, or 1 if it has none


def segments(replicates: Iterable[int], n: Sequence[int] | np.ndarray) -> Spans:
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
    paths = pilot_paths(design, truth, seed)
    offsets, (states, g) = paths.offsets, from_first_process((paths.state, paths.g))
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
    while math.gcd(stride, design.steps // design.observe_every + 1) > 1:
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
    stops: Sequence[int] = (),
    chunk: int | None = None,
    devices: Sequence[Any] | None = None,
) -> Iterator[Chunk]:
    """Simulate `spans` in order on all devices and processes, and yield their sums chunk by chunk.

    The individuals are those of `simulate`. To resume or extend a run, ask for the spans that
    remain. Sums agree to rounding however the work is cut up.

    Args:
        design: The experiment.
        truth: The drift that generates the data.
        placed: Drifts, each of which gets an entry in `Sums.statistics`. Equal ones share the work.
        spans: Any individuals of any replicates. An empty span appears in no chunk.
        seed: Fixes all noise.
        centre: The statistics use the covariates (g - centre) / scale, in the design's order.
        scale: See `centre`.
        expected: Sum the truth's drift times dt in place of dX, over individuals independent of
            the data's. The truth's V is then twice `Sums.log_likelihood`. For imperfect data, sum
            each increment's expectation given the readings before it, if that is known.
        halved: Halve the time step, on the same Brownian paths.
        stops: Give the sums after each of these numbers of steps, along a second axis. See
            `StreamTask` for the conditions.
        chunk: Most individuals in a chunk, rounded up to 10. By default it suits the device.
        devices: This process's devices. By default all its GPUs if the job is large, and else
            its CPU. Every process must make the same call and receives every chunk.
    """
    spans = _checked(spans)
    if chunk is not None:
        check_count(chunk, "chunk", 1)
    purpose = "expected" if expected else ""
    system = build_system(design, truth, seed, purpose=purpose, halved=halved)
    rule = denominator.rule(design, truth) if system.imperfect else None
    distinct, order = _distinct(placed)
    centre, scale = (
        np.broadcast_to(np.asarray(v, float), len(design.names)) for v in (centre, scale)
    )
    reducers, cohorts = tuple(d.reducer for d in distinct), planning.cohorts(system.grid.steps)
    task = StreamTask(system, reducers, centre, scale, np.bool_(expected), cohorts, rule)
    stages = bucket(len(stops), _STAGES, LARGEST) if stops else 1
    if stops:
        padded = np.pad(np.multiply(stops, 1 + halved), (stages - len(stops), 0))
        task = task._replace(stops=padded.astype(np.uint32))
    large = planning.work(system, distinct, spans, rule) > _WORTH_A_GPU or jax.process_count() > 1
    with jax.default_device(devices[0]) if devices else accelerated(large), float64():
        devices = devices or local_devices()
        room = Capacity(*map(int, from_first_process(np.array(capacity()))))
        room = room._replace(memory=room.memory // stages)
        plan_for = functools.partial(planning.plan, system, distinct, spans, room, chunk, rule)
        kernel, plan = kernel_choice.choose(task, plan_for, devices)
        call, workers = kernel_choice.caller(task, kernel, plan, devices), calls_in_flight()
    shares, idle = planning.shares(spans, plan), planning.idle_share(plan)
    results = distribute(call, shares, idle, len(devices), workers)
    ran_on = devices[0].device_kind, kernel.value

    def trimmed(share: Share, sums: Sums) -> Chunk:
        used = np.count_nonzero(share.position >= 0)
        sums = sums._replace(statistics=tuple(sums.statistics[i] for i in order))
        if stops:
            sums = jax.tree.map(lambda a: a[:, -len(stops) :], sums)
        index, own, sums = jax.tree.map(lambda a: a[:used], (*share, sums))
        return Chunk(index, own, sums, *ran_on)

    return (trimmed(share, sums) for share, sums in results)


def total(
    design: Design, truth: Truth, placed: Sequence[Basis | Curve], spans: Spans, **options: Any
) -> Sums:
    """The sums of each span: all of `stream`, which takes the same arguments, added up.

    >>> sums = total(Design(steps=4), Truth("zero"), [], segments([0], [5, 20]), seed=1)
    >>> sums.log_likelihood.tolist(), sums.exploded.tolist()
    ([0.0, 0.0], [0, 0])
    """
    return added_up(stream(design, truth, placed, spans, **options), len(spans.start))


def _checked(spans: Spans) -> Spans:
    values = np.array(spans)
    if values.ndim != 2 or (values.size and values.dtype.kind not in "iu"):
        raise ValueError("Replicates and numbers of individuals must be lists of whole numbers.")
    _, start, stop = values
    if (values < 0).any() or (values > LARGEST).any() or (start > stop).any():
        raise ValueError(
            f"Replicates and numbers of individuals must lie from 0 to {LARGEST:,}, "
            "and no span may stop before it starts."
        )
    return Spans(*values.astype(np.int64))


def _distinct(placed: Sequence[Basis | Curve]) -> tuple[list[Basis | Curve], list[int]]:
    """One drift for each distinct reducer, and each drift's place among those."""

    def identity(drift: Basis | Curve) -> tuple[Any, ...]:
        leaves, structure = jax.tree.flatten(drift.reducer)
        return structure, *((np.shape(a), np.asarray(a).tobytes()) for a in leaves)

    distinct = {identity(drift): drift for drift in placed}
    return list(distinct.values()), [list(distinct).index(identity(drift)) for drift in placed]
