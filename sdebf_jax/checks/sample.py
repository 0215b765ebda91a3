"""What every check starts from: the standardised residuals and regressors of one fitted model."""

import abc
import functools
import math
from typing import Literal, NamedTuple

import numpy as np

from sdebf_jax.checks.excerpt import Excerpt, excerpt
from sdebf_jax.data.increments import Block
from sdebf_jax.inference.fitted import Fitted
from sdebf_jax.inference.least_squares import inverse_roots
from sdebf_jax.inference.prepared import Comparable, Prepared
from sdebf_jax.inference.residuals import sigma

Allowance = Literal["level", "rate", "responses", "sigma", "error", "long steps"]

ALLOWED = "The model allows for this."
FEWEST = 10  # increments, or pairs of them, in anything that is compared
CLEAR = 3.0  # standard errors, at which an estimated rate is taken to be real
DIFFERENCE = 1e-3  # the step of a derivative in the state, in its standard deviations
ERROR_POINTS = 1024  # over which the error of a rate is averaged


class RateSteps(NamedTuple):
    """d drift / dx times dt."""

    values: np.ndarray  # (m,)
    error: float  # the typical standard error of one of them


class Residuals(abc.ABC):
    """What the checks read of any fitted model, on m of its increments.

    Attributes:
        rows: (m,): the row of the panel at which each starts.
        block: Their states, steps and covariates.
        size: The residuals' root mean square, in the model's standard deviations.
        z: (m,): the residuals divided by `size`, which are independent N(0, 1) under the model.
        unit: (m,): how much `z` falls for a unit rise in the drift.
        extremes, extreme_z: Rows that are read besides a sample, and their `z`.
        weight: How many of the panel's increments each of `rows` stands for.
        starts: Where each individual that was read begins in `rows`.
        lengths: How many of `rows` it has.
    """

    def __init__(
        self, prepared: Comparable, read: Excerpt, innovation: np.ndarray, sd: np.ndarray
    ) -> None:
        self.prepared, self.increments = prepared, prepared.increments
        self.rows, self.block, self.extremes, self.suspects = read
        self.size = math.sqrt(np.mean((innovation / sd) ** 2))
        sd = sd * (self.size or 1.0)
        self.z, self.unit = innovation / sd, self.block.dt / sd
        self.weight = (self.increments.count - len(self.extremes)) / len(self.rows)
        self.starts = np.flatnonzero(np.diff(self.block.individual, prepend=-1))
        self.lengths = np.diff(self.starts, append=len(self.rows))

    def by_individual(self, values: np.ndarray) -> np.ndarray:
        """Sums of `values` (..., m) over each individual that was read."""
        return np.add.reduceat(values, self.starts, axis=-1)

    def allows(self, allowance: Allowance) -> bool:
        """Whether the model has this allowance."""
        return False

    @property
    def extreme_z(self) -> np.ndarray:
        return self.z[:0]

    @property
    @abc.abstractmethod
    def design(self) -> np.ndarray:
        """(d, m): how much `z` falls for a unit rise in each of the drift's coefficients."""

    @property
    @abc.abstractmethod
    def responses(self) -> tuple[list[str], np.ndarray]:
        """Some estimates' names, and how each responds to `z`, (names, m), up to a factor."""

    @property
    @abc.abstractmethod
    def chi_square(self) -> tuple[float, int]:
        """The whole panel's sum of squared residuals under the model's sigma, and its freedom."""

    @property
    @abc.abstractmethod
    def rate_steps(self) -> RateSteps:
        """d drift / dx times dt, for the fitted drift."""


class ResidualSample(Residuals):
    """A plain model with d coefficients, on the m increments of an `Excerpt` of its data.

    Attributes:
        sigma: (m,): the diffusion coefficient.
    """

    prepared: Prepared

    def __init__(self, prepared: Prepared, fitted: Fitted) -> None:
        read = excerpt(prepared.increments, prepared.noise, fitted.summary)
        self.fitted, self.sigma = fitted, sigma(prepared.noise, read.block)
        root = np.sqrt(read.block.dt)
        super().__init__(prepared, read, fitted.innovations(read.block) * root, self.sigma * root)

    def residuals(self, block: Block) -> np.ndarray:
        """`z` for any other increments."""
        return self.fitted.innovations(block) / (sigma(self.prepared.noise, block) * self.size)

    def regressors(self, block: Block) -> np.ndarray:
        """(d, increments): how much `z` falls for a unit rise in each coefficient."""
        unit = np.sqrt(block.dt) / (sigma(self.prepared.noise, block) * self.size)
        return self.fitted.tangents(block.x, block.g) * unit

    @property
    def extreme_z(self) -> np.ndarray:
        return self.at_extremes[0]

    @property
    def responses(self) -> tuple[list[str], np.ndarray]:
        if not self.root.size:
            return [], self.design[:0]
        names, contrasts = self.fitted.contrasts()
        return names, contrasts @ self.root @ self.root.T @ self.design

    @property
    def chi_square(self) -> tuple[float, int]:
        squares = self.prepared.reduction.totals.variation - 2 * self.fitted.log_likelihood
        return max(squares, 0), self.increments.count - self.fitted.parameters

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
        """d drift / dx times dt, by a finite difference."""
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


def earlier(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """(..., m): sums of the earlier `values` of the same individual. Each begins at a start."""
    sums = np.cumsum(values, axis=-1) - values
    return sums - np.repeat(sums[..., starts], np.diff(starts, append=sums.shape[-1]), axis=-1)


def inverse_root(matrix: np.ndarray) -> np.ndarray:
    """R such that R' matrix R = I, over the directions in which `matrix` is not singular."""
    root, kept = inverse_roots(matrix, 1e-10)
    return root[:, kept]
