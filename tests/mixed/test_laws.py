"""The default prior's density, and its draws, against the mixture that defines it."""

import jax
import numpy as np
from scipy import stats

from sdebf_jax.mixed.laws import SPIKE, Logistic
from sdebf_jax.runtime import float64

SCALES = np.array([2.0, 0.5, 3.0])  # of a level's spread, its link and a coefficient
LAWS = Logistic(np.zeros(3), SCALES, np.array([True, False, False]), np.array([True, True, False]))


def test_the_density_is_that_of_the_mixture():
    sd, link, other = 0.4, -0.1, 1.0
    both = [
        stats.halflogistic.pdf(sd, 0, 2 * size) * stats.logistic.pdf(link, 0, 0.5 * size)
        for size in (1, SPIKE)
    ]
    expected = np.log(np.mean(both) * sd * stats.logistic.pdf(other, 0, 3))
    assert np.isclose(LAWS.log_density_in_logs(np.array([sd**2, link, other])), expected)


@float64()
def test_draws_have_the_mixtures_joint_law():
    count = 20_000
    theta = np.asarray(jax.jit(jax.vmap(LAWS.at))(np.random.default_rng(0).normal(size=(count, 3))))
    for sd, link in [(0.5, 0.1), (3.0, 0.1), (0.5, -0.6)]:
        expected = np.mean(
            [
                stats.halflogistic.cdf(sd, 0, 2 * size) * stats.logistic.cdf(link, 0, 0.5 * size)
                for size in (1, SPIKE)
            ]
        )
        share = np.mean((theta[:, 0] < sd**2) & (theta[:, 1] < link))
        assert abs(share - expected) < 4 * np.sqrt(expected / count)
