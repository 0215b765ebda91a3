"""Data that identify little get wide intervals or a plain statement."""

import dataclasses

import numpy as np
import pytest

import sdebf_jax as sb


def like(panel, states):
    """The same times and covariates, so that the same compiled code serves."""
    shape = (30, 12)
    covariates = {name: np.reshape(panel.covariates[name], shape) for name in ("dose", "z")}
    return sb.Panel.from_arrays(panel.time.reshape(shape), states, covariates=covariates)


def ranked(panel):
    return sb.select(panel, ["dose", "z"], "linear", draws=256, top=1)


def test_equal_first_readings_are_taken_as_given(mixed_panel):
    states = mixed_panel.state.reshape(30, 12)
    ranking = ranked(like(mixed_panel, states - states[:, :1]))
    assert not ranking.prepared.setting.free_start
    assert np.isfinite(ranking.models[0].log_evidence) and ranking.models[0].error < 1


def test_one_individual_who_runs_away_does_not_turn_the_rate_round(simulate_panel):
    """The others have a rate of 1. The pooled slope has the other sign, and a peak of its own."""
    panel = simulate_panel(4, dose_effect=0, level_sd=0)
    states, times = panel.state.reshape(30, 12).copy(), panel.time.reshape(30, 12)
    states[0] += np.exp(0.8 * times[0])
    rate = ranked(like(panel, states)).quantities["rate"]
    assert 0.5 < rate.low < 1 < rate.high < 1.6


def test_a_posterior_that_one_draw_carries_has_no_intervals(mixed_ranking):
    best = dataclasses.replace(mixed_ranking.described)
    scored = best.scored
    vars(best)["scored"] = scored._replace(evidence=scored.evidence._replace(ess=1.0))
    assert np.isnan(best.quantities["rate"][1:]).all()


def test_a_state_that_never_changes_is_refused(mixed_panel):
    with pytest.raises(ValueError, match="never changes"):
        ranked(like(mixed_panel, np.tile(np.arange(30.0)[:, None], 12) - 3))


def test_lines_without_noise_are_refused(mixed_panel):
    with pytest.raises(ValueError, match="fits these readings exactly"):
        ranked(like(mixed_panel, mixed_panel.time.reshape(30, 12) + np.arange(30)[:, None] - 3))


@pytest.mark.slow
def test_white_noise_leaves_the_rate_open(mixed_panel):
    panel = like(mixed_panel, np.random.default_rng(0).normal(size=(30, 12)))
    ranking = sb.select(panel, ["dose", "z"], "linear", top=1)
    rate, error = (ranking.quantities[name] for name in ("rate", "measurement_error"))
    assert rate.high > 3 * rate.low and error.high > 0.9
    assert max(ranking.inclusion.values()) < 0.95
