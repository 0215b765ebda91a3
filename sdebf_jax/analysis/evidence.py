"""The evidence of one model, and the Bayes factor between two."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from sdebf_jax.analysis.likelihood import log_likelihood, plainly_prepared
from sdebf_jax.checks.diagnosis import Diagnosis, check
from sdebf_jax.counts import check_count
from sdebf_jax.data.panel import Panel
from sdebf_jax.inference.estimators import methods, results
from sdebf_jax.inference.joint import check_names
from sdebf_jax.inference.model_evidence import ModelEvidence, advice
from sdebf_jax.inference.prepared import Comparable
from sdebf_jax.inference.scoring import score_one
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.kernels.statistics import Statistics
from sdebf_jax.mixed.preparing import prepared_for
from sdebf_jax.model import priors
from sdebf_jax.model.design import Truth
from sdebf_jax.model.model import Model
from sdebf_jax.notices import Notice


@dataclasses.dataclass(frozen=True)
class Evidence(ModelEvidence):
    """The log marginal likelihood against zero drift, in nats. `float(result)` is its value.

    Attributes:
        notices: What was left out, and what could not be computed well.
        fingerprint: Sums that are equal for evidences of the same increments and diffusion.
        prepared: The reduced data, or None for bare statistics.
    """

    notices: tuple[Notice, ...]
    fingerprint: tuple[float, ...] = dataclasses.field(repr=False)
    prepared: Comparable | None = dataclasses.field(default=None, repr=False, compare=False)

    @functools.cached_property
    def diagnosis(self) -> Diagnosis:
        """Whether the model applies to the data. The checks run when this is first read."""
        found = Diagnosis(()) if self.prepared is None else check(self.prepared, self.model)
        return found.including(self.notices)

    @property
    def warnings(self) -> tuple[Notice, ...]:
        """The checks' findings, and the notices."""
        return tuple(dict.fromkeys((*self.diagnosis.warnings, *self.notices)))

    def __float__(self) -> float:
        return self.log_evidence

    def __str__(self) -> str:
        value = _with_error(self.log_evidence, self.error, self.reliable)
        return f"{_doubts(self)}log evidence of {self.model.name}: {value} ({self.method})"


@dataclasses.dataclass(frozen=True)
class BayesFactor:
    """How much better the first model predicts the data than the second, in nats.

    Attributes:
        log_value: The first's log evidence less the second's, which is also `float(result)`.
        error: Its numerical error.
        reliable: Whether both evidences are.
        first: The first model's evidence.
        second: The second's or, for a known truth, its log likelihood.
    """

    log_value: float
    error: float
    reliable: bool
    first: Evidence
    second: Evidence

    @property
    def warnings(self) -> tuple[Notice, ...]:
        """The checks of the better model, and the notices of both."""
        return tuple(
            dict.fromkeys(self._better.warnings + self.first.notices + self.second.notices)
        )

    @property
    def _better(self) -> Evidence:
        return self.first if self.log_value >= 0 else self.second

    def __float__(self) -> float:
        return self.log_value

    def __str__(self) -> str:
        value = _with_error(self.log_value, self.error, self.reliable)
        names = f"{self.first.model.name} against {self.second.model.name}"
        return f"{_doubts(self._better)}log Bayes factor of {names}: {value}"


def evidence(
    data: Panel | Comparable | Statistics,
    model: Model | None = None,
    *,
    method: methods.Method | str = "auto",
    draws: int | None = None,
    seed: int = 0,
) -> Evidence:
    """The log of the likelihood (2.5) averaged over the model's prior.

    Args:
        data: A panel, the result of `prepare`, or your own `kernels.Statistics` over the model's
            columns and the drift's terms, which need a prior other than the default.
        model: By default the linear drift with no covariates.
        method: "auto", "quadrature", "importance", "prior", "smc", or an object of `methods`.
        draws: The most draws that a sampling method may use.
        seed: Fixes the draws.

    >>> panel = Panel.from_arrays([0, 1], [0, 1], sigma=1)
    >>> model = Model("constant", prior=priors.each(xi=priors.fixed(1), beta="normal:0,1"))
    >>> round(evidence(panel, model).log_evidence, 5)
    -0.09657
    """
    model = model or Model()
    estimator = methods.get(model.method or method, model.draws or draws)
    check_count(seed, "seed", 0, None)
    fingerprint: tuple[float, ...]
    if isinstance(data, Statistics):
        summary, prior = _own_statistics(data, model)
        found = score_one(summary, Subsets.of(np.ones(len(summary.names))), prior, estimator, seed)
        notices, prepared = [], None
        fingerprint = tuple(float(np.ravel(field)[0]) for field in summary.statistics)
    else:
        prepared = prepared_for(data, model)
        notices, fingerprint = prepared.notices(), prepared.fingerprint
        found = prepared.evidence(model, estimator, seed)
    results.refuse_failures(found, model.drift.name)
    if not found.reliable:
        remedy = advice(results.estimator_name(found.estimator))
        notices.append(
            Notice("unreliable", f"The evidence of {model.name} is unreliable. {remedy}")
        )
    return Evidence.of(model, found, tuple(notices), fingerprint, prepared)


def bayes_factor(
    data: Panel | Comparable | Evidence,
    first: Model | Evidence,
    second: Model | Truth | None = None,
    **options: Any,
) -> BayesFactor:
    """The log Bayes factor of one model against another, on the same increments and diffusion.

    Call it as `bayes_factor(panel, first, second)`, or as `bayes_factor(evidence_1, evidence_2)`.

    Args:
        data: A panel, the result of `prepare`, or the first evidence.
        first: The first model, or the second evidence.
        second: The second model. With a `Truth`, the result is log I_n of the paper's (2.6),
            for which the first model is taken to be plain.
        **options: Those of `evidence`.

    Raises:
        ValueError: If two evidences come from different increments or diffusions.

    >>> from sdebf_jax import example_panel
    >>> night, none = (Model("linear", terms, plain=True) for terms in (["night"], []))
    >>> bayes_factor(example_panel(), night, none).log_value > 5
    True
    """
    if isinstance(data, Evidence) and isinstance(first, Evidence) and second is None:
        return _ratio(data, first)
    if isinstance(data, Evidence) or isinstance(first, Evidence) or second is None:
        raise ValueError("Give a panel and two models, or two results of evidence().")
    if isinstance(second, Model):
        prepared = prepared_for(data, first, second)
        return _ratio(*(evidence(prepared, model, **options) for model in (first, second)))
    if any(second.random.values()) or any(second.sigma_covariates.values()):
        raise ValueError(
            "Here the likelihood of a Truth is the paper's, which has no random effects and no "
            "covariates in sigma. For log I_n against this one, use sweep."
        )
    covariates = [name for name in second.xi if name != "intercept"]
    true = Model(
        second.drift,
        covariates,
        shifts=list(second.shifts),
        transforms=first.transforms,
        name="the truth",
        plain=True,
    )
    prepared = plainly_prepared(data, first, true)
    value = log_likelihood(prepared, true, beta=second.beta, xi=second.xi, shifts=second.shifts)
    known = Evidence(true, value, 0.0, True, "exact", math.nan, (), prepared.fingerprint)
    return _ratio(evidence(prepared, first, **options), known)


def _ratio(first: Evidence, second: Evidence) -> BayesFactor:
    ours, theirs = first.fingerprint, second.fingerprint
    if len(ours) != len(theirs) or not np.allclose(ours, theirs, rtol=1e-12, atol=0):
        raise ValueError(
            "These evidences come from different increments or diffusions, or allow for different "
            "things, so their ratio is no Bayes factor. Call bayes_factor(panel, first_model, "
            "second_model), which shares them."
        )
    value, error = first.log_evidence - second.log_evidence, math.hypot(first.error, second.error)
    return BayesFactor(value, error, first.reliable and second.reliable, first, second)


def _own_statistics(stats: Statistics, model: Model) -> tuple[Summary, priors.Each]:
    if not (isinstance(model.prior, priors.Each) and model.drift.linear) or model.shifts:
        raise ValueError(
            "Bare statistics need a drift that is linear in its coefficients, no shifts, and a "
            "prior such as 'normal:0,1'. For other models, pass the panel."
        )
    u, V = (np.asarray(field, float) for field in stats)
    p, k = len(model.covariates), model.drift.size
    if u.shape != (1 + p, k) or V.shape != 2 * u.shape or not np.isfinite(u.sum() + V.sum()):
        raise ValueError(
            f"The model {model.name!r} needs finite u of shape {(1 + p, k)} and V of shape "
            f"{2 * (1 + p, k)}, not {u.shape} and {V.shape}."
        )
    summary = Summary.bare(model.drift, model.covariates, Statistics._make([u, V]))
    check_names(model.prior, [summary])
    return summary, model.prior


def _doubts(result: Evidence) -> str:
    """The verdict, as a heading, if the checks found anything."""
    return f"{result.diagnosis}\n" if result.diagnosis.warnings else ""


def _with_error(value: float, error: float, reliable: bool) -> str:
    return f"{value:.4f} +- {error:.1g}{'' if reliable else ', UNRELIABLE'}"
