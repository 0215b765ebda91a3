"""What every check starts from: the standardised residuals and regressors of one fitted model."""

import functools
import math

import numpy as np

from sdebf_jax.checks.excerpt import excerpt
from sdebf_jax.data.increments import Block
from sdebf_jax.inference.least_squares import inverse_roots
from sdebf_jax.inference.prepared import Prepared
from sdebf_jax.inference.residuals import Fitted, sigma

FALSE_ALARM = 0.002  # the chance, for one check, that noise alone counts as significant


class Examined:
    """A fitted model on an excerpt of its data.

    Attributes:
        rows: The panel's rows that were read.
        block: Their increments.
        size: The root mean square of their residuals, in units of sigma sqrt(dt).
        z: The residuals divided by `size`, which are independent N(0, 1) under the model.
        weight: How many of the panel's increments each one stands for.
        starts: Where each individual that was read begins in `rows`.
    """

    def __init__(self, prepared: Prepared, fitted: Fitted) -> None:
        self.prepared, self.fitted = prepared, fitted
        self.increments = prepared.increments
        self.rows, self.block, self.extremes, self.suspects = excerpt(
            self.increments, prepared.noise, fitted.summary
        )
        self.sigma = sigma(prepared.noise, self.block)
        residuals = fitted.innovations(self.block) / self.sigma
        self.size = math.sqrt(np.mean(residuals**2))
        self.z = residuals / (self.size or 1.0)
        self.weight = (self.increments.count - len(self.extremes)) / len(self.rows)
        self.starts = np.flatnonzero(np.diff(self.block.individual, prepend=-1))

    def residuals(self, block: Block) -> np.ndarray:
        """`z` for any other increments."""
        return self.fitted.innovations(block) / (sigma(self.prepared.noise, block) * self.size)

    def regressors(self, block: Block) -> np.ndarray:
        """(d, m): how much `z` falls for a unit rise in each coefficient."""
        unit = np.sqrt(block.dt) / (sigma(self.prepared.noise, block) * self.size)
        return self.fitted.tangents(block.x, block.g) * unit

    @functools.cached_property
    def design(self) -> np.ndarray:
        """The `regressors` of the excerpt."""
        return self.regressors(self.block)

    @functools.cached_property
    def information(self) -> np.ndarray:
        """The excerpt's Fisher information."""
        return self.design @ self.design.T

    @functools.cached_property
    def root(self) -> np.ndarray:
        """(d, rank): a square root of the inverse of `information`."""
        return inverse_root(self.information)

    @functools.cached_property
    def rates(self) -> tuple[np.ndarray, float]:
        """d drift / dx times dt at each increment, and its typical standard error."""
        block, fitted = self.block, self.fitted
        # Step towards the mean, so as to stay within the drift's domain.
        step = np.where(block.x > block.x.mean(), -1e-3, 1e-3) * block.x.std()
        if not step.all():
            return np.zeros(len(step)), 0.0
        rate = (
            (fitted.drift(block.x + step, block.g) - fitted.drift(block.x, block.g))
            * block.dt
            / step
        )
        some = slice(None, None, max(len(step) // 1024, 1))
        x, g = block.x[some], block.g[:, some]
        slopes = (fitted.tangents(x + step[some], g) - fitted.tangents(x, g)) * (block.dt / step)[
            some
        ]
        return rate, math.sqrt(np.sum((self.root.T @ slopes) ** 2) / len(x))

    @functools.cached_property
    def kurtosis(self) -> float:
        """The excerpt's mean fourth power of `z`, and at least the normal law's."""
        return max(float(np.mean(np.square(self.z**2))), 3.0)

    @functools.cached_property
    def neighbours(self) -> np.ndarray:
        """The places in the excerpt whose increment is directly followed by the next one."""
        return np.flatnonzero(np.diff(self.rows) == 1)


def inverse_root(matrix: np.ndarray) -> np.ndarray:
    """R such that R' matrix R = I, over the directions in which `matrix` is not singular."""
    root, kept = inverse_roots(matrix, 1e-10)
    return root[:, kept]


def normal_bound(tries: float = 1) -> float:
    """What the largest of `tries` standard normals passes in size with chance FALSE_ALARM."""
    from statistics import NormalDist

    return -NormalDist().inv_cdf(FALSE_ALARM / (2 * max(tries, 1)))


def chi_square_bound(freedom: float, tries: float = 1) -> float:
    """The same for chi-square variables, by Wilson and Hilferty's cube root."""
    spread = 2 / (9 * freedom)
    return freedom * (1 - spread + normal_bound(tries / 2) * math.sqrt(spread)) ** 3


def weighted_bound(shares: np.ndarray, tries: float = 1) -> np.ndarray:
    """The same for sum_i shares_i chi_i^2 along the last axis, by Laurent and Massart's bound.

    That bound overstates the chance about tenfold, which is allowed for.
    """
    x = math.log(max(tries, 1) / (10 * FALSE_ALARM))
    reach = np.sqrt(x * np.sum(shares**2, axis=-1)) + x * shares.max(axis=-1)
    return shares.sum(axis=-1) + 2 * reach
