"""Turn numbers, dates, timestamps and durations into one axis of time."""

import contextlib
import dataclasses
import datetime
import re
import zoneinfo
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sdebf_jax.data import axis_checks, cells, dates
from sdebf_jax.data.batches import ROWS
from sdebf_jax.data.observations import Clock
from sdebf_jax.wording import find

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
ISO_TYPES = (pa.timestamp("us"), pa.timestamp("us", "UTC"))
SORT = "If the rows are merely out of order, sort them by time"


class Times(NamedTuple):
    """A column of float64, datetime64[us] or timedelta64[us] values."""

    values: np.ndarray
    zoned: bool = False  # True: the dates are in UTC


@dataclasses.dataclass(frozen=True)
class TimeReader:
    """Reads one table's times, by the options of `read_panel`.

    Attributes:
        individual: Code of each row's individual.
        notation: How the table writes numbers.
        pattern: A strptime pattern, or "number".
        date_order: "dmy", "mdy" or "ymd".
        zone: Zone of dates that have none.
    """

    individual: np.ndarray
    notation: cells.Notation = dataclasses.field(default_factory=cells.Notation)
    pattern: str | None = None
    date_order: str | None = None
    zone: str | None = None

    def read(self, columns: Mapping[str, Any]) -> Times:
        """Read and check one column of times, or a column of dates and one of times of day."""
        (name, column), *rest = columns.items()
        if rest:
            return self._localise(self._date_and_clock(name, column, *rest[0]))
        times = self._column(name, column, self.pattern)
        values, refuse = times.values, self._refusal(name, column)
        if values.dtype.kind == "f" and self.pattern is None:
            refuse(
                axis_checks.wrapped_count(values, self.individual),
                "where the count seems to start again, as at midnight or in a new year. Give times "
                f"that run on, or whole dates. {SORT}, or give --time-format number",
            )
            axis_checks.refuse_packed(values, name)
        elif values.dtype.kind == "m" and not (values > DAY).any():
            refuse(
                axis_checks.wrapped_clock(values / DAY, self.individual),
                "where the clock seems to pass midnight. Name a column of dates too, as in --time "
                f"DATE,{name}, or write the hours on, as in 25:30. {SORT}",
            )
        elif values.dtype.kind == "M" and not re.search("%[YyGcxFD]", self.pattern or "%Y"):
            refuse(
                axis_checks.wrapped_clock((values - dates.EPOCH) / (365 * DAY), self.individual),
                f"where the dates seem to pass into a new year. Write their years too. {SORT}",
            )
        return self._localise(times)

    def _refusal(self, name: str, column: Any) -> dates.Refuse:
        def refuse(rows: np.ndarray, problem: str) -> None:
            if rows.any():
                text = cells.to_arrow(column)
                faulty = np.zeros(len(text), bool)
                faulty[rows] = True
                faulty &= np.asarray(
                    cells.is_present(text) if cells.holds_text(text) else text.is_valid()
                )
                if faulty.any():
                    raise ValueError(f"{self.notation.cell(name, text, faulty)}, {problem}.")

        return refuse

    def _column(
        self, name: str, values: Any, pattern: str | None, *, is_clock: bool = False
    ) -> Times:
        column, refuse = cells.to_arrow(values), self._refusal(name, values)
        kind = column.type
        if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
            zoned = getattr(kind, "tz", None) is not None
            return Times(np.asarray(pc.cast(column, ISO_TYPES[zoned], safe=False)), zoned)
        if pa.types.is_time(kind):
            column = pc.cast(column, pa.time64("us"), safe=False).cast(pa.int64())
        if pa.types.is_time(kind) or pa.types.is_duration(kind):
            return Times(np.asarray(pc.cast(column, pa.duration("us"), safe=False)))

        top = [cell for cell in cells.first_cells(column, 1000) if cell]
        numeric = 2 * sum(map(cells.is_number, top)) >= len(top) and not is_clock
        if pattern == "number" or pa.types.is_nested(kind) or kind == pa.bool_():
            return Times(cells.numbers(values, name, self.notation))
        if numeric and not pattern:
            numbers = cells.numbers(values, name, self.notation)
            if not (packed := axis_checks.certain_pattern(numbers)):
                return Times(numbers)
            moments = dates.from_digits(numbers, packed)
            remedy = "Correct it, or give --time-format number"
            refuse(np.isnat(moments), f"which is not a date like the others. {remedy}")
            return Times(moments)
        if (typed := cells.typed(values, datetime.date | datetime.timedelta)).any():
            return self._partly_typed(name, values, typed, pattern, is_clock)
        if pattern:
            zoned = "%z" in pattern.lower()
            return Times(dates.by_pattern(cells.present(column), pattern, refuse), zoned)
        for iso in () if is_clock else ISO_TYPES:
            with contextlib.suppress(pa.ArrowInvalid):
                return Times(cells.cast(column, iso), iso.tz is not None)

        text = cells.present(column)
        if is_clock or re.match(r"\d+:", top[0]):
            since, zoned = dates.clocks(text, refuse)
            return Times(since, zoned and is_clock)
        date, clock = dates.split(text)
        since, zoned = dates.clocks(clock, refuse)
        days = dates.days(date, self.date_order, refuse)
        return Times(np.where(np.isnat(since), days, days + since), zoned)

    def _partly_typed(
        self, name: str, values: Any, typed: np.ndarray, pattern: str | None, is_clock: bool
    ) -> Times:
        """A column of which a spreadsheet took some cells for dates, and left the rest as text."""
        known = self._column(name, cells.to_arrow(cells.blanked(values, ~typed)), None)
        text = cells.present(cells.to_arrow(cells.blanked(values, typed)))
        if text.null_count == len(text):
            return known
        rest = self._column(name, text, pattern, is_clock=is_clock)
        refuse = self._refusal(name, text)
        if (rest.values.dtype, rest.zoned) != (known.values.dtype, known.zoned):
            refuse(~typed, "which is not a time like the others. Correct it")
        moments = np.where(typed, known.values, rest.values)
        early = pd.DatetimeIndex(moments).day <= 12 if moments.dtype.kind == "M" else ~typed
        if np.array_equal(early, typed):
            refuse(
                cells.matches(text, r"^\d\d?\W+\d\d?\W"),
                "as text, and only days up to 12 as dates, so a spreadsheet may have swapped their "
                "day and month. Read the file that it imported, or retype the dates",
            )
        return Times(moments, known.zoned)

    def _date_and_clock(self, date_name: str, date: Any, clock_name: str, clock: Any) -> Times:
        # Each column takes its own part of the pattern.
        pattern = self.pattern or ""
        cut = found.start() if (found := re.search(dates.CLOCK_FIELD, pattern)) else len(pattern)
        day = self._column(date_name, date, pattern[:cut].rstrip(" ,T") or None)
        since = self._column(clock_name, clock, pattern[cut:] or None, is_clock=True)
        if (day.values.dtype.kind, since.values.dtype.kind) != ("M", "m"):
            raise ValueError(
                f"Of two time columns the first must hold dates and the second times of day, and "
                f"{date_name!r} and {clock_name!r} do not. Give their form with --time-format."
            )
        number = (day.values - dates.EPOCH) / DAY
        self._refusal(clock_name, clock)(
            axis_checks.unchanged_date(since.values / DAY, number, self.individual),
            f"where the clock passes midnight but {date_name!r} stays. Give each row its own date. "
            f"{SORT}",
        )
        return Times(day.values + since.values, day.zoned or since.zoned)

    def _localise(self, times: Times) -> Times:
        """Take dates without a zone as wall-clock time.

        In the hour that comes twice, the order of an individual's rows tells the first from the
        second. A time that it cannot place becomes missing.
        """
        if self.zone is None or times.zoned:
            return times
        if times.values.dtype.kind != "M":
            raise ValueError("--timezone applies to dates, and the time column holds none.")
        zone = find(self.zone, sorted(zoneinfo.available_timezones()), "time zone")
        wall = pd.DatetimeIndex(times.values)

        def in_utc(rows: Any, ambiguous: Any) -> np.ndarray:
            local = wall[rows].tz_localize(zone, ambiguous=ambiguous, nonexistent="NaT")
            return local.tz_convert(None).to_numpy().copy()

        if (never := np.isnat(in_utc(slice(None), np.ones(len(wall), bool))) & wall.notna()).any():
            raise ValueError(
                f"{wall[never.argmax()]} (row {never.argmax() + self.notation.first_row}) never "
                f"happened in {zone}: the clocks went forward. Correct it, or leave out --timezone "
                "if the clock ignored daylight saving."
            )
        moments = in_utc(slice(None), "NaT")
        twice = pd.Series(np.flatnonzero(np.isnat(moments) & wall.notna()))
        ends = pd.Series(wall).groupby(self.individual).agg(["first", "last"])
        for (owner, _), rows in twice.groupby([self.individual[twice], wall[twice].date]):
            rows = rows if ends["first"][owner] <= ends["last"][owner] else rows[::-1]
            with contextlib.suppress(Exception):  # its class depends on the version of pandas
                moments[rows] = in_utc(rows, "infer")
        return Times(moments, zoned=True)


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


def _divides(unit: np.timedelta64, values: np.ndarray) -> bool:
    size = unit.astype(np.int64)
    parts = (values[k : k + ROWS] for k in range(0, len(values), ROWS))
    ticks = (part[~np.isnat(part)].view(np.int64) for part in parts)
    return all((part // size * size == part).all() for part in ticks)
