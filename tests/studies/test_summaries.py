"""A sweep's summaries, on values whose law is known."""

import dataclasses
import types

import numpy as np
import pytest
from scipy import optimize, stats

from sdebf_jax.cli.output import emit
from sdebf_jax.notices import Notice
from sdebf_jax.studies.grid_result import GridSweep
from sdebf_jax.studies.limit import Coefficients, Limit
from sdebf_jax.studies.result import Sweep, Trajectories


def model(name, n, log_in, delta=0.0, d=1, reliable=True):
    none = Coefficients({}, {}, np.zeros(0))
    limit = Limit(name, delta, 0.0, none, none, d, True, 32, None, (), np.full(32, delta))
    reliable = np.broadcast_to(reliable, log_in.shape)
    return Trajectories(n, log_in, 0 * log_in, reliable, np.full(log_in.shape, "exact"), limit)


def result(*models):
    return Sweep(models[0].n, models, 0, np.zeros(models[0].log_in.shape, int), ())


def constant_against_zero(rng, drift, n, replicates):
    """dX = drift dt + dW to T = 1, with the prior N(0, 1)."""
    steps = np.diff(n, prepend=0)
    u = np.cumsum(rng.normal(drift * steps, np.sqrt(steps), (replicates, len(n))), axis=1)
    truth = drift * u - drift**2 * n / 2
    evidence = u**2 / (2 * (1 + n)) - np.log(1 + n) / 2
    return result(model("constant", n, evidence - truth), model("zero", n, -truth, drift**2 / 2, 0))


def exact_n_needed(drift):
    def chance(n):
        least = np.sqrt((1 + n) * np.log(100**2 * (1 + n)))
        return stats.norm.sf(least, drift * n, np.sqrt(n)) - 0.8

    return optimize.brentq(chance, 1, 1e9)


@pytest.mark.parametrize(("drift", "replicates"), [(0.05, 20), (0.05, 200), (0.01, 40), (0.3, 20)])
def test_the_extrapolated_n_needed_holds_the_answer_and_is_useful(drift, replicates):
    rng, n, exact = np.random.default_rng(0), np.array([10, 30, 100]), exact_n_needed(drift)
    runs = (constant_against_zero(rng, drift, n, replicates) for _ in range(200))
    value, low, high = np.array([run.n_needed("constant", "zero") for run in runs]).T
    assert np.mean((low <= exact) & (exact <= high)) >= 0.9
    assert np.quantile(high, 0.95) < 2 * exact and np.median(value) == pytest.approx(exact, 0.1)


def test_no_rate_rests_on_unreliable_values():
    n, noise = np.array([10, 30, 100, 300, 1000]), np.random.default_rng(0).normal(size=(20, 5))
    sound = np.tile(n <= 100, (20, 1))
    sound[:3, 3], sound[0, 2] = True, False
    log_in = np.where(sound, -1.5 * np.log(n) + noise / 100, -n)
    found = result(model("a", n, log_in, d=3, reliable=sound), model("b", n, noise - n, 1.0))
    assert found["a"].rates.log_n_coefficient.value == pytest.approx(-1.5, abs=0.01)
    assert found["a"].rates.limit.value == pytest.approx(0, abs=1e-3)
    assert found.compare("a", "b").limit.value == pytest.approx(1, abs=0.02)
    assert np.isnan(found.choices()["a"].value[3:]).all()
    assert "a: 38 of 100 values are UNRELIABLE, and the rest reach n = 100" in str(found)
    assert "unreliable, and in no rate" in [
        t.get_text() for t in found.plot().legends[0].get_texts()
    ]
    nothing = result(model("a", n, log_in, 1.0, reliable=False), found["b"])
    assert np.isnan([*nothing["a"].rates.exponent, *nothing.n_needed("a", "b")]).all()


def test_a_tie_goes_to_the_model_that_wins():
    n, values = np.array([10, 100]), np.random.default_rng(0).normal(size=(5, 2))
    assert result(model("wide", n, values - 2), model("narrow", n, values)).best.name == "narrow"


def test_one_n_gives_no_limit():
    found = constant_against_zero(np.random.default_rng(0), 1.0, np.array([50]), 9)
    assert np.isnan([*found["zero"].rates.limit, *found.compare(0, 1).limit]).all()
    assert "One n gives no limit" in str(found)


def test_a_grid_names_the_gpu_that_simulated_any_cell():
    one = constant_against_zero(np.random.default_rng(0), 1.0, np.array([50]), 9)
    cells = [
        dataclasses.replace(one, at={"design.sigma": i}, device=device, kernel=kernel)
        for i, (device, kernel) in enumerate([("cpu", "native"), ("H100", "fused")])
    ]
    assert str(GridSweep(tuple(cells))).count("Simulated on") == 1
    assert "Simulated on H100, by the fused kernel." in str(GridSweep(tuple(cells)))


def test_a_warning_cannot_steer_the_terminal(capsys):
    emit(types.SimpleNamespace(warnings=[Notice("code", "a\x1b[2Jb")]), as_json=False)
    assert capsys.readouterr().err == "warning [code]: a\\x1b[2Jb\n"
