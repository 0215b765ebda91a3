"""The Euler kernel as a user's own JAX code would call it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sdebf_jax.kernels import noise
from sdebf_jax.kernels.paths import euler_paths

KEY = noise.stream_key(0, "state")


def linear(x, beta):
    return beta[0] + beta[1] * x


@pytest.mark.parametrize(
    ("dtype", "x64", "tolerance"),
    [(np.float32, False, 1e-5), (np.float32, True, 1e-5), (np.float64, True, 1e-12)],
)
def test_follows_a_plain_loop_in_the_dtype_given(dtype, x64, tolerance):
    time = np.cumsum(np.random.default_rng(0).uniform(0.01, 0.1, (3, 8)), axis=1).astype(dtype)
    x0, sigma = np.array([0, 1, 2], dtype), np.array([0.5, 1, 2], dtype)
    with jax.enable_x64(x64):
        paths = euler_paths(KEY, linear, [0.5, -1], x0, time, sigma, shape=jnp.cos, replicate=4)
    draws = jax.jit(noise.normals)(noise.replicate_key(KEY, 4), np.arange(3)[:, None], np.arange(7))
    expected = [x0]
    for dt, draw in zip(np.diff(time).T, np.asarray(draws).T, strict=True):
        x = expected[-1]
        expected.append(x + (0.5 - x) * dt + sigma * np.cos(x) * np.sqrt(dt) * draw)
    assert paths.dtype == dtype
    np.testing.assert_allclose(paths, np.transpose(expected), atol=tolerance)


def test_composes_with_jit_vmap_and_grad():
    def mean_end(beta, horizon, replicate):
        time = horizon * jnp.linspace(0, 1, 11)
        return euler_paths(KEY, linear, beta, jnp.ones(4), time, replicate=replicate)[:, -1].mean()

    gradients = jax.jit(jax.vmap(jax.value_and_grad(mean_end, (0, 1)), (None, None, 0)))
    values, (by_beta, by_horizon) = gradients(jnp.array([0.5, -1.0]), 1.0, jnp.arange(3))
    assert len(set(values.tolist())) == 3
    np.testing.assert_allclose(by_beta[:, 0], 1 - 0.9**10, rtol=1e-5)
    longer, shorter = (gradients(jnp.array([0.5, -1]), h, jnp.arange(3))[0] for h in (1.01, 0.99))
    np.testing.assert_allclose(by_horizon, (longer - shorter) / 0.02, atol=1e-3)


def test_weak_order_is_one():
    """For dX = -X dt + X dW / 2 from 1, E X(1)^2 is exp(-7 / 4)."""
    steps, errors = [4, 8, 16, 32], []
    start = np.ones(2**20, np.float32)
    for count in steps:
        time = np.minimum(np.arange(33) / count, 1)  # one shape for every count
        end = np.asarray(jax.jit(_squared_ends)(start, time))
        errors.append(np.exp(-1.75) - np.mean(end, dtype=np.float64))
        assert np.std(end) / np.sqrt(start.size) < errors[-1] / 10
    assert np.polyfit(np.log(steps), np.log(errors), 1)[0] == pytest.approx(-1, abs=0.08)


def _squared_ends(start, time):
    return euler_paths(KEY, linear, [0, -1], start, time, 0.5, shape=jnp.positive)[:, -1] ** 2


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_a_jax_key_is_read_as_its_two_words(make):
    words, time = np.uint32([0, 7]), jnp.linspace(0, 1, 4)

    def ends(key):
        return euler_paths(key, linear, [0.5, -1], jnp.zeros(3), time)[:, -1]

    np.testing.assert_array_equal(ends(make(7)), ends(words))
    np.testing.assert_array_equal(noise.replicate_key(make(7), 2), noise.replicate_key(words, 2))
    normals = jax.jit(noise.normals)
    np.testing.assert_array_equal(normals(make(7), 1, 5), normals(words, 1, 5))
    keys = jax.random.split(make(7), 2)
    np.testing.assert_allclose(jax.vmap(ends)(keys), [ends(key) for key in keys], atol=1e-6)


def test_keys_of_other_generators_differ_by_seed_and_a_seed_is_no_key():
    words = {tuple(noise.key_words(jax.random.key(seed, impl="rbg")).tolist()) for seed in range(3)}
    assert len(words) == 3
    with pytest.raises(ValueError, match=r"jax\.random\.key\(seed\)"):
        euler_paths(0, linear, [0.5, -1], jnp.zeros(3), jnp.arange(3.0))
