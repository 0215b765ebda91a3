"""Each check finds the fault that was planted for it, at about the size that theory gives."""

import json

import numpy as np
import pytest
from checks.paths import euler, panel, raised

import sdebf_jax as sb
from sdebf_jax.checks import excerpt
from sdebf_jax.strict_json import strict_json

BOTH = ["a", "b"]


def ranked(data, **options):
    return sb.select(sb.Panel.from_arrays(**data), BOTH, **options, plain=True)


def with_sensor_noise(n, steps, sd):
    data = euler(0, n, steps, dt=0.001, rate=0, x0=0)
    data["state"] += sd * np.random.default_rng(1).normal(size=data["state"].shape)
    return ranked(data)


@pytest.fixture
def sampled(monkeypatch):
    """Treat a panel of 50,000 increments as a large one."""
    monkeypatch.setattr(excerpt, "WHOLE", 2**12)
    monkeypatch.setattr(excerpt, "SAMPLE", 2**12)


def test_clean_data_pass():
    ranking = sb.select(panel(0, 50, 200), BOTH, plain=True)
    assert ranking.verdict.level == "ok" and not ranking.warnings
    assert str(ranking).startswith("Verdict: OK.")


def test_sensor_noise_is_not_taken_for_mean_reversion():
    ranking = with_sensor_noise(20, 1000, 0.02)
    check = ranking.diagnosis["autocorrelation"]
    assert check.value == pytest.approx(-0.0004 / 0.0018, abs=0.025)
    assert check.level == "fail" and "does not apply" in check.remedy
    assert "not to be trusted" in str(ranking).splitlines()[0]
    document = json.loads(strict_json(ranking.to_dict()))
    assert document["verdict"]["level"] == "fail"
    assert document["warnings"][0] == {"code": "autocorrelation", "message": check.message}


def test_slight_sensor_noise_fails_when_it_makes_the_whole_drift():
    check = with_sensor_noise(8000, 15, 0.007).diagnosis["autocorrelation"]
    assert -0.05 < check.value < -0.025 and check.level == "fail"


def test_smoothing_gives_positive_correlation():
    data = euler(0, 20, 300, rate=0)
    data["state"][:, 1:] = (data["state"][:, 1:] + data["state"][:, :-1]) / 2
    assert ranked(data).diagnosis["autocorrelation"].value == pytest.approx(0.5, abs=0.04)


def test_heavy_tails_are_a_caution_and_jumps_a_failure():
    tails = ranked(euler(0, 50, 300, shocks=lambda rng, shape: rng.laplace(size=shape)))
    assert raised(tails) == {"heavy_tails": "caution"}
    assert tails.diagnosis["heavy_tails"].value == pytest.approx(3, abs=0.8)

    def jumps(rng, shape):
        return rng.normal(size=shape) * np.where(rng.random(shape) < 0.004, 20, 1)

    assert raised(ranked(euler(0, 50, 300, shocks=jumps)))["heavy_tails"] == "fail"


def test_an_undeclared_sentinel_is_named():
    data = euler(0, 50, 300)
    data["state"][::5, 100:103] = -200
    assert '--missing "x=-200"' in ranked(data).diagnosis["heavy_tails"].remedy


@pytest.mark.parametrize("sign", [1, -1])
def test_an_end_of_the_scale_is_not_called_a_missing_value(sign):
    """Counts that are mostly zero, with bursts that begin and end there."""
    rng, data = np.random.default_rng(0), euler(0, 50, 300)
    shape = data["state"].shape
    data["state"] = 100 + sign * rng.geometric(0.2, shape) * (rng.random(shape) < 0.03) * 1.0
    ranking = ranked(data)
    assert "at 100, an end of the scale" in ranking.diagnosis["heavy_tails"].remedy
    assert not any("missing" in check.remedy for check in ranking.checks)


def test_many_zeros_are_a_floor_even_far_from_the_rest():
    data = euler(0, 50, 300, level=50.0)
    data["state"][::2, 100:200] = 0
    check = ranked(data).diagnosis["heavy_tails"]
    assert "end of the scale" in check.remedy and "missing" not in check.remedy


def test_remedies_name_the_allowance():
    data = euler(0, 50, 100, dt=0.8, effect=0)
    assert "Leave out --plain" in ranked(data).diagnosis["coarse_sampling"].remedy
    assert "--transition exact" in ranked(data, diffusion=1).diagnosis["coarse_sampling"].remedy


@pytest.mark.parametrize(
    ("sigma", "name", "ratio"),
    [
        (lambda x, a: np.where(x > 0.4, 1.6, 1), "the state", 1.6),
        (lambda x, a: np.where(a > 0, 3, 1), "'a'", 3),
    ],
)
def test_variance_that_moves(sigma, name, ratio):
    check = ranked(euler(0, 50, 300, sigma=sigma)).diagnosis["variance"]
    assert check.level == ("fail" if ratio > 2.5 else "caution") and name in check.finding
    assert check.value == pytest.approx(ratio, rel=0.08)


@pytest.mark.parametrize(
    ("given", "level"), [(1, "ok"), (0.8, "caution"), (0.5, "fail"), (3, "fail")]
)
def test_a_wrong_given_sigma(given, level):
    check = sb.select(panel(0, 50, 200), BOTH, diffusion=given).diagnosis["sigma"]
    assert check.level == level and check.value == pytest.approx(1 / given, rel=0.03)


@pytest.mark.parametrize(("dt", "level"), [(0.1, "ok"), (0.35, "caution"), (0.8, "fail")])
def test_coarse_sampling(dt, level):
    check = ranked(euler(0, 50, 100, dt=dt, effect=0)).diagnosis["coarse_sampling"]
    assert check.level == level and check.value == pytest.approx(dt, abs=0.04)


def test_coarse_sampling_is_seen_when_the_fitted_drift_misses_it():
    """Logistic growth rises and then levels off, so a straight line through it is flat."""
    rng, x = np.random.default_rng(0), np.full((40, 11), 0.3)
    for t in range(10):
        x[:, t + 1] = x[:, t] + 0.9 * x[:, t] * (1 - x[:, t] / 20) + 0.1 * rng.normal(size=40)
    diagnosis = sb.check(sb.Panel.from_arrays(np.arange(11), x), sb.Model(plain=True))
    assert raised(diagnosis)["coarse_sampling"] == "fail"


def test_individuals_with_their_own_drifts():
    levels = np.random.default_rng(1).normal(size=60)
    own_levels = ranked(euler(0, 60, 300, level=levels)).diagnosis["individual_levels"]
    # Pooling leaves the rate at about (1/2) / (1/2 + var(level)) of its true value.
    assert own_levels.raised and own_levels.value == pytest.approx(0.6, abs=0.15)
    effects = np.random.default_rng(1).normal(size=60)
    check = ranked(euler(0, 60, 300, effect=effects)).diagnosis["individual_drifts"]
    # Each path has information T / 2 = 3 on its effect, whose variance is 1.
    assert check.raised and "'a'" in check.finding and check.value == pytest.approx(2, abs=0.5)


def test_individuals_with_their_own_sigmas_and_the_remedy():
    sigmas = np.exp(0.3 * np.random.default_rng(1).normal(size=100))
    data = euler(0, 100, 100, sigma=lambda x, a: sigmas)
    check = ranked(data).diagnosis["individual_sigmas"]
    assert check.raised and check.value == pytest.approx(sigmas.std() / sigmas.mean(), abs=0.06)
    assert not raised(ranked(data, diffusion="individual"))


def test_shared_shocks():
    def shocks(rng, shape):
        return np.sqrt(0.9) * rng.normal(size=shape) + np.sqrt(0.1) * rng.normal(size=(shape[0], 1))

    check = ranked(euler(0, 40, 400, shocks=shocks)).diagnosis["dependence"]
    assert check.raised and check.value == pytest.approx(0.1, abs=0.025)


def lone_effect(n, steps, size):
    """Only individual 7 responds to `a`."""
    return euler(0, n, steps, effect=size * (np.arange(n) == 7), level=0.0)


def lone_reading():
    """One reading of `b` is false, and the state happens to jump just then."""
    data = euler(0, 100, 500)
    data["covariates"]["b"][31, 77], data["state"][31, 77] = 500, 1.0
    data["state"][31, 78:] += 2.0
    return data


def test_one_individual_decides():
    data = lone_effect(20, 500, 12)
    ranking = ranked(data)
    check = ranking.diagnosis["influence"]
    assert ranking.inclusion["a"] > 0.99 and check.level == "fail"
    data["state"][7] = np.nan
    assert "individual '7'" in check.finding
    assert f"to {ranked(data).inclusion['a']:.2f}" in check.finding


def test_one_observation_decides():
    data = sb.Panel.from_arrays(**lone_reading())
    for result in (
        sb.select(data, BOTH, plain=True).diagnosis,
        sb.check(data, sb.Model("linear", BOTH, plain=True)),
    ):
        assert result["influence"].raised
        assert "individual '31', time 1.54" in result["influence"].finding


def test_a_sample_misses_no_observation_or_individual(sampled):
    assert "individual '31'" in ranked(lone_reading()).diagnosis["influence"].finding
    for n, steps, size in ((10, 5000, 2), (1000, 50, 60)):
        assert (
            "individual '7'" in ranked(lone_effect(n, steps, size)).diagnosis["influence"].finding
        )
    data = euler(0, 100, 500)
    data["state"][60, 300:] += 30
    assert "individual '60', time 5.98" in ranked(data).diagnosis["heavy_tails"].finding


def test_a_sample_gives_the_whole_panels_effect(sampled):
    assert not raised(sb.select(panel(0, 100, 500), BOTH, plain=True))
    check = with_sensor_noise(100, 500, 0.02).diagnosis["autocorrelation"]
    assert check.value == pytest.approx(-0.22, abs=0.05)


def test_the_example_gets_a_caution():
    ranking = sb.select(sb.example_panel(), ["night", "rain"], plain=True)
    assert ranking.verdict.level == "caution"
    assert {"heavy_tails", "individual_drifts"} <= set(raised(ranking))


def test_checks_ignore_units():
    data = euler(0, 30, 100, shocks=lambda rng, shape: rng.laplace(size=shape))
    other = {
        "time": data["time"] * 1e-10,
        "state": data["state"] * 100 + 1e5,
        "covariates": {name: 1000 * values for name, values in data["covariates"].items()},
    }
    first, second = ([check.value for check in ranked(one).checks] for one in (data, other))
    np.testing.assert_allclose(first, second, rtol=1e-5)


def test_an_unreliable_evidence_fails_the_verdict():
    ranking = sb.select(panel(0, 50, 200), method="prior", draws=16, plain=True)
    assert ranking.verdict.level == "fail"
    assert [notice.code for notice in ranking.warnings] == ["unreliable"]


def test_too_little_data_is_said_to_be_unchecked():
    ranking = sb.select(sb.Panel.from_arrays([0, 0.1, 1], [1, 2, 1], sigma=1))
    assert ranking.verdict.level == "skipped" and not raised(ranking)
