"""Simulate individuals in blocks on every core, and hand each block's paths to the host."""

import dataclasses
import queue
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import numpy as np
from jax import lax

from sdebf_jax.kernels.paths import Paths, blank_paths, record_paths
from sdebf_jax.kernels.staging import batch_jit, one_function
from sdebf_jax.kernels.system import System
from sdebf_jax.runtime import bucket, concurrently, float64
from sdebf_jax.studies.devices import capacity, whole_vectors

Result = TypeVar("Result")

_FEW = 2**16  # points so cheap that a narrower block is not worth compiling
_blank = jax.jit(blank_paths, static_argnums=(1, 2))


def record(
    system: System,
    replicate: int,
    members: np.ndarray,
    lengths: np.ndarray,
    use: Callable[[np.ndarray, Paths], Result],
) -> Iterator[Result]:
    """Yield `use(individuals, paths)` for blocks of `members`, which have `lengths` points each.

    The paths are laid out as by `blank_paths`, and are overwritten once `use` returns.
    """
    longest, device = int(lengths.max(initial=0)), capacity()
    # Few sizes, so that few are compiled, and no power of two, whose rows collide in a cache.
    room = bucket(longest, 8, max(longest, 2**17)) + 8
    fitting = device.memory // (8 * room * (1 + len(system.covariates)))
    widest = whole_vectors(min(device.paths, fitting))
    lanes = bucket(len(members), whole_vectors(min(_FEW // room, widest)), widest)
    size = lanes * max(min(fitting // 8, device.paths * 256) // widest, 1)
    with float64():
        system = jax.device_put(dataclasses.replace(system, steps=None))
    spare: queue.SimpleQueue[Paths] = queue.SimpleQueue()  # reused: fresh memory is slow

    def fill(first: int) -> Result:
        individual = members[first : first + size]
        count, points = len(individual), lengths[first : first + size].max()
        numbers = np.full(size, individual[-1], np.uint32)
        numbers[:count] = individual
        try:
            into = spare.get_nowait()
        except queue.Empty:
            into = _blank(system, size, room)
        paths = _overwrite(system, np.uint32(replicate), numbers.reshape(-1, lanes), count, into)
        result = use(individual, _corner(paths, count, points))
        spare.put(paths)
        return result

    return concurrently(fill, range(0, len(members), size))


@batch_jit(donate=4)
def _overwrite(
    system: System, replicate: jax.Array, individual: jax.Array, count: jax.Array, into: Paths
) -> Paths:
    """Record the first `count` of `individual` (turns, lanes), a row at a time."""
    lanes = individual.shape[1]

    def turn(j: jax.Array, paths: Paths) -> Paths:
        return record_paths(system, replicate, individual[j], paths, j * lanes)

    return one_function(lambda: lax.fori_loop(0, -(-count // lanes), turn, into))


def _corner(paths: Paths, count: int, points: int) -> Paths:
    """The part that was written, as NumPy views."""
    state, g, sigma, *constants = map(np.asarray, paths)
    tables = (table[..., :count, :points] for table in (state, g, sigma))
    return Paths(*tables, *(values[:count] for values in constants))  # type: ignore[arg-type]
