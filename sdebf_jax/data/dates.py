"""Read dates and times of day from text, refusing what could be read in two ways."""

import datetime
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from sdebf_jax.data import cells

Refuse = Callable[[np.ndarray, str], None]  # raises for the first row that is flagged

ORDERS = {"dmy": "%d/%m/%Y", "mdy": "%m/%d/%Y", "ymd": "%Y/%m/%d"}
EPOCH = np.datetime64("1900-01-01", "us")  # the date of a time that has none
NO_TIME = np.datetime64("NaT", "us")
CENTURY = np.timedelta64(36_525, "D")
HALF_DAY = np.timedelta64(12, "h")
CLOCK_FIELD, DATE_FIELD = "%[HIMSfpXT]", "%[YyGmbBdjxcFD]"
# A month's name or a full year: outside the forms of ORDERS, these leave no doubt of the order.
UNAMBIGUOUS = r"\d.*[A-Za-z]{3}|[A-Za-z]{3}.*\d|\d{8}|\d{4}[-/. ]+\d|\d[-/. ]+\d{4}"
PATTERN_HINT = 'Correct it, or give its form with --time-format, such as "%d/%m/%Y %H:%M"'


def _distinct(text: Any) -> tuple[np.ndarray, pd.Series]:
    """Each cell's position among the distinct cells, and those, followed by a missing one."""
    codes, distinct = cells.encode(text)
    return codes, pd.Series([*distinct.to_pylist(), ""], dtype=object)


def _to_datetime(text: pd.Series, pattern: str) -> np.ndarray:
    """datetime64[us], in UTC if there is a zone, and NaT for what does not fit the pattern."""
    moments = pd.to_datetime(text, format=pattern, utc=True, errors="coerce")
    return moments.dt.tz_localize(None).to_numpy().astype("M8[us]")


def example(pattern: str) -> str:
    """A date as a pattern writes it."""
    return datetime.datetime(2000, 11, 11).strftime(pattern)


def from_digits(values: np.ndarray, pattern: str) -> np.ndarray:
    """Numbers such as 930 or 1950.1 as dates, with the zeros that a number does not keep."""
    width, decimals = len(example(pattern)), len(example(pattern).partition(".")[2])
    codes, distinct = pd.factorize(np.where(np.isfinite(values), values, np.nan))
    fits = np.abs(distinct - distinct.round(decimals)) < 1e-5
    text = [f"{value:0{width}.{decimals}f}" for value in np.where(fits, distinct, np.nan)]
    if "%V" in pattern:  # a week is a date only with a day
        text, pattern = [f"{week} 1" for week in text], f"{pattern} %u"
    return _to_datetime(pd.Series([*text, ""], dtype=object), pattern)[codes]


def by_pattern(text: Any, pattern: str, refuse: Refuse) -> np.ndarray:
    """Dates by a strptime pattern, or times since midnight if it has no date."""
    codes, distinct = _distinct(text)
    try:
        numbers = pd.to_numeric(distinct.str.replace(",", "."), errors="coerce").to_numpy(float)
        if re.fullmatch(r"(%[YyGVmdjHMS])+(\.(%[VmdjHMS])+)?", pattern):
            moments = from_digits(numbers, pattern)[codes]
        else:
            moments = _to_datetime(distinct, pattern)[codes]
    except (ValueError, re.error) as error:
        raise ValueError(f"--time-format {pattern!r} is not a strptime pattern: {error}") from None
    refuse(np.isnat(moments), f"which does not fit --time-format {pattern!r}. Correct one of them")
    if "%y" in pattern:
        return in_one_century(moments, refuse)
    return moments if re.search(DATE_FIELD, pattern) else moments - EPOCH


def split(text: Any) -> tuple[Any, Any]:
    """The date and the time of day of each cell, with null for what it lacks."""
    codes, distinct = cells.encode(text)
    clock = r"(?:(?:^|[\sT_,]+)(?P<clock>\d+:\d\d.*)|\s+(?P<dotted>\d\d?\.\d\d(?:\.\d\d)?))?$"
    parts = pc.extract_regex(distinct, rf"(?s)^(?P<date>.*?){clock}")
    date, clock, dotted = (cells.present(pc.struct_field(parts, [k]), ("",)) for k in range(3))
    rows = pc.if_else(codes < 0, None, codes)
    return tuple(
        pc.dictionary_encode(part).take(rows) for part in (date, pc.coalesce(clock, dotted))
    )


def days(text: Any, order: str | None, refuse: Refuse) -> np.ndarray:
    """Dates without a time of day. All rows have day, month and year in one order."""
    codes, distinct = _distinct(text)
    fields = distinct.str.extract(r"^\D*(\d\d?)[\W_]+(\d\d?)[\W_]+(\d+.*)")
    numerals = fields[0] + "/" + fields[1] + "/" + fields[2]
    plain = numerals.isna() & distinct.str.contains(UNAMBIGUOUS)
    certain = _to_datetime(distinct.where(plain), "mixed")
    # Year 1 stands for none, and a time of day shows that some numeral was not understood.
    certain[(certain < np.datetime64("1000")) | (certain != certain.astype("M8[D]"))] = NO_TIME
    short = ~distinct.str.contains(r"\d{4}").to_numpy(bool)

    readings = {}
    for key in [order] if order else ORDERS:
        two, four = (_to_datetime(numerals, ORDERS[key].replace("%Y", y)) for y in ("%y", "%Y"))
        readings[key] = np.where(plain, certain, np.where(short, two, four))[codes]
    best = min(readings.values(), key=lambda dates: np.isnat(dates).sum())
    refuse(np.isnat(best), f"which is not a date like the others. {PATTERN_HINT}")
    known = ~np.isnat(best)
    spans = {k: _span(r[known]) for k, r in readings.items() if not np.isnat(r[known]).any()}
    # 31/01/24 is also a date in 2031. Year first is in question only if it packs the dates closer.
    if "ymd" in spans and any(spans[key] <= spans["ymd"] for key in spans if key != "ymd"):
        del spans["ymd"]
    choice = " or ".join(f"--date-order {key}" for key in spans)
    best = readings[next(iter(spans))]
    for key in spans:
        refuse(
            readings[key] != best,
            f"and no date shows which part is the day. Settle it with {choice}",
        )
    return in_one_century(best, refuse) if short.all() else best


def _span(dates: np.ndarray) -> np.timedelta64:
    return np.ptp(dates) if len(dates) else np.timedelta64(0, "D")


def in_one_century(dates: np.ndarray, refuse: Refuse) -> np.ndarray:
    """Dates with two-digit years as one series: it starts after the years that have no date."""
    distinct = np.unique(dates[~np.isnat(dates)])
    if 2 * _span(distinct) <= CENTURY:
        return dates
    gaps = np.diff(distinct, append=distinct[0] + CENTURY)
    second, longest = np.sort(gaps)[-2:]
    if longest < 3 * second:
        problem = "and the years of two digits do not show their centuries. Write them with four"
        refuse(~np.isnat(dates), problem)
    earlier = (pd.DatetimeIndex(dates) - pd.DateOffset(years=100)).to_numpy().astype("M8[us]")
    return np.where(dates > distinct[gaps.argmax()], earlier, dates)


def clocks(text: Any, refuse: Refuse) -> tuple[np.ndarray, bool]:
    """Times since midnight, which may pass 24 hours, and whether they had zones and are in UTC."""
    codes, distinct = _distinct(text)
    parts = distinct.str.extract(
        r"(?i)^(\d\d?|\d+(?=:))(?:[:.]([0-5]\d))?(?:[:.]([0-5]\d(?:[.,]\d+)?))?\s*([ap]m)?\s*"
        r"(?:(?:UTC|GMT)(?=[-+]))?(Z|UTC|GMT|[-+]\d\d:?(?:\d\d)?)?$"
    )
    hours, minutes, seconds, half, zone = (parts[k] for k in range(5))
    clock = hours + ":" + minutes.fillna("00") + ":" + seconds.fillna("00").str.replace(",", ".")
    since = pd.to_timedelta(clock, errors="coerce").to_numpy().astype("m8[us]")
    for letters, start in (("am", 0 * HALF_DAY), ("pm", HALF_DAY)):
        rows = (half.fillna("").str.lower() == letters).to_numpy() & ~np.isnat(since)
        since[rows] = start + since[rows] % HALF_DAY
    since[minutes.isna().to_numpy() & (since > 2 * HALF_DAY)] = np.timedelta64("NaT")
    refuse(
        (codes >= 0) & np.isnat(since[codes]),
        "which is not a time of day. Correct it, or give its form with --time-format, such as "
        "%H%M for 1830",
    )
    zoned = zone.notna().to_numpy()
    if zoned.any():
        refuse(~zoned[codes], "with no zone, while other rows have one. Give all or none a zone")
        offset = zone.str.upper().replace({"UTC": "Z", "GMT": "Z"})
        since += _to_datetime("1900-01-01T00:00" + offset, "ISO8601") - EPOCH
    return since[codes], bool(zoned.any())
