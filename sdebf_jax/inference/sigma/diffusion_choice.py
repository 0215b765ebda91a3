"""Choose among families of diffusions, by the full Euler likelihood.

An evidence is a density against the driftless process with the same sigma, so it says nothing about
sigma. The Euler log likelihood puts back the term that it leaves out:

    log L = (U - V / 2) - sum [log(2 pi sigma^2 dt) + dx^2 / (sigma^2 dt)] / 2.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sdebf_jax.data.increments import Increments
from sdebf_jax.data.panel import Panel
from sdebf_jax.inference.prepared import masks
from sdebf_jax.inference.reduction import Noise, Reduction
from sdebf_jax.inference.residuals import Fitted, pieces, sigma
from sdebf_jax.inference.sigma.variation import Estimated, settle
from sdebf_jax.inference.summary import Subsets
from sdebf_jax.model import diffusions
from sdebf_jax.model.diffusions import Diffusion, DiffusionLike
from sdebf_jax.model.drifts import Drift
from sdebf_jax.model.model import Model
from sdebf_jax.report.diffusions import comparison_html, comparison_text
from sdebf_jax.runtime import float64

if TYPE_CHECKING:
    import pandas as pd

FAMILIES = ("constant", "individual", "sqrt", "proportional", "power")


class Candidate(NamedTuple):
    """One family at its maximum."""

    diffusion: Diffusion
    noise: Noise
    log_likelihood: float  # the density of all the increments, in the units of the state
    parameters: int  # of the diffusion
    score: float  # log_likelihood - parameters log(increments) / 2, which is -BIC / 2


@dataclasses.dataclass(frozen=True, repr=False)
class DiffusionComparison:
    """Families of diffusions, best first, and the reason why any other does not apply."""

    candidates: tuple[Candidate, ...]
    refused: dict[str, str]

    @property
    def best(self) -> Diffusion:
        """The family to pass as `diffusion=`."""
        return self.candidates[0].diffusion

    def to_dict(self) -> dict[str, Any]:
        fitted = [
            row.noise.to_dict()
            | {name: getattr(row, name) for name in ("log_likelihood", "parameters", "score")}
            for row in self.candidates
        ]
        refused = [{"family": name, "refused": why} for name, why in self.refused.items()]
        return {"families": [*fitted, *refused]}

    def to_frame(self) -> "pd.DataFrame":
        """One row for each family."""
        import pandas as pd

        return pd.DataFrame(self.to_dict()["families"])

    def __repr__(self) -> str:
        return comparison_text(self)

    def _repr_html_(self) -> str:
        return comparison_html(self)


@float64()
def compare_diffusions(
    panel: Panel, model: Model | None = None, families: Sequence[DiffusionLike] | None = None
) -> DiffusionComparison:
    """Rank diffusions by their maximised Euler likelihood, with Schwarz's penalty.

    Args:
        panel: The data.
        model: The drift and covariates, best the largest model that you will consider. By default
            the linear drift alone. Its own diffusion and its prior are ignored.
        families: Anything that `diffusion=` takes. By default the five estimated families, and
            the panel's own sigma if it has one.

    >>> from sdebf_jax import example_panel
    >>> families = ["constant", "individual", "sqrt"]
    >>> comparison = compare_diffusions(example_panel(), families=families)
    >>> comparison.best.name, list(comparison.refused)
    ('individual', ['sqrt'])
    """
    model = model or Model()
    if not (isinstance(panel, Panel) and isinstance(model, Model)):
        raise ValueError("compare_diffusions takes a Panel, and a Model such as Model('linear').")
    increments = panel.increments(model.columns, model.transforms)
    largest = masks(increments, model.covariates, model.shifts)
    return _compare(increments, [model.drift], largest, families)[0]


def choose(
    increments: Increments, drifts: Sequence[Drift], largest: Subsets
) -> tuple[Noise, Reduction]:
    """`settle` under the best family, with the comparison attached to it."""
    comparison, reduction = _compare(increments, drifts, largest, None)
    noise = Estimated(**vars(comparison.candidates[0].noise))
    return dataclasses.replace(noise, comparison=comparison), reduction


def _compare(
    increments: Increments,
    drifts: Sequence[Drift],
    largest: Subsets,
    families: Sequence[DiffusionLike] | None,
) -> tuple[DiffusionComparison, Reduction]:
    if families is None:
        families = [*FAMILIES, *["column"] * (increments.panel.sigma is not None)]
    if isinstance(families, str) or not len(families):
        raise ValueError(f"families must be a list, such as {list(FAMILIES)}.")
    found, refused = [], {}
    for diffusion in [diffusions.get(family) for family in families]:
        try:
            if diffusion.name == "individual" and increments.individuals == 1:
                raise ValueError("With one individual this is the diffusion 'constant'.")
            noise, reduction = settle(increments, drifts, largest, diffusion)
        except ValueError as error:
            refused[diffusion.name] = str(error)
            continue
        value = _euler(increments, noise, reduction, largest)
        # The sigmas of individuals are integrated out, which leaves their law's two parameters.
        size = (diffusion.scale is None) + (diffusion.power is None) + (noise.factors is not None)
        score = value - size * math.log(increments.count) / 2
        found.append((Candidate(diffusion, noise, value, size, score), reduction))
    if not found:
        raise ValueError(next(iter(refused.values())))
    found.sort(key=lambda pair: -pair[0].score)
    return DiffusionComparison(tuple(row for row, _ in found), refused), found[0][1]


def _euler(increments: Increments, noise: Noise, reduction: Reduction, largest: Subsets) -> float:
    if isinstance(noise, Estimated) and noise.marginal is not None:
        return noise.marginal - sum(np.log(block.dt).sum() for block in pieces(increments)) / 2
    logs = sum(np.log(sigma(noise, block) ** 2 * block.dt).sum() for block in pieces(increments))
    driftless = -(increments.count * math.log(2 * math.pi) + logs + reduction.totals.variation) / 2
    return float(driftless + Fitted.best(reduction, largest).estimate.log_likelihood)
