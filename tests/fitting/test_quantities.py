"""The rate, level, half-life and sigma, against regressions on the raw increments."""

import json

import numpy as np
import oracles
import pytest
from scipy import optimize, stats

import sdebf_jax as sb
from sdebf_jax.strict_json import strict_json

DATA = oracles.paths(0, 60, [1, 0.5, 0], shifts=[0, 0.7])


def test_a_short_path_gets_the_exact_intervals_of_least_squares():
    data = oracles.paths(3, 1, [1], lambda x: 8 * (2 - x), steps=12)
    x, dx, dt, _ = data.flat()
    line, reach = stats.linregress(x, dx / dt), stats.t.ppf(0.975, 10)
    found = sb.fit(data.panel(None), sb.Model(plain=True)).quantities
    rate = -line.slope + reach * line.stderr * np.array([0, -1, 1])
    assert found["rate"] == pytest.approx(rate) and rate[1] > 0
    assert found["half_life"] == pytest.approx(np.log(2) / rate[[0, 2, 1]])

    def score(level):  # the t statistic of the drift at this state
        moved = stats.linregress(x - level, dx / dt)
        return moved.intercept / moved.intercept_stderr

    assert [score(end) for end in found["level"]] == pytest.approx([0, reach, -reach], abs=1e-6)
    squares = np.sum((dx / dt - line.intercept - line.slope * x) ** 2 * dt)
    assert found["sigma"] == pytest.approx(
        np.sqrt(squares / [12, *stats.chi2.ppf([0.975, 0.025], 10)])
    )


def test_a_rate_that_may_be_zero_bounds_neither_level_nor_half_life():
    ranking = sb.select(oracles.paths(1, 5, [0]).panel(2.0))
    found = json.loads(strict_json(ranking.to_dict()))["estimates"]
    assert found["rate"]["low"] < 0 < found["rate"]["high"]
    assert found["level"]["low"] is found["level"]["high"] is found["half_life"]["high"] is None
    assert found["sigma"] == {"value": 2, "low": 2, "high": 2} and "half_life" in str(ranking)


def test_each_covariate_moves_the_level_as_in_a_direct_regression():
    data = oracles.paths(0, 3000, [1, 0.5, 0], shifts=[0, 0.7])
    means = data.flat()[3][1:].mean(axis=1)

    def drift(x, z, t):  # in terms of the rate, the level and the level's slopes, at the means
        g = z - means[:, None]
        return t[0] * ((1 + t[4] * g[0]) * (t[1] - x) + t[2] * g[0] + t[3] * g[1])

    values, errors, _ = oracles.regression(data, drift, [1, 0.5, 0, 0.7, 0.5])
    fit = sb.fit(data.panel(), sb.Model("linear", "z0", shifts=data.names))
    for j, name in enumerate(["rate", "level", "level:z0", "level:z1"]):
        value, low, high = fit.to_dict()["estimates"][name].values()
        assert value == pytest.approx(values[j], abs=1e-3 * errors[j])
        assert high - low == pytest.approx(2 * 1.96 * errors[j], rel=0.01)
    assert "level:z1" in str(fit)
    assert "level:z0" not in sb.fit(data.panel(), sb.Model("linear", "z0")).quantities


@pytest.mark.parametrize(
    ("labels", "names"), [([0, 0, 1], ["level:arm"]), ("abc", ["level:arm=b", "level:arm=c"])]
)
def test_a_group_moves_the_level_by_the_difference_of_the_two(labels, names):
    arm = np.resize(list(labels), len(DATA.x))
    panel = sb.Panel.from_arrays(DATA.time, DATA.x, covariates={"arm": arm}, sigma=1)
    found = sb.fit(panel, sb.Model("linear", "arm", shifts="arm")).quantities
    levels = []
    for label in np.unique(arm):
        x, dx, *_ = DATA._replace(x=DATA.x[arm == label], z=DATA.z[:, arm == label]).flat()
        levels.append(np.roots(np.polyfit(x, dx, 1))[0])
    assert [found[name].value for name in names] == pytest.approx(levels[1:] - levels[0], rel=1e-5)


def test_twins_have_no_interval_and_other_drifts_only_sigma():
    twins = DATA._replace(z=np.stack([DATA.z[1], 2 * DATA.z[1]]))
    found = sb.fit(twins.panel(), sb.Model(shifts=twins.names)).quantities
    assert np.isnan(found["level:z0"][1:]).all() and np.isfinite(found["rate"]).all()
    assert list(sb.fit(DATA.panel(), sb.Model("constant")).quantities) == ["sigma"]
    assert not sb.fit(DATA.panel(np.linspace(1, 2, 60)), sb.Model("constant")).quantities


def test_sigma_shares_the_doubt_about_an_estimated_exponent():
    rng, start = np.random.default_rng(0), np.geomspace(20, 80, 2000)
    moves = 0.1 * start**0.7 * rng.normal(size=len(start))
    panel = sb.Panel.from_arrays([0, 1], np.column_stack([start, start + moves]))
    found = sb.fit(panel, sb.Model("zero", diffusion="power", plain=True)).quantities["sigma"]

    def profile(scale):
        def loss(power):
            return -stats.norm.logpdf(moves, 0, scale * start**power).sum()

        return optimize.minimize_scalar(loss, bounds=(0, 2)).fun

    falls = [profile(end) - profile(found.value) for end in found[1:]]
    assert falls == pytest.approx([1.92, 1.92], rel=0.1)
