"""A fitted model evaluated on the host: its drift, its derivatives and its residuals."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from sdebf_jax.data.increments import Block, Increments
from sdebf_jax.inference.fitted_diffusion import FittedDiffusion
from sdebf_jax.inference.least_squares import Estimate, least_squares
from sdebf_jax.inference.reduction import Reduction
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.model import bases
from sdebf_jax.model.drifts import PILOT
from sdebf_jax.runtime import float64

ELEMENTS = 2**19  # of working space for one piece of a pass


@dataclasses.dataclass(frozen=True, eq=False)
class Fitted:
    """The maximum likelihood drift of one model."""

    summary: Summary
    subset: Subsets
    estimate: Estimate

    @classmethod
    def best(cls, reduction: Reduction, subset: Subsets) -> "Fitted":
        """The drift that fits best with these terms."""
        fits = [cls(one, subset, least_squares(one, subset)) for one in reduction.summaries]
        return max(fits, key=lambda fit: fit.estimate.log_likelihood)

    def drift(self, x: np.ndarray, g: np.ndarray) -> np.ndarray:
        """The drift at states (m,) and raw covariates (p, m)."""
        fit, columns = self.estimate, self.columns(g)
        return (fit.multipliers @ columns) * (fit.outer @ self._terms(x)) + fit.shifts @ columns

    def tangents(self, x: np.ndarray, g: np.ndarray) -> np.ndarray:
        """(d, m): the drift's derivatives in the coefficients of b, the multipliers and the shifts.

        The intercept has none, since scaling b does what it does.
        """
        fit, columns, terms = self.estimate, self.columns(g), self._terms(x)
        multipliers = columns[1:][self.subset.multipliers[0]]
        shifts = self.summary.shift_loadings()[1:][self.subset.shifts[0]] @ columns
        own = (self._span.T @ terms) * (fit.multipliers @ columns)
        return np.vstack([own, multipliers * (fit.outer @ terms), shifts, columns[: self._offset]])

    @property
    def names(self) -> list[str]:
        """What each of the `tangents` belongs to, in words."""
        columns = np.array(self.summary.names, object)
        effects = [f"the effect of {name!r}" for mask in self.subset for name in columns[mask[0]]]
        return ["the drift"] * self._span.shape[1] + effects + ["the drift"] * self._offset

    @property
    def _offset(self) -> bool:
        """Whether a constant is fitted too, as the shifts' unknown origin."""
        return bool(np.any(self.subset.shifts[0] & self.summary.remote))

    def columns(self, g: np.ndarray) -> np.ndarray:
        """(q, m): ones, and then the standardised covariates."""
        columns = np.ones((1 + len(g), g.shape[1]))
        np.subtract(g, self.summary.centre[:, None], out=columns[1:])
        columns[1:] *= 1 / self.summary.scale[:, None]
        return columns

    def innovations(self, block: Block) -> np.ndarray:
        """(dx - drift dt) / sqrt(dt), whose standard deviation is sigma under the model."""
        return (block.dx - self.drift(block.x, block.g) * block.dt) / np.sqrt(block.dt)

    @functools.cached_property
    def _span(self) -> np.ndarray:
        basis, size = self.summary.placed, len(self.estimate.outer)
        if isinstance(basis, bases.Basis):
            return np.linalg.qr(basis.mixing)[0]
        return np.eye(size, size - 1)

    def _terms(self, x: np.ndarray) -> np.ndarray:
        """(k, m): the functions that `estimate.outer` combines into b."""
        basis = self.summary.placed
        if isinstance(basis, bases.Basis):
            if self.summary.drift.polynomial:
                return basis.psi(x)
            return _in_pieces(functools.partial(bases.evaluate, basis.psi), x)
        units = np.eye(len(self.estimate.outer))
        values = _in_pieces(lambda part: _responses(self.estimate.function, units, part), x)
        return np.where(np.isfinite(values), values, 0.0)


def sigma(diffusion: FittedDiffusion, block: Block) -> np.ndarray:
    """The diffusion coefficient of each increment."""
    return diffusion.base(block) * shape(diffusion, block.x)


def shape(diffusion: FittedDiffusion, x: np.ndarray) -> np.ndarray | float:
    """The factor of sigma that depends on the state."""
    if diffusion.family == "function":
        return _in_pieces(functools.partial(bases.evaluate, diffusion.shape), x)
    return x**diffusion.power if diffusion.power else 1.0


def pieces(increments: Increments, start: int = 0, stop: int | None = None) -> Iterator[Block]:
    """The used increments that start at rows `start:stop`, in order and without padding."""
    stop = len(increments.used) if stop is None else stop
    step = ELEMENTS // (8 + len(increments.names))
    for first in range(start, stop, step):
        rows = first + np.flatnonzero(increments.used[first : min(first + step, stop)])
        if len(rows):
            yield increments.at(rows)


@float64()
def _in_pieces(function: Callable[[np.ndarray], Any], x: np.ndarray) -> np.ndarray:
    """Call a compiled function of the state on arrays of one length only."""
    padded = np.pad(x, (0, -len(x) % PILOT), "edge").reshape(-1, PILOT)
    return np.concatenate([np.asarray(function(part)) for part in padded], axis=-1)[..., : len(x)]


@jax.jit
def _responses(function: Partial, outers: jax.Array, x: jax.Array) -> jax.Array:
    return jax.vmap(lambda outer: function(x, outer))(outers)
