"""The generator against published vectors, and the normals against their distribution."""

import jax
import numpy as np
import pytest
from scipy import stats

from sdebf_jax.kernels import noise

SIDE = 2048
KEY = noise.stream_key(0, "state")
normals = jax.jit(noise.normals)


def block(seed=0, name="state", replicate=0, level=0, first=0):
    """Draws (individuals, steps)."""
    key = noise.replicate_key(noise.stream_key(seed, name), replicate, level)
    index = np.arange(SIDE, dtype=np.uint32)
    return np.asarray(normals(key, first + index[:, None], index), np.float64)


@pytest.fixture(scope="module")
def draws():
    return block()


def assert_independent(a, b):
    """Neither values nor sizes are correlated, and a 16 by 16 table of quantiles is flat."""
    a, b = a.ravel(), b.ravel()
    for f, h in [(a, b), (a * a, b * b), (a, b * b)]:
        assert abs(np.corrcoef(f, h)[0, 1]) < 4.5 / np.sqrt(a.size)
    edges = stats.norm.ppf(np.arange(1, 16) / 16)
    counts = np.bincount(16 * np.searchsorted(edges, a) + np.searchsorted(edges, b))
    assert 1e-4 < stats.chisquare(counts).pvalue < 1 - 1e-4


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # the known answers of Random123 for threefry2x32 with 13 rounds
        ((0, 0), (0, 0), (0x9D1C5EC6, 0x8BD50731)),
        ((2**32 - 1,) * 2, (2**32 - 1,) * 2, (0xFD36D048, 0x2D17272C)),
        ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xBA3E4725, 0xF27D669E)),
    ],
)
def test_published_vectors(counter, key, expected):
    assert tuple(map(int, noise.threefry(np.uint32(key), *np.uint32(counter)))) == expected


def test_twenty_rounds_are_those_of_jax():
    from jax.extend.random import threefry_2x32

    ours = noise.threefry(KEY, 5, 9, rounds=20)
    np.testing.assert_array_equal(ours, threefry_2x32(KEY, np.uint32([5, 9])))


def test_version_pins_the_draws():
    """Stored runs record the version. If these draws change, raise it."""
    key = noise.replicate_key(noise.stream_key(2**40 + 1, "state"), 3)
    found = [*normals(key, 7, np.arange(3)), noise.uniforms(key, 7)]
    assert noise.NOISE_VERSION == 1
    np.testing.assert_allclose(found, [-0.072118, -0.978185, -1.887399, 0.618151], atol=1e-5)


def test_normals_are_box_muller_of_the_words():
    index = np.arange(10**6, dtype=np.uint32)
    a, b = map(np.asarray, jax.jit(noise.threefry)(KEY, index, 3))
    level = np.float32((a >> 1) + 0.5).astype(float) / 2**31
    exact = np.sqrt(-2 * np.log(level)) * np.exp(1j * np.pi * (b.view(np.int32) / 2**32 + a % 2))
    error = np.abs(np.asarray(jax.jit(noise.normal_pairs)(KEY, index, 3)) - exact)
    assert error[level < 0.999].max() < 3e-6
    assert error.max() < 3e-4  # a radius near 0 feels the rounding of its level


def test_extreme_words_give_the_stated_bound(monkeypatch):
    words = np.uint32([0, 1, 2**32 - 1]), np.uint32([0, 2**31, 0])
    monkeypatch.setattr(noise, "threefry", lambda *_: words)
    found = np.abs(noise.normal_pairs(KEY, 0, 0))
    np.testing.assert_allclose(found, [noise.TAIL_BOUND, noise.TAIL_BOUND, 0], atol=1e-5)
    assert 1 / (2 * stats.norm.sf(noise.TAIL_BOUND)) == pytest.approx(3.7e10, rel=0.02)


def test_distribution(draws):
    assert stats.kstest(draws.ravel(), "norm").pvalue > 1e-3
    for power, mean, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
        assert abs(np.mean(draws**power) - mean) < 4 * np.sqrt(variance / draws.size)


@pytest.mark.parametrize("blocks", [8, pytest.param(500, marks=pytest.mark.slow)])
def test_tails(blocks):
    limits, counts = np.array([3, 4, 4.5, 5, 5.5]), np.zeros((2, 5))
    for replicate in range(blocks):
        values = block(replicate=replicate)
        far = values[np.abs(values) > 3, None]
        counts += [(far > limits).sum(0), (far < -limits).sum(0)]
    low, high = stats.poisson.interval(1 - 1e-4, blocks * SIDE**2 * stats.norm.sf(limits))
    assert ((low <= counts) & (counts <= high)).all()


@pytest.mark.parametrize("lag", [1, 2, 3, 256])
@pytest.mark.parametrize("axis", [0, 1], ids=["individuals", "steps"])
def test_neighbours_are_independent(draws, axis, lag):
    starts = np.flatnonzero(np.arange(SIDE - lag) // lag % 2 == 0)  # no draw is in two pairs
    assert_independent(draws.take(starts, axis), draws.take(starts + lag, axis))


@pytest.mark.parametrize(
    "other",
    [{"seed": 1}, {"name": "covariate z"}, {"replicate": 1}, {"level": 1}, {"first": 2**31}],
)
def test_streams_are_independent(draws, other):
    assert_independent(draws, block(**other))


@pytest.mark.parametrize("axis", [0, 1])
def test_long_sums_are_normal(draws, axis):
    assert stats.kstest(draws.sum(axis) / np.sqrt(SIDE), "norm").pvalue > 1e-3


def test_uniforms():
    values = np.asarray(jax.jit(noise.uniforms)(KEY, np.arange(10**5)))
    assert values.min() > 0 and values.max() < 1
    assert stats.kstest(values, "uniform").pvalue > 1e-3


def test_no_setting_changes_a_draw(draws):
    with (
        jax.enable_x64(True),
        jax.default_prng_impl("rbg"),
        jax.threefry_partitionable(False),
        jax.numpy_dtype_promotion("strict"),
    ):
        np.testing.assert_array_equal(block(), draws)


@pytest.mark.parametrize("seed", [-1, 1.5, "1", None, True])
def test_bad_seeds_are_refused(seed):
    with pytest.raises(ValueError, match="seed must be a whole number"):
        noise.stream_key(seed, "state")
