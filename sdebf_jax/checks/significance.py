"""How large a statistic must be before chance alone is an unlikely cause.

Each bound is passed with probability `FALSE_ALARM` by the largest of `tries` such statistics.
"""

import math

import numpy as np
from scipy import special

FALSE_ALARM = 0.002


def normal_bound() -> float:
    """For the size of one standard normal."""
    return -special.ndtri(FALSE_ALARM / 2)


def chi_square_bound(freedom: float, tries: float = 1) -> float:
    """For chi-square variables. A single one gets the chance of one tail of `normal_bound`."""
    return special.chdtri(freedom, FALSE_ALARM / max(tries, 2))


def weighted_bound(shares: np.ndarray, tries: float = 1) -> np.ndarray:
    """For sum_i shares_i chi_i^2 along the last axis, by Laurent and Massart's bound.

    That bound overstates the chance about tenfold, which is allowed for.
    """
    x = math.log(max(tries, 1) / (10 * FALSE_ALARM))
    reach = np.sqrt(x * np.sum(shares**2, axis=-1)) + x * shares.max(axis=-1)
    return shares.sum(axis=-1) + 2 * reach
