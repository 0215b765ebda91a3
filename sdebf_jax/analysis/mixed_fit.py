"""The result of `fit` for a model with allowances."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from sdebf_jax.analysis.equation import DriftPoint
from sdebf_jax.analysis.fit_result import FREE_INTERCEPT, Fit
from sdebf_jax.checks.diagnosis import diagnose_mixed
from sdebf_jax.inference.estimates import Estimate
from sdebf_jax.inference.summary import Subsets
from sdebf_jax.mixed import quantities
from sdebf_jax.mixed.described import Described, maximum
from sdebf_jax.mixed.filtered import Filtered
from sdebf_jax.model import drifts, priors
from sdebf_jax.model.model import Model
from sdebf_jax.notices import Notice

if TYPE_CHECKING:
    import pandas as pd

NOT_CONVERGED = Notice(
    "not_converged",
    "The search for the maximum did not settle, as happens where the data leave a coefficient "
    "open. Rely on the intervals, and not on the estimates.",
)
UNCOVERED = Notice(
    "unreliable",
    "The sampler could not cover the posterior, so the intervals are unreliable. Simplify the "
    "drift, or name fewer random effects.",
)


class MixedFit(Fit):
    """A `Fit` with the posterior's errors and intervals, whose residuals are innovations."""

    fitted: Described  # type: ignore[assignment]

    @functools.cached_property
    def quantities(self) -> dict[str, Estimate]:
        return self.fitted.quantities

    def _coefficients(self) -> DriftPoint:
        family = self.fitted.family
        return DriftPoint(
            family.drift, self.estimates, family.readings.centre, family.placed.origin
        )

    @property
    def own_effects(self) -> dict[str, np.ndarray]:
        return self.fitted.tracks.own

    def residuals(self) -> "pd.DataFrame":
        return self.fitted.tracks.to_frame()


def mixed_fit(data: Filtered, model: Model, seed: int) -> MixedFit:
    """`fit`, with the random effects and the states integrated out."""
    best = Described(data, model, seed=seed, maximised=True)
    found, placed = best.estimated(quantities.coefficients), best.family.placed
    none = Subsets.of(np.zeros(len(data.increments.names)))
    null = maximum(data.scorer(drifts.zero(), priors.default(), seed).mode(none))
    notices = data.notices() + [NOT_CONVERGED] * (not best.mode.converged)
    notices += [] if best.scored.evidence.reliable else [UNCOVERED]
    diagnosis = diagnose_mixed(best, "result").including(notices)

    def named(prefix: str) -> dict[str, float]:
        return {k.removeprefix(prefix): v for k, (_, v) in found.items() if k.startswith(prefix)}

    normalisation = (
        FREE_INTERCEPT
        if placed.factor
        else "The intercept is set to 1, so b is the drift where every covariate is zero."
    )
    if placed.origin:
        normalisation += f" The formula's x is measured from {placed.origin!r}."
    return MixedFit(
        model=model,
        xi=named("xi:"),
        beta=np.array(list(named("b").values())),
        shifts=named("shift:"),
        errors={name: quantities.spread(draws) for name, (draws, _) in found.items()},
        effects=[effect for effect in best.effects if not effect.term.startswith("shift:")],
        normalisation=normalisation,
        log_likelihood=best.mode.finest_value() - null.finest_value(),
        parameters=int(best.mode.free.sum()),
        converged=best.mode.converged,
        diagnosis=diagnosis,
        warnings=tuple(dict.fromkeys([*diagnosis.warnings, *notices])),
        prepared=data,
        fitted=best,  # type: ignore[arg-type]
    )
