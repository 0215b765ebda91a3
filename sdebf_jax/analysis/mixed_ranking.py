"""The result of `select` for models with allowances."""

import functools
from typing import TYPE_CHECKING

from sdebf_jax.analysis.ranking import Ranking
from sdebf_jax.checks.diagnosis import Diagnosis, diagnose_innovations
from sdebf_jax.checks.innovations import Innovations
from sdebf_jax.inference.estimates import Estimate
from sdebf_jax.inference.fitted import Effect
from sdebf_jax.mixed.described import Described
from sdebf_jax.mixed.filtered import Filtered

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
        return diagnose_innovations(Innovations(self.described), "ranking").including(self.notices)

    def residuals(self) -> "pd.DataFrame":
        return self.described.tracks.to_frame()
