"""Settle the diffusion: take it as given, or estimate it from the largest model's residuals."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sdebf_jax.data.increments import Increments
from sdebf_jax.inference.reduction import Noise, Reduction, explain, reduce
from sdebf_jax.inference.residuals import Fitted
from sdebf_jax.inference.sigma.exponent import best_power
from sdebf_jax.inference.sigma.shrinkage import check_lengths, shrink
from sdebf_jax.inference.summary import Subsets
from sdebf_jax.model import diffusions
from sdebf_jax.model.drifts import Drift

if TYPE_CHECKING:
    from sdebf_jax.inference.sigma.diffusion_choice import DiffusionComparison

MAX_ROUNDS = 50  # of fitting the drift and the diffusion in turn


@dataclasses.dataclass(frozen=True, eq=False)
class Estimated(Noise):
    """A diffusion with more than its scale estimated."""

    scale_given: bool = False
    power_error: float | None = None
    strength: float | None = None  # of the shrinkage of individuals' sigmas, in increments
    marginal: float | None = None  # the innovations' log likelihood, with those integrated out
    comparison: "DiffusionComparison | None" = None  # that chose this family

    @property
    def scale_estimated(self) -> bool:
        return self.estimated and not self.scale_given

    def to_dict(self) -> dict[str, object]:
        fields = super().to_dict()
        if self.power_error is not None:
            fields["power_error"] = self.power_error
        if self.factors is not None:
            fields["range"] = [self.scale * self.factors.min(), self.scale * self.factors.max()]
            fields["shrinkage_increments"] = self.strength
        if self.comparison is not None:
            fields["comparison"] = self.comparison.to_dict()["families"]
        return fields

    def __str__(self) -> str:
        if self.factors is not None:
            low, high = self.scale * self.factors.min(), self.scale * self.factors.max()
            return f"sigma {low:.4g} to {high:.4g} by individual, estimated and shrunk"
        if self.power_error is None:
            return super().__str__()
        what = "exponent estimated" if self.scale_given else "estimated"
        return f"sigma {self.scale:.4g} x^({self.power:.4g} +- {self.power_error:.2g}), {what}"


def settle(
    increments: Increments,
    drifts: Sequence[Drift],
    largest: Subsets,
    diffusion: diffusions.Diffusion | None,
) -> tuple[Noise, Reduction]:
    """The diffusion that every model will share, and the statistics under it."""
    known = increments.panel.sigma is not None
    diffusion = diffusion or (diffusions.column() if known else diffusions.constant())
    if diffusion.name == "column" and not known:
        raise ValueError("This panel has no sigma column. Name one when reading it.")
    if diffusion.name == "auto":
        from sdebf_jax.inference.sigma.diffusion_choice import choose

        return choose(increments, drifts, largest)
    if diffusion.name == "individual":
        return _by_individual(increments, drifts, largest)
    if diffusion.power is None:
        return _with_power(increments, drifts, largest, diffusion.scale)
    noise = Noise(diffusion.name, diffusion.shape, diffusion.scale or 1.0, diffusion.power)
    return under(increments, drifts, largest, noise, rescale=diffusion.scale is None)


def under(
    increments: Increments, drifts: Sequence[Drift], largest: Subsets, noise: Noise, rescale: bool
) -> tuple[Noise, Reduction]:
    """The statistics under `noise`, after estimating its scale afresh if `rescale`."""
    reduction = reduce(increments, drifts, bool(largest.shifts.any()), noise)
    if not rescale:
        return noise, reduction
    factor = residual_scale(increments, reduction, largest)
    noise = dataclasses.replace(noise, scale=noise.scale * factor, estimated=True)
    return noise, reduction.rescaled(factor)


def residual_scale(increments: Increments, reduction: Reduction, largest: Subsets) -> float:
    """The maximum likelihood factor on sigma."""
    # Start from the quadratic variation, so that a non-linear fit sees data of the right size.
    count, rough = increments.count, math.sqrt(reduction.totals.variation / increments.count)
    if rough == 0:
        raise ValueError("The state never changes, so there is nothing to analyse.")
    fit = Fitted.best(reduction.rescaled(rough), largest).estimate
    unexplained = 1 - 2 * fit.log_likelihood / count
    if count <= fit.parameters or not unexplained > 1e-12:
        raise ValueError(
            f"The largest model fits these {count:,} increments exactly, so sigma cannot be "
            "estimated. Give sigma, or use fewer terms."
        )
    return rough * math.sqrt(unexplained)


def _with_power(
    increments: Increments, drifts: Sequence[Drift], largest: Subsets, scale: float | None
) -> tuple[Noise, Reduction]:
    """The joint maximum over drift, scale and exponent, by maximising over each in turn."""
    if increments.panel.state.min(where=increments.used, initial=np.inf) <= 0:
        explain(increments, (), (), Noise("power", diffusions.sqrt().shape))
    # A non-linear drift is fitted near its posterior mode, which is found less precisely.
    tolerance = 1e-6 if all(drift.linear for drift in drifts) else 1e-2
    found = best_power(increments, lambda block: block.dx / np.sqrt(block.dt), 0.0, None)
    for _ in range(MAX_ROUNDS):
        power = found.power
        noise: Noise = Estimated(
            "power", diffusions.power(power).shape, scale or 1.0, power, True, None, bool(scale)
        )
        noise, reduction = under(increments, drifts, largest, noise, rescale=scale is None)
        found = best_power(increments, Fitted.best(reduction, largest).innovations, power, scale)
        if abs(found.power - power) <= tolerance * found.error:
            break
    if not abs(found.power - power) <= 0.05 * found.error:
        raise ValueError(
            "The exponent of the diffusion 'power' does not settle on these data. Use 'sqrt' or "
            "'proportional', or give the exponent: diffusions.power(exponent)."
        )
    assert isinstance(noise, Estimated)
    return dataclasses.replace(noise, power_error=found.error), reduction


def _by_individual(
    increments: Increments, drifts: Sequence[Drift], largest: Subsets
) -> tuple[Noise, Reduction]:
    counts, flat = check_lengths(increments), diffusions.constant().shape
    noise, reduction = under(increments, drifts, largest, Noise("individual", flat), rescale=True)
    before = -math.inf
    for _ in range(MAX_ROUNDS):
        sigma, strength, value = shrink(
            increments, Fitted.best(reduction, largest).innovations, counts
        )
        scale = math.sqrt(counts @ sigma**2 / increments.count)
        factors = np.where(counts > 0, sigma / scale, 1.0)
        noise = Estimated(
            "individual", flat, scale, 0.0, True, factors, strength=strength, marginal=value
        )
        reduction = under(increments, drifts, largest, noise, rescale=False)[1]
        if value - before < 0.01:
            break
        before = value
    return noise, reduction
