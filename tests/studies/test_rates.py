"""The rate estimators, on trajectories whose law is known."""

import numpy as np
import pytest
from scipy import optimize, stats

from sdebf_jax.studies import rates

N = np.array([100, 300, 1000, 3000, 10_000, 30_000])


def walks(rng, replicates, n=N):
    """Brownian motion at the times n."""
    return np.cumsum(rng.normal(size=(replicates, len(n))) * np.sqrt(np.diff(n, prepend=0)), axis=1)


def wrong_model(rng, replicates=20):
    return -0.1 * N - 1.5 * np.log(N) + 7 + 0.4 * walks(rng, replicates)


def right_model(rng, replicates=20):
    return -np.log(N) + (walks(rng, replicates) ** 2 + walks(rng, replicates) ** 2) / (2 * N)


def needed(log_b, n=N, gap=0.01):
    return rates.n_needed(log_b, n, np.log(100), 0.8, lambda n: gap * n, diffusive=True)


def exact_n_needed(gap=0.01, spread=0.3):
    z = stats.norm.ppf(0.8)
    return optimize.brentq(lambda n: gap * n - z * spread * np.sqrt(n) - np.log(100), 1, 1e9)


@pytest.mark.parametrize(
    ("estimate", "truth", "widest"),
    [
        (lambda rng: rates.limit(wrong_model(rng), N, 3), -0.1, 0.004),
        (lambda rng: rates.limit(right_model(rng), N, 2), 0.0, 1e-4),
        (lambda rng: rates.exponent(walks(rng, 20) / N, N), -0.5, 0.25),
        (lambda rng: rates.spread_exponent(wrong_model(rng) / N, N), -0.5, 0.25),
        (lambda rng: rates.log_n_coefficient(right_model(rng), N), -1.0, 0.3),
        # A sample quantile's asymptotic interval is 1230 wide; order statistics add a step.
        (lambda rng: needed(0.01 * N + 0.3 * walks(rng, 60)), exact_n_needed(), 1600),
    ],
)
def test_intervals_cover_the_truth(estimate, truth, widest):
    rng = np.random.default_rng(0)
    _, low, high = np.array([estimate(rng) for _ in range(300)]).T
    assert np.mean((low <= truth) & (truth <= high)) > 0.91
    assert np.median(high - low) < widest


def test_an_error_in_delta_widens_the_exponents_interval():
    distance = walks(np.random.default_rng(0), 200) / N
    narrow, wide = (rates.exponent(distance, N, error) for error in (0.0, 0.01))
    assert wide.value == narrow.value and wide.high - wide.low > 2 * (narrow.high - narrow.low)


def test_n_needed_beyond_the_grid():
    n = np.array([10, 30, 100])
    found = needed(0.01 * n + 0.3 * walks(np.random.default_rng(0), 4000, n), n)
    assert found.value == pytest.approx(exact_n_needed(), rel=0.05)


def test_n_needed_for_a_superfluous_parameter():
    """log B_n = log(n) / 2 - chi^2 / 2."""
    log_b = np.log(N) / 2 - walks(np.random.default_rng(0), 4000) ** 2 / (2 * N)
    found = rates.n_needed(log_b, N, np.log(1000), 0.8, lambda n: np.log(n) / 2, diffusive=False)
    assert found.low < 1000**2 * np.exp(stats.chi2.ppf(0.8, 1)) < found.high < 1.5 * found.low


def test_n_needed_is_infinite_for_the_loser_and_unbounded_with_few_replicates():
    log_b = 0.01 * N + 0.3 * walks(np.random.default_rng(0), 5)
    assert needed(-log_b, gap=-0.01).value == np.inf
    assert needed(log_b).value < needed(log_b).high == np.inf


def test_choices_have_wilsons_interval_and_share_ties():
    first = np.array([1.0] * 7 + [-1.0] * 3 + [np.nan])
    chance, low, high = rates.choices(np.stack([first, 0 * first], axis=1)[:, None])[:, 0, 0]
    assert chance == 0.7
    assert (low, high) == pytest.approx(stats.binomtest(7, 10).proportion_ci(method="wilson"))
    assert rates.choices(np.zeros((4, 1, 2)))[0].tolist() == [[0.5, 0.5]]


def test_one_replicate_or_one_n_gives_no_interval():
    values = wrong_model(np.random.default_rng(0), 1)
    for found in rates.limit(values, N, 3), rates.exponent(values / N + 0.1, N):
        assert np.isfinite(found.value) and np.isnan(found.low)
    assert np.isnan(rates.log_n_coefficient(values[:, :1], N[:1]).value)
