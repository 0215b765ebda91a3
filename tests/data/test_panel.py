import copy
import subprocess
import sys

import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

from sdebf_jax.data import batches
from sdebf_jax.data.example import CANDIDATES, example_panel
from sdebf_jax.data.panel import Panel

NAN = np.nan


def used(increments):
    return increments.sample(increments.count)


def plain_increments(rows):
    """(id, x, dx, dt, z) of each usable increment, by a slow loop, and the number left out."""
    kept, dropped = [], 0
    for label in sorted({row[0] for row in rows}):
        path = sorted(row[1:] for row in rows if row[0] == label and not np.isnan(row[2]))
        steps = np.diff([point[0] for point in path])
        for k, step in enumerate(steps):
            (_, x, z), (_, after, _) = path[k], path[k + 1]
            if np.isnan(z) or step > 10 * np.median(steps):
                dropped += 1
            else:
                kept.append((label, x, after - x, step, z))
    return kept, dropped


@given(seed=st.integers(0, 10**6), size=st.integers(1, 70), batch=st.sampled_from([5, 1000]))
def test_blocks_and_sample_agree_with_a_slow_loop(seed, size, batch):
    rng = np.random.default_rng(seed)
    rows = [
        (label, t, rng.choice([rng.normal(), NAN], p=[0.9, 0.1]), rng.choice([t, t, t, NAN]))
        for label, length in enumerate([30, *rng.integers(1, 12, 6)])
        for t in np.cumsum(rng.lognormal(0, 2, length))
    ]
    expected, dropped = plain_increments(rows)
    label, time, state, z = rng.permutation(rows + rows[:3]).T
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches, "ROWS", batch)
        panel = Panel.from_arrays(time, state, id=label.astype(int), covariates={"z": z})
        increments = panel.increments(["z"])

    assert (increments.count, sum(increments.dropped.values())) == (len(expected), dropped)
    assert len(panel.state) + sum(panel.skipped.values()) == len(rows) + 3
    blocks = list(increments.blocks(size))
    assert {block.x.shape for block in blocks} == {(size,)}
    whole = type(blocks[0])(*(np.concatenate(field, -1) for field in zip(*blocks, strict=True)))
    assert all(np.isfinite(field).all() for field in whole)
    assert not whole.dx[whole.dt == 0].any()
    assert_array_equal(np.flatnonzero(whole.dt), np.flatnonzero(increments.used))
    for block in (whole, used(increments)):
        table = np.c_[panel.ids[block.individual], block.x, block.dx, block.dt, block.g[0]]
        assert_array_equal(table[block.dt > 0], expected)


def test_long_rectangular_and_ragged_arrays_give_one_panel():
    time, x = np.array([0.0, 1, 3]), np.array([[1.0, 2, 4], [0, 5, NAN]])
    given = {"shared": [7, 8, 9], "constant": [10, 20]}
    panels = [
        Panel.from_arrays(time, x, covariates={**given, "own": -x}, sigma=[1, 2]),
        Panel.from_arrays([time, time], x, covariates={**given, "own": -x}, sigma=[[1], [2]]),
        Panel.from_arrays(
            time, [x[0], x[1, :2]], covariates={**given, "own": [-x[0], -x[1, :2]]}, sigma=[1, 2]
        ),
        Panel.from_arrays(
            np.tile(time, 2),
            x.ravel(),
            id=list("aaabbb"),
            covariates={**given, "own": -x.ravel()},
            sigma={"b": 2, "a": 1},
        ),
    ]
    for panel in panels:
        block = used(panel.increments(["shared", "constant", "own"]))
        assert_array_equal([block.dx, block.dt, block.sigma], [[1, 2, 5], [1, 2, 1], [1, 1, 2]])
        assert_array_equal(block.g, [[7, 8, 7], [10, 10, 20], [-1, -2, 0]])


def test_memory_follows_the_observations():
    x = np.zeros((4, 9))
    assert np.shares_memory(Panel.from_arrays(np.arange(9), x).state, x)
    paths = [np.zeros(10_000), *np.zeros((999, 10))]
    assert Panel.from_arrays(np.arange(10_000), paths).state.size == 19_990


def test_one_point_individual_adds_nothing_and_is_reported():
    paths = [[0.0], [4.0, 1.0], np.linspace(1, 2, 500)]
    increments = Panel.from_arrays(np.arange(500), paths, id=["one", "two", "long"]).increments()
    assert (increments.count, increments.individuals, list(increments.idle)) == (500, 2, ["one"])
    assert all((block.x > 0).all() for block in increments.blocks(64))


@pytest.mark.parametrize("unit", [1, 0.1, 1e-10, 3600])
def test_a_gap_is_over_ten_median_steps_in_any_unit(unit):
    time = unit * np.cumsum([0, 1, 1, 10, 1, 11, 1])
    assert Panel.from_arrays(time, time).increments().dropped == {"gap": 1}
    assert Panel.from_arrays(time, time, max_gap=unit).increments().dropped == {"gap": 2}
    assert Panel.from_arrays(time, time, max_gap=np.inf).increments().dropped == {}


def test_categories_and_transforms():
    covariates = {"variety": ["P", "F", None, "Q", "last"], "dose": [1, 10, 0, 100, -1]}
    panel = Panel.from_arrays(range(5), range(5), covariates=covariates)
    increments = panel.increments(["Variety", "dose"], {"dose": np.log10})
    assert increments.names == ("Variety=P", "Variety=Q", "dose")
    assert increments.groups == {"Variety": (0, 1), "dose": (2,)}
    assert increments.dropped == {"Variety missing": 1}
    assert_allclose(used(increments).g, [[1, 0, 0], [0, 0, 1], [0, 1, 2]])
    assert copy.deepcopy(panel).to_frame().equals(panel.to_frame())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"time": [0, 1, 1]}, r"2.0 at individual 'a', time 1 \(row 1\) and 3.0 at row 2"),
        ({"time": [0, 0, 1], "state": [1, 1, 2]}, "Two values of 'rain' at one time"),
        ({"sigma": [1, 0, 1]}, r"positive, got 0.0 at individual 'a', time 1 \(row 1\)"),
        ({"state": [1, np.inf, 2]}, "inf at row 1"),
        ({"state": [1, "oops", 2]}, "'oops' at row 1, which is not a number"),
        ({"state": [NAN] * 3}, r"Nothing is left.*3 rows left out \(state missing\)"),
        ({"id": [1, 2, 3]}, "no individual is observed at two times"),
        ({"covariates": {"rain": [NAN, NAN, 1]}}, r"2 increments left out \(rain missing\)"),
        ({"covariates": {"train": [1, 2, 3]}}, "Did you mean 'train'"),
        ({"covariates": {"rain": [1, 0, 3]}}, r"turns 0.0 into -inf at .* \(row 1\)"),
        ({"covariates": {"rain": [1, 2]}}, "does not fit"),
        ({"time": [0, 1]}, "time has shape"),
        ({"max_gap": 0}, "max_gap must be positive"),
        ({"state": np.eye(3), "id": None}, "one per individual or one per time"),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    good = {"time": [0, 1, 2], "state": [1, 2, 3], "id": ["a"] * 3}
    with pytest.raises(ValueError, match=message):
        panel = Panel.from_arrays(**{**good, "covariates": {"rain": [1, 2, 3]}, **changes})
        panel.increments(["rain"], {"rain": np.log})


def test_example_has_the_expected_size_and_noise():
    increments = example_panel().increments(CANDIDATES)
    block = used(increments)
    rate = -(block.x @ block.dx) / (block.x**2 @ block.dt)
    sigma = np.sqrt(np.mean((block.dx + rate * block.x * block.dt) ** 2 / block.dt))
    assert increments.individuals == 52 and 8550 < increments.count < 8700
    assert sigma == pytest.approx(1.39, abs=0.02)


def test_flags_load_no_library_and_reading_loads_no_jax():
    code = (
        "import sys, sdebf_jax.cli.table_options as t; assert 'numpy' not in sys.modules;"
        "t.TableOptions().read(None, ['rain']).increments(['rain']);"
        "assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("values", "warned"),
    [
        ([1, 2, 3, 1], True),
        ([[NAN, 1, 1], [2, 2, 2], [3, NAN, 3], [NAN] * 3], True),
        ([0, 1, 1, 0], False),
        ([1, 2, 3, 1.5], False),
        ([[1, 1, 1], [2, 2, 2], [3, 3, 3], [1, 2, 2]], False),
        (["1st", "2nd", "3rd", "1st"], False),
        (range(8), True),
        (range(9), False),
    ],
)
def test_numbers_that_look_like_group_codes_are_named(values, warned):
    state = np.zeros((len(values), 3))
    panel = Panel.from_arrays([0, 1, 2], state, covariates={"diet": np.array(values)})
    notices = dict(panel.increments(["diet"]).notices())
    assert ("group_codes" in notices) == warned
    if warned:
        assert "'diet'" in notices["group_codes"] and "--categorical" in notices["group_codes"]
        assert "group_codes" not in dict(panel.increments(["diet"], {"diet": np.exp}).notices())


@pytest.mark.parametrize(("max_gap", "counts"), [(None, [3, 4]), (5, [3, 3])])
def test_long_steps_are_kept_on_request_unless_a_limit_was_given(max_gap, counts):
    panel = Panel.from_arrays([0, 1, 2, 3, 50], np.arange(5.0), max_gap=max_gap)
    assert [panel.increments(keep_gaps=keep).count for keep in (False, True)] == counts
