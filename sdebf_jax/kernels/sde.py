"""A design and its true drift as arrays: dX = (phi(g) b(X) + shifts . g) dt + sigma(X) dW."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike


class PerIndividual(NamedTuple):
    """A constant for each individual i: `low[i % m]`, plus `width` times a uniform draw."""

    low: ArrayLike  # (m,)
    width: ArrayLike | None = None
    key: ArrayLike | None = None  # (2,), with `width`


class Series(NamedTuple):
    """m sequences of any lengths. Individual i reads number i % m, whose last value then holds."""

    values: ArrayLike  # all of them end to end, and any padding
    first: ArrayLike  # (m,) where each one starts
    last: ArrayLike  # (m,) where its last value is

    @property
    def steps(self) -> np.ndarray:
        """(m,): each length less one. For use on the host."""
        return np.subtract(self.last, self.first, dtype=np.int64)

    @classmethod
    def of_rows(cls, rows: ArrayLike) -> "Series":
        """From one sequence (points,), or several of one length (m, points)."""
        values = jnp.atleast_2d(rows)
        first = np.arange(0, values.size, values.shape[1], dtype=np.uint32)
        return cls(values.ravel(), first, first + np.uint32(values.shape[1] - 1))


class Signal(NamedTuple):
    """One covariate path in real time: straight lines between evenly spaced values."""

    values: ArrayLike  # (knots,)
    origin: ArrayLike
    spacing: ArrayLike


class Covariate(NamedTuple):
    """Where z_l comes from, and the function g_l of it."""

    source: Series | Signal | None  # None: the next of the system's `processes`
    transform: Partial | None = None


class Processes(NamedTuple):
    """r covariates dz = (intercept + slope z) dt + sigma dW, each individual with its own paths."""

    intercept: ArrayLike  # (r,)
    slope: ArrayLike  # (r,)
    sigma: ArrayLike  # (r,)
    start: tuple[PerIndividual, ...]
    key: ArrayLike  # (2, r)
    standardise: ArrayLike | None = None  # (r,) bool: to mean 0 and variance 1 over time
    mixing: ArrayLike | None = None  # (r, r): the Cholesky factor of the correlation of their dW


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RandomEffect:
    """A normal departure of each individual from the population.

    Attributes:
        key: (2,).
        sd: Its standard deviation.
        role: What departs: "level", the log of the "size", the log of "sigma", "xi" or "shifts".
        index: Which entry of xi or of the shifts.
    """

    key: ArrayLike
    sd: ArrayLike
    role: str = dataclasses.field(metadata={"static": True})
    index: int = dataclasses.field(default=0, metadata={"static": True})


class ReadingPlan(NamedTuple):
    """What the data keep: Y = X + error e at points 0, every, 2 every, ... of the grid."""

    every: ArrayLike
    error: ArrayLike
    key: ArrayLike  # (2,), of the normals e


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class System:
    """Everything that fixes the paths of all individuals in all replicates.

    Attributes:
        key: Of the state's noise: (2,) from `stream_key`, or a JAX key.
        grid: An individual's times are its sequence here, times its horizon.
        horizon: Factor on the grid.
        start: X(0).
        scale: sigma_i(x) is `scale_i * shape(x)`.
        drift: (x, beta) -> b, or (x, beta, t) -> b if `timed`, elementwise in x.
        beta: (k,).
        xi: (1 + p,), the intercept first.
        shifts: (p,), or None for no additive effects.
        covariates: p of them.
        processes: The covariates that have no other source.
        shape: x -> sigma / scale, or None for a constant.
        effects: The random effects in the drift.
        sigma_effect: The random effect in log sigma, if any.
        sigma_slopes: (p,): log sigma also has these multiples of the covariates. Or None.
        recorded: Each covariate's function in the data, or None if those are the truth's own.
        readings: None if the data are every state, exactly.
        steps: The number on the longest grid. With None, a walk lasts as long as its own longest
            grid and other lengths need no new code, but it has no reverse-mode derivative.
        reflect: Whether a step that ends below zero is reflected.
        bridged: Whether steps 2j and 2j + 1 split the Brownian increment of step j of the same
            system on a grid half as fine.
        timed: Whether the drift takes the time.
    """

    key: ArrayLike
    grid: Series
    horizon: PerIndividual
    start: PerIndividual
    scale: PerIndividual
    drift: Partial
    beta: ArrayLike
    xi: ArrayLike
    shifts: ArrayLike | None = None
    covariates: tuple[Covariate, ...] = ()
    processes: Processes | None = None
    shape: Partial | None = None
    effects: tuple[RandomEffect, ...] = ()
    sigma_effect: RandomEffect | None = None
    sigma_slopes: ArrayLike | None = None
    recorded: tuple[Partial | None, ...] | None = None
    readings: ReadingPlan | None = None
    steps: int | None = dataclasses.field(default=None, metadata={"static": True})
    reflect: bool = dataclasses.field(default=False, metadata={"static": True})
    bridged: bool = dataclasses.field(default=False, metadata={"static": True})
    timed: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def imperfect(self) -> bool:
        """Whether the paper's Euler density, with the design's sigma, is not that of the data."""
        hidden = self.sigma_effect, self.sigma_slopes, self.readings
        return bool(self.effects) or any(part is not None for part in hidden)

    @property
    def read_every(self) -> int:
        """The steps from one reading to the next. For use on the host."""
        return 1 if self.readings is None else int(np.asarray(self.readings.every))

    @property
    def shares_covariates(self) -> bool:
        """Whether all individuals have the same covariates at each step."""
        sources = [covariate.source for covariate in self.covariates]
        return all(isinstance(s, Series) and jnp.size(s.first) == 1 for s in sources)
