"""The result of `select` for models with allowances."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from sdebf_jax.analysis.equation import DriftPoint
from sdebf_jax.analysis.ranking import Ranking
from sdebf_jax.checks.diagnosis import Diagnosis, diagnose_mixed
from sdebf_jax.inference.estimates import Estimate
from sdebf_jax.inference.fitted import Effect
from sdebf_jax.mixed.described import Described
from sdebf_jax.mixed.filtered import Filtered
from sdebf_jax.mixed.quantities import coefficients

if TYPE_CHECKING:
    import pandas as pd


class MixedRanking(Ranking):
    """A `Ranking` whose estimates are posterior medians, and whose residuals are innovations."""

    prepared: Filtered

    @functools.cached_property
    def described(self) -> Described:
        """The best model."""
        return Described(self.prepared, self.best, self.settings.method, self.settings.seed)

    @functools.cached_property
    def effects(self) -> list[Effect]:
        return self.described.effects

    @functools.cached_property
    def quantities(self) -> dict[str, Estimate]:
        return self.described.quantities

    @functools.cached_property
    def diagnosis(self) -> Diagnosis:
        """Whether the model applies, judged on the innovations of the best model."""
        return diagnose_mixed(self.described, "ranking").including(self.notices)

    def _drift_at(self, x: np.ndarray) -> list[Estimate]:
        return self.described.drift_at(x)

    def _coefficients(self) -> DriftPoint:
        """At the medians, as in the tables. Those of a non-linear drift may lie off its ridge."""
        best, drift = self.described, self.best.drift
        theta = np.median(best.draws, axis=0) if drift.linear else best.mode.point.theta
        found = coefficients(best.family, best.mode.free, theta[None])
        values = {name: float(value[0]) for name, value in found.items()}
        return DriftPoint(drift, values, best.family.readings.centre, best.family.placed.origin)

    @property
    def own_effects(self) -> dict[str, np.ndarray]:
        return self.described.tracks.own

    def residuals(self) -> "pd.DataFrame":
        return self.described.tracks.to_frame()
