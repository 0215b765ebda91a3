"""Grids, growing horizons and their folders, against the closed form for a constant drift."""

import dataclasses
import json
import pathlib
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import sdebf_jax as sb
from sdebf_jax.strict_json import strict_json
from sdebf_jax.studies import extending, grid, simulator
from sdebf_jax.studies.grid_result import GridSweep

DESIGN, TRUTH = sb.Design(step=0.25), sb.Truth("constant", [0.5])
MODELS = [sb.Model("constant", prior="normal:0,1; intercept=fixed:1"), sb.Model("zero")]
STUDY = {"design": DESIGN, "truth": TRUTH, "models": MODELS, "n": [1, 20], "replicates": 3}
GRID = {"truth.beta": [[0.0], [0.5]], "design.sigma": [1.0, 2.0]}
FILE = """
n = [1, 20]
replicates = 3
delta_paths = 64
design.step = 0.25
truth.drift = "constant"
models = [{ drift = "constant", prior = "normal:0,1; intercept=fixed:1" }, { drift = "zero" }]
[grid]
"truth.beta" = [[0.0], [0.5]]
design.sigma = [1.0, 2.0]
"""


def run(**changes):
    return sb.sweep(**STUDY | {"delta_paths": 64} | changes)


def exact_log_in(beta=0.5, sigma=1.0, horizon=1.0, n=20, replicate=2):
    """From the Brownian paths alone, so it also shows that every cell has the same noise."""
    panel = sb.simulate(
        sb.Design(step=0.25, horizon=horizon), sb.Truth("zero"), n, seed=0, replicate=replicate
    )
    V = n * horizon / sigma**2
    u = beta * V + panel.state.reshape(n, -1)[:, -1].sum() / sigma
    return u**2 / (2 * (1 + V)) - np.log(1 + V) / 2 - (beta * u - beta**2 * V / 2)


def as_json(result):
    return json.loads(strict_json(result.to_dict()))


def contents(folder):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.rglob("*") if p.is_file()}


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame(), rtol=0, atol=1e-8)


@pytest.fixture
def blank_plots(monkeypatch):
    from matplotlib.figure import Figure

    for kind in sb.Sweep, GridSweep:
        monkeypatch.setattr(kind, "plot", lambda _: Figure((1, 1)))


@pytest.fixture
def meter(monkeypatch):
    """Counts the steps of the data's paths, and interrupts once they pass `limit`."""

    class Meter:
        steps, limit = 0, np.inf

    def stream(design, *arguments, original=simulator.stream, **options):
        for chunk in original(design, *arguments, **options):
            if Meter.steps >= Meter.limit:
                raise KeyboardInterrupt
            Meter.steps += 0 if options["expected"] else chunk.individuals * design.steps
            yield chunk

    monkeypatch.setattr(simulator, "stream", stream)
    return Meter


def test_cells_come_in_order_with_common_noise(tmp_path):
    (tmp_path / "study.toml").write_text(FILE)
    result = sb.read_study(tmp_path / "study.toml").run()
    assert_same(result, run(grid=GRID))
    settings = [(0.0, 1.0), (0.0, 2.0), (0.5, 1.0), (0.5, 2.0)]
    for cell, (beta, sigma) in zip(as_json(result)["cells"], settings, strict=True):
        assert cell["at"] == {"truth.beta": [beta], "design.sigma": sigma}
        assert cell["models"][0]["log_in"][2][1] == pytest.approx(
            exact_log_in(beta, sigma), abs=1e-6
        )
        assert cell["models"][1]["delta"] == pytest.approx(beta**2 / sigma**2 / 2)
    frame = result.to_frame().set_index([*GRID, "model", "replicate", "n"])
    assert len(frame) == 4 * 2 * 3 * 2 and frame.index.is_unique
    last = result[{"truth.beta": [0.5], "design.sigma": 2}]
    assert frame.log_in.iloc[-1] == last["zero"].log_in[-1, -1] and last is result[3]
    assert "0.03125" in str(result) and len(result.plot().axes) == 3


@pytest.mark.slow
def test_new_values_compile_nothing(caplog):
    design = sb.Design(step=0.25, covariates={"z": [[0.0], [1.0]]})
    values = {"truth.shifts.z": [0.0, 0.3], "design.horizon": [2.0, 5.0, 90.0], "design.x0": [1.0]}
    run(design=design, grid={"truth.shifts.z": [0.0], "design.horizon": [1.0, 3.0]})
    with jax.log_compiles():
        run(design=design, grid=values | {"covariates.z.values": [[[2.0], [3.0]]]})
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]


def test_an_effect_that_shrinks_has_the_power_of_the_closed_form():
    result = run(grid={"truth.beta[0]": [3.0]}, shrink="truth.beta", n=[9, 400], replicates=400)
    for cell, n in zip(result.cells, [9, 400], strict=True):
        assert cell.at == {"truth.beta[0]": 3.0, "n": n}
        assert cell[0].log_in[2, 0] == pytest.approx(exact_log_in(3 / n**0.5, n=n), abs=1e-6)
        exact = stats.norm.sf(np.sqrt((1 + n) / n * np.log(10**2 * (1 + n))), 3)
        assert cell.power("constant", 10).value == pytest.approx(exact, abs=4 * 0.5 / 400**0.5)


def test_keys_reach_covariates_and_change_together():
    design = sb.Design(covariates={"z": sb.CovariateSDE()})
    at = {
        "truth.drift": "linear",
        "truth.beta": [1, 2],
        "truth.xi.z": 3,
        "covariates.Z.drift[1]": -1,
    }
    _, design, truth = grid.cell(design, TRUTH, at | {"covariates.z.transform": jax.numpy.sin})
    assert design.covariates["z"].drift == [0, -1] and design.transforms["z"] is jax.numpy.sin
    assert truth.beta.tolist() == [1, 2] and truth.xi == {"intercept": 1, "z": 3}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": {"design.horizen": [1]}}, "Did you mean 'horizon'"),
        ({"grid": {"seed": [1]}}, "not a setting of design"),
        ({"grid": {"truth.xi.z": [1]}}, "no covariate named 'z'"),
        ({"grid": {"truth.beta[1]": [1]}}, "has no entry '1'"),
        ({"grid": {"design.sigma": 1.0}}, "must list one or more"),
        ({"grid": {"design.sigma": [1.0, 1.0]}}, "read the same"),
        ({"grid": {"design.sigma": [1.0, -1.0]}}, "cell design.sigma = -1.0: sigma must be pos"),
        ({"grid": {"design.horizon": [1.1]}}, "whole number of steps"),
        ({"grid": {"design.steps": [8]}}, "only one of step, steps"),
        ({"grid": {"design.x0": range(99), "design.sigma": range(1, 99)}}, "the limit is 4,096"),
        ({"shrink": ["truth.xi"]}, "must be a number"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ValueError, match=message):
        run(**change)


def test_a_mistake_in_a_files_grid_names_its_cell(tmp_path):
    (tmp_path / "study.toml").write_text(FILE.replace("2.0]", '"two"]'))
    with pytest.raises(ValueError, match=r"design\.sigma = two: design\.sigma.*number"):
        sb.read_study(tmp_path / "study.toml")


def test_a_folder_resumes_and_takes_further_cells_and_models(tmp_path, meter, blank_plots):
    one = 3 * 20 * 4  # steps in a cell
    run(out=tmp_path, models=MODELS[1:])
    meter.limit = 2.2 * one
    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path, models=MODELS[1:], grid=GRID, chunk=10)
    meter.limit = np.inf
    run(out=tmp_path, models=MODELS[1:], grid=GRID)
    assert meter.steps == 4 * one
    found = run(out=tmp_path, grid=GRID)
    again = run(out=tmp_path, grid={"truth.beta": [[0.5], [0.0]]}, models=MODELS[::-1])
    assert meter.steps == 8 * one
    assert np.array_equal(again[1]["constant"].log_in, found[0]["constant"].log_in)
    assert_same(found, run(grid=GRID))
    before = contents(tmp_path)
    for change, message in [
        ({"seed": 1}, "seed"),
        ({"design": dataclasses.replace(DESIGN, x0=1.0)}, r"design\.x0"),
        ({"models": [MODELS[0], sb.Model("linear", name="zero")]}, r"models\[0\]\.drift"),
    ]:
        with pytest.raises(ValueError, match=f"different study: {message}"):
            run(out=tmp_path, grid=GRID, **change)
    assert {p: c[0] for p, c in contents(tmp_path).items()} == {p: c[0] for p, c in before.items()}


@pytest.mark.parametrize(
    "axes", [None, GRID, pytest.param({"design.horizon": [1.0, 4.0]}, marks=pytest.mark.slow)]
)
def test_a_folder_loads_without_running_or_writing(tmp_path, monkeypatch, blank_plots, axes):
    run(out=tmp_path, grid=axes, models=MODELS[:1], n=[1, 5])
    result, before = run(out=tmp_path, grid=axes), contents(tmp_path)
    monkeypatch.setattr(simulator, "stream", None)
    monkeypatch.setattr(extending, "score", None)
    loaded = sb.load_sweep(tmp_path)
    assert as_json(loaded) == as_json(result) and str(loaded) == str(result)
    assert contents(tmp_path) == before
    (tmp_path / "summary.json").write_text("{}")
    assert_same(recovered := sb.load_sweep(tmp_path), result)
    assert "from-checkpoint" in dict(recovered.warnings)


def test_an_unfinished_grid_loads_its_finished_cells(tmp_path, meter):
    meter.limit = 2.2 * 3 * 20 * 4
    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path, grid=GRID, chunk=10)
    assert [cell.at["design.sigma"] for cell in sb.load_sweep(tmp_path).cells] == [1, 2]
    with pytest.raises(ValueError, match=r"has no study\.json"):
        sb.load_sweep(tmp_path / "parts")


@pytest.mark.parametrize("name", ["format_1_anchored", "format_1_troubled"])
def test_folders_of_version_0_1_0_load(tmp_path, name):
    shutil.copytree(pathlib.Path(__file__).with_name(name), tmp_path, dirs_exist_ok=True)
    before, stored = contents(tmp_path), pd.read_parquet(tmp_path / "results.parquet")
    frame = sb.load_sweep(tmp_path).to_frame()
    pd.testing.assert_frame_equal(frame, stored, rtol=1e-3, atol=1e-8)
    assert contents(tmp_path) == before


def test_a_growing_horizon_has_the_closed_forms_values_and_rates(meter):
    horizons = [0.75, 16.0, 64.0, 256.0, 1024.0]
    result = run(grid={"design.horizon": horizons}, replicates=100)
    for cell, horizon in zip(result.cells, horizons, strict=True):
        assert cell[0].log_in[2, 1] == pytest.approx(exact_log_in(horizon=horizon), abs=1e-6)
    assert meter.steps == 100 * 20 * (3 + 4096)  # an odd number of steps goes by itself
    right, zero = result.horizons
    assert (right.delta_per_time, zero.delta_per_time) == (0, pytest.approx(0.5**2 / 2))
    for a, b in [(right.in_horizon[1], zero.in_horizon[1]), (right.in_total, zero.in_total)]:
        for found, theory, widest in [
            (a.log_n_coefficient, -0.5, 0.3),
            (b.exponent, -0.5, 0.2),
            (b.limit, -0.125, 0.01),
            (b.discrepancy, 0, 0.01),
        ]:
            assert abs(found.value - theory) < found.high - found.low < widest
    assert "delta per unit of time = 0.125" in str(result) and len(result.plot().axes) == 5


@pytest.mark.slow
@pytest.mark.parametrize("diffusion", ["constant", "sqrt"])
def test_one_simulation_serves_every_horizon(tmp_path, meter, blank_plots, diffusion):
    covariates = {"own": sb.CovariateSDE(z0=3.0), "all": sb.CovariateSDE((0, -1), shared=True)}
    design = sb.Design(step=0.25, x0=1.0, diffusion=diffusion, covariates=covariates)
    study = {"truth": sb.Truth("linear", [0.5, -1], {"own": 0.1}, {"all": 0.3}), "step_check": True}
    study |= {"models": [sb.Model("linear", ["own"], shifts=["all"]), "logistic"], "n": [5, 20]}
    axes = {"design.horizon": [8.0, 1.0, 1.75, 3.0]}
    meter.limit = 20 * 32
    with pytest.raises(KeyboardInterrupt):
        run(design=design, grid=axes, out=tmp_path, chunk=10, **study)
    meter.limit = np.inf
    result = run(design=design, grid=axes, out=tmp_path, **study)
    assert meter.steps == 3 * 20 * (32 + 7)  # the odd number of steps goes by itself
    for cell in result.cells:
        alone = run(design=dataclasses.replace(design, horizon=cell.at["design.horizon"]), **study)
        for model, expected in zip(cell.models, alone.models, strict=True):
            assert model.log_in == pytest.approx(expected.log_in, abs=1e-7)
            assert model.delta == pytest.approx(expected.delta, rel=1e-8, abs=0)
        assert cell[1].limit.step_check == pytest.approx(alone[1].limit.step_check)
        assert cell.warnings == alone.warnings


@pytest.mark.slow
def test_a_drift_with_knots_from_the_data_keeps_each_horizons_own():
    study = {"models": [sb.Model("piecewise:2", prior="normal:0,1")], "n": [20], "replicates": 1}
    found = run(grid={"design.horizon": [1.0, 4.0]}, **study)[0]
    assert found[0].log_in == pytest.approx(run(**study)[0].log_in, abs=1e-8)


@pytest.mark.slow
def test_a_path_that_explodes_late_spares_the_shorter_horizons():
    design, truth = sb.Design(step=0.25, x0=[0.0] * 300 + [1e140]), sb.Truth("linear", [0, 4.0])
    axes = {"design.horizon": [1.0, 15.0, 20.0]}
    result = run(design=design, truth=truth, models=["zero"], n=[300, 301], grid=axes)
    assert [cell.exploded[0].tolist() for cell in result.cells] == [[0, 0], [0, 1], [0, 1]]


def test_each_model_has_its_own_estimator_and_prior_draws_collapse(tmp_path, blank_plots):
    few, many = (
        dataclasses.replace(MODELS[0], method="prior", draws=k, name="") for k in (1000, 64_000)
    )
    result = run(models=[few, *MODELS, many], n=[20, 2000], out=tmp_path)
    assert [m.method[0, 0] for m in result.models] == ["prior", "quadrature", "exact", "prior"]
    found = result.estimators()
    assert {one.reference for one in found.values()} == {"constant", "zero"}
    assert [one.collapses_at for one in found.values()] == [2000, None, None, None]
    misses = result[few.name].log_in[:, 0] - [exact_log_in(replicate=r) for r in range(3)]
    assert found[few.name].actual_error[0] == pytest.approx(np.mean(misses**2) ** 0.5, abs=1e-5)
    assert found[few.name].stated_error[0] == pytest.approx(
        8 * found[many.name].stated_error[0], 0.2
    )
    assert result.choices()["constant"].value[-1] == 1 and len(result.comparisons()) == 1
    assert "1000 draws collapses at n = 2,000" in str(result)
    assert as_json(sb.load_sweep(tmp_path)) == as_json(result)


OWN = """
n = [30]
replicates = 3
delta_paths = 96
design.steps = 4
covariates.z = { values = [[-1.0], [0.5], [2.0]], transform = "z^2" }
truth = { drift = "constant", beta = [1.0], xi = { intercept = 0.0, z = 1.0 } }
[[models]]
name = "own"
drift = "constant"
covariates = "z"
prior = "normal:0,1; intercept=fixed:0; b0=fixed:1"
transforms = { z = "max(z, -2000)" }
[[models]]
drift = "constant"
covariates = "z"
"""


@pytest.mark.slow
def test_a_models_own_transform_takes_the_covariate_as_it_is_drawn(tmp_path, blank_plots):
    (file := tmp_path / "own.toml").write_text(OWN)
    study, z = sb.read_study(file), np.tile([-1.0, 0.5, 2.0], 10)
    own, usual = study.run(out=tmp_path / "run").models
    x = sb.simulate(study.design, study.truth, 30, seed=0).state[4::5]
    evidence = (z @ x) ** 2 / (2 * (1 + z @ z)) - np.log(1 + z @ z) / 2
    assert own.log_in[0, 0] == pytest.approx(evidence - z**2 @ (x - z**2 / 2), abs=1e-6)
    delta = (np.mean(z**4) - np.mean(z**3) ** 2 / np.mean(z**2)) / 2
    assert (own.delta, usual.delta) == (pytest.approx(delta), 0)
    assert sb.kl_rate(study.design, study.truth, study.models[0], paths=9).delta == pytest.approx(
        delta
    )
    assert np.array_equal(study.run(out=tmp_path / "run")[0].log_in, own.log_in)
    assert len(list((tmp_path / "run" / "parts").iterdir())) == 1
    file.write_text(OWN.replace("2000", "3000"))
    with pytest.raises(ValueError, match=r"different study: models\[0\].transforms.z"):
        sb.read_study(file).run(out=tmp_path / "run")


@pytest.mark.slow
def test_the_horizon_example_has_the_stationary_delta():
    """Euler's stationary variance is 1 / (2 - dt), and a constant drift misses half of it."""
    _, constant = sb.read_study("horizon").run().horizons
    assert abs(constant.delta_per_time - 0.5 / 1.98) < 4 * constant.delta_per_time_error < 2e-3
