"""Where work runs: on every local device, and in several processes through `jax.distributed`."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sdebf_jax.kernels._cpu import compiler_options
from sdebf_jax.runtime import concurrently, float64
from sdebf_jax.studies.processes import gather
from sdebf_jax.threads import cores

Share = TypeVar("Share")

GROUP = 10  # individuals summed together; grids of n are decimal, so their spans fill such groups
_AXIS = "devices"


class Capacity(NamedTuple):
    """How much one device should be given at a time.

    Attributes:
        lanes: Individuals stepped together, if each needs a few numbers only.
        memory: Bytes that one call may hold.
        path_steps: Work in one call: enough to hide its launch, little enough to lose.
        members: Individuals summed together, when there are enough to fill such groups.
        paths: Individuals stepped together when their paths are kept. Each writes to a page of
            memory of its own, and a CPU tracks only so many.
    """

    lanes: int
    memory: int
    path_steps: int
    members: int
    paths: int


def local_devices() -> Sequence[Any]:
    """The devices that `jax.default_device` names, or else all of this process's."""
    chosen = jax.default_device.value
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def capacity(device: Any = None) -> Capacity:
    """A CPU wants a block that stays in cache; an accelerator wants to hide its launches."""
    device = device or local_devices()[0]
    if device.platform == "cpu":
        return Capacity(lanes=640, memory=2**25, path_steps=2**23, members=GROUP, paths=64)
    memory = (device.memory_stats() or {}).get("bytes_limit", 2**32)
    return Capacity(
        lanes=2**21,
        memory=memory // (4 * cores()),
        path_steps=2**32,
        members=5 * GROUP,
        paths=2**21,
    )


def whole_vectors(size: int) -> int:
    """Round a batch size down to fill vector registers, and up to 1."""
    return size - size % 16 if size > 16 else max(size, 1)


def distribute(
    kernel: Callable[..., Any],
    common: Any,
    shares: Iterable[Share],
    idle: Share,
    settings: tuple[Any, ...] = (),
    devices: Sequence[Any] | None = None,
) -> Iterator[tuple[Share, Any]]:
    """Yield each share with `kernel(common, share, *settings)`, in order, in every process.

    Args:
        kernel: A pure function, traced once for each `settings` and shape.
        common: Arrays that every device needs.
        shares: Arrays of one shape. Every process must list the same ones.
        idle: A share that costs nothing, for devices that the list leaves without one.
        settings: Hashable arguments.
        devices: This process's devices, by default all. Every process must have as many.
    """
    mesh = Mesh(np.array(devices or local_devices()), (_AXIS,))
    processes, rank = jax.process_count(), jax.process_index()
    with float64():
        common = jax.device_put(common, NamedSharding(mesh, PartitionSpec()))
    sharded = _sharded(kernel, mesh, settings)

    def run(turn: list[Share]) -> Any:
        mine = (turn + [idle] * processes * mesh.size)[rank * mesh.size : (rank + 1) * mesh.size]
        return sharded(common, _stack(mine))

    turns, ahead = itertools.tee(_batched(shares, processes * mesh.size))
    # `concurrently` makes its first call alone, so that one only compiles.
    results = itertools.islice(concurrently(run, itertools.chain([[]], ahead)), 1, None)
    joined = _from_all_processes(results) if processes > 1 else results
    for turn, result in zip(turns, joined, strict=True):
        for i, share in enumerate(turn):
            yield share, _row(result, i)


@functools.lru_cache(maxsize=32)
def _sharded(kernel: Callable[..., Any], mesh: Mesh, settings: tuple[Any, ...]) -> Any:
    # Devices never talk to each other, so concurrent calls cannot deadlock.
    def on_one_device(common: Any, share: Any) -> Any:
        # XLA crashes if this reads an empty input (jax 0.11.2), as a design without covariates has.
        common = jax.tree.map(lambda a: a if a.size else jnp.zeros(a.shape, a.dtype), common)
        return jax.tree.map(lambda a: a[None], kernel(common, _row(share, 0), *settings))

    split = PartitionSpec(_AXIS)
    return jax.jit(
        jax.shard_map(
            on_one_device,
            mesh=mesh,
            in_specs=(PartitionSpec(), split),
            out_specs=split,
            check_vma=False,
        ),
        compiler_options=compiler_options(),
    )


def _from_all_processes(results: Iterable[Any]) -> Iterator[Any]:
    """Join each result (devices, ...) with the other processes', several to a message."""
    for batch in _batched(results, 4):
        gathered = jax.tree.map(lambda a: a.swapaxes(0, 1), gather(_stack(batch)))
        for i in range(len(batch)):
            yield jax.tree.map(np.concatenate, _row(gathered, i))


def _batched(items: Iterable[Share], size: int) -> Iterator[list[Share]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


def _stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _row(tree: Any, index: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)
