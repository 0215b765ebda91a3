"""Find steps that are too long to count as increments."""

import numpy as np

from sdebf_jax.data import batches

MEDIAN_STEPS = 10
ROUNDING = 1 + 1e-6  # a step exactly at the limit stays, in any unit of time


def spans_gap(time: np.ndarray, offsets: np.ndarray, max_gap: float | None) -> np.ndarray:
    """Whether the step from each row to the next is a gap. An individual's last row is undefined.

    Args:
        time: Sorted within each individual, shape (N,).
        offsets: Start of each individual's rows, and N.
        max_gap: Longest step allowed, or None for 10 times the individual's median step.
    """
    gaps = np.zeros(len(time), bool)

    def mark(first: int, last: int) -> None:
        start, stop = offsets[first], offsets[last]
        steps = np.zeros(stop - start)
        np.subtract(time[start + 1 : stop], time[start : stop - 1], out=steps[:-1])
        limit = _limits(steps, offsets[first : last + 1] - start) if max_gap is None else max_gap
        gaps[start:stop] = steps > limit * ROUNDING

    batches.for_each(mark, batches.whole_individuals(offsets))
    return gaps


def _limits(steps: np.ndarray, offsets: np.ndarray) -> np.ndarray | float:
    starts, counts = offsets[:-1], np.diff(offsets) - 1
    bounds = np.column_stack([starts, starts + counts]).ravel()
    shortest = np.minimum.reduceat(steps, bounds)[::2]
    longest = np.maximum.reduceat(steps, bounds)[::2]
    # A median is needed only where some step is 10 times another.
    uneven = np.flatnonzero((counts > 1) & (longest > MEDIAN_STEPS * shortest))
    if not len(uneven):
        return np.inf
    limits = np.full(len(starts), np.inf)
    for count in np.unique(counts[uneven]):
        alike = uneven[counts[uneven] == count]
        ordered = np.sort(steps[starts[alike, None] + np.arange(count)], axis=1)
        median = (ordered[:, (count - 1) // 2] + ordered[:, count // 2]) / 2
        limits[alike] = MEDIAN_STEPS * median
    return np.repeat(limits, counts + 1)
