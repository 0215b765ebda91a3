"""A panel reduced once, for a family of models that are to be compared."""

import abc
import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from sdebf_jax.data.increments import Increments, Transform
from sdebf_jax.inference.fitted import Fitted
from sdebf_jax.inference.fitted_diffusion import FittedDiffusion
from sdebf_jax.inference.joint import check_names, coefficient_names
from sdebf_jax.inference.reduction import Reduction
from sdebf_jax.inference.scoring import score_one
from sdebf_jax.inference.sigma.diffusion_choice import fit_diffusion
from sdebf_jax.inference.sigma.estimation import Estimation
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.kernels.interfaces import LogEvidence, Method
from sdebf_jax.model import priors
from sdebf_jax.model.allowances import PAPER, Allowances
from sdebf_jax.model.bases import Basis
from sdebf_jax.model.diffusions import Diffusion
from sdebf_jax.model.drifts import Drift
from sdebf_jax.model.model import Model
from sdebf_jax.notices import Notice
from sdebf_jax.runtime import local_devices
from sdebf_jax.wording import counted, some

FEW_INCREMENTS = 30  # for each column, below which an estimated sigma is itself uncertain


@dataclasses.dataclass(frozen=True, eq=False)
class Comparable(abc.ABC):
    """What the models of one comparison share. Made by `prepare`.

    Attributes:
        increments: The increments that every model uses.
        largest: Every term that any of the models may have.
        transforms: The function g_l for each covariate that has one.
        device: The kind of device that took the sums, such as "cpu".
    """

    increments: Increments
    largest: Subsets
    transforms: Mapping[str, Transform]
    device: str = dataclasses.field(
        default_factory=lambda: local_devices()[0].device_kind, kw_only=True
    )

    @property
    @abc.abstractmethod
    def noise(self) -> FittedDiffusion:
        """The diffusion, as given or estimated."""

    @property
    @abc.abstractmethod
    def allowances(self) -> Allowances:
        """What the models allow for beyond the paper's."""

    @property
    @abc.abstractmethod
    def fingerprint(self) -> tuple[float, ...]:
        """Equal, to rounding, for evidences that may be compared."""

    @abc.abstractmethod
    def notices(self) -> list[Notice]:
        """What was left out, and what weakens the comparison."""

    @abc.abstractmethod
    def evidence(self, model: Model, method: Method, seed: int) -> LogEvidence:
        """A model's evidence against zero drift, as the estimator gives it."""

    def subset(self, model: Model) -> Subsets:
        """The columns that a model uses."""
        subset = masks(self.increments, model.covariates, model.shifts)
        if np.greater(subset, self.largest).any():
            raise ValueError(f"These statistics were not prepared for the model {model.name!r}.")
        return subset

    def __str__(self) -> str:
        return self.heading(self.noise)

    def heading(self, noise: FittedDiffusion) -> str:
        """The size of the data, with this estimate of the diffusion."""
        increments, unit = self.increments, self.increments.panel.clock.unit
        text = f"{counted(increments.individuals, 'individual')}, {increments.count:,} increments"
        return f"{text}; {noise}; time in {unit}" if unit else f"{text}; {noise}"


@dataclasses.dataclass(frozen=True, eq=False)
class Prepared(Comparable):
    """The paper's statistics, on one set of increments under one diffusion.

    Attributes:
        reduction: Each drift's statistics, with the fits that have been made to them.
    """

    reduction: Reduction

    @property
    def noise(self) -> FittedDiffusion:
        return self.reduction.diffusion

    @property
    def allowances(self) -> Allowances:
        return PAPER

    def fitted(self, model: Model, seed: int = 0) -> Fitted:
        """One model at the maximum of its likelihood."""
        return self.reduction.fitted(model.drift, self.subset(model), model.prior, seed)

    def summary(self, drift: Drift) -> Summary:
        """The statistics of one drift."""
        return self.reduction.summary(drift)

    def prior(self, prior: priors.Prior, drift: Drift) -> priors.Default | priors.Each:
        """A prior as it applies here: the paper's is centred on the drift's largest model."""
        check_names(prior, self.reduction.summaries)
        if isinstance(prior, priors.Paper):
            return _centred(prior, self.reduction.fitted(drift, self.largest))
        return prior

    @property
    def fingerprint(self) -> tuple[float, ...]:
        return (self.increments.count, *self.reduction.totals)

    def evidence(self, model: Model, method: Method, seed: int) -> LogEvidence:
        prior = self.prior(model.prior, model.drift)
        return score_one(self.summary(model.drift), self.subset(model), prior, method, seed)

    def notices(self) -> list[Notice]:
        return list(self._notices)

    @functools.cached_property
    def _notices(self) -> list[Notice]:
        increments, found = self.increments, self.increments.notices()
        if self.noise.estimated and increments.count < FEW_INCREMENTS * (2 + len(increments.names)):
            message = (
                f"Sigma is estimated from only {increments.count} increments and then taken as "
                "known, which overstates the evidence. Give sigma if you know it."
            )
            found.append(Notice("few_increments", message))
        summary = self.reduction.summaries[0]
        V = np.asarray(summary.statistics.V)
        gram = (
            np.einsum("lkmk->lm", V) if isinstance(summary.placed, Basis) else V[:, 0].sum(axis=0)
        )
        return found + redundancy(gram, summary.names)


def as_plain(data: Comparable) -> Prepared:
    """Data that the caller knows to have been prepared for plain models."""
    assert isinstance(data, Prepared)
    return data


def reduced(
    increments: Increments,
    largest: Subsets,
    transforms: Mapping[str, Transform],
    drifts: Sequence[Drift],
    diffusion: Diffusion | None,
) -> Prepared:
    """One pass over the increments, and a few more if the diffusion needs them."""
    reduction = fit_diffusion(Estimation(increments, drifts, largest), diffusion)
    return Prepared(increments, largest, transforms, reduction)


def masks(increments: Increments, covariates: Sequence[str], shifts: Sequence[str]) -> Subsets:
    """The one model in which these covariates multiply and shift the drift."""
    chosen = np.zeros((2, len(increments.names)), bool)
    for row, names in zip(chosen, (covariates, shifts), strict=True):
        for name in names:
            if name not in increments.groups:
                raise ValueError(f"These statistics were not prepared for the covariate {name!r}.")
            row[list(increments.groups[name])] = True
    return Subsets(*chosen)


def check_transforms(models: Sequence[Model], transforms: Mapping[str, Transform]) -> None:
    """Refuse models that would read one covariate through different functions."""
    for model in models:
        for name in model.columns:
            if model.transforms.get(name) is not transforms.get(name):
                raise ValueError(
                    f"The models transform {name!r} differently. Add each version to the panel "
                    "as a column of its own."
                )


def redundancy(gram: np.ndarray, names: Sequence[str]) -> list[Notice]:
    """A notice of the columns that are in a linear relation, from the Gram matrix of (1, g)."""
    values, vectors = np.linalg.eigh(gram)
    involved = np.sum(vectors[1:, values < 1e-9 * values.max()] ** 2, axis=1) > 1e-6
    redundant = [name for name, flag in zip(names, involved, strict=True) if flag]
    message = (
        f"These columns are constant or collinear: {some(redundant, 12)}. The data cannot "
        "tell them apart, so they share their evidence. Consider leaving some out."
    )
    return [Notice("collinear", message)] if redundant else []


def _centred(prior: priors.Paper, fit: Fitted) -> priors.Each:
    """Normal laws about the estimate, at the point of its ridge with |xi| = |beta|, xi_0 > 0."""
    summary = fit.summary
    if not isinstance(summary.placed, Basis) or fit.regression.subset.shifts.any():
        raise ValueError(
            "The paper's prior needs a drift that is linear in its coefficients, and no shifts. "
            "For other models, centre normal priors on a fit with priors.each."
        )
    xi = np.linalg.solve(summary.loadings().T, fit.multipliers)
    beta = np.linalg.lstsq(summary.placed.mixing, fit.regression.layout.basis @ fit.params.beta)[0]
    balance = np.sqrt(np.linalg.norm(beta) / np.linalg.norm(xi)) if xi.any() else 1.0
    balance = np.copysign(balance, xi[0])
    names = coefficient_names(summary)
    means = zip(names["xi"] + names["beta"], [*(xi * balance), *(beta / balance)], strict=True)
    return priors.each({name: priors.normal(mean, prior.sd) for name, mean in means})
