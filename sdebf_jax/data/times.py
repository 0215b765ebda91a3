"""Turn numbers, dates, timestamps and durations into one axis of time."""

import zoneinfo
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sdebf_jax.data import cells
from sdebf_jax.data.batches import ROWS
from sdebf_jax.data.columns import find
from sdebf_jax.data.ordering import Clock

DAY = np.timedelta64(86_400_000_000, "us")
UNITS = {
    "years": DAY * 1461 // 4,
    "months": DAY * 1461 // 48,
    "weeks": DAY * 7,
    "days": DAY,
    "hours": DAY // 24,
    "minutes": DAY // 1440,
    "seconds": DAY // 86_400,
    "milliseconds": DAY // 86_400_000,
}
ABBREVIATIONS = {"d": "days", "h": "hours", "min": "minutes", "s": "seconds", "ms": "milliseconds"}
DATE_ORDERS = ("dmy", "mdy", "ymd")
DATE_OR_CLOCK = r"(?i)\d[-/:]\d|\d\.\s?\d\d?\.\s?\d|[a-z]{3}\W*\d"
ISO_TYPES = (pa.timestamp("us"), pa.timestamp("us", "UTC"))


class Times(NamedTuple):
    """A column of float64, datetime64[us] or timedelta64[us] values."""

    values: np.ndarray
    zoned: bool = False  # True: the dates are in UTC


def read(
    columns: Sequence[pa.ChunkedArray],
    name: str,
    notation: cells.Notation,
    date_order: str | None = None,
) -> Times:
    """Read one column of times, or a column of dates and one of times of day."""
    if date_order is not None:
        date_order = find(date_order, DATE_ORDERS, "date order")
    first, *rest = columns
    times = _read_one(first, name, notation, date_order)
    if not rest:
        return times
    if times.values.dtype.kind != "M":
        raise ValueError(f"Of two time columns the first must hold dates, and {name!r} does not.")
    if pa.types.is_time(rest[0].type) or pa.types.is_duration(rest[0].type):
        return times._replace(values=times.values + _read_one(rest[0], name, notation, None).values)
    from sdebf_jax.data import dates

    clocks, zoned = dates.parse(rest[0], name, notation.first_row, None, dated=False)
    return Times(times.values + clocks, times.zoned or zoned)


def elapsed(times: Times, unit: str | None) -> tuple[np.ndarray, Clock]:
    """Times as float64. Dates count from the earliest, by default in the longest whole unit."""
    values = times.values
    if values.dtype.kind == "f":
        return values, Clock(unit)
    origin = None
    if values.dtype.kind == "M":
        origin = np.fmin.reduce(values, initial=np.datetime64("9999", "us"))
        values = values - origin
    if unit is None:
        whole = (u for u in ("days", "hours", "minutes") if _divides(UNITS[u], values))
        unit = next(whole, "seconds")
    unit = find(ABBREVIATIONS.get(unit, unit.removesuffix("s") + "s"), UNITS, "time unit")
    return values / UNITS[unit], Clock(unit, origin, UNITS[unit], times.zoned)


def on_clock(times: Times, clock: Clock) -> np.ndarray:
    """Another table's times, on the axis that `elapsed` chose for the first."""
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


def localise(times: Times, zone: str | None, individual: np.ndarray, first_row: int) -> Times:
    """Take dates without a zone as wall-clock time in `zone`.

    In the hour that comes twice, the order of an individual's rows tells the first from the
    second. A time that it cannot place becomes missing.
    """
    if zone is None or times.zoned:
        return times
    if times.values.dtype.kind != "M":
        raise ValueError("--timezone applies to dates, and the time column holds none.")
    import pandas as pd

    zone = find(zone, sorted(zoneinfo.available_timezones()), "time zone")
    wall = pd.DatetimeIndex(times.values)
    one, other = (
        wall.tz_localize(zone, ambiguous=np.full(len(wall), summer), nonexistent="NaT")
        .tz_convert(None)
        .to_numpy()
        for summer in (True, False)
    )
    early, late = np.minimum(one, other), np.maximum(one, other)
    if (skipped := np.isnat(early) & ~np.isnat(times.values)).any():
        row = int(skipped.argmax())
        raise ValueError(
            f"{wall[row]} (row {row + first_row}) never happened in {zone}: the clocks went "
            "forward. Correct it, or leave out --timezone if the clock ignored daylight saving."
        )
    twice = early < late
    moments = np.where(twice, np.datetime64("NaT", "us"), early)
    for day in np.unique(times.values[twice].astype("M8[D]")):
        near = np.flatnonzero((times.values >= day - DAY) & (times.values < day + 2 * DAY))
        near = near[np.argsort(individual[near], kind="stable")]
        for own in np.split(near, np.flatnonzero(np.diff(individual[near])) + 1):
            rows = own if early[own[0]] <= early[own[-1]] else own[::-1]
            gone_back = np.cumsum(
                np.append(False, early[rows[1:]] <= early[rows[:-1]]) & twice[rows]
            )
            placed = np.where(gone_back > 0, late[rows], early[rows])
            if gone_back[-1] and (placed[1:] > placed[:-1]).all():
                moments[rows] = placed
    return Times(moments, zoned=True)


def _read_one(
    column: pa.ChunkedArray, name: str, notation: cells.Notation, date_order: str | None
) -> Times:
    kind = column.type
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        zoned = getattr(kind, "tz", None) is not None
        return Times(np.asarray(pc.cast(column, ISO_TYPES[zoned], safe=False)), zoned)
    if pa.types.is_time(kind):
        column = pc.cast(column, pa.time64("us"), safe=False).cast(pa.int64())
    if pa.types.is_time(kind) or pa.types.is_duration(kind):
        return Times(np.asarray(pc.cast(column, pa.duration("us"), safe=False)))
    if isinstance(kind, pa.BaseExtensionType):  # pandas' periods
        return _from_text(cells.to_arrow(column.to_pandas().astype(str)), name, notation, None)
    if cells.is_text(column):
        start = cells.without(cells.tidy(column[:1000]), cells.MISSING).drop_null()
        if 2 * cells.matches(start, DATE_OR_CLOCK).sum() > len(start):
            return _from_text(column, name, notation, date_order)
    values = cells.numbers(column, name, notation)
    return Times(_compact_dates(values))


def _compact_dates(values: np.ndarray) -> np.ndarray:
    """Dates if every number is one, written as 20240131; otherwise the numbers."""
    for sample in (values[:100], values):
        known = sample[~np.isnan(sample)]
        if not len(known) or not ((known > 18e6) & (known < 22e6) & (known == known.round())).all():
            return values
    import pandas as pd

    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    written = [f"{value:.0f}" for value in distinct]
    days = pd.to_datetime(written, format="%Y%m%d", errors="coerce")
    dates = days.to_numpy().astype("M8[us]")[codes]
    return dates if np.array_equal(np.isnat(dates), np.isnan(values)) else values


def _from_text(
    column: pa.ChunkedArray, name: str, notation: cells.Notation, date_order: str | None
) -> Times:
    from sdebf_jax.data import dates

    start = cells.without(cells.tidy(column[:1000]), cells.MISSING).drop_null()
    for kind in ISO_TYPES:
        try:
            start.cast(kind)  # a failing cast is slow, so try a few cells first
            moments = cells.without(cells.tidy(column), cells.MISSING).cast(kind)
            return Times(np.asarray(moments), kind.tz is not None)
        except pa.ArrowInvalid:
            continue
    dated = not cells.matches(start[:1], r"^\d+:").any()
    values, zoned = dates.parse(column, name, notation.first_row, date_order, dated=dated)
    return Times(values, zoned and dated)


def _divides(unit: np.timedelta64, values: np.ndarray) -> bool:
    size = unit.astype(np.int64)
    parts = (values[k : k + ROWS] for k in range(0, len(values), ROWS))
    ticks = (part[~np.isnat(part)].view(np.int64) for part in parts)
    return all((part // size * size == part).all() for part in ticks)
