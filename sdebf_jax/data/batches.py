"""Work on long columns in pieces that stay in cache, on several cores."""

import itertools
from collections.abc import Callable, Iterable

import numpy as np

from sdebf_jax.threads import in_threads

ROWS = 1 << 17


def for_each(work: Callable[[int, int], object], cuts: Iterable[int]) -> None:
    """Call `work(start, stop)` for each pair of neighbouring cuts."""
    pairs = list(itertools.pairwise(cuts))
    list((map if len(pairs) == 1 else in_threads)(lambda pair: work(*pair), pairs))


def for_rows(work: Callable[[int, int], object], rows: int) -> None:
    """`for_each` over this many rows, `ROWS` at a time."""
    for_each(work, [*range(0, rows, ROWS), rows])


def whole_individuals(offsets: np.ndarray) -> np.ndarray:
    """Indices into `offsets` that cut the rows between individuals, about every `ROWS` rows."""
    return np.unique(np.searchsorted(offsets, [*range(0, offsets[-1], ROWS), offsets[-1]]))


def gather(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    """`values[index]`, for an index that is within bounds."""
    gathered, values = np.empty(len(index), values.dtype), np.ascontiguousarray(values)

    def fill(start: int, stop: int) -> None:
        values.take(index[start:stop], out=gathered[start:stop], mode="wrap")  # unbuffered

    for_rows(fill, len(index))
    return gathered
