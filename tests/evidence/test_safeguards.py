"""Each safeguard of the samplers, on a problem that needs it; and a likelihood of a new kind."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from scipy import integrate, stats

import sdebf_jax as sb
from sdebf_jax.inference.estimators import about_modes, importance, methods
from sdebf_jax.inference.estimators.mixture import Mixture
from sdebf_jax.kernels.interfaces import Estimator, Params, Status
from sdebf_jax.runtime import float64, jax_key


class Readings(NamedTuple):
    """y ~ N(beta, nuisance^2): nothing like the paper's model, and with no quadratic form."""

    y: jax.Array

    def __call__(self, params):
        return jax.scipy.stats.norm.logpdf(self.y, params.beta[0], params.nuisance).sum()


class MeanAndScale(NamedTuple):
    """beta ~ N(0, 1) and log nuisance ~ N(0, 1)."""

    free: np.ndarray = np.ones(2, bool)

    def draw(self, key, count):
        return jax.random.normal(key, (2, count))

    def log_density(self, z):
        return jax.scipy.stats.norm.logpdf(z)

    def params(self, z):
        return Params(z[:0], z[:0], z[:1], jnp.exp(z[1]))

    def linear_part(self, params):
        return None


Y = np.array([0.3, 1.9, -0.4, 1.1])


def evidence_of_readings():
    def given(log_sd):
        law = stats.multivariate_normal(cov=1 + np.exp(2 * log_sd) * np.eye(len(Y)))
        return law.pdf(Y) * stats.norm.pdf(log_sd)

    return np.log(integrate.quad(given, -4, 6)[0])


def agrees(found, expected, limit):
    return found.reliable and abs(found.value - expected) < 4 * found.error < 4 * limit


@pytest.mark.parametrize(
    "method",
    [
        methods.Auto(),
        methods.Importance(),
        methods.PriorDraws(),
        pytest.param(methods.SMC(2**12), marks=pytest.mark.slow),
    ],
)
@float64()
def test_a_new_likelihood_and_prior_need_no_change_to_any_estimator(method):
    assert agrees(method(jax_key(0), Readings(Y), MeanAndScale()), evidence_of_readings(), 0.03)


@pytest.mark.parametrize(("shape", "status"), [(0.2, Status.OK), (0.9, Status.HEAVY_TAIL)])
def test_weights_with_a_heavy_tail_are_not_believed(shape, status):
    """The weights are 1 plus a small Pareto variable, so there are many effective draws."""
    one = np.ones(1)
    proposal = Mixture(one, np.zeros((1, 1)), np.ones((1, 1, 1)), 8 * one, None)
    rng = np.random.default_rng(0)

    def density(points):
        tail = stats.genpareto.ppf(
            rng.permutation(np.arange(0.5, len(points))) / len(points), shape
        )
        return proposal.guarded().log_density(points) + np.log1p(0.01 * tail), points

    found = importance.integrate(density, proposal, rng, 1.0, 4096, 4096).evidence
    assert found.ess > 1000 and found.status == status


def test_the_pareto_limit_tightens_for_few_draws():
    assert [importance.pareto_limit(n) for n in (100, 1000, 10**5)] == pytest.approx(
        [0.5, 2 / 3, 0.7]
    )


@float64()
def test_a_search_that_keeps_finding_modes_is_not_believed(monkeypatch):
    monkeypatch.setattr(about_modes, "MAX_SEARCHES", 1)  # so no second one can confirm the first
    found = methods.Importance()(jax_key(0), Readings(Y), MeanAndScale())
    assert found.status == Status.INCOMPLETE_SEARCH and found.error < 0.005


@float64()
def test_auto_falls_back_on_smc_when_importance_sampling_fails(monkeypatch):
    """A proposal far out in the tail leaves importance sampling with a few weights."""
    monkeypatch.setattr(
        importance,
        "adapt",
        lambda _, mixture, __: dataclasses.replace(mixture, centre=mixture.centre + 50),
    )
    problem = jax_key(0), Readings(Y), MeanAndScale()
    assert not methods.Importance(2**12, 0.1)(*problem).reliable
    found = methods.Auto(2**12, 0.1)(*problem)
    assert found.estimator == Estimator.SMC and agrees(found, evidence_of_readings(), 0.05)


def test_smc_copes_with_a_drift_that_half_the_prior_leaves_undefined():
    data = oracles.paths(0, 3, [1], steps=20)
    model = sb.Model("b0-sqrt(b1)*x", prior="normal:0,1")
    x, dx, dt, _ = data.flat()
    (b0, root), log_weights = (rule.T for rule in oracles.product_rule(-6, 6, 300, 2))
    b = b0[:, None] - np.abs(root)[:, None] * x  # b1 = root^2, each reached twice
    heights = oracles.log_gaussian_mean((b @ dx)[:, None], (b**2 @ dt)[:, None, None], 0.0, 1.0)
    density = stats.norm.pdf(b0) * stats.norm.pdf(root**2) * np.abs(root)
    expected = np.log(np.exp(heights + log_weights) @ density)
    found = sb.evidence(data.panel(), model, method="smc", draws=2**12)
    assert found.reliable and abs(found.log_evidence - expected) < 4 * found.error < 0.15


@pytest.mark.parametrize(
    ("drift", "message"), [("sqrt(-1 - b0^2) * x", "undefined"), ("b0*x + b1*(2*x)", "collinear")]
)
def test_a_model_that_cannot_be_scored_is_refused(drift, message):
    with pytest.raises(ValueError, match=message):
        sb.evidence(oracles.paths(0, 3, [1]).panel(), sb.Model(drift))
