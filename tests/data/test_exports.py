"""What other programs and people write around and into a table."""

import datetime
import uuid
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pyreadstat
import pytest
from numpy.testing import assert_array_equal

from sdebf_jax.data.reading import read_panel

CASES = Path(__file__).with_name("cases")


def rate(panel):
    """The slope of dx / dt on x, by weighted least squares."""
    increments = panel.increments()
    x, dx, dt, *_ = increments.sample(increments.count)
    return np.polyfit(x, dx / dt, 1, w=np.sqrt(dt))[0]


@pytest.fixture
def save(tmp_path):
    def save(text, name="table.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


@pytest.fixture
def workbook(tmp_path):
    def workbook(*rows):
        book = pytest.importorskip("openpyxl").Workbook()
        for row in rows:
            book.active.append(row)
        book.save(tmp_path / "table.xlsx")
        return tmp_path / "table.xlsx"

    return workbook


def test_dotted_thousands_case():
    with pytest.raises(ValueError, match=r"'3.232' at row 2.*--decimal ,"):
        read_panel(CASES / "dotted_thousands.csv")
    assert read_panel(CASES / "dotted_thousands.csv", decimal=",").state[0] == 3232
    assert read_panel(CASES / "dotted_thousands.csv", decimal=".").state[0] == 3.232


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("time;x\n0;987\n1;1.234\n", None),
        ("time;x;z\n0;1;1.234\n1;2;-12.000\n", None),
        ("time\tx\n0,5\t987\n1\t1.234\n", None),
        ("time;x\n0;0.987\n1;1.234\n", [0.987, 1.234]),
        ("time;x\n0.5;987\n1;1.234\n", [987, 1.234]),
        ("time;x\n0;1.234.000\n1;1.234\n", [1_234_000, 1234]),
        ("time,x\n0,987\n1,1.234\n", [987, 1.234]),
    ],
)
def test_a_dot_that_could_group_thousands(save, text, expected):
    if expected:
        assert_array_equal(read_panel(save(text)).state, expected)
    else:
        with pytest.raises(ValueError, match="--decimal"):
            read_panel(save(text)).to_frame()


@pytest.mark.parametrize("decimal", [None, ","])
def test_typed_numbers_are_never_parsed_again(workbook, decimal):
    values = [1.234, "2,5", 3.456]
    path = workbook(["time", "x", "z"], *([t, x, x] for t, x in zip(values, values, strict=True)))
    for source in (path, pd.DataFrame({"time": values, "x": values, "z": values})):
        panel = read_panel(source, decimal=decimal)
        assert_array_equal(
            [panel.time, panel.state, panel.covariates["z"]], [[1.234, 2.5, 3.456]] * 3
        )


def test_typed_dates_are_never_parsed_again(workbook):
    moments = [
        datetime.date(2024, 1, 2),
        datetime.datetime(2024, 1, 2, 6),
        datetime.date(2024, 1, 3),
    ]
    rows = ([moment, k] for k, moment in enumerate(moments))
    path = workbook(["time", "x"], ["date", "mm"], *rows, ["NA", 7])
    for options in ({}, {"date_order": "dmy"}, {"time_format": "%d/%m/%Y"}):
        panel = read_panel(path, **options)
        assert (panel.time.tolist(), panel.skipped) == (
            [0, 6, 24],
            {"header": 1, "time missing": 1},
        )
    clocks = [datetime.time(23), datetime.timedelta(hours=25)]
    assert_array_equal(
        read_panel(workbook(["time", "x"], *([c, 0] for c in clocks))).time, [23, 25]
    )


def test_dates_that_a_spreadsheet_half_converted(workbook):
    half = [datetime.date(2024, 11, 1), datetime.date(2024, 12, 1), "13/01/2024", "14/01/2024"]
    with pytest.raises(ValueError, match=r"'13/01/2024' at row 4.*swapped"):
        read_panel(workbook(["time", "x"], *([day, 0] for day in half)))
    retyped = [datetime.date(2024, 1, 11), "13/01/2024", datetime.date(2024, 1, 14)]
    assert_array_equal(read_panel({"time": retyped, "x": 0}).time, [0, 2, 3])
    with pytest.raises(ValueError, match="'45300' at row 1, which is not a time like the others"):
        read_panel({"time": [retyped[0], "45300", retyped[2]], "x": 0})


def test_commented_rows_case():
    panel = read_panel(CASES / "commented_rows.csv", state="DV")
    assert len(panel) == 9 and rate(panel) == pytest.approx(-0.1428, abs=5e-5)
    assert panel.skipped["commented"] == (CASES / "commented_rows.csv").read_text().count("\n#")
    assert len(read_panel(CASES / "commented_rows.csv", state="DV", comment="none")) == 12


@pytest.mark.parametrize(
    "text",
    [
        "#ID,TIME,X\n1,0,1\n# 1,1,bad\n1,2,3\n",
        "time,x\n0,1\n#1,2\n2,3\n",
        "site,id,time,x\na,1,0,1\n#a,1,1,2\na,1,2,3\n",
        "site,id,time,x\na,1,0,1\na,#1,1,2\n#N/A,1,2,3\n",
    ],
)
def test_a_hash_comments_a_row_out(save, text):
    panel = read_panel(save(text))
    assert (panel.state.tolist(), panel.skipped) == ([1, 3], {"commented": 1})


@pytest.mark.parametrize(
    ("text", "mark"),
    [
        *((f"id,time,x\n1,0,1\n{m}1,1,2\n1,2,3\n", m[0]) for m in ("C", "c", "C ", "@", ";", "//")),
        ("C,id,time,x\n.,1,0,1\nC,1,1,2\n.,1,2,3\n", "C"),
        ("C,id,time,x\n,1,0,1\nC,1,1,2\n,1,2,3\n", "C"),
        ("arm,id,time,x\nControl,1,0,1\nControl,C1,1,2\nControl,1,2,3\n", "C"),
        ("id,time,x\n1,0,1\n#2,1,2\n#2,2,2\n#2,3,2\n1,2,3\n", "#"),
    ],
)
def test_other_marks_need_the_flag(save, text, mark):
    with pytest.raises(ValueError, match=f'at row 3.*--comment "{mark}".*--comment none'):
        read_panel(save(text))
    assert_array_equal(read_panel(save(text), comment=mark).state, [1, 3])
    assert not read_panel(save(text), comment="none").skipped


@pytest.mark.parametrize("ids", [("#1", "#2"), ("C1", "C2"), ("C1", "T1"), ("A", "C")])
def test_labels_that_start_like_comments(ids):
    assert tuple(read_panel({"id": ids, "time": 0, "x": 0}).ids) == ids


def test_rows_under_header_case():
    path = CASES / "rows_under_header.csv"
    panel = read_panel(path, id="TRACK_ID", time="FRAME", state="POSITION_X")
    assert panel.skipped == {"header": 3} and rate(panel) == pytest.approx(-0.0518, abs=5e-5)


def test_stacked_header_case():
    panel = read_panel(CASES / "stacked_header.csv", time="Date", state="Close")
    assert panel.skipped == {"header": 2} and rate(panel) == pytest.approx(-0.0241, abs=5e-5)
    assert panel.describe(0).endswith("time 2023-01-02 (row 4)")


@pytest.mark.parametrize(
    "top",
    [
        "id,time,x,z\n,s,m2,mm",
        "id,time,x,z\n-,[h],10^3/uL,%",
        "id,time,x,z\n,,,mm",
        "id,time,x,z\n,days since 1970-01-01,degC,1",
        "id,time,x,z\n5s,20d,14n,14n",
        "id,time,x,z\n,s,m",
        "id,time,x,z\nName,TS,Volts,W/m^2\n,,Smp,Avg",
        "id,time,Weight,z\n,,x,",
        "id,,x,z\n,time,,",
        ",time,,\nid,,x,z",
    ],
)
def test_units_and_stacked_names(save, workbook, top):
    text = f"{top}\na,0,1.5,7\na,1,2.5,8\n"
    for path in (save(text), workbook(*(line.split(",") for line in text.splitlines()))):
        panel = read_panel(path)
        assert_array_equal(
            [panel.time, panel.state, panel.covariates["z"]], [[0, 1], [1.5, 2.5], [7, 8]]
        )
        assert sum(panel.skipped.values()) == top.count("\n") - top.startswith(",")
        assert panel.describe(0) == f"individual 'a', time 0 (row {top.count(chr(10)) + 2})"


@pytest.mark.parametrize(
    ("row", "later"),
    [("baseline,1.5", "2024-01-0"), ("2024-01-01,n.d.", "2024-01-0"), ("0,<LOD", "")],
)
def test_a_faulty_first_row_is_not_taken_for_units(save, row, later):
    with pytest.raises(ValueError, match="at row 2"):
        read_panel(save(f"time,x\n{row}\n{later}2,2\n{later}3,3\n"))


def test_skip_rows(save, workbook):
    text = "time,x\nunit,unit\n9,9\ntime,x\n0,1\n1,2\n"
    for path in (save(text), workbook(*(line.split(",") for line in text.splitlines()))):
        assert read_panel(path, skip_rows=3).describe(0).endswith("time 0 (row 5)")
    assert len(read_panel(save("note\n" * 1500 + "time;x\n0;1\n"), skip_rows=1500).time) == 1
    with pytest.raises(ValueError, match="applies to text files and workbooks"):
        read_panel({"time": [0], "x": [0]}, skip_rows=1)


def test_covariates_end_early_case():
    options = {"covariate_table": CASES / "covariates_end_early.csv"}
    time = pd.read_csv(CASES / "outlasts_covariates.csv")["time"]
    last = pd.read_csv(options["covariate_table"])["time"].max()
    increments = read_panel(CASES / "outlasts_covariates.csv", **options).increments(["rain"])
    assert increments.dropped == {"rain missing": time.between(last + 11, time.max() - 1).sum()}
    held = read_panel(CASES / "outlasts_covariates.csv", hold_covariates=True, **options)
    assert held.increments(["rain"]).count == 597


def lapsed(main, other, **options):
    panel = read_panel({**main, "x": 0.0}, covariate_table={**other, "z": 1.0}, **options)
    return panel.time[np.isnan(panel.covariates["z"])].tolist()


def test_a_regular_table_lapses_in_holes_and_at_its_end():
    main, other = {"time": range(60)}, {"time": [*range(10), *range(25, 45)]}
    assert lapsed(main, other) == [*range(20, 25), *range(55, 60)]
    assert lapsed(main, other, hold_covariates=True) == []
    months = {"time": pd.date_range("2020-01-01", periods=6, freq="MS")}
    assert lapsed({"time": ["2020-01-01", "2021-03-01", "2021-05-01"]}, months) == [486]


def test_each_individual_lapses_by_its_own_steps():
    other = {"id": list("aaaabbbb"), "time": [0, 1, 2, 3, 0, 10, 20, 30]}
    assert lapsed({"id": list("aabb"), "time": [13, 14, 130, 131]}, other) == [14, 131]


@pytest.mark.parametrize("changes", [[0], [0, 1], [0, 1, 5, 14, 16, 40]])
def test_a_log_of_changes_does_not_lapse(changes):
    assert lapsed({"time": [0, 1000]}, {"time": changes}) == []


def test_covariate_table_names_its_own_flags():
    main, other = {"time": ["2020-02-15", "2021-03-15"]}, {"time": [202011, 202012, 202101, 202102]}
    with pytest.raises(ValueError, match=r"covariate table.*--covariate-time-format %Y%m"):
        lapsed(main, other)
    assert lapsed(main, other, covariate_time_format="%Y%m") == [0]


@pytest.mark.parametrize("suffix", ["dta", "sav", "zsav"])
def test_stata_and_spss_with_value_labels(tmp_path, suffix):
    frame = pd.DataFrame({"id": [1, 1, 2, 2], "time": [0, 1, 0, 1], "x": [1, 2, 2, 1]})
    frame = frame.assign(arm=[1, 1, 2, np.nan], age=[30, 30, 90, 90]).astype(float)
    frame["day"] = [datetime.date(2024, 1, d) for d in (1, 3, 1, 4)]
    labels = {
        "id": {1: "Chad", 2: "Peru"},
        "time": {0: "baseline", 1: "later"},
        "x": {1: "low", 2: "high"},
        "arm": {1: "placebo", 2: "drug"},
        "age": {90: "90 or more"},
    }
    write = pyreadstat.write_dta if suffix == "dta" else pyreadstat.write_sav
    write(frame, str(path := tmp_path / f"trial.{suffix}"), variable_value_labels=labels)
    panel = read_panel(path)
    assert panel.describe(3) == "individual 'Peru', time 1 (row 4)"
    assert_array_equal([panel.state, panel.covariates["age"]], [frame["x"], frame["age"]])
    assert panel.covariates["arm"].labels().tolist() == ["placebo", "placebo", "drug", None]
    assert_array_equal(read_panel(path, time="day").time, [0, 2, 0, 3])


def test_sas_transport_file_in_a_zip(tmp_path):
    frame = pd.DataFrame({"ID": ["a", "a"], "TIME": [0.0, 1.0], "X": [1.5, 2.5]})
    pyreadstat.write_xport(frame, str(tmp_path / "trial.xpt"))
    with zipfile.ZipFile(tmp_path / "trial.zip", "w") as archive:
        archive.write(tmp_path / "trial.xpt", "trial.xpt")
    for name in ("trial.xpt", "trial.zip"):
        assert_array_equal(read_panel(tmp_path / name).state, [1.5, 2.5])


@pytest.mark.parametrize("suffix", ["dta", "sav", "por", "sas7bdat", "xpt"])
def test_broken_statistical_file(save, suffix):
    with pytest.raises(ValueError, match="Cannot read"):
        read_panel(save("not what its name says", f"trial.{suffix}"))


@pytest.mark.parametrize(("offset", "value"), [(8, 1), (10, 9)], ids=["password", "deflate64"])
def test_zip_that_cannot_be_opened(tmp_path, offset, value):
    with zipfile.ZipFile(path := tmp_path / "table.zip", "w") as archive:
        archive.writestr("table.csv", "time,x\n0,1\n")
    content = bytearray(path.read_bytes())
    content[content.index(b"PK\x01\x02") + offset] = value  # the entry's flags, or its method
    path.write_bytes(content)
    with pytest.raises(ValueError, match="Unpack it"):
        read_panel(path)


def test_uuid_and_binary_ids(tmp_path):
    ids = [uuid.UUID(int=k) for k in (255, 255, 2**127, 2**127)]
    table = {"time": [0, 1, 0, 1], "x": [1, 2, 3, 4]}
    raw = pa.array([label.bytes for label in ids], pa.binary(16))
    pa.parquet.write_table(pa.table({**table, "id": raw.cast(pa.uuid())}), tmp_path / "t.parquet")
    assert len(read_panel(pa.table({**table, "id": raw}))) == 2
    for source in (tmp_path / "t.parquet", {**table, "id": ids}):
        assert set(read_panel(source).ids) == set(map(str, ids))
    with pytest.raises(ValueError, match="must hold labels"):
        read_panel({**table, "id": [[1]] * 4})


def test_intervals_are_levels():
    panel = read_panel({"time": [0, 1], "x": 0.0, "band": pd.cut([1, 5], [0, 2, 9])})
    assert panel.covariates["band"].labels().tolist() == ["(0, 2]", "(2, 9]"]


@pytest.mark.parametrize("step", ["Y", "Q", "M", "W", "D", "h"])
def test_periods(tmp_path, step):
    periods = pd.period_range("2023-11-05", periods=5, freq=step)
    frame = pd.DataFrame({"time": periods, "x": range(5), "id": periods[0]})
    frame.to_parquet(tmp_path / "t.parquet")
    expected = (periods.start_time - periods.start_time[0]).total_seconds()
    indexed = frame.set_index("time").rename_axis(None)
    for source in (frame, indexed, frame.astype({"time": "category"}), tmp_path / "t.parquet"):
        assert_array_equal(read_panel(source, time_unit="s").time, expected)
