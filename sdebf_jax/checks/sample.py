"""What every check starts from: the standardised residuals and regressors of one fitted model."""

import functools
import math
from typing import NamedTuple

import numpy as np

from sdebf_jax.checks.excerpt import excerpt
from sdebf_jax.data.increments import Block
from sdebf_jax.inference.fitted import Fitted
from sdebf_jax.inference.least_squares import inverse_roots
from sdebf_jax.inference.prepared import Prepared
from sdebf_jax.inference.residuals import sigma

DIFFERENCE = 1e-3  # the step of a derivative in the state, in its standard deviations
ERROR_POINTS = 1024  # over which the error of a rate is averaged


class RateSteps(NamedTuple):
    """d drift / dx times dt."""

    values: np.ndarray  # (m,)
    error: float  # the typical standard error of one of them


class ResidualSample:
    """A fitted model with d coefficients, on the m increments of an `Excerpt` of its data.

    Attributes:
        rows, block, extremes, suspects: Those of the excerpt.
        sigma: (m,): the diffusion coefficient.
        size: The root mean square of the residuals, in units of sigma sqrt(dt).
        z: (m,): the residuals divided by `size`, which are independent N(0, 1) under the model.
        weight: How many of the panel's increments each one stands for.
        starts: Where each individual that was read begins in `rows`.
        lengths: How many of `rows` it has.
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
        self.lengths = np.diff(self.starts, append=len(self.rows))

    def residuals(self, block: Block) -> np.ndarray:
        """`z` for any other increments."""
        return self.fitted.innovations(block) / (sigma(self.prepared.noise, block) * self.size)

    def regressors(self, block: Block) -> np.ndarray:
        """(d, increments): how much `z` falls for a unit rise in each coefficient."""
        unit = np.sqrt(block.dt) / (sigma(self.prepared.noise, block) * self.size)
        return self.fitted.tangents(block.x, block.g) * unit

    def by_individual(self, values: np.ndarray) -> np.ndarray:
        """Sums of `values` (..., m) over each individual that was read."""
        return np.add.reduceat(values, self.starts, axis=-1)

    @functools.cached_property
    def design(self) -> np.ndarray:
        """(d, m): the `regressors` of the excerpt."""
        return self.regressors(self.block)

    @functools.cached_property
    def at_extremes(self) -> tuple[np.ndarray, np.ndarray]:
        """The `residuals` and the `regressors` of the rows in `extremes`."""
        if not len(self.extremes):
            return self.z[:0], self.design[:, :0]
        block = self.increments.at(self.extremes)
        return self.residuals(block), self.regressors(block)

    @functools.cached_property
    def information(self) -> np.ndarray:
        """(d, d): the excerpt's Fisher information."""
        return self.design @ self.design.T

    @functools.cached_property
    def root(self) -> np.ndarray:
        """(d, rank): a square root of the inverse of `information`."""
        return inverse_root(self.information)

    @functools.cached_property
    def rate_steps(self) -> RateSteps:
        """Those of the fitted drift, by a finite difference."""
        x, g, fitted = self.block.x, self.block.g, self.fitted
        # Step towards the mean, so as to stay within the drift's domain.
        step = np.where(x > x.mean(), -DIFFERENCE, DIFFERENCE) * x.std()
        if not step.all():
            return RateSteps(np.zeros(len(step)), 0.0)
        factor = self.block.dt / step
        values = (fitted.drift(x + step, g) - fitted.drift(x, g)) * factor
        few = slice(None, None, max(len(step) // ERROR_POINTS, 1))
        x, g = x[few], g[:, few]
        slopes = (fitted.tangents(x + step[few], g) - fitted.tangents(x, g)) * factor[few]
        return RateSteps(values, math.sqrt(np.sum((self.root.T @ slopes) ** 2) / len(x)))


def inverse_root(matrix: np.ndarray) -> np.ndarray:
    """R such that R' matrix R = I, over the directions in which `matrix` is not singular."""
    root, kept = inverse_roots(matrix, 1e-10)
    return root[:, kept]
