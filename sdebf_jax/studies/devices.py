"""Where work runs: on every local device, and in several processes through `jax.distributed`."""

import functools
import itertools
import os
import re
import socket
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sdebf_jax.kernels._cpu import compiler_options
from sdebf_jax.runtime import call_memory, calls_in_flight, float64, for_threads, on_cpu
from sdebf_jax.studies.processes import gather
from sdebf_jax.threads import in_threads

Share = TypeVar("Share")

GROUP = 10  # individuals summed together; grids of n are decimal, so their spans fill such groups
_AXIS = "devices"
_OPEN_MPI = "OMPI_MCA_orte_hnp_uri"  # as in "1531576320.0;tcp://10.96.0.1,10.148.0.1:34911"
_JOB_VARIABLES = (_OPEN_MPI, "SLURM_JOB_ID")  # the same in all of a job's processes
_PORTS = range(61440, 65536)  # those from which JAX itself would choose


class Capacity(NamedTuple):
    """How much one device should be given at a time.

    Attributes:
        lanes: Individuals stepped together, if each needs a few numbers only.
        memory: Bytes that one call may hold.
        path_steps: The least work in one call, which is enough to hide its launch.
        calls: How many are in flight at once.
    """

    lanes: int
    memory: int
    path_steps: int
    calls: int


def start_processes(
    coordinator: str | None = None, count: int | None = None, rank: int | None = None
) -> None:
    """Join the processes that share a study. Call it before anything else that uses JAX.

    Args:
        coordinator: "host:port" of process 0, which listens on that address only. If it is None,
            all three come from a cluster launcher that JAX knows, such as Slurm or Open MPI.
        count: The number of processes.
        rank: This one's number, from 0.
    """
    # That service catches SIGTERM, and leaves the program running.
    jax.config.update("jax_enable_preemption_service", False)
    if coordinator is None and count is None and rank is None:
        jax.distributed.initialize(coordinator_bind_address=_own_address())
        return
    if coordinator is None or count is None or rank is None or not 0 <= rank < count:
        raise ValueError(
            "Give the coordinator's address, the number of processes and a rank below that "
            f"number, got {coordinator!r}, {count!r} and {rank!r}."
        )
    jax.distributed.initialize(
        coordinator,
        count,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )


def _own_address() -> str:
    """Where to listen, should this be process 0. Left alone, JAX listens on every interface."""
    for name in ("JAX_COORDINATOR_BIND_ADDRESS", "JAX_COORDINATOR_ADDRESS"):
        if address := os.environ.get(name):
            return address
    if not os.environ.get("JAX_COORDINATOR_PORT"):
        if not (job := next(filter(None, map(os.environ.get, _JOB_VARIABLES)), None)):
            raise ValueError(
                "Neither srun nor mpirun has started this process. Under another launcher that "
                "JAX knows, set JAX_COORDINATOR_ADDRESS to process 0's HOST:PORT. Otherwise give "
                "--coordinator, --processes and --rank in place of --cluster."
            )
        os.environ["JAX_COORDINATOR_PORT"] = str(_PORTS[zlib.crc32(job.encode()) % len(_PORTS)])
    # The others connect to the first address of mpirun's host, or to Slurm's name for this one.
    mpirun = re.search(r"tcp://([\d.]+)", os.environ.get(_OPEN_MPI, ""))
    host = mpirun[1] if mpirun else os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    return f"{host}:{os.environ['JAX_COORDINATOR_PORT']}"


def capacity() -> Capacity:
    """A CPU wants a block that stays in cache; an accelerator wants to hide its launches."""
    if on_cpu():
        return Capacity(lanes=640, memory=2**25, path_steps=2**23, calls=calls_in_flight())
    return Capacity(lanes=2**22, memory=call_memory(), path_steps=2**32, calls=calls_in_flight())


def whole_vectors(size: int) -> int:
    """Round a batch size down to fill vector registers, and up to 1."""
    return size - size % 16 if size > 16 else max(size, 1)


def local_call(
    kernel: Callable[..., Any], common: Any, settings: tuple[Any, ...], devices: Sequence[Any]
) -> Callable[[Sequence[Any]], Any]:
    """A function from one share for each device to `kernel(common, share, *settings)` of each.

    Args:
        kernel: A pure function, traced once for each `settings` and shape.
        common: Arrays that every device needs.
        settings: Hashable arguments.
        devices: This process's. The results are NumPy arrays (devices, ...).
    """
    mesh = Mesh(np.array(devices), (_AXIS,))
    with float64():
        common = jax.device_put(common, NamedSharding(mesh, PartitionSpec()))
    sharded = _sharded(kernel, mesh, settings)
    return for_threads(lambda shares: jax.device_get(sharded(common, _stack(shares))))


def distribute(
    call: Callable[[Sequence[Share]], Any],
    shares: Iterable[Share],
    idle: Share,
    devices: int,
    workers: int,
) -> Iterator[tuple[Share, Any]]:
    """Yield each share with its result, in order, in every process.

    Args:
        call: From `local_call`.
        shares: Arrays of one shape. Every process must list the same ones.
        idle: A share that costs nothing, for devices that the list leaves without one.
        devices: How many each process has.
        workers: How many calls to keep in flight.
    """
    processes, rank = jax.process_count(), jax.process_index()

    def run(turn: list[Share]) -> Any:
        return call((turn + [idle] * processes * devices)[rank * devices : (rank + 1) * devices])

    run([])  # compiles, for all threads
    turns, ahead = itertools.tee(_batched(shares, processes * devices))
    results = in_threads(run, ahead, workers)
    joined = _from_all_processes(results) if processes > 1 else results
    for turn, result in zip(turns, joined, strict=True):
        for i, share in enumerate(turn):
            yield share, _row(result, i)


@functools.lru_cache(maxsize=32)
def _sharded(kernel: Callable[..., Any], mesh: Mesh, settings: tuple[Any, ...]) -> Any:
    # Devices never talk to each other, so concurrent calls cannot deadlock.
    def on_device(common: Any, share: Any) -> Any:
        # XLA crashes if this reads an empty input (jax 0.11.2), as a design without covariates has.
        common = jax.tree.map(lambda a: a if a.size else jnp.zeros(a.shape, a.dtype), common)
        return jax.tree.map(lambda a: a[None], kernel(common, _row(share, 0), *settings))

    split = PartitionSpec(_AXIS)
    mapped = jax.shard_map(
        on_device, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split, check_vma=False
    )
    return jax.jit(mapped, compiler_options=compiler_options())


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
