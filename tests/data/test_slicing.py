"""Parts of a panel, and its own columns as covariates."""

import ast
import graphlib
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import sdebf_jax as sb
from sdebf_jax import data

FRAME = pd.DataFrame({"plot": np.repeat(list("abcd"), 6), "day": np.tile(np.arange(6.0), 4)})
FRAME = FRAME.assign(x=np.arange(24.0), s=1 + np.arange(24.0), soil=["clay", "sand"] * 12)
FRAME = FRAME.drop([0, 1, 2, 3, 23]).sample(frac=1, random_state=0).reset_index(drop=True)
SORTED = FRAME.sort_values(["plot", "day"])


@pytest.fixture(scope="module")
def panel():
    return sb.read_panel(FRAME, id="plot", time="day", sigma="s")


def plots(labels):
    return pd.concat(SORTED[SORTED["plot"] == label] for label in labels)


@pytest.mark.parametrize(
    ("take", "expected"),
    [
        (lambda p: p[:2], plots("ab")),
        (lambda p: p[-1], plots("d")),
        (lambda p: p[[2, 0, 2]], plots("cac")),
        (lambda p: p[p.ids != "b"], plots("acd")),
        (lambda p: p.subset(ids=["d", "b"]), plots("db")),
        (lambda p: p.subset("c"), plots("c")),
        (lambda p: p.between(1, 3), SORTED[SORTED["day"].between(1, 3)]),
        (lambda p: p.between(stop=0), SORTED[SORTED["day"] == 0]),
        (lambda p: p.thin(2), SORTED[SORTED.groupby("plot").cumcount() % 2 == 0]),
        (lambda p: p[1:].between(1).thin(3), plots("bcd").query("day in (1, 4)")),
    ],
)
def test_parts_agree_with_pandas(panel, take, expected):
    part = pickle.loads(pickle.dumps(take(panel)))
    assert isinstance(part, sb.Panel) and np.diff(part.offsets).all()
    assert part.to_frame().to_numpy().tolist() == expected.to_numpy().tolist()
    for k, row in enumerate(expected.index):
        assert part.describe(k).endswith(f"(row {row})")


def test_between_dates():
    days = pd.date_range("2024-01-01", periods=9, tz="UTC")
    panel = sb.read_panel({"time": days, "x": range(9)})
    assert_array_equal(
        panel.between("2024-01-03", days[4].tz_convert("Asia/Tokyo")).state, [2, 3, 4]
    )


@pytest.mark.parametrize(
    ("take", "message"),
    [
        (lambda p: p["a"], "subset"),
        (lambda p: p[:0], "no observation"),
        (lambda p: p[:, :3], "between"),
        (lambda p: p.subset(["a", "z"]), "No individual is 'z'"),
        (lambda p: p.between(7, 9), "no observation"),
        (lambda p: p.between("2024-01-01"), "give a number"),
        (lambda p: p.thin(0), "k must be"),
    ],
)
def test_bad_choice(panel, take, message):
    with pytest.raises(ValueError, match=message):
        take(panel)


def test_own_columns_are_covariates_but_are_not_listed(panel):
    increments = panel.increments(["Day", "time", "x", "s", "plot"])
    block = increments.sample(increments.count)
    left = SORTED[SORTED.duplicated("plot", keep="last")]
    assert_array_equal(block.g[:4], left[["day", "day", "x", "s"]].T)
    assert increments.names[4:] == ("plot=b", "plot=c", "plot=d")
    assert list(panel.covariates) == ["soil"] and panel.time_name == "day"
    assert [panel.is_time(name) for name in ("DAY", "time", "x", "soil")] == [1, 1, 0, 0]


def test_a_covariate_named_time_is_not_the_time():
    panel = sb.Panel.from_arrays([0, 1, 2], [0, 1, 3], covariates={"time": [5, 5, 7]})
    assert not panel.is_time("time")
    assert_array_equal(panel.increments(["time"]).sample(2).g, [[5, 5]])


def test_select_takes_time_from_any_panel():
    example = sb.example_panel()[:4]
    frame = example.to_frame()
    arrays = sb.Panel.from_arrays(frame["time"], frame["gap"], id=frame["id"])
    twin = sb.Panel.from_arrays(
        frame["time"], frame["gap"], id=frame["id"], covariates={"time": frame["time"]}
    )
    expected = sb.select(twin, ["time"], plain=True).to_dict()["inclusion"]
    for panel in (example, arrays, sb.read_panel(frame, state="gap")):
        assert "time" not in panel.covariates
        assert sb.select(panel, ["time"], plain=True).to_dict()["inclusion"] == expected


def test_no_import_cycle_even_for_typing():
    imports = {}
    for path in Path(data.__file__).parent.glob("*.py"):
        nodes = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)]
        names = [f"{node.module}.{alias.name}" for node in nodes for alias in node.names]
        imports[path.stem] = {n.split(".")[2] for n in names if n.startswith("sdebf_jax.data.")}
    graphlib.TopologicalSorter(imports).prepare()
