"""Refuse a time axis whose steps make sense only as a packed date or clock, or one that wraps."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from sdebf_jax.data import dates

SAMPLE = 2_000
SAME_STEP = 0.15  # steps within this share of each other are alike, as months are
MIN_USUAL_SHARE = 0.6  # of the steps of a regular schedule
MIN_TELLING_TIMES = 15  # as many plain numbers all fit HHMM with probability 0.6 ** 15 = 0.0005
MAX_CARRY_STEPS = 8  # longer carries are pauses between sessions
YEARS = np.datetime64("1800"), np.datetime64("2200")
# Plain numbers all but never fit these, so they are read as dates.
CERTAIN = ("%Y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S")
# Plain numbers seldom fit these.
WITH_FULL_YEAR = (
    *("%Y%m%d%H", "%Y%m", "%Y.%m", "%Y%j", "%Y.%j", "%Y%j%H%M", "%Y.%m%d", "%Y%m%d.%H%M"),
    *("%d%m%Y", "%m%d%Y", "%d%m%Y%H%M", "%m%d%Y%H%M"),
)
# Plain numbers often fit these, so the steps must tell.
SHORT_CLOCKS = ("%H%M", "%H%M%S", "%H.%M", "%H.%M%S", "%M%S", "%M.%S")
SHORT_DATES = (
    *("%y%m%d", "%d%m%y", "%m%d%y", "%y%m%d%H%M", "%y%m%d%H"),
    *("%y%m", "%y%j", "%m%d", "%G%V", "%G.%V"),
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
    digits = len(f"{times.max(initial=0) // 1:.0f}")
    for pattern in patterns:
        if len(dates.example(pattern).partition(".")[0]) - digits not in (0, 1):
            continue
        for some in (times[:: len(times) // 40 + 1], times):  # a few first, as most patterns fail
            moments = dates.from_digits(some, pattern)
            fits = (moments >= YEARS[0]) & (moments < YEARS[1])
            if np.count_nonzero(fits) < max(share * len(some), 1):
                break
        else:
            moments = dates.in_one_century(moments, lambda *_: None) if "%y" in pattern else moments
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
    readings = list(_readings(times, (*WITH_FULL_YEAR, *SHORT_CLOCKS, *SHORT_DATES), 0.97))
    if _are_quarters(times):
        remedy = "Write each quarter as its first month, as in 2024-04"
    elif any(_is_packed(*reading) for reading in readings):
        readings.sort(key=lambda reading: -_is_usual(np.diff(reading[2]).astype(float)).mean())
        remedy = "Name their form with " + " or ".join(f"--time-format {r[0]}" for r in readings)
    else:
        return
    jump = int(steps.argmax())
    raise ValueError(
        f"The times in column {name!r} look like dates or clocks packed into numbers, so the step "
        f"from {times[jump]:.14g} to {times[jump + 1]:.14g} would be wrong. {remedy}. If they "
        "are plain numbers, say so with --time-format number."
    )


def _is_packed(pattern: str, times: np.ndarray, moments: np.ndarray) -> bool:
    """Whether increasing dates explain the steps between the numbers that they were read from."""
    plain, packed = np.abs(np.diff(times)), np.diff(moments).astype(float)
    if not packed.all():
        return False
    # A carry is a step over numbers that the pattern lacks, such as minutes 60 to 99.
    stretch = plain / packed
    in_order = (np.diff(times) > 0).all()  # false if the day comes before the year
    carry = ~_alike(stretch, stretch.min() if in_order else stretch[packed.argmin()])
    if not carry.any() or pattern in WITH_FULL_YEAR:
        return bool(carry.any())

    # A regular schedule goes on as usual through its carries.
    usual = _is_usual(packed)
    if usual.mean() >= MIN_USUAL_SHARE and (usual & ~carry).any():
        healed = np.count_nonzero(carry[:-1] & usual[:-1] & usual[1:])
        # 0, 15, 30, 45, 100, 115 could be days of visits: one carry so near zero is too little.
        enough = 10 if times[0] <= plain.max() else 6
        if healed >= 2 or (healed and len(times) >= enough):
            return True

    # In an irregular one, many times avoid the numbers that the pattern lacks. Multiples of 25 do
    # not count, since plain times favour them. Carries are long as numbers but not as dates.
    digits = np.round(times * (100 if "." in pattern else 1))
    endings = (digits if (digits % 100).any() else digits / 100)[carry.argmax() + 1 :] % 25
    as_numbers, as_dates = (np.median(s[carry]) / np.median(s[~carry]) for s in (plain, packed))
    ordinary = as_dates < MAX_CARRY_STEPS and abs(np.log(as_dates)) < abs(np.log(as_numbers))
    return bool(ordinary and np.count_nonzero(endings) >= MIN_TELLING_TIMES)


def _is_usual(steps: np.ndarray) -> np.ndarray:
    return _alike(steps, np.quantile(steps, 0.5, method="lower"))


def _alike(values: np.ndarray, usual: float) -> np.ndarray:
    return np.abs(values - usual) <= SAME_STEP * abs(usual)


def _are_quarters(times: np.ndarray) -> bool:
    """Whether times are 2023.4, 2024.1, or 20234, 20241."""
    year, quarter = np.divmod(np.round(times * (10 if times[-1] < 2200 else 1), 6), 10)
    return set(quarter) == {1, 2, 3, 4} and 1800 < year[0] < year[-1] < 2200 and len(times) > 5


def _steps(values: np.ndarray, individual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Steps between an individual's rows as the table lists them, and the row that ends each."""
    repeated = pd.DataFrame({"who": individual, "when": values}).duplicated().to_numpy()
    rows = np.flatnonzero(np.isfinite(values) & ~repeated)
    rows = rows[np.argsort(individual[rows], kind="stable")]
    steps = np.diff(values[rows])
    own = individual[rows[1:]] == individual[rows[:-1]]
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
    return rows[same_day & (back > 0.45)]  # a 12-hour clock goes back 11 hours, from 12 to 1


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
