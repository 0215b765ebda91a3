"""Resampling from the parts' statistics, against analyses of resampled panels."""

import numpy as np
import pytest
from checks.paths import euler, panel

import sdebf_jax as sb
from sdebf_jax.checks import partition

OPTIONS = {"prior": "normal:0,1", "diffusion": 1.0}


def test_weighted_parts_equal_a_resampled_panel():
    data, picks = euler(0, 8, 50), np.array([0, 0, 0, 2, 3, 3, 6, 7])
    ranking = sb.select(sb.Panel.from_arrays(**data), ["a", "b"], **OPTIONS)
    models = [row.model for row in ranking.models]
    weights = np.bincount(picks, minlength=8)[None].astype(float)
    found = partition.split(ranking.prepared).log_evidence(weights, models, 0)[0]
    covariates = {name: values[picks] for name, values in data["covariates"].items()}
    resampled = sb.Panel.from_arrays(data["time"], data["state"][picks], covariates=covariates)
    expected = {
        r.model.name: r.log_evidence for r in sb.select(resampled, ["a", "b"], **OPTIONS).models
    }
    assert found == pytest.approx([expected[model.name] for model in models], abs=2e-3)


@pytest.mark.parametrize(("n", "steps", "unit"), [(3000, 3, "individuals"), (2, 300, "increments")])
def test_the_accumulation_ends_at_the_ranking(n, steps, unit):
    ranking = sb.select(panel(0, n, steps), ["a", "b"], plain=True)
    accumulation = ranking.follow_ups.accumulation
    assert len(ranking.follow_ups.partition) <= partition.MOST_PARTS and accumulation.unit == unit
    assert accumulation.sizes[-1] == ranking.prepared.increments.counts()[unit]
    expected = [row.log_evidence for row in ranking.models]
    assert accumulation.log_evidence[-1] == pytest.approx(expected, abs=2e-3)


def test_a_shared_effect_is_stable_and_a_lone_one_is_not():
    shared = sb.select(panel(0, 40, 500, effect=1), ["a", "b"], plain=True).stability(100)
    assert shared.to_frame().loc[("term", "a"), "chosen"] == 1 and not shared.warnings
    lone = sb.select(
        panel(0, 20, 500, effect=12 * (np.arange(20) == 7)), ["a", "b"], plain=True
    ).stability()
    # A resample holds a given individual with probability 1 - (19 / 20)^20.
    assert lone.to_frame().loc[("term", "a"), "chosen"] == pytest.approx(0.64, abs=3 * lone.error)
    assert [notice.code for notice in lone.warnings] == ["unstable"]


def test_replicates_are_checked():
    with pytest.raises(ValueError, match="replicates must be"):
        sb.select(panel(0, 8, 50), ["a", "b"], plain=True).stability(0)
