"""Simulate a panel and keep its paths."""

import functools
import warnings
from collections.abc import Sequence

import numpy as np

from sdebf_jax.counts import check_count
from sdebf_jax.data.panel import Panel
from sdebf_jax.kernels.paths import Paths
from sdebf_jax.model.design import Design, Truth
from sdebf_jax.studies.recording import cycled, record
from sdebf_jax.studies.system import build_system

MAX_VALUES = 2**33  # 64 GiB of float64


def simulate(design: Design, truth: Truth, n: int, *, seed: int, replicate: int = 0) -> Panel:
    """Simulate n individuals by Euler-Maruyama, on every core.

    An individual's path depends on the seed, the replicate and its number alone, so a larger n
    adds individuals and changes none. They are the ones that `sweep` reduces.

    Args:
        design: Times, starts, diffusion and covariates.
        truth: The drift.
        n: The number of individuals, labelled from 0.
        seed: Fixes all noise.
        replicate: Which of the seed's independent data sets to draw.

    Returns:
        A panel with the known sigma at each row, and g_l(z_l) under each covariate's name.

    Raises:
        ValueError: If a path explodes, naming the individual and the step.

    >>> simulate(Design(steps=50), Truth("linear", beta=[0.5, -1.0]), n=3, seed=1)
    Panel(3 individuals, 153 observations of 'x', time 0 to 1, known sigma)
    """
    n, replicate = check_count(n, "n", 1), check_count(replicate, "replicate", 0)
    points = [len(grid) for grid in design.times or []] or [design.steps + 1]
    rows = n // len(points) * sum(points) + sum(points[: n % len(points)])
    if rows * (3 + len(design.names)) > MAX_VALUES:
        raise ValueError(
            f"{n:,} paths of {design.steps:,} steps are too many to keep. A sweep keeps none."
        )
    offsets, state, g, sigma, horizon, reflections = record(
        build_system(design, truth, seed), replicate, n, functools.partial(_check, design.names)
    )
    if reflections:
        warnings.warn(
            f"{reflections:,} of the steps ended below zero and were reflected. "
            "More steps make that rarer.",
            stacklevel=2,
        )
    if design.times is None:
        time = functools.partial(_even_times, horizon, design.steps)
    else:
        time = functools.partial(cycled, np.concatenate(design.times), rows)
    return Panel(
        ids=np.arange(n),
        offsets=offsets,
        time=time,
        state=state,
        sigma=sigma,
        covariates=dict(zip(design.names, g, strict=True)),
        max_gap=None if design.times is None else np.inf,  # a long step was still simulated
    )


def _even_times(horizon: np.ndarray, steps: int) -> np.ndarray:
    return np.outer(horizon, np.linspace(0, 1, steps + 1)).ravel()


def _check(names: Sequence[str], individual: np.ndarray, paths: Paths) -> None:
    """Name the first individual that went wrong, and its earliest fault. Individuals are rows."""
    # A bad covariate spoils the next state, and a bad state spoils all later ones.
    valid = (paths.sigma > 0) & (paths.sigma < np.inf)
    sound = np.isfinite(paths.state[:, -1]) & np.isfinite(paths.g[..., -1]).all(0) & valid.all(1)
    if sound.all():
        return
    i = int(sound.argmin())
    checks = {"exploded": np.isfinite(paths.state[i])}
    for name, values in zip(names, paths.g[:, i % paths.g.shape[1]], strict=True):
        checks[f"has a covariate {name!r} that is not finite"] = np.isfinite(values)
    checks["has a diffusion coefficient that is not a positive number"] = np.asarray(valid[i])
    steps = {fault: int(fine.argmin()) for fault, fine in checks.items() if not fine.all()}
    fault = min(steps, key=steps.__getitem__)
    raise ValueError(
        f"Individual {individual[i]} {fault} at step {steps[fault]}. "
        "Take more steps or a shorter horizon, or check the model."
    )
