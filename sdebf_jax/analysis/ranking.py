"""The result of `select`."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import logit

from sdebf_jax.analysis.account import Account
from sdebf_jax.analysis.equation import DriftPoint
from sdebf_jax.analysis.follow_ups import FollowUps
from sdebf_jax.analysis.sentences import Telling
from sdebf_jax.checks.diagnosis import Diagnosis, diagnose
from sdebf_jax.checks.influence import Claims
from sdebf_jax.checks.sensitivity import FACTORS, Sensitivity, sensitivity
from sdebf_jax.checks.stability import Stability, stability
from sdebf_jax.checks.verdict import Check, Verdict
from sdebf_jax.display import Displayed, views
from sdebf_jax.fitting.normalisation import normalised
from sdebf_jax.fitting.posterior import Posterior, averaged
from sdebf_jax.inference.estimates import Estimate
from sdebf_jax.inference.fitted import Effect, Fitted
from sdebf_jax.inference.prepared import Prepared, as_plain
from sdebf_jax.inference.probabilities import Probabilities, rank
from sdebf_jax.notices import Notice
from sdebf_jax.runtime import float64

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

ROUNDED = 30.0  # log odds beyond which a probability may have rounded to 0 or 1
CERTAIN = 700.0  # log odds that stand for such a probability


class Ranking(Displayed, Probabilities, Account):
    """Models by posterior probability, with the checks of whether to believe them."""

    @functools.cached_property
    @float64()
    def effects(self) -> list[Effect]:
        """The best model's effects for one unit of each covariate.

        A multiplier's is a fraction of the drift at the covariates' means; a shift's is added.
        """
        return self._fitted.effects()

    @property
    @float64()
    def summary(self) -> list[str]:
        """The result in a few sentences: what acts, in which role, and by how much."""
        fitted = self.quantities, self.effects, self._drift_at
        return Telling(self.prepared.increments, self.best, *fitted).among(self)

    @property
    def _fitted(self) -> Fitted:
        return as_plain(self.prepared).fitted(self.best)

    def _drift_at(self, x: np.ndarray) -> list[Estimate]:
        return self._fitted.drift_at(x)

    def _coefficients(self) -> DriftPoint | None:
        if (own := normalised(fitted := self._fitted)) is None:
            return None
        values = {name: one.value for name, one in own.named().items()}
        return DriftPoint(self.best.drift, values, fitted.summary.centre)

    @functools.cached_property
    @float64()
    def diagnosis(self) -> Diagnosis:
        """Whether the model applies, judged on the largest plain model or the best other one."""
        prepared = as_plain(self.prepared)
        fitted = prepared.reduction.fullest(self.best.prior)
        return diagnose(prepared, fitted, self._claims, "ranking").including(self.notices)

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

    def stability(self, replicates: int | None = None, seed: int = 0) -> Stability:
        """How often each model comes first when the individuals are resampled.

        Args:
            replicates: By default 200, or 100 with allowances, or 50 where evidences need sampling.
            seed: Fixes the resamples.
        """
        return stability(self, replicates, seed)

    def sensitivity(self, factors: Sequence[float] | None = None) -> Sensitivity:
        """The ranking under narrower and wider priors.

        Args:
            factors: What to multiply the prior's scale by. By default 1/4, 1/2, 1, 2 and 4.
        """
        return sensitivity(self, FACTORS if factors is None else factors)

    def posterior(self, *, draws: int = 4000, models: int = 16, seed: int = 0) -> Posterior:
        """The posterior of the drift and the effects, averaged over the best models.

        Args:
            draws: How many draws to keep in all.
            models: The most models to draw from. Fewer do if they hold 99% of the probability.
            seed: Fixes the draws.
        """
        return averaged(self, draws=draws, models=models, seed=seed)

    def plot(self, name: str | None = None) -> "Figure":
        """A matplotlib figure: the main plots together, or the one with this name.

        Args:
            name: "ranking", "inclusion", "drift", "accumulation", "paths", "fitted",
                "individuals", "residuals", "residuals_in_time", "stability" or "sensitivity".
        """
        return views().plot(self, name)

    def report(
        self, path: str | os.PathLike[str], command: str | None = None, *, force: bool = False
    ) -> Path:
        """Write one self-contained HTML page, and return its path.

        Args:
            path: A name that ends in .html. The page replaces an earlier one once it is complete.
            command: What reproduces the result. By default, the call of `select`.
            force: Also replace a file that is read-only, has been edited or is not a report.
        """
        return views().write_page(self, Path(path).expanduser(), command, force)

    @functools.cached_property
    def follow_ups(self) -> FollowUps:
        """The costlier analyses that the plots and the page show, each kept once it is computed."""
        return FollowUps(self)

    def _claims(self, prepared: Prepared) -> Claims:
        """The log odds of what a reader would conclude from these data."""
        other = self if prepared is self.prepared else rank(prepared, self.settings)
        claims = {}
        for term, chance in other.term_inclusion.items():
            factor = other.log_inclusion_bayes_factor[term]
            claims[f"an effect of {term!r}"] = (
                factor if abs(factor) > ROUNDED else _log_odds(chance)
            )
        if len(other.drift_probability) > 1:
            for name, chance in other.drift_probability.items():
                claims[f"the drift {name!r}"] = _log_odds(chance)
        return claims | {"any drift": other.models[0].log_evidence}

    def to_frame(self) -> "pd.DataFrame":
        """One row for each of `models`."""
        import pandas as pd

        return pd.DataFrame([row.to_dict() for row in self.models])

    def to_dict(self) -> dict[str, Any]:
        """What `sdebf select --json` prints."""
        median = self.median_model
        return {
            "summary": self.summary,
            **self._shared_json(),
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
            "warnings": [notice._asdict() for notice in self.warnings],
        }


def _log_odds(probability: float) -> float:
    return float(np.clip(logit(min(probability, 1)), -CERTAIN, CERTAIN))
