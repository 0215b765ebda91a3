"""What several processes that share one study tell each other.

Every process must make the same calls here in the same order.
"""

import contextlib
import io
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from sdebf_jax.runtime import bucket, float64

Tree = TypeVar("Tree")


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
