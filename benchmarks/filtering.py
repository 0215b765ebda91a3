"""A model with a random level, measurement error and exact steps: likelihood, maximum, evidence."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable

import jax
import numpy as np

import sdebf_jax as sb
from benchmarks import filtering_peers as peers
from benchmarks.filtering_peers import Fitted, Stationary
from benchmarks.harness import Contest, Peer, Scale, job
from benchmarks.samplers import Run
from sdebf_jax.kernels.interfaces import LogEvidence
from sdebf_jax.mixed.described import maximum
from sdebf_jax.mixed.evaluation import Effort, Evaluator
from sdebf_jax.mixed.family import Family
from sdebf_jax.mixed.mode import Mode
from sdebf_jax.mixed.stated import MixedPrior
from sdebf_jax.runtime import float64

MODEL = sb.Model("linear", random="level", diffusion="constant")
TRUTH = Stationary(mean=2.0, rate=1.0, between=1.0, within=0.5, error=0.09)
ROUNDING = 1e-4  # nats between two computations of one likelihood
FREE_START = 8.1  # nats that its three parameters gain once in 1,000 stationary panels
ERROR = 0.05  # nats, of an evidence


@dataclasses.dataclass
class Data:
    """Readings from `TRUTH` at uneven times, both (n, m)."""

    times: np.ndarray
    y: np.ndarray

    @classmethod
    def simulated(cls, n: int, m: int) -> "Data":
        rng, shape = np.random.default_rng(0), (n, m)
        dt, x = rng.uniform(0.15, 0.85, shape), rng.normal(0, TRUTH.within**0.5, shape)
        for j, kept in enumerate(np.exp(-TRUTH.rate * dt.T[1:]), 1):
            x[:, j] = kept * x[:, j - 1] + np.sqrt(1 - kept**2) * x[:, j]
        level = rng.normal(TRUTH.mean, TRUTH.between**0.5, (len(x), 1))
        return cls(dt.cumsum(axis=1), level + x + rng.normal(0, TRUTH.error**0.5, shape))

    def __str__(self) -> str:
        return f"{len(self.y):,} x {self.y.shape[1]} readings"

    @functools.cached_property
    def panel(self) -> sb.Panel:
        return sb.Panel.from_arrays(self.times, self.y)

    @property
    def constant(self) -> float:
        """What our log likelihoods leave out."""
        return -self.y.size * math.log(2 * math.pi) / 2

    @float64()
    def mode(self) -> Mode:
        """The posterior's, with nothing kept from an earlier call."""
        prepared = sb.prepare(self.panel, MODEL)
        return prepared.scorer_of(MODEL).mode(prepared.subset(MODEL))


def usual(scale: Scale) -> Data:
    return Data.simulated(scale(80, quick=16), 8 if scale.quick else 61)


def thetas_of(family: Family, law: Stationary) -> np.ndarray:
    """(count, D): our parameters for stationary laws (count,). Our m is rate times level."""
    thetas, states = np.tile(family.held, (len(law.rate), 1)), family.readings.states
    beta, rest, total = family.at.beta, family.at.nuisance, law.between + law.within
    thetas[:, beta[0]] = law.rate * (law.mean - states.mean())
    thetas[:, beta[1]] = -law.rate * states.std()
    thetas[:, rest.variance], thetas[:, rest.error] = 2 * law.rate * law.within, law.error
    thetas[:, rest.start[0]], thetas[:, rest.start_variance] = law.mean, total
    thetas[:, rest.link] = law.rate * law.between / total
    thetas[:, rest.level_variance] = law.rate**2 * law.between * law.within / total
    return thetas


@job("filter")
def likelihoods(scale: Scale) -> Contest:
    data, count = usual(scale), 8 if scale.quick else 4096
    few = max(count // 64, peers.BATCH)  # dynamax's time is scaled up from these
    draws = np.array(TRUTH) * np.random.default_rng(1).lognormal(0, 0.2, (count, len(TRUTH)))
    with float64():
        family = sb.prepare(data.panel, MODEL).scorer_of(MODEL).family
        evaluator, thetas = Evaluator(family, Effort()), thetas_of(family, Stationary(*draws.T))

    @float64()
    def ours() -> np.ndarray:
        return evaluator(thetas) + data.constant

    def agree(mine: np.ndarray, theirs: np.ndarray) -> bool:
        return np.allclose(mine[: len(theirs)], theirs, rtol=0, atol=ROUNDING)

    celerite = functools.partial(peers.celerite, data.times, data.y, draws)
    dynamax = functools.partial(peers.dynamax, data.times, data.y, draws[:few])
    others = {
        "celerite2": Peer(celerite, agree, 4),
        "dynamax": Peer(dynamax, agree, 4, repeats=2, work=few / count),
    }
    return Contest(f"{count:,} draws, {data}", ours, others, 5, count * data.y.size, "steps")


@job("filter-mle")
def maximum_likelihood(scale: Scale) -> Contest:
    data = usual(scale)

    @float64()
    def ours() -> Mode:
        return maximum(data.mode())

    @float64()
    def agree(mine: Mode, theirs: Fitted) -> bool:
        """The likelihoods are equal at the peer's maximum, and a free start gains us a little."""
        thetas = thetas_of(mine.family, Stationary(*np.array(theirs.law)[:, None]))
        (there,) = mine.evaluator(thetas)
        same = abs(there + data.constant - theirs.log_likelihood) < ROUNDING
        return same and mine.converged and -ROUNDING < mine.value - there < FREE_START

    nlme = functools.partial(peers.nlme, data.times, data.y, TRUTH, 1 if scale.quick else 2)
    peer = Peer(nlme, agree, 50, repeats=0, seconds=lambda theirs: theirs.seconds)
    return Contest(f"One maximum, {data}", ours, {"R's nlme": peer})


@job("filter-evidence")
def evidence(scale: Scale) -> Contest:
    """On a smaller panel, where SMC can afford enough particles for its bias to be small."""
    data = Data.simulated(scale(32, quick=4), 6 if scale.quick else 12)
    method = sb.methods.SMC(1600 if scale.quick else 4096)

    @float64()
    def ours() -> LogEvidence:
        return sb.prepare(data.panel, MODEL).scored(MODEL).evidence

    @float64()
    def smc() -> Callable[[], Run]:
        mode, key = data.mode(), jax.random.key(0)
        prior = MixedPrior.of(mode.family, mode.free, mode.family.default_laws, None)
        likelihood = mode.evaluator.likelihood
        # With no individuals it compiles the same code, and ends at once.
        method(key, dataclasses.replace(likelihood, teams=likelihood.teams * 0), prior)

        @float64()
        def run() -> Run:
            start = time.perf_counter()
            found = method(key, likelihood, prior)
            return Run(float(found.value), float(found.error), time.perf_counter() - start)

        return run

    def agree(mine: LogEvidence, theirs: Run) -> bool:
        near = abs(mine.value - theirs.value) < 4 * math.hypot(mine.error, theirs.error)
        return near and mine.error < ERROR

    def seconds(theirs: Run) -> float:
        return theirs.seconds * (theirs.error / ERROR) ** 2

    peer = Peer(smc, agree, 100, repeats=0, seconds=seconds)
    return Contest(f"One evidence, {data}", ours, {f"BlackJAX SMC, scaled to {ERROR}": peer}, 3)
