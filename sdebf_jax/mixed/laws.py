"""The default prior of a mixed model: independent logistic laws, whose scales are the data's own.

A coefficient is logistic. The square root of a variance is half-logistic, so its density is flat at
zero, and data without that variance draw it towards zero. See docs/real_panels.md.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr


class Logistic(NamedTuple):
    """The laws of d parameters. Each field is (d,)."""

    centre: Any
    scale: Any  # of the coefficient, or of the variance's square root
    squared: Any  # bool: whether the parameter is a variance

    def take(self, index: Any) -> "Logistic":
        return Logistic(*(field[index] for field in self))

    def root(self, theta: np.ndarray) -> np.ndarray:
        """(..., d): the coefficients, and the variances' square roots."""
        return np.where(self.squared, np.sqrt(np.abs(theta)), theta)

    def log_density(self, root: np.ndarray) -> np.ndarray:
        """(..., d): of each `root`."""
        u = np.abs(root - self.centre) / self.scale
        halved = np.where(self.squared, math.log(2), 0)
        return -u - 2 * np.log1p(np.exp(-u)) - np.log(self.scale) + halved

    def log_density_in_logs(self, theta: np.ndarray, powers: Any = 1.0) -> np.ndarray:
        """(...,): of the coefficients and the logarithms of the standard deviations."""
        root = self.root(theta)
        each = self.log_density(root) + np.log(np.where(self.squared, root, 1))
        return np.sum(powers * each, axis=-1)

    def slope_and_precision(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient of `log_density_in_logs` in theta (d,), and a positive curvature."""
        u = (self.root(theta) - self.centre) / self.scale
        pull, v = np.tanh(u / 2), np.where(self.squared, theta, 1)
        weight = np.divide(pull, u, out=np.full(len(u), 0.5), where=u != 0)
        return (
            np.where(self.squared, (1 - u * pull) / (2 * v), -pull / self.scale),
            np.where(self.squared, (1 + u * pull / 2) / (2 * v * v), weight / self.scale**2),
        )

    def at(self, z: jax.Array) -> jax.Array:
        """The parameters that standard normals z (d,) stand for."""
        lower, upper = log_ndtr(z), log_ndtr(-z)
        half = jnp.log1p(jnp.exp(lower)) - upper
        return jnp.where(
            self.squared, (self.scale * half) ** 2, self.centre + self.scale * (lower - upper)
        )
