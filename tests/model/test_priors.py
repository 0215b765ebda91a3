import math

import oracles
import pytest

import sdebf_jax as sb
from sdebf_jax import priors


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("normal:0,inf", "improper"),
        ("uniform:-inf,inf", "improper"),
        ("uniform:0,inf", "improper"),
        ("flat", "proper"),
        ("normal:0,0", "positive"),
        ("normal:nan,1", "finite mean"),
        ("uniform:2,1", "low < high"),
        ("normal:1", "normal:MEAN,SD"),
        ("beta=default", "not a law"),
    ],
)
def test_bad_priors_are_refused(text, message):
    with pytest.raises(ValueError, match=message):
        priors.get(text)


def test_text_form_sets_blocks_and_names():
    prior = priors.get("normal:0,2; intercept=fixed:1; beta=uniform:-1,1; b1=truncated:0,1,-inf,0")
    assert prior.law("rain", "xi") == priors.Marginal(0, 2)
    assert prior.law("intercept", "xi") == priors.Marginal(1, 0)
    assert prior.law("b0", "beta") == priors.Marginal(0, math.inf, -1, 1)
    assert prior.law("b1", "beta") == priors.Marginal(0, 1, -math.inf, 0)


def test_a_misspelt_coefficient_is_refused():
    model = sb.Model("linear", "z0", prior=priors.each(intercep="fixed:1"))
    with pytest.raises(ValueError, match="intercept"):
        sb.evidence(oracles.paths(0, 3, [1, 0]).panel(), model)


def test_fixing_a_coefficient_at_zero_drops_it():
    panel = oracles.paths(0, 9, [1, 0.5]).panel()
    fixed = sb.Model("linear", "z0", prior=priors.each(b1="fixed:0", z0="fixed:0"))
    plain = sb.Model("constant", prior="normal:0,1")
    assert float(sb.evidence(panel, fixed)) == pytest.approx(
        float(sb.evidence(panel, plain)), abs=1e-4
    )


def test_fixing_every_coefficient_gives_the_likelihood():
    panel = oracles.paths(0, 9, [1, 0.5]).panel()
    model = sb.Model(
        "linear", "z0", prior=priors.each(xi="fixed:0.7", beta=["fixed:0.5", "fixed:-1"])
    )
    expected = sb.log_likelihood(panel, model, xi=[0.7, 0.7], beta=[0.5, -1])
    assert float(sb.evidence(panel, model)) == pytest.approx(expected, abs=1e-3)
