import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest

import sdebf_jax as sb
from sdebf_jax import kernels


def test_uneven_steps():
    panel = sb.Panel.from_arrays([0, 0.1, 1], [1, 2, 1], sigma=1)
    assert sb.log_likelihood(panel, sb.Model("linear"), beta=[0, 1]) == pytest.approx(-2.85)


def test_data_prepared_with_allowances_keep_their_given_sigma():
    panel = sb.Panel.from_arrays([0, 1, 2, 3], [0, 1, 3, 2])
    prepared = sb.prepare(panel, sb.Model("constant", diffusion=2.0, measurement_error=0.1))
    found = sb.log_likelihood(prepared, sb.Model("constant"), beta=[1])
    assert found == pytest.approx((2 - 3 / 2) / 2.0**2)


def test_sums_use_the_left_point():
    panel = sb.Panel.from_arrays([0, 1, 2], [0, 1, 3], covariates={"z": [0, 1, 2]}, sigma=1)
    assert sb.log_likelihood(panel, sb.Model("constant", "z"), xi=[0, 1], beta=[1]) == 1.5


def test_transforms_shifts_and_a_function_for_sigma():
    data = oracles.paths(0, 5, [1, 0.3])
    sigma = lambda x: 1 + x**2  # noqa: E731
    model = sb.Model("linear", "z0", shifts="z0", transforms={"z0": np.tanh}, diffusion=sigma)
    x, dx, dt, (_, z) = data.flat()
    drift = (1 + 0.3 * np.tanh(z)) * (0.5 - x) + 0.2 * np.tanh(z)
    expected = np.sum((drift * dx - drift**2 * dt / 2) / sigma(x) ** 2)
    found = sb.log_likelihood(data.panel(None), model, xi={"z0": 0.3}, beta=[0.5, -1], shifts=[0.2])
    assert found == pytest.approx(expected, rel=1e-12)


def test_padding_adds_nothing_and_a_lone_point_is_reported():
    rng = np.random.default_rng(0)
    states = [np.exp(0.1 * rng.standard_normal(size)) for size in (1, 2, 500)]
    panel = sb.Panel.from_arrays([np.arange(len(x)) for x in states], states)
    model = sb.Model("linear", diffusion=jnp.sqrt)
    x, dx = np.concatenate([x[:-1] for x in states]), np.concatenate([np.diff(x) for x in states])
    expected = np.sum(((1 - x) * dx - (1 - x) ** 2 / 2) / x)
    assert sb.log_likelihood(panel, model, beta=[1, -1]) == pytest.approx(expected)
    assert "idle" in [notice.code for notice in sb.evidence(panel, model).warnings]

    block = panel.increments().blocks(1024)[0]
    slope = jax.grad(
        lambda rate: kernels.log_likelihood(
            rate * (1 - block.x), block.dx, block.dt, np.sqrt(block.x)
        )
    )
    assert slope(1.0) == pytest.approx(np.sum(((1 - x) * dx - (1 - x) ** 2) / x), rel=1e-4)


def test_a_state_on_the_boundary_is_named():
    panel = sb.Panel.from_arrays([0, 1, 2, 3], [[1, 0.5, 0.0, 0.2]], id=["ann"])
    with pytest.raises(ValueError, match=r"'ann'.* time 2"):
        sb.evidence(panel, sb.Model(diffusion="sqrt", plain=True))
    with pytest.raises(ValueError, match=r"gompertz.*undefined"):
        sb.evidence(
            sb.Panel.from_arrays([0, 1, 2, 3], [1, -0.5, 1, 2]), sb.Model("gompertz", plain=True)
        )


def test_kernels_compose_with_jit_vmap_and_grad():
    data = oracles.paths(1, 6, [1, 0.3])
    x, dx, dt, g = data.flat()
    u, V = data.statistics(2)

    def height(beta):
        psi = lambda x: jnp.stack([jnp.ones_like(x), x])  # noqa: E731
        stats = kernels.sufficient_statistics(psi, x, dx, dt, g[1:], jnp.ones(len(x)))
        return kernels.bilinear_log_likelihood(stats, jnp.array([1, 0.3]), beta)

    betas = np.array([[0.5, -1.0], [0.0, 2.0]])
    xi = np.array([1, 0.3])
    expected = xi @ u - betas @ np.einsum("l,lkmj,m->kj", xi, V, xi)
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(height)))(betas), expected, rtol=1e-4)


@pytest.mark.parametrize("n", [2000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_float64_whatever_the_callers_settings(n):
    data = oracles.paths(2, n, [1, 0.5, 0.2], steps=500, rho=0.999)
    parts = [
        data._replace(x=data.x[i : i + 500], z=data.z[:, i : i + 500]) for i in range(0, n, 500)
    ]
    u, V = (sum(field) for field in zip(*(part.statistics(2) for part in parts), strict=True))
    expected = oracles.polar_evidence(u, V, (0, 1), oracles.normal_log_prior(0, 1))
    with jax.default_matmul_precision("bfloat16"), jax.numpy_dtype_promotion("strict"):
        result = sb.evidence(data.panel(), sb.Model("linear", data.names, prior="normal:0,1"))
        assert jax.config.jax_numpy_dtype_promotion == "strict"
    assert result.log_evidence == pytest.approx(expected, abs=1e-3)
    assert jnp.ones(1).dtype == jnp.float32


def test_bayes_factor_shares_increments_and_sigma():
    data = oracles.paths(3, 30, [1, 0.6])
    data.z[0, 0, :2] = np.nan
    with_z, without = sb.Model("linear", "z0", plain=True), sb.Model("linear", plain=True)
    with pytest.raises(ValueError, match="different increments"):
        sb.bayes_factor(sb.evidence(data.panel(), with_z), sb.evidence(data.panel(), without))
    with pytest.raises(ValueError, match="different diffusions"):
        sb.bayes_factor(data.panel(), sb.Model(diffusion=1.0), sb.Model(diffusion=2.0))
    full, empty = sb.select(data.panel(None), "z0", plain=True).models
    factor = sb.bayes_factor(data.panel(None), with_z, without)
    assert factor.log_value == pytest.approx(full.log_evidence - empty.log_evidence, abs=1e-4)


def test_log_i_n_against_a_known_truth():
    data = oracles.paths(4, 30, [1, 0.6])
    u, V = data.statistics(2)
    w = np.outer([1, 0.6], [0.5, -1])
    truth = np.sum(w * u) - np.einsum("lk,lkmj,mj", w, V, w) / 2
    wrong = oracles.polar_evidence(u[:1], V[:1, :, :1], (0, 1), oracles.normal_log_prior(0, 1))
    found = sb.bayes_factor(
        data.panel(), sb.Model(prior="normal:0,1"), sb.Truth("linear", [0.5, -1], {"z0": 0.6})
    )
    assert found.log_value == pytest.approx(wrong - truth, abs=1e-3)


@pytest.mark.parametrize("hidden", [{"random": {"level": 0.5}}, {"sigma_covariates": {"z0": 0.3}}])
def test_a_truth_that_the_papers_likelihood_lacks_is_refused(hidden):
    truth = sb.Truth("linear", [0.5, -1], **hidden)
    with pytest.raises(ValueError, match="use sweep"):
        sb.bayes_factor(oracles.paths(4, 30, [1, 0.6]).panel(), sb.Model(), truth)


@pytest.mark.parametrize(
    ("state", "message"), [([1.0, 1.0, 1.0, 1.0], "never changes"), ([0.0, 1.0, 3.0], "exactly")]
)
def test_sigma_that_cannot_be_estimated(state, message):
    with pytest.raises(ValueError, match=message):
        sb.evidence(sb.Panel.from_arrays(np.arange(len(state)), state), sb.Model(plain=True))
