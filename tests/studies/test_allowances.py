"""Models with allowances in a sweep, against dense Gaussian laws of the readings."""

import dataclasses
import math

import numpy as np
import pytest
from scipy import optimize, special, stats

from sdebf_jax.model.design import CovariateSDE, Design, Truth
from sdebf_jax.model.model import Model
from sdebf_jax.studies import filtering, limit
from sdebf_jax.studies.candidates import Candidates
from sdebf_jax.studies.checkpoint import Checkpoint
from sdebf_jax.studies.folder import Folder, read_state
from sdebf_jax.studies.identity import describe
from sdebf_jax.studies.limit import kl_rate
from sdebf_jax.studies.loading import load_sweep
from sdebf_jax.studies.simulate import simulate
from sdebf_jax.studies.stream import Pilot
from sdebf_jax.studies.study_file import read_study
from sdebf_jax.studies.sweep import sweep
from tests.studies.test_imperfect_sweeps import law, reverting

slow = pytest.mark.slow

THINNED, LINE = Design(400, 2.0, x0=2.0, observe_every=100), Truth("linear", [0.5, -1.0])
EXACT = Model("linear", transition="exact", prior="normal:0,1; intercept=fixed:1", name="exact")
STUDY = {"n": [2, 40], "replicates": 2, "delta_paths": 1024}


def model_law(b0, b1, level=0.0, error=0.0, *, x0, dt, count, exact=True):
    """Mean and covariance of the readings after a known start, with sigma = 1."""
    h = math.expm1(b1 * dt) / b1 if exact else dt  # an Euler step that has the exact moments
    sigma = math.sqrt(math.expm1(2 * b1 * dt) / (2 * b1) / h) if exact else 1.0
    mean, covariance = law(h * np.arange(count + 1), x0, sigma, b0, b1, [level * b1], 1, error)
    return mean[1:], covariance[1:, 1:]


def divergence(truth, model):
    (mean, covariance), (other, spread) = truth, model
    ratio, gap = np.linalg.solve(spread, covariance[1:, 1:]), mean[1:] - other
    square = gap @ np.linalg.solve(spread, gap)
    return (np.trace(ratio) - len(gap) - np.linalg.slogdet(ratio)[1] + square) / 2


def least(truth, start, bounds=None, **fixed):
    """Delta and the closest parameters of `model_law`."""
    found = optimize.minimize(
        lambda x: divergence(truth, model_law(*x, **fixed)), start, bounds=bounds, tol=1e-12
    )
    return found.fun, found.x


def assert_closest(found, expected, most=0.03):
    values, errors = (
        np.append(one.beta, list(one.allowances.values()))
        for one in (found.closest, found.closest_error)
    )
    assert (np.abs(values - expected) <= 4 * errors + 1e-6).all() and errors.max() < most


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    out = tmp_path_factory.mktemp("allowances")
    return sweep(THINNED, LINE, [EXACT], **STUDY, out=out), out


def test_log_in_is_the_integral_over_the_truths_density(stored):
    (found,) = stored[0].models
    mean, covariance = law(np.linspace(0, 2, 401), 2.0, 1.0, 0.5, -1.0, [], 100)
    b0, b1 = np.meshgrid(np.arange(-5, 5, 0.02), np.arange(-5.01, 4, 0.02))
    h, variance = np.expm1(b1 / 2) / b1, np.expm1(b1) / (2 * b1)
    for replicate, j in np.ndindex(found.log_in.shape):
        y = simulate(THINNED, LINE, found.n[j], seed=0, replicate=replicate).state.reshape(-1, 5)
        logs = stats.norm.logpdf(b0) + stats.norm.logpdf(b1) + 2 * math.log(0.02)
        for x, dx in zip(y[:, :-1].ravel(), np.diff(y).ravel(), strict=True):
            logs -= ((dx - h * (b0 + b1 * x)) ** 2 / variance + np.log(2 * np.pi * variance)) / 2
        true = stats.multivariate_normal(mean[1:], covariance[1:, 1:]).logpdf(y[:, 1:]).sum()
        error = found.error[replicate, j]
        assert abs(found.log_in[replicate, j] - special.logsumexp(logs) + true) < 4 * error < 0.3
    assert found.reliable.all()


def test_exact_transitions_find_the_true_rate(stored):
    found = stored[0]["exact"].limit
    assert (found.delta, found.dimension, found.regular, found.paths) == (0, 2, True, 1024)
    assert 0 < found.delta_error < 0.01
    assert_closest(found, [0.5, -1.0], 0.06)


def test_a_delta_is_saved_even_if_no_sum_has_changed(tmp_path):
    truth, models = Truth("zero"), (Model("zero"),)
    candidates = Candidates.on_pilot((), (), Pilot(np.zeros(2), np.zeros(0), np.ones(0)))
    folder = Folder(tmp_path, describe(Design(), truth, models, 0), None)
    folder.claim({}, b"", checkpoint := Checkpoint(candidates))
    checkpoint.closest["of model 0"] = "{}"
    folder.save(checkpoint)
    folder.close()
    assert Checkpoint.from_bytes(read_state(tmp_path), candidates).closest == {"of model 0": "{}"}


def test_a_folder_resumes_and_loads_without_the_filter(stored, monkeypatch):
    (first,), out = stored[0].models, stored[1]
    monkeypatch.setattr(filtering.Filtering, "evidence", None)
    monkeypatch.setattr(limit, "on_sample", None)
    results = [sweep(THINNED, LINE, [EXACT], **STUDY, out=out), load_sweep(out)]
    (out / "summary.json").unlink()
    for (again,) in (result.models for result in (*results, load_sweep(out))):
        assert np.array_equal(again.log_in, first.log_in)
        assert again.delta_error == pytest.approx(first.delta_error, rel=1e-9)
        assert again.limit.closest.beta == pytest.approx(first.limit.closest.beta, rel=1e-9)


def test_an_evidence_does_not_depend_on_the_others(stored):
    alone = sweep(THINNED, LINE, [EXACT], **STUDY | {"n": [40], "replicates": 1})
    assert alone[0].log_in[0, 0] == pytest.approx(stored[0][0].log_in[0, 1], abs=1e-9)


@pytest.mark.parametrize("size", [{"n": [10**7]}, {"delta_paths": 10**7}])
def test_a_data_set_beyond_the_memory_limit_is_refused_at_once(size, tmp_path):
    with pytest.raises(ValueError, match=r"limit of 2 GiB holds [\d,]+ .* is 10,000,000"):
        sweep(THINNED, LINE, [EXACT], **STUDY | size, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def read(tmp_path, keys):
    text = f'[covariates.z]\n[truth]\ndrift = "zero"\n[[models]]\n{keys}'
    (path := tmp_path / "study.toml").write_text(text)
    return read_study(path).models[0]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ('random = "level=0.5, z"', {"random": {"level": 0.5, "z": None}}),
        ('random = { level = 0.5, z = "auto" }', {"random": {"level": 0.5, "z": None}}),
        ('random = ["rate"]\nstart = "free"', {"random": "rate", "start": "free"}),
        ('measurement_error = "auto"', {"measurement_error": "auto"}),
        ('transition = "exact"\ndraws = 99', {"transition": "exact", "draws": 99}),
    ],
)
def test_a_study_file_gives_allowances(tmp_path, keys, expected):
    assert read(tmp_path, keys) == Model(**expected)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('random = "levle"', "random effect named 'levle'.*'level'"),
        ("random = 0.5", r"models\[0\].random: Give names"),
        ("random = { level = -1 }", r"models\[0\].random: .* 0 or more"),
        ("measurement_error = true", r"models\[0\].measurement_error: .* 0 or more"),
        ('transition = "milstein"', r"models\[0\]: Unknown transition"),
    ],
)
def test_a_mistake_in_an_allowance_is_named(tmp_path, keys, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, keys)


@slow
def test_euler_steps_tend_to_another_rate_than_exact_ones():
    euler, exact = kl_rate(THINNED, LINE, "linear"), kl_rate(THINNED, LINE, EXACT)
    assert euler.closest.beta[1] == pytest.approx(math.expm1(-0.5) / 0.5, rel=0.003)
    assert euler.delta > 0.1 and exact.delta == 0 and exact.delta_error < 1e-4
    assert_closest(exact, [0.5, -1.0], 0.01)


@slow
@pytest.mark.parametrize(
    ("allowances", "start", "bounds"),
    [
        ({}, [0, -1], None),
        ({"random": "level"}, [0, -1, 1], None),
        ({"prior": "uniform:-0.6,0.1; intercept=fixed:1"}, [0, -0.5], [(-0.6, 0.1)] * 2),
        ({"prior": "b0=fixed:1; intercept=fixed:1", "random": "level"}, [1, -1, 1], [(1, 1)]),
    ],
)
def test_delta_of_a_wrong_model_is_the_least_within_its_prior(allowances, start, bounds):
    design, truth, readings = reverting(3, 0.0, 0.8)
    bounds = bounds and bounds + [(None, None)] * (len(start) - len(bounds))
    delta, theta = least(readings, start, bounds, x0=1.0, dt=0.75, count=4)
    found = kl_rate(design, truth, Model(transition="exact", **allowances), paths=20_000)
    assert abs(found.delta - delta) < 4 * found.delta_error < 0.02
    assert_closest(found, np.append(theta[:2], np.abs(theta[2:])))


@slow
def test_the_errors_of_a_wrong_model_are_calibrated():
    design, truth, readings = reverting(3, 0.0, 2.0)
    delta, beta = least(readings, [0, -1], x0=1.0, dt=0.75, count=4)
    found = [kl_rate(design, truth, EXACT, seed=seed, paths=1024) for seed in range(40)]
    misses = np.array([np.append(one.delta - delta, one.closest.beta - beta) for one in found])
    z = misses / [np.append(one.delta_error, one.closest_error.beta) for one in found]
    assert (np.abs(z.mean(axis=0)) < 0.6).all() and (np.abs(z.std(axis=0) - 1) < 0.35).all()


@slow
def test_a_free_start_is_conditional_on_the_first_reading_and_can_hold_the_truth():
    design, truth, _ = reverting(1, 0.5, 0.8)
    allowed = {"random": "level", "measurement_error": "auto"}
    models = [Model(**allowed, start=start, name=start) for start in ("free", "first")]
    result = sweep(design, truth, models, n=[100, 1000], replicates=4, delta_paths=8192)
    free, first = result.models
    assert free.delta == 0 and free.delta_error < 0.002 and not free.limit.regular
    assert_closest(free.limit, [0.5, -1, 0.5, 0.8], 0.05)
    assert (free.log_in > -25).all() and (free.log_in < 0).all()
    assert abs(first.rates.limit.value + first.delta) < 0.02 < first.delta


@slow
def test_the_default_prior_is_the_same_for_every_data_set():
    truth, model = Truth("constant", [0.3]), Model("constant", random="rate")
    framed = filtering.Filtering(Design(4), truth, model, 0)
    laws = [framed.framed.scorer(framed.data_set(r, 5)[0], 0).laws.scale for r in range(2)]
    assert np.array_equal(*laws)


@slow
def test_a_timed_drift_with_covariates_holds_its_truth(tmp_path):
    design = Design(10, 2.0, covariates={"z": CovariateSDE(z0=1.0)})
    truth = Truth("b0 * sin(3 * t) + b1 * x", [2.0, -1.0], xi={"z": 0.5})
    model = Model(truth.drift, ["z"], name="timed")
    options = {"n": [30, 300], "replicates": 3, "delta_paths": 1024, "step_check": True}
    (found,) = sweep(design, truth, [model], **options, out=tmp_path).models
    assert found.delta == 0 and found.limit.dimension == 3 and (np.abs(found.log_in) < 15).all()
    assert abs(found.limit.step_check.change) < 4 * found.limit.step_check.error + 0.005
    assert abs(found.limit.closest.xi["z"] - 0.5) < 4 * found.limit.closest_error.xi["z"] < 0.15
    assert_closest(found.limit, [2.0, -1.0], 0.08)


@slow
def test_exact_transitions_follow_the_diffusions_shape():
    design = dataclasses.replace(THINNED, diffusion="sqrt", sigma=[0.2, 0.4])
    found = kl_rate(design, LINE, Model(transition="exact"), paths=4096)
    assert_closest(found, [0.5, -1.0], 0.02)


@slow
def test_a_grid_takes_a_further_model_with_allowances(tmp_path):
    options = STUDY | {"grid": {"design.observe_every": [100, 200]}, "out": tmp_path}
    before = sweep(THINNED, LINE, ["linear"], **options)
    after = sweep(THINNED, LINE, ["linear", EXACT], **options)
    for old, new in zip(before.cells, load_sweep(tmp_path).cells, strict=True):
        assert np.array_equal(old[0].log_in, new[0].log_in) and new.best.name == "exact"
    assert len(after.to_frame()) == 2 * 2 * 2 * 2


@slow
def test_only_a_shared_law_makes_the_bayes_factor_consistent():
    result = read_study("random_effects").run(n=[30, 300], replicates=8)
    readings = law(np.linspace(0, 4, 21), 0.0, 1.0, 0.5, -1.0, [0.8])
    euler = {"x0": 0.0, "dt": 0.2, "count": 20, "exact": False}
    deltas = (
        0,
        divergence(readings, model_law(0, -1, 10, **euler)),
        least(readings, [0, -1], **euler)[0],
    )
    for model, delta in zip(result.models, deltas, strict=True):
        assert abs(model.delta - delta) < 4 * model.delta_error < 0.05
    assert (result.log_bn("shared law", "one level")[:, -1] > 5).all()
    assert (result.log_bn("one level", "independent levels")[:, -1] > 100).all()
