"""Simulate a panel and keep its paths."""

import functools
import os
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from sdebf_jax.counts import check_count
from sdebf_jax.data.panel import Panel
from sdebf_jax.kernels.paths import Paths
from sdebf_jax.kernels.sde import Series, System
from sdebf_jax.model.design import Design, Truth
from sdebf_jax.studies.recording import cycled, has_one_sigma, record
from sdebf_jax.studies.system import build_system

PIECE_VALUES = 2**22  # in one piece of a table
_MEMORY_SHARE = 0.8  # that a panel may take
_PER_INDIVIDUAL = 8  # numbers beside its rows: its id, offset, horizon and working space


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
        A panel of the readings, with the design's sigma at each row and g_l(z_l) under each
        covariate's name. It does not show the truth's random effects, or its effects on sigma.

    Raises:
        ValueError: If a path explodes, naming the individual and the step, or if the paths would
            not fit in the machine's memory.

    >>> simulate(Design(steps=50), Truth("linear", beta=[0.5, -1.0]), n=3, seed=1)
    Panel(3 individuals, 153 observations of 'x', time 0 to 1, known sigma)
    """
    n, replicate = check_count(n, "n", 1), check_count(replicate, "replicate", 0)
    panel, reflections = individuals(design, build_system(design, truth, seed), replicate, 0, n)
    _warn_of(reflections)
    return panel


def in_pieces(
    design: Design, truth: Truth, n: int, *, seed: int, replicate: int = 0
) -> Iterator[Panel]:
    """The individuals of `simulate`, a few at a time, so that memory does not grow with n."""
    n, replicate = check_count(n, "n", 1), check_count(replicate, "replicate", 0)
    system, reflections = build_system(design, truth, seed), 0
    size = max(PIECE_VALUES * n // (count_rows(design, n) * (4 + len(design.names))), 1)
    for start in range(0, n, size):
        panel, more = individuals(design, system, replicate, start, min(size, n - start))
        reflections += more
        yield panel
    _warn_of(reflections)


def count_rows(design: Design, n: int) -> int:
    """The observations of the first n individuals."""
    points = [steps // design.observe_every + 1 for steps in design.path_steps]
    return n // len(points) * sum(points) + sum(points[: n % len(points)])


def individuals(
    design: Design, system: System, replicate: int, start: int, n: int
) -> tuple[Panel, int]:
    """The n individuals from `start` on, and the number of their steps that were reflected."""
    rows = count_rows(design, start + n) - count_rows(design, start)
    columns = (2 if has_one_sigma(system) else 3) + len(design.names)
    if (size := 8 * (rows * columns + n * _PER_INDIVIDUAL)) > (room := _memory() * _MEMORY_SHARE):
        raise ValueError(
            f"{n:,} paths of {design.steps:,} steps are too many to keep: they take "
            f"{size / 1e9:,.1f} GB, and this machine can spare {room / 1e9:,.1f} GB. Take fewer "
            "paths or steps. `sdebf simulate` writes paths a few at a time, and a sweep keeps none."
        )
    offsets, state, g, sigma, horizon, reflections = record(
        system, replicate, n, functools.partial(_check, design.names), start
    )
    panel = Panel(
        ids=np.arange(start, start + n),
        offsets=offsets,
        time=functools.partial(_times, system.grid, system.read_every, start, offsets, horizon),
        state=state,
        sigma=sigma,
        covariates=dict(zip(design.names, g, strict=True)),
        max_gap=None if design.times is None else np.inf,  # a long step was still simulated
    )
    return panel, reflections


def _memory() -> float:
    """The machine's memory in bytes. Windows needs no check: it refuses what it cannot hold."""
    if os.name != "posix":
        return np.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _warn_of(reflections: int) -> None:
    if reflections:
        warnings.warn(
            f"{reflections:,} of the steps ended below zero and were reflected. "
            "More steps make that rarer.",
            stacklevel=3,
        )


def _times(
    grid: Series, every: int, start: int, offsets: np.ndarray, horizon: np.ndarray
) -> np.ndarray:
    """The times of the readings of the individuals from `start` on: their grids times `horizon`."""
    ends = np.roll([grid.first, grid.last], -start, axis=1).T
    grids = [np.asarray(grid.values)[first : last + 1 : every] for first, last in ends]
    time = cycled(np.concatenate(grids), offsets[-1])
    time *= np.repeat(horizon, np.diff(offsets)) if np.ptp(horizon) else horizon[0]
    return time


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
