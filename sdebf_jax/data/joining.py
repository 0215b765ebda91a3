"""Give each observation the covariates of a second table, without looking ahead."""

import numpy as np

from sdebf_jax.data.columns import Categories, Column
from sdebf_jax.data.ordering import Ordering


def latest_rows(individual: Categories | None, time: np.ndarray, other: Ordering) -> np.ndarray:
    """For each observation, the last row of `other` at or before its time, or -1 if there is none.

    Args:
        individual: Whose each observation is, or None if `other` serves everybody.
        time: Time of each observation.
        other: The rows of the second table.
    """
    owner = np.zeros(len(time), np.int64)
    if individual is not None:
        position = {str(label): k for k, label in enumerate(other.ids)}
        owners = np.array([*(position.get(str(label), -1) for label in individual.levels), -1])
        owner = owners[individual.codes]
    # Ranks in place of times let one integer order the rows by individual and then by time.
    moments = np.unique(other.time)
    stride = len(moments) + 1
    keys = np.repeat(np.arange(len(other.ids)) * stride, np.diff(other.offsets))
    keys += np.searchsorted(moments, other.time, "right")
    asked = owner * stride + np.searchsorted(moments, time, "right")
    rows = np.searchsorted(keys, asked, "right") - 1
    return np.where((owner >= 0) & (rows >= other.offsets[owner]), rows, -1)


def look_up(column: Column, rows: np.ndarray) -> Column:
    """Rows of a column, with a missing value for row -1."""
    if isinstance(column, Categories):
        return Categories(np.append(column.codes, np.int32(-1))[rows], column.levels)
    return np.append(column, np.nan)[rows]
