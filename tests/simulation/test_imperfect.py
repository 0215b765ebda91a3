"""Thinned and noisy readings, random effects and correlated covariates, in kept panels."""

import numpy as np
import pandas as pd
import pytest
from simulation.test_simulate import draws, table

from sdebf_jax.model import drifts
from sdebf_jax.model.design import CovariateSDE, Design, Truth
from sdebf_jax.studies.export import write_panel
from sdebf_jax.studies.identity import describe, difference
from sdebf_jax.studies.simulate import count_rows, in_pieces, simulate
from sdebf_jax.studies.study_file import read_study

STUDY = """
seed = 5
[design]
steps = 7
horizon = 1.4
x0 = 0.3
sigma = 0.7
observe_every = 3
measurement_error = 0.1
[covariates.a]
drift = [0.3, -1.0]
[covariates.b]
correlation = { a = 0.6 }
[truth]
drift = "b0*sin(t) + b1*x"
beta = [0.5, -1.0]
xi = { a = 0.2 }
shifts = { a = 0.0 }
random = { level = 0.5, rate = 0.3, sigma = 0.2, a = 0.4, b = 0.1 }
sigma_covariates = { b = 0.25 }
"""


def effect(name, sd, n):
    return sd * draws(f"random {name}", 2, n, 1)[:, 0]


def test_a_study_with_everything_follows_a_plain_loop(tmp_path, monkeypatch):
    (tmp_path / "study.toml").write_text(STUDY)
    study, n, dt = read_study(tmp_path / "study.toml"), 6, 0.2
    monkeypatch.setattr("sdebf_jax.studies.simulate.PIECE_VALUES", 80)
    pieces = in_pieces(study.design, study.truth, n, seed=5, replicate=2)
    write_panel(pieces, count_rows(study.design, n), tmp_path / "panel.csv")

    dw, da, db = (dt**0.5 * draws(s, 2, n, 8).T for s in ("state", "covariate a", "covariate b"))
    errors = 0.1 * draws("measurement error", 2, n, 3).T
    level, sigma = effect("level", 0.5, n), 0.7 * np.exp(effect("sigma", 0.2, n))
    rate, shift = 1 + effect("xi intercept", 0.3, n), effect("shifts a", 0.4, n)
    xi_a, xi_b = 0.2 + effect("xi a", 0.4, n), effect("xi b", 0.1, n)
    x, a, b, rows = np.full(n, 0.3), np.zeros(n), np.zeros(n), []
    for j in range(7):
        if j % 3 == 0:
            rows.append(np.broadcast_arrays(np.arange(n), j * dt, x + errors[j // 3], 0.7, a, b))
        drift = (rate + xi_a * a + xi_b * b) * (0.5 * np.sin(j * dt) - (x - level)) + shift * a
        x = x + drift * dt + sigma * np.exp(0.25 * b) * dw[j]
        a, b = a + (0.3 - a) * dt + da[j], b + 0.6 * da[j] + 0.8 * db[j]
    found = pd.read_csv(tmp_path / "panel.csv")[["id", "time", "x", "sigma", "a", "b"]]
    np.testing.assert_allclose(found, np.transpose(rows, (2, 0, 1)).reshape(-1, 6), atol=1e-6)


def test_a_drift_tied_to_zero_gives_each_individual_its_own_capacity():
    design = Design(200, 40.0, x0=1.0, sigma=1e-9, observe_every=200)
    panel = simulate(
        design, Truth("logistic", [1, -0.2], random="level=0.3"), 6, seed=5, replicate=2
    )
    capacity = 5 * np.exp(effect("size", 0.3, 6))
    np.testing.assert_allclose(table(panel, panel.state)[:, -1], capacity, rtol=1e-6)


@pytest.mark.slow
def test_uneven_grids_are_thinned_like_a_panel():
    given = {
        "times": [np.arange(8.0), [0, 0.5, 0.7, 2, 3]],
        "x0": 4.0,
        "diffusion": "sqrt",
        "sigma": 0.1,
    }
    truth = Truth(drifts.function(lambda x, beta, t: beta[0] * t, 1, timed=True), 0.2)
    whole = simulate(Design(**given), truth, 5, seed=1)
    thinned = simulate(Design(**given, observe_every=2), truth, 5, seed=1)
    pd.testing.assert_frame_equal(thinned.to_frame(), whole.thin(2).to_frame())
    assert count_rows(Design(**given, observe_every=2), 5) == 18


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_correlated_processes_have_their_covariance(shared):
    steps, n = (40_000, 1) if shared else (4, 10_000)
    covariates = {
        "a": CovariateSDE((0.2, -1), z0=1, shared=shared, correlation={"c": -0.3}),
        "b": CovariateSDE((0.5, -2), sigma=2, shared=shared, correlation={"a": 0.7}),
        "c": CovariateSDE(z0=3, shared=shared),
    }
    panel = simulate(Design(steps, steps / 10, covariates=covariates), Truth("zero"), n, seed=1)
    dW = []
    for name, sde in covariates.items():
        z = table(panel, panel.covariates[name])
        assert z[0, 0] == sde.z0
        dW.append((np.diff(z) - (sde.drift[0] + sde.drift[1] * z[:, :-1]) / 10).ravel() / sde.sigma)
    second = 10 * np.inner(dW, dW) / 40_000  # each entry has a standard error under 0.0071
    np.testing.assert_allclose(second, [[1, 0.7, -0.3], [0.7, 1, 0], [-0.3, 0, 1]], atol=0.028)


def test_a_folder_tells_imperfect_studies_apart():
    def study(design=(), z=(), **truth):
        covariates = {"y": CovariateSDE(), "z": CovariateSDE(**dict(z))}
        design = Design(**dict(design), covariates=covariates)
        return describe(design, Truth("constant", 1.0, **truth), [], 0)

    studies = [
        study(),
        study({"observe_every": 2}),
        study({"measurement_error": 0.1}),
        study(z={"correlation": {"y": 0.1}}),
        study(random={"z": 0.1}),
        study(random={"z": 0.1}, shifts={"z": 0}),
        study(random={"sigma": 0.1}),
        study(sigma_covariates={"z": 0.1}),
    ]
    assert all(difference(a, b) for a in studies for b in studies if a is not b)
    assert study({"observe_every": 1, "measurement_error": 0}, random={"level": 0}) == studies[0]


def pair(first, second):
    return Design(covariates={"a": CovariateSDE(**first), "b": CovariateSDE(**second)})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Design(5, observe_every=6), "from 1 to 5"),
        (lambda: Design(times=[[0, 1, 2], [0, 1]], observe_every=2), "from 1 to 1"),
        (lambda: Design(measurement_error=-1), "0 or more"),
        (lambda: Design(measurement_error="auto"), "a finite number"),
        (lambda: Truth("zero", random="level"), "need a standard deviation"),
        (lambda: Truth("zero", random=0.5), "need a standard deviation"),
        (lambda: Truth("zero", random={"levl": 1}).spreads([]), "Did you mean 'level'"),
        (lambda: Truth("zero", sigma_covariates={"z": 1}).sigma_slopes([]), "no covariate"),
        (lambda: pair({"correlation": {"b": 1.0}}, {}), "positive definite"),
        (lambda: pair({"correlation": {"a": 0.5}}, {}), "cannot be correlated"),
        (lambda: pair({"correlation": {"b": 0.5}}, {"shared": True}), "both are shared"),
        (lambda: pair({"correlation": {"b": 0.5}}, {"correlation": {"a": 0}}), "two correlations"),
    ],
)
def test_mistakes_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
