"""Several processes that share one study: how they join, and what they tell each other.

Every process must make the same calls here in the same order.
"""

import contextlib
import io
import os
import socket
import zlib
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from sdebf_jax.runtime import bucket, float64

Tree = TypeVar("Tree")

_JOB_VARIABLES = ("SLURM_JOB_ID", "OMPI_MCA_orte_hnp_uri")  # the same in all of a job's processes
_PORTS = range(61440, 65536)  # those from which JAX itself would choose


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
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    return f"{host}:{os.environ['JAX_COORDINATOR_PORT']}"


@float64()
def gather(values: Any) -> Any:
    """Every process's arrays, of the same shapes, along a new first axis.

    Raises:
        ConnectionError: If a process cannot be reached.
    """
    from jax.experimental import multihost_utils

    try:
        return multihost_utils.process_allgather(values)
    except (ValueError, jax.errors.JaxRuntimeError) as error:  # JAX raises either for a dead peer
        raise ConnectionError(str(error)) from error


def from_first_process(values: Any) -> Any:
    """Process 0's arrays, in every process. Each must pass arrays of the same shapes."""
    if jax.process_count() == 1:
        return values
    return jax.tree.map(lambda every: every[0], gather(values))


def exchange(message: bytes) -> list[bytes]:
    """Every process's message, of any length, in the order of their ranks."""
    if jax.process_count() == 1:
        return [message]
    lengths = np.ravel(gather(np.array([len(message)])))
    padded = message.ljust(bucket(int(lengths.max()), 4096, 2**40), b"\0")
    rows = gather(np.frombuffer(padded, np.uint8))
    return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]


def concatenated(values: Tree) -> Tree:
    """Every process's arrays, joined along their first axis, whose length may differ."""

    def join(array: np.ndarray) -> np.ndarray:
        np.save(message := io.BytesIO(), array)
        return np.concatenate([np.load(io.BytesIO(part)) for part in exchange(message.getvalue())])

    return values if jax.process_count() == 1 else jax.tree.map(join, values)


@contextlib.contextmanager
def refusing_together() -> Iterator[None]:
    """If process 0 refuses in this block, every process does."""
    refusal = None
    try:
        yield
    except (ValueError, OSError) as error:
        refusal = error
    if message := exchange(str(refusal or "").encode(errors="backslashreplace"))[0]:
        raise refusal or ValueError(message.decode())
