"""An estimate with its 95% interval, and the intervals of quantities that derive from others."""

import math
from typing import NamedTuple

import numpy as np

from sdebf_jax.wording import figures

REACH = 1.96  # standard errors in half a 95% interval


class Estimate(NamedTuple):
    """A value and its 95% interval, whose ends are NaN if the data cannot give one."""

    value: float
    low: float
    high: float

    @classmethod
    def normal(cls, value: float, error: float) -> "Estimate":
        """From a value and its standard error."""
        return cls(value, value - REACH * error, value + REACH * error)

    def figures(self) -> list[str]:
        """The three numbers, in enough digits to tell the two ends apart."""
        return [figures(number, self.high - self.low) for number in self]


def ratio(values: np.ndarray, covariance: np.ndarray, reach: float) -> Estimate:
    """a / b with Fieller's interval: every r for which a - r b is within `reach` errors of 0.

    It is the whole line unless b is more than `reach` errors from zero.

    Args:
        values: (a, b).
        covariance: Of those two, shape (2, 2).
        reach: The quantile that makes an interval of 95%, such as 1.96.
    """
    a, b = map(float, values)
    (aa, ab), (_, bb) = (reach**2 * covariance).tolist()
    value = a / b if b else math.nan
    if not b * b > bb:
        return Estimate(value, -math.inf, math.inf)
    # With r = value + d the condition is (b^2 - bb) d^2 + 2 cross d - square <= 0.
    square, cross = max(aa - 2 * value * ab + value**2 * bb, 0), ab - value * bb
    root = math.sqrt(cross**2 + (b * b - bb) * square)
    return Estimate(value, *(value + (end - cross) / (b * b - bb) for end in (-root, root)))


def half_life(rate: Estimate) -> Estimate:
    """log 2 / rate, which is infinite wherever the rate is not positive.

    >>> half_life(Estimate(math.log(2), -0.1, 2 * math.log(2)))
    Estimate(value=1.0, low=0.5, high=inf)
    """
    ends = (rate.value, rate.high, rate.low)
    return Estimate(*(math.inf if end <= 0 else math.log(2) / end for end in ends))
