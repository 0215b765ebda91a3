"""Every estimator, held to the same contract on problems with known answers."""

import functools
import math

import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from scipy import special, stats

import sdebf_jax as sb
from sdebf_jax import priors
from sdebf_jax.kernels import Statistics

SAMPLERS = ["auto", "importance", "prior", "smc"]
ONE_PATH = sb.Panel.from_arrays([0, 1], [0, 1], sigma=1)
DRIFTS = {
    "linear": (2, lambda x, b: b[0] + b[1] * x),
    "tanh(b0 + b1*x)": (2, lambda x, b: np.tanh(b[0] + b[1] * x)),
    "sin(b0 + b1*x)": (2, lambda x, b: np.sin(b[0] + b[1] * x)),
    "poly:2": (3, lambda x, b: b[0] + b[1] * x + b[2] * x**2),
}
LAWS = {
    "normal:0,1": stats.norm(0, 1),
    "normal:0.5,0.4": stats.norm(0.5, 0.4),
    "uniform:-1.5,1": stats.uniform(-1.5, 2.5),
    "truncated:0,1,-inf,0.4": stats.truncnorm(-np.inf, 0.4),
}


def agrees(result, expected, limit=0.05):
    assert result.reliable and result.error < limit
    assert abs(result.log_evidence - expected) < 4 * result.error + 1e-6


def only_beta(law):
    return sb.Model("constant", prior=priors.each(xi=priors.fixed(1), beta=law))


@pytest.mark.parametrize(
    "method", ["auto", "importance", "prior", pytest.param("smc", marks=pytest.mark.slow)]
)
def test_normalising_constants_are_kept(method):
    agrees(sb.evidence(ONE_PATH, only_beta("normal:0,1"), method=method), -0.096574)
    cut = only_beta(priors.truncated_normal(0, 1, low=0))
    agrees(sb.evidence(ONE_PATH, cut, method=method), 0.322465)


def test_no_overflow():
    panel = sb.Panel.from_arrays([0, 1], np.tile([0.0, 1.0], (10_000, 1)), sigma=1)
    assert float(sb.evidence(panel, only_beta("normal:0,1"))) == pytest.approx(4994.8948, abs=1e-4)


@functools.cache
def random_problem(seed):
    """A panel, a model, and its evidence by brute force."""
    rng = np.random.default_rng(seed)
    drift, law = rng.choice(list(DRIFTS)), rng.choice(list(LAWS))
    size, b = DRIFTS[drift]
    truth = rng.normal(0, 0.8, 2)
    xi = [rng.normal(1, 0.5), *rng.normal(0, 0.5, 2)]
    n = rng.integers(1, 4 if size == 3 else 12)
    data = oracles.paths(seed, n, xi, lambda x: np.sin(truth[0] + truth[1] * x), steps=20)
    xi_law = (0.0, 1.0) if rng.random() < 0.5 else (0.5, 0.7)
    prior = priors.each(xi=priors.normal(*xi_law), beta=str(law))
    expected = oracles.grid_evidence(data, b, size, xi_law, LAWS[law], 72 if size == 3 else 200)
    return data.panel(), sb.Model(str(drift), data.names, prior=prior), expected


@pytest.mark.parametrize("method", ["auto", "prior"])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]
)
def test_agrees_with_brute_force(method, seed):
    panel, model, expected = random_problem(seed)
    result = sb.evidence(panel, model, method=method)
    assert result.reliable and result.error < (0.005 if method == "auto" else 0.05)
    assert abs(result.log_evidence - expected) < 4 * result.error + 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("method", SAMPLERS)
def test_errors_are_calibrated(method):
    gaps, errors = [], []
    for seed in range(200):
        panel, model, expected = random_problem(seed)
        draws = {"prior": 2**17, "smc": 2**13}.get(method)
        result = sb.evidence(panel, model, method=method, seed=seed, draws=draws)
        if result.reliable:
            gaps.append(abs(result.log_evidence - expected))
            errors.append(result.error)
    gaps, errors = np.array(gaps), np.array(errors)
    covered = np.mean(gaps <= 1.96 * errors + 1e-4)  # the oracle's own accuracy
    print(f"{method}: {len(gaps)} reliable, {covered:.3f} covered, largest gap {gaps.max():.2g}")
    assert len(gaps) >= 180 and covered >= 0.9
    assert np.all(gaps <= 5 * errors + 1e-3)


@pytest.mark.parametrize("method", ["importance", "prior"])
def test_scatter_over_seeds_matches_the_stated_error(method):
    data = oracles.paths(3, 15, [1, 0.5, -0.4, 0.3])
    model = sb.Model("linear", data.names, prior="normal:0,1")
    u, V = data.statistics(2)
    expected = oracles.polar_evidence(u, V, (0, 1), oracles.normal_log_prior(0, 1))
    results = [sb.evidence(Statistics(u, V), model, method=method, seed=s) for s in range(30)]
    ratios = np.array([(result.log_evidence - expected) / result.error for result in results])
    assert all(result.reliable for result in results)
    assert 0.5 < np.sqrt(np.mean(ratios**2)) < 1.5


def test_collapsed_and_starved_runs_are_marked():
    data = oracles.paths(4, 10_000, [1, 0.5, -0.4, 0.3], steps=5)
    model = sb.Model("linear", data.names, prior="normal:0,1")
    collapsed = sb.evidence(data.panel(), model, method="prior")
    assert not collapsed.reliable and collapsed.ess < 5 and "UNRELIABLE" in str(collapsed)
    assert "unreliable" in [notice.code for notice in collapsed.warnings]
    assert not sb.evidence(data.panel(), model, method="importance", draws=20).reliable
    ranking = sb.select(data.panel(), data.names, prior="normal:0,1", method="prior", draws=50)
    assert not any(row.reliable for row in ranking.models) and "UNRELIABLE" in str(ranking)


@pytest.mark.parametrize("n", [30, 1e7])
@pytest.mark.parametrize("size", [pytest.param(3, marks=pytest.mark.slow), 12])
def test_many_coefficients_at_any_n(n, size):
    """With all but two covariates' coefficients held near zero, the oracle swaps the blocks."""
    rng = np.random.default_rng(size)
    root = np.sqrt(n / 400) * rng.standard_normal((400, size * size))
    w = np.outer(np.append([1, 0.5], np.zeros(size - 2)), rng.standard_normal(size))
    u = (root.T @ (root @ w.ravel() + rng.standard_normal(400))).reshape(size, size)
    V = (root.T @ root).reshape([size] * 4)
    names = [f"z{j}" for j in range(size - 1)]
    prior = priors.each({name: priors.normal(0, 1e-12) for name in names[1:]})
    result = sb.evidence(Statistics(u, V), sb.Model(f"poly:{size - 1}", names, prior=prior))
    swapped = u[:2].T, V[:2, :, :2].transpose(1, 0, 3, 2)
    assert result.method == "importance"
    agrees(result, oracles.polar_evidence(*swapped, (0, 1), oracles.normal_log_prior(0, 1)), 0.005)


@pytest.mark.parametrize("product", [0.7, 5.0])
def test_uniform_prior_with_the_estimate_inside_and_outside(product):
    """The product w of two U(-2, 2) has density log(4 / |w|) / 8."""
    n, model = 1e6, sb.Model("constant", prior="uniform:-2,2")
    result = sb.evidence(Statistics(np.array([[n * product]]), np.full((1, 1, 1, 1), n)), model)
    w = np.linspace(0.69, 0.71, 20_001) if product < 4 else 4 - np.linspace(1e-10, 4e-5, 20_001)
    heights = n * (product * w - w**2 / 2) + np.log(np.log(4 / w) / 8)
    agrees(result, special.logsumexp(heights) + math.log(abs(w[1] - w[0])), 0.005)


@pytest.mark.slow
def test_periodic_drift_loses_no_mode():
    data = oracles.paths(5, 150, [3], lambda x: np.sin(1 + 2 * x), steps=20)
    prior = priors.each(xi="normal:0,2", beta="normal:0,3")
    result = sb.evidence(data.panel(), sb.Model("sin(b0 + b1*x)", prior=prior))
    x, dx, dt, _ = data.flat()
    # Shifting b0 by pi only flips the sign, which xi absorbs; so does negating both.
    b0, b1 = np.meshgrid(np.linspace(0.5, 1.5, 61), np.linspace(1.7, 2.3, 61))
    b = np.sin(b0.reshape(-1, 1) + b1.reshape(-1, 1) * x)
    heights = oracles.log_gaussian_mean((b @ dx)[:, None], (b**2 @ dt)[:, None, None], 0.0, 2.0)
    copies = stats.norm.pdf(b0.reshape(-1, 1) + np.pi * np.arange(-8, 9), 0, 3).sum(axis=1)
    weights = 2 * copies * stats.norm.pdf(b1.ravel(), 0, 3) / 60 * 0.01
    agrees(result, special.logsumexp(heights, b=weights), 0.005)


@pytest.mark.parametrize(
    "drift", [pytest.param("linear", marks=pytest.mark.slow), "tanh(b0 + b1*x)"]
)
def test_shifts(drift):
    data = oracles.paths(6, 8, [1, 0.4], shifts=[0.8])
    model = sb.Model(drift, data.names, shifts=data.names, prior="normal:0.2,1")
    law = stats.norm(0.2, 1)
    expected = oracles.grid_evidence(data, DRIFTS[drift][1], 2, (0.2, 1.0), law, 200, shift=True)
    agrees(sb.evidence(data.panel(), model), expected, 0.005)


@pytest.mark.slow
def test_default_prior_is_one_prior_for_all_methods():
    data = oracles.paths(7, 3, [1, 0.4], shifts=[0.8])
    model = sb.Model("linear", data.names, shifts=data.names)
    agrees(
        sb.evidence(data.panel(), model, method="prior"), float(sb.evidence(data.panel(), model))
    )


def test_a_kink_refines_the_table():
    data = oracles.paths(8, 150, [2], lambda x: -np.abs(x - 0.4), steps=20)
    model = sb.Model(sb.drifts.function(lambda x, b: jnp.abs(x - b[0]), 1), prior="normal:0,1")
    expected = oracles.grid_evidence(
        data, lambda x, b: abs(x - b[0]), 1, (0, 1), stats.norm(), 3000
    )
    agrees(sb.evidence(data.panel(), model), expected, 0.005)


@pytest.mark.parametrize("method", [pytest.param("auto", marks=pytest.mark.slow), "prior"])
def test_numpyro_priors(method):
    dist = pytest.importorskip("numpyro.distributions")
    data = oracles.paths(9, 4, [1, 0.4])
    b = DRIFTS["linear"][1]
    for law, same in [
        (dist.Uniform(-1.5, 1.0), stats.uniform(-1.5, 2.5)),
        (dist.Normal(jnp.full(2, 0.5), 0.75), stats.norm(0.5, 0.75)),
    ]:
        model = sb.Model("linear", data.names, prior=priors.each(beta=law))
        expected = oracles.grid_evidence(data, b, 2, (0.0, 1.0), same)
        agrees(sb.evidence(data.panel(), model, method=method), expected)


def test_a_prior_of_the_wrong_size_is_refused():
    dist = pytest.importorskip("numpyro.distributions")
    with pytest.raises(ValueError, match="draws 5 values"):
        sb.evidence(ONE_PATH, sb.Model("linear", prior=dist.Normal(jnp.zeros(5))))
