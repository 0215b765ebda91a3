"""Estimate what a family of diffusions leaves open, from the largest model's residuals."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sdebf_jax.data.increments import Increments
from sdebf_jax.inference.faults import explain
from sdebf_jax.inference.fitted_diffusion import FittedDiffusion
from sdebf_jax.inference.reduction import Reduction, reduce
from sdebf_jax.inference.sigma.exponent import best_power
from sdebf_jax.inference.sigma.shrinkage import check_lengths, shrink
from sdebf_jax.inference.summary import Subsets
from sdebf_jax.model import diffusions
from sdebf_jax.model.drifts import Drift

MAX_ROUNDS = 50  # of fitting the drift and the diffusion in turn
# Moves of the exponent in one round, in standard errors: one that ends the rounds, and one that
# is still accepted after the last. A non-linear drift's maximum is found less precisely.
SETTLED_LINEAR, SETTLED_NON_LINEAR, ACCEPTED = 1e-6, 1e-2, 0.05
GAIN = 0.01  # nats in one round, below which individuals' sigmas have settled
EXACT = 1e-12  # a fit that leaves less than this share of the variation has no residuals


class Estimation(NamedTuple):
    """What sigma is estimated from: the residuals of the best of these drifts, with every term."""

    increments: Increments
    drifts: Sequence[Drift]
    largest: Subsets

    def fit_family(self, family: diffusions.Diffusion) -> Reduction:
        """Estimate what one family leaves open, and reduce the data under the result."""
        if family.name == "column" and self.increments.panel.sigma is None:
            raise ValueError("This panel has no sigma column. Name one when reading it.")
        if family.name == "individual":
            return self._by_individual()
        if family.power is None:
            return self._with_power(family.scale)
        start = FittedDiffusion(family.name, family.shape, family.scale or 1.0, family.power)
        return self.with_scale(start) if family.scale is None else self.reduced(start)

    def reduced(self, diffusion: FittedDiffusion) -> Reduction:
        """The statistics under this diffusion, from one pass."""
        return reduce(self.increments, self.drifts, self.largest, diffusion)

    def with_scale(self, diffusion: FittedDiffusion) -> Reduction:
        """The statistics under this diffusion, with the scale of greatest likelihood."""
        reduction, count = self.reduced(diffusion), self.increments.count
        # Start from the quadratic variation, so that a non-linear fit sees data of the right size.
        rough = math.sqrt(reduction.totals.variation / count)
        if rough == 0:
            raise ValueError("The state never changes, so there is nothing to analyse.")
        reduction = reduction.rescaled(rough)
        fit = reduction.fullest()
        unexplained = 1 - 2 * fit.log_likelihood / count
        if count <= fit.parameters or not unexplained > EXACT:
            raise ValueError(
                f"The largest model fits these {count:,} increments exactly, so sigma cannot be "
                "estimated. Give sigma, or use fewer terms."
            )
        return reduction.rescaled(math.sqrt(unexplained)).annotated(scale_estimated=True)

    def _with_power(self, scale: float | None) -> Reduction:
        """The joint maximum over drift, scale and exponent, by maximising over each in turn."""
        increments = self.increments
        if increments.panel.state.min(where=increments.used, initial=np.inf) <= 0:
            explain(increments, (), (), FittedDiffusion("power", diffusions.sqrt().shape))
        linear = all(drift.linear for drift in self.drifts)
        tolerance = SETTLED_LINEAR if linear else SETTLED_NON_LINEAR
        found = best_power(increments, lambda block: block.dx / np.sqrt(block.dt), 0.0, None)
        for _ in range(MAX_ROUNDS):
            power = found.power
            reduction = self.fit_family(diffusions.power(power, scale))
            found = best_power(increments, reduction.fullest().innovations, power, scale)
            if abs(found.power - power) <= tolerance * found.error:
                break
        if not abs(found.power - power) <= ACCEPTED * found.error:
            raise ValueError(
                "The exponent of the diffusion 'power' does not settle on these data. Use 'sqrt' "
                "or 'proportional', or give the exponent: diffusions.power(exponent)."
            )
        return reduction.annotated(power_error=found.error)

    def _by_individual(self) -> Reduction:
        """Each individual's sigma and the drift, by fitting each in turn."""
        increments, before = self.increments, -math.inf
        counts = check_lengths(increments)
        reduction = self.with_scale(FittedDiffusion("individual", diffusions.constant().shape))
        for _ in range(MAX_ROUNDS):
            shrunk = shrink(increments, reduction.fullest().innovations, counts)
            scale = math.sqrt(counts @ shrunk.sigma**2 / increments.count)
            fitted = replace(
                reduction.diffusion,
                scale=scale,
                factors=np.where(counts > 0, shrunk.sigma / scale, 1.0),
                shrinkage_increments=shrunk.strength,
                marginal=shrunk.log_likelihood,
            )
            reduction = self.reduced(fitted)
            if shrunk.log_likelihood - before < GAIN:
                break
            before = shrunk.log_likelihood
        return reduction
