"""Adaptive importance sampling on randomised Sobol points, with a Pareto check of the weights."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
from scipy import special

from sdebf_jax.inference.estimators.mixture import Mixture
from sdebf_jax.inference.estimators.modes import LogDensity
from sdebf_jax.inference.estimators.results import Sample, estimate
from sdebf_jax.kernels.interfaces import Estimator, Status

REPLICATES = 16  # independent randomisations, whose scatter gives the error
BITS = 30
PILOT = 1024  # draws in the first round of adaptation
MAX_ROUNDS, EM_STEPS = 10, 4
EFFICIENT, FAIR = 0.75, 0.3  # effective shares of the draws: enough, and little to gain
DRAWS_TO_SPLIT = 15  # effective ones, for each parameter of a component's centre
MIN_ESS = 100
EVEN = 5  # weights within this factor of 1 / ESS have no tail to fear, whatever its fitted shape
HOPELESS = 8  # times the goal: an error that all the remaining draws would leave

# From points (count, d): their log densities, and what to keep of each along a first axis.
Labelled = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def adapt(log_density: LogDensity, mixture: Mixture, rng: np.random.Generator) -> Mixture:
    """Refit a proposal to its own weighted draws until it is efficient or stops improving."""
    if mixture.dimension == 0:
        return mixture
    best, record, stale = mixture, 0.0, 0
    for attempt in range(MAX_ROUNDS):
        count = PILOT * min(1 + attempt, 4) * (1 + mixture.dimension // 8)
        proposal = mixture.guarded()
        points = proposal.draw(_uniforms(0, count, _shifts(rng, 1, mixture.dimension + 2))[0])
        log_weights = log_density(points) - proposal.log_density(points)
        if not np.isfinite(log_weights.max()):
            break
        weights = np.exp(log_weights - log_weights.max())
        efficiency = weights.sum() ** 2 / np.sum(weights**2) / count
        stale = 0 if efficiency > 1.1 * record else stale + 1
        if efficiency > record:
            best, record = mixture, efficiency
        if efficiency > EFFICIENT or stale >= (2 if record > FAIR else 4):
            break
        # Clipping keeps one lucky draw from capturing the whole fit.
        ceiling = np.sort(log_weights)[-math.isqrt(count) // 2]
        if np.isfinite(ceiling):
            weights = np.exp(np.minimum(log_weights - ceiling, 0))
        if attempt and efficiency * count > DRAWS_TO_SPLIT * (mixture.dimension + 1) * len(
            mixture.share
        ):
            mixture = mixture.split()
        for _ in range(EM_STEPS):
            mixture = mixture.refitted(points, weights)
    return best


def integrate(
    log_density: Labelled,
    mixture: Mixture,
    rng: np.random.Generator,
    goal: float,
    most: int,
    least: int = 2048,
    harmless: float = 0.0,
) -> Sample:
    """Double the draws, from `least` up to `most`, until the standard error is below `goal`.

    While no draw has more than the share `harmless` of the weight, their number and their tail are
    not held against the result.
    """
    shifts = _shifts(rng, REPLICATES, mixture.dimension + 2)
    most = max(most // REPLICATES, 1)
    done, size = 0, min(2 ** math.ceil(math.log2(max(least / REPLICATES, 1))), most)
    proposal = mixture.guarded()
    # Whole numbers of draws for each component take away the noise of choosing among them.
    counts = np.diff(np.round(np.cumsum(proposal.share) * size), prepend=0)
    if counts.all():
        proposal = dataclasses.replace(proposal, share=counts / size)
    logs, kept = [], []
    while True:
        uniforms = _uniforms(done, size, shifts).swapaxes(0, 1)
        points = proposal.draw(uniforms.reshape(-1, uniforms.shape[-1]))
        values, keep = log_density(points)
        logs.append(values - proposal.log_density(points))
        kept.append(keep)
        sample = _estimate(np.concatenate(logs), np.concatenate(kept), harmless)
        error = sample.evidence.error
        within_reach = error * math.sqrt(size / most) < HOPELESS * goal
        hopeless = size * REPLICATES >= 8 * PILOT and not within_reach
        if (error <= goal and sample.sound) or size >= most or hopeless:
            return sample
        done, size = size, min(2 * size, most)


def pareto_k(weights: np.ndarray) -> float:
    """The shape of a generalised Pareto law fitted to the largest weights.

    This is the estimate of Zhang and Stephens (2009).
    """
    count = int(min(len(weights) / 5, 3 * math.sqrt(len(weights))))
    if count < 10:
        return math.inf
    tail = np.sort(weights)[-count - 1 :]
    tail = tail[1:] - tail[0]
    if tail[count // 4] <= 0:
        return math.inf
    grid = np.arange(0.5, 30 + math.isqrt(count))
    rates = 1 / tail[-1] + (1 - np.sqrt(len(grid) / grid)) / (3 * tail[count // 4])
    shapes = np.log1p(-rates[:, None] * tail).mean(axis=1)
    profile = count * (np.log(-rates / shapes) - shapes - 1)
    chance = np.exp(profile - profile.max())
    return float(np.log1p(-(chance @ rates) / chance.sum() * tail).mean())


def pareto_limit(draws: int) -> float:
    """The shape past which an average of so many weights converges too slowly to trust.

    See Vehtari and others, "Pareto smoothed importance sampling" (2024).
    """
    return min(1 - 1 / math.log10(draws), 0.7)


def standard_error(replicates: np.ndarray) -> float:
    """Of their mean, widened by Student's t so that 1.96 of it still cover 95%."""
    widening = special.stdtrit(len(replicates) - 1, 0.975) / special.ndtri(0.975)
    return widening * replicates.std(ddof=1) / math.sqrt(len(replicates))


def _estimate(log_weights: np.ndarray, kept: np.ndarray, harmless: float) -> Sample:
    """Successive draws belong to successive replicates."""
    top = log_weights.max()
    if not np.isfinite(top):
        found = estimate(top, math.inf, 0.0, Status.NOT_FINITE, Estimator.IMPORTANCE)
        return Sample(kept, np.full(len(kept), 1 / len(kept)), found)
    weights = np.exp(log_weights - top)
    means = weights.reshape(-1, REPLICATES).mean(axis=0)
    weights /= weights.sum()
    ess, status = 1 / np.sum(weights**2), Status.OK
    if weights.max() <= harmless:
        pass
    elif ess < min(MIN_ESS, FAIR * len(weights)):
        status = Status.FEW_DRAWS
    elif weights.max() * ess >= EVEN and not pareto_k(weights) < pareto_limit(len(weights)):
        status = Status.HEAVY_TAIL
    value, error = top + math.log(means.mean()), standard_error(means / means.mean())
    return Sample(kept, weights, estimate(value, error, ess, status, Estimator.IMPORTANCE))


def _shifts(rng: np.random.Generator, count: int, dimension: int) -> np.ndarray:
    return rng.integers(2**BITS, size=(count, 1, dimension))


def _uniforms(start: int, stop: int, shifts: np.ndarray) -> np.ndarray:
    """(shifts, points, dimension): Sobol points under random digital shifts."""
    points = _sobol(shifts.shape[2], max((stop - 1).bit_length(), 12))[start:stop]
    return ((points ^ shifts) + 0.5) / 2**BITS


@functools.lru_cache(maxsize=16)
def _sobol(dimension: int, log_count: int) -> np.ndarray:
    from scipy.stats import qmc

    engine = qmc.Sobol(dimension, bits=BITS, seed=0)
    return (engine.random_base2(log_count) * 2**BITS).astype(np.int64)
