"""A model at one value of its coefficients: its drift, its information and its effects."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from sdebf_jax.data.increments import Block
from sdebf_jax.inference.estimates import Estimate
from sdebf_jax.inference.layout import Layout
from sdebf_jax.inference.least_squares import generalised_inverse, inverse_roots
from sdebf_jax.inference.origins import Origin, shift_origin, with_tangents
from sdebf_jax.inference.residuals import in_pieces
from sdebf_jax.inference.summary import VANISHING, Subsets, Summary
from sdebf_jax.kernels import table
from sdebf_jax.kernels.interfaces import Params
from sdebf_jax.model import bases, families, priors
from sdebf_jax.model.bases import Basis

UNSEEN = 1e-3  # share of a gradient that may lie where the likelihood is flat, through rounding


class Effect(NamedTuple):
    """A maximum likelihood estimate, with its standard error from the Fisher information."""

    term: str
    estimate: float
    error: float


class Quantity(NamedTuple):
    """A function of the coefficients theta = (xi, shifts, beta), at the fitted point."""

    value: float
    gradient: np.ndarray  # (d,)

    def minus(self, other: "Quantity") -> "Quantity":
        """The difference of the two."""
        return Quantity(self.value - other.value, self.gradient - other.gradient)

    def times(self, other: "Quantity") -> "Quantity":
        """The product of the two."""
        gradient = self.gradient * other.value + self.value * other.gradient
        return Quantity(self.value * other.value, gradient)

    def over(self, base: "Quantity") -> "Quantity":
        """The ratio of the two."""
        if not base.value:
            return Quantity(math.inf if self.value else 0.0, np.nan * self.gradient)
        ratio = self.value / base.value
        return Quantity(ratio, (self.gradient - ratio * base.gradient) / base.value)


class Regression(NamedTuple):
    """One model of one data set, in the coordinates in which it is fitted.

    The drift is (xi @ layout.multipliers @ c) b(x; beta) + shifts @ layout.shifts @ c, where
    c = (1, (g - centre) / scale) are the summary's standardised columns.
    """

    summary: Summary
    subset: Subsets
    origin: Origin
    layout: Layout
    b: Partial | None  # (x, beta) -> b, unless b is linear in beta and `layout.basis` gives it
    frame: tuple[float, float] = (0.0, 1.0)  # the user's b is applied to (x - frame[0]) / frame[1]

    @classmethod
    def of(cls, summary: Summary, subset: Subsets, prior: priors.Prior) -> "Regression":
        """In well-conditioned coordinates. The prior says only where the shifts are zero."""
        origin, placed = shift_origin(summary, subset, prior), summary.placed
        columns = np.eye(1 + len(summary.names))
        multipliers = columns[np.append(True, subset.multipliers)]
        if origin is Origin.ZERO:
            shifts = summary.loadings()[1:][subset.shifts]
        else:  # measured from their means, and then the constant if the data can tell it
            shifts = np.vstack([columns[1:][subset.shifts], columns[: int(origin is Origin.FREE)]])
        if isinstance(placed, Basis):
            return cls(summary, subset, origin, Layout(multipliers, shifts, _terms(summary)), None)
        plain = cls(summary, subset, origin, Layout(multipliers, shifts, None), None)
        # A family that absorbs the state's origin or unit is fitted on the standardised state.
        if placed.standard.func is families.standardised:
            return plain.in_frame(float(placed.standard.args[1]), float(placed.standard.args[2]))
        return plain.in_frame(0.0, 1.0)

    def in_frame(self, centre: float, scale: float) -> "Regression":
        """The same, with the user's non-linear b applied to (x - centre) / scale."""
        b = Partial(_in_frame, self.summary.curve.b, centre, scale)
        return self._replace(b=b, frame=(centre, scale))


@dataclasses.dataclass(frozen=True, eq=False)
class Fitted:
    """A regression at one point, which as a rule is its maximum. Each part is found when wanted.

    Vectors and matrices of length d refer to theta = (xi, shifts, beta).
    """

    regression: Regression
    params: Params

    @property
    def summary(self) -> Summary:
        return self.regression.summary

    @property
    def theta(self) -> np.ndarray:
        return np.concatenate([self.params.xi, self.params.shifts, self.params.beta])

    @property
    def multipliers(self) -> np.ndarray:
        """(q,): the weights on the standardised columns that multiply b."""
        return self.params.xi @ self.regression.layout.multipliers

    @property
    def shifts(self) -> np.ndarray:
        """(q,): those that are added to it."""
        return self.params.shifts @ self.regression.layout.shifts

    @functools.cached_property
    @np.errstate(all="ignore")
    def log_likelihood(self) -> float:
        value = float(np.sum(self.weights * (self._sums[0] + self._residual)) / 2)
        return value if math.isfinite(value) else -math.inf

    @property
    def score(self) -> np.ndarray:
        """(d,): the gradient of the log likelihood."""
        return self._jacobian @ (self._functions @ self._residual).ravel()

    @functools.cached_property
    @np.errstate(all="ignore")
    def information(self) -> np.ndarray:
        """(d, d): Fisher's. Zero where it overflows."""
        f, V, jacobian = self._functions, self._sums[1], self._jacobian
        pairs = (
            f @ V @ f.T if self.regression.b is None else np.tensordot(V, f[:, None] * f, (0, 2))
        )
        pairs = pairs.transpose(2, 0, 3, 1).reshape(jacobian.shape[1], -1)  # of (f x column of c)
        information = jacobian @ pairs @ jacobian.T
        return information if np.isfinite(information).all() else np.zeros_like(information)

    @functools.cached_property
    def covariance(self) -> np.ndarray:
        """(d, d): a generalised inverse of the information, good for identified quantities."""
        return generalised_inverse(self.information)

    @property
    def parameters(self) -> int:
        """The number that the data identify."""
        return int(inverse_roots(self.information)[1].sum())

    def linear(self, gradient: np.ndarray) -> Quantity:
        """The quantity gradient . theta."""
        return Quantity(float(gradient @ self.theta), gradient)

    def column_gradients(self) -> tuple[np.ndarray, np.ndarray]:
        """(q, d) each: the derivatives of `multipliers` and of `shifts`."""
        layout, M = self.regression.layout, len(self.params.xi)
        units = np.eye(len(self.theta))
        return layout.multipliers.T @ units[:M], layout.shifts.T @ units[M:][: len(layout.shifts)]

    def error(self, quantity: Quantity) -> float:
        """The standard error by the delta method; NaN if it moves where the likelihood is flat."""
        gradient, unit = quantity.gradient, np.sqrt(np.abs(np.diagonal(self.information)))
        seen = unit > 0
        if not np.isfinite(gradient).all() or gradient[~seen].any():
            return math.nan
        unseen = (gradient - self.information @ (self.covariance @ gradient))[seen] / unit[seen]
        if np.linalg.norm(unseen) > UNSEEN * np.linalg.norm(gradient[seen] / unit[seen]):
            return math.nan
        return math.sqrt(max(gradient @ self.covariance @ gradient, 0))

    def wald(self, quantities: list[Quantity]) -> float:
        """Wald's statistic for all being zero. It is 0 if one of them is not identified."""
        if any(math.isnan(self.error(one)) for one in quantities):
            return 0.0
        values, gradients = map(np.array, zip(*quantities, strict=True))
        return float(
            values @ generalised_inverse(gradients @ self.covariance @ gradients.T) @ values
        )

    def unit_effects(self) -> dict[str, Quantity]:
        """The change for one unit of each multiplier "NAME", and then of each "shift:NAME".

        A multiplier's is a share of the multiplier at the covariates' means, and a shift's is the
        drift that it adds. No covariate's origin changes either.
        """
        summary, subset = self.summary, self.regression.subset
        multipliers, shifts = self.column_gradients()
        at_means, found = self.linear(multipliers[0]), {}
        for j in np.flatnonzero(subset.multipliers):
            slope = self.linear(multipliers[1 + j] / summary.scale[j])
            found[summary.names[j]] = slope.over(at_means)
        for j in np.flatnonzero(subset.shifts):
            found[f"shift:{summary.names[j]}"] = self.linear(shifts[1 + j] / summary.scale[j])
        return found

    def effects(self) -> list[Effect]:
        """`unit_effects`, with their standard errors."""
        found = self.unit_effects().items()
        return [Effect(term, effect.value, self.error(effect)) for term, effect in found]

    def table_errors(self) -> np.ndarray:
        """(cells,): what each cell's two top moments add to the log likelihood. Zero for a basis.

        That estimates the error of interpolating a non-linear drift.
        """
        if self.regression.b is None:
            return np.zeros(1)
        coarse, W = self._node_weights(table.ORDER - 2), self.weights
        u, V = map(np.subtract, self._sums, coarse)
        with np.errstate(all="ignore"):
            terms = np.sum(W * (u - np.einsum("nlm,nm->nl", V, W) / 2), axis=1)
        return terms.reshape(-1, table.ORDER).sum(axis=1)

    @functools.cached_property
    def weights(self) -> np.ndarray:
        """(k, q): the drift's weights on each function of the state times each column of c.

        The functions are the basis psi, or those that interpolate a table's nodes.
        """
        curve, *_, constant = self._functions
        return np.outer(curve, self.multipliers) + np.outer(constant, self.shifts)

    def weight(self, functions: np.ndarray, columns: np.ndarray) -> Quantity:
        """The quantity functions (k,) @ `weights` @ columns (q,)."""
        gradient = self._jacobian @ np.outer(self._functions @ functions, columns).ravel()
        return Quantity(float(functions @ self.weights @ columns), gradient)

    def drift(self, x: np.ndarray, g: np.ndarray) -> np.ndarray:
        """The drift at states (m,) and raw covariates (p, m)."""
        columns = self.columns(g)
        return (self.multipliers @ columns) * self._b_and_tangents(x)[0] + self.shifts @ columns

    def drift_at(self, x: np.ndarray) -> list[Estimate]:
        """The drift at states (m,) and the covariates' means."""
        size, constant = (self.linear(gradients[0]) for gradients in self.column_gradients())
        found, others = [], np.zeros(len(self.theta) - len(self.params.beta))
        for b, *slopes in self._b_and_tangents(x).T:
            part = Quantity(b, np.append(others, slopes)).times(size)
            drift = Quantity(part.value + constant.value, part.gradient + constant.gradient)
            found.append(Estimate.normal(drift.value, self.error(drift)))
        return found

    def tangents(self, x: np.ndarray, g: np.ndarray) -> np.ndarray:
        """(rows, m): the drift's derivatives in the coefficients of b, xi and the shifts.

        The multiplier at the covariates' means is held, and b takes the drift's size in its place.
        """
        layout, columns, rows = self.regression.layout, self.columns(g), self._b_and_tangents(x)
        own = self.multipliers @ columns * (rows[1:] if self.regression.b is None else rows)
        return np.vstack([own, layout.multipliers[1:] @ columns * rows[0], layout.shifts @ columns])

    def contrasts(self) -> tuple[list[str], np.ndarray]:
        """Quantities in words, and their weights (quantities, rows) on the rows of `tangents`.

        Each is one coefficient, except that a category has every level's distance from the mean
        over its levels. So its first level plays no special part.
        """
        summary, subset, layout = self.summary, self.regression.subset, self.regression.layout
        own = len(self.params.beta) + (self.regression.b is not None)
        M = len(layout.multipliers) - 1
        units = np.eye(own + M + len(layout.shifts))
        found = [("the drift", row) for row in units[:own]]
        roles = [(subset.multipliers, layout.multipliers[1:]), (subset.shifts, layout.shifts)]
        for (mask, rows), coefficients in zip(roles, np.split(units[own:], [M]), strict=True):
            effects = (rows[:, 1:] / summary.scale[None]).T @ coefficients  # (p, rows)
            for j in np.flatnonzero(mask):
                name = summary.names[j]
                levels = next((list(lines) for lines in summary.categories if j in lines), [])
                if not levels:
                    found.append((f"the effect of {name!r}", effects[j]))
                elif j == levels[0]:
                    mean = summary.centre[levels] @ effects[levels]
                    words = f"the effect of {name.partition('=')[0]!r}"
                    found += [(words, row - mean) for row in (0 * mean, *effects[levels])]
        if self.regression.origin is Origin.FREE:
            found.append(("the drift", units[-1]))
        return [words for words, _ in found], np.array([row for _, row in found])

    def columns(self, g: np.ndarray) -> np.ndarray:
        """(q, m): ones, and then the standardised covariates."""
        columns = np.ones((1 + len(g), g.shape[1]))
        np.subtract(g, self.summary.centre[:, None], out=columns[1:])
        columns[1:] *= 1 / self.summary.scale[:, None]
        return columns

    def innovations(self, block: Block) -> np.ndarray:
        """(dx - drift dt) / sqrt(dt), whose standard deviation is sigma under the model."""
        return (block.dx - self.drift(block.x, block.g) * block.dt) / np.sqrt(block.dt)

    def _b_and_tangents(self, x: np.ndarray) -> np.ndarray:
        """(1 + size, m): b and its derivatives in beta, or zero where they are undefined."""
        if (b := self.regression.b) is not None:
            rows = in_pieces(functools.partial(with_tangents, b, self.params.beta), x)
            return np.where(np.isfinite(rows), rows, 0.0)
        psi = self.summary.basis.psi
        if self.summary.drift.polynomial:  # which NumPy evaluates, with nothing to compile
            return self._functions[:-1] @ psi(x)
        return self._functions[:-1] @ in_pieces(functools.partial(bases.evaluate, psi), x)

    @functools.cached_property
    def _functions(self) -> np.ndarray:
        """(2 + size, k): b, its derivatives in beta, and 1, as weights on psi or at the nodes."""
        regression, summary, beta = self.regression, self.summary, self.params.beta
        if (terms := regression.layout.basis) is not None:
            return np.vstack([terms @ beta, terms.T, np.nan_to_num(summary.basis.constant)])
        rows = np.asarray(
            with_tangents(regression.b, beta, table.nodes(summary.curve.grid).ravel())
        )
        occupied = np.repeat(summary.statistics.V[:, 0, 0, 0] != 0, table.ORDER)
        rows = np.where(occupied & np.isfinite(rows), rows, 0)
        return np.vstack([rows, np.ones(len(occupied))])

    @functools.cached_property
    def _sums(self) -> tuple[np.ndarray, np.ndarray]:
        """u (k, q) for the `weights`, and V: (q, q, k, k) for a basis, (k, q, q) for a table."""
        if self.regression.b is not None:
            return self._node_weights(table.ORDER)
        sums = self.summary.statistics
        return np.transpose(sums.u), np.swapaxes(sums.V, 1, 2)

    def _node_weights(self, order: int) -> tuple[np.ndarray, np.ndarray]:
        assert isinstance(self.summary.statistics, table.Table)
        return table.node_weights(self.summary.statistics, order)

    @functools.cached_property
    def _residual(self) -> np.ndarray:
        """(k, q): u - V `weights`, the score of the weights."""
        u, V = self._sums
        product = "lmkj,jm->kl" if self.regression.b is None else "klm,km->kl"
        return u - np.einsum(product, V, self.weights)

    @functools.cached_property
    def _jacobian(self) -> np.ndarray:
        """(d, (2 + size) q): the drift's derivatives, as weights on `_functions` times c."""
        layout, (M, S) = self.regression.layout, (len(self.params.xi), len(self.params.shifts))
        size = len(self.params.beta)
        jacobian = np.zeros((M + S + size, 2 + size, len(self.multipliers)))
        jacobian[:M, 0], jacobian[M : M + S, -1] = layout.multipliers, layout.shifts
        jacobian[M + S + np.arange(size), 1 + np.arange(size)] = self.multipliers
        return jacobian.reshape(len(jacobian), -1)


def _terms(summary: Summary) -> np.ndarray:
    """(k, size): weights on psi for terms that span b's family, each with unit information."""
    span = summary.span[0]
    sizes = np.diagonal(span.T @ summary.statistics.V[0, :, 0] @ span)
    return span / np.sqrt(np.where(sizes > VANISHING * sizes.max(initial=0), sizes, np.inf))


def _in_frame(b: Partial, centre: float, scale: float, x: jax.Array, beta: jax.Array) -> jax.Array:
    return b((x - centre) / scale, beta)
