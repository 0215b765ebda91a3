"""A model's regressors in terms of the summed columns, and the likelihood that they give.

A `Summary` holds sums over q columns c = (1, standardised covariates). A model takes M combinations
of them to multiply the drift and S to shift it. Leading axes, written `...`, are a batch.
"""

from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from sdebf_jax.inference.summary import Summary
from sdebf_jax.kernels import table
from sdebf_jax.kernels.likelihoods import Bilinear, Tabulated

FEW_COVARIATES, NARROWEST_PADDING = 10, 7


class Layout(NamedTuple):
    """The drift (xi @ multipliers @ c) b(x; beta) + shifts @ (self.shifts @ c).

    A row of zeros is padding, which lets models of different sizes share compiled code.
    """

    multipliers: np.ndarray  # (..., M, q); the first is the intercept
    shifts: np.ndarray  # (..., S, q)
    basis: np.ndarray | None  # (..., k, size): b = psi(x) @ basis @ beta, if b is linear in beta

    def bilinear(self, summary: Summary) -> Bilinear:
        """The likelihood, for a drift that is linear in beta."""
        assert self.basis is not None
        u, V = summary.statistics.u, summary.statistics.V
        (M, q), (k, size) = self.multipliers.shape[-2:], self.basis.shape[-2:]
        # Each product xi_l beta_j, and each shift, has a feature made of the q k summed ones.
        products = self.multipliers[..., :, None, :, None] * self.basis.mT[..., None, :, None, :]
        batch, cut = products.shape[:-4], M * size
        added = self.shifts[..., None] * summary.basis.constant
        features = np.concatenate(
            [products.reshape(*batch, cut, q * k), added.reshape(*added.shape[:-2], q * k)], axis=-2
        )
        u = (features @ u.reshape(*u.shape[:-2], q * k, 1))[..., 0]
        V = features @ V.reshape(*V.shape[:-4], q * k, q * k) @ features.mT
        batch, S = u.shape[:-1], self.shifts.shape[-2]
        return Bilinear(
            u=u[..., :cut].reshape(*batch, M, size),
            V=V[..., :cut, :cut].reshape(*batch, M, size, M, size),
            shift_u=u[..., cut:],
            cross=V[..., :cut, cut:].reshape(*batch, M, size, S),
            shift_V=V[..., cut:, cut:],
        )

    def tabulated(self, summary: Summary, b: Partial, order: int = table.ORDER) -> Tabulated:
        """The likelihood of one data set under any drift `b`, from `order` moments in each cell."""
        assert isinstance(summary.statistics, table.Table)
        u, V = table.node_weights(summary.statistics, order)  # (N, q) and (N, q, q)
        nodes, weight = table.nodes(summary.curve.grid).ravel(), V[:, 0, 0]
        g, h = self.multipliers, self.shifts
        return Tabulated(
            b=b,
            # b need not be defined where there are no data.
            nodes=np.where(weight == 0, nodes[weight.argmax()], nodes),
            u=g @ u.T,
            V=np.moveaxis(g @ V @ g.T, 0, -1).copy(),
            shift_u=h @ u.sum(axis=0),
            cross=np.moveaxis(g @ V @ h.T, 0, -1).copy(),
            shift_V=h @ V.sum(axis=0) @ h.T,
        )


def chosen_columns(masks: np.ndarray, padded: bool) -> np.ndarray:
    """(..., width): the positions in c of the covariates that `masks` (..., p) marks, then -1s.

    With `padded`, wide models get one of a few widths, so that few shapes are compiled.

    >>> chosen_columns(np.array([[True, False, True], [False, True, False]]), padded=False).tolist()
    [[1, 3], [2, -1]]
    """
    width, p = int(masks.sum(axis=-1).max(initial=0)), masks.shape[-1]
    if padded and (width > NARROWEST_PADDING or (width and p > FEW_COVARIATES)):
        width = min(max(width | 3, NARROWEST_PADDING), p)
    if not width:
        return np.zeros((*masks.shape[:-1], 0), int)
    positions = np.sort(np.where(masks, np.arange(1, p + 1), p + 1))[..., :width]
    return np.where(positions <= p, positions, -1)


def with_constant(columns: np.ndarray) -> np.ndarray:
    """`chosen_columns`, after the constant column 0."""
    return np.concatenate([np.zeros((*columns.shape[:-1], 1), int), columns], axis=-1)


def rows_at(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """`matrix[columns]`, with zeros for -1."""
    return np.concatenate([matrix, np.zeros((1, matrix.shape[1]))])[columns]
