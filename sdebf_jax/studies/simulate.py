"""Simulate a panel and keep its paths."""

import warnings

import jax
import numpy as np

from sdebf_jax.data.panel import Panel
from sdebf_jax.kernels.paths import sample_paths
from sdebf_jax.runtime import bucket, concurrently, float64
from sdebf_jax.studies.design import Design, Truth, check_count
from sdebf_jax.studies.devices import capacity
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
    check_count(n, "n", 1)
    check_count(replicate, "replicate", 0)
    n, points, p = int(n), design.steps + 1, len(design.names)
    if n * points * (3 + p) > MAX_VALUES:
        raise ValueError(
            f"{n:,} paths of {design.steps:,} steps are too many to keep. A sweep keeps none."
        )
    system = build_system(design, truth, seed)
    grids = np.asarray(system.grid).T
    one_sigma = (
        system.shape is None and system.scale.width is None and np.size(system.scale.low) == 1
    )
    state, time, g = np.empty((n, points)), np.empty((n, points)), np.empty((p, n, points))
    sigma = np.broadcast_to(system.scale.low, (n, points)) if one_sigma else np.empty((n, points))
    size = _block_size(n, points, p)
    with float64():
        system = jax.device_put(system)

    def fill(first: int) -> int:
        individual = np.arange(first, first + size, dtype=np.uint32)
        paths = jax.device_get(sample_paths(system, np.uint32(replicate), individual))
        count = min(size, n - first)
        block = slice(first, first + count)
        state[block], g[:, block] = paths.state[:count], paths.g[:, :count]
        own_grids = grids if len(grids) == 1 else grids[individual[:count] % len(grids)]
        np.multiply(own_grids, paths.horizon[:count, None], out=time[block])
        if not one_sigma:
            sigma[block] = paths.sigma[:count]
        _check(first, state[block], paths.sigma[:count], paths.g[:, :count], design)
        return int(paths.reflections[:count].sum())

    if reflections := sum(concurrently(fill, range(0, n, size))):
        warnings.warn(
            f"{reflections:,} of the steps ended below zero and were reflected. "
            "More steps make that rarer.",
            stacklevel=2,
        )
    lengths = np.resize([points] if design.times is None else [len(t) for t in design.times], n)
    kept = (
        slice(None) if lengths.min() == points else (np.arange(points) < lengths[:, None]).ravel()
    )
    return Panel(
        ids=np.arange(n),
        offsets=np.append(0, lengths.cumsum()),
        time=time.reshape(-1)[kept],
        state=state.reshape(-1)[kept],
        sigma=sigma.reshape(-1)[kept],
        covariates={name: z.reshape(-1)[kept] for name, z in zip(design.names, g, strict=True)},
        max_gap=None if design.times is None else np.inf,  # a long step was still simulated
    )


def _block_size(n: int, points: int, p: int) -> int:
    room = capacity()
    fitting = room.memory // (32 * points * (1 + p))
    largest = max(min(room.lanes, fitting), 1)
    # Short paths are cheap enough to share one compiled width, whatever n is.
    return bucket(n, max(min(2**17 // points, largest), 1), largest)


def _check(first: int, state: np.ndarray, sigma: np.ndarray, g: np.ndarray, design: Design) -> None:
    """Name the first individual of a block that went wrong, and its earliest fault."""
    # A bad covariate or sigma spoils the next state, and a bad state spoils all later ones.
    valid = (sigma > 0) & (sigma < np.inf)
    sound = np.isfinite(state[:, -1]) & np.isfinite(g[:, :, -1]).all(axis=0) & valid.all(axis=1)
    if sound.all():
        return
    i = int(sound.argmin())
    checks = {"exploded: its state is not finite": np.isfinite(state[i])}
    for name, values in zip(design.names, g, strict=True):
        checks[f"has a covariate {name!r} that is not finite"] = np.isfinite(
            values[i % len(values)]
        )
    checks["reached a state at which the diffusion is not a positive number"] = valid[i]
    steps = {fault: int(fine.argmin()) for fault, fine in checks.items() if not fine.all()}
    fault = min(steps, key=steps.__getitem__)
    raise ValueError(
        f"Individual {first + i} {fault} at step {steps[fault]}. "
        "Take more steps or a shorter horizon, or check the model."
    )
