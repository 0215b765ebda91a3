import numpy as np
import oracles
import pytest

import sdebf_jax as sb
from sdebf_jax.kernels import Statistics


def polynomial_model(q, size, prior):
    return sb.Model(f"poly:{size - 1}", [f"z{j}" for j in range(q - 1)], prior=prior)


@pytest.mark.parametrize(
    "seed", [*range(16), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(16, 200))]
)
def test_any_n_wrong_models_and_awkward_priors(seed):
    rng = np.random.default_rng(seed)
    q, size, n = rng.choice([1, 4]), rng.choice([1, 2, 2]), 10 ** rng.uniform(0, 8)
    u, V = oracles.random_statistics(rng, q, size, n)
    mean, sd = rng.choice([0, 0, 0.5, -2, 1]), rng.choice([0.01, 0.1, 1, 1, 30])
    result = sb.evidence(Statistics(u, V), polynomial_model(q, size, sb.priors.normal(mean, sd)))
    expected = oracles.polar_evidence(u, V, (mean, sd), oracles.normal_log_prior(mean, sd))
    assert result.reliable and result.error < 1e-3
    assert abs(result.log_evidence - expected) < 1e-4 + result.error


@pytest.mark.parametrize("product", [0.05, 0.2, 0.24, 0.249, -0.3])
def test_twin_peaks_along_one_ray(product):
    """With equal narrow priors, either factor may be the small one."""
    u, V = np.array([[1e8 * product]]), np.full((1, 1, 1, 1), 1e8)
    result = sb.evidence(Statistics(u, V), polynomial_model(1, 1, "normal:1,0.01"))
    expected = oracles.polar_evidence(u, V, (1, 0.01), oracles.normal_log_prior(1, 0.01))
    assert result.reliable and result.log_evidence == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("n", [1, 40, 3000])
def test_default_prior_is_the_documented_one(n):
    data = oracles.paths(n, n, [1, 0.5, 0, 0])
    result = sb.evidence(data.panel(), sb.Model("linear", data.names))
    assert result.log_evidence == pytest.approx(oracles.default_evidence(data, 2), abs=2e-4)


@pytest.mark.parametrize(
    ("prior", "sampler"),
    [
        ("default", "importance"),
        pytest.param("default", "smc", marks=pytest.mark.slow),
        pytest.param("normal:0.3,1", "smc", marks=pytest.mark.slow),
    ],
)
def test_exchanging_the_blocks_changes_nothing(prior, sampler):
    """A cubic with one covariate is integrated over the covariates' directions."""
    data = oracles.paths(1, 30, [1, 0.5])
    model = sb.Model("poly:3", data.names, prior=prior)
    result, plain = (sb.evidence(data.panel(), model, method=m) for m in ("auto", sampler))
    assert result.method == "quadrature" and plain.error < 0.03
    assert abs(result.log_evidence - plain.log_evidence) < 4 * plain.error


@pytest.mark.slow
def test_many_covariates():
    u, V = oracles.random_statistics(np.random.default_rng(5), 11, 2, 500)
    result = sb.evidence(Statistics(u, V), polynomial_model(11, 2, "normal:0.2,1"))
    expected = oracles.polar_evidence(u, V, (0.2, 1), oracles.normal_log_prior(0.2, 1))
    assert result.log_evidence == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("drift", ["poly:3", pytest.param("poly:5", marks=pytest.mark.slow)])
def test_states_far_from_zero(drift):
    """Shifting the state only changes a polynomial's coordinates, which the default ignores."""
    data = oracles.paths(2, 50, [1, 0.5])
    near, far = (
        sb.evidence(data._replace(x=data.x + offset).panel(), sb.Model(drift, data.names))
        for offset in (0, 1e5)
    )
    assert far.log_evidence == pytest.approx(near.log_evidence, abs=1e-6)


@pytest.mark.parametrize("mean", [0, pytest.param(0.5, marks=pytest.mark.slow)])
def test_a_stated_prior_on_powers_of_a_state_far_from_zero(mean):
    """The panel's own basis is well conditioned. The user's V is not, and the error must say so."""
    data = oracles.paths(2, 50, [1], drift=lambda x: 3 * (0.5 - x))
    data, model = data._replace(x=data.x + 1e5), polynomial_model(1, 4, sb.priors.normal(mean, 1))
    u, V = oracles.precise_statistics(data, 4)
    expected = oracles.precise_evidence(u, V, mean)
    found = sb.evidence(data.panel(), model)
    assert found.reliable and found.log_evidence == pytest.approx(expected, abs=1e-6)
    bare = sb.evidence(Statistics(np.float64(u)[None], np.float64(V)[None, :, None]), model)
    assert abs(bare.log_evidence - expected) < bare.error < 0.2


def test_refuses_what_it_cannot_do():
    data = oracles.paths(2, 5, [1])
    with pytest.raises(ValueError, match="Quadrature needs"):
        sb.evidence(data.panel(), sb.Model("linear", prior="uniform:-1,1"), method="quadrature")


def test_every_method_owns_up_to_rounding():
    def without_error(key, likelihood, prior):
        return sb.kernels.LogEvidence(1e9, 0.0, 1.0, status=0, estimator=3)

    panel = oracles.paths(2, 5, [1]).panel()
    assert np.spacing(1e9) < sb.evidence(panel, method=without_error).error < 1e-4
