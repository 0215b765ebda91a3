"""Choose among families of diffusions, by the full Euler likelihood.

An evidence is a density against the driftless process with the same sigma, so it says nothing about
sigma. The Euler log likelihood puts back the term that it leaves out:

    log L = (U - V / 2) - sum [log(2 pi sigma^2 dt) + dx^2 / (sigma^2 dt)] / 2.
"""

import math
from collections.abc import Sequence

import numpy as np

from sdebf_jax.data.increments import Increments
from sdebf_jax.inference.fitted_diffusion import DiffusionComparison, FamilyScore
from sdebf_jax.inference.reduction import Reduction
from sdebf_jax.inference.residuals import pieces, sigma
from sdebf_jax.inference.sigma.estimation import Estimation
from sdebf_jax.model import diffusions
from sdebf_jax.model.diffusions import Diffusion, DiffusionLike

FAMILIES = ("constant", "individual", "sqrt", "proportional", "power")


def fit_diffusion(data: Estimation, diffusion: Diffusion | None) -> Reduction:
    """The statistics under the diffusion that every model will share."""
    if diffusion is None:
        known = data.increments.panel.sigma is not None
        diffusion = diffusions.column() if known else diffusions.constant()
    if diffusion.name != "auto":
        return data.fit_family(diffusion)
    comparison, best = compare_families(data, None)
    return best.annotated(comparison=comparison)


def compare_families(
    data: Estimation, families: Sequence[DiffusionLike] | None
) -> tuple[DiffusionComparison, Reduction]:
    """Every family's score, and the statistics under the best."""
    increments = data.increments
    if families is None:
        families = FAMILIES if increments.panel.sigma is None else (*FAMILIES, "column")
    if isinstance(families, str) or not len(families):
        raise ValueError(f"families must be a list, such as {list(FAMILIES)}.")
    found, refused = [], {}
    for diffusion in [diffusions.get(family) for family in families]:
        try:
            if diffusion.name == "individual" and increments.individuals == 1:
                raise ValueError("With one individual this is the diffusion 'constant'.")
            reduction = fit_diffusion(data, diffusion)
        except ValueError as error:
            refused[diffusion.name] = str(error)
            continue
        fitted, value = reduction.diffusion, _euler_log_likelihood(increments, reduction)
        # The sigmas of individuals are integrated out, which leaves their law's two parameters.
        size = (diffusion.scale is None) + (diffusion.power is None) + (fitted.factors is not None)
        score = value - size * math.log(increments.count) / 2
        found.append((FamilyScore(diffusion, fitted, value, size, score), reduction))
    if not found:
        raise ValueError(next(iter(refused.values())))
    found.sort(key=lambda pair: -pair[0].score)
    return DiffusionComparison(tuple(row for row, _ in found), refused), found[0][1]


def _euler_log_likelihood(increments: Increments, reduction: Reduction) -> float:
    """log L of the formula above, at the best drift."""
    fitted, variation = reduction.diffusion, reduction.totals.variation
    if fitted.marginal is not None:
        return fitted.marginal - sum(np.log(block.dt).sum() for block in pieces(increments)) / 2
    logs = sum(np.log(sigma(fitted, block) ** 2 * block.dt).sum() for block in pieces(increments))
    driftless = -(increments.count * math.log(2 * math.pi) + logs + variation) / 2
    return float(driftless + reduction.fullest().log_likelihood)
