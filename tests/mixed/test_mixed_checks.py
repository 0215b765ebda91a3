"""The checks and the resampling of models with allowances, on faults that were planted."""

import numpy as np
import pytest

import sdebf_jax as sb
from sdebf_jax.checks.mixed_partition import Quadratics
from sdebf_jax.runtime import float64

COVARIATES = ["dose", "z"]
MODEL = sb.Model("linear", COVARIATES, shifts=COVARIATES)


def paths(seed, n=30, m=60, *, push=None, shocks=None, sigma=None, rates=0.2, error=0.1):
    """`Panel.from_arrays`'s arguments for dX = (rate (level - X) + push(t, x, z)) dt + sigma dW.

    The steps are 0.3, the push is held over each, and individuals have their own levels and rates.
    """
    rng, dt = np.random.default_rng(seed), 0.3
    dose, z, level = rng.normal(size=n), rng.normal(size=(n, m)), rng.normal(size=n)
    rate, x = 1 + rates * rng.normal(size=n).clip(-3, 3), np.empty((n, m))
    noise = rng.normal(size=(m, n)) if shocks is None else shocks(rng, (m, n))
    kept, x[:, 0] = np.exp(-rate * dt), level + rng.normal(size=n)
    for j in range(m - 1):
        target = level + (0 if push is None else push(j * dt, x[:, j], z[:, j]) / rate)
        spread = np.sqrt((1 - kept**2) / (2 * rate)) * (1 if sigma is None else sigma(z[:, j]))
        x[:, j + 1] = target + kept * (x[:, j] - target) + spread * noise[j]
    covariates = {"dose": np.tile(dose[:, None], m), "z": z}
    state = x + error * rng.normal(size=x.shape)
    return {"time": dt * np.arange(m), "state": state, "covariates": covariates}


def raised(data, model=MODEL):
    diagnosis = sb.check(sb.Panel.from_arrays(**data), model)
    return {check.code: check for check in diagnosis.checks if check.raised}


def test_a_clean_panel_passes_everywhere(mixed_ranking, mixed_fit):
    evidence = sb.evidence(mixed_ranking.prepared, mixed_ranking.best, draws=256)
    for diagnosis in (mixed_ranking.diagnosis, mixed_fit.diagnosis, evidence.diagnosis):
        codes = {notice.code for notice in diagnosis.warnings}
        assert codes <= {"imprecise", "unreliable"}  # numerical ones, by so few draws
        assert diagnosis["cycle"].level == diagnosis["influence"].level == "ok"
        assert diagnosis["individual_levels"].level == "skipped"


def test_momentum_fails():
    def shocks(rng, shape):
        noise = rng.normal(size=shape)
        return noise + np.roll(noise, 1, axis=0)

    check = raised(paths(0, shocks=shocks, error=0))["autocorrelation"]
    assert check.level == "fail" and "momentum" in check.remedy


def test_an_echo_is_found_at_its_lag():
    def shocks(rng, shape):
        noise = rng.normal(size=shape)
        return noise + 0.35 * np.roll(noise, 7, axis=0)

    check = raised(paths(0, shocks=shocks))["memory"]
    assert "7 steps" in check.finding and check.value == pytest.approx(0.35 / 1.1225, abs=0.08)


def test_a_cycle_is_found_with_its_period_and_a_trend_is_called_one():
    check = raised(paths(0, push=lambda t, x, z: 0.6 * np.sin(2 * np.pi * t / 4)))["cycle"]
    assert float(check.finding.rpartition(" ")[2][:-1]) == pytest.approx(4, rel=0.06)
    assert "trend" in raised(paths(0, push=lambda t, x, z: 0.2 * t))["cycle"].finding


def test_shared_shocks_are_not_called_a_cycle():
    def shocks(rng, shape):
        return rng.normal(size=shape) + 0.6 * rng.normal(size=(shape[0], 1))

    found = raised(paths(0, shocks=shocks))
    assert found["dependence"].level == "caution" and "cycle" not in found
    assert found["dependence"].value == pytest.approx(0.36 / 1.36, abs=0.1)


def test_a_missed_shape_is_found():
    assert "drift_shape" in raised(paths(0, push=lambda t, x, z: 1.5 * np.sin(2 * x)))


def test_a_spread_that_follows_a_covariate_names_its_flag():
    check = raised(paths(0, sigma=lambda z: np.exp(0.25 * z)))["variance"]
    assert '--sigma-covariates "z"' in check.remedy


def test_one_individual_decides():
    data = paths(0)
    data["covariates"]["dose"][7] = 100
    data["state"][7] += 8 * (1 - np.exp(-data["time"]))
    assert "individual '7'" in raised(data)["influence"].finding


@pytest.mark.slow
@pytest.mark.parametrize(
    ("off", "code", "flag"),
    [
        ({"random": "rate,sigma"}, "individual_levels", "add level to --random"),
        ({"measurement_error": "none"}, "autocorrelation", "--measurement-error auto"),
        ({"transition": "euler"}, "coarse_sampling", "--transition exact"),
    ],
)
def test_an_allowance_that_is_needed_is_named(off, code, flag):
    data = paths(0, m=200, error=0.4)
    if code == "coarse_sampling":  # a step of 0.3 is at the limit
        data = {"time": data["time"][::3], "state": paths(0, m=200)["state"][:, ::3]}
    assert flag in raised(data, sb.Model("linear", **off))[code].remedy


@pytest.mark.slow
def test_own_responses_that_are_switched_off_are_named():
    responses = np.random.default_rng(1).normal(size=30)
    data = paths(0, push=lambda t, x, z: 0.7 * responses * z)
    check = raised(data, sb.Model("linear", shifts=["z"], random="level,rate"))["individual_drifts"]
    assert "'shift:z'" in check.finding and "--random" in check.remedy


@pytest.mark.slow
def test_a_wrong_given_sigma():
    model = sb.Model("linear", diffusion=0.5, random="level,rate", transition="exact")
    check = raised(paths(0, error=0), model)["sigma"]
    assert check.level == "fail" and check.value == pytest.approx(2, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("drift", ["linear", "poly:3"])
@pytest.mark.parametrize(("n", "m"), [(30, 60), (100, 6), (400, 4), (100, 3), (100, 2)])
def test_false_alarm_rate(drift, n, m):
    """Run with `-m slow -s` to print the rates."""
    runs = 20
    sigmas = [np.exp(0.3 * np.random.default_rng(s).normal(size=n)) for s in range(runs)]
    data = [paths(100 + s, n, m, sigma=lambda z, s=s: sigmas[s], error=0.2) for s in range(runs)]
    found = [list(raised(one, sb.Model(drift, shifts=["dose"]))) for one in data]
    print(f"\n{drift}, {n} x {m}: {[codes for codes in found if codes]} in {runs} runs")
    assert sum(map(bool, found)) <= 2


@pytest.mark.slow
def test_weights_give_the_evidence_of_a_resampled_panel(mixed_panel):
    ranking = sb.select(mixed_panel, COVARIATES, "linear")
    picks = np.sort(np.random.default_rng(0).integers(30, size=30))
    columns = {
        name: c.to_numpy().reshape(30, -1)[picks] for name, c in mixed_panel.to_frame().items()
    }
    covariates = {name: columns[name] for name in COVARIATES}
    resampled = sb.Panel.from_arrays(columns["time"], columns["x"], covariates=covariates)
    again = {r.model.name: r for r in sb.select(resampled, COVARIATES, "linear").models}
    rows, partition = ranking.models[:4], ranking.follow_ups.partition
    weights = np.bincount(picks, minlength=30)[np.argsort(mixed_panel.ids)][None].astype(float)
    found = partition.log_evidence(weights, [row.model for row in rows], 0)[0]
    expected = np.array([again[row.model.name].log_evidence for row in rows])
    assert found - found[0] == pytest.approx(expected - expected[0], abs=0.7)


def test_stretches_add_up_to_their_individuals(mixed_ranking):
    described = mixed_ranking.described
    mode, laws = described.mode, described.family.default_laws
    readings = described.family.readings
    early = np.arange(len(readings.rows)) - readings.firsts[readings.owner] < 5
    with float64():
        whole, halves = Quadratics(mode), Quadratics(mode, early.astype(int))
    found = [
        one.log_evidence(np.ones(len(one.values)), mode.free[None], laws) for one in (whole, halves)
    ]
    assert found[0] == pytest.approx(found[1], abs=1e-6)


def test_stability_and_accumulation(mixed_ranking):
    table = mixed_ranking.stability(30).to_frame()
    assert table.loc[("term", "shift:dose"), "chosen"] > 0.9
    assert table.loc[("term", "shift:z"), "chosen"] < 0.5
    accumulation = mixed_ranking.follow_ups.accumulation
    expected = [row.log_evidence for row in mixed_ranking.models[:4]]
    assert accumulation.log_evidence[-1, :4] == pytest.approx(expected)
    assert np.isfinite(accumulation.log_evidence).all() and accumulation.sizes[-1] == 30


@pytest.mark.slow
def test_only_models_of_the_space_compete(mixed_panel):
    ranking = sb.select(mixed_panel, COVARIATES, "constant", draws=256)
    assert ranking.stability(5).models == ranking.count == 4


@pytest.mark.slow
def test_a_wider_prior_penalises_an_idle_covariate(mixed_ranking):
    found = mixed_ranking.sensitivity([1, 4])
    assert found.inclusion["shift:z"][1] < found.inclusion["shift:z"][0]
    assert min(found.inclusion["shift:dose"]) > 0.95
