"""Panels for the checks' tests, simulated by a plain NumPy loop."""

import numpy as np

import sdebf_jax as sb


def euler(
    seed, n, steps, *, dt=0.02, rate=1.0, level=0.0, effect=0.5, sigma=None, shocks=None, x0=None
):
    """dX = rate (1 + effect a) (level - X) dt + sigma dW, with `b` a covariate that does nothing.

    Returns the arguments of `Panel.from_arrays`. `sigma(x, a)` and `shocks(rng, shape)` replace
    the constant diffusion and the normal noise.
    """
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, n, steps + 1))
    noise = rng.normal(size=(steps, n)) if shocks is None else shocks(rng, (steps, n))
    x = np.empty((n, steps + 1))
    x[:, 0] = level + rng.normal(size=n) * 0.7 if x0 is None else x0
    for t in range(steps):
        drift = rate * (1 + effect * a[:, t]) * (level - x[:, t])
        spread = 1.0 if sigma is None else sigma(x[:, t], a[:, t])
        x[:, t + 1] = x[:, t] + drift * dt + spread * np.sqrt(dt) * noise[t]
    return {"time": dt * np.arange(steps + 1), "state": x, "covariates": {"a": a, "b": b}}


def panel(*arguments, **options):
    return sb.Panel.from_arrays(**euler(*arguments, **options))


def raised(result):
    """The level of each check that is raised."""
    return {check.code: check.level for check in result.checks if check.raised}
