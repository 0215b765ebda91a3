"""Read dates and times of day from text, refusing what could be read in two ways."""

import functools
from typing import Any, NamedTuple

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


class Written(NamedTuple):
    """What each cell says, with NaT for a part that it lacks."""

    date: np.ndarray  # datetime64[us]
    clock: np.ndarray  # timedelta64[us] since midnight
    offset: np.ndarray  # timedelta64[us] ahead of UTC


def parse(text: Any, name: str, first_row: int, order: str | None, *, dated: bool) -> Written:
    """Read a column of tidy text: dates with or without times of day, or only the latter."""
    rows, text = cells.encode(cells.to_arrow(text))

    def refuse(faulty: np.ndarray, problem: str) -> None:
        if faulty.any():
            code = int(faulty.argmax())
            value, row = text[code].as_py()[:40], (rows == code).argmax() + first_row
            raise ValueError(f"Column {name!r} has {value!r} at row {row}, {problem}.")

    def by_row(*parts: np.ndarray) -> Written:
        return Written(*(_spread(part, rows) for part in parts))

    parts = pc.extract_regex(text, DATE_AND_CLOCK)
    date, clock, dotted = (pc.struct_field(parts, [k]) for k in range(3))
    clock = pc.if_else(pc.equal(clock, ""), dotted, clock)
    if not dated:
        clock = pc.if_else(pc.equal(clock, ""), text, clock)

    codes, distinct = cells.encode(cells.to_arrow(cells.without(clock, ("",))))
    clocks, offsets = (_spread(part, codes) for part in _clocks(distinct))
    refuse((codes >= 0) & np.isnat(clocks), "which is not a time of day")
    if not dated:
        return by_row(np.full(len(text), "NaT", "datetime64[us]"), clocks, offsets)

    codes, distinct = cells.encode(cells.to_arrow(date))
    readings = _readings(distinct, order)
    best, *rivals = sorted(readings.values(), key=lambda dates: np.isnat(dates).sum())
    dates = _spread(best, codes)
    refuse(np.isnat(dates), "which is not a date like the others")
    for rival in rivals:
        if not np.isnat(rival).any():
            options = [key for key, reading in readings.items() if not np.isnat(reading).any()]
            choice = " or ".join(f"--date-order {option}" for option in options)
            refuse(
                np.append(rival != best, False)[codes],
                f"and no date shows which part is the day. Settle it with {choice}",
            )
    return by_row(dates, clocks, offsets)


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
