"""Under the default prior, no result depends on a category's labels or on a covariate's zero."""

from pathlib import Path

import numpy as np
import oracles
import pandas as pd
import pytest
from scipy import integrate, stats

import sdebf_jax as sb

ARM = np.repeat(np.arange(4), [14, 3, 6, 9])
DATA = oracles.paths(11, len(ARM), [1, 0.3, 0], shifts=[0, 0.4], steps=20)


def panel(labels, origin=0.0):
    columns = {"arm": np.array(list(labels))[ARM], "dose": DATA.z[0], "temp": DATA.z[1] + origin}
    return sb.Panel.from_arrays(DATA.time, DATA.x, covariates=columns, sigma=1)


@pytest.mark.parametrize("role", ["covariates", "shifts"])
def test_every_level_is_treated_alike(role):
    first, second = (sb.select(panel(labels), **{role: "arm"}) for labels in ("abcd", "dabc"))
    assert 0.001 < first.inclusion["arm"] < 0.999
    factors = first.log_inclusion_bayes_factor
    assert second.log_inclusion_bayes_factor == pytest.approx(factors, abs=1e-4)


@pytest.mark.parametrize("origin", [0.7, 2.9, 273])
def test_no_origin_changes_a_ranking(origin):
    first, second = (sb.select(panel("abcd", c), "dose", shifts="temp") for c in (0, origin))
    factors = first.log_inclusion_bayes_factor
    assert second.log_inclusion_bayes_factor == pytest.approx(factors, abs=1e-4)


def test_the_prior_of_categories_and_shifts_is_the_documented_one():
    """Given b0, a constant drift's coefficients are normal, so one integral is left."""
    _, dx, dt, (one, _, temp) = DATA.flat()
    indicators = np.repeat(ARM, 20) == np.arange(3)[:, None]  # against the last level
    centred = indicators - indicators.mean(axis=1, keepdims=True)
    whitened = np.linalg.solve(np.linalg.cholesky(np.cov(indicators, bias=True)), centred)
    # The intercept, the category, the shift, and the constant of the shift's origin.
    features = np.vstack([one, whitened, stats.zscore(temp), one])
    u, V = features @ dx, features * dt @ features.T
    law = stats.halfcauchy(scale=np.sqrt(len(ARM) / dt.sum()))

    def given(b0):
        return np.exp(oracles.log_gaussian_mean(b0 * u, b0**2 * V, 0.0, 1.0)) * law.pdf(b0)

    expected = np.log(integrate.quad(given, 0, 50, points=[0.1, 1])[0])
    found = sb.evidence(panel("abcd"), sb.Model("constant", "arm", shifts="temp"))
    assert found.log_evidence == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_renaming_the_control_arm_changes_nothing():
    frame = pd.read_csv(Path(__file__).parents[1] / "data" / "cases" / "six_arms.csv")
    control, placebo = (
        sb.select(sb.read_panel(table), "arm", plain=True).inclusion["arm"]
        for table in (frame, frame.replace("Control", "Placebo"))
    )
    assert 0.01 < control < 0.99 and placebo == pytest.approx(control, abs=1e-4)
