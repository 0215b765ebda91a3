"""Candidate models, checked against a design and placed on its states."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from sdebf_jax.inference.estimators import methods
from sdebf_jax.inference.joint import check_names
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.kernels.spans import Sums
from sdebf_jax.model import priors
from sdebf_jax.model.allowances import OWN, PAPER, responses
from sdebf_jax.model.bases import Basis, Curve, evaluate
from sdebf_jax.model.design import INTERCEPT, Design, Truth
from sdebf_jax.model.drifts import Drift
from sdebf_jax.model.model import Model
from sdebf_jax.runtime import float64
from sdebf_jax.studies.denominator import is_exact
from sdebf_jax.studies.stream import Pilot, pilot
from sdebf_jax.wording import find

if TYPE_CHECKING:
    from sdebf_jax.studies.filtering import Filtering

CELLS = 48  # of a non-linear drift's table, which cannot be refined once the paths are gone
MARGIN = 1.5  # room in a table for the states that a pilot is too small to reach
ANCHOR_REACH = 3.0  # standard deviations from a mean within which version 0.1.0 kept zero
_FEW_STATES = 512
_MANY_STATES = 2**17  # about the most that a pilot keeps; fewer are repeated, to compile once


Candidate = Model | Truth | str  # a drift's name stands for a model, and a truth for one point


def point_model(theta: Truth, names: Sequence[str], name: str | None = None) -> Model:
    """The model whose prior is a point mass at these coefficients, so that delta is K there."""
    if theta.random or theta.sigma_covariates:
        raise ValueError(
            "A Truth that stands for a model gives only its drift's coefficients. Leave out "
            "random and sigma_covariates."
        )
    xi, shifts = (
        {find(key, known, "covariate"): value for key, value in block.items()}
        for block, known in ((theta.xi, [INTERCEPT, *names]), (theta.shifts, names))
    )
    values = {f"b{k}": value for k, value in enumerate(theta.beta)} | xi
    values |= {f"shift:{key}": value for key, value in shifts.items()}
    shown = [f"{key}={v:.10g}" for key, v in values.items() if (key, v) != (INTERCEPT, 1)]
    return Model(
        theta.drift,
        [key for key in xi if key != INTERCEPT],
        shifts=list(shifts),
        prior=priors.each({key: priors.fixed(value) for key, value in values.items()}),
        name=name or " at ".join(filter(None, [theta.drift.name, ", ".join(shown)])),
    )


def checked_models(design: Design, models: Candidate | Sequence[Candidate]) -> tuple[Model, ...]:
    """The models, if they can be compared on this design."""
    listed = [models] if isinstance(models, Candidate | Drift) else list(models)
    stated = [point_model(m, design.names) if isinstance(m, Truth) else m for m in listed]
    found = tuple(model if isinstance(model, Model) else Model(model) for model in stated)
    if not found:
        raise ValueError("A study needs at least one model.")
    names = [model.name for model in found]
    for model in found:
        if names.count(model.name) > 1:
            raise ValueError(f"Two models are named {model.name!r}. Give each its own name.")
        for name in (*model.columns, *model.sigma_covariates):
            find(name, design.names, "covariate")
        for name in responses(model.random or ()):
            find(name, (*OWN, *design.names), "random effect")
        if model.diffusion is not None:
            raise ValueError(
                f"Model {model.name!r} has its own diffusion. In a study every model has the "
                "design's, so set it there."
            )
        as_recorded(design, [model])
        methods.get(model.method or "auto", model.draws)
    return found


def positions_alike(values: Sequence[Any]) -> list[tuple[int, ...]]:
    """The positions of equal values together. The values need not be hashable."""
    first = [values.index(value) for value in values]
    return [tuple(i for i, j in enumerate(first) if j == head) for head in dict.fromkeys(first)]


def is_filtered(model: Model) -> bool:
    """Whether it has allowances or a timed drift, and so no sufficient statistics."""
    return model.drift.timed or model.allowances(sigma_column=True) != PAPER


def as_recorded(design: Design, models: Sequence[Model]) -> Design:
    """The design whose data hold the covariates as these models, which agree, transform them."""
    own = {
        name: transform
        for model in models
        for given, transform in model.transforms.items()
        if transform != design.transforms.get(name := find(given, design.names, "covariate"))
    }
    return dataclasses.replace(design, recorded={**design.recorded, **own}) if own else design


def refuse_paper_prior(prior: priors.Prior) -> None:
    if isinstance(prior, priors.Paper):
        raise ValueError(
            "The paper's prior is centred on each data set's own estimate, so it cannot serve a "
            "sweep, whose theory needs a prior fixed in advance. Use 'normal:MEAN,SD' or 'default'."
        )


@float64()
def _refuse_undefined(drift: Drift, placed: Basis | Curve, states: np.ndarray) -> None:
    """Such a basis would spoil the sums of every model, just as a path that explodes does."""
    padded = np.resize(states, max(len(states), _MANY_STATES))
    if isinstance(placed, Basis) and not np.isfinite(evaluate(placed.psi, padded)).all():
        raise ValueError(
            f"The drift {drift.name!r} is not finite on all the states that the truth reaches, "
            f"which run from {states.min():.3g} to {states.max():.3g}."
        )


@dataclasses.dataclass(frozen=True)
class Candidates:
    """Models, and the distinct drifts whose statistics one simulation gathers for them all."""

    models: tuple[Model, ...]
    names: tuple[str, ...]  # of the design's covariates
    drifts: tuple[Drift, ...]
    placed: tuple[Basis | Curve, ...]
    centre: np.ndarray
    scale: np.ndarray
    states: np.ndarray  # a few of those that the drifts were placed on, the extremes among them
    anchored: np.ndarray | None = None  # (p,) bool, as in `Summary`
    exact: bool = True  # whether they are compared with the truth's very density of the data
    filtered: dict[int, "Filtering"] = dataclasses.field(default_factory=dict)  # by position

    @classmethod
    def place(cls, design: Design, truth: Truth, models: tuple[Model, ...], seed: int) -> Self:
        """Fix knots, grids and scalings on a pilot simulation, so they are the same at every n."""
        placed = cls.on_pilot(models, design.names, pilot(design, truth, seed=seed))
        for name, centre in zip(design.names, placed.centre, strict=True):
            if not np.isfinite(centre):
                raise ValueError(
                    f"A model's transform of {name!r} is not finite on all its values."
                )
        filtered = {}
        for i, model in enumerate(models):
            if is_filtered(model):
                from sdebf_jax.studies.filtering import Filtering  # which plain studies never load

                filtered[i] = Filtering(design, truth, model, seed)
        return dataclasses.replace(placed, exact=is_exact(design, truth), filtered=filtered)

    @classmethod
    def on_pilot(cls, models: tuple[Model, ...], names: tuple[str, ...], first: Pilot) -> Self:
        """Placed on a pilot's states, with its centres and scales of the covariates."""
        states, centre, scale = first
        plain = [model for model in models if not is_filtered(model)]
        drifts = tuple(dict.fromkeys(model.drift for model in plain))
        shifted = {model.drift for model in plain if model.shifts}
        placed = tuple(drift.place(states, drift in shifted, CELLS, MARGIN) for drift in drifts)
        for drift, basis in zip(drifts, placed, strict=True):
            _refuse_undefined(drift, basis, states)
        few = np.quantile(states, np.linspace(0, 1, _FEW_STATES))
        candidates = cls(models, names, drifts, placed, centre, scale, few)
        for model in plain:
            check_names(model.prior, [candidates.summary(model)])
        return candidates

    def with_anchors(self) -> Self:
        """Under the default prior of version 0.1.0: a shift whose zero is near starts from it."""
        return dataclasses.replace(self, anchored=np.abs(self.centre) <= ANCHOR_REACH * self.scale)

    def anchored_shifts(self, model: Model) -> list[str]:
        """The shifts for which the model's prior is not that of a new study."""
        if self.anchored is None or not isinstance(model.prior, priors.Default):
            return []
        return [self.names[j] for j in self.columns(model.shifts) if self.anchored[j]]

    def summary(self, model: Model, sums: Sums | None = None, individuals: Any = ()) -> Summary:
        """What inference needs of `sums` for the model's drift."""
        which = self.drifts.index(model.drift)
        statistics: Any = None if sums is None else sums.statistics[which]
        return Summary(
            model.drift,
            self.placed[which],
            statistics,
            np.asarray(individuals),
            self.names,
            self.centre,
            self.scale,
            anchored=self.anchored,
        )

    def columns(self, names: Sequence[str]) -> list[int]:
        """The positions of some covariates in the design."""
        return [self.names.index(find(name, self.names, "covariate")) for name in names]

    def subsets(self, which: Sequence[int]) -> Subsets:
        masks = np.zeros((2, len(which), len(self.names)), bool)
        for row, model in enumerate(self.models[i] for i in which):
            masks[0, row, self.columns(model.covariates)] = True
            masks[1, row, self.columns(model.shifts)] = True
        return Subsets(*masks)

    def method(self, position: int, usual: methods.Method) -> methods.Method:
        """A model's estimator: its own, or else the study's."""
        model = self.models[position]
        return methods.get(model.method or usual, model.draws)

    def groups(self) -> list[tuple[int, ...]]:
        """The positions of models that share a drift, a prior and a method: they go together."""
        kinds = [
            i if is_filtered(m) else (m.drift, m.prior, bool(m.shifts), m.method, m.draws)
            for i, m in enumerate(self.models)
        ]
        return positions_alike(kinds)
