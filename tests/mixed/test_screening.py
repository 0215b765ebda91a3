"""The search of a large space, on evidences whose inclusion probabilities are known."""

import numpy as np
import pytest
from scipy.special import expit, softmax

import sdebf_jax as sb
from sdebf_jax.inference.probabilities import Ranked, _notices
from sdebf_jax.inference.spaces.space import Space, Term, log_model_prior
from sdebf_jax.mixed import filtered, skewness
from sdebf_jax.mixed.filtered import TOLERANCES
from sdebf_jax.mixed.screening import screen

FACTORS = np.linspace(-4, 4, 30)  # each term's log Bayes factor, whatever the others do


def space_of(count):
    columns = np.zeros((count + 1, 2, count), bool)
    columns[range(count), 0, range(count)] = True
    terms = tuple(Term(f"z{j}", False) for j in range(count))
    return Space(terms, (), columns, log_model_prior("uniform", count))


@pytest.mark.parametrize(("count", "tolerance"), [(10, 1e-12), (30, 0.05)])
def test_a_pool_stands_for_its_space(count, tolerance):
    factors = FACTORS[:: 30 // count]
    pool = screen(lambda subsets: subsets.multipliers @ factors, space_of(count), "auto", 0)
    assert np.abs(softmax(pool.log_mass) @ pool.models - expit(factors)).max() < tolerance
    total = np.sum(np.log((1 + np.exp(factors)) / 2))
    assert abs(np.logaddexp.reduce(pool.log_mass) - total) < 4 * tolerance
    assert (pool.error > 0) == (count == 30)


@pytest.mark.parametrize(
    ("cost", "probability", "raised"), [(4, 0.05, True), (4, 0.005, False), (4, 0.9, False)]
)
def test_a_curved_drift_that_long_steps_may_have_cost_the_lead(
    mixed_ranking, monkeypatch, cost, probability, raised
):
    monkeypatch.setattr(skewness, "lost", lambda mode: cost)
    scorer = mixed_ranking.prepared.scorer_of(mixed_ranking.best)
    assert bool(filtered._long_steps(scorer, probability)) == raised


def test_too_many_terms_to_enumerate_are_refused():
    with pytest.raises(ValueError, match="at most 20 terms"):
        screen(lambda subsets: subsets.multipliers @ FACTORS, space_of(30), "enumeration", 0)


@pytest.mark.parametrize(
    ("error", "ess", "code"),
    [(0.02, 100, "imprecise"), (0.3, 100, "unreliable"), (0.02, 3, "unreliable")],
)
def test_a_large_error_fails_a_ranking_unless_its_probabilities_stand(error, ess, code):
    row = Ranked(sb.Model(), 10.0, 0.7, False, "importance", ess, 0.0, 1.0)
    assert [one.code for one in _notices([row], error, "exact", TOLERANCES)] == [code]
