"""Turn a design, a truth and a seed into the arrays that the path kernels read."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.tree_util import Partial

from sdebf_jax.kernels import noise
from sdebf_jax.kernels.paths import euler_paths
from sdebf_jax.kernels.sde import (
    Covariate,
    PerIndividual,
    Processes,
    RandomEffect,
    ReadingPlan,
    Series,
    Signal,
    System,
)
from sdebf_jax.model.design import INTERCEPT, Constant, CovariateSDE, Design, Truth, Uniform
from sdebf_jax.model.families import polynomial
from sdebf_jax.runtime import bucket, float64

_paths = jax.jit(euler_paths)


def build_system(
    design: Design, truth: Truth, seed: int, *, purpose: str = "", halved: bool = False
) -> System:
    """The `System` that `kernels.paths.sample_paths` simulates.

    Streams of noise go by name, so adding or reordering covariates changes no other draw.

    Args:
        design: The experiment.
        truth: The drift.
        seed: Fixes all noise.
        purpose: Each purpose has individuals independent of every other's, and the same shared
            covariates. The data have the empty one.
        halved: Whether to split every step in two, on the same Brownian paths.
    """

    def key(name: str) -> np.ndarray:
        return noise.stream_key(seed, f"{purpose}/{name}" if purpose else name)

    def spread(constant: Constant, name: str, factor: float = 1.0) -> PerIndividual:
        if isinstance(constant, Uniform):
            low, high = factor * constant.low, factor * constant.high
            return PerIndividual(np.array([low]), np.array(high - low), key(name))
        values = factor * np.array(constant, np.float64, ndmin=1)
        return PerIndividual(values if np.ptp(values) else values[:1])

    horizon = spread(design.horizon, "horizon")
    grids = design.times or [np.linspace(0, 1, design.steps + 1)]
    one_clock = len(grids) == 1 and horizon.width is None and np.size(horizon.low) == 1

    def source(name: str) -> Series | Signal | None:
        given = design.covariates[name]
        if isinstance(given, list):
            return _series(given, halved)
        if isinstance(given, CovariateSDE) and not given.shared:
            return None
        first, last = design.span()
        knots = design.times[0] if one_clock and design.times else None
        if knots is None:
            knots = np.linspace(first, last, design.steps + 1)
        path = _shared_path(design, name, knots, seed) if isinstance(given, CovariateSDE) else given
        if one_clock:
            return _series([path], halved)
        return Signal(_padded(path), np.array(first), np.array((last - first) / design.steps))

    covariates = [Covariate(source(n), _partial(design.transforms.get(n))) for n in design.names]
    recorded = tuple(
        _partial({**design.transforms, **design.recorded}.get(n)) for n in design.names
    )
    own = {
        name: design.covariates[name]
        for name, covariate in zip(design.names, covariates, strict=True)
        if covariate.source is None
    }
    processes = None
    if own:
        standardise = np.array([sde.standardise for sde in own.values()])
        among = [design.names.index(name) for name in own]
        mixing = design.mixing()[np.ix_(among, among)]
        processes = Processes(
            intercept=np.array([sde.drift[0] for sde in own.values()], np.float64),
            slope=np.array([sde.drift[1] for sde in own.values()], np.float64),
            sigma=np.array([sde.sigma for sde in own.values()], np.float64),
            start=tuple(spread(sde.z0, f"start of {name}") for name, sde in own.items()),
            key=np.stack([key(f"covariate {name}") for name in own], axis=1),
            standardise=standardise if standardise.any() else None,
            mixing=mixing if np.tril(mixing, -1).any() else None,
        )
    diffusion = design.diffusion
    xi, shifts = truth.coefficients(design.names)
    effects = []
    for (role, name), sd in truth.spreads(design.names).items():
        entries = {"xi": (INTERCEPT, *design.names), "shifts": design.names}.get(role, ("",))
        stream = key(f"random {role} {name}".strip())
        effects.append(RandomEffect(stream, np.array(sd), role, entries.index(name)))
    slopes, readings = truth.sigma_slopes(design.names), None
    if design.observe_every > 1 or design.measurement_error:
        every = np.uint32(design.observe_every * (1 + halved))
        readings = ReadingPlan(every, np.array(design.measurement_error), key("measurement error"))
    return System(
        key=key("state"),
        grid=_series(grids, halved),
        horizon=horizon,
        start=spread(design.x0, "x0"),
        scale=spread(design.sigma, "sigma", diffusion.scale or 1.0),
        drift=truth.drift.function(),
        beta=truth.beta,
        xi=xi,
        shifts=shifts if truth.shifts else None,
        covariates=tuple(covariates),
        processes=processes,
        shape=diffusion.shape if design.reflects or diffusion.of_state else None,
        effects=tuple(effect for effect in effects if effect.role != "sigma"),
        sigma_effect=next((effect for effect in effects if effect.role == "sigma"), None),
        sigma_slopes=slopes if slopes.any() else None,
        recorded=recorded if design.recorded else None,
        readings=readings,
        steps=design.steps * (1 + halved),
        reflect=design.reflects,
        bridged=halved,
        timed=truth.drift.timed,
    )


@float64()
def _shared_path(design: Design, name: str, time: np.ndarray, seed: int) -> np.ndarray:
    """A shared covariate at these times: the sum of its responses to each covariate's noise."""
    sde = design.covariates[name]
    z0 = sde.z0.low if isinstance(sde.z0, Uniform) else np.ravel(sde.z0)[0]
    path = np.zeros(len(time))
    for other, weight in zip(design.names, design.mixing()[design.names.index(name)], strict=True):
        if weight:
            key = noise.stream_key(seed, f"shared covariate {other}")
            intercept, start = (sde.drift[0], z0) if other == name else (0, 0)
            drift, start = np.array([intercept, sde.drift[1]], float), np.array([start], float)
            path += np.asarray(
                _paths(key, Partial(polynomial), drift, start, time, weight * sde.sigma)
            )[0]
    if not np.isfinite(path).all():
        raise ValueError(
            f"Covariate {name!r} exploded at step {np.isfinite(path).argmin()}. "
            "Take more steps, or a drift with a smaller slope."
        )
    if not sde.standardise:
        return path
    centred = path - np.average(path[:-1], weights=np.diff(time))
    sd = np.sqrt(np.average(centred[:-1] ** 2, weights=np.diff(time)))
    return centred / sd if np.ptp(path[:-1]) else centred


def _series(rows: Sequence[np.ndarray], halved: bool) -> Series:
    """Rows of any lengths, with their midpoints if `halved`."""
    values, edges = np.concatenate(rows), np.cumsum([0, *map(len, rows)], dtype=np.uint32)
    first, last = edges[:-1], edges[1:] - 1
    if halved:
        twice = np.repeat(values, 2)
        values, first, last = (twice[:-1] + twice[1:]) / 2, 2 * first, 2 * last
    return Series(_padded(values), first, last)


def _padded(values: np.ndarray) -> np.ndarray:
    """Continued to one of a few lengths, so that a new number of steps seldom needs new code."""
    size = bucket(len(values), 2**12, max(len(values), 2**22))
    return np.append(values, np.full(size - len(values), values[-1]))


def _partial(function: Callable[[jax.Array], jax.Array] | None) -> Partial | None:
    return function if function is None or isinstance(function, Partial) else Partial(function)
