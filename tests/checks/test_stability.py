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


def test_the_accumulation_does_not_follow_the_files_order():
    treated = np.repeat([0.0, 1.0], 20)
    data = euler(0, 40, 200, rate=1 + 4 * treated, effect=0)
    data["covariates"] = {"treated": np.tile(treated[:, None], 201)}
    frame = sb.Panel.from_arrays(**data).to_frame()
    found = [
        sb.select(sb.read_panel(rows, id="id"), ["treated"], plain=True).follow_ups.accumulation
        for rows in (frame, frame[::-1])
    ]
    assert found[0].log_evidence == pytest.approx(found[1].log_evidence, abs=1e-2, nan_ok=True)
    # The file's first half is all untreated, and so says nothing of the treatment.
    factors = found[0].log_evidence[:, 0] - found[0].log_evidence[:, 1]
    assert factors[found[0].sizes == 20] == pytest.approx(factors[-1] / 2, rel=0.3)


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
