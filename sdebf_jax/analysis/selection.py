"""Rank drifts and covariate subsets by their posterior probability."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from sdebf_jax.analysis.evidence import advice
from sdebf_jax.analysis.ranking import Ranked, Ranking, Settings
from sdebf_jax.counts import check_count
from sdebf_jax.data.increments import Transform
from sdebf_jax.data.panel import Panel
from sdebf_jax.inference.estimators import methods
from sdebf_jax.inference.prepared import Prepared, prepared_for
from sdebf_jax.inference.spaces.space import (
    MAX_TERMS,
    Space,
    Survey,
    Term,
    by_role,
    chance,
    log_model_prior,
)
from sdebf_jax.inference.spaces.survey import STRATEGIES, log_sum, survey
from sdebf_jax.model import drifts as families
from sdebf_jax.model import priors
from sdebf_jax.model.diffusions import DiffusionLike
from sdebf_jax.model.drifts import Drift
from sdebf_jax.model.model import Model, names
from sdebf_jax.notices import Notice
from sdebf_jax.runtime import float64

INCLUSION_TOLERANCE = 0.005
SEARCH_TOLERANCE = 0.02


@float64()
def select(
    panel: Panel | Prepared,
    covariates: str | Sequence[str] = (),
    drifts: Drift | str | Sequence[Drift | str] = "linear",
    *,
    shifts: str | Sequence[str] = (),
    always: str | Sequence[str] = (),
    prior: priors.PriorLike = "default",
    model_prior: str = "beta-binomial",
    diffusion: DiffusionLike | None = None,
    transforms: Mapping[str, Transform] | None = None,
    method: methods.Method | str = "auto",
    draws: int | None = None,
    seed: int = 0,
    top: int = 20,
    strategy: str = "auto",
) -> Ranking:
    """Rank every drift with every subset of the covariates, from one pass over the data.

    Args:
        panel: The data, or the result of `prepare`.
        covariates: Candidates that multiply the drift.
        drifts: Names, formulas or `Drift`s, which have equal prior probability.
        shifts: Candidates that add to the drift. A covariate may be a candidate in both roles.
        always: Terms in every model: a covariate's name, or "shift:NAME".
        prior: On the coefficients, as for `Model`.
        model_prior: "beta-binomial", "beta-binomial:A,B", "uniform" or "bernoulli:P".
        diffusion: As for `Model`. Every model shares it.
        transforms: The function g_l for each covariate that has one.
        method: The estimator of each evidence, as for `evidence`.
        draws: The most draws that a sampling method may use for one model.
        seed: Fixes all draws.
        top: How many models to print. A large space keeps about this many.
        strategy: "exact" scores each model, "enumeration" screens all of them together and
            "search" samples them. "auto" chooses by the number of terms.

    >>> from sdebf_jax import example_panel
    >>> ranking = select(example_panel(), ["night", "wind"])
    >>> round(ranking.inclusion["night"], 2), "night" in ranking.best.covariates
    (1.0, True)
    """
    forced = [
        Term(name.removeprefix("shift:"), name.startswith("shift:")) for name in names(always)
    ]
    candidates = [Term(name, False) for name in names(covariates)]
    candidates += [Term(name, True) for name in names(shifts)]
    terms = [term for term in candidates if term not in forced]
    if len(terms) > MAX_TERMS:
        raise ValueError(f"There are {len(terms)} candidate terms; the limit is {MAX_TERMS}.")
    check_count(top, "top", 1, None)
    if strategy not in STRATEGIES:
        raise ValueError(f"Unknown strategy {strategy!r}. Choose from {', '.join(STRATEGIES)}.")
    log_model_prior(model_prior, 0)  # refuse a bad one before the pass
    if transforms is None and isinstance(panel, Prepared):
        transforms = panel.transforms
    multipliers, added = by_role(forced + terms)
    largest = tuple(
        Model(
            drift,
            multipliers,
            shifts=added,
            prior=prior,
            diffusion=diffusion,
            transforms=transforms,
        )
        for drift in families.expand(drifts)
    )
    estimator = methods.get(method, draws)
    settings = Settings(
        largest, tuple(terms), tuple(forced), model_prior, estimator, seed, int(top), strategy
    )
    return rank(prepared_for(panel, *largest), settings)


@float64()
def rank(prepared: Prepared, settings: Settings) -> Ranking:
    """`select`, once the data are reduced and the arguments checked."""
    spaces, surveys = [], []
    for model in settings.largest:
        prepared.subset(model)
        # Multiplying a drift of zero changes nothing, so that family has only the shifts.
        idle = model.drift.linear and model.drift.size == 0
        terms, forced = (
            [term for term in group if term.shift or not idle]
            for group in (settings.terms, settings.forced)
        )
        space = Space.of(prepared.increments, terms, forced, settings.model_prior)
        summary, prior = prepared.summary(model.drift), prepared.prior(model.prior, model.drift)
        options = (settings.method, settings.seed, settings.top, settings.strategy)
        spaces.append(space)
        surveys.append(survey(summary, space, prior, *options))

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
    error = math.hypot(error, sum(row.probability * min(row.error, 2) for row in rows) / 2)
    strategy = max((found.method for found in surveys), key=STRATEGIES.index)
    return Ranking(
        models=tuple(rows),
        inclusion=covariate_inclusion,
        term_inclusion={str(term): chance(odds) for term, (odds, _) in log_odds.items()},
        log_inclusion_bayes_factor={
            str(term): odds - prior for term, (odds, prior) in log_odds.items()
        },
        inclusion_error=error,
        drift_probability={
            model.drift.name: share for model, share in zip(settings.largest, shares, strict=True)
        },
        count=sum(2 ** len(space) for space in spaces),
        strategy=strategy,
        notices=(*prepared.notices(), *_notices(rows, error, strategy)),
        prepared=prepared,
        settings=settings,
    )


def _rows(
    largest: Model, space: Space, found: Survey, log_total: float, drifts: int
) -> list[Ranked]:
    log_prior = space.log_prior[found.models.sum(axis=1)]
    mass = np.nan_to_num(found.scores.log_evidence, nan=-np.inf, neginf=-np.inf) + log_prior
    rows = []
    for j, (value, error, ok, method, ess) in enumerate(
        zip(*(x.tolist() for x in found.scores), strict=True)
    ):
        model = largest.restricted(*by_role(space.chosen(found.models[j])))
        chances = (min(float(mass[j]) - log_total, 0.0), math.exp(log_prior[j]) / drifts)
        rows.append(Ranked(model, value, error, ok, method, ess, *chances))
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
            else:
                parts.append((-np.inf, found.log_total, found.log_total, 0.0))
        with_term, without, neither, prior = np.array(parts).T
        if chance := prior.mean():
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


def _notices(rows: list[Ranked], error: float, strategy: str) -> list[Notice]:
    found = []
    if doubtful := [row for row in rows if not row.reliable]:
        message = (
            f"The evidence of {len(doubtful)} of {len(rows)} models is unreliable, and so are the "
            f"probabilities. {advice(doubtful[0].method)}"
        )
        found.append(Notice("unreliable", message))
    limit = SEARCH_TOLERANCE if strategy == "search" else INCLUSION_TOLERANCE
    if strategy != "exact" and not error <= limit:
        message = (
            f"The {strategy} did not converge: inclusion probabilities may be off by {error:.2g}. "
            "Try another seed, or leave out covariates that nearly repeat each other."
        )
        found.append(Notice("not_converged", message))
    return found
