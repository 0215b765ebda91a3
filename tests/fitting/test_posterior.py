import dataclasses
import json
import sys
import types

import numpy as np
import oracles
import pytest
from scipy import stats

import sdebf_jax as sb
from sdebf_jax import priors
from sdebf_jax.checks.sensitivity import sensitivity
from sdebf_jax.fitting.bands import Band
from sdebf_jax.fitting.posterior import averaged

KNOWN_INTERCEPT = priors.each(intercept=priors.fixed(1))
KNOWN_BETA = priors.each(beta=priors.fixed(1))


@pytest.fixture(scope="module")
def data():
    paths = oracles.paths(0, 20, [1.0, 0.3], np.ones_like)
    return paths._replace(x=paths.x + 2, z=2 * paths.z + 1)


def conjugate(u, V, sd=1.0):
    """Mean, covariance and log evidence of a linear model with N(0, sd^2) coefficients."""
    covariance = np.linalg.inv(V + np.eye(len(u)) / sd**2)
    return covariance @ u, covariance, oracles.log_gaussian_mean(u, V, 0.0, sd)


def in_xi(data, size=2, sd=1.0):
    u, V = data.statistics(1)
    return conjugate(u[:size, 0], V[:size, 0, :size, 0], sd)


@pytest.fixture(scope="module")
def linear(data):
    u, V = data.statistics(2)
    found = sb.posterior(data.panel(), sb.Model("linear", prior=KNOWN_INTERCEPT))
    return found, *conjugate(u[0], V[0, :, 0])[:2]


@pytest.fixture(scope="module")
def ranking(data):
    return sb.select(data.panel(), "z0", "constant", prior=KNOWN_BETA)


def test_beta_and_the_curve_match_the_conjugate_posterior(linear):
    found, mean, covariance = linear
    assert found.reliable and found.ess > 1000
    for row, centre, variance in zip(found.intervals(), mean, np.diag(covariance), strict=False):
        assert abs(row.median - centre) < 4 * row.error < 0.2 * np.sqrt(variance)
    psi = np.array([[1, -1], [1, 2.5], [1, 6]])
    sd, band = np.sqrt(np.diag(psi @ covariance @ psi.T)), found.drift_curve(psi[:, 1], level=0.9)
    np.testing.assert_allclose((band.high - psi @ mean) / sd, 1.645, atol=0.15)
    np.testing.assert_allclose((band.low - psi @ mean) / sd, -1.645, atol=0.15)


def test_paths_carry_both_the_noise_and_the_doubt_about_the_drift(linear):
    found, mean, covariance = linear
    prediction = found.predict([5, 6, 7], x0=1.0, paths=4000)
    rng = np.random.default_rng(1)
    (b0, b1), x = rng.multivariate_normal(mean, covariance, 20000).T, np.ones(20000)
    for _ in range(80):
        x = x + (b0 + b1 * x) / 40 + rng.standard_normal(len(x)) / np.sqrt(40)
    assert (prediction.paths[:, 0] == 1).all() and not prediction.warnings
    assert stats.ks_2samp(prediction.paths[:, 2], x).pvalue > 0.001


def test_a_path_that_explodes_is_counted_and_widens_the_band():
    panel = sb.Panel.from_arrays([0, 1, 2], [1, 2, 6], sigma=0.1)
    prediction = sb.posterior(panel, sb.Model("b0*x**2")).predict([0, 1, 30], x0=1, paths=10)
    assert prediction.exploded == 10 and prediction.warnings[0].code == "exploded"
    assert prediction.band().median[1] == pytest.approx(2, abs=0.2)
    values = np.append(np.arange(90.0), np.full(10, np.nan))[:, None]
    assert Band.of(np.zeros(1), values, 0.95).high == np.inf
    assert Band.of(np.zeros(1), values, 0.5).low == 14


def test_the_average_mixes_the_models_by_their_evidence(data, ranking):
    (mean, covariance, with_z), (alone, variance, without) = in_xi(data), in_xi(data, 1)
    chance, found = 1 / (1 + np.exp(without - with_z)), averaged(ranking)
    assert 0.02 < chance < 0.98 and found.coverage == pytest.approx(1)
    ratio = found.draws["xi:z0"]
    assert np.mean(ratio != 0) == pytest.approx(chance, abs=1e-3)
    xi = np.random.default_rng(0).multivariate_normal(mean, covariance, 20000)
    assert stats.ks_2samp(ratio[ratio != 0], xi[:, 1] / xi[:, 0]).pvalue > 0.001
    effect, relative = found.draws["effect:z0"], xi[:, 1] / (xi @ data.flat()[3].mean(axis=1))
    assert stats.ks_2samp(effect[effect != 0], relative).pvalue > 0.001

    at, band = np.array([1, 4.0]), found.drift_curve(0, {"z0": 4})
    laws = stats.norm([at @ mean, alone[0]], np.sqrt([at @ covariance @ at, variance[0, 0]]))
    levels = [laws.cdf(end[0]) @ [chance, 1 - chance] for end in (band.low, band.median, band.high)]
    np.testing.assert_allclose(levels, [0.025, 0.5, 0.975], atol=0.02)
    json.dumps(found.to_dict(), allow_nan=False)


def test_a_partial_average_says_how_much_it_covers(ranking):
    found = averaged(ranking, models=1)
    assert found.coverage == pytest.approx(ranking.models[0].probability)
    assert ("low_coverage" in {notice.code for notice in found.warnings}) == (found.coverage < 0.9)


def test_categories_and_transforms_are_given_as_the_data_hold_them():
    group, dose = np.resize(["a", "b", "c"], 300), np.resize([1.0, np.e], 300)
    speed = 1 + (group == "b") + 2 * np.log(dose)
    panel = sb.Panel.from_arrays(
        [0, 1],
        np.column_stack([0 * speed, speed]),
        covariates={"group": group, "dose": dose},
        sigma=0.01,
    )
    model = sb.Model("constant", "group", shifts="dose", transforms={"dose": np.log})
    found = sb.posterior(panel, model)
    band = found.drift_curve([0, 0], {"group": ["a", "b"], "dose": np.e**2})
    np.testing.assert_allclose(band.median, [5, 6], atol=0.01)
    path = found.predict([0, 2, 3], 0, {"group": ["b", "c", "a"], "dose": 1}, paths=10, sigma=0)
    np.testing.assert_allclose(path.band().median, [0, 4, 5], atol=0.02)
    with pytest.raises(ValueError, match="no level named 'd'"):
        found.drift_curve(0, {"group": "d"})


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_arviz_reads_the_draws(linear):
    import arviz

    found, mean, covariance = linear
    summary = arviz.summary(found.to_arviz(), kind="stats", round_to="none")
    assert float(summary.loc["b1", "mean"]) == pytest.approx(
        mean[1], abs=0.1 * covariance[1, 1] ** 0.5
    )


def test_arviz_1_gets_names_that_its_tree_can_hold(linear, monkeypatch):
    import xarray

    def from_dict(groups):  # as ArviZ 1 builds its result
        variables = {name: (("chain", "draw"), a) for name, a in groups["posterior"].items()}
        return xarray.DataTree.from_dict({"posterior": xarray.Dataset(variables)})

    newer = types.SimpleNamespace(__version__="1.0.0", from_dict=from_dict)
    monkeypatch.setitem(sys.modules, "arviz", newer)
    draws = {"effect:wind m/s": np.ones(3), "xi:a/b": np.full(3, 2.0), "xi:a_b": np.full(3, 3.0)}
    tree = dataclasses.replace(linear[0], draws=draws).to_arviz()
    means = {name: float(values.mean()) for name, values in tree["posterior"].data_vars.items()}
    assert means == {"effect:wind m_s": 1, "xi:a_b_": 2, "xi:a_b": 3}


def test_time_as_a_covariate_advances_unless_it_is_given():
    """The drift is 1 + 2 t^2, whose Euler sums have a closed form."""
    time = np.linspace(3, 5, 21)
    x = np.append(0, np.cumsum((1 + 2 * time[:-1] ** 2) * 0.1))
    panel = sb.Panel.from_arrays(time, x, covariates={"age": time}, sigma=1e-4)
    found = sb.posterior(panel, sb.Model("constant", "age", transforms={"age": np.square}))
    path = found.predict([3, 4, 5], 0, paths=10, sigma=0).band().median
    np.testing.assert_allclose(path, x[[0, 10, 20]], atol=1e-3)
    held = found.predict([3, 4, 5], 0, {"age": 3}, paths=10, sigma=0).band().median
    np.testing.assert_allclose(held, [0, 19, 38], atol=2e-3)


def test_sensitivity_follows_the_closed_form(data, ranking):
    found = sensitivity(ranking)
    odds = np.array([in_xi(data, 2, sd)[2] - in_xi(data, 1, sd)[2] for sd in found.factors])
    np.testing.assert_allclose(found.inclusion["z0"], 1 / (1 + np.exp(-odds)), atol=1e-3)
    assert found.best == ["constant [z0]" if value > 0 else "constant" for value in odds]
    assert found.stable == (len(set(odds > 0)) == 1) == (not found.warnings)
    assert found.to_frame().loc[("term", "z0"), 4.0] == found.inclusion["z0"][-1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda found: found.intervals(95), "between 0 and 1"),
        (lambda found: found.drift_curve([np.nan]), "finite"),
        (lambda found: found.drift_curve(covariates={"rain": 1}), "no covariate named"),
        (lambda found: found.predict([1, 0], 0), "increasing"),
        (lambda found: found.predict([0, 1e9], 0), "unit of time"),
        (lambda found: found.predict([0, 1], 0, paths=0), "whole number"),
    ],
)
def test_bad_arguments_are_refused(linear, call, message):
    with pytest.raises(ValueError, match=message):
        call(linear[0])
