"""The estimators of the evidence. Each is a `Method`: `method(key, likelihood, prior)`.

The samplers' modules are imported when they are used, which keeps start-up short.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from sdebf_jax.counts import check_count
from sdebf_jax.inference.estimators.quadrature import batch_quadrature
from sdebf_jax.inference.estimators.results import Sample, estimate, held_to
from sdebf_jax.kernels import evidence, prior_draws
from sdebf_jax.kernels.integrand import Integrand, as_pytree
from sdebf_jax.kernels.interfaces import Likelihood, LogEvidence, Method, Params, Prior
from sdebf_jax.kernels.likelihoods import Bilinear
from sdebf_jax.runtime import accelerated, batch_size, concurrently, generator

__all__ = ["SMC", "Auto", "Importance", "Method", "PriorDraws", "Quadrature", "get"]

FEWEST_DRAWS = 2048
DRAWS_WORTH_A_GPU = 2**30  # a CPU is done with fewer from the prior before a GPU has compiled
FIRST_TRY = 2**15  # draws along the ridge
SMC_ERROR = 0.02  # about its own, so it can help only a result that is worse
NO_QUADRATURE = (
    "Quadrature needs the default or a normal prior, and a drift that is linear in one or two "
    "coefficients. Use the method 'auto'."
)


@dataclasses.dataclass(frozen=True)
class Quadrature:
    """Exact in one block and adaptive quadrature in the other, to 1e-3 nats at any n.

    For drifts linear in their coefficients, under the default prior or normal priors, when the
    drift has at most two coefficients or the model at most one covariate.
    """

    @property
    def limit(self) -> float:
        """The largest error of a reliable result."""
        return evidence.TOLERANCE

    def __call__(self, key: jax.Array, likelihood: Any, prior: Prior) -> LogEvidence:
        if (normal := evidence.applies(likelihood, prior)) is None:
            raise ValueError(NO_QUADRATURE)
        return held_to(batch_quadrature(likelihood, normal), self.limit)


@dataclasses.dataclass(frozen=True)
class Importance:
    """Importance sampling about every mode, with whatever can be integrated exactly left out.

    Attributes:
        draws: The most draws to use.
        tolerance: Two standard errors, in nats.
    """

    draws: int = 2**18
    tolerance: float = 0.01

    @property
    def limit(self) -> float:
        """The largest error of a reliable result."""
        return self.tolerance / 2

    def __call__(self, key: jax.Array, likelihood: Any, prior: Any) -> LogEvidence:
        from sdebf_jax.inference.estimators.directions import sample_direction

        if _has_ridge(likelihood, prior) and (normal := prior.scaled_normal()) is not None:
            drawn = sample_direction(likelihood, normal, generator(key), self.limit / 2, self.draws)
        else:
            drawn = self.sample(key, likelihood, prior)
        return held_to(drawn.evidence, self.limit)

    def sample(
        self, key: jax.Array, likelihood: Any, prior: Prior, least: int = FEWEST_DRAWS
    ) -> Sample:
        """The evidence, with `least` or more weighted draws from the posterior."""
        from sdebf_jax.inference.estimators import about_modes, directions

        rng, goal = generator(key), self.limit / 2

        def along_ridge(most: int) -> Sample:
            return directions.sample_coefficients(likelihood, prior, rng, goal, most, least)

        def in_coordinates() -> Sample:
            return about_modes.sample(Integrand.of(likelihood, prior), rng, goal, self.draws, least)

        if not _has_ridge(likelihood, prior):
            return in_coordinates()
        # A short run along the ridge suffices once the data are strong. If they are weak, or the
        # posterior presses against the prior's bounds, the prior's own coordinates do better.
        short = min(self.draws, max(least, FIRST_TRY))
        found: list[Sample] = []
        for attempt in (
            lambda: along_ridge(short),
            in_coordinates,
            lambda: along_ridge(self.draws),
        ):
            found.append(attempt())
            if found[-1].sound and found[-1].evidence.error <= self.limit:
                break
        return min(found, key=lambda drawn: (not drawn.sound, drawn.evidence.error))


@dataclasses.dataclass(frozen=True)
class PriorDraws:
    """The mean likelihood of prior draws. It collapses once the posterior is much the narrower.

    Attributes:
        draws: How many to use.
    """

    draws: int = 2**20

    @property
    def limit(self) -> float:
        """The largest error of a reliable result."""
        return prior_draws.MAX_ERROR

    def __call__(self, key: jax.Array, likelihood: Likelihood, prior: Prior) -> LogEvidence:
        with accelerated(self.draws >= DRAWS_WORTH_A_GPU):
            return self._estimate(key, jax.device_put((as_pytree(likelihood), prior)))

    def _estimate(self, key: jax.Array, problem: Any) -> LogEvidence:
        # A draw holds no more numbers than the likelihood and the prior do.
        numbers = sum(map(np.size, jax.tree.leaves(problem)))
        batch, batches = batch_size(numbers, cpu=2**12, most=2**18), 2**5

        def part(start: int) -> prior_draws.WeightSums:
            count = min(batch * batches, self.draws - start)
            return _weight_sums(key, start // (batch * batches), *problem, count, batch)

        parts = concurrently(part, range(0, self.draws, batch * batches))
        return estimate(*_mean_likelihood(functools.reduce(_merged, parts), self.draws))

    def sample(self, key: jax.Array, likelihood: Likelihood, prior: Prior) -> Sample:
        """The evidence, with a few prior draws weighted by their likelihoods."""
        z, weights = jax.device_get(_weighted_draws(key, as_pytree(likelihood), prior))

        def params(points: np.ndarray, _: np.random.Generator) -> Params:
            return jax.device_get(_params(prior, points))

        return Sample(z, weights, self(key, likelihood, prior), params)


@dataclasses.dataclass(frozen=True)
class SMC:
    """BlackJAX's adaptive tempered SMC, in 16 independent runs.

    Attributes:
        draws: The number of particles, over all the runs.
    """

    draws: int = 2**15

    @property
    def limit(self) -> float:
        """The largest error of a reliable result."""
        return 0.2

    def __call__(self, key: jax.Array, likelihood: Likelihood, prior: Prior) -> LogEvidence:
        return held_to(self.sample(key, likelihood, prior).evidence, self.limit)

    def sample(self, key: jax.Array, likelihood: Likelihood, prior: Prior) -> Sample:
        """The evidence, with the last particles."""
        from sdebf_jax.inference.estimators import smc

        return smc.sample(Integrand.of(likelihood, prior), key, max(self.draws // smc.RUNS, 32))


@dataclasses.dataclass(frozen=True)
class Auto:
    """Quadrature where it applies, else importance sampling, and SMC if its weights fail.

    Attributes:
        draws: The most draws for importance sampling.
        tolerance: A result is reliable only if it is within this many nats, with 95% confidence.
    """

    draws: int = 2**18
    tolerance: float = 0.01

    @property
    def limit(self) -> float:
        """The largest error of a reliable result."""
        return self.tolerance / 2

    def __call__(self, key: jax.Array, likelihood: Likelihood, prior: Prior) -> LogEvidence:
        if evidence.applies(likelihood, prior) is not None:
            return held_to(Quadrature()(key, likelihood, prior), self.limit)
        found = Importance(self.draws, self.tolerance)(key, likelihood, prior)
        better = self._by_smc(found, key, likelihood, prior)
        return found if better is None else held_to(better.evidence, self.limit)

    def sample(self, key: jax.Array, likelihood: Likelihood, prior: Prior) -> Sample:
        """The evidence by sampling, with weighted draws from the posterior."""
        drawn = Importance(self.draws, self.tolerance).sample(key, likelihood, prior)
        return self._by_smc(held_to(drawn.evidence, self.limit), key, likelihood, prior) or drawn

    def _by_smc(
        self, found: LogEvidence, key: jax.Array, likelihood: Likelihood, prior: Prior
    ) -> Sample | None:
        """SMC's result, if `found` is poor and that is better."""
        if found.reliable or found.error < SMC_ERROR:
            return None
        smc = SMC(min(self.draws, SMC.draws))
        drawn = smc.sample(jax.random.fold_in(key, 1), likelihood, prior)
        better = (
            held_to(drawn.evidence, smc.limit).reliable and drawn.evidence.error < 2 * found.error
        )
        return drawn if better else None


METHODS: dict[str, Callable[..., Method]] = {
    "auto": Auto,
    "quadrature": Quadrature,
    "importance": Importance,
    "prior": PriorDraws,
    "smc": SMC,
}


def get(method: Method | str, draws: int | None = None) -> Method:
    """The estimator with this name, with its number of draws changed if one is given."""
    if isinstance(method, str):
        if method.strip().lower() not in METHODS:
            raise ValueError(f"Unknown method {method!r}. Choose from {', '.join(METHODS)}.")
        method = METHODS[method.strip().lower()]()
    if draws is None or not hasattr(method, "draws"):
        return method
    whole = isinstance(draws, float) and draws % 1 == 0  # 1e6 will do for a million
    count = check_count(int(draws) if whole else draws, "draws", 1)
    return dataclasses.replace(method, draws=count)  # type: ignore[type-var]


def _has_ridge(likelihood: Likelihood, prior: Prior) -> bool:
    """Whether the directions of `kernels.polar` can be sampled."""
    bilinear = isinstance(likelihood, Bilinear) and likelihood.u.size > 0
    return bilinear and hasattr(prior, "scaled_normal")


_merged = jax.jit(prior_draws.WeightSums.merged)
_mean_likelihood = jax.jit(prior_draws.WeightSums.evidence)
_params = jax.jit(lambda prior, z: jax.vmap(prior.params, 0, -1)(z))


@functools.partial(jax.jit, static_argnums=5)
def _weight_sums(key: jax.Array, part: int, *arguments: Any) -> prior_draws.WeightSums:
    return prior_draws.weight_sums(jax.random.fold_in(key, part), *arguments)


@jax.jit
def _weighted_draws(key: jax.Array, likelihood: Likelihood, prior: Prior) -> tuple[jax.Array, ...]:
    z = prior.draw(key, 2 * FEWEST_DRAWS)
    log_w = jax.vmap(Integrand(likelihood, prior, None, 0).log_likelihood, 1)(z)
    return z.T, jax.nn.softmax(log_w)
