"""The result of `select`."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sdebf_jax.checks.diagnosis import Diagnosis, diagnose
from sdebf_jax.checks.influence import Claims
from sdebf_jax.inference.effects import Effect, effects
from sdebf_jax.inference.estimators import methods
from sdebf_jax.inference.prepared import Prepared
from sdebf_jax.inference.residuals import Fitted
from sdebf_jax.inference.spaces.space import Term, by_role
from sdebf_jax.model.model import Model
from sdebf_jax.notices import Notice
from sdebf_jax.report.ranking import ranking_text
from sdebf_jax.report.verdict import Check, Verdict
from sdebf_jax.runtime import float64

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from sdebf_jax.checks.sensitivity import Sensitivity
    from sdebf_jax.checks.stability import Stability
    from sdebf_jax.fitting.posterior import Posterior
    from sdebf_jax.report.dossier import Dossier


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

    @functools.cached_property
    @float64()
    def diagnosis(self) -> Diagnosis:
        """Whether the model applies, judged on the residuals of the largest model."""
        fitted = Fitted.best(self.prepared.reduction, self.prepared.largest)
        return diagnose(self.prepared, fitted, self._claims, "ranking").including(self.notices)

    @property
    def verdict(self) -> Verdict:
        """The worst result among the checks. At the level "fail", do not use the ranking."""
        return self.diagnosis.verdict

    @property
    def checks(self) -> tuple[Check, ...]:
        """Every check, raised or not."""
        return self.diagnosis.checks

    @property
    def warnings(self) -> tuple[Notice, ...]:
        """The failures and cautions among the checks, and then the other notices."""
        return tuple(dict.fromkeys((*self.diagnosis.warnings, *self.notices)))

    def stability(self, replicates: int | None = None, seed: int = 0) -> "Stability":
        """How often each model comes first when the individuals are resampled.

        Args:
            replicates: By default 200, or 50 where evidences need sampling.
            seed: Fixes the resamples.
        """
        from sdebf_jax.checks.stability import stability

        return stability(self, replicates, seed)

    def sensitivity(self, factors: Sequence[float] | None = None) -> "Sensitivity":
        """The ranking with the prior's scale multiplied by each factor, by default 1/4 to 4."""
        from sdebf_jax.checks.sensitivity import FACTORS, sensitivity

        return sensitivity(self, FACTORS if factors is None else factors)

    def posterior(self, *, draws: int = 4000, models: int = 16, seed: int = 0) -> "Posterior":
        """The posterior of the drift and the effects, averaged over at most `models` models."""
        from sdebf_jax.fitting.posterior import averaged

        return averaged(self, draws=draws, models=models, seed=seed)

    def plot(self, name: str | None = None) -> "Figure":
        """A matplotlib figure: the main plots together, or the one with this name.

        The names are "ranking", "inclusion", "drift", "accumulation", "paths", "residuals",
        "stability" and "sensitivity".
        """
        from sdebf_jax.report.plots import figure

        return figure(self.dossier, name)

    def report(self, path: str | os.PathLike[str], command: str | None = None) -> Path:
        """Write one self-contained HTML page, and return its path.

        Args:
            path: A name that ends in .html. The page replaces an earlier one once it is complete.
            command: What reproduces the result. By default, the call of `select`.
        """
        from sdebf_jax.report.page import write

        return write(self.dossier, Path(path).expanduser(), command)

    @functools.cached_property
    def dossier(self) -> "Dossier":
        """What the plots and the report draw on, each part computed once and when wanted."""
        from sdebf_jax.report.dossier import Dossier

        return Dossier(self)

    def _claims(self, prepared: Prepared) -> Claims:
        """The log odds of what a reader would conclude from these data."""
        from sdebf_jax.analysis.selection import rank

        other = self if prepared is self.prepared else rank(prepared, self.settings)
        chances = {f"an effect of {term!r}": p for term, p in other.term_inclusion.items()}
        if len(other.drift_probability) > 1:
            chances |= {f"the drift {name!r}": p for name, p in other.drift_probability.items()}
        claims = {
            claim: math.log(max(p, 1e-300) / max(1 - p, 1e-300)) for claim, p in chances.items()
        }
        for term, factor in other.log_inclusion_bayes_factor.items():
            if abs(factor) > 30:  # where a probability has rounded to 0 or 1
                claims[f"an effect of {term!r}"] = factor
        return claims | {"any drift": other.models[0].log_evidence}

    def to_frame(self) -> "pd.DataFrame":
        """One row for each of `models`."""
        import pandas as pd

        return pd.DataFrame([row.to_dict() for row in self.models])

    def to_dict(self) -> dict[str, Any]:
        """What `sdebf select --json` prints."""
        median = self.median_model
        return {
            **self.diagnosis.to_dict(),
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

    def _repr_html_(self) -> str:
        from sdebf_jax.report.page import ranking_html

        return ranking_html(self)
