"""The result of `select`."""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any

from sdebf_jax.inference import methods
from sdebf_jax.inference.effects import Effect, effects
from sdebf_jax.inference.prepared import Prepared
from sdebf_jax.inference.space import Term, by_role
from sdebf_jax.model.model import Model
from sdebf_jax.report.notices import Notice
from sdebf_jax.report.ranking import ranking_text
from sdebf_jax.runtime import float64

if TYPE_CHECKING:
    import pandas as pd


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
class Ranked:
    """One model of a ranking. The first fields are those of `Evidence`."""

    model: Model
    log_evidence: float
    error: float
    reliable: bool
    method: str
    ess: float
    log_probability: float
    prior_probability: float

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


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Ranking:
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
    prepared: Prepared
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

    @functools.cached_property
    @float64()
    def effects(self) -> list[Effect]:
        """The best model's effects for one unit of each covariate.

        A multiplier's is a fraction of the drift at the covariates' means; a shift's is added.
        """
        return effects(self.prepared.summary(self.best.drift), self.prepared.subset(self.best))

    @property
    def warnings(self) -> tuple[Notice, ...]:
        return self.notices

    def to_frame(self) -> "pd.DataFrame":
        """One row for each of `models`."""
        import pandas as pd

        return pd.DataFrame([row.to_dict() for row in self.models])

    def to_dict(self) -> dict[str, Any]:
        """What `sdebf select --json` prints."""
        median = self.median_model
        return {
            "models": [row.to_dict() for row in self.models[: self.settings.top]],
            "inclusion": self.inclusion,
            "term_inclusion": self.term_inclusion,
            "log_inclusion_bayes_factor": self.log_inclusion_bayes_factor,
            "inclusion_error": self.inclusion_error,
            "drift_probability": self.drift_probability,
            "median_model": {
                "drift": median.drift.name,
                "covariates": list(median.covariates),
                "shifts": list(median.shifts),
            },
            "effects": [effect._asdict() for effect in self.effects],
            "space": {"models": self.count, "strategy": self.strategy},
            "data": self.prepared.counts(),
            "diffusion": self.prepared.noise.to_dict(),
            "warnings": [notice._asdict() for notice in self.warnings],
        }

    def __repr__(self) -> str:
        return ranking_text(self)
