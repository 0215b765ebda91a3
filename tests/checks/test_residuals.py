"""The table of residuals, against least squares in NumPy."""

import numpy as np
import pytest
from checks.paths import euler, panel

import sdebf_jax as sb
from sdebf_jax.inference import maximum, residuals


def gappy():
    """Uneven times, a missing state and a missing covariate. `a` is 0 or 1."""
    data = euler(0, 12, 200, effect=2, level=6.0, x0=5.0)
    data["time"] = data["time"] ** 1.1
    data["covariates"]["a"] = (data["covariates"]["a"] > 0) * 1.0
    data["state"][2, 50] = data["covariates"]["a"][5, 7] = np.nan
    return sb.Panel.from_arrays(**data, id=list("abcdefghijkl"))


def increments_of(panel):
    table = panel.to_frame()
    table[["dx", "dt"]] = -table.groupby("id")[["x", "time"]].diff(-1)
    return table.dropna()


@pytest.mark.parametrize(("diffusion", "power"), [("constant", 0), ("sqrt", 0.5)])
def test_residuals_are_those_of_weighted_least_squares(diffusion, power, monkeypatch):
    monkeypatch.setattr(residuals, "ELEMENTS", 5000)  # several pieces
    table = increments_of(data := gappy())
    design, unit = np.column_stack([table.x**0, table.a]), table.x**power * np.sqrt(table.dt)
    weighted = design * (table.dt / unit).to_numpy()[:, None]
    drift = design @ np.linalg.lstsq(weighted, table.dx / unit)[0]
    scale = np.sqrt(np.mean(((table.dx - drift * table.dt) / unit) ** 2))

    fit = sb.fit(data, sb.Model("constant", ["a"], diffusion=diffusion, plain=True))
    ranking = sb.select(data, drifts="constant", always=["a"], diffusion=diffusion, plain=True)
    for found in (fit.residuals(), ranking.residuals()):
        assert list(found) == ["id", "time", "state", "dt", "drift", "sigma", "residual"]
        assert list(found.index) == list(table.index) and list(found.id) == list(table.id)
        np.testing.assert_allclose(found[["time", "state", "dt"]], table[["time", "x", "dt"]])
        np.testing.assert_allclose(found.drift, drift, rtol=1e-8)
        np.testing.assert_allclose(found.sigma, scale * table.x**power, rtol=1e-8)
        expected = (table.dx - drift * table.dt) / (scale * unit)
        np.testing.assert_allclose(found.residual, expected, atol=1e-8)


def test_a_rankings_residuals_are_its_best_models_and_a_fits_follow_its_estimates():
    data = panel(0, 12, 200, effect=2)
    ranking, table = sb.select(data, ["a", "b"], plain=True), increments_of(data)
    assert ranking.best.covariates == ("a",)
    fit = sb.fit(ranking.prepared, ranking.best)
    drift = (1 + fit.xi["a"] * table.a) * (fit.beta[0] + fit.beta[1] * table.x)
    for result in (fit, ranking):
        np.testing.assert_allclose(result.residuals().drift, drift, atol=1e-8)


def test_a_ranking_fits_each_model_once(monkeypatch):
    fitted, fit_model = [], maximum.fit_model

    def counting(summary, subset, *options):
        fitted.append(subset.multipliers.sum())
        return fit_model(summary, subset, *options)

    monkeypatch.setattr(maximum, "fit_model", counting)
    ranking = sb.select(panel(0, 12, 200, effect=2), ["a", "b"], plain=True)
    repr(ranking), ranking.residuals(), sb.fit(ranking.prepared, ranking.best)
    assert fitted == [2, 1]  # the largest for sigma and the checks, and then the best
