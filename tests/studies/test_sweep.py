import json

import jax
import numpy as np
import pytest

import sdebf_jax as sb
from sdebf_jax.model.design import Design, Truth
from sdebf_jax.model.model import Model
from sdebf_jax.runtime import on_cpu
from sdebf_jax.strict_json import strict_json
from sdebf_jax.studies.simulate import simulate
from sdebf_jax.studies.sweep import sweep

DESIGN = Design(steps=4, horizon=2.0, sigma=[1.0, 2.0], covariates={"z": [[-1.0], [0.5], [2.0]]})
TRUTH = Truth("constant", [1.0], {"z": 0.4})
MODELS = [
    Model("constant", ["z"], prior="normal:0,1; b0=fixed:1", name="$z^$ [b]"),
    Model("zero"),
    Model("constant", prior="normal:0,1; b0=fixed:1", name="iid"),
]
GRID = [3, 30, 300, 3000, 30_000]


@pytest.fixture(scope="module")
def result():
    return sweep(DESIGN, TRUTH, MODELS, GRID, replicates=60, seed=2)


def conjugate_log_in(replicate, n, columns):
    """With b0 = 1 the model is a regression with N(0, 1) coefficients."""
    panel = simulate(DESIGN, TRUTH, n, seed=2, replicate=replicate)
    x, z, sigma = (a.reshape(n, 5) for a in (panel.state, panel.covariates["z"], panel.sigma))
    f = np.stack([np.ones(n), z[:, 0]]) / sigma[:, 0]
    u, V, w = f @ (x[:, -1] / sigma[:, 0]), 2.0 * f @ f.T, np.array([1.0, 0.4])
    M = np.eye(columns) + V[:columns, :columns]
    log_evidence = (u[:columns] @ np.linalg.solve(M, u[:columns]) - np.linalg.slogdet(M)[1]) / 2
    return log_evidence - (w @ u - w @ V @ w / 2)


@pytest.mark.parametrize("replicate", [0, 59])
def test_log_in_is_that_of_the_kept_paths(result, replicate):
    for model, columns in zip(result.models, [2, 0, 1], strict=True):
        expected = [conjugate_log_in(replicate, n, columns) for n in GRID[:4]]
        assert model.log_in[replicate, :4] == pytest.approx(expected, abs=1e-3)
        assert model.reliable.all() and (model.error < 1e-3).all()


def near(estimate, theory, widest):
    """Within twice the half-width of a 95% interval, which is about four standard errors."""
    return abs(estimate.value - theory) < estimate.high - estimate.low < widest


def test_rates_are_the_theorys(result):
    right, nothing, iid = result.models
    assert right.delta == 0 and near(right.rates.log_n_coefficient, -1, 0.3)
    assert iid.delta == pytest.approx(0.4**2 * 1.5 * 0.625)
    for model in nothing, iid:
        assert near(model.rates.limit, -model.delta, 0.005)
        assert near(model.rates.discrepancy, 0, 0.005)
        assert near(model.rates.exponent, -0.5, 0.2) and model.rates.asymptotic
    assert not result.warnings


def test_two_wrong_models_against_each_other(result):
    pair = result.compare("iid", "zero")
    assert pair.delta_difference == pytest.approx(1.2**2 * 0.625)
    assert near(pair.limit, pair.delta_difference, 0.005)
    assert np.array_equal(pair.log_bn, -result.log_bn(1, 2))
    assert result.n_needed("zero", "iid").value == np.inf


def test_choices_and_the_n_needed(result):
    assert result.best is result[0] and result.choices()[result[0].name].value[-1] == 1
    n = int(result.n_needed(0, "iid", bayes_factor=1000, probability=0.7).value)
    fresh = sweep(DESIGN, TRUTH, MODELS, [n], replicates=400, seed=3)
    assert np.mean(fresh.log_bn(0, "iid") > np.log(1000)) == pytest.approx(0.7, abs=0.15)


def test_table_json_text_and_figure(result, tmp_path):
    frame = result.to_frame().set_index(["model", "replicate", "n"])
    assert len(frame) == 3 * 60 * 5
    assert frame.log_in["iid", 7, 300] == result["iid"].log_in[7, 2]
    document = json.loads(strict_json(result.to_dict()))
    assert document["n"] == GRID
    assert document["models"][2]["log_in"] == result["iid"].log_in.tolist()
    assert {"name", "delta", "delta_error"} < set(document["models"][2])
    assert "$z^$ [b]" in str(result)
    figure = result.plot()
    figure.savefig(tmp_path / "figure.png", dpi=30)  # the name is not valid mathtext
    assert len(figure.axes) == 5


def test_a_new_grid_compiles_nothing_and_chunks_change_nothing(result, caplog):
    if not on_cpu():  # the plain kernel has a code for each size of group, and `result` had 1,000
        sweep(DESIGN, TRUTH, MODELS, [2], replicates=3, seed=2)
    with jax.log_compiles():
        other = sweep(DESIGN, TRUTH, MODELS, [*range(4, 24), 3e2], replicates=9, seed=2, chunk=70)
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]
    for model, again in zip(result.models, other.models, strict=True):
        assert again.log_in[:, -1] == pytest.approx(model.log_in[:9, 2], abs=1e-8)


def test_an_exploded_path_is_reported_and_spoils_only_what_holds_it():
    design = Design(steps=4, horizon=2.0, x0=[0.0] * 300 + [1e200])
    found = sweep(design, Truth("linear", [0.5, -1.0]), ["zero"], [300, 301], replicates=3)
    assert found.exploded.tolist() == [[0, 1]] * 3
    assert np.isfinite(found[0].log_in).tolist() == [[True, False]] * 3
    assert found[0].method[0, 1] == "exploded" and np.isnan(found[0].delta)
    assert "individual 300 of replicate 0" in found.warnings[0].message
    assert str(found) and strict_json(found.to_dict()) and found.plot()


def test_a_data_set_that_cannot_be_scored_spares_the_others():
    """One increment cannot give the default prior of a line."""
    found = sweep(Design(steps=1, x0=[0.0, 1.0]), Truth("zero"), ["linear"], [1, 2], replicates=3)
    assert np.isfinite(found[0].log_in).tolist() == [[False, True]] * 3
    assert "collinear" in dict(found.warnings)["not-scored"]


def test_a_model_that_does_not_suit_the_method_spares_the_others():
    bounded = Model("constant", prior="uniform:-1,1", name="bounded")
    study = {"n": [10], "replicates": 3, "seed": 2, "method": "quadrature"}
    found = sweep(DESIGN, TRUTH, [*MODELS, bounded], **study)
    assert found[0].reliable.all() and np.isnan(found["bounded"].log_in).all()
    assert found["bounded"].method[0, 0].startswith("failed: Quadrature needs")
    assert "3 of 3 data sets, up to n = 10. Quadrature" in dict(found.warnings)["not-scored"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"models": [Model(prior="paper:0.8")]}, "fixed in advance"),
        ({"models": ["linear", "linear"]}, "Two models are named 'linear'"),
        ({"models": []}, "at least one model"),
        ({"n": []}, "at least one number"),
        ({"n": [10, 0]}, "Each n must be a whole number"),
        ({"n": [2.5]}, "Each n must be a whole number"),
        ({"replicates": 0}, "replicates must be"),
        ({"replicates": 10**9}, "the limit is 2 GiB"),
        ({"method": "exact"}, "Unknown method"),
        ({"probability": 90}, "between 0 and 1"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ValueError, match=message):
        sweep(DESIGN, TRUTH, **{"models": MODELS, "n": [10], **change})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["corollary13", "corollary6", "theorem12", "theorem5"])
def test_examples_converge(name):
    found = sb.read_study(name).run()  # loaded on use, so that scripts/gpu.sh needs no pydantic
    for model in found.models:
        assert near(model.rates.discrepancy, 0, 0.01) and model.reliable.all()
        if model.delta:
            assert near(model.rates.exponent, -0.5, 0.2)
        else:
            assert near(model.rates.log_n_coefficient, -model.limit.dimension / 2, 0.3)


@pytest.mark.slow
def test_non_linear_drifts_and_bounded_priors():
    design, truth = Design(steps=20, x0=[-2.0, 1.0]), Truth("tanh(b0 + b1*x)", [0.5, -1.5])
    models = [Model(truth.drift, prior="normal:0,1"), Model("linear", prior="uniform:-0.5,0.5")]
    right, bounded = sweep(design, truth, models, [300, 30_000], replicates=12).models
    assert right.delta == 0 and near(right.rates.log_n_coefficient, -1.5, 1.2)
    assert bounded.delta > 0 and near(bounded.rates.discrepancy, 0, 0.01)
