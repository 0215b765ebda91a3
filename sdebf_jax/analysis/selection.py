"""Rank drifts and covariate subsets by their posterior probability."""

from collections.abc import Mapping, Sequence

from sdebf_jax.analysis.ranking import Ranking
from sdebf_jax.counts import check_count
from sdebf_jax.data.increments import Transform
from sdebf_jax.data.panel import Panel
from sdebf_jax.inference.estimators import methods
from sdebf_jax.inference.prepared import Prepared, prepared_for
from sdebf_jax.inference.probabilities import Settings, rank
from sdebf_jax.inference.spaces.space import (
    MAX_TERMS,
    Term,
    by_role,
    log_model_prior,
)
from sdebf_jax.inference.spaces.survey import STRATEGIES
from sdebf_jax.model import drifts as families
from sdebf_jax.model import priors
from sdebf_jax.model.diffusions import DiffusionLike
from sdebf_jax.model.drifts import Drift
from sdebf_jax.model.model import Model, names
from sdebf_jax.runtime import float64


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
    return Ranking(**vars(rank(prepared_for(panel, *largest), settings)))
