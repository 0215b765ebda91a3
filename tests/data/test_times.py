import datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from sdebf_jax.data.reading import read_panel

DAYS = pd.to_datetime(["2024-01-30", "2024-02-01", "2024-03-01"])
MOMENTS = pd.to_datetime(["2024-01-30 00:30", "2024-01-30 12:00", "2024-02-01 13:15"])
MINUTES = [0, 690, 3645]


def read(times, **options):
    return read_panel({"time": times, "x": np.arange(len(times))}, **options)


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d. %m. %Y", "%Y/%m/%d", "%Y%m%d"),
        *("%d %b %Y", "%d-%b-%y", "%A, %B %d, %Y", "%m/%d/%y", "%d/%m/%y", "%y-%m-%d"),
    ],
)
def test_dates(form):
    ambiguous = form.startswith("%y")
    panel = read(DAYS.strftime(form), date_order="ymd" if ambiguous else None)
    assert (panel.time.tolist(), panel.time_unit) == ([0, 2, 31], "days")


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y %H.%M.%S", "%m/%d/%Y %I:%M %p", "%Y/%m/%d %H:%M:%S,%f UTC"],
)
def test_timestamps(form):
    panel = read(MOMENTS.strftime(form))
    assert (panel.time.tolist(), panel.time_unit) == (MINUTES, "minutes")
    assert "time 2024-01-30 12:00" in panel.describe(1)


def test_typed_times_and_units():
    for times in (MOMENTS, MOMENTS.tz_localize("Asia/Tokyo"), MOMENTS - MOMENTS[0]):
        assert_array_equal(read(times, time_unit="h").time, np.divide(MINUTES, 60))
    assert_array_equal(read(DAYS.date).time, [0, 2, 31])
    assert_array_equal(read(DAYS.to_period("M")).time, [0, 31, 60])
    assert_array_equal(read_panel(pd.DataFrame({"x": [1, 2, 3]}, DAYS)).time, [0, 2, 31])
    assert_array_equal(read(["0:00:01.5", "25:00:00"]).time, [1.5, 90_000])
    with pytest.raises(ValueError, match="no time unit named"):
        read(DAYS, time_unit="fortnight")


@pytest.mark.parametrize(
    "clock", [MOMENTS.strftime("%H.%M.%S"), MOMENTS.strftime("%I:%M %p"), MOMENTS.time]
)
def test_date_and_clock_in_two_columns(clock):
    table = {"day": MOMENTS.strftime("%d/%m/%Y"), "clock": clock, "x": 0.0}
    assert_array_equal(read_panel(table, time=("day", "clock")).time, MINUTES)


def test_ambiguous_date_is_refused_until_settled():
    dates = ["01/02/2024", "02/02/2024"]
    with pytest.raises(ValueError, match=r"'01/02/2024' at row 0.*--date-order dmy or .* mdy"):
        read(dates)
    assert_array_equal(read(dates, date_order="dmy").time, [0, 1])
    assert_array_equal(read(dates, date_order="mdy").time, [0, 31])


@pytest.mark.parametrize("day", ["2024-03-31", "2024-10-27"])
@pytest.mark.parametrize("direction", [1, -1])
def test_daylight_saving(day, direction):
    true = pd.date_range(day, periods=10, freq="30min", tz="Europe/Paris")[::direction]
    for panel in (
        read(true.strftime("%Y-%m-%d %H:%M%z")),
        read(true.strftime("%d/%m/%Y %H:%M %z")),
        read(true.strftime("%Y-%m-%d %H:%M"), timezone="Europe/Paris"),
    ):
        assert_array_equal(panel.time, 30 * np.arange(10))
        assert_array_equal(panel.state, np.arange(10)[::direction])


def test_time_that_cannot_be_placed_is_counted():
    panel = read([datetime.datetime(2024, 10, 27, h) for h in (1, 2, 3)], timezone="Europe/Paris")
    assert (panel.time.tolist(), panel.skipped) == ([0, 3], {"time missing": 1})


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        (["2024-10-27 02:00"] * 2, {}, "--timezone"),
        (["2024-03-31 02:30"], {"timezone": "Europe/Paris"}, r"\(row 0\) never happened"),
        (["2024-03-31"], {"timezone": "Europe/Pariss"}, "Did you mean 'Europe/Paris'"),
        (["2024-01-01 10:00Z", "2024-01-01 11:00"], {}, "row 1, with no zone"),
        (["2024-01-01"], {"date_order": "dym"}, "no date order named"),
        (["Jan 5 2024 6", "Jan 6 2024 6"], {}, "not a date like the others"),
        (["2024-01-01", "2024-02-30"], {}, "'2024-02-30' at row 1"),
        (["2024-01-01 10:00", "2024-01-01 10:61"], {}, "row 1, which is not a time of day"),
        (["13/01/2024", "14/01/2024", "01/15/2024"], {}, "'01/15/2024' at row 2"),
    ],
)
def test_bad_times(times, options, message):
    with pytest.raises(ValueError, match=message):
        read(times, **options)
