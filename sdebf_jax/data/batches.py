"""Work on long columns in pieces that stay in cache, on several cores."""

import itertools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

ROWS = 1 << 17
MAX_THREADS = 8


def for_each(work: Callable[[int, int], object], cuts: Iterable[int]) -> None:
    """Call `work(start, stop)` for each pair of neighbouring cuts."""
    pairs = list(itertools.pairwise(cuts))
    if len(pairs) == 1:
        work(*pairs[0])
        return
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool:
        list(pool.map(lambda pair: work(*pair), pairs))


def whole_individuals(offsets: np.ndarray) -> np.ndarray:
    """Indices into `offsets` that cut the rows between individuals, about every `ROWS` rows."""
    return np.unique(np.searchsorted(offsets, [*range(0, offsets[-1], ROWS), offsets[-1]]))


def gather(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    """`values[index]`."""
    gathered = np.empty(len(index), values.dtype)

    def fill(start: int, stop: int) -> None:
        gathered[start:stop] = values[index[start:stop].astype(np.intp)]

    for_each(fill, [*range(0, len(index), ROWS), len(index)])
    return gathered
