"""Settle the diffusion: take it as given, or estimate it from the largest model's residuals."""

import dataclasses
import math
from collections.abc import Sequence

from sdebf_jax.data.increments import Increments
from sdebf_jax.inference.least_squares import Estimate, least_squares
from sdebf_jax.inference.reduction import Noise, Reduction, reduce
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.model import diffusions
from sdebf_jax.model.drifts import Drift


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
    noise = Noise(diffusion.name, diffusion.shape, diffusion.scale or 1.0, diffusion.power or 0.0)
    reduction = reduce(increments, drifts, bool(largest.shifts.any()), noise)
    if diffusion.scale is not None:
        return noise, reduction
    scale = residual_scale(increments, reduction, largest)
    return dataclasses.replace(noise, scale=scale, estimated=True), reduction.rescaled(scale)


def best_fit(reduction: Reduction, largest: Subsets) -> tuple[Summary, Estimate]:
    """The drift whose largest model fits best, and that fit."""
    fits = [(summary, least_squares(summary, largest)) for summary in reduction.summaries]
    return max(fits, key=lambda fit: fit[1].log_likelihood)


def residual_scale(increments: Increments, reduction: Reduction, largest: Subsets) -> float:
    """The maximum likelihood factor on sigma."""
    # Start from the quadratic variation, so that a non-linear fit sees data of about the right size.
    count, rough = increments.count, math.sqrt(reduction.totals.variation / increments.count)
    if rough == 0:
        raise ValueError("The state never changes, so there is nothing to analyse.")
    fit = best_fit(reduction.rescaled(rough), largest)[1]
    unexplained = 1 - 2 * fit.log_likelihood / count
    if count <= fit.parameters or not unexplained > 1e-12:
        raise ValueError(
            f"The largest model fits these {count:,} increments exactly, so sigma cannot be "
            "estimated. Give sigma, or use fewer terms."
        )
    return rough * math.sqrt(unexplained)
