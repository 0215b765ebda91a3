"""Maximum likelihood in the data's own units, with errors for what the data identify."""

import math

import numpy as np

from sdebf_jax.analysis.fit_result import FREE_INTERCEPT, Fit
from sdebf_jax.checks.diagnosis import check_fitted
from sdebf_jax.data.panel import Panel
from sdebf_jax.fitting.normalisation import Normalised, normalised
from sdebf_jax.fitting.refinement import NATS, refined, shortfall, table_error
from sdebf_jax.inference.fitted import Fitted
from sdebf_jax.inference.maximum import ROUNDING, highest, starts_for
from sdebf_jax.inference.origins import Origin
from sdebf_jax.inference.prepared import Comparable, Prepared
from sdebf_jax.mixed.preparing import prepared_for
from sdebf_jax.model.design import INTERCEPT
from sdebf_jax.model.model import Model
from sdebf_jax.notices import Notice
from sdebf_jax.runtime import float64
from sdebf_jax.wording import some

ROUGH = 0.01  # nats of interpolation error that are worth a warning
WEAK = 3.0  # standard errors
WEAK_INTERCEPT = Notice(
    "weak_intercept",
    "Where every covariate is zero the drift is not clearly different from zero, so xi, which is "
    "relative to it, is unstable and its errors mislead. Use the effects, or centre covariates.",
)


@float64()
def fit(data: Panel | Comparable, model: Model | None = None, *, seed: int = 0) -> Fit:
    """Maximise `log_likelihood` over a model's coefficients, from several starts.

    xi and the shifts are solved for exactly. beta is searched by Newton's method if the drift is
    linear in it, and otherwise by Optax's L-BFGS. Only the product of xi and b is identified, so
    the intercept is set to 1 where it can be.

    With allowances, the states and the random effects are integrated out instead, and the errors
    and intervals are the posterior's.

    Otherwise the prior says only where the shifts are zero. Under the default prior they have a
    free constant, so that their origins do not matter. Under others they are measured from zero.

    Args:
        data: A panel, or the result of `prepare`.
        model: By default the linear drift with no covariates.
        seed: Fixes the starts.

    >>> from sdebf_jax import example_panel
    >>> found = fit(example_panel(), Model("linear", ["night"], plain=True))
    >>> found.converged, found.xi["intercept"], round(found.xi["night"], 2)
    (True, 1.0, -0.44)
    """
    model = model or Model()
    prepared = prepared_for(data, model)
    if not isinstance(prepared, Prepared):
        from sdebf_jax.analysis.mixed_fit import mixed_fit

        return mixed_fit(prepared, model, seed)
    best, own = _maximum(prepared, model, seed)
    errors = {name: best.error(one) for name, one in own.named().items()}
    gain = shortfall(best)
    converged = bool(gain <= NATS + ROUNDING * abs(best.log_likelihood))
    notices = [*prepared.notices(), *_notices(converged, gain, table_error(best), errors)]
    if len(own.xi) > 1 and own.pivot == INTERCEPT and _has_weak_intercept(best):
        notices.append(WEAK_INTERCEPT)
    diagnosis = check_fitted(prepared, model, best).including(notices)
    return Fit(
        model=model,
        xi={name: one.value for name, one in own.xi.items()},
        beta=np.array([one.value for one in own.beta]),
        shifts={name: one.value for name, one in own.shifts.items()},
        errors=errors,
        effects=best.effects()[: len(own.xi) - 1],
        normalisation=_normalisation(own.pivot, best.regression.origin),
        log_likelihood=best.log_likelihood,
        parameters=best.parameters,
        converged=converged,
        diagnosis=diagnosis,
        warnings=tuple(dict.fromkeys([*diagnosis.warnings, *notices])),
        prepared=prepared,
        fitted=best,
    )


def _maximum(prepared: Prepared, model: Model, seed: int) -> tuple[Fitted, Normalised]:
    """The maximum, and its coefficients as the user wrote the drift."""
    best = refined(prepared.fitted(model, seed))
    if model.drift.linear and not best.summary.whitened[1]:
        raise ValueError(
            f"The terms of the drift {model.drift.name!r} are collinear on these states, so "
            "they have no estimate. Use fewer terms, or poly:K for powers."
        )
    if (own := normalised(best)) is None:  # the family does not absorb the state's origin or unit
        raw = best.regression.in_frame(0.0, 1.0)
        best = refined(highest(raw, starts_for(raw, seed)))
        own = normalised(best)
    if own is None:
        raise ValueError(f"The drift {model.drift.name!r} is not differentiable at its best fit.")
    return best, own


def _has_weak_intercept(best: Fitted) -> bool:
    gradients = best.column_gradients()[0]
    intercept = best.linear(best.summary.raw_columns(gradients.T)[:, 0])
    # Measured along the fitted multipliers, the intercept no longer depends on the ridge.
    share = intercept.over(best.linear(best.multipliers @ gradients))
    return abs(share.value) < WEAK * best.error(share)


def _normalisation(pivot: str | None, origin: Origin) -> str:
    if pivot is None:
        text = FREE_INTERCEPT
    elif pivot != INTERCEPT:
        text = f"The intercept is zero, so xi of {pivot!r} is set to 1 in its place."
    elif origin.reported:
        text = (
            "The intercept is set to 1, so where every covariate is zero the drift is that of "
            "beta plus shift:intercept."
        )
    else:
        text = "The intercept is set to 1, so beta is the drift where every covariate is zero."
    if origin is Origin.MEANS:
        text += " shift:intercept is set so that the shifts vanish at the covariates' means."
    return text


def _notices(
    converged: bool, gain: float, interpolation: float, errors: dict[str, float]
) -> list[Notice]:
    found = []
    if not converged:
        message = (
            f"The fit did not converge: another step might gain {gain:.2g} nats. The "
            "maximum may lie at a kink or at infinity. Try another seed, or a simpler drift."
        )
        found.append(Notice("not_converged", message))
    if interpolation > ROUGH:
        message = (
            f"This drift is too rough to interpolate: the log likelihood may be off by "
            f"{interpolation:.2g}. log_likelihood() sums it exactly."
        )
        found.append(Notice("interpolation", message))
    if lost := [name for name, value in errors.items() if math.isnan(value)]:
        message = (
            f"The data do not identify {some(lost, 12)}: other values fit as well, and there is "
            "no standard error. Leave out terms that repeat each other."
        )
        found.append(Notice("not_identified", message))
    return found
