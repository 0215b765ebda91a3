"""Messages between the processes of one study. Only process 0 needs to see the study's folder."""

import io
from collections.abc import Mapping

import jax
import numpy as np

from sdebf_jax.runtime import bucket, float64


def pack(arrays: Mapping[str, np.ndarray]) -> bytes:
    """Arrays of numbers or text in NumPy's npz format."""
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()


def unpack(message: bytes) -> dict[str, np.ndarray]:
    with np.load(io.BytesIO(message), allow_pickle=False) as arrays:
        return dict(arrays)


@float64()
def exchange(message: bytes) -> list[bytes]:
    """Every process's message, in the order of their ranks. All must call it together."""
    if jax.process_count() == 1:
        return [message]
    from jax.experimental.multihost_utils import process_allgather

    lengths = np.ravel(process_allgather(np.array([len(message)])))
    padded = message.ljust(bucket(int(lengths.max()), 4096, 2**40), b"\0")
    rows = process_allgather(np.frombuffer(padded, np.uint8))
    return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]
