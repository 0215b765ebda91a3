"""What inference needs to know about some data, and about the models to be scored on them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from sdebf_jax.kernels.statistics import Statistics
from sdebf_jax.kernels.table import Table
from sdebf_jax.model.bases import Basis, Curve
from sdebf_jax.model.drifts import Drift


@dataclasses.dataclass(frozen=True)
class Summary:
    """One drift's statistics for one or more data sets, which lie along their first axis.

    The statistics are those of the standardised covariates (g - centre) / scale.
    """

    drift: Drift
    placed: Basis | Curve
    statistics: Statistics | Table
    individuals: np.ndarray  # (data sets,)
    names: tuple[str, ...]  # (p,) of the covariates' columns
    centre: np.ndarray  # (p,)
    scale: np.ndarray  # (p,)
    refine: Callable[[], "Summary"] | None = None  # a non-linear drift's table on more cells
    anchored: np.ndarray | None = None  # (p,) bool: shifts whose zero the default prior keeps
    categories: tuple[tuple[int, ...], ...] = ()  # the indicator columns of each category

    @classmethod
    def bare(cls, drift: Drift, names: tuple[str, ...], statistics: Any = None) -> "Summary":
        """For the drift's terms and the columns as they are. With no statistics, it only names."""
        k, p = drift.size, len(names)
        terms = Basis(cast(Any, None), np.eye(k), np.zeros(k))
        return cls(drift, terms, statistics, np.ones(1), names, np.zeros(p), np.ones(p))

    def __len__(self) -> int:
        return len(self.individuals)

    def take(self, index: np.ndarray | slice | int) -> "Summary":
        """Some of the data sets."""
        statistics = jax.tree.map(lambda value: value[index], self.statistics)
        return dataclasses.replace(self, statistics=statistics, individuals=self.individuals[index])

    @property
    def basis(self) -> Basis:
        """`placed`, for a drift that is linear in beta."""
        assert isinstance(self.placed, Basis)
        return self.placed

    @property
    def curve(self) -> Curve:
        """`placed`, for any other drift."""
        assert isinstance(self.placed, Curve)
        return self.placed

    def loadings(self) -> np.ndarray:
        """(q, q): row l writes the raw column l of (1, g) in the standardised columns."""
        rows = np.diag(np.append(1.0, self.scale))
        rows[1:, 0] = self.centre
        return rows


class Subsets(NamedTuple):
    """Models that share a drift: which columns each one uses, in each role."""

    multipliers: np.ndarray  # (models, p) bool
    shifts: np.ndarray  # (models, p) bool

    @classmethod
    def of(cls, multipliers: np.ndarray, shifts: np.ndarray | None = None) -> "Subsets":
        masks = np.atleast_2d(np.asarray(multipliers, bool))
        added = np.zeros_like(masks) if shifts is None else np.asarray(shifts, bool)
        return cls(masks, added.reshape(masks.shape))

    def take(self, index: np.ndarray | slice | int) -> "Subsets":
        return Subsets(self.multipliers[index], self.shifts[index])
