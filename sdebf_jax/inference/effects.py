"""The identified effects of one model's covariates, in the data's own units."""

import math
from typing import NamedTuple

import numpy as np

from sdebf_jax.inference.least_squares import least_squares
from sdebf_jax.inference.summary import Subsets, Summary


class Effect(NamedTuple):
    """A maximum likelihood estimate, with its standard error from the Fisher information."""

    term: str
    estimate: float
    error: float


def effects(summary: Summary, subset: Subsets) -> list[Effect]:
    """The change for one unit of each covariate.

    For a multiplier it is a fraction of the drift at the covariates' means, which stays
    well-determined when zero lies far outside their range. For a shift it is the drift added.
    """
    fit, q = least_squares(summary, subset), 1 + len(summary.names)
    base, found = fit.multipliers[0], []
    for shift, mask in enumerate(subset):
        for column in np.flatnonzero(mask[0]).tolist():
            gradient = np.zeros(2 * q)
            if shift:
                value, gradient[q + 1 + column] = fit.shifts[1 + column], 1
            elif base:
                value = fit.multipliers[1 + column] / base
                gradient[[0, 1 + column]] = -value / base, 1 / base
            else:
                value = math.nan
            error = math.sqrt(max(gradient @ fit.covariance @ gradient, 0))
            name, unit = "shift:" * shift + summary.names[column], summary.scale[column]
            found.append(Effect(name, float(value / unit), float(error / unit)))
    return found
