"""Estimated diffusions, against direct maximisation of the Euler likelihood."""

import numpy as np
import pytest
from checks.paths import euler, panel
from scipy import optimize, stats

import sdebf_jax as sb


def positive(seed, n, steps, power):
    data = euler(
        seed,
        n,
        steps,
        level=3.0,
        effect=0,
        sigma=lambda x, a: 0.3 * x**power,
        x0=np.linspace(1, 6, n),
    )
    return data["state"], sb.Panel.from_arrays(data["time"], data["state"])


def euler_log_likelihood(states, b0, b1, scale, power, dt=0.02):
    x = states[:, :-1]
    mean, sd = x + (b0 + b1 * x) * dt, scale * x**power * np.sqrt(dt)
    return stats.norm.logpdf(states[:, 1:], mean, sd).sum()


def maximum(states, scale=None, power=None):
    def unpack(theta):
        return theta[0], theta[1], scale or np.exp(theta[2]), theta[3] if power is None else power

    found = optimize.minimize(
        lambda theta: -euler_log_likelihood(states, *unpack(theta)),
        [3, -1, -1, 0.5],
        jac="3-point",
        options={"gtol": 1e-6},
    )
    return unpack(found.x), -found.fun


@pytest.mark.parametrize("scale", [None, 0.25])
def test_the_exponent_is_the_joint_maximum(scale):
    states, data = positive(0, 10, 60, 0.8)
    noise = sb.prepare(data, sb.Model(diffusion=sb.diffusions.power(scale=scale), plain=True)).noise
    expected = maximum(states, scale)[0]
    assert (noise.scale, noise.power) == pytest.approx(expected[2:], abs=1e-6)
    assert noise.to_dict()["power_error"] > 0


def test_the_exponents_error_matches_its_scatter():
    model = sb.Model(diffusion="power", plain=True)
    found = [sb.prepare(positive(seed, 10, 60, 0.8)[1], model).noise for seed in range(40)]
    scores = np.array([(noise.power - 0.8) / noise.power_error for noise in found])
    assert abs(scores.mean()) < 3 / np.sqrt(40) and 0.7 < scores.std() < 1.3


def test_the_exponent_ignores_units():
    states, data = positive(1, 10, 60, 1.2)
    other = sb.Panel.from_arrays(1e-6 * np.arange(61), 1e4 * states)
    first, second = (
        sb.prepare(one, sb.Model(diffusion="power", plain=True)).noise for one in (data, other)
    )
    assert first.power == pytest.approx(second.power, abs=1e-6)


def test_families_are_compared_on_the_full_likelihood():
    states, data = positive(2, 10, 200, 1.0)
    comparison = sb.compare_diffusions(data)
    values = {row.diffusion.name: row.log_likelihood for row in comparison.candidates}
    for name, power in {"constant": 0, "sqrt": 0.5, "proportional": 1, "power": None}.items():
        assert values[name] == pytest.approx(maximum(states, power=power)[1], abs=1e-6)
    assert comparison.best.name == "proportional"
    assert list(comparison.to_frame()["family"]) == list(values)


def test_auto_ranks_under_the_best_family_and_shows_the_table():
    data = positive(2, 10, 200, 1.0)[1]
    chosen, stated = (
        sb.select(data, diffusion=name, plain=True) for name in ("auto", "proportional")
    )
    assert chosen.models[0].log_evidence == pytest.approx(stated.models[0].log_evidence)
    assert len(chosen.to_dict()["diffusion"]["comparison"]) == 5 and "score" in str(chosen)
    assert sb.evidence(chosen.prepared, chosen.best).log_evidence == pytest.approx(
        chosen.models[0].log_evidence
    )


@pytest.mark.parametrize("family", ["sqrt", "power"])
def test_every_individual_with_a_non_positive_state_is_named(family):
    states = np.exp(np.random.default_rng(0).normal(size=(300, 8)))
    states[168, 3], states[224, 5] = -1, 0
    data = sb.Panel.from_arrays(np.arange(8), states)
    with pytest.raises(
        ValueError, match=r"individual '168', time 3 .* 2 individuals: '168', '224'"
    ):
        sb.select(data, diffusion=family, plain=True)
    assert family in sb.compare_diffusions(data, families=["constant", family]).refused


def test_long_paths_keep_their_own_sigmas():
    sigmas = np.linspace(1, 8, 8)
    data = panel(3, 8, 1000, effect=0, sigma=lambda x, a: sigmas)
    noise = sb.prepare(data, sb.Model(diffusion="individual", plain=True)).noise
    np.testing.assert_allclose(noise.scale * noise.factors, sigmas, rtol=4 / np.sqrt(2000))


def test_short_paths_do_not_inflate_the_evidence():
    """With one true sigma, plug-in variances from 5 increments would raise it by two thirds."""
    data = panel(4, 2000, 5, effect=0, rate=5.0)
    own, pooled = (
        sb.select(data, diffusion=name, plain=True) for name in ("individual", "constant")
    )
    assert own.models[0].log_evidence == pytest.approx(pooled.models[0].log_evidence, rel=0.01)
    assert "shrunk" in str(own)


def test_the_likelihood_by_individual_integrates_the_sigmas_out():
    data = euler(5, 30, 6, rate=0, sigma=lambda x, a: np.geomspace(0.5, 3, 30))
    moves = np.diff(data["state"])

    def loss(point):
        law = stats.multivariate_t(np.zeros(6), np.exp(point[0]) * np.eye(6), df=np.exp(point[1]))
        return -law.logpdf(moves).sum()

    row = sb.compare_diffusions(sb.Panel.from_arrays(**data), sb.Model("zero"), ["individual"])
    expected = -optimize.minimize(loss, [-4, 1]).fun
    assert row.candidates[0].log_likelihood == pytest.approx(expected, abs=1e-4)


def test_sigmas_that_cannot_be_estimated_are_refused():
    with pytest.raises(ValueError, match="at least 5 increments"):
        sb.select(panel(0, 50, 2), diffusion="individual", plain=True)
    data = euler(0, 5, 20)
    data["state"][3] = 1.5
    with pytest.raises(ValueError, match="never changes for the individuals '3'"):
        sb.select(sb.Panel.from_arrays(**data), diffusion="individual", plain=True)
    with pytest.raises(ValueError, match="do not determine an exponent"):
        sb.select(panel(0, 5, 20, level=1e6), diffusion="power", plain=True)
