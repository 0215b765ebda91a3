"""The result of `fit`."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from sdebf_jax.analysis.account import Account
from sdebf_jax.analysis.equation import DriftPoint
from sdebf_jax.analysis.sentences import Telling
from sdebf_jax.checks.diagnosis import Diagnosis
from sdebf_jax.display import Displayed
from sdebf_jax.inference.fitted import Effect, Fitted
from sdebf_jax.inference.prepared import Comparable
from sdebf_jax.model.model import Model
from sdebf_jax.notices import Notice
from sdebf_jax.runtime import float64

if TYPE_CHECKING:
    import pandas as pd

FREE_INTERCEPT = (
    "The intercept cannot be set to 1, since this drift has no coefficient that could take its "
    "size. It is estimated with the rest."
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit(Displayed, Account):
    """The drift (xi . (1, g)) b(x; beta) + shifts . g that maximises the likelihood.

    Attributes:
        model: The model. Its prior says only where the shifts are zero.
        xi: The intercept and the multipliers.
        beta: The drift's coefficients.
        shifts: The additive effects. Under the default prior "intercept" is their constant.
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
        fitted: The same drift in the coordinates of the search, from which residuals come.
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
    prepared: Comparable
    fitted: Fitted

    @property
    def estimates(self) -> dict[str, float]:
        """Every coefficient: "xi:intercept", "xi:NAME", "shift:NAME", "b0", "b1", ..."""
        return {
            **{f"xi:{name}": value for name, value in self.xi.items()},
            **{f"shift:{name}": value for name, value in self.shifts.items()},
            **{f"b{k}": value for k, value in enumerate(self.beta.tolist())},
        }

    @property
    @float64()
    def summary(self) -> list[str]:
        """The result in a few sentences: how the state moves, and what each covariate does."""
        shifts = [
            Effect(term, value, self.errors[term])
            for term, value in self.estimates.items()
            if term.startswith("shift:")
        ]
        fitted = self.quantities, self.effects + shifts, self.fitted.drift_at
        return Telling(self.prepared.increments, self.model, *fitted).alone()

    @property
    def _fitted(self) -> Fitted:
        return self.fitted

    def _coefficients(self) -> DriftPoint:
        return DriftPoint(self.model.drift, self.estimates, self.fitted.summary.centre)

    def to_frame(self) -> "pd.DataFrame":
        """Each coefficient's estimate and standard error."""
        import pandas as pd

        return pd.DataFrame({"estimate": self.estimates, "error": self.errors})

    def to_dict(self) -> dict[str, Any]:
        """What `sdebf fit --json` prints."""
        return {
            "summary": self.summary,
            **self._shared_json(),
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
            **self.diagnosis.to_dict(),
            "warnings": [notice._asdict() for notice in self.warnings],
        }
