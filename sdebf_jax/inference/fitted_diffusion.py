"""The diffusion that every model of a comparison shares, and the comparison that chose it."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax.tree_util import Partial

from sdebf_jax.data.increments import Block
from sdebf_jax.display import Displayed
from sdebf_jax.inference.estimates import Estimate
from sdebf_jax.model.diffusions import Diffusion

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, eq=False)
class FittedDiffusion:
    """A diffusion with nothing left to estimate: sigma = scale c shape(x).

    Here c is the panel's own sigma for the family "column", an individual's factor if there are
    `factors`, and otherwise 1.

    Attributes:
        family: The name of its `Diffusion`.
        shape: The factor that depends on the state: x^power, or the user's function.
        scale: The constant factor.
        power: The exponent of the state.
        scale_estimated: Whether the scale came from the data.
        power_error: The exponent's standard error, if it came from the data.
        factors: (individuals,): each one's sigma over `scale`, for the family "individual".
        shrinkage_increments: What the population is worth to each of those, in increments.
        marginal: The innovations' log likelihood, with those sigmas integrated out.
        comparison: The scores of all families, if "auto" chose this one.
    """

    family: str
    shape: Partial
    scale: float = 1.0
    power: float = 0.0
    scale_estimated: bool = False
    power_error: float | None = None
    factors: np.ndarray | None = None
    shrinkage_increments: float | None = None
    marginal: float | None = None
    comparison: "DiffusionComparison | None" = None

    @property
    def estimated(self) -> bool:
        """Whether any part of it came from the data."""
        return self.scale_estimated or self.power_error is not None

    def at(self, quantities: Mapping[str, Estimate]) -> "FittedDiffusion":
        """With one model's own estimates of the scale and the exponent."""
        scale = quantities["sigma"].value if self.scale_estimated else self.scale
        power = quantities["power"].value if "power" in quantities else self.power
        return dataclasses.replace(self, scale=scale, power=power)

    def base(self, block: Block) -> np.ndarray:
        """sigma / shape(x) for each increment."""
        if self.factors is not None:
            return self.scale * self.factors[block.individual]
        return self.scale * (block.sigma if self.family == "column" else np.ones(len(block.x)))

    def to_dict(self) -> dict[str, Any]:
        """What the JSON holds under "diffusion"."""
        fields: dict[str, Any] = {
            "family": self.family,
            "scale": None if self.family == "column" else self.scale,
            "power": self.power,
            "estimated": self.estimated,
        }
        if self.power_error is not None:
            fields["power_error"] = self.power_error
        if self.factors is not None:
            fields["range"] = [self.scale * self.factors.min(), self.scale * self.factors.max()]
            fields["shrinkage_increments"] = self.shrinkage_increments
        if self.comparison is not None:
            fields["comparison"] = self.comparison.to_dict()["families"]
        return fields

    @property
    def formula(self) -> str:
        """Sigma in a few characters, such as "0.31 x^1"."""
        if self.family == "column":
            return "from the data's column"
        if self.factors is not None:
            low, high = self.scale * self.factors.min(), self.scale * self.factors.max()
            return f"{low:.4g} to {high:.4g} by individual"
        if self.power_error is not None:
            return f"{self.scale:.4g} x^({self.power:.4g} +- {self.power_error:.2g})"
        if self.family == "function":
            return f"{self.scale:.4g} f(x)"
        return f"{self.scale:.4g} x^{self.power:.4g}" if self.power else f"{self.scale:.4g}"

    def __str__(self) -> str:
        if self.family == "column":
            return f"sigma {self.formula}"
        if self.factors is not None:
            origin = "estimated and shrunk"
        elif self.scale_estimated:
            origin = "estimated"
        else:
            origin = "exponent estimated" if self.estimated else "given"
        return f"sigma {self.formula}, {origin}"


class FamilyScore(NamedTuple):
    """One family at its maximum."""

    diffusion: Diffusion
    fitted: FittedDiffusion
    log_likelihood: float  # the density of all the increments, in the units of the state
    parameters: int  # of the diffusion
    score: float  # log_likelihood - parameters log(increments) / 2, which is -BIC / 2


@dataclasses.dataclass(frozen=True, repr=False)
class DiffusionComparison(Displayed):
    """Families of diffusions, best first, and the reason why any other does not apply."""

    candidates: tuple[FamilyScore, ...]
    refused: dict[str, str]
    filtered: bool = False  # whether scores are log posterior odds with the allowances, not Euler's

    @property
    def best(self) -> Diffusion:
        """The family to pass as `diffusion=`."""
        return self.candidates[0].diffusion

    def to_dict(self) -> dict[str, Any]:
        fitted = [
            row.fitted.to_dict()
            | {name: getattr(row, name) for name in ("log_likelihood", "parameters", "score")}
            for row in self.candidates
        ]
        refused = [{"family": name, "refused": why} for name, why in self.refused.items()]
        return {"families": [*fitted, *refused]}

    def to_frame(self) -> "pd.DataFrame":
        """One row for each family."""
        import pandas as pd

        return pd.DataFrame(self.to_dict()["families"])
