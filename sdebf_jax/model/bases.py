"""A drift fitted to the range of some data, in the form that kernels take.

Both types are pytrees whose functions are `Partial`s, so new data never causes a recompile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from sdebf_jax.kernels.moments import BasisReducer, moment_count
from sdebf_jax.kernels.statistics import Statistics
from sdebf_jax.kernels.table import ORDER, Grid, Table, TableReducer

SMALLEST_SINGULAR_VALUE = 1e-7  # whitening would amplify rounding below this
_ROUNDING = 1e-13  # relative to the largest state
_NEAR_ZERO = 0.1  # states that reach below this share of the largest get a logarithmic grid
_SMALLEST_SCALE = 1e-6  # share of the largest state, below which that grid turns linear
_LEAST_MARGIN = 1e-9  # keeps the extreme states inside a grid


class Footprint(NamedTuple):
    """Roughly how many numbers a drift's reducer holds, from which batch sizes are chosen."""

    per_increment: int
    per_group: int
    per_data_set: int


class Basis(NamedTuple):
    """A drift that is linear in beta: b(x; beta) = psi(x) . (mixing @ beta)."""

    psi: Partial  # x (...) -> (k, ...), close to orthonormal over the data
    mixing: np.ndarray  # (k, size)
    constant: np.ndarray  # (k,): psi(x) . constant = 1, if placed with shifts

    @property
    def reducer(self) -> BasisReducer:
        return BasisReducer(self.psi)

    def footprint(self, q: int) -> Footprint:
        """With q covariates, the intercept included."""
        k = len(self.mixing)
        return Footprint(q * k + k * (k + 1) // 2, moment_count(q, k), q * k * (1 + q * k))

    def recombined(self, sums: Statistics, change: np.ndarray) -> Statistics:
        """The statistics for the covariates `change @ (1, g)`, with `change` (q, q).

        `sums` may be those of a longer basis that begins with this one.
        """
        k = len(self.mixing)
        V = np.einsum("al,lkmj,bm->akbj", change, sums.V[:, :k, :, :k], change, optimize=True)
        return Statistics(change @ sums.u[:, :k], V)


class Curve(NamedTuple):
    """Any other drift."""

    b: Partial  # (x, beta) -> b, in the user's coefficients
    standard: Partial  # (x, e) -> b up to a factor; the default prior has e ~ N(0, I)
    origin: np.ndarray  # e = 0, which gives the length of e
    grid: Grid

    @property
    def reducer(self) -> TableReducer:
        return TableReducer(self.grid)

    def footprint(self, q: int) -> Footprint:
        """With q covariates, the intercept included."""
        return Footprint(ORDER * moment_count(q, 1), 0, (q + q * q) * ORDER * len(self.grid.edges))

    def recombined(self, sums: Table, change: np.ndarray) -> Table:
        """The table for the covariates `change @ (1, g)`, with `change` (q, q)."""
        return sums._replace(u=sums.u @ change.T, V=change @ sums.V @ change.T)


def orthonormal_polynomials(means: Any, norms: Any, x: Any) -> Any:
    """(k, ...), by the recurrence with these means and norms (k - 1,).

    On NumPy arrays this stays in NumPy, so the host needs to compile nothing.
    """
    xp: Any = np if isinstance(x, np.ndarray) and isinstance(means, np.ndarray) else jnp
    values = [xp.ones_like(x)]
    for j in range(means.shape[0]):
        raised = (x - means[j]) * values[j]
        values.append((raised - norms[j - 1] * values[j - 1] if j else raised) * (1 / norms[j]))
    return xp.stack(values)


def polynomial_basis(states: np.ndarray, size: int) -> Basis:
    """Polynomials that are orthonormal over `states`, by the three-term recurrence."""
    means, norms = np.zeros(size - 1), np.ones(size - 1)
    previous, current = np.zeros_like(states), np.ones_like(states)
    for j in range(size - 1):
        means[j] = np.mean(states * current**2)
        raised = (states - means[j]) * current - (norms[j - 1] * previous if j else 0)
        norm = np.sqrt(np.mean(raised**2))
        if norm <= _ROUNDING * np.max(np.abs(states)):  # too few distinct states for this degree
            means[j:], norms[j:] = means[j], norms[0]
            break
        norms[j] = norm
        previous, current = current, raised / norm
    times_x = np.diag(np.append(means, 0.0)) + np.diag(norms, 1) + np.diag(norms, -1)
    powers = [np.eye(size)[0]]
    while len(powers) < size:
        powers.append(times_x @ powers[-1])
    psi = Partial(orthonormal_polynomials, means, norms)
    return Basis(psi, np.stack(powers, axis=1), np.eye(size)[0])


def whitened(features: Callable[..., jax.Array], mix: jax.Array, x: jax.Array) -> jax.Array:
    """`mix @ features(x)`. A further column of `mix` multiplies a constant."""
    raw = features(x)
    rows = [*raw, jnp.ones_like(x)][: mix.shape[1]]
    return jnp.stack(
        [sum(w * row for w, row in zip(weights, rows, strict=True)) for weights in mix]
    )


def whitened_basis(features: Partial, states: np.ndarray, shifts: bool) -> Basis:
    """Mix any `features`, with a constant if `shifts`, to be orthonormal over `states`."""
    values = np.asarray(evaluate(features, states))
    size = len(values)
    values = values[:, np.isfinite(values).all(axis=0)]  # the full pass names such states
    if shifts:
        values = np.vstack([values, np.ones(values.shape[1])])
    gram_root = np.linalg.qr(
        np.vstack([values.T / np.sqrt(max(values.shape[1], 1)), np.zeros((len(values),) * 2)]), "r"
    )
    lengths = np.linalg.norm(gram_root, axis=0)
    lengths[lengths == 0] = 1
    _, singular, rotation = np.linalg.svd(gram_root / lengths)
    singular = np.maximum(singular, SMALLEST_SINGULAR_VALUE)
    mix = rotation / singular[:, None] / lengths
    back = singular[:, None] * rotation * lengths
    constant = back[:, -1] if shifts else np.full(size, np.nan)
    return Basis(Partial(whitened, features, mix), back[:, :size], constant)


@jax.jit
def evaluate(function: Partial, x: jax.Array) -> jax.Array:
    """`function(x)`, compiled."""
    return function(x)


def grid(states: np.ndarray, cells: int, margin: float) -> Grid:
    """Cells that cover `states`, and `margin` more at each end on the grid's asinh scale.

    Non-negative states get a logarithmic grid, since drifts such as sqrt(x) are rough at zero.
    """
    low, high = states.min(), states.max()
    logarithmic = low >= 0 and high > 0 and low < _NEAR_ZERO * high
    if logarithmic:
        centre, scale = 0.0, max(states[states > 0].min(), _SMALLEST_SCALE * high)
    else:
        centre, scale = float(np.median(states)), float(states.std()) or 1.0
    start, stop = np.arcsinh((np.array([low, high]) - centre) / scale)
    slack = margin + _LEAST_MARGIN
    edges = centre + scale * np.sinh(np.linspace(start - slack, stop + slack, cells + 1))
    return Grid(np.float64(centre), np.float64(scale), edges)  # type: ignore[arg-type]
