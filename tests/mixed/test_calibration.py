"""A small part of scripts/calibration.py, and the honesty of the stated errors."""

import numpy as np
import pytest
from scipy import stats

import sdebf_jax as sb
from scripts import calibration
from scripts.untidy_panels import KINDS


def runs(name, count):
    return [calibration.run(KINDS[name], calibration.generator(name, j)) for j in range(count)]


def test_own_levels_do_not_bias_the_rate():
    found = runs("levels", 4)
    assert sum(one.holds for one in found) >= 3
    assert not any(one.plain_holds for one in found)
    assert max(max(one.idle) for one in found) < calibration.FOUND


def test_a_curved_drift_is_not_taken_for_a_group_effect():
    found = runs("curved", 3)
    assert max(one.idle[0] for one in found) < calibration.FOUND
    assert min(one.plain_idle[0] for one in found) > calibration.FOUND


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_panel(name):
    """The bounds are passed by chance once in 200, if the targets of 3% and 90% are just met."""
    found = runs(name, 20)
    assert sum(one.holds for one in found) >= stats.binom.ppf(0.005, 20, 0.9)
    false = np.sum(np.array([one.idle for one in found]) > calibration.FOUND, axis=0)
    assert false.max() <= stats.binom.ppf(0.995, 20, 0.03)


@pytest.mark.slow
def test_five_readings_decide_nothing():
    for one in runs("five", 12):
        assert not one.reverts and 0.3 < one.idle[0] < 0.9


@pytest.mark.slow
def test_errors_match_the_scatter_between_seeds(mixed_panel):
    rankings = [sb.select(mixed_panel, ["dose", "z"], "linear", seed=seed) for seed in range(8)]
    rows = [{row.model.name: row for row in ranking.models} for ranking in rankings]
    for model in rankings[0].models[:4]:
        values, errors = np.transpose(
            [(one[model.model.name].log_evidence, one[model.model.name].error) for one in rows]
        )
        assert np.median(errors) < 0.06
        assert values.var(ddof=1) < np.mean(errors**2) * stats.chi2.ppf(0.999, 7) / 7
