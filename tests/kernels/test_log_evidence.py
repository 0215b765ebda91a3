"""The traceable evidence and its derivatives, against slow quadrature and its differences."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from scipy import stats

from sdebf_jax.kernels import Statistics, Status, log_evidence, prior_draw_evidence


def expected(u, V, mean, sd):
    return oracles.polar_evidence(u, V, (mean, sd), oracles.normal_log_prior(mean, sd))


@jax.jit
@jax.vmap
def with_gradient(u, V, mean, sd):
    def value(*arguments):
        found = log_evidence(Statistics(*arguments[:2]), *arguments[2:])
        return found.value, found

    return jax.grad(value, (0, 1, 2, 3), has_aux=True)(u, V, mean, sd)


@pytest.mark.parametrize(
    ("q", "k", "seed"),
    [
        (3, 2, 0),
        *(
            pytest.param(q, k, seed, marks=pytest.mark.slow)
            for q, k in [(3, 2), (4, 1), (2, 3)]
            for seed in range(1, 6)
        ),
    ],
)
@jax.enable_x64(True)
def test_value_and_gradient_from_one_individual_to_a_hundred_million(q, k, seed):
    rng, sizes = np.random.default_rng(seed), [1, 100, 1e4, 1e8]
    u, V = map(
        np.array, zip(*(oracles.random_statistics(rng, q, k, n) for n in sizes), strict=True)
    )
    mean, sd = rng.permutation([0, 0.5, -1, 0]), rng.permutation([1, 0.3, 3, 1])
    gradient, found = jax.device_get(with_gradient(u, V, mean, sd))
    assert np.all(found.status == Status.OK) and np.all(found.error < 1e-3)
    for j, n in enumerate(sizes):
        # The oracle takes directions in beta, so it is given the shorter block as that.
        ours = (u[j], V[j]) if k <= 2 else (u[j].T, V[j].transpose(1, 0, 3, 2))

        def oracle(t, direction, ours=ours, j=j, n=n):
            data, shift, widen = t * np.array(direction)
            more = 1 + data / np.sqrt(n)
            return expected(more * ours[0], ours[1] * more**2, mean[j] + shift, sd[j] + widen)

        assert found.value[j] == pytest.approx(oracle(0, [0, 0, 0]), abs=1e-3)
        by_u, by_V, by_mean, by_sd = (part[j] for part in gradient)
        by_data = (np.sum(by_u * u[j]) + 2 * np.sum(by_V * V[j])) / np.sqrt(n)
        for direction in ([1, 0, 0], [0, 1, 0.5]):
            difference = (oracle(0.005, direction) - oracle(-0.005, direction)) / 0.01
            slope = np.dot(direction, [by_data, by_mean, by_sd])
            assert slope == pytest.approx(difference, rel=0.01, abs=0.01)


@pytest.mark.slow
@jax.enable_x64(True)
def test_a_fixed_coefficient_gives_the_conjugate_answer_and_its_curvature():
    """With xi = m and beta ~ N(0, s^2), the evidence is that of a normal mean."""
    u, V = 3.0, 2.0

    def ours(x):
        one = Statistics(jnp.full((1, 1), u), jnp.full((1, 1, 1, 1), V))
        return log_evidence(one, mean=(x[0], 0.0), sd=(0.0, x[1])).value

    def conjugate(x):
        variance = (x[0] * x[1]) ** 2
        return (u**2 * variance / (1 + V * variance) - jnp.log1p(V * variance)) / 2

    x = jnp.array([1.5, 0.8])
    for found, wanted in zip(
        *(jax.jacfwd(jax.value_and_grad(f))(x) for f in (ours, conjugate)), strict=True
    ):
        np.testing.assert_allclose(found, wanted, rtol=1e-4)


def test_float32_says_when_rounding_spoils_it():
    u, V = (
        jnp.array([1.0, 1e8, np.nan]).reshape(3, 1, 1),
        jnp.array([1.0, 1e8, 1]).reshape(3, 1, 1, 1, 1),
    )
    found = jax.vmap(log_evidence)(Statistics(u, V))
    assert found.status.tolist() == [Status.OK, Status.INACCURATE, Status.NOT_FINITE]
    for j in range(2):
        wanted = expected(np.float64(u[j]), np.float64(V[j]), 0, 1)
        assert abs(found.value[j].item() - wanted) < found.error[j] + 1e-5


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [((3, 3), {}, "at most 2"), ((5, 3, 2), {}, "vmap"), ((3, 2), {"sd": np.ones(5)}, "a pair")],
)
def test_shapes_are_checked(shape, options, message):
    with pytest.raises(ValueError, match=message):
        log_evidence(Statistics(np.zeros(shape), np.zeros(2 * shape)), **options)


def test_prior_draws_take_any_pytree_and_count_undefined_draws_as_zero():
    dist = pytest.importorskip("numpyro.distributions")

    def likelihood(draw):  # e^b for b > 0
        return jnp.log(jnp.sqrt(draw["b"])) * 0 + draw["b"]

    def prior(key):
        return {"b": jax.random.normal(key)}

    wanted, key = 0.5 + np.log(stats.norm.cdf(1)), jax.random.key(0)
    for found in (
        prior_draw_evidence(key, likelihood, prior, 100_001),
        prior_draw_evidence(key, lambda b: likelihood({"b": b}), dist.Normal(), 100_001),
    ):
        assert found.reliable and abs(found.value - wanted) < 4 * found.error < 0.03
    assert (
        prior_draw_evidence(key, lambda b: -1e4 * b**2, jax.random.normal, 999).status
        == Status.FEW_DRAWS
    )
    assert (
        prior_draw_evidence(key, lambda b: b * np.nan, jax.random.normal).status
        == Status.NOT_FINITE
    )


def test_the_memory_of_prior_draws_does_not_follow_their_number():
    def memory(draws):
        def kernel(key):
            return prior_draw_evidence(key, lambda b: -(b**2), jax.random.normal, draws, 256)

        return (
            jax.jit(kernel).lower(jax.random.key(0)).compile().memory_analysis().temp_size_in_bytes
        )

    assert memory(2**30) < 2 * memory(2**10) < 2**20


@jax.enable_x64(True)
def test_a_batch_gives_the_fine_rule_to_those_that_need_it():
    """The usual rule errs by over 2e-4 near u = 0. The batch is no multiple of its pieces."""
    u, V = np.linspace(-900, 900, 19).reshape(-1, 1, 1), np.full((1, 1, 1, 1), 1e4)
    found = jax.vmap(lambda u: log_evidence(Statistics(u, V), 1.0, 30.0))(u)
    assert found.reliable.all() and found.error.max() < 2e-4
    np.testing.assert_allclose(found.value, [expected(one, V, 1, 30) for one in u], 0, 2e-4)
