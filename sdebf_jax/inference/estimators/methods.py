"""The estimators of the evidence. Each scores a batch of problems; `get` finds one by name.

The samplers' modules are imported when they are used, which keeps start-up short.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from sdebf_jax.counts import check_count
from sdebf_jax.inference.estimators.polar import Polar, polar
from sdebf_jax.inference.estimators.problems import Problems
from sdebf_jax.inference.estimators.quadrature import quadrature
from sdebf_jax.inference.summary import Scores
from sdebf_jax.model.bases import Basis
from sdebf_jax.runtime import concurrently

if TYPE_CHECKING:
    from sdebf_jax.inference.estimators.importance import Sample

__all__ = ["SMC", "Auto", "Importance", "Method", "PriorDraws", "Quadrature", "get"]

QUADRATURE_TOLERANCE = 1e-3


class Method(Protocol):
    def __call__(self, problems: Problems, seed: int) -> Scores: ...


@dataclasses.dataclass(frozen=True)
class Quadrature:
    """Exact in one block and adaptive quadrature in the other, to 1e-3 nats at any n.

    For drifts linear in their coefficients, under the default prior or normal priors, when the
    drift has at most two coefficients or the model at most one covariate.
    """

    def __call__(self, problems: Problems, seed: int) -> Scores:
        return _by_form(problems, self._score)

    def _score(self, problems: Problems, form: Polar | None) -> Scores:
        if form is None or form.dimension > 2:
            raise ValueError(
                "Quadrature needs the default or a normal prior, and a drift that is linear in "
                "one or two coefficients. Use the method 'auto'."
            )
        value, error = quadrature(form)
        error = error + problems.rounding(value)
        return Scores.of(value, error, error <= QUADRATURE_TOLERANCE, "quadrature")


@dataclasses.dataclass(frozen=True)
class Importance:
    """Importance sampling about every mode, with whatever can be integrated exactly left out."""

    draws: int = 2**18  # at most
    tolerance: float = 0.01  # nats: two standard errors

    def __call__(self, problems: Problems, seed: int) -> Scores:
        return _by_form(problems, lambda group, form: self._score(group, form, seed))

    def _score(self, problems: Problems, form: Polar | None, seed: int) -> Scores:
        from sdebf_jax.inference.estimators.directions import sample_direction

        def sample(j: int, problem: Problems) -> Scores:
            rng = generator(problem, seed)
            if form is None:
                found = self.sample(problem, rng)[0]
            else:
                found = sample_direction(form.take([j]), rng, self.tolerance / 4, self.draws)
            return _scores(problem, found, "importance", self.tolerance / 2)

        return _each(problems, sample, concurrently)

    def sample(
        self, problem: Problems, rng: np.random.Generator, least: int = 2048
    ) -> "tuple[Sample, Problems | None]":
        """Draws of the coefficients and None, or else draws of a target's z and its problem."""
        from sdebf_jax.inference.estimators.directions import sample_coefficients
        from sdebf_jax.inference.estimators.general import sample_target

        goal = self.tolerance / 4

        def by_ridge(most: int) -> "tuple[Sample, None]":
            return sample_coefficients(problem, rng, goal, most, least), None

        def by_target() -> "tuple[Sample, Problems]":
            return sample_target(problem, rng, goal, self.draws, least)

        if not _has_directions(problem):
            return by_target()
        # A short run along the ridge suffices once the data are strong. If they are weak, or the
        # posterior presses against the prior's bounds, the target's z is the better place.
        short = min(self.draws, max(least, 2**15))
        found: list[tuple[Sample, Problems | None]] = []
        for attempt in (lambda: by_ridge(short), by_target, lambda: by_ridge(self.draws)):
            found.append(attempt())
            if _rank(found[-1][0]) <= (False, self.tolerance / 2):
                break
        return min(found, key=lambda result: _rank(result[0]))


@dataclasses.dataclass(frozen=True)
class PriorDraws:
    """The mean likelihood of prior draws. It collapses once the posterior is much the narrower."""

    draws: int = 2**20

    def __call__(self, problems: Problems, seed: int) -> Scores:
        from sdebf_jax.inference.estimators.prior_draws import prior_draws

        def sample(_: int, problem: Problems) -> Scores:
            return prior_draws(problem, self.draws, int(generator(problem, seed).integers(2**63)))

        return _each(problems, sample)


@dataclasses.dataclass(frozen=True)
class SMC:
    """BlackJAX's adaptive tempered SMC, in 16 independent runs."""

    draws: int = 2**15  # particles, over all the runs

    def __call__(self, problems: Problems, seed: int) -> Scores:
        return _each(
            problems,
            lambda _, problem: _scores(
                problem, self.sample(problem, generator(problem, seed)), "smc", 0.2
            ),
        )

    def sample(self, problem: Problems, rng: np.random.Generator) -> "Sample":
        """Draws of the target's z."""
        from sdebf_jax.inference.estimators.smc import RUNS, tempered

        return tempered(problem, rng, max(self.draws // RUNS, 32))


@dataclasses.dataclass(frozen=True)
class Auto:
    """Quadrature where it applies, else importance sampling, and SMC if its weights fail.

    A result is reliable only if it is within `tolerance` nats with 95% confidence.
    """

    draws: int = 2**18  # at most, for importance sampling
    tolerance: float = 0.01

    def __call__(self, problems: Problems, seed: int) -> Scores:
        return _by_form(problems, lambda group, form: self._score(group, form, seed))

    def _score(self, problems: Problems, form: Polar | None, seed: int) -> Scores:
        if form is not None and form.dimension <= 2:
            scores = Quadrature()._score(problems, form)
            return scores._replace(reliable=scores.error <= self.tolerance / 2)
        scores = Importance(self.draws, self.tolerance)._score(problems, form, seed)
        # SMC's own error is a few hundredths, so it can help only a result that is worse.
        for j in np.flatnonzero(~scores.reliable & ~(scores.error < 0.02)).tolist():
            fallback = SMC(min(self.draws, SMC.draws))(problems.take([j]), seed)
            if fallback.reliable[0] and fallback.error[0] < 2 * scores.error[j]:
                scores.put([j], fallback._replace(reliable=fallback.error <= self.tolerance / 2))
        return scores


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


def generator(problem: Problems, seed: int) -> np.random.Generator:
    """Randomness that depends on the seed and the model, not on what else is being scored."""
    check_count(seed, "seed", 0, None)
    slots = problem.slots[0] + 1000 * (np.arange(problem.slots.shape[1]) >= problem.multipliers)
    return np.random.default_rng([seed, *slots[problem.slots[0] >= 0]])


def _has_directions(problems: Problems) -> bool:
    """Whether the drift is linear in its coefficients, and some of them may be non-zero."""
    if not isinstance(problems.summary.placed, Basis):
        return False
    return bool(problems.marginals().widths()[0, problems.slots.shape[1] :].any())


def _by_form(problems: Problems, score: Callable[[Problems, Polar | None], Scores]) -> Scores:
    """Score in groups, each in the polar form with the fewest directions, if it has one."""
    if not _has_directions(problems):
        nothing = isinstance(problems.summary.placed, Basis) and not problems.shifts
        return (
            Scores.of(np.zeros(len(problems)), 0, True, "exact")
            if nothing
            else score(problems, None)
        )
    size = problems.summary.drift.size
    gaussian = problems.gaussian()
    if size <= 2 and gaussian.all():
        return score(problems, polar(problems))

    used = problems.slots >= 0
    terms = used.sum(axis=1)
    swappable = (size > 2) & (terms < size) & ~used[:, problems.multipliers :].any(axis=1)
    swappable &= problems.marginals().widths()[:, : used.shape[1]].all(axis=1)
    groups = np.where(gaussian, np.where(swappable, terms, 0), -1)
    scores = Scores.of(np.zeros(len(problems)), 0, False, "")
    for label in np.unique(groups):
        index = np.flatnonzero(groups == label)
        group = problems.take(index)
        if label > 0:
            group = dataclasses.replace(group, slots=group.slots[:, :label], shifts=0)
        scores.put(index, score(group, None if label < 0 else polar(group, swap=label > 0)))
    return scores


def _each(
    problems: Problems, score: Callable[[int, Problems], Scores], apply: Callable[..., Any] = map
) -> Scores:
    return Scores.stack(list(apply(lambda j: score(j, problems.take([j])), range(len(problems)))))


def _scores(problem: Problems, sample: "Sample", method: str, limit: float) -> Scores:
    error = sample.error + problem.rounding(np.array(sample.log_value))[0]
    return Scores.of(sample.log_value, error, sample.sound and error <= limit, method, sample.ess)


def _rank(sample: "Sample") -> tuple[bool, float]:
    return not sample.sound, sample.error
