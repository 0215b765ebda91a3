"""One model's evidence, as Python values."""

import dataclasses
from typing import Any, Self

from sdebf_jax.inference.estimators.results import estimator_name
from sdebf_jax.kernels.interfaces import LogEvidence
from sdebf_jax.model.model import Model


@dataclasses.dataclass(frozen=True)
class ModelEvidence:
    """What `Evidence` and the rows of a ranking have in common.

    Attributes:
        model: The model.
        log_evidence: The log marginal likelihood against zero drift, in nats.
        error: Its standard error, or an estimated bound for quadrature. It excludes time-step bias.
        reliable: False if the error is too large, or is itself not to be believed.
        method: The estimator that gave the value.
        ess: The effective number of draws, or NaN.
    """

    model: Model
    log_evidence: float
    error: float
    reliable: bool
    method: str
    ess: float

    @classmethod
    def of(cls, model: Model, found: LogEvidence, *rest: Any) -> Self:
        """From an estimator's result, and the fields that a subclass adds."""
        numbers = float(found.value), float(found.error), bool(found.reliable)
        return cls(model, *numbers, estimator_name(found.estimator), float(found.ess), *rest)


def advice(method: str) -> str:
    """What to do about an unreliable result of this method."""
    return {
        "prior": "Too few prior draws fell where the likelihood is. Use the method 'auto'.",
        "quadrature": "Centre and scale the covariates, or use the default prior.",
    }.get(
        method, "The posterior is hard to cover. Allow more draws, or simplify the drift or prior."
    )
