"""Simulate individuals in blocks on every core, and lay their paths end to end."""

import dataclasses
import math
import queue
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from sdebf_jax.kernels import effects
from sdebf_jax.kernels.paths import Paths, blank_paths, record_paths, whole_paths
from sdebf_jax.kernels.sde import System
from sdebf_jax.model.design import Design, Truth
from sdebf_jax.model.whitelist import built_in
from sdebf_jax.runtime import batch_size, bucket, concurrently, float64, for_threads, on_cpu
from sdebf_jax.studies.devices import capacity, whole_vectors
from sdebf_jax.studies.planning import cohort_of
from sdebf_jax.studies.system import build_system
from sdebf_jax.threads import cores, in_threads

Inspect = Callable[[np.ndarray, Paths], None]

_FEW = 2**20  # points so cheap that a narrower block is not worth compiling
_IDLE = 2**24  # likewise, idle steps that are cheaper than compiling for a cohort
_NEIGHBOURS = 32  # most blocks in one thread's task
_ROUNDED = 2**17  # longest paths whose room is rounded up to one of a few sizes
_LANES = 64  # stepped together on a CPU: each writes to its own page, and it tracks only so many
_WIDE = 2**17  # likewise on an accelerator: enough to fill it, and few enough to overlap the copies
_MOST_TURNS = 256  # in one call, each of which steps one row of `lanes` individuals
_PILOT_INDIVIDUALS, _PILOT_POINTS = 256, 2**21
_PILOT_ROOM = 2**12  # points of a path, so that a grid of horizons or steps compiles one pilot
_ERRORS = 2**16  # measurement errors drawn in one call

_errors = jax.jit(effects.reading_error)


class Recording(NamedTuple):
    """Individual i has rows `offsets[i]:offsets[i + 1]`."""

    offsets: np.ndarray  # (n + 1,)
    state: np.ndarray  # (rows,)
    g: np.ndarray  # (p, rows)
    sigma: np.ndarray  # (rows,)
    horizon: np.ndarray  # (n,)
    reflections: int


def cycled(values: np.ndarray, size: int) -> np.ndarray:
    """`values` over and over, to this size."""
    return np.tile(values, -(-size // len(values)))[:size]


def has_one_sigma(system: System) -> bool:
    """Whether all rows have the same sigma, which is then kept once."""
    return not (system.shape or system.scale.width is not None or np.ptp(system.scale.low))


def pilot_size(design: Design) -> int:
    """The number of individuals in a pilot: a first look at a design."""
    affordable = _PILOT_POINTS // int(np.mean(design.path_steps) * (1 + len(design.names)))
    return min(max(affordable, 1), _PILOT_INDIVIDUALS)


def pilot_paths(design: Design, truth: Truth, seed: int) -> Recording:
    """The paths of a pilot's individuals, who belong to no replicate."""
    system = build_system(design, truth, seed, purpose="pilot")
    return record(system, 0, pilot_size(design), least=_PILOT_ROOM)


@float64()
def record(
    system: System,
    replicate: int,
    n: int,
    inspect: Inspect | None = None,
    start: int = 0,
    least: int = 8,
) -> Recording:
    """The paths of n individuals, numbered from `start`, as the data keep them.

    `inspect` is shown the individuals of each block and their paths, laid out as by `blank_paths`.
    All paths of up to `least` points share their compiled code.
    """
    steps, scale, every = np.roll(system.grid.steps, -start), system.scale, system.read_every
    lengths = cycled(steps + 1, n)
    offsets = np.append(0, cycled(steps // every + 1, n).cumsum())
    rows = offsets[-1]
    one_sigma = has_one_sigma(system)
    state, g, horizon = np.empty(rows), np.empty((len(system.covariates), rows)), np.empty(n)
    sigma = np.broadcast_to(scale.low, rows) if one_sigma else np.empty(rows)

    def keep(individual: np.ndarray, paths: Paths) -> int:
        if inspect:
            inspect(individual, paths)
        horizon[individual - start] = paths.horizon
        columns = [(state, paths.state), *zip(g, paths.g, strict=True)]
        if not one_sigma:
            columns.append((sigma, paths.sigma))
        readings = [(column, block[:, ::every]) for column, block in columns]
        _place(readings, offsets, individual - start)
        return int(paths.reflections.sum())

    system = jax.device_put(dataclasses.replace(system, steps=None))
    cohort, reflections = cycled(cohort_of(np.maximum(steps, _IDLE // n)), n), 0
    for number in np.unique(cohort[: len(steps)]):
        members = np.flatnonzero(cohort == number)
        job = system, replicate, start + members, lengths[members], keep
        reflections += _in_blocks(*job, least) if on_cpu() else _in_wide_blocks(*job)
    if system.readings is not None and system.readings.error:
        _add_errors(system, replicate, start, offsets, state)
    return Recording(offsets, state, g, sigma, horizon, reflections)


def _add_errors(
    system: System, replicate: int, start: int, offsets: np.ndarray, state: np.ndarray
) -> None:
    """Add each row's measurement error to `state`, in pieces of one size."""
    for first in range(0, len(state), _ERRORS):
        piece = state[first : first + _ERRORS]
        row = np.minimum(first + np.arange(_ERRORS), len(state) - 1)
        owner = np.searchsorted(offsets, row, side="right") - 1
        indices = np.uint32(replicate), np.uint32(start + owner), np.uint32(row - offsets[owner])
        piece += np.asarray(_errors(system.readings, *indices))[: len(piece)]


def _in_blocks(
    system: System,
    replicate: int,
    members: np.ndarray,
    lengths: np.ndarray,
    keep: Callable[[np.ndarray, Paths], int],
    least: int,
) -> int:
    """The sum of `keep` over blocks of `members`, whose paths are overwritten once it returns."""
    longest, device, native = int(lengths.max()), capacity(), built_in(system)
    # `room` is the points in a row of the buffer. It takes few values, so that few are compiled,
    # and is no power of two, whose rows collide in a cache.
    room = bucket(longest, least, max(longest, _ROUNDED)) + 8
    fitting = device.memory // (8 * room * (1 + len(system.covariates)))
    widest = whole_vectors(min(_LANES, fitting))
    lanes = bucket(len(members), whole_vectors(min(_FEW // room, widest)), widest)
    size = lanes * max(min(fitting // 8, _LANES * _MOST_TURNS) // widest, 1)
    spare: queue.SimpleQueue[Paths] = queue.SimpleQueue()  # reused: fresh memory is slow

    def run(individual: np.ndarray, points: int, into: Paths) -> Paths:
        numbers = np.full(size, members[-1], np.uint32)
        numbers[: len(individual)] = individual
        counts = np.array([replicate, len(individual), points], np.uint32)
        return record_paths(system, numbers.reshape(-1, lanes), counts, into, native)

    def fill(firsts: np.ndarray) -> int:
        try:
            paths = spare.get_nowait()
        except queue.Empty:
            paths = blank_paths(system, size, room)
        kept = 0
        for first in firsts:
            individual, points = members[first : first + size], lengths[first : first + size].max()
            paths = run(individual, points, paths)
            kept += keep(individual, _corner(paths, len(individual), points))
        spare.put(paths)
        return kept

    spare.put(run(members[:0], 0, blank_paths(system, size, room)))  # compiles, for all threads
    # A thread takes neighbouring blocks, or two would clear the same pages of memory.
    firsts = np.arange(0, len(members), size)
    tasks = min(len(firsts), cores() * -(-len(firsts) // (cores() * _NEIGHBOURS)))
    return sum(in_threads(for_threads(fill), np.array_split(firsts, tasks)))


def _in_wide_blocks(
    system: System,
    replicate: int,
    members: np.ndarray,
    lengths: np.ndarray,
    keep: Callable[[np.ndarray, Paths], int],
) -> int:
    """`_in_blocks` for an accelerator, in equal blocks that have no room to spare."""
    points = int(lengths.max())
    system = dataclasses.replace(system, steps=points - 1)
    # The states, sigma and covariates, each as stepped, in order of time, and turned over.
    widest = batch_size(3 * points * (2 + len(system.covariates)), cpu=_LANES, most=_WIDE)
    blocks = np.array_split(members, -(-len(members) // widest))

    def fill(individual: np.ndarray) -> int:
        numbers = np.pad(np.uint32(individual), (0, len(blocks[0]) - len(individual)), "edge")
        paths = whole_paths(system, np.uint32(replicate), numbers)
        return keep(individual, _corner(paths, len(individual), points))

    return sum(concurrently(fill, blocks))


def _corner(paths: Paths, count: int, points: int) -> Paths:
    """The part that was written, as NumPy views."""
    arrays: list[Any] = list(map(np.asarray, paths))
    return Paths(*(a[..., :count, :points] if a.ndim > 1 else a[:count] for a in arrays))


def _place(columns: list[tuple[Any, Any]], offsets: np.ndarray, individual: np.ndarray) -> None:
    """Copy each block (individuals, points), or one that broadcasts, into its column."""
    shape = columns[0][1].shape
    starts, stops = offsets[individual], offsets[individual + 1]
    if stops[-1] - starts[0] == np.sum(stops - starts) == math.prod(shape):
        for column, block in columns:
            column[starts[0] : stops[-1]].reshape(shape)[:] = block
        return
    rows = starts[:, None] + np.arange(shape[1])
    real = rows < stops[:, None]
    rows = rows[real]
    for column, block in columns:
        column[rows] = np.broadcast_to(block, shape)[real]
