"""Does the model apply? Every check of one result, and the verdict."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from sdebf_jax.checks import drift_checks, individual_checks, noise_checks, time_checks
from sdebf_jax.checks.influence import Claims, influence
from sdebf_jax.checks.sample import ResidualSample
from sdebf_jax.checks.verdict import Check, Level, Verdict, skipped, verdict
from sdebf_jax.data.panel import Panel
from sdebf_jax.display import Displayed
from sdebf_jax.inference.fitted import Fitted
from sdebf_jax.inference.prepared import Comparable, Prepared
from sdebf_jax.inference.sigma.estimation import EXACT
from sdebf_jax.mixed.preparing import prepared_for
from sdebf_jax.model.model import Model
from sdebf_jax.notices import Notice
from sdebf_jax.runtime import float64

if TYPE_CHECKING:
    import pandas as pd

    from sdebf_jax.mixed.described import Described

SPARE_INCREMENTS = 20  # that the checks need, beyond two for each coefficient
NUMERICAL: dict[str, Level] = {
    "unreliable": "fail",
    "not_converged": "caution",
    "imprecise": "caution",
    "long_steps": "caution",
}
CHECKS = {
    "autocorrelation": time_checks.autocorrelation,
    "heavy_tails": noise_checks.tails,
    "variance": noise_checks.variance,
    "sigma": noise_checks.given_sigma,
    "coarse_sampling": drift_checks.sampling,
    "individual_drifts": individual_checks.individual_drifts,
    "individual_levels": individual_checks.individual_levels,
    "individual_sigmas": individual_checks.individual_sigmas,
    "dependence": individual_checks.dependence,
}
# In a plain model, whatever it does not allow for would raise the last three too.
INNOVATION_CHECKS = CHECKS | {
    "memory": time_checks.memory,
    "cycle": time_checks.cycle,
    "drift_shape": drift_checks.shape,
}


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis(Displayed):
    """The checks of one result. `diagnosis["variance"]` is the check with that code."""

    checks: tuple[Check, ...]  # raised or not
    subject: str = "result"  # what the verdict calls the thing that was checked

    @property
    def verdict(self) -> Verdict:
        """The worst level among the checks, and what it means."""
        return verdict(self.checks, self.subject)

    @property
    def raised(self) -> list[Check]:
        """The failures, and then the cautions."""
        return sorted((one for one in self.checks if one.raised), key=lambda c: c.level != "fail")

    @property
    def warnings(self) -> tuple[Notice, ...]:
        """A notice for each failure and each caution."""
        return tuple(Notice(check.code, check.message) for check in self.raised)

    def including(self, notices: Sequence[Notice]) -> "Diagnosis":
        """With a check for each notice that puts the computation itself in doubt."""
        more = [
            Check(code, NUMERICAL[code], math.nan, message)
            for code, message in notices
            if code in NUMERICAL
        ]
        return dataclasses.replace(self, checks=(*more, *self.checks))

    def to_dict(self) -> dict[str, Any]:
        checks = [check._asdict() for check in self.checks]
        return {"verdict": self.verdict._asdict(), "checks": checks}

    def to_frame(self) -> "pd.DataFrame":
        """One row for each check."""
        import pandas as pd

        return pd.DataFrame(self.checks).set_index("code")

    def __getitem__(self, code: str) -> Check:
        return {check.code: check for check in self.checks}[code]


@float64()
def check(data: Panel | Comparable, model: Model | None = None) -> Diagnosis:
    """Check whether a model applies, from its residuals at the best fit.

    Args:
        data: A panel, or the result of `prepare`.
        model: By default the linear drift with no covariates. Its prior says only where the
            shifts are zero, as in `fit`.

    >>> from sdebf_jax import example_panel
    >>> diagnosis = check(example_panel(), Model("linear", ["night"], plain=True))
    >>> diagnosis.verdict.level, diagnosis["heavy_tails"].level
    ('caution', 'caution')
    """
    model = model or Model()
    prepared = prepared_for(data, model)
    if isinstance(prepared, Prepared):
        return check_fitted(prepared, model, prepared.fitted(model))
    from sdebf_jax.mixed.described import Described  # so that plain models need not import it

    return diagnose_mixed(Described(prepared, model), "result")


def check_fitted(prepared: Prepared, model: Model, fitted: Fitted) -> Diagnosis:
    """`check`, given the model's maximum."""

    def claims(other: Prepared) -> Claims:
        return _schwarz(other, fitted if other is prepared else other.fitted(model))

    return diagnose(prepared, fitted, claims, "result")


@float64()
def diagnose(
    prepared: Prepared, fitted: Fitted, claims: Callable[[Prepared], Claims], subject: str
) -> Diagnosis:
    """Run every check. `claims` gives the conclusions that would be drawn from some data."""
    if prepared.increments.count < SPARE_INCREMENTS + 2 * fitted.parameters:
        return _unchecked(CHECKS, "Too few increments.", subject)
    data = ResidualSample(prepared, fitted)
    explained = 2 * fitted.log_likelihood
    if explained >= (1 - EXACT) * prepared.reduction.totals.variation or not data.size:
        return _unchecked(CHECKS, "The fit is exact.", subject)
    checks = [run(data) for run in CHECKS.values()]
    return Diagnosis((*checks, influence(data, claims(prepared), claims)), subject)


@float64()
def diagnose_mixed(described: "Described", subject: str) -> Diagnosis:
    """Run every check of a model with allowances."""
    from sdebf_jax.checks import innovations, mixed_influence

    data = innovations.Innovations(described)
    if data.increments.count < SPARE_INCREMENTS + 2 * data.parameters:
        return _unchecked(INNOVATION_CHECKS, "Too few increments.", subject)
    if not 0 < data.size < math.inf:
        return _unchecked(INNOVATION_CHECKS, "The fit is exact.", subject)
    checks = [run(data) for run in INNOVATION_CHECKS.values()]
    return Diagnosis((*checks, mixed_influence.influence(described)), subject)


def _unchecked(codes: Iterable[str], why: str, subject: str) -> Diagnosis:
    return Diagnosis(tuple(skipped(code, why) for code in (*codes, "influence")), subject)


def _schwarz(prepared: Prepared, fitted: Fitted) -> Claims:
    """Rough log odds for one model's drift and effects, which serve to tell whether they flip.

    A category's contrasts are tested together, so its first level plays no special part.
    """
    increments, effects = prepared.increments, fitted.unit_effects()
    penalty = math.log(increments.count) / 2
    found = {"any drift": fitted.log_likelihood - fitted.parameters * penalty}
    for role in ("", "shift:"):
        for name, lines in increments.groups.items():
            terms = [role + increments.names[line] for line in lines]
            if terms[0] in effects:
                wald = fitted.wald([effects[term] for term in terms])
                found[f"an effect of {role + name!r}"] = wald / 2 - len(terms) * penalty
    return found
