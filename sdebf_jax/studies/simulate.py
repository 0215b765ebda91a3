"""Simulate a panel and keep its paths."""

import functools
import queue
import warnings
from collections.abc import Callable, Sequence

import jax
import numpy as np

from sdebf_jax.data.panel import Panel
from sdebf_jax.kernels.paths import Paths, sample_paths
from sdebf_jax.kernels.staging import compiler_options
from sdebf_jax.runtime import bucket, concurrently, float64
from sdebf_jax.studies.design import Design, Truth, check_count
from sdebf_jax.studies.devices import capacity, whole_vectors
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
    grids, scale = np.ascontiguousarray(np.transpose(system.grid)), system.scale
    one_sigma = system.shape is None and scale.width is None and np.size(scale.low) == 1
    state, time, g = np.empty((n, points)), np.empty((n, points)), np.empty((p, n, points))
    sigma = np.broadcast_to(scale.low, (n, points)) if one_sigma else np.empty((n, points))
    size = _block_size(n, points, p)
    with float64():
        system = jax.device_put(system)
        shapes = sample_paths.eval_shape(system, np.uint32(0), np.zeros(size, np.uint32))
    spare: queue.SimpleQueue[Paths] = queue.SimpleQueue()  # reused: fresh memory is slow

    def keep(first: int, paths: Paths) -> int:
        count = min(size, n - first)
        block, paths = slice(first, first + count), Paths(*(a[..., :count].T for a in paths))
        _check(first, paths, design.names)
        state[block], g[:, block] = paths.state, paths.g.swapaxes(0, 1)
        own = grids if len(grids) == 1 else grids[np.arange(first, first + count) % len(grids)]
        np.multiply(own, paths.horizon[:, None], out=time[block])
        if not one_sigma:
            sigma[block] = paths.sigma
        return int(paths.reflections.sum())

    def fill(first: int) -> int:
        try:
            into = spare.get_nowait()
        except queue.Empty:
            into = jax.device_put(jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes))
        individual = np.arange(first, first + size, dtype=np.uint32)
        paths = _overwrite()(system, np.uint32(replicate), individual, into)
        reflections = keep(first, jax.tree.map(np.asarray, paths))
        spare.put(paths)
        return reflections

    if reflections := sum(concurrently(fill, range(0, n, size))):
        warnings.warn(
            f"{reflections:,} of the steps ended below zero and were reflected. "
            "More steps make that rarer.",
            stacklevel=2,
        )
    lengths = np.array([len(grid) for grid in design.times] if design.times else [points])
    lengths = lengths[np.arange(n) % len(lengths)]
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
    largest = whole_vectors(room.memory // (80 * (points + 16) * (1 + p)))
    # Short paths are cheap enough to share one compiled width, whatever n is.
    return bucket(n, whole_vectors(min(2**17 // points, largest)), largest)


@functools.cache
def _overwrite() -> Callable[..., Paths]:
    options = compiler_options(jax.default_backend())
    return jax.jit(sample_paths, donate_argnums=3, compiler_options=options)


def _check(first: int, paths: Paths, names: Sequence[str]) -> None:
    """Name the first individual that went wrong, and its earliest fault. Individuals are rows."""
    # A bad covariate spoils the next state, and a bad state spoils all later ones.
    valid = (paths.sigma > 0) & (paths.sigma < np.inf)
    sound = np.isfinite(paths.state[:, -1]) & np.isfinite(paths.g[..., -1]).all(1) & valid.all(1)
    if sound.all():
        return
    i = int(sound.argmin())
    checks = {"exploded": np.isfinite(paths.state[i])}
    for name, values in zip(names, paths.g[i % len(paths.g)], strict=True):
        checks[f"has a covariate {name!r} that is not finite"] = np.isfinite(values)
    checks["has a diffusion coefficient that is not a positive number"] = np.asarray(valid[i])
    steps = {fault: int(fine.argmin()) for fault, fine in checks.items() if not fine.all()}
    fault = min(steps, key=steps.__getitem__)
    raise ValueError(
        f"Individual {first + i} {fault} at step {steps[fault]}. "
        "Take more steps or a shorter horizon, or check the model."
    )
