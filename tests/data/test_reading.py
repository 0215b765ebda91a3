import bz2
import gzip
import lzma
import re
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import typer
from numpy.testing import assert_array_equal
from typer.testing import CliRunner

from sdebf_jax.cli.flags import with_flag_groups
from sdebf_jax.cli.table_options import TableOptions
from sdebf_jax.data import example, sources
from sdebf_jax.data.reading import read_panel

CLEAN = """id,time,x,rain,site,wet
007,0,1500.5,0.25,north,true
007,0.5,-2,,north,false
007,1,3,1,north,true
007,2,5,1,north,true
7,0,1,2,south,false
7,1,4.5,3,south,true
"""
HEADER, *ROWS = CLEAN.splitlines()
SEMICOLONS = CLEAN.replace(",", ";")


def lines(*parts):
    return "\n".join(parts) + "\n"


def assert_clean(panel):
    increments = panel.increments(["rain", "site", "wet"])
    block = increments.sample(10)
    assert list(panel.ids) == ["7", "007"]
    assert increments.names == ("rain", "site=south", "wet")
    assert increments.dropped == {"rain missing": 1}
    assert_array_equal(block[:3], [[1, 1500.5, 3], [3.5, -1502.5, 2], [1, 0.5, 1]])
    assert_array_equal(block.g, [[2, 0.25, 1], [1, 0, 0], [0, 1, 1]])


@pytest.fixture
def save(tmp_path):
    def save(content, name="panel[1]*.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",,", ",NA,").replace(",", " "),
    "spaces after separators": CLEAN.replace(",", ", "),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "quoted decimal commas": re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1500", "1.500"),
    "thousands commas": CLEAN.replace("1500.5", '"1,500.5"'),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "titles": "Trial 4, final; draft\n\ntime,12:00\n" + CLEAN,
    "padded title": "Trial 4,,,,,\n,,,,,\n" + CLEAN + ",,,,,\n",
    "title of two lines": '"Trial\n4",,,,,\n' + CLEAN,
    "empty rows and notes": lines(HEADER, "", *ROWS[:2], "  ", "# a, b", *ROWS[2:], "Source: lab"),
    "empty columns": lines(*(f",{line},," for line in (HEADER, *ROWS))),
    "rows end in a separator": lines(HEADER, *(f"{row}," for row in ROWS)),
    "header ends in a separator": lines(HEADER + ",", *ROWS),
    "short row": lines(HEADER, *ROWS[:-1], "7,1,4.5"),
    "header case": lines(HEADER.upper().replace(",", " , "), *ROWS),
    "missing spelled out": CLEAN.replace(",,", ",N/a,"),
    "yes and no": CLEAN.replace("true", "Yes").replace("false", "NO"),
    "junk column": lines(f"{HEADER},note", *(f"{row},1" for row in ROWS[1:]), f'{ROWS[0]},"a\nb"'),
    "shuffled and repeated": lines(HEADER, *ROWS[::-1], ROWS[1]),
}


@pytest.mark.parametrize("form", FORMS)
def test_untidy_text_gives_the_clean_result(save, form):
    assert_clean(read_panel(save(FORMS[form])))


@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("BZ2", bz2), ("xz", lzma)])
def test_compressed(save, suffix, codec):
    packed = codec.compress(CLEAN.encode())
    assert_clean(read_panel(save(packed, f"panel.csv.{suffix}")))
    with pytest.raises(ValueError, match="Cannot read"):
        read_panel(save(packed[:-20], f"cut.csv.{suffix}"))


def test_frames_parquet_and_zip(save, tmp_path):
    frame = pd.read_csv(save(CLEAN), dtype={"id": str})
    frame.to_parquet(tmp_path / "panel.parquet")
    with zipfile.ZipFile(tmp_path / "panel.zip", "w") as archive:
        archive.writestr("panel.csv", CLEAN)
    for source in (
        frame,
        frame.set_index(["id", "time"]),
        frame.convert_dtypes().astype({"site": "category", "id": "category"}),
        frame.astype(object).assign(junk=[{}, 1, "a", None, [], 2.5]),
        pa.table(frame),
        tmp_path / "panel.parquet",
        tmp_path / "panel.zip",
    ):
        assert_clean(read_panel(source))


def test_polars(save):
    pl = pytest.importorskip("polars")
    frame = pl.read_csv(CLEAN.encode(), schema_overrides={"id": pl.String})
    for source in (frame, frame.lazy(), frame.cast({"site": pl.Categorical, "id": pl.Categorical})):
        assert_clean(read_panel(source))


def test_workbook(save, tmp_path):
    pytest.importorskip("openpyxl")
    frame, path = pd.read_csv(save(CLEAN), dtype={"id": str}), tmp_path / "panel.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"Read me": ["notes"]}).to_excel(book, sheet_name="About")
        frame.to_excel(book, sheet_name="Data", startrow=3, startcol=1, index=False)
        book.sheets["Data"].merge_cells("B5:B8")
        renamed = frame.rename(columns={"x": "y"})
        renamed.assign(time=pd.date_range("2024-01-01", periods=6, freq="12h")).to_excel(book)
    panel = read_panel(path)
    assert_clean(panel)
    assert panel.describe(0) == "individual '7', time 0 (row 9)"
    assert_array_equal(read_panel(path, state="y", sheet=3).time, [48, 60, 0, 12, 24, 36])
    with pytest.raises(ValueError, match="Did you mean 'Data'"):
        read_panel(path, sheet="Dat")


def test_sentinels_and_categories(save):
    path = save(CLEAN.replace(",,", ",-200.0,"))
    assert_clean(read_panel(path, missing=-200))
    assert_clean(read_panel(path, missing={"Rain": [-200, 4.5]}))
    assert read_panel(path, missing=1).skipped == {"state missing": 1}
    panel = read_panel(path, categorical="rain", missing=-200)
    assert panel.increments(["rain"]).groups == {"rain": (0, 1)}
    labelled = read_panel(save(CLEAN.replace("\n7,", "\nNA,").replace("north", "None")))
    assert list(labelled.ids) == ["NA", "007"]
    assert list(labelled.covariates["site"].levels) == ["None", "south"]


def test_every_row_left_out_is_counted(save):
    panel = read_panel(save(CLEAN + lines("", ",3,1,,,", "7,,1,,,", "7,3,NA,,,", ROWS[0])))
    reasons = ("empty", "id missing", "time missing", "state missing", "repeated")
    assert panel.skipped == dict.fromkeys(reasons, 1)


def test_faults_far_below_the_top_keep_their_row(save):
    rows = [f"{t},{t % 7},{t % 3}" for t in range(150_000)]
    rows[10], rows[140_000] = "a note", "140000,1,wet"
    panel = read_panel(save(lines("Title", "", "time,x,rain", *rows)))
    assert panel.increments().count == 149_998
    with pytest.raises(ValueError, match="'rain' has 'wet' at row 140004"):
        panel.increments(["rain"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (HEADER, "no rows below its header"),
        (CLEAN.replace("time", "times"), "no column named 'time'. Did you mean 'times'"),
        (CLEAN.replace("wet", "x"), "2 columns are named 'x'"),
        ("Title\n\n" + CLEAN.replace("-2", "oops"), "'x' has 'oops' at row 5"),
        (CLEAN.replace("0.25", "trace"), "'rain' has 'trace' at row 2.*--categorical rain"),
        (CLEAN + "7,1,9,3,south,true", r"individual '7', time 1 \(row 7\) and 9.0 at row 8"),
        (CLEAN.replace("4.5", "4,5"), "Row 7 has 7 cells where the header has 6"),
        ("time,x,rain\n0,1,2\n1,2\n2,3,4\n", "Row 3 has 2 cells where the header has 3"),
        (CLEAN.replace("north,false", 'north,"false'), "not closed"),
        (CLEAN.replace("south,true", "South,true"), r"'South' \(row 7\) and 'south' \(row 6\)"),
        ('time,x\n0,"1,234"\n1,"2,345"\n', "'1,234' at row 2.*--decimal"),
        ("time;x\n0,5;1.234\n1;987\n", "'1.234' at row 2.*--decimal"),
        (CLEAN.replace("north", "n\xf8rd").encode("cp1252"), "--encoding cp1252"),
        (b"PK\x03\x04 broken", "Cannot read"),
        ("x" * (1 << 21), "longer than the limit"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_faulty_file_names_its_cause(save, content, message):
    with pytest.raises(ValueError, match=message):
        read_panel(save(content)).increments(["rain", "site"])


def test_options_settle_what_is_ambiguous(save):
    path = save('time,x\n0,"1,234"\n1,"2,345"\n')
    assert_array_equal(read_panel(path, decimal=".").state, [1234, 2345])
    assert_array_equal(read_panel(path, decimal=",").state, [1.234, 2.345])
    assert_array_equal(read_panel(save("time;x\n0;1,234\n1;2\n")).state, [1.234, 2])
    western = save(CLEAN.replace("north", "n\xf8rd").encode("cp1252"))
    assert_clean(read_panel(western, encoding="cp1252"))


def test_limits(save, monkeypatch):
    monkeypatch.setattr(sources, "ALWAYS_UNPACKED", 1 << 20)
    with pytest.raises(ValueError, match="unpacks to more than the limit"):
        read_panel(save(bz2.compress(b"0,0\n" * (1 << 19)), "panel.csv.bz2"))
    many = {"time": range(200), "x": 0.0, "name": [f"plot_{k}" for k in range(200)]}
    with pytest.raises(ValueError, match="2 to 100 levels"):
        read_panel(many).increments(["name"])
    with pytest.raises(ValueError, match="'0 kg' at row 0"):
        read_panel({**many, "mass": [f"{k % 20} kg" for k in range(200)]}).increments(["mass"])


def test_second_table_is_joined_without_looking_ahead():
    main = {"id": list("aaabbc"), "time": [0, 1, 2, 1, 2, 2], "x": 0.0}

    def joined(other, **options):
        return read_panel(main, covariate_table=other, **options).covariates["z"]

    shared = {"at": [2.5, 1, 0.5, 1.5], "z": [4, 2, 1, 3]}
    assert_array_equal(joined(shared, covariate_time="at"), [np.nan, 2, 3, 2, 3, 3])
    own = {"id": list("aab"), "time": [0, 2, 1.5], "z": [1, 2, 3]}
    assert_array_equal(joined(own, covariates=["z"]), [1, 1, 2, np.nan, 3, np.nan])
    constant = {"id": list("cb"), "z": ["u", "v"]}
    assert joined(constant).labels().tolist() == [None, None, None, "v", "v", "u"]
    with pytest.raises(ValueError, match="covariate table: Two values of 'z'"):
        joined({"time": [0, 0], "z": [1, 2]})
    with pytest.raises(ValueError, match="times are dates without a zone"):
        joined({"time": ["2024-01-01"], "z": [1]})


def test_second_table_in_another_zone():
    main = {"time": ["2024-06-01T10:00Z", "2024-06-01T11:00Z"], "x": [0, 1]}
    other = {"time": ["2024-06-01T11:30+02:00", "2024-06-01T12:01+02:00"], "z": [1, 2]}
    assert_array_equal(read_panel(main, covariate_table=other).covariates["z"], [1, 2])


def test_flags_reach_the_reader(save):
    app, panels = typer.Typer(), []

    @app.command()
    @with_flag_groups
    def command(file: str, table: TableOptions) -> None:
        panels.append(table.read(file, ["rain", "site", "wet"]))

    path = save(CLEAN.replace(",,", ",-200,").replace("id,time,x", "plot,day,y"))
    flags = "--id plot --time day --state y --missing rain=-200 --missing -9 --time-unit days"
    assert CliRunner().invoke(app, [str(path), *flags.split()]).exit_code == 0
    assert_clean(panels[0])
    assert panels[0].time_unit == "days"


def test_new_flags_reach_the_reader(save):
    path = save("time,x\ntime,x\n0930,1\nC,5\n1000,2\n1030,3\n")
    other = save("time,z\n0.00,1\n0.01,1\n0.02,1\n0.03,7\n", "other.csv")
    app, panels = typer.Typer(), []

    @app.command()
    @with_flag_groups
    def command(table: TableOptions) -> None:
        panels.append(table.read(path, ["z", "time"]))

    flags = "--skip-rows 1 --comment C --time-format %H%M --covariate-time-format %H.%M"
    arguments = [*flags.split(), "--hold-covariates", "--covariate-table", str(other)]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert_array_equal(list(panels[0].covariates.values()), [[7, 7, 7], [570, 600, 630]])


def test_example_is_what_its_file_holds():
    found = example.example_panel().to_frame().astype(float)
    rows = np.loadtxt(example.FILE, delimiter=",", skiprows=1)
    assert_array_equal(found, rows[~np.isnan(rows[:, 2])])


def test_two_stray_quotation_marks_far_down_swallow_no_rows(save):
    rows = [f"{t},{t % 7},fine,{t % 3}" for t in range(150_000)]
    rows[120_000], rows[120_005] = '120000,1,"tall,1', '120005,1,5 ft 2",1'
    with pytest.raises(ValueError, match="not closed"):
        read_panel(save(lines("time,x,note,rain", *rows)), covariates=["rain"])
