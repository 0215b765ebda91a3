"""Posterior predictive paths."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from sdebf_jax.data.columns import Categories
from sdebf_jax.display import Displayed
from sdebf_jax.fitting.bands import Band, columns_at, finite_points
from sdebf_jax.fitting.draws import Draws
from sdebf_jax.inference.prepared import Prepared
from sdebf_jax.inference.reduction import PILOT
from sdebf_jax.kernels.noise import stream_key
from sdebf_jax.kernels.paths import sample_paths
from sdebf_jax.kernels.sde import Covariate, Series, Spread, System
from sdebf_jax.notices import Notice
from sdebf_jax.runtime import bucket, concurrently, float64
from sdebf_jax.wording import find

if TYPE_CHECKING:
    import pandas as pd

MAX_STEPS = 10**6
MAX_PATH_STEPS = 10**9
BLOCK_VALUES = 2**22  # states in one call of the kernel


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Prediction(Displayed):
    """New paths, which carry both the noise and the uncertainty about the drift.

    Attributes:
        time: (points,).
        paths: (paths, points). One that explodes is kept, and is not finite from there on.
        reflections: The number of steps that ended below zero, under a diffusion that needs
            positive states, and were reflected.
    """

    time: np.ndarray
    paths: np.ndarray
    reflections: int

    @property
    def exploded(self) -> int:
        """The number of paths that overflowed or left the drift's domain."""
        return int(np.count_nonzero(~np.isfinite(self.paths[:, -1])))

    @property
    def warnings(self) -> tuple[Notice, ...]:
        found = []
        if self.exploded:
            message = (
                f"{self.exploded:,} of {len(self.paths):,} paths exploded or left the drift's "
                "domain. They count against both ends of the band. Predict less far ahead."
            )
            found.append(Notice("exploded", message))
        if self.reflections:
            message = f"{self.reflections:,} steps ended below zero and were reflected."
            found.append(Notice("reflected", message))
        return tuple(found)

    def band(self, level: float = 0.95) -> Band:
        """The median and an equal-tailed interval of the state at each time."""
        return Band.of(self.time, self.paths, level, "time")

    def to_frame(self, level: float = 0.95) -> "pd.DataFrame":
        """`band` as a table."""
        return self.band(level).to_frame()

    def to_dict(self, level: float = 0.95) -> dict[str, Any]:
        return {
            **self.band(level).to_dict(),
            "paths": len(self.paths),
            "exploded": self.exploded,
            "reflections": self.reflections,
            "warnings": [notice._asdict() for notice in self.warnings],
        }


@float64()
def predict(
    prepared: Prepared,
    drifts: Sequence[Draws],
    time: Any,
    x0: float,
    covariates: Mapping[str, Any] | None,
    paths: int,
    sigma: float | None,
    seed: int,
) -> Prediction:
    """`Posterior.predict`, given the draws of each drift."""
    times, start = finite_points(time, "time"), finite_points(x0, "x0")
    if len(times) < 2 or not (np.diff(times) > 0).all():
        raise ValueError("time must hold two or more increasing times, from that of x0.")
    noise, pilot = prepared.noise, prepared.increments.sample(PILOT)
    if len(start) > 1 or not 0 <= noise.shape(start)[0] < np.inf:
        raise ValueError(f"x0 must be one state at which the diffusion is defined, not {x0!r}.")
    if sigma is not None and not 0 <= sigma < np.inf:
        raise ValueError(f"sigma must be a number of 0 or more, not {sigma!r}.")

    # The drift was estimated for Euler steps of the data's length, so take none much longer.
    parts = np.maximum(np.round(np.diff(times) / np.median(pilot.dt)), 1)
    if parts.sum() > min(MAX_STEPS, MAX_PATH_STEPS // paths):
        raise ValueError(
            f"{paths:,} paths of {parts.sum():,.0f} of the data's steps pass the limits of "
            f"{MAX_STEPS:,} steps and {MAX_PATH_STEPS:,} in all. Check the unit of time."
        )
    kept = np.append(0, np.cumsum(parts)).astype(int)
    points = np.arange(kept[-1] + 1)
    grid = np.interp(points, kept, times - times[0])
    columns = _columns(prepared, covariates, kept, times[0] + grid)

    rng, one = np.random.default_rng(seed), np.ones(1)
    scales = rng.choice(noise.base(pilot), paths) if sigma is None else np.full(paths, float(sigma))
    edges = np.cumsum([0, *(len(part.outer) for part in drifts)])
    chosen = np.resize(rng.permutation(edges[-1]), paths)
    states, reflections = np.empty((paths, len(times))), 0
    size = bucket(paths, 16, max(min(BLOCK_VALUES // len(points), 1024), 1))
    for part, first, last in zip(drifts, edges, edges[1:], strict=False):
        # The intercept is one more covariate here, since a shift may have one too.
        system = System(
            key=stream_key(seed, "prediction"),
            grid=Series.of_rows(grid),
            horizon=Spread(one),
            start=Spread(start),
            scale=Spread(one),
            drift=part.function,
            beta=one,
            xi=one,
            covariates=tuple(Covariate(Series.of_rows(column)) for column in columns),
            shape=noise.shape,
            steps=len(grid) - 1,
            reflect=bool(noise.power),
        )
        own = np.flatnonzero((chosen >= first) & (chosen < last))
        blocks = [own[j : j + size] for j in range(0, len(own), size)]

        def run(
            block: np.ndarray, part: Draws = part, first: int = first, system: System = system
        ) -> Any:
            rows = np.resize(block, size)
            draws = (a[chosen[rows] - first] for a in (part.multipliers, part.shifts, part.outer))
            return _paths(system, kept, rows.astype(np.uint32), scales[rows], *draws)

        for block, (state, reflected) in zip(blocks, concurrently(run, blocks), strict=True):
            states[block] = state[: len(block)]
            reflections += int(reflected[: len(block)].sum())
    return Prediction(times, states, reflections)


def _columns(
    prepared: Prepared, covariates: Mapping[str, Any] | None, kept: np.ndarray, grid: np.ndarray
) -> np.ndarray:
    """(q, points): the standardised columns at the times `grid`, of which the user's are `kept`."""
    increments, panel = prepared.increments, prepared.increments.panel
    held = np.searchsorted(kept, np.arange(len(grid)), "right") - 1
    columns = columns_at(prepared, covariates, len(kept))[:, held]
    given = {find(name, increments.groups, "covariate") for name in covariates or {}}
    for name, lines in increments.groups.items():
        source = panel.covariates[find(name, panel.covariates, "covariate")]
        if name in given or isinstance(source, Categories):
            continue
        if np.all(source == panel.time, where=increments.used):
            columns[1 + lines[0]] = columns_at(prepared, {name: grid}, len(grid))[1 + lines[0]]
    return columns


@jax.jit
def _paths(system: System, kept: jax.Array, *each: jax.Array) -> tuple[jax.Array, jax.Array]:
    def one(
        number: jax.Array, scale: jax.Array, xi: jax.Array, shifts: jax.Array, beta: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        own = dataclasses.replace(
            system, scale=Spread(scale[None]), xi=jax.numpy.append(0, xi), shifts=shifts, beta=beta
        )
        path = sample_paths(own, 0, number[None])
        return path.state.ravel()[kept], path.reflections[0]

    return jax.vmap(one)(*each)
