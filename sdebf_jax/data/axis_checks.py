"""Refuse a time axis whose steps make sense only as a packed date or clock, or one that wraps."""

from collections.abc import Iterator

import numpy as np

from sdebf_jax.data import dates

SAMPLE = 2_000
SAME_STEP = 0.15  # steps within this share of each other are alike, as months are
YEARS = np.datetime64("1800"), np.datetime64("2200")
# Plain numbers all but never fit these, so they are read as dates.
CERTAIN = ("%Y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S")
# Plain numbers seldom fit these.
WITH_FULL_YEAR = ("%Y%m%d%H", "%Y%m", "%Y.%m", "%Y%j", "%Y.%j", "%d%m%Y", "%m%d%Y", "%Y.%m%d")
# Plain numbers often fit these, so the steps must tell.
SHORT_CLOCKS = ("%H%M", "%H%M%S", "%H.%M", "%H.%M%S", "%M%S", "%M.%S")
SHORT_DATES = (
    "%y%m%d",
    "%d%m%y",
    "%m%d%y",
    "%y%m%d%H%M",
    "%y%m%d%H",
    "%y%m",
    "%y%j",
    "%m%d",
    "%G%V",
)
# Counts that start again: hours, HHMM, HHMMSS, minutes and seconds of a day, days and weeks of a
# year, and years of a century.
PERIODS = (24, 2400, 240_000, 1440, 86_400, 365, 366, 52, 53, 100)


def _sample(values: np.ndarray) -> np.ndarray:
    """Distinct times from the top of a column and from all along it, in increasing order."""
    sample = np.unique(np.append(values[:SAMPLE], values[:: len(values) // SAMPLE | 1]))
    return sample[np.isfinite(sample)]


def _readings(
    times: np.ndarray, patterns: tuple[str, ...], share: float
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each pattern that fits this share of the times, with those times and their dates, by date."""
    for pattern in patterns:
        for some in (times[:: len(times) // 40 + 1], times):  # a few first, as most patterns fail
            moments = dates.from_digits(some, pattern)
            fits = (moments >= YEARS[0]) & (moments < YEARS[1])
            if np.count_nonzero(fits) < max(share * len(some), 1):
                break
        else:
            order = np.argsort(moments[fits])
            yield pattern, times[fits][order], moments[fits][order]


def certain_pattern(values: np.ndarray) -> str | None:
    """The pattern of numbers that can only be dates, such as 20240131."""
    return next((pattern for pattern, _, _ in _readings(_sample(values), CERTAIN, 0.9)), None)


def refuse_packed(values: np.ndarray, name: str) -> None:
    """Refuse numbers that jump where a date or a clock carries, as from 959 to 1000."""
    times = _sample(values)
    steps = np.diff(times)
    if len(times) < 4 or np.ptp(steps) < 1e-3 * steps.min():
        return
    readings = _readings(times, (*WITH_FULL_YEAR, *SHORT_CLOCKS, *SHORT_DATES), 0.97)
    patterns = [reading[0] for reading in readings if _is_packed(*reading)]
    remedy = f"Read them so with {' or '.join(f'--time-format {p}' for p in patterns)}"
    if not patterns and _are_quarters(times):
        remedy = "Write each quarter as 2024Q1"
    elif not patterns:
        return
    jump = int(steps.argmax())
    raise ValueError(
        f"The times in column {name!r} look like dates or clocks packed into numbers, so the step "
        f"from {times[jump]:.14g} to {times[jump + 1]:.14g} would be wrong. {remedy}. If they "
        "are plain numbers, say so with --time-format number."
    )


def _is_packed(pattern: str, times: np.ndarray, moments: np.ndarray) -> bool:
    """Whether increasing dates explain the steps between the numbers that they were read from."""
    plain, packed = np.diff(times), np.diff(moments).astype(float)
    if len(packed) < 3 or not packed.all():
        return False
    # A carry is a step over numbers that the pattern lacks, such as minutes 60 to 99.
    stretch = np.abs(plain) / packed
    carry = (plain < 0) | ~_alike(
        stretch, stretch[packed.argmin() if (plain < 0).any() else stretch.argmin()]
    )
    if not carry.any() or carry.all() or pattern in WITH_FULL_YEAR:
        return bool(carry.any())

    usual = _alike(packed, np.median(packed))
    if usual.mean() >= 0.7:  # a regular schedule, which goes on as usual through its carries
        healed = np.count_nonzero(carry[:-1] & usual[:-1] & usual[1:])
        # 0, 15, 30, 45, 100, 115 could be days of visits: one carry near zero is too little.
        from_zero = times[0] <= np.abs(plain).max()
        if healed >= 2 or (healed and len(times) >= (10 if from_zero else 6)):
            return True

    # An irregular one: many times avoid the numbers that the pattern lacks, and round ones aside,
    # plain times would not. Carries must stand out as numbers, and be ordinary as dates.
    digits = np.round(times * (100 if "." in pattern else 1))
    endings = (digits if (digits % 100).any() else digits / 100)[carry.argmax() + 1 :] % 25
    as_numbers, as_dates = (
        np.median(s[carry]) / np.median(s[~carry]) for s in (np.abs(plain), packed)
    )
    ordinary = as_dates < 4 and abs(np.log(as_dates)) < abs(np.log(as_numbers))
    return bool(ordinary and np.count_nonzero(endings) >= 15)


def _alike(values: np.ndarray, usual: float) -> np.ndarray:
    return np.abs(values - usual) <= SAME_STEP * abs(usual)


def _are_quarters(times: np.ndarray) -> bool:
    """Whether times are 2023.4, 2024.1, or 20234, 20241."""
    year, quarter = np.divmod(np.round(times * (10 if times[-1] < 2200 else 1), 6), 10)
    return set(quarter) == {1, 2, 3, 4} and 1800 < year[0] < year[-1] < 2200 and len(times) > 5


def _steps(values: np.ndarray, individual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Steps between an individual's rows as the table lists them, and the row that ends each."""
    rows = np.flatnonzero(~np.isnan(values))
    rows = rows[np.argsort(individual[rows], kind="stable")]
    steps = np.diff(values[rows])
    own = (individual[rows[1:]] == individual[rows[:-1]]) & (steps != 0)
    return steps[own], rows[1:][own]


def _direction(steps: np.ndarray) -> int:
    """1 if rows are mostly listed oldest first, -1 if newest first, and 0 if they are shuffled."""
    excess = np.sign(steps).sum()  # shuffled, its standard deviation is sqrt(steps / 3)
    return int(np.sign(excess)) if abs(excess) > 2 * np.sqrt(len(steps)) else 0


def wrapped_clock(turns: np.ndarray, individual: np.ndarray) -> np.ndarray:
    """Rows at which times that lack their day or year start again. `turns` is from 0 to 1."""
    steps, rows = _steps(turns, individual)
    if direction := _direction(steps):
        return rows[steps * direction < 0]
    # Shuffled rows, or too few to tell: an individual's times lie closer the other way round.
    order = np.lexsort((turns, individual))
    gaps, ends = _steps(turns[order], individual[order])
    split = np.isin(individual[rows], individual[order][ends[gaps > 0.5]])
    return rows[split & (steps < 0)]


def unchanged_date(turns: np.ndarray, day: np.ndarray, individual: np.ndarray) -> np.ndarray:
    """Rows at which a clock passes midnight while the date beside it stays."""
    steps, rows = _steps(day + turns, individual)
    back = -steps * _direction(steps)
    same_day = np.abs(turns[rows] - steps - 0.5) <= 0.5  # the row before is on this row's date
    return rows[same_day & (back > 0.5)]


def wrapped_count(values: np.ndarray, individual: np.ndarray) -> np.ndarray:
    """Rows at which numbers start again as if they went on, as hours do from 23 to 0."""
    values, individual = values[: 25 * SAMPLE], individual[: 25 * SAMPLE]
    steps, rows = _steps(values, individual)
    steps = steps * _direction(steps)
    if (back := steps < 0).any() and np.nanmin(values) >= 0:
        usual = np.median(steps[~back])
        for period in PERIODS:
            onward = steps[back] + period
            if np.nanmax(values) <= period and ((onward > 0) & (onward <= 2 * usual)).all():
                return rows[back]
    return rows[:0]
