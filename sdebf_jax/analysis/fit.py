"""Maximum likelihood in the data's own units, with errors for what the data identify."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from sdebf_jax.checks.diagnosis import Diagnosis, check
from sdebf_jax.data.panel import Panel
from sdebf_jax.display import Displayed
from sdebf_jax.fitting.normalisation import optimum
from sdebf_jax.fitting.optimum import NATS, Optimum
from sdebf_jax.fitting.units import raw_columns
from sdebf_jax.inference.effects import Effect
from sdebf_jax.inference.least_squares import generalised_inverse
from sdebf_jax.inference.prepared import Prepared, prepared_for
from sdebf_jax.inference.reduction import PILOT
from sdebf_jax.model.model import Model
from sdebf_jax.notices import Notice
from sdebf_jax.runtime import float64
from sdebf_jax.wording import some

if TYPE_CHECKING:
    import pandas as pd

NEGLIGIBLE = 1e-9  # an intercept below this share of the whole multiplier counts as zero
UNSEEN = 1e-3  # share of a gradient that may lie where the likelihood is flat, through rounding
ROUGH = 0.01  # nats of interpolation error that are worth a warning
WEAK = 3.0  # standard errors
WEAK_INTERCEPT = Notice(
    "weak_intercept",
    "Where every covariate is zero the drift is not clearly different from zero, so xi, which is "
    "relative to it, is unstable and its errors mislead. Use the effects, or centre covariates.",
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit(Displayed):
    """The drift (xi . (1, g)) b(x; beta) + shifts . g that maximises the likelihood.

    Attributes:
        model: The model. Its prior plays no part.
        xi: The intercept and the multipliers.
        beta: The drift's coefficients.
        shifts: The additive effects.
        errors: Standard errors from the Fisher information, by the names of `estimates`. It is 0
            for the coefficient that is set to 1, and NaN for one that the data do not identify.
        effects: Each multiplier as a share of the drift at the covariates' means.
        normalisation: Which point of the ridge (c xi, beta / c) this is.
        log_likelihood: Against zero drift (the paper's 2.5), in nats.
        parameters: How many the data identify, those of the diffusion aside.
        converged: Whether one more scoring step would gain less than 0.001 nats.
        diagnosis: The model checks.
        warnings: What to know before relying on the result.
        prepared: The reduced data.
    """

    model: Model
    xi: dict[str, float]
    beta: np.ndarray
    shifts: dict[str, float]
    errors: dict[str, float]
    effects: list[Effect]
    normalisation: str
    log_likelihood: float
    parameters: int
    converged: bool
    diagnosis: Diagnosis
    warnings: tuple[Notice, ...]
    prepared: Prepared

    @property
    def estimates(self) -> dict[str, float]:
        """Every coefficient: "xi:intercept", "xi:NAME", "shift:NAME", "b0", "b1", ..."""
        return {
            **{f"xi:{name}": value for name, value in self.xi.items()},
            **{f"shift:{name}": value for name, value in self.shifts.items()},
            **{f"b{k}": value for k, value in enumerate(self.beta.tolist())},
        }

    def to_frame(self) -> "pd.DataFrame":
        """Each coefficient's estimate and standard error."""
        import pandas as pd

        return pd.DataFrame({"estimate": self.estimates, "error": self.errors})

    def to_dict(self) -> dict[str, Any]:
        """What `sdebf fit --json` prints."""
        return {
            "drift": self.model.drift.name,
            "xi": self.xi,
            "beta": self.beta.tolist(),
            "shifts": self.shifts,
            "standard_errors": {
                "xi": {name: self.errors[f"xi:{name}"] for name in self.xi},
                "beta": [self.errors[f"b{k}"] for k in range(len(self.beta))],
                "shifts": {name: self.errors[f"shift:{name}"] for name in self.shifts},
            },
            "effects": [effect._asdict() for effect in self.effects],
            "normalisation": self.normalisation,
            "log_likelihood": self.log_likelihood,
            "parameters": self.parameters,
            "converged": self.converged,
            "data": self.prepared.counts(),
            "diffusion": self.prepared.noise.to_dict(),
            **self.diagnosis.to_dict(),
            "warnings": [notice._asdict() for notice in self.warnings],
        }


@float64()
def fit(data: Panel | Prepared, model: Model | None = None, *, seed: int = 0) -> Fit:
    """Maximise `log_likelihood` over a model's coefficients, by L-BFGS from several starts.

    Only the product of xi and b is identified, so the intercept is set to 1 where it can be.

    Args:
        data: A panel, or the result of `prepare`.
        model: By default the linear drift with no covariates.
        seed: Fixes the starts.

    >>> from sdebf_jax import example_panel
    >>> found = fit(example_panel(), Model("linear", ["night"]))
    >>> found.converged, found.xi["intercept"], round(found.xi["night"], 2)
    (True, 1.0, -0.44)
    """
    model = model or Model()
    prepared = prepared_for(data, model)
    summary, subset = prepared.summary(model.drift), prepared.subset(model)
    best, rewrite = optimum(summary, subset, prepared.increments.sample(PILOT).x, seed)
    covariance, rank = generalised_inverse(best.information)

    def error(gradient: np.ndarray) -> float:
        return _standard_error(gradient, best.information, covariance)

    # Each coefficient is a linear form in the optimiser's theta, and so is its own gradient.
    theta, T = np.append(best.inner, best.outer), len(best.inner)
    standard, shifted = np.pad(best.layout.by_role(), ((0, 0), (0, 0), (0, len(best.outer))))
    xi, shifts = (raw_columns(summary, forms.T).T for forms in (standard, shifted))
    names = ["intercept", *summary.names]
    multiplied, added = (1 + np.flatnonzero(mask[0]) for mask in subset)
    sizes = np.abs(xi @ theta) * np.linalg.norm(summary.loadings(), axis=1)
    pivot = 0 if sizes[0] >= NEGLIGIBLE * sizes.max() else int(sizes.argmax())
    own = rewrite(float(xi[pivot] @ theta))
    d_size, *d_beta = own.gradient @ np.vstack([xi[pivot], np.eye(len(theta))[T:]])

    factors, errors = {}, {}
    for j in (0, *multiplied):
        value, slope = (1.0, 0 * theta) if j == pivot else _ratio(xi[j], xi[pivot], theta)
        factors[names[j]] = own.size * value
        errors[f"xi:{names[j]}"] = error(own.size * slope + value * d_size)
    errors |= {f"shift:{names[j]}": error(shifts[j]) for j in added}
    errors |= {f"b{k}": error(gradient) for k, gradient in enumerate(d_beta)}
    relative = {names[j]: _ratio(xi[j], standard[0], theta) for j in multiplied}

    converged = bool(best.shortfall <= NATS + 1e-13 * abs(best.log_likelihood))
    notices = [*prepared.notices(), *_notices(best, converged, errors)]
    if len(multiplied) and pivot == 0 and not own.free:
        share, slope = _ratio(xi[0], standard @ theta @ standard, theta)
        # Measured along the fitted multipliers, the intercept no longer depends on the ridge.
        if abs(share) < WEAK * error(slope):
            notices.append(WEAK_INTERCEPT)
    diagnosis = check(prepared, model).including(notices)
    return Fit(
        model=model,
        xi=factors,
        beta=own.beta,
        shifts={names[j]: float(shifts[j] @ theta) for j in added},
        errors=errors,
        effects=[Effect(name, value, error(slope)) for name, (value, slope) in relative.items()],
        normalisation=_normalisation(own.free, names[pivot]),
        log_likelihood=best.log_likelihood,
        parameters=int(rank),
        converged=converged,
        diagnosis=diagnosis,
        warnings=tuple(dict.fromkeys([*diagnosis.warnings, *notices])),
        prepared=prepared,
    )


def _ratio(top: np.ndarray, bottom: np.ndarray, theta: np.ndarray) -> tuple[float, np.ndarray]:
    """The ratio of two linear forms, and its gradient."""
    if not (base := bottom @ theta):
        return 0.0 if not top @ theta else math.inf, np.full(len(theta), np.nan)
    value = float(top @ theta / base)
    return value, (top - value * bottom) / base


def _standard_error(gradient: np.ndarray, information: np.ndarray, covariance: np.ndarray) -> float:
    """By the delta method; NaN for a quantity that moves where the likelihood is flat."""
    unit = np.sqrt(np.abs(np.diagonal(information)))
    seen = unit > 0
    if not np.isfinite(gradient).all() or gradient[~seen].any():
        return math.nan
    unseen = (gradient - information @ (covariance @ gradient))[seen] / unit[seen]
    if np.linalg.norm(unseen) > UNSEEN * np.linalg.norm(gradient[seen] / unit[seen]):
        return math.nan
    return math.sqrt(max(gradient @ covariance @ gradient, 0))


def _normalisation(free: bool, pivot: str) -> str:
    if free:
        return (
            "The intercept cannot be set to 1, since this drift has no coefficient that could "
            "take its size. It is estimated with the rest."
        )
    if pivot != "intercept":
        return f"The intercept is zero, so xi of {pivot!r} is set to 1 in its place."
    return "The intercept is set to 1, so beta is the drift where every covariate is zero."


def _notices(best: Optimum, converged: bool, errors: dict[str, float]) -> list[Notice]:
    found = []
    if not converged:
        message = (
            f"The fit did not converge: another step might gain {best.shortfall:.2g} nats. The "
            "maximum may lie at a kink or at infinity. Try another seed, or a simpler drift."
        )
        found.append(Notice("not_converged", message))
    if best.error > ROUGH:
        message = (
            f"This drift is too rough to interpolate: the log likelihood may be off by "
            f"{best.error:.2g}. log_likelihood() sums it exactly."
        )
        found.append(Notice("interpolation", message))
    if lost := [name for name, value in errors.items() if math.isnan(value)]:
        message = (
            f"The data do not identify {some(lost, 12)}: other values fit as well, and there is "
            "no standard error. Leave out terms that repeat each other."
        )
        found.append(Notice("not_identified", message))
    return found
