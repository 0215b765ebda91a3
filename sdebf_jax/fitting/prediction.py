"""Posterior predictive paths."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from sdebf_jax.data.columns import Categories
from sdebf_jax.display import Displayed
from sdebf_jax.fitting.bands import Band, columns_at, finite_points
from sdebf_jax.fitting.draws import Draws
from sdebf_jax.inference.prepared import Comparable, Prepared
from sdebf_jax.inference.reduction import PILOT
from sdebf_jax.kernels.noise import stream_key
from sdebf_jax.kernels.paths import sample_paths
from sdebf_jax.kernels.sde import Covariate, PerIndividual, Series, System
from sdebf_jax.notices import Notice
from sdebf_jax.runtime import bucket, concurrently, float64
from sdebf_jax.wording import find

if TYPE_CHECKING:
    import pandas as pd

    from sdebf_jax.fitting.population import Population
    from sdebf_jax.mixed.filtered import Filtered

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
    prepared: "Prepared | Filtered",
    drifts: "Sequence[Draws | Population]",
    time: Any,
    x0: float,
    covariates: Mapping[str, Any] | None,
    paths: int,
    sigma: float | None,
    with_error: bool,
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

    # A plain drift was estimated for Euler steps of the data's length, so take none much longer.
    usual, clocks = float(np.median(pilot.dt)), _clocks(prepared, covariates)
    opening = columns_at(prepared, covariates, len(times))[:, :1]
    longest = [
        usual if isinstance(part, Draws) else part.longest_step(start[0], opening, times[0], usual)
        for part in drifts
    ]
    parts = np.maximum(np.round(np.diff(times) / min(*longest, usual if clocks else np.inf)), 1)
    if parts.sum() > min(MAX_STEPS, MAX_PATH_STEPS // paths):
        raise ValueError(
            f"{paths:,} paths of {parts.sum():,.0f} steps pass the limits of "
            f"{MAX_STEPS:,} steps and {MAX_PATH_STEPS:,} in all. Check the unit of time."
        )
    kept = np.append(0, np.cumsum(parts)).astype(int)
    points = np.arange(kept[-1] + 1)
    grid = np.interp(points, kept, times - times[0])
    held = np.searchsorted(kept, points, "right") - 1
    columns = columns_at(prepared, covariates, len(times))[:, held]
    for name, line in clocks.items():
        columns[line] = columns_at(prepared, {name: times[0] + grid}, len(grid))[line]

    rng, reflect = np.random.default_rng(seed), bool(noise.power)
    if isinstance(prepared, Prepared):
        scales = rng.choice(noise.base(pilot), paths) if sigma is None else np.full(paths, sigma)

    def simulator(part: "Draws | Population") -> Callable[[np.ndarray, np.ndarray], Any]:
        """From the numbers of some paths and of their draws, to the paths and their reflections."""
        if not isinstance(part, Draws):
            course = start[0], times[0] + grid, columns, kept
            return part.simulator(*course, sigma, with_error, reflect, seed)
        # The intercept is one more covariate here, since a shift may have one too.
        one = np.ones(1)
        system = System(
            key=stream_key(seed, "prediction"),
            grid=Series.of_rows(grid),
            horizon=PerIndividual(one),
            start=PerIndividual(start),
            scale=PerIndividual(one),
            drift=part.function,
            beta=one,
            xi=one,
            covariates=tuple(Covariate(Series.of_rows(column)) for column in columns),
            shape=noise.shape,
            steps=len(grid) - 1,
            reflect=reflect,
        )
        each = part.multipliers, part.shifts, part.beta
        return lambda numbers, draws: _paths(
            system, kept, numbers, scales[numbers].astype(float), *(a[draws] for a in each)
        )

    edges = np.cumsum([0, *(part.size for part in drifts)])
    chosen = np.resize(rng.permutation(edges[-1]), paths)
    states, reflections = np.empty((paths, len(times))), 0
    size = bucket(paths, 16, max(min(BLOCK_VALUES // len(points), 1024), 1))
    for simulate, first, last in zip(map(simulator, drifts), edges, edges[1:], strict=False):
        own = np.flatnonzero((chosen >= first) & (chosen < last))
        blocks = [own[j : j + size] for j in range(0, len(own), size)]

        def run(block: np.ndarray, simulate: Any = simulate, first: int = first) -> Any:
            rows = np.resize(block, size)
            return simulate(rows.astype(np.uint32), chosen[rows] - first)

        for block, (state, reflected) in zip(blocks, concurrently(run, blocks), strict=True):
            states[block] = state[: len(block)]
            reflections += int(reflected[: len(block)].sum())
    return Prediction(times, states, reflections)


def _clocks(prepared: Comparable, covariates: Mapping[str, Any] | None) -> dict[str, int]:
    """The covariates that are the panel's time and were given no value, each with its column."""
    increments, panel, found = prepared.increments, prepared.increments.panel, {}
    given = {find(name, increments.groups, "covariate") for name in covariates or {}}
    for name, lines in increments.groups.items():
        source = panel.covariates[find(name, panel.covariates, "covariate")]
        if name in given or isinstance(source, Categories):
            continue
        if np.all(source == panel.time, where=increments.used):
            found[name] = 1 + lines[0]
    return found


@jax.jit
def _paths(system: System, kept: jax.Array, *each: jax.Array) -> tuple[jax.Array, jax.Array]:
    def one(
        number: jax.Array, scale: jax.Array, xi: jax.Array, shifts: jax.Array, beta: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        own = dataclasses.replace(
            system,
            scale=PerIndividual(scale[None]),
            xi=jax.numpy.append(0, xi),
            shifts=shifts,
            beta=beta,
        )
        path = sample_paths(own, 0, number[None])
        return path.state.ravel()[kept], path.reflections[0]

    return jax.vmap(one)(*each)
