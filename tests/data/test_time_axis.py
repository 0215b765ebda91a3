"""Packed and wrapped times are refused with a remedy that works, and plain times never are."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sdebf_jax.data.reading import read_panel

CASES = Path(__file__).with_name("cases")


def read(times, ids=0, **options):
    return read_panel({"id": ids, "time": times, "x": np.arange(len(times))}, **options)


def suggested(refusal):
    return re.search(r"--time-format (%[%\w.]*\w)", str(refusal.value))[1]


def seconds(moments):
    return (moments - moments[0]).total_seconds()


def rate(panel):
    """The slope of dx / dt on x, by weighted least squares."""
    increments = panel.increments()
    x, dx, dt, *_ = increments.sample(increments.count)
    return np.polyfit(x, dx / dt, 1, w=np.sqrt(dt))[0]


def test_packed_stamps_case():
    path = CASES / "packed_stamps.csv"
    panel = read_panel(path, time="TIMESTAMP_START", state="TS_1", time_unit="hours")
    assert rate(panel) == pytest.approx(-0.1024, abs=5e-5)


def test_year_dot_month_case():
    options = {"time": "Date", "state": "Rate", "time_unit": "years"}
    with pytest.raises(ValueError, match="packed into numbers") as refusal:
        read_panel(CASES / "year_dot_month.csv", **options)
    panel = read_panel(CASES / "year_dot_month.csv", time_format=suggested(refusal), **options)
    assert rate(panel) == pytest.approx(-0.617, abs=2e-3)  # the case has months of equal length


def test_two_digit_years_case():
    panel = read_panel(CASES / "two_digit_years.csv", time="date", date_order="mdy")
    months = pd.date_range("1955-01-01", "1984-12-01", freq="MS")
    assert_array_equal(panel.time, (months - months[0]).days)
    assert "time 1955-01-01 (row 2)" in panel.describe(0)


@pytest.mark.parametrize("form", ["%Y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S"])
@pytest.mark.parametrize("kind", [str, int, float])
def test_numbers_that_can_only_be_dates_are_read(form, kind):
    moments = pd.date_range("2023-12-30", periods=40, freq="D" if form == "%Y%m%d" else "7h")
    written = [kind(cell) for cell in moments.strftime(form)]
    assert_array_equal(read(written, time_unit="s").time, seconds(moments))
    assert_array_equal(read(written, time_format="number").time, np.array(written, float))
    with pytest.raises(ValueError, match="at row 40, which is not a date"):
        read([*written, kind(moments[0].strftime(form).replace("1230", "1232"))])


PACKED = [
    ("%Y%m%d%H", "2021-12-30 20:00", "h"),
    ("%Y%m", "2020-03", "MS"),
    ("%Y%m", "2020-03", "QS"),
    ("%Y.%m", "1950-03", "MS"),
    ("%Y%j", "2020-12-15", "D"),
    ("%Y%j%H%M", "2020-12-31", "30min"),
    ("%Y%m%d.%H%M", "2020-12-31", "30min"),
    ("%d%m%Y%H%M", "2021-01-31", "30min"),
    ("%y%m%d", "1999-11-25", "D"),
    ("%y%j", "2020-12-15", "D"),
    ("%d%m%Y", "2021-12-25", "D"),
    ("%m%d%Y", "2021-12-25", "7D"),
    ("%m%d", "2021-03-15", "D"),
    ("%G%V", "2021-11-01", "7D"),
    ("%H%M", "2024-01-01 00:00", "15min"),
    ("%H%M", "2024-01-01 09:30", "1min"),
    ("%H%M%S", "2024-01-01 09:58", "10s"),
    ("%H%M%S", "2024-01-01 08:00", "5min"),
    ("%H.%M", "2024-01-01 07:00", "10min"),
]


@pytest.mark.parametrize(("form", "start", "step"), PACKED)
@pytest.mark.parametrize("absent", [0, 0.3])
def test_packed_times_are_refused_and_the_remedy_reads_them(tmp_path, form, start, step, absent):
    moments = pd.date_range(start, periods=80, freq=step)
    moments = moments[np.random.default_rng(0).random(80) >= absent]
    frame = pd.DataFrame({"time": moments.strftime(form), "x": range(len(moments))})
    frame.to_csv(path := tmp_path / "packed.csv", index=False)
    for source in (path, frame.astype(float)):  # numbers lose their outer zeros
        with pytest.raises(ValueError, match="packed into numbers") as refusal:
            read_panel(source)
        panel = read_panel(source, time_format=suggested(refusal), time_unit="s")
        assert_array_equal(panel.time - panel.time[0], seconds(moments))
    assert len(read_panel(path, time_format="number").time) == len(moments)


def test_irregular_packed_clock():
    minutes = np.cumsum(np.random.default_rng(0).integers(1, 25, 60))
    with pytest.raises(ValueError, match="--time-format %H%M"):
        read(minutes // 60 * 100 + minutes % 60)


def test_packed_quarters():
    quarters = pd.period_range("2020Q3", periods=9, freq="Q")
    for numbers in (quarters.year + quarters.quarter / 10, quarters.year * 10 + quarters.quarter):
        with pytest.raises(ValueError, match="as its first month"):
            read(numbers)
    assert_array_equal(
        read(quarters.start_time.strftime("%Y-%m"), time_unit="s").time,
        seconds(quarters.start_time),
    )


def some_of(rng, size, count):
    return np.sort(rng.choice(size, count, replace=False))


PLAIN = {
    "days": lambda rng, n: some_of(rng, 401, n),
    "years": lambda rng, n: 1850 + some_of(rng, 175, n),
    "decimal years": lambda rng, n: np.round(
        1990 + some_of(rng, 3 * n, n) / rng.choice([2, 4, 12, 52]), rng.choice([2, 6])
    ),
    "unix seconds": lambda rng, n: (
        rng.integers(1e9, 2.2e9) + rng.choice([1, 60, 3600]) * some_of(rng, 2 * n, n)
    ),
    "spreadsheet days": lambda rng, n: 45_000 + some_of(rng, 5 * n, n) / rng.choice([1, 24]),
    "multiples": lambda rng, n: (
        some_of(rng, 2 * n, n) * rng.choice([0.1, 0.25, 0.5, 5, 10, 15, 30, 50, 100])
    ),
    "arrivals": lambda rng, n: np.round(np.cumsum(rng.exponential(rng.choice([0.2, 9]), n)), 2),
    "slowing visits": lambda rng, n: np.cumsum(
        np.repeat(np.sort(rng.choice([1, 2, 5, 10, 15, 30, 50, 100], 3)), rng.integers(1, 9, 3))
    ),
    "sessions": lambda rng, n: (100 * np.arange(5)[:, None] + np.arange(min(n, 20))).ravel(),
}


@pytest.mark.parametrize("kind", PLAIN)
def test_plain_times_are_taken_as_they_are(kind):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        times = np.unique(PLAIN[kind](rng, rng.choice([5, 8, 20, 100])))
        assert_array_equal(read(rng.permutation(times) if seed % 2 else times).time, times)


@pytest.mark.parametrize(
    "schedule",
    [
        [0, 15, 30, 45, 100, 115],
        [0, 10, 20, 30, 40, 50, 100, 150, 200],
        [0, 0.08, 0.17, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 23],
        [0, 7, 14, 21, 28, 56, 112, 140, 224],
        [2, 17, 117, 217, 317, 417, 517],
        list(range(0, 2400, 50)),
    ],
)
def test_visit_schedules_are_plain(schedule):
    panel = read(np.tile(schedule, 30), np.repeat(range(30), len(schedule)))
    assert_array_equal(panel.time[: len(schedule)], schedule)


@pytest.mark.parametrize("form", ["%d/%m/%y", "%d-%b-%y", "%m/%d/%y %H:%M", "%b-%y"])
@pytest.mark.parametrize(("start", "stop"), [(1955, 1984), (1930, 2020), (1995, 2040)])
def test_two_digit_years_make_one_series(form, start, stop):
    moments = pd.date_range(str(start), str(stop), freq="5MS")
    options = {"time_format": form} if form == "%b-%y" else {"date_order": None}
    if "/" in form:
        options = {"date_order": "dmy" if form.startswith("%d") else "mdy"}
    panel = read(moments.strftime(form), time_unit="s", **options)
    assert_array_equal(panel.time, seconds(moments))
    assert_array_equal(panel.state, range(len(moments)))


def test_a_full_century_of_two_digit_years_is_refused():
    years = pd.date_range("1921-01-31", periods=100, freq="12ME")
    with pytest.raises(ValueError, match="Write them with four"):
        read(years.strftime("%d/%m/%y"))
    assert len(read(years.strftime("%d/%m/%Y")).time) == 100


NIGHTS = {
    "short": pd.date_range("2024-01-01 23:00", periods=3, freq="h"),
    "night": pd.date_range("2024-01-01 20:00", periods=60, freq="10min"),
    "whole day": pd.date_range("2024-01-01 08:00", periods=96, freq="15min"),
    "three days": pd.date_range("2024-01-01 00:00", periods=80, freq="53min"),
    "newest first": pd.date_range("2024-01-01 20:00", periods=60, freq="10min")[::-1],
}


@pytest.mark.parametrize("night", NIGHTS)
@pytest.mark.parametrize("form", ["%H:%M", "%I:%M:%S %p", "%H%M", None])
def test_clock_past_midnight_is_refused_and_the_remedies_work(night, form):
    moments = NIGHTS[night]
    clock = moments.strftime(form) if form else moments.time
    options = {"time_format": form if form == "%H%M" else None, "time_unit": "s"}
    with pytest.raises(ValueError, match=r"pass midnight.*--time DATE,time"):
        read(clock, **options)
    table = {"date": moments.date, "time": clock, "x": 0.0}
    expected = seconds(moments.sort_values())
    assert_array_equal(read_panel(table, time=("date", "time"), **options).time, expected)
    hours_on = [f"{m.hour + 24 * (m.day - 1)}:{m.minute:02}" for m in moments]
    assert_array_equal(np.diff(read(hours_on, time_unit="s").time), np.diff(expected))


def test_one_individual_past_midnight_among_many():
    day = list(pd.date_range("2024-01-01 09:00", periods=4, freq="h").strftime("%H:%M"))
    with pytest.raises(ValueError, match="'00:10' at row 42"):
        read([*day * 10, "22:00", "23:00", "00:10", "01:00"], np.repeat(range(11), 4))


def test_clock_within_a_day_may_come_in_any_order():
    moments = pd.date_range("2024-01-01 06:00", periods=64, freq="15min")
    for order in (np.arange(64), np.arange(64)[::-1], np.random.default_rng(0).permutation(64)):
        assert_array_equal(read(moments[order].strftime("%H:%M")).time, 360 + 15 * np.arange(64))


def test_date_that_stays_past_midnight():
    table = {"night": "2024-01-01", "clock": NIGHTS["night"].strftime("%H:%M"), "x": 0.0}
    with pytest.raises(ValueError, match="'00:00' at row 24, where the clock passes midnight"):
        read_panel(table, time=("night", "clock"))


@pytest.mark.parametrize(
    ("period", "step"), [(24, 1), (24, 0.25), (86_400, 60), (365, 1), (100, 1)]
)
def test_count_that_starts_again(period, step):
    running = period + step * np.arange(-8, 9)
    with pytest.raises(ValueError, match="at row 8, where the count seems to start again"):
        read(running % period)
    assert_allclose(read(running).time, running)
    assert_allclose(read(running % period, time_format="number").time, np.sort(running % period))


def test_dates_without_a_year_that_pass_new_year():
    winter = pd.date_range("2022-12-20", periods=30).strftime("%d %b")
    with pytest.raises(ValueError, match=r"not a date like the others.*--time-format"):
        read(winter)
    with pytest.raises(ValueError, match="new year"):
        read(winter, time_format="%d %b")
    assert_array_equal(read(winter[12:], time_format="%d %b").time, range(18))


def test_packed_clock_beside_a_date():
    moments = NIGHTS["night"]
    table = {"date": moments.strftime("%Y%m%d"), "clock": moments.strftime("%H%M"), "x": 0.0}
    table = pd.DataFrame(table).astype(int)
    with pytest.raises(ValueError, match=r"not a time of day.*%H%M"):
        read_panel(table, time=("date", "clock"))
    for form in ("%H%M", "%Y%m%d %H%M"):
        panel = read_panel(table, time=("date", "clock"), time_format=form)
        assert_array_equal(panel.time, 10 * np.arange(60))
    hours = {"date": "2024-01-01", "hour": [0, 6, 24], "x": 0.0}
    assert_array_equal(read_panel(hours, time=("date", "hour")).time, [0, 6, 24])


@pytest.mark.parametrize(
    ("form", "message"), [("%Y-%d", "'2024-01-31' at row 0, which does not fit"), ("%Q", "pattern")]
)
def test_wrong_time_format(form, message):
    with pytest.raises(ValueError, match=message):
        read(["2024-01-31", "2024-02-01"], time_format=form)
