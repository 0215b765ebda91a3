"""Give each observation the covariates of a second table, without looking ahead."""

import numpy as np
import pandas as pd

from sdebf_jax.data.axis_checks import SAME_STEP
from sdebf_jax.data.columns import Categories, Column
from sdebf_jax.data.gaps import MEDIAN_STEPS, ROUNDING
from sdebf_jax.data.observations import Clock, Observations
from sdebf_jax.data.times import Times


def on_clock(times: Times, clock: Clock) -> np.ndarray:
    """The second table's times, on the axis of the first."""
    kinds = {"f": "numbers", "m": "durations", "M": "dates without a zone"}
    theirs = "dates with a zone" if times.zoned else kinds[times.values.dtype.kind]
    kind = "f" if clock.tick is None else "m" if clock.origin is None else "M"
    ours = "dates with a zone" if clock.zoned else kinds[kind]
    if ours != theirs:
        raise ValueError(
            f"Its times are {theirs}, but those of the main table are {ours}. Write both alike; "
            "--timezone gives a zone to dates without one."
        )
    if clock.tick is None:
        return times.values
    return (times.values if clock.origin is None else times.values - clock.origin) / clock.tick


def latest_rows(
    individual: Categories | None, time: np.ndarray, other: Observations, *, hold: bool
) -> np.ndarray:
    """For each observation, the last row of `other` at or before its time, or -1 if there is none.

    Args:
        individual: Whose each observation is, or None if `other` serves everybody.
        time: Time of each observation.
        other: The rows of the second table.
        hold: Whether a row of a regular table serves for ever, or for 10 of the table's steps.
    """
    asked = pd.DataFrame({"time": time, "owner": 0})
    if individual is not None:
        owners = pd.Index(other.ids.astype(str)).get_indexer(individual.levels.astype(str))
        asked["owner"] = np.append(owners, -1)[individual.codes]
    owner = np.repeat(np.arange(len(other)), np.diff(other.offsets))
    rows = pd.DataFrame({"time": other.time, "owner": owner, "row": np.arange(len(owner))})
    rows["until"] = np.inf if hold else rows["time"] + _lifetime(rows)
    asked = asked.dropna().sort_values("time")
    found = pd.merge_asof(asked, rows.sort_values("time"), on="time", by="owner")
    latest = np.full(len(time), -1)
    latest[asked.index] = found["row"].where(found["time"] <= found["until"], -1)
    return latest


def _lifetime(rows: pd.DataFrame) -> pd.Series | float:
    """How long each row serves. An irregular table is a log of changes, whose rows do not lapse."""
    steps = rows.groupby("owner")["time"].diff()
    by_owner = steps.groupby(rows["owner"])
    usual = by_owner.transform("median")
    telling = steps.notna() & (by_owner.transform("count") >= 3)
    if not ((steps - usual).abs() <= SAME_STEP * usual)[telling].mean() > 0.5:
        return np.inf
    return MEDIAN_STEPS * ROUNDING * usual.fillna(steps.median())


def look_up(column: Column, rows: np.ndarray) -> Column:
    """Rows of a column, with a missing value for row -1."""
    if isinstance(column, Categories):
        return Categories(np.append(column.codes, np.int32(-1))[rows], column.levels)
    return np.append(column, np.nan)[rows]
