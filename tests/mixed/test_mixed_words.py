"""A result with allowances in words, in plots and on the page."""

import re

import numpy as np
import pytest

import sdebf_jax as sb
from sdebf_jax.analysis.allowed import allowed
from sdebf_jax.report.recipe import recipe

NUMBER = r"(-?[\d.]+)"


def test_the_sentences_hold_the_truth(mixed_ranking):
    text = " ".join(mixed_ranking.summary)
    for name, words in {"rate": "a rate of", "level:dose": "dose acts .*? the level by"}.items():
        told = re.search(rf"{words} {NUMBER} \({NUMBER} to {NUMBER}\)", text).groups()
        value, low, high = map(float, told)
        assert (value, low, high) == pytest.approx(mixed_ranking.quantities[name], rel=0.005)
        error = (high - low) / 3.92
        assert abs(value - 1) < 4 * error and error < 0.2  # both are 1
    assert "z acts" not in text and "any role" in str(mixed_ranking)


@pytest.mark.parametrize("name", ["mixed_ranking", "mixed_fit"])
def test_every_part_has_the_same_estimates(name, request):
    result = request.getfixturevalue(name)
    document, sigma = result.to_dict(), result.quantities["sigma"].value
    assert document["diffusion"]["scale"] == sigma and f"sigma {sigma:.4g}," in str(result)
    assert f"{result.quantities['rate'].value:.3g} (" in document["equation"]
    assert document["equation"].splitlines()[0].endswith(f"+ {sigma:.3g} dW")
    assert list(document["allowances"]["random"]) == ["level", "rate", "sigma", "z"]
    table = result.individuals()
    assert table.increments.tolist() == [11] * 30
    assert {f"sd:{effect}" for effect in table.columns[1:]} <= set(result.quantities)


def test_the_drift_at_a_state_is_that_of_the_rate_and_level(mixed_ranking):
    rate, level = (mixed_ranking.quantities[name].value for name in ("rate", "level"))
    found = mixed_ranking.described.drift_at(np.array([-1.0, 4.0]))
    assert [one.value for one in found] == pytest.approx(rate * (level - np.array([-1, 4])), 0.03)


def test_own_levels_follow_the_paths(mixed_ranking, mixed_panel):
    late = mixed_panel.state.reshape(30, 12)[:, 4:].mean(axis=1)
    dose = mixed_panel.covariates["dose"][::12]
    assert np.corrcoef(mixed_ranking.individuals().level, late - dose)[0, 1] > 0.8


def test_a_start_that_falls_back_is_stated(mixed_panel):
    time, state = (values.reshape(30, 12) for values in (mixed_panel.time, mixed_panel.state))
    for states, start in ((state, "free"), (state - state[:, :1], "first")):
        found = allowed(sb.prepare(sb.Panel.from_arrays(time, states), sb.Model()))
        assert found["start"] == start and ("fell back" in found["text"]) == (start == "first")


@pytest.mark.parametrize("name", ["fitted", "individuals", "residuals", "residuals_in_time"])
def test_plots_follow_the_filter(mixed_ranking, name):
    assert mixed_ranking.plot(name).axes[0].has_data()


@pytest.mark.slow
def test_the_recipe_keeps_the_allowances_of_prepared_data(mixed_panel):
    prepared = sb.prepare(mixed_panel, sb.Model(random="level", start="first"))
    names = {"panel": mixed_panel}
    exec(recipe(sb.select(prepared, drifts="linear", draws=256)), names)
    found = names["ranking"].allowances
    assert (found["random"], found["start"]) == ({"level": "auto"}, "first")


@pytest.mark.slow
def test_the_page_is_whole(mixed_ranking, tmp_path):
    page = mixed_ranking.report(tmp_path / "report.html").read_text("utf-8")
    assert "Not available" not in page and page.count("<img") == 11 and "d x = " in page
    assert len(mixed_ranking.plot().axes) == 4
