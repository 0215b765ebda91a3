"""Posteriors and predictions of models with allowances, against closed forms."""

import dataclasses
import math

import numpy as np
import pytest
from scipy import integrate

import sdebf_jax as sb

PATHS = 20_000
MODEL = sb.Model("linear", ["z"], shifts=["dose"])


@pytest.fixture(scope="module")
def found(mixed_fit):
    return sb.posterior(mixed_fit.prepared, MODEL)


def at_one_draw(posterior, **nuisance):
    """The posterior as if its first draw were known, with some parameters replaced."""
    (part,) = posterior._drifts
    theta = part.thetas[:1].copy()
    for name, value in nuisance.items():
        theta[:, getattr(part.family.at.nuisance, name)] = value
    return dataclasses.replace(posterior, _drifts=(part._replace(thetas=theta),)), theta[0]


def assert_normal(paths, mean, variance):
    assert np.all(np.abs(paths.mean(axis=0) - mean) < 4 * np.sqrt(variance / len(paths)))
    assert paths.var(axis=0) == pytest.approx(variance, rel=4 * math.sqrt(2 / len(paths)))


def test_intervals_hold_the_truth(found, mixed_panel):
    intervals = {row.name: row for row in found.intervals(0.99)}
    truth = {"rate": 1, "sigma": 0.8, "measurement_error": 0.2, "sd:level": 0.6, "level:dose": 1}
    truth |= {"effect:z": 0, "level": 2 + mixed_panel.covariates["dose"].mean()}
    for name, value in truth.items():
        assert intervals[name].low < value < intervals[name].high, name
    assert found.reliable and len(found) == 4000 and found.ess > 200
    assert "measurement_error" in str(found)


def test_drift_curve_is_that_of_the_draws(found, mixed_panel):
    draws, x = found.draws, np.array([-1.0, 4.0])
    expected = draws["rate"][:, None] * (draws["level"][:, None] - x[None])
    assert found.drift_curve(x).median == pytest.approx(np.median(expected, axis=0))
    b = draws["b0"][:, None] + draws["b1"][:, None] * x[None]
    added = draws["shift:intercept"] + 1.5 * draws["shift:dose"]
    expected = (1 - 2 * draws["xi:z"][:, None]) * b + added[:, None]
    band = found.drift_curve(x, {"dose": 1.5, "z": -2})
    assert band.high == pytest.approx(np.quantile(expected, 0.975, axis=0))


@pytest.mark.parametrize("with_error", [True, False])
def test_paths_are_ornstein_uhlenbeck_about_a_level_given_the_start(found, with_error):
    start = np.array([0.5, 0, 0])
    given = {"variance": 0.49, "error": 0.09, "level_variance": 0.25, "link": 0.4, "start": start}
    known, _ = at_one_draw(found, spreads=0, start_variance=1.3, **given)
    times, x0 = np.array([3, 3.01, 3.7, 40]), -2.0
    at_zero, at_one = known.drift_curve([0, 1], {"dose": 1}).median
    rate = at_zero - at_one
    level, kept = (at_zero + 0.4 * (x0 - 0.5)) / rate, np.exp(-rate * (times[1:] - 3))
    variance = 0.49 * (1 - kept**2) / (2 * rate) + 0.25 * ((1 - kept) / rate) ** 2
    paths = known.predict(times, x0, {"dose": 1}, paths=PATHS, measurement_error=with_error).paths
    assert (paths[:, 0] == x0).all()
    assert_normal(paths[:, 1:], level + kept * (x0 - level), variance + 0.09 * with_error)


def test_each_path_has_its_own_rate_and_sigma(found):
    names = [spread.name for spread in found._drifts[0].family.spreads]
    spreads = [{"rate": 0.04, "sigma": 0.09}.get(name, 0) for name in names]
    known, _ = at_one_draw(found, spreads=spreads, variance=1, error=0, level_variance=0, link=0)
    times, drift = [0, 1e-6, 2e-6, 3e-6], known.drift_curve(9.0).median[0]
    speeds = (known.predict(times, 9, paths=PATHS, sigma=0).paths[:, 1] - 9) / 1e-6
    b = drift - known._drifts[0].thetas[0, known._drifts[0].family.at.shifts[0]]
    assert_normal(speeds, drift, (0.2 * b) ** 2)
    # log |dX| has the variance of log sigma, which two steps of one individual share.
    logs = np.log(np.abs(np.diff(known.predict(times, 9, paths=PATHS).paths)))
    assert np.cov(logs.T)[0, 1] == pytest.approx(0.09, abs=4 * 1.33 / math.sqrt(PATHS))


def test_an_average_has_zeros_for_the_terms_that_a_model_lacks(mixed_ranking):
    average = mixed_ranking.posterior()
    lacking = sum(share for model, share in average.models if "dose" not in model.covariates)
    rows = {row.name: row for row in average.intervals()}
    assert len(average.models) > 1 and rows["effect:dose"].zero == pytest.approx(lacking)
    assert rows["level:dose"].low < 1 < rows["level:dose"].high
    assert average.predict([0, 1, 2, 3], 0.0).band().median[-1] > 1


@pytest.mark.slow
def test_an_average_over_drifts_keeps_the_likeliest_ones_rate(mixed_panel):
    ranking = sb.select(mixed_panel, [], ["linear", "poly:2"], always="shift:dose", draws=512)
    average = ranking.posterior()
    shares = {model.drift.name: share for model, share in average.models}
    assert shares["linear"] > shares["poly:2"] > 0
    assert np.isnan(average.draws["rate"]).mean() == pytest.approx(shares["poly:2"])
    assert np.isfinite(average.draws["sigma"]).all() and "b0" not in average.draws
    assert "likeliest_drift" in [notice.code for notice in average.warnings]
    assert np.isfinite(average.to_frame().to_numpy()).all()
    assert np.isfinite(average.predict([0, 1], 2.0).band().median).all()


@pytest.mark.slow
def test_a_timed_curved_drift_is_followed_between_distant_times(mixed_panel):
    prior = sb.priors.each(xi=sb.priors.fixed(1), beta=["normal:2,0.01", "normal:0.3,0.01"])
    model = sb.Model("b0*sin(3*t) - b1*x**3", prior=prior, diffusion=3.0, transition="exact")
    known, theta = at_one_draw(sb.posterior(mixed_panel, model, draws=100))
    b0, b1 = theta[known._drifts[0].family.at.beta]
    assert known.drift_curve(2.0, time=0.5).median == pytest.approx(b0 * np.sin(1.5) - 8 * b1)
    times = [1, 1.1, 3, 8]
    expected = integrate.solve_ivp(
        lambda t, x: b0 * np.sin(3 * t) - b1 * x**3, (1, 8), [6.0], t_eval=times, rtol=1e-9
    )
    path = known.predict(times, 6.0, paths=1, sigma=0).paths[0]
    assert path == pytest.approx(expected.y[0], abs=0.005)


@pytest.mark.slow
def test_sigma_follows_the_state_and_the_covariates(mixed_panel):
    frame = mixed_panel.to_frame()
    x, dose = (frame[name].to_numpy().reshape(30, 12) for name in (frame.columns[2], "dose"))
    times = mixed_panel.time.reshape(30, 12)
    panel = sb.Panel.from_arrays(times, np.exp(x / 3), covariates={"dose": dose})
    options = {"diffusion": "proportional", "sigma_covariates": "dose", "random": "none"}
    found = sb.posterior(panel, sb.Model("zero", measurement_error="none", **options), draws=1)
    sigma = found.draws["sigma"] * np.exp(found.draws["sigma:dose"] * (3 - dose.mean()))
    paths = found.predict([0, 4], 2.0, {"dose": 3}, paths=PATHS).paths[:, 1]
    assert_normal(np.log(paths), np.log(2) - 2 * sigma**2, 4 * sigma**2)
