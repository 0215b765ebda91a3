"""Find steps that are too long to count as increments."""

import numpy as np

MEDIAN_STEPS = 10
ROUNDING = 1 + 1e-6  # a step exactly at the limit stays, in any unit of time


def spans_gap(time: np.ndarray, offsets: np.ndarray, max_gap: float | None) -> np.ndarray:
    """Whether the step from each row to the next is a gap.

    Args:
        time: Sorted within each individual, shape (N,).
        offsets: Start of each individual's rows, and N.
        max_gap: Longest step allowed, or None for 10 times the individual's median step.
    """
    steps = np.empty(len(time))
    np.subtract(time[1:], time[:-1], out=steps[:-1])
    steps[offsets[1:] - 1] = np.nan
    if max_gap is not None:
        return steps > max_gap * ROUNDING
    if not np.fmax.reduce(steps) > MEDIAN_STEPS * np.fmin.reduce(steps):
        return np.zeros(len(time), bool)
    import pandas as pd

    counts = np.diff(offsets)
    medians = pd.Series(steps).groupby(np.repeat(np.arange(len(counts)), counts)).median()
    return steps > np.repeat(MEDIAN_STEPS * ROUNDING * medians.to_numpy(), counts)
