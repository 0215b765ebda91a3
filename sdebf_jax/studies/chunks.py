"""The pieces in which a stream's sums arrive, and how they add up."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from sdebf_jax.kernels.spans import NOBODY, Spans, Sums


class Chunk(NamedTuple):
    """One piece of a stream: the next individuals of some consecutive spans."""

    index: np.ndarray  # type: ignore[assignment]  # (m,) positions in the spans asked for
    spans: Spans  # the individuals summed here; a span is finished once `stop` is its own
    sums: Sums  # m rows
    device: str = ""  # the kind that computed them, such as "cpu"
    kernel: str = ""  # a `Kernel`

    @property
    def individuals(self) -> int:
        """The number of paths simulated."""
        return int(np.sum(self.spans.stop - self.spans.start))


def added_up(chunks: Iterable[Chunk], rows: int) -> Sums:
    """The sums of each of so many spans."""
    totals = None
    for chunk in chunks:
        totals = add(totals, chunk, rows)
    if totals is None:
        raise ValueError("The spans hold no individuals.")
    return totals


def add(totals: Sums | None, chunk: Chunk, rows: int) -> Sums:
    """Add a chunk to `totals` in place, which has one row for each span, or make it if None."""
    if totals is None:
        totals = jax.tree.map(lambda a: np.zeros((rows, *a.shape[1:]), a.dtype), chunk.sums)
        totals.first_exploded[:] = NOBODY
    add_rows(totals, chunk.index, chunk.sums)
    return totals


@np.errstate(invalid="ignore", over="ignore")  # `exploded` reports these
def add_rows(totals: Sums, index: Any, more: Sums) -> None:
    """Add `more` to the rows `index` of `totals`, in place."""
    first = np.minimum(totals.first_exploded[index], more.first_exploded)
    for sums, added in zip(jax.tree.leaves(totals), jax.tree.leaves(more), strict=True):
        sums[index] += added
    totals.first_exploded[index] = first
