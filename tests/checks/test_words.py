"""A plain result in words: its sentences, its equation and what it allowed for."""

import dataclasses
import math
import re

import numpy as np
import pytest
from checks.paths import euler, panel

import sdebf_jax as sb
from sdebf_jax.analysis.sentences import Telling
from sdebf_jax.inference.estimates import Estimate
from sdebf_jax.inference.fitted import Effect


@pytest.fixture(scope="module")
def ranking():
    return sb.select(panel(0, 12, 200, effect=2), ["a", "b"], plain=True)


def printed_drift(equation, **columns):
    """The drift that a reader would compute from the equation."""
    first, *others = equation.replace("^", "**").replace("[", "(").replace("]", ")").splitlines()
    for line in [*others, "drift =" + first.partition("=")[2].partition(" dt")[0]]:
        exec(re.sub(r"(?<=\d) (?=[(a-z])", "*", line), {"log": np.log}, columns)
    return columns["drift"]


@pytest.mark.parametrize(
    ("drift", "multipliers", "shifts", "level"),
    [
        ("linear", ["a"], ["b"], 1e4),
        ("linear", [], ["b"], 0),
        ("poly:3", ["a"], ["a", "b"], 500),
        ("gompertz", ["a"], [], 6),
    ],
)
def test_the_equation_is_the_fitted_drift(drift, multipliers, shifts, level):
    data = euler(0, 12, 200, effect=2)
    data["state"] += level
    data["covariates"]["a"] = data["covariates"]["a"] + 2000  # as far from zero as a year
    table = sb.Panel.from_arrays(**data)
    fit = sb.fit(table, sb.Model(drift, multipliers, shifts=shifts, plain=True))
    expected = fit.residuals()
    rows = table.to_frame().loc[expected.index]
    found = printed_drift(fit.equation, x=expected.state, a=rows.a, b=rows.b)
    assert np.abs(found - expected.drift).max() < 0.02 * np.abs(expected.drift).max()


def test_the_answer_leads_and_is_in_the_json(ranking):
    document, fit = ranking.to_dict(), sb.fit(ranking.prepared, ranking.best)
    assert document["summary"][0].startswith("x returns to a level of")
    assert document["summary"][1].startswith("a acts (probability >0.99): one unit raises the rate")
    assert f"b (probability {ranking.inclusion['b']:.2f})" in document["summary"][2]
    assert str(ranking).index("a acts") < str(ranking).index("d x = ") < str(ranking).index("rank ")
    assert fit.to_dict()["equation"] == document["equation"]
    assert fit.summary[0] == document["summary"][0]
    assert fit.allowances["random"] == {} and fit.allowances["transition"] == "euler"
    assert ranking.individuals().increments.tolist() == [200] * 12


def test_a_curved_drift_is_told_at_two_states():
    data = euler(0, 12, 200, effect=2)
    fit = sb.fit(sb.Panel.from_arrays(**data), sb.Model("poly:3", diffusion=1.0))
    value, _, high, x = map(float, re.findall(r"-?\d[\d.]*", fit.summary[0])[:4])
    steps = fit.residuals()
    X, row = np.vander(steps.state, 4), np.vander([x], 4)[0]
    covariance = np.linalg.inv(X.T * steps.dt.to_numpy() @ X)
    assert value == pytest.approx(row @ covariance @ X.T @ np.diff(data["state"]).ravel(), abs=0.01)
    assert high - value == pytest.approx(1.96 * (row @ covariance @ row) ** 0.5, abs=0.01)


def told(ranking, rate, **changes):
    quantities = {"rate": Estimate(*rate), "level": Estimate(5, 4, 6)}
    quantities |= {"half_life": Estimate(1, 0.5, math.inf), "level:a": Estimate(2, 1, 3)}
    model, effects = sb.Model("linear", shifts=["a"]), [Effect("shift:a", -1, 0.1)]
    telling = Telling(ranking.prepared.increments, model, quantities, effects, None)
    return " ".join(telling.among(dataclasses.replace(ranking, **changes)))


def test_a_rate_that_may_be_zero_has_no_level(ranking):
    assert "raises the level by 2 (1 to 3)" in told(ranking, (0.2, 0.1, 0.5))
    text = told(ranking, (0.2, -0.1, 0.5))
    assert "no level and no half-life" in text and "the level" not in text
    assert "lowers the drift by 1 (0.804 to 1.2)" in text
    assert "runs away" in told(ranking, (-0.2, -0.3, -0.1))


def test_a_role_may_be_uncertain(ranking):
    text = told(ranking, (1, 0.5, 2), term_inclusion={"a": 0.55, "shift:a": 0.5})
    assert "role is uncertain: it may multiply the drift (0.55) or add to it (0.50)" in text


def test_a_low_prior_is_not_the_data_speaking(ranking):
    for factor, words in ((-3, "speak against an"), (0.1, "leave open the")):
        chances = {"inclusion": {"b": 0.05}, "log_inclusion_bayes_factor": {"b": factor}}
        assert f"{words} effect of b (probability 0.05)" in told(ranking, (1, 0.5, 2), **chances)


def test_paths_are_coloured_by_group_and_fitted_by_the_best_model():
    data = euler(0, 12, 200, effect=2)
    data["covariates"]["b"] = np.tile(np.arange(12)[:, None] // 6, 201).astype(float)
    ranking = sb.select(sb.Panel.from_arrays(**data), ["a", "b"], plain=True)
    axes = ranking.plot("fitted").axes[0]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == [" b=0", " b=1"]
    colours = [line.get_color() for line in axes.lines]
    assert len(set(colours[:4])) == len(set(colours[4:])) == 1 and colours[0] != colours[4]
    steps = ranking.residuals()[:24]
    assert axes.lines[1].get_ydata()[1:] == pytest.approx(steps.state + steps.drift * steps.dt)
