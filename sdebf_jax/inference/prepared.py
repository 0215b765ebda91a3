"""A panel reduced once, for a family of models that are to be compared."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from sdebf_jax.data.increments import Increments, Transform
from sdebf_jax.data.panel import Panel
from sdebf_jax.inference.fitted import Fitted
from sdebf_jax.inference.fitted_diffusion import FittedDiffusion
from sdebf_jax.inference.joint import check_names, coefficient_names
from sdebf_jax.inference.maximum import Maxima
from sdebf_jax.inference.reduction import Reduction
from sdebf_jax.inference.sigma.diffusion_choice import fit_diffusion
from sdebf_jax.inference.sigma.estimation import Estimation
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.model import diffusions, priors
from sdebf_jax.model.bases import Basis
from sdebf_jax.model.drifts import Drift
from sdebf_jax.model.model import Model
from sdebf_jax.notices import Notice
from sdebf_jax.runtime import float64, local_devices
from sdebf_jax.wording import counted, some

MAX_COLUMNS = 200
FEW_INCREMENTS = 30  # for each column, below which an estimated sigma is itself uncertain


@dataclasses.dataclass(frozen=True, eq=False)
class Prepared:
    """Statistics on one set of increments under one diffusion. Made by `prepare`.

    Attributes:
        increments: The increments that every model uses.
        noise: The diffusion, as given or estimated.
        maxima: Each drift's statistics, with the fits that have been made to them.
        largest: Every term that any of the models may have.
        transforms: The function g_l for each covariate that has one.
        device: The kind of device that took the sums, such as "cpu".
    """

    increments: Increments
    noise: FittedDiffusion
    maxima: Maxima
    largest: Subsets
    transforms: Mapping[str, Transform]
    device: str = dataclasses.field(default_factory=lambda: local_devices()[0].device_kind)

    @property
    def reduction(self) -> Reduction:
        """Each drift's statistics."""
        return self.maxima.reduction

    def fitted(self, model: Model, seed: int = 0) -> Fitted:
        """One model at the maximum of its likelihood."""
        return self.maxima.of(self.summary(model.drift), self.subset(model), model.prior, seed)

    def summary(self, drift: Drift) -> Summary:
        """The statistics of one drift."""
        for summary in self.reduction.summaries:
            if summary.drift == drift:
                return summary
        raise ValueError(f"These statistics were not prepared for the drift {drift.name!r}.")

    def subset(self, model: Model) -> Subsets:
        """The columns that a model uses."""
        subset = masks(self.increments, model.covariates, model.shifts)
        if any((mine & ~ours).any() for mine, ours in zip(subset, self.largest, strict=True)):
            raise ValueError(f"These statistics were not prepared for the model {model.name!r}.")
        return subset

    def prior(self, prior: priors.Prior, drift: Drift) -> priors.Default | priors.Each:
        """A prior as it applies here: the paper's is centred on the drift's largest model."""
        check_names(prior, list(self.reduction.summaries))
        if isinstance(prior, priors.Paper):
            return _centred(prior, self.maxima.of(self.summary(drift), self.largest))
        return prior

    @property
    def fingerprint(self) -> tuple[float, ...]:
        """Equal, to rounding, for results that may be compared."""
        return (self.increments.count, *self.reduction.totals)

    def __str__(self) -> str:
        increments, unit = self.increments, self.increments.panel.clock.unit
        text = f"{counted(increments.individuals, 'individual')}, {increments.count:,} increments"
        return f"{text}; {self.noise}; time in {unit}" if unit else f"{text}; {self.noise}"

    def notices(self) -> list[Notice]:
        """What was left out, and what weakens the comparison."""
        increments, found = self.increments, self.increments.notices()
        if self.noise.estimated and increments.count < FEW_INCREMENTS * (2 + len(increments.names)):
            message = (
                f"Sigma is estimated from only {increments.count} increments and then taken as "
                "known, which overstates the evidence. Give sigma if you know it."
            )
            found.append(Notice("few_increments", message))
        if redundant := _redundant(self.reduction.summaries[0]):
            message = (
                f"These columns are constant or collinear: {some(redundant, 12)}. The data cannot "
                "tell them apart, so they share their evidence. Consider leaving some out."
            )
            found.append(Notice("collinear", message))
        return found


@float64()
def prepare(panel: Panel, *models: Model) -> Prepared:
    """Reduce a panel once for these models, and for any that drop some of their terms.

    All of them then use the same increments and the same diffusion. Pass the result in place of
    the panel to `evidence`, `bayes_factor` or `fit`, which then cost nothing more for a larger n.

    Args:
        panel: The data.
        *models: One or more, which must agree on the diffusion and on each transform.

    >>> from sdebf_jax import example_panel
    >>> print(prepare(example_panel(), Model("linear", ["night"], diffusion=1.4)))
    52 individuals, 8,643 increments; sigma 1.4, given; time in hours
    """
    if not isinstance(panel, Panel):
        raise ValueError(
            f"Expected a Panel, not {type(panel).__name__}. Use read_panel or Panel.from_arrays."
        )
    if not models or not all(isinstance(model, Model) for model in models):
        raise ValueError("Expected one or more Models, such as Model('linear', ['rain']).")
    stated: set[diffusions.Diffusion | None] = {model.diffusion for model in models} - {None}
    if len(stated) > 1:
        raise ValueError(
            "Models with different diffusions have no Bayes factor. "
            "Choose one diffusion for all, with compare_diffusions if need be."
        )
    transforms = {name: g for model in models for name, g in model.transforms.items()}
    _check_transforms(models, transforms)
    covariates = [name for model in models for name in model.covariates]
    shifts = [name for model in models for name in model.shifts]
    increments = panel.increments(list(dict.fromkeys(covariates + shifts)), transforms)
    if len(increments.names) > MAX_COLUMNS:
        raise ValueError(
            f"The covariates make {len(increments.names)} columns; the limit is {MAX_COLUMNS}."
        )
    drifts = list(dict.fromkeys(model.drift for model in models))
    largest = masks(increments, covariates, shifts)
    data = Estimation(increments, drifts, largest)
    diffusion, maxima = fit_diffusion(data, next(iter(stated), None))
    return Prepared(increments, diffusion, maxima, largest, transforms)


def prepared_for(data: Panel | Prepared, *models: Model) -> Prepared:
    """`data` itself if it is already prepared, once it is seen to suit the models."""
    if not isinstance(data, Prepared):
        return prepare(data, *models)
    _check_transforms(models, data.transforms)
    for model in models:
        wanted, fitted = model.diffusion, data.noise
        if wanted is not None and not (
            wanted.name in (fitted.family, "auto")
            and wanted.scale in (None, fitted.scale)
            and (wanted.power in (None, fitted.power) or wanted.name == "auto")
        ):
            raise ValueError(f"These statistics were prepared with another diffusion: {fitted}.")
    return data


def masks(increments: Increments, covariates: Sequence[str], shifts: Sequence[str]) -> Subsets:
    """The one model in which these covariates multiply and shift the drift."""
    chosen = np.zeros((2, len(increments.names)), bool)
    for row, names in zip(chosen, (covariates, shifts), strict=True):
        for name in names:
            if name not in increments.groups:
                raise ValueError(f"These statistics were not prepared for the covariate {name!r}.")
            row[list(increments.groups[name])] = True
    return Subsets.of(*chosen)


def _check_transforms(models: Sequence[Model], transforms: Mapping[str, Transform]) -> None:
    for model in models:
        for name in model.columns:
            if model.transforms.get(name) is not transforms.get(name):
                raise ValueError(
                    f"The models transform {name!r} differently. Add each version to the panel "
                    "as a column of its own."
                )


def _redundant(summary: Summary) -> list[str]:
    """Columns that take part in a linear relation with the others and the intercept."""
    V = np.asarray(summary.statistics.V[0])
    gram = np.einsum("lkmk->lm", V) if isinstance(summary.placed, Basis) else V[:, 0].sum(axis=0)
    values, vectors = np.linalg.eigh(gram)
    involved = np.sum(vectors[1:, values < 1e-9 * values.max()] ** 2, axis=1) > 1e-6
    return [name for name, flag in zip(summary.names, involved, strict=True) if flag]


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
