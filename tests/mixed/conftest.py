"""One small panel, and one ranking and one fit of it, so that the tests share compiled code."""

import numpy as np
import pytest

import sdebf_jax as sb

COVARIATES = ["dose", "z"]


def simulated(seed, *, dose_effect=1.0, level_sd=0.6, error=0.2, rate=1.0, sigma=0.8):
    """30 individuals read 12 times at uneven steps, by exact Ornstein-Uhlenbeck transitions.

    dX = rate (level - X) dt + sigma dW, with level = 2 + dose_effect dose + N(0, level_sd^2).
    dose is constant within an individual. z varies in time and does nothing.
    """
    rng, n, m = np.random.default_rng(seed), 30, 12
    steps = rng.uniform(0.15, 0.85, (n, m - 1))
    times = np.concatenate([np.zeros((n, 1)), steps.cumsum(axis=1)], axis=1)
    dose, z, x = rng.normal(size=n), rng.normal(size=(n, m)), np.empty((n, m))
    level = 2 + dose_effect * dose + level_sd * rng.normal(size=n)
    x[:, 0] = rng.normal(size=n)
    for j, kept in enumerate(np.exp(-rate * steps.T)):
        noise = sigma * np.sqrt((1 - kept**2) / (2 * rate)) * rng.normal(size=n)
        x[:, j + 1] = level + kept * (x[:, j] - level) + noise
    covariates = {"dose": np.tile(dose[:, None], m), "z": z}
    return sb.Panel.from_arrays(times, x + error * rng.normal(size=x.shape), covariates=covariates)


@pytest.fixture(scope="session")
def simulate_panel():
    """Other panels of the same shape: `simulate_panel(seed, dose_effect=0)`."""
    return simulated


@pytest.fixture(scope="session")
def mixed_panel():
    return simulated(12)


@pytest.fixture(scope="session")
def mixed_ranking(mixed_panel):
    return sb.select(mixed_panel, COVARIATES, "linear", draws=256)


@pytest.fixture(scope="session")
def mixed_fit(mixed_panel):
    return sb.fit(mixed_panel, sb.Model("linear", ["z"], shifts=["dose"]))
