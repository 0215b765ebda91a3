"""The default prior of a mixed model: logistic laws, whose scales are the data's own.

A coefficient is logistic. The square root of a variance is half-logistic, so its density is flat at
zero, and data without that variance draw it towards zero. Short paths confuse own levels with a
faster rate, so half of the mass has next to none: there the level's spread and its link to the
start both lie in a spike. See docs/real_panels.md.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from scipy.special import expit

SPIKE = 0.15
_QUANTILES = np.append(0, np.geomspace(1e-2, 60, 400))  # at which a spiked law is inverted


class Logistic(NamedTuple):
    """The laws of d parameters. Each field is (d,)."""

    centre: Any
    scale: Any  # of the coefficient, or of the variance's square root
    squared: Any  # bool: whether the parameter is a variance
    spiked: Any  # bool: whether its scale is `SPIKE` times as large in that half of the mass

    def take(self, index: Any) -> "Logistic":
        return Logistic(*(field[index] for field in self))

    def root(self, theta: np.ndarray) -> np.ndarray:
        """(..., d): the coefficients, and the variances' square roots."""
        return np.where(self.squared, np.sqrt(np.abs(theta)), theta)

    def log_density(self, root: np.ndarray) -> np.ndarray:
        """(..., d): the marginal one of each `root`."""
        u = np.abs(root - self.centre) / self.scale
        both = np.logaddexp(_logistic(u), _logistic(u) + _odds(u)) - math.log(2)
        halved = np.where(self.squared, math.log(2), 0)
        return np.where(self.spiked, both, _logistic(u)) - np.log(self.scale) + halved

    def spike_odds(self, theta: np.ndarray) -> np.ndarray:
        """(..., spiked): the log odds of the spike, given each spiked entry of theta (..., d)."""
        return _odds(np.abs(self.root(theta) / self.scale)[..., self.spiked])

    def smooth(self) -> "Logistic":
        """Without the spikes, for a search that should end amid the posterior and not in one."""
        return self._replace(spiked=np.zeros_like(self.spiked))

    def log_density_in_logs(self, theta: np.ndarray, powers: Any = 1.0) -> np.ndarray:
        """(...,): of the coefficients and the logarithms of the standard deviations."""
        root = self.root(theta)
        each = self.smooth().log_density(root) + np.log(np.where(self.squared, root, 1))
        mixed = np.logaddexp(0, self.spike_odds(theta).sum(axis=-1)) - math.log(2)
        return np.sum(powers * each, axis=-1) + mixed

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
        whole = lower - upper
        # The spiked variance comes first, and sets the chance that its link is in the spike too.
        size = _spiked(jnp.sum(jnp.where(self.spiked & self.squared, half, 0)), 0.5)
        chance = jax.nn.sigmoid(_odds(size, jnp))
        link = jnp.sum(jnp.where(self.spiked & ~self.squared, whole, 0))
        half = jnp.where(self.spiked, size, half)
        whole = jnp.where(self.spiked, jnp.sign(link) * _spiked(jnp.abs(link), chance), whole)
        return jnp.where(self.squared, (self.scale * half) ** 2, self.centre + self.scale * whole)


def _logistic(u: Any, xp: Any = np) -> Any:
    """The standard law's log density, for u >= 0."""
    return -u - 2 * xp.log1p(xp.exp(-u))


def _odds(u: Any, xp: Any = np) -> Any:
    """The log of the spike's density over the standard law's, for u >= 0."""
    return _logistic(u / SPIKE, xp) - math.log(SPIKE) - _logistic(u, xp)


def _spiked(u: jax.Array, chance: Any) -> jax.Array:
    """The value that has the tail of a standard u >= 0, under a spike of this probability."""
    tails = chance * expit(-_QUANTILES / SPIKE) + (1 - chance) * expit(-_QUANTILES)
    return jnp.interp(u, jnp.log(1 / tails - 1), _QUANTILES)
