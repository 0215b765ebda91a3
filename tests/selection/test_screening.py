import functools

import jax
import numpy as np
import oracles
import pytest

import sdebf_jax as sb
from sdebf_jax.kernels.subsets import every_subset
from sdebf_jax.runtime import float64


def data_with(p, seed=0, n=100):
    return oracles.paths(seed, n, [1, 0.5, -0.25, 0.15, *np.zeros(p - 3)], rho=0.5)


@float64()
def test_doubling_gives_every_subset():
    rng = np.random.default_rng(0)
    root, a, mean = rng.standard_normal((6, 4)), rng.standard_normal(4), rng.standard_normal(4)
    found = jax.jit(every_subset, static_argnums=3)(a, root.T @ root, mean, (1, 2, 1))[0].tolist()
    for number in range(8):
        used = [j for bit, own in enumerate([[3], [1, 2], [0]]) if number >> bit & 1 for j in own]
        gram = root[:, used].T @ root[:, used]
        expected = oracles.log_gaussian_mean(a[used], gram, mean[used], 1.0)
        assert found[number] == pytest.approx(expected, abs=1e-10)


@functools.cache
def ranked(strategy):
    """A space with a category, a forced term, a covariate in both roles and two drifts."""
    data = data_with(3)
    columns = {**dict(zip(data.names, data.z, strict=True)), "kind": np.resize(list("abc"), 100)}
    columns["z2"] = columns["z2"] + 50
    panel = sb.Panel.from_arrays(data.time, data.x, covariates=columns, sigma=1)
    drifts = ["linear", "double-well"]
    return sb.select(
        panel, list(columns), drifts, shifts="z2", always="z1", top=5, strategy=strategy
    )


@pytest.mark.parametrize(("strategy", "tolerance"), [("enumeration", 0.005), ("search", 0.01)])
def test_screening_agrees_with_scoring_every_model(strategy, tolerance):
    exact, screened = ranked("exact"), ranked(strategy)
    assert screened.strategy == strategy and screened.inclusion_error < tolerance
    for field in ("inclusion", "term_inclusion", "drift_probability"):
        assert getattr(screened, field) == pytest.approx(getattr(exact, field), abs=tolerance)
    for mine, true in zip(screened.models, exact.models[:5], strict=True):
        assert mine.model == true.model
        assert mine.log_evidence == pytest.approx(true.log_evidence, abs=1e-3)
        assert mine.probability == pytest.approx(true.probability, abs=2 * tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drift", "prior", "n"),
    [
        ("linear", "normal:0.3,0.5", 100),
        ("linear", "default", 20_000),
        ("linear", "default", 3),
        ("poly:3", "default", 100),
        ("tanh(b0 + b1*x)", "default", 100),
    ],
)
def test_enumeration_for_other_drifts_priors_and_sizes(drift, prior, n):
    data = data_with(6, n=n)
    exact, screened = (
        sb.select(data.panel(), data.names, drift, prior=prior, strategy=strategy)
        for strategy in ("exact", "enumeration")
    )
    assert screened.inclusion == pytest.approx(exact.inclusion, abs=0.005)


@pytest.mark.slow
def test_search_agrees_with_enumeration_of_twenty():
    data = data_with(20)
    full, found = (sb.select(data.panel(), data.names, strategy=s) for s in ("auto", "search"))
    assert (full.count, full.strategy) == (2**20, "enumeration")
    assert found.inclusion == pytest.approx(full.inclusion, abs=0.01)


@pytest.mark.slow
def test_search_finds_three_among_a_hundred():
    data = data_with(100, n=3000)
    ranking = sb.select(data.panel(), data.names)
    assert ranking.strategy == "search" and ranking.inclusion_error < 0.01
    assert ranking.median_model.covariates == ("z0", "z1", "z2")


def test_a_large_space_needs_gaussian_effects():
    data = data_with(13, n=3)
    with pytest.raises(ValueError, match="limit is 12"):
        sb.select(data.panel(), data.names, prior="uniform:-1,1")
