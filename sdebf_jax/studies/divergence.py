"""The divergence K of (4.6) as a function of a model's coefficients, and its minimum.

A drift is written as weights W (k, q) on k functions of the state (a basis, or the nodes of a
table) and the q columns of (1, g). K is a quadratic in W, and W is a smooth function of the
coefficients, so this is bounded least squares. SciPy solves one such problem at a time and needs
residuals, which a table does not have; here all starts, or all jackknife samples, move together.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sdebf_jax.kernels.statistics import Statistics
from sdebf_jax.kernels.table import ORDER, Table, node_weights

ROUNDING = 1e-11  # a divergence below this share of the zero drift's is zero
_ROUGHEST = 1e-3  # the largest share that a table's error may excuse


class Quadratic(NamedTuple):
    """constant - u.W + W'VW / 2, with V block diagonal. The first axis is a batch, or 1."""

    constant: np.ndarray  # (batch,)
    u: np.ndarray  # (batch, blocks, j)
    V: np.ndarray  # (batch, blocks, j, j)

    def times(self, W: np.ndarray) -> np.ndarray:
        """VW, in the shape of W (batch, k, q, ...)."""
        blocks = W.reshape(len(W), *self.u.shape[1:], -1)
        if len(self.V) > 1:
            return (self.V @ blocks).reshape(W.shape)
        # One product for each block, with the whole batch as its columns.
        columns = np.moveaxis(blocks, 0, 2)
        product = self.V[0] @ columns.reshape(*self.u.shape[1:], -1)
        return np.moveaxis(product.reshape(columns.shape), 2, 0).reshape(W.shape)

    def slope(self, W: np.ndarray) -> np.ndarray:
        return self.times(W) - self.u.reshape(-1, *W.shape[1:])

    def __call__(self, W: np.ndarray) -> np.ndarray:
        return self.constant + np.sum(W * self.slope(W / 2), axis=(1, 2))


class Divergence(NamedTuple):
    """K per individual, and the part of it that a table's top moments contribute."""

    K: Quadratic
    roughness: Quadratic

    @classmethod
    def of(cls, means: Statistics | Table, truth: np.ndarray) -> "Divergence":
        """From a batch of expected statistics, and the truth's V / 2, all per individual."""
        if isinstance(means, Statistics):
            count, q, k = means.u.shape
            u = np.transpose(means.u, (0, 2, 1)).reshape(count, 1, k * q)
            V = np.transpose(means.V, (0, 2, 1, 4, 3)).reshape(count, 1, k * q, k * q)
            return cls(Quadratic(truth, u, V), Quadratic(0 * truth, 0 * u, 0 * V))

        def on_nodes(order: int) -> list[np.ndarray]:
            u, V = (a.reshape(-1, *a.shape[2:]) for a in means[:2])
            weights = node_weights(means._replace(u=u, V=V), order)
            return [np.reshape(a, (len(truth), -1, *a.shape[1:])) for a in weights]

        (u, V), (coarse_u, coarse_V) = on_nodes(ORDER), on_nodes(ORDER - 2)
        return cls(Quadratic(truth, u, V), Quadratic(0 * truth, u - coarse_u, V - coarse_V))

    def take(self, index: slice) -> "Divergence":
        return Divergence(*(Quadratic(*(a[index] for a in part)) for part in self))

    def towards(self, W: np.ndarray) -> "Divergence":
        """The divergence from the drifts W in place of the truth."""

        def recentred(part: Quadratic) -> Quadratic:
            u = part.times(W)
            return Quadratic(np.sum(W * u, (1, 2)) / 2, u.reshape(-1, *part.u.shape[1:]), part.V)

        return Divergence(*map(recentred, self))

    @property
    def size(self) -> float:
        """The divergence of the zero drift, or a negligible one if that is the truth."""
        return max(float(self.K.constant[0]), 1e-9)

    def error(self, W: np.ndarray) -> np.ndarray:
        """The error of interpolating W on a table, summed over cells; zero for a basis."""
        terms = (W * self.roughness.slope(W / 2)).reshape(
            len(W), len(self.K.u[0]) // ORDER or 1, -1
        )
        return 3 * np.abs(terms.sum(axis=2)).sum(axis=1)

    def vanishes(self, W: np.ndarray) -> bool:
        """Whether the single drift W is the truth, as far as the arithmetic can tell."""
        excused = min(self.error(W)[0], _ROUGHEST * self.size)
        return bool(abs(self.K(W)[0]) <= ROUNDING * self.size + excused)


class Family(NamedTuple):
    """W = shape(beta) (x) multipliers.xi + constant (x) shifts.gamma, for (xi, gamma, beta)."""

    multipliers: np.ndarray  # (q, number of xi)
    shifts: np.ndarray  # (q, number of gamma)
    constant: np.ndarray  # (k,)
    shape: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # values and their Jacobian
    low: np.ndarray
    high: np.ndarray

    def split(self, theta: np.ndarray) -> list[np.ndarray]:
        ends = np.cumsum([self.multipliers.shape[1], self.shifts.shape[1]])
        return np.split(theta, ends, axis=-1)

    def __call__(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """W (batch, k, q) and its Jacobian (batch, k, q, coefficients)."""
        xi, gamma, beta = self.split(theta)
        (b, slopes), phi = self.shape(beta), xi @ self.multipliers.T
        added = self.constant[:, None, None] * self.shifts
        added = np.broadcast_to(added, (len(theta), *added.shape))
        W = b[:, :, None] * phi[:, None] + np.sum(added * gamma[:, None, None], axis=3)
        by_xi = b[:, :, None, None] * self.multipliers
        return W, np.concatenate([by_xi, added, slopes[:, :, None] * phi[:, None, :, None]], axis=3)


@np.errstate(all="ignore")  # a step to where the drift is not finite is rejected
def descend(
    divergence: Divergence, family: Family, theta: np.ndarray, steps: int, move: object = True
) -> tuple[np.ndarray, np.ndarray]:
    """Projected Levenberg-Marquardt from each row of theta: the end points, and which settled.

    Only the coefficients marked in `move` change.
    """
    K, (count, size) = divergence.K, theta.shape
    W, J = family(theta)
    damping, settled = np.full(count, 1e-3), np.zeros(count, bool)
    tolerated = 2 * np.minimum(divergence.error(W), _ROUGHEST * divergence.size)
    for _ in range(steps):
        flat = J.reshape(count, -1, size).mT
        gradient = (flat @ K.slope(W).reshape(count, -1, 1))[:, :, 0]
        hessian = flat @ K.times(J).reshape(count, -1, size)
        blocked = np.where(gradient > 0, theta <= family.low, theta >= family.high)
        curvature = np.diagonal(hessian, 0, 1, 2)
        free = ~blocked & np.asarray(move) & (curvature > 1e-200) & np.isfinite(gradient)
        unit = np.where(free, curvature**-0.5, 0)
        scaled = np.nan_to_num(hessian * unit[:, None] * unit[:, :, None], posinf=0, neginf=0)
        scaled += damping[:, None, None] * np.eye(size)
        step = (
            unit * np.linalg.solve(scaled, np.where(free, unit * gradient, 0)[:, :, None])[..., 0]
        )
        trial = np.clip(theta - step, family.low, family.high)
        new_W, new_J = family(trial)
        gain = np.sum((W - new_W) * K.slope((W + new_W) / 2), axis=(1, 2))  # without cancellation
        # A drift that is too rough for its table can seem to gain what it does not.
        allowed = np.maximum(divergence.error(W) + gain, tolerated)
        better = (gain > 0) & (divergence.error(new_W) <= allowed) & ~settled
        theta = np.where(better[:, None], trial, theta)
        W[better], J[better] = new_W[better], new_J[better]
        negligible = 1e-24 * divergence.size + 1e-14 * np.abs(K(W))
        settled |= (np.abs(gain) <= negligible) & (damping < 1) | (damping > 1e9)
        if settled.all():
            break
        damping = np.clip(damping * np.where(better, 0.2, 4), 1e-12, 1e10)
    return theta, settled


@np.errstate(all="ignore")
def minimise(divergence: Divergence, family: Family, starts: np.ndarray) -> tuple[np.ndarray, bool]:
    """The best point (1, coefficients) reached from `starts`, and whether it is a minimum."""

    def ranked(theta: np.ndarray) -> np.ndarray:
        W = family(theta)[0]
        value = np.nan_to_num(np.abs(divergence.K(W)) + divergence.error(W), nan=np.inf)
        tied = value.min() + ROUNDING * divergence.size / 10  # the earliest start wins a tie
        return np.argsort(np.maximum(value, tied), kind="stable")

    linear = np.arange(starts.shape[1]) < family.multipliers.shape[1] + family.shifts.shape[1]
    theta, _ = descend(divergence, family, np.clip(starts, family.low, family.high), 4, linear)
    theta, _ = descend(divergence, family, theta, 30)
    theta, settled = descend(divergence, family, theta[ranked(theta)[:8]], 400)
    best = ranked(theta)[0]
    return theta[best, None], bool(settled[best])


@np.errstate(all="ignore")
def identified(divergence: Divergence, family: Family, theta: np.ndarray) -> int:
    """The rank of the Fisher information at theta (1, coefficients), whatever their units."""
    K = divergence.K
    information = np.abs(np.diagonal(K.V, 0, 2, 3)).reshape(-1, 1)
    seen = information > 1e-14 * information.max()
    scale = np.sqrt(np.where(seen, information, 1))
    W, J = family(np.vstack([theta, theta * (1 + np.sin(np.arange(1, theta.size + 1)) / 20)]))
    flat, nearby = np.where(seen, scale * J.reshape(2, len(scale), -1), 0)
    sizes = np.abs(flat).max(axis=0)
    # On a table, a derivative that cancels does so only to the accuracy of the search.
    least = 1e-4 * np.nan_to_num(np.abs(nearby).max(axis=0)) * (K.V.shape[1] > 1)
    active = (family.low < family.high) & (sizes > least)
    if not (active.any() and np.isfinite(flat).all()):
        return 0
    span, lengths, _ = np.linalg.svd(flat[:, active] / sizes[active], full_matrices=False)
    span = span[:, lengths > 1e-10 * lengths[0]] / scale
    weighted = K.times(span.reshape(*W[:1].shape, -1)).reshape(span.shape)
    return int(np.sum(np.linalg.eigvalsh(span.T @ weighted) > 1e-10))
