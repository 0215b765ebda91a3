"""Posterior probabilities of every drift with every subset of the terms."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from sdebf_jax.inference.estimators import methods, results
from sdebf_jax.inference.model_evidence import ModelEvidence, advice
from sdebf_jax.inference.prepared import Comparable, Prepared
from sdebf_jax.inference.spaces.space import Space, Survey, Term, by_role, log_sum
from sdebf_jax.inference.spaces.survey import STRATEGIES, survey
from sdebf_jax.inference.summary import Subsets
from sdebf_jax.model.model import Model
from sdebf_jax.notices import Notice
from sdebf_jax.runtime import float64


class Tolerances(NamedTuple):
    """When a ranking's numerical errors deserve a notice."""

    matters: float = 0.0  # the probability that unreliable models may hold together
    enumeration: float = 0.005  # the error of an inclusion probability
    search: float = 0.02
    harmless: float = 0.0  # that error, below which the probabilities stand although evidences fail
    ess: float = 20.0  # the effective draws that such an error needs to be believed


@dataclasses.dataclass(frozen=True)
class Settings:
    """The checked arguments of `select`."""

    largest: tuple[Model, ...]  # for each drift, with every term
    terms: tuple[Term, ...]
    forced: tuple[Term, ...]
    model_prior: str
    method: methods.Method
    seed: int
    top: int
    strategy: str


@dataclasses.dataclass(frozen=True)
class Ranked(ModelEvidence):
    """One model of a ranking: its evidence, and its share of the whole space."""

    log_probability: float  # the logarithm of `probability`
    prior_probability: float  # of its drift and its terms

    @property
    def probability(self) -> float:
        """Posterior probability within the whole space."""
        return math.exp(self.log_probability)

    def to_dict(self) -> dict[str, Any]:
        return {
            "drift": self.model.drift.name,
            "covariates": list(self.model.covariates),
            "shifts": list(self.model.shifts),
            "log_evidence": self.log_evidence,
            "error": self.error,
            "reliable": self.reliable,
            "method": self.method,
            "ess": self.ess,
            "probability": self.probability,
            "prior_probability": self.prior_probability,
        }


@dataclasses.dataclass(frozen=True, eq=False)
class Probabilities:
    """Models by posterior probability, and what they say of each drift and covariate.

    Attributes:
        models: Best first: all of a small space, and the top of a large one.
        inclusion: The probability that each covariate acts, in either role.
        term_inclusion: That of each optional term. A shift is called "shift:NAME".
        log_inclusion_bayes_factor: Each optional term's posterior log odds less its prior's.
        inclusion_error: The numerical error of those probabilities.
        drift_probability: The probability of each drift.
        count: The number of models in the space.
        strategy: How they were covered: "exact", "enumeration" or "search".
        notices: What was left out, and what could not be computed well.
        prepared: The reduced data, for `evidence`, `fit` or another `select`.
        settings: The arguments.
    """

    models: tuple[Ranked, ...]
    inclusion: dict[str, float]
    term_inclusion: dict[str, float]
    log_inclusion_bayes_factor: dict[str, float]
    inclusion_error: float
    drift_probability: dict[str, float]
    count: int
    strategy: str
    notices: tuple[Notice, ...]
    prepared: Comparable
    settings: Settings

    @property
    def best(self) -> Model:
        """The most probable model."""
        return self.models[0].model

    @property
    def median_model(self) -> Model:
        """The most probable drift, with the terms that are more likely in than out."""
        settings = self.settings
        largest = max(settings.largest, key=lambda model: self.drift_probability[model.drift.name])
        likely = [term for term in settings.terms if self.term_inclusion.get(str(term), 0) > 0.5]
        return largest.restricted(*by_role([*settings.forced, *likely]))


@float64()
def rank(prepared: Prepared, settings: Settings) -> Probabilities:
    """`select` of plain models, once the data are reduced and the arguments checked."""
    # Multiplying a drift of zero changes nothing, so that family has only the shifts.
    roles = [
        Subsets(multipliers & (model.drift.size > 0 or not model.drift.linear), shifts)
        for model in settings.largest
        for multipliers, shifts in [prepared.subset(model)]
    ]
    every, surveys = spaces(prepared, settings, roles), []
    for model, space in zip(settings.largest, every, strict=True):
        summary, prior = prepared.summary(model.drift), prepared.prior(model.prior, model.drift)
        options = (settings.method, settings.seed, settings.top, settings.strategy)
        surveys.append(survey(summary, space, prior, *options))
    return combined(prepared, settings, every, surveys, Tolerances())


def spaces(prepared: Comparable, settings: Settings, roles: Sequence[Subsets]) -> list[Space]:
    """Each drift's space, less the multipliers that its `roles` lack."""
    found, groups = [], prepared.increments.groups
    for model, (multipliers, _) in zip(settings.largest, roles, strict=True):
        prepared.subset(model)  # refuses terms that the data were not prepared for
        terms, forced = (
            [term for term in group if term.shift or multipliers[groups[term.covariate][0]]]
            for group in (settings.terms, settings.forced)
        )
        # A forced multiplier that this drift cannot tell from a shift is forced as that.
        same = [Term(name, True) for name, _ in set(settings.forced) - set(forced)]
        same = [term for term in terms if term in same and model.drift.size]
        terms = [term for term in terms if term not in same]
        found.append(Space.of(prepared.increments, terms, forced + same, settings.model_prior))
    return found


def combined(
    prepared: Comparable,
    settings: Settings,
    spaces: list[Space],
    surveys: list[Survey],
    tolerances: Tolerances,
) -> Probabilities:
    """The probabilities over all drifts, from a survey of each one's space."""
    log_total = log_sum(np.array([found.log_total for found in surveys]))
    if not math.isfinite(log_total):
        raise ValueError("No model's evidence could be computed. Check the drift and the prior.")
    rows = [
        row
        for model, space, found in zip(settings.largest, spaces, surveys, strict=True)
        for row in _rows(model, space, found, log_total, len(spaces))
    ]
    rows.sort(key=lambda row: -row.log_probability)
    if any(found.method != "exact" for found in surveys):
        rows = rows[: settings.top]  # beyond these, better models may have been screened out

    log_odds, covariate_inclusion = _inclusion(settings, spaces, surveys, log_total)
    shares = [math.exp(found.log_total - log_total) for found in surveys]
    error = sum(
        share * math.hypot(found.error, (1 - share) * found.total_error)
        for share, found in zip(shares, surveys, strict=True)
    )
    # Errors in the scored models' evidences move a probability by at most half their mean.
    shared = {
        one.drift: found.shared_error for one, found in zip(settings.largest, surveys, strict=True)
    }
    own = np.sqrt(np.fmax([row.error**2 - shared[row.model.drift] ** 2 for row in rows], 0))
    error = math.hypot(error, [row.probability for row in rows] @ own.clip(max=2) / 2)
    strategy = max((found.method for found in surveys), key=STRATEGIES.index)
    return Probabilities(
        models=tuple(rows),
        inclusion=covariate_inclusion,
        term_inclusion={str(term): float(expit(odds)) for term, (odds, _) in log_odds.items()},
        log_inclusion_bayes_factor={
            str(term): odds - prior for term, (odds, prior) in log_odds.items()
        },
        inclusion_error=error,
        drift_probability={
            model.drift.name: share for model, share in zip(settings.largest, shares, strict=True)
        },
        count=sum(2 ** len(space) for space in spaces),
        strategy=strategy,
        notices=(*prepared.notices(), *_notices(rows, error, strategy, tolerances)),
        prepared=prepared,
        settings=settings,
    )


def _rows(
    largest: Model, space: Space, found: Survey, log_total: float, drifts: int
) -> list[Ranked]:
    log_prior = space.log_prior[found.models.sum(axis=1)]
    mass = np.nan_to_num(found.scores.value, nan=-np.inf, neginf=-np.inf) + log_prior
    rows = []
    for j, chosen in enumerate(found.models):
        model = largest.restricted(*by_role(space.chosen(chosen)))
        chances = (min(float(mass[j]) - log_total, 0.0), math.exp(log_prior[j]) / drifts)
        rows.append(Ranked.of(model, results.take(found.scores, j), *chances))
    return rows


def _inclusion(
    settings: Settings, spaces: list[Space], surveys: list[Survey], log_total: float
) -> tuple[dict[Term, tuple[float, float]], dict[str, float]]:
    """Each optional term's posterior and prior log odds, and each covariate's probability."""
    log_odds = {}
    absent: dict[str, float] = {}
    for term in settings.terms:
        parts = []
        for space, found in zip(spaces, surveys, strict=True):
            if term in space.terms:
                j = space.terms.index(term)
                masses = (found.log_with[j], found.log_without[j], found.log_neither[j])
                parts.append((*masses, space.prior_inclusion()))
            elif term in space.forced:
                parts.append((found.log_total, -np.inf, -np.inf, 1.0))
            else:
                parts.append((-np.inf, found.log_total, found.log_total, 0.0))
        with_term, without, neither, prior = np.array(parts).T
        if 0 < (chance := prior.mean()) < 1:
            log_odds[term] = (
                log_sum(with_term) - log_sum(without),
                math.log(chance / (1 - chance)),
            )
        absent[term.covariate] = min(absent.get(term.covariate, 0.0), log_sum(neither) - log_total)
    inclusion = {name: abs(math.expm1(value)) for name, value in absent.items()}
    for term in settings.forced:
        having = [
            found.log_total
            for space, found in zip(spaces, surveys, strict=True)
            if term in space.forced
        ]
        chance = min(math.exp(log_sum(np.array(having)) - log_total), 1.0)
        inclusion[term.covariate] = max(chance, inclusion.get(term.covariate, 0.0))
    return log_odds, inclusion


def _notices(
    rows: list[Ranked], error: float, strategy: str, tolerances: Tolerances
) -> list[Notice]:
    found = []
    doubtful = [row for row in rows if not row.reliable]
    if doubtful and sum(row.probability for row in doubtful) >= tolerances.matters:
        if error < tolerances.harmless and doubtful[0].ess >= tolerances.ess:
            message = (
                f"The leading evidences have errors of {doubtful[0].error:.1g} nats. Most of that "
                f"is common to them, so the probabilities are within {error:.1g}. The intervals "
                "are rough; for better ones, name fewer random effects or a simpler drift."
            )
            found.append(Notice("imprecise", message))
        else:
            message = (
                f"The evidence of {len(doubtful)} of {len(rows)} models is unreliable, and so are "
                f"the probabilities. {advice(doubtful[0].method)}"
            )
            found.append(Notice("unreliable", message))
    limit = tolerances.search if strategy == "search" else tolerances.enumeration
    if strategy != "exact" and not error <= limit:
        message = (
            f"The {strategy} did not converge: inclusion probabilities may be off by {error:.2g}. "
            "Try another seed, or leave out covariates that nearly repeat each other."
        )
        found.append(Notice("not_converged", message))
    return found
