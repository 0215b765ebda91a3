"""What inference needs to know about some data, and about the models to be scored on them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from sdebf_jax.inference.least_squares import COLLINEAR, inverse_roots
from sdebf_jax.kernels.statistics import Statistics
from sdebf_jax.kernels.table import Table
from sdebf_jax.model.bases import Basis, Curve
from sdebf_jax.model.drifts import Drift

VANISHING = 1e-14  # a term with less than this share of another's information is zero on the data


@dataclasses.dataclass(frozen=True)
class Summary:
    """One drift's statistics for one data set, or for a batch of them along a first axis.

    The statistics are those of the standardised covariates (g - centre) / scale.
    """

    drift: Drift
    placed: Basis | Curve
    statistics: Statistics | Table
    individuals: np.ndarray  # () or (data sets,)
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
        return cls(drift, terms, statistics, np.ones(()), names, np.zeros(p), np.ones(p))

    def take(self, index: Any) -> "Summary":
        """Some data sets of a batch."""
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

    @functools.cached_property
    def span(self) -> tuple[np.ndarray, np.ndarray]:
        """Q (k, size) and a triangular R with Q R = `basis.mixing`. Q spans b's family in psi."""
        return np.linalg.qr(self.basis.mixing)

    @functools.cached_property
    def whitened(self) -> tuple[np.ndarray, np.ndarray]:
        """(..., k, size): terms that span b's family, orthonormal in the information; and if so.

        They are not where the drift's own terms are collinear on the data.
        """
        k, size = self.basis.mixing.shape
        span = np.eye(k) if size == k else self.span[0]
        information = span.T @ np.asarray(self.statistics.V)[..., 0, :, 0, :] @ span
        own = np.diagonal(information, 0, -2, -1)
        own = np.where(own > VANISHING * own.max(axis=-1, initial=0, keepdims=True), own, 0)
        root, kept = inverse_roots(information, COLLINEAR, own)
        return span @ root, np.asarray(kept.all(axis=-1))

    def raw_columns(self, weights: np.ndarray) -> np.ndarray:
        """Coefficients (..., q) of the columns (1, g), from those of the standardised columns."""
        slopes = weights[..., 1:] / self.scale
        return np.concatenate([weights[..., :1] - slopes @ self.centre[:, None], slopes], axis=-1)

    def raw_terms(self, weights: np.ndarray) -> np.ndarray:
        """The drift's own beta (..., size), from weights (k,) or (count, k) on psi."""
        # Terms may differ in size by many orders, which a triangular solve bears, unlike an SVD.
        span, triangle = self.span
        return np.linalg.solve(triangle, (weights @ span).T).T

    def loadings(self) -> np.ndarray:
        """(q, q): row l writes the raw column l of (1, g) in the standardised columns."""
        rows = np.diag([1.0, *self.scale])
        rows[1:, 0] = self.centre
        return rows


class Subsets(NamedTuple):
    """Which columns a model uses in each role. Models that share a drift lie along a first axis."""

    multipliers: np.ndarray  # (p,) or (models, p) bool
    shifts: np.ndarray  # likewise

    @classmethod
    def of(cls, multipliers: np.ndarray) -> "Subsets":
        """With no shifts."""
        masks = np.asarray(multipliers, bool)
        return cls(masks, np.zeros_like(masks))

    @classmethod
    def stack(cls, models: Sequence["Subsets"]) -> "Subsets":
        return cls(*np.stack(models, axis=1))

    def take(self, index: np.ndarray | slice | int) -> "Subsets":
        return Subsets(self.multipliers[index], self.shifts[index])
