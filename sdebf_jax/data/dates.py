"""Read dates and times of day from text, refusing what could be read in two ways."""

import functools
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sdebf_jax.data import cells

# Formats apply once punctuation has been turned into spaces.
PLAIN_FORMATS = (
    *("%Y %m %d", "%Y%m%d", "%Y %m", "%m %Y", "%Y %b %d"),
    *("%d %b %Y", "%d %b %y", "%b %d %Y", "%b %d %y", "%b %Y", "%d%b%Y"),
)
FORMATS = {
    "dmy": ("%d %m %Y", "%d %m %y"),
    "mdy": ("%m %d %Y", "%m %d %y"),
    "ymd": ("%y %m %d",),
}
ZONE = r"\s*(?P<zone>(?:Z|UTC|GMT)?(?:[-+]\d\d(?::?\d\d)?)?)$"
DATE_AND_CLOCK = (
    r"(?is)^(?P<date>.*?)(?:(?:^|[\sT_,]+)(?P<clock>\d+:\d\d.*)"
    r"|\s+(?P<dotted>\d\d?\.\d\d(?:\.\d\d)?))?$"
)
CLOCK = (
    r"(?i)^(?P<hours>\d{1,6})(?:[:.](?P<minutes>[0-5]\d)(?:[:.](?P<seconds>[0-5]\d(?:[.,]\d+)?))?)?"
    r"\s*(?P<half>[ap]m)?" + ZONE
)


def parse(
    column: pa.ChunkedArray, name: str, first_row: int, order: str | None, *, dated: bool
) -> tuple[np.ndarray, bool]:
    """Read dates, with or without a time of day, or else times of day alone.

    Returns:
        datetime64[us] or timedelta64[us] values, and whether they had zones and are now in UTC.
    """
    rows, written = cells.encode(column)
    text = cells.without(cells.tidy(written), cells.MISSING)
    present = np.asarray(pc.is_valid(text))

    def refuse(faulty: np.ndarray, problem: str) -> None:
        if (faulty := faulty & present).any():
            row = int(np.append(faulty, False)[rows].argmax())
            value = text[int(rows[row])].as_py()[:40]
            raise ValueError(f"Column {name!r} has {value!r} at row {row + first_row}, {problem}.")

    parts = pc.extract_regex(text, DATE_AND_CLOCK)
    date, clock, dotted = (pc.struct_field(parts, [k]) for k in range(3))
    clock = pc.if_else(pc.equal(clock, ""), dotted if dated else text, clock)
    codes, distinct = cells.encode(cells.to_arrow(cells.without(clock, ("",))))
    moments, offsets = (_spread(part, codes) for part in _clocks(distinct))
    refuse((codes >= 0) & np.isnat(moments), "which is not a time of day")

    if dated:
        codes, distinct = cells.encode(cells.to_arrow(date))
        readings = _readings(distinct, order)
        best = min(readings.values(), key=lambda dates: np.isnat(dates).sum())
        dates = _spread(best, codes)
        refuse(np.isnat(dates), "which is not a date like the others")
        possible = {key: days for key, days in readings.items() if not np.isnat(days).any()}
        choice = " or ".join(f"--date-order {key}" for key in possible)
        for days in possible.values():
            problem = f"and no date shows which part is the day. Settle it with {choice}"
            refuse(_spread(days, codes) != dates, problem)
        moments = np.where(np.isnat(moments), dates, dates + moments)

    if zoned := not np.isnat(offsets).all():
        refuse(
            np.isnat(offsets), "with no zone, while other rows have one. Give all or none a zone"
        )
        moments = moments - offsets
    return _spread(moments, rows), zoned


def _spread(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """`values[codes]`, with NaT for code -1."""
    return np.append(values, np.array("NaT", values.dtype))[codes]


def _readings(dates: pa.Array, order: str | None) -> dict[str, np.ndarray]:
    """The dates under each order of day, month and year that is in question."""
    words = pc.utf8_lower(dates)
    for pattern, replacement in (
        (r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*", ""),
        (r"(\d)(st|nd|rd|th)\b", r"\1"),
        (r"(jan|feb|mar|apr|jun|jul|aug|sep|oct|nov|dec)[a-z]*", r"\1"),
        (r"[-/.,\s]+", " "),
    ):
        words = pc.replace_substring_regex(words, pattern, replacement)
    plain = pd.Index(pc.utf8_trim_whitespace(words).to_pylist(), dtype=object)

    def fill(known: np.ndarray, form: str) -> np.ndarray:
        left = np.isnat(known)
        known = known.copy()
        known[left] = pd.to_datetime(plain[left], format=form, errors="coerce").to_numpy()
        return known

    unknown = np.full(len(plain), "NaT", "datetime64[us]")
    certain = functools.reduce(fill, PLAIN_FORMATS, unknown)
    readings = {key: functools.reduce(fill, FORMATS[key], certain) for key in FORMATS}
    if order:
        return {order: readings[order]}
    # 31/01/24 is also a date in 2031. Year first is in question only if it packs the dates closer.
    spans = {key: np.ptp(r) for key, r in readings.items() if len(r) and not np.isnat(r).any()}
    if "ymd" in spans and any(spans[key] <= spans["ymd"] for key in spans if key != "ymd"):
        del readings["ymd"]
    return readings


def _clocks(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Time since midnight and offset from UTC."""
    parts = pc.extract_regex(pc.utf8_lower(text), CLOCK)

    def number(words: Any) -> np.ndarray:
        digits = pc.replace_substring(cells.without(words, ("",)), ",", ".")
        return np.asarray(digits.cast(pa.float64()))

    hours, minutes, seconds, half, zone = (pc.struct_field(parts, [k]) for k in range(5))
    hour = number(hours)
    hour = np.where(cells.matches(half, "m"), hour % 12 + 12 * cells.matches(half, "p"), hour)
    clock = 3600 * hour + 60 * np.nan_to_num(number(minutes)) + np.nan_to_num(number(seconds))

    shift = pc.extract_regex(zone, r"[-+](?P<hours>\d\d):?(?P<minutes>\d\d)?")
    ahead, beyond = (np.nan_to_num(number(pc.struct_field(shift, [k]))) for k in range(2))
    offset = np.where(cells.matches(zone, "-"), -1, 1) * (3600 * ahead + 60 * beyond)
    offset[~cells.matches(zone, ".")] = np.nan
    return (clock * 1e6).round().astype("m8[us]"), (offset * 1e6).astype("m8[us]")
