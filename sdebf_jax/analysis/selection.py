"""Rank drifts and covariate subsets by their posterior probability."""

import dataclasses
from collections.abc import Mapping, Sequence

from sdebf_jax.analysis.ranking import Ranking
from sdebf_jax.counts import check_count
from sdebf_jax.data.increments import Transform
from sdebf_jax.data.panel import Panel
from sdebf_jax.inference.estimators import methods
from sdebf_jax.inference.prepared import Comparable, Prepared
from sdebf_jax.inference.probabilities import Settings, rank
from sdebf_jax.inference.spaces.space import MAX_TERMS, Term, by_role, log_model_prior
from sdebf_jax.inference.spaces.survey import STRATEGIES
from sdebf_jax.mixed.preparing import prepared_for
from sdebf_jax.model import drifts as families
from sdebf_jax.model import priors
from sdebf_jax.model.allowances import RandomLike
from sdebf_jax.model.diffusions import DiffusionLike
from sdebf_jax.model.drifts import Drift
from sdebf_jax.model.model import Model, names
from sdebf_jax.runtime import float64

COMPETING_DRIFTS = ("constant", "linear", "poly:3")


@float64()
def select(
    panel: Panel | Comparable,
    covariates: str | Sequence[str] = (),
    drifts: Drift | str | Sequence[Drift | str] | None = None,
    *,
    multipliers: str | Sequence[str] = (),
    shifts: str | Sequence[str] = (),
    always: str | Sequence[str] = (),
    prior: priors.PriorLike = "default",
    model_prior: str = "beta-binomial",
    diffusion: DiffusionLike | None = None,
    transforms: Mapping[str, Transform] | None = None,
    random: RandomLike | None = None,
    measurement_error: float | str | None = None,
    transition: str | None = None,
    start: str | None = None,
    sigma_covariates: str | Sequence[str] = (),
    plain: bool = False,
    method: methods.Method | str = "auto",
    draws: int | None = None,
    seed: int = 0,
    top: int = 20,
    strategy: str = "auto",
    progress: bool = False,
) -> Ranking:
    """Rank every drift with every subset of the covariates.

    With `plain` or a known sigma the models are the paper's. Otherwise they allow for differences
    between individuals, measurement error and long steps.

    Args:
        panel: The data, or the result of `prepare`.
        covariates: Candidates that may multiply the drift or add to it. In plain models they only
            multiply.
        drifts: Names, formulas or `Drift`s, which have equal prior probability. By default
            "constant", "linear" and "poly:3", or for plain models "linear" alone.
        multipliers: Candidates that multiply the drift.
        shifts: Candidates that add to the drift.
        always: Terms in every model: a covariate's name, or "shift:NAME".
        prior: On the coefficients, as for `Model`.
        model_prior: "beta-binomial", "beta-binomial:A,B", "uniform" or "bernoulli:P".
        diffusion: As for `Model`. Every model shares it.
        transforms: The function g_l for each covariate that has one.
        random: As for `Model`. Every model shares it, and the next five.
        measurement_error: As for `Model`.
        transition: As for `Model`.
        start: As for `Model`.
        sigma_covariates: As for `Model`.
        plain: Take the paper's model even though sigma is unknown.
        method: The estimator of each evidence, as for `evidence`.
        draws: The most draws that a sampling method may use for one model.
        seed: Fixes all draws.
        top: How many models to print. A large space keeps about this many.
        strategy: "exact" scores each model, "enumeration" screens all of them together and
            "search" samples them. "auto" chooses by the number of terms.
        progress: Show the progress of long work on standard error.

    >>> from sdebf_jax import example_panel
    >>> ranking = select(example_panel(), ["night", "wind"], plain=True)
    >>> round(ranking.inclusion["night"], 2), "night" in ranking.best.covariates
    (1.0, True)
    """
    if transforms is None and isinstance(panel, Comparable):
        transforms = panel.transforms
    shared = Model(
        prior=prior,
        diffusion=diffusion,
        transforms=transforms,
        random=random,
        measurement_error=measurement_error,
        transition=transition,
        start=start,
        sigma_covariates=sigma_covariates,
        plain=plain or (isinstance(panel, Comparable) and panel.allowances.plain),
    )
    plain = shared.allowances(getattr(panel, "sigma", None) is not None).plain
    if drifts is None:
        drifts = "linear" if plain else COMPETING_DRIFTS
    forced = [Term.named(name) for name in names(always)]
    candidates = [Term(name, False) for name in names(covariates) + names(multipliers)]
    candidates += [
        Term(name, True) for name in (() if plain else names(covariates)) + names(shifts)
    ]
    terms = [term for term in dict.fromkeys(candidates) if term not in forced]
    if len(terms) > MAX_TERMS:
        raise ValueError(
            f"There are {len(terms)} candidate terms, counting each role of a covariate; "
            f"the limit is {MAX_TERMS}."
        )
    check_count(top, "top", 1, None)
    if strategy not in STRATEGIES:
        raise ValueError(f"Unknown strategy {strategy!r}. Choose from {', '.join(STRATEGIES)}.")
    log_model_prior(model_prior, 0)  # refuse a bad one before the pass
    largest = tuple(
        dataclasses.replace(shared, drift=drift).restricted(*by_role(forced + terms))
        for drift in families.expand(drifts)
    )
    estimator = methods.get(method, draws)
    settings = Settings(
        largest, tuple(terms), tuple(forced), model_prior, estimator, seed, int(top), strategy
    )
    prepared = prepared_for(panel, *largest)
    if isinstance(prepared, Prepared):
        return Ranking(**vars(rank(prepared, settings)))
    from sdebf_jax.analysis.mixed_ranking import MixedRanking

    return MixedRanking(**vars(prepared.rank(settings, progress)))
