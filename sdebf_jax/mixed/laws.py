"""The default prior of a mixed model: independent logistic laws, whose scales are the data's own.

A coefficient is logistic. The square root of a variance is half-logistic, so its density is flat at
zero, and data without that variance draw it towards zero. The level's has a spike there too,
since short paths confuse own levels with a faster rate. See docs/real_panels.md.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from scipy.special import expit

SPIKE = 0.12
# Values of the spiked law, and those of the half-logistic law that have the same upper tails.
_SPIKED = np.append(0, np.geomspace(1e-3, 60, 2000))
_EQUIVALENT = np.log(2 / (expit(-_SPIKED) + expit(-_SPIKED / SPIKE)) - 1)


class Logistic(NamedTuple):
    """The laws of d parameters. Each field is (d,)."""

    centre: Any
    scale: Any  # of the coefficient, or of the variance's square root
    squared: Any  # bool: whether the parameter is a variance
    spiked: Any  # bool: whether half of a variance's mass has a scale `SPIKE` times as large

    def take(self, index: Any) -> "Logistic":
        return Logistic(*(field[index] for field in self))

    def root(self, theta: np.ndarray) -> np.ndarray:
        """(..., d): the coefficients, and the variances' square roots."""
        return np.where(self.squared, np.sqrt(np.abs(theta)), theta)

    def log_density(self, root: np.ndarray) -> np.ndarray:
        """(..., d): of each `root`."""
        u = np.abs(root - self.centre) / self.scale
        both = np.logaddexp(_logistic(u), _logistic(u / SPIKE) - math.log(SPIKE)) - math.log(2)
        halved = np.where(self.squared, math.log(2), 0)
        return np.where(self.spiked, both, _logistic(u)) - np.log(self.scale) + halved

    def in_spike(self, theta: np.ndarray) -> np.ndarray:
        """(...,): the probability that each spiked variance of theta (..., d) is in its spike."""
        u = (self.root(theta) / self.scale)[..., self.spiked]
        return np.prod(expit(_logistic(u / SPIKE) - math.log(SPIKE) - _logistic(u)), axis=-1)

    def smooth(self) -> "Logistic":
        """Without the spikes, for a search that should end amid the posterior and not in one."""
        return self._replace(spiked=np.zeros_like(self.spiked))

    def log_density_in_logs(self, theta: np.ndarray, powers: Any = 1.0) -> np.ndarray:
        """(...,): of the coefficients and the logarithms of the standard deviations."""
        root = self.root(theta)
        each = self.log_density(root) + np.log(np.where(self.squared, root, 1))
        return np.sum(powers * each, axis=-1)

    def slope_and_precision(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient of `smooth().log_density_in_logs` in theta (d,), and a curvature."""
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
        half = jnp.where(self.spiked, jnp.interp(half, _EQUIVALENT, _SPIKED), half)
        return jnp.where(
            self.squared, (self.scale * half) ** 2, self.centre + self.scale * (lower - upper)
        )


def _logistic(u: np.ndarray) -> np.ndarray:
    """The standard law's log density, for u >= 0."""
    return -u - 2 * np.log1p(np.exp(-u))
