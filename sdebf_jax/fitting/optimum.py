"""Find one model's maximum likelihood from its statistics, in well-conditioned coordinates."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from sdebf_jax.inference.estimators.polar import in_slots, restrict
from sdebf_jax.inference.estimators.problems import Problems
from sdebf_jax.inference.estimators.target import in_batches, target
from sdebf_jax.inference.least_squares import (
    alternate,
    generalised_inverse,
    with_tangents,
)
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.kernels import lbfgs, optimise, table
from sdebf_jax.kernels.statistics import Statistics
from sdebf_jax.model import priors
from sdebf_jax.model.bases import Basis, Curve

STARTS = 16
CANDIDATES = 4096
MAX_ROUNDS = 8
ROUND_STEPS = 40
NEAR = 10.0  # nats from a maximum, within which to look for corners
PROBE = 0.003  # standard deviations
NATS = 1e-3  # of log likelihood: the table's allowed error, and the gain that counts as progress


class Layout(Problems):
    """A model as `log_likelihood` has it: multipliers standardised, shifts measured from zero."""

    @classmethod
    def of(cls, summary: Summary, subset: Subsets) -> "Layout":
        """With the default prior's units, but not the constant that it gives to each shift."""
        plain = Problems.cross(summary, subset, priors.each())
        return cls(summary, priors.default(), plain.data, plain.slots, plain.shifts)

    def columns(self) -> np.ndarray:
        columns, raw = super().columns(), self.summary.loadings()
        raw /= np.linalg.norm(raw, axis=1, keepdims=True)
        slots = self.slots[:, self.multipliers :]
        columns[:, self.multipliers :] = raw[slots] * (slots >= 0)[:, :, None]
        return columns

    def by_role(self) -> np.ndarray:
        """(2, q, T): from the inner block to the multipliers and to the shifts."""
        is_shift = np.arange(self.slots.shape[1]) >= self.multipliers
        return np.stack([~is_shift, is_shift])[:, None] * self.columns()[0].T


class Optimum(NamedTuple):
    """The best point found, in the blocks of its layout."""

    layout: Layout
    inner: np.ndarray  # (T,)
    outer: np.ndarray  # (size,)
    information: np.ndarray  # Fisher's, of (inner, outer)
    score: np.ndarray  # the gradient of the log likelihood in them
    log_likelihood: float
    error: float = 0.0  # of the log likelihood, from interpolating a non-linear drift
    kinks: tuple[int, ...] = ()  # outer coefficients that rest on a corner, as a free knot does

    def metric(self) -> np.ndarray:
        """The inverse of the information, with the coefficients on corners held fixed."""
        moving = np.ones(len(self.score), bool)
        moving[len(self.inner) + np.array(self.kinks, int)] = False
        return generalised_inverse(self.information * np.outer(moving, moving))[0]

    @property
    def shortfall(self) -> float:
        """The gain in log likelihood that one more scoring step predicts."""
        gain = float(self.score @ self.metric() @ self.score / 2)
        return gain if np.isfinite(self.log_likelihood) else np.inf


def basis_optimum(summary: Summary, subset: Subsets, seed: int) -> Optimum:
    """The outer block is that of `Problems.outer_map`."""
    layout, placed = Layout.of(summary, subset), summary.placed
    assert isinstance(placed, Basis)
    try:
        span, stats = layout.outer_map()[0], layout.statistics()
    except ValueError:
        raise ValueError(
            f"The terms of the drift {summary.drift.name!r} are collinear on these states, so "
            "they have no estimate. Use fewer terms, or poly:K for powers."
        ) from None
    slotted = in_slots(stats, layout.columns())
    u, V = (x[0] for x in restrict(slotted, span[None], placed.constant[None], layout.shifts))
    size = span.shape[1]
    inner, outer, _ = alternate(u, V, size)
    if size > 1:
        starts = np.random.default_rng(seed).standard_normal((STARTS, len(outer)))
        starts[0], starts[:, size:] = outer, 1
        found = optimise.maximum_likelihood(Statistics(u, V), starts)  # type: ignore[arg-type]
        inner, outer = np.array(found.xi), np.array(found.beta)
        inner[layout.multipliers :] *= outer[size:]
    curve, constant = span @ outer[:size], np.nan_to_num(placed.constant)
    u, V = (np.asarray(field[0]) for field in stats)
    local = _local(layout, u, V, inner, np.vstack([curve, span.T, constant]))
    return Optimum(layout, inner, outer[:size], *local)


def curve_optimum(
    summary: Summary, subset: Subsets, b: Partial, states: np.ndarray, seed: int
) -> Optimum:
    """The outer block is the beta of `b`, whose coefficients suit states like `states`."""
    layout = _curve_layout(summary, subset, b)
    candidates = _candidates(summary.drift.size, states, np.random.default_rng(seed))
    heights = in_batches(Partial(_heights, target(layout).project), candidates.T)
    valid = np.flatnonzero(np.isfinite(heights))
    if not len(valid):
        raise ValueError(
            f"The drift {summary.drift.name!r} is undefined on these states for every start tried."
        )
    # The best candidates crowd round one peak, so take some from further down the order too.
    ranks = np.geomspace(1, len(valid) / 4 + 1, STARTS // 2).astype(int) + STARTS // 2
    ranks = np.minimum(np.append(np.arange(STARTS // 2), ranks), len(valid) - 1)
    points = candidates[valid[np.argsort(-heights[valid])[ranks]]]
    while True:
        best, points = _climb(layout, points)
        coarse = _heights(target(layout, order=table.ORDER - 2).project, best.outer[:, None])
        error = abs(float(coarse[0]) - best.log_likelihood)
        if error <= NATS or layout.summary.refine is None:
            return best._replace(error=error)
        layout, points = _curve_layout(layout.summary.refine(), subset, b), points[: STARTS // 4]


def _curve_layout(summary: Summary, subset: Subsets, b: Partial) -> Layout:
    assert isinstance(summary.placed, Curve)
    placed = summary.placed._replace(standard=b, origin=np.zeros(summary.drift.size))
    return Layout.of(dataclasses.replace(summary, placed=placed), subset)


def _candidates(size: int, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Coefficients that are each a pure number, a state, or of the size of a power of the state."""
    shape = (CANDIDATES, size)
    lengths = np.array([states.std() or 1.0, np.sqrt(np.mean(states**2)) or 1.0])
    powers = rng.choice([0, 0, 0, -1, -1, 1, -2], shape)
    powers[: CANDIDATES // 4] = 0
    numbers = rng.standard_normal(shape) * rng.choice([0.5, 2.0, 2.0, 6.0], shape)
    is_state = rng.random(shape) < np.linspace(-0.2, 0.6, CANDIDATES)[:, None]
    return np.where(
        is_state, rng.choice(states, shape), numbers * rng.choice(lengths, shape) ** powers
    )


def _climb(layout: Layout, points: np.ndarray) -> tuple[Optimum, np.ndarray]:
    """The best optimum, and where all the runs ended, best first.

    Each round runs L-BFGS in the metric of the information at its own start, which has no units.
    """
    project, T = target(layout).project, layout.slots.shape[1]
    reached = [_at(layout, project, point) for point in points]
    for _ in range(MAX_ROUNDS if points.shape[1] else 0):
        unit = max(2 * max(one.log_likelihood for one in reached), 1.0)
        roots = np.stack([_root(unit * one.metric()[T:, T:]) for one in reached])
        points = np.asarray(_round(project, points, roots, unit))
        before, reached = reached, [_at(layout, project, point) for point in points]
        leader = max(reached, key=lambda one: one.log_likelihood)
        gains = [
            new.log_likelihood - old.log_likelihood
            for new, old in zip(reached, before, strict=True)
        ]
        rising = (
            gain > NATS and new.log_likelihood + gain > leader.log_likelihood + NATS
            for gain, new in zip(gains, reached, strict=True)
        )
        if leader.shortfall <= NATS and not any(rising):
            break
    # Of equal peaks, as a periodic or odd drift has, prefer xi_0 > 0 and then small coefficients.
    heights = np.array([one.log_likelihood for one in reached])
    negative = [one.inner[0] < 0 for one in reached]
    level = np.minimum(heights, heights.max() - 1e-8 - 1e-13 * abs(heights.max()))
    order = np.lexsort([np.linalg.norm(points, axis=1), negative, -level])
    return reached[order[0]], points[order]


def _root(covariance: np.ndarray) -> np.ndarray:
    sd = np.sqrt(np.diagonal(covariance))
    unit = np.where(sd > 0, sd, 1)
    values, vectors = np.linalg.eigh(covariance / unit / unit[:, None])
    return sd[:, None] * vectors * np.sqrt(np.maximum(values, 0))


def _at(layout: Layout, project: Partial, point: np.ndarray) -> Optimum:
    """A non-linear drift at one value of the outer block, with the best inner block."""
    placed = layout.summary.placed
    assert isinstance(placed, Curve)
    u, V = table.node_weights(jax.tree.map(lambda x: x[0], layout.summary.statistics))
    inner, rows = jax.device_get(
        _linearise(project, placed.standard, table.nodes(placed.grid), point)
    )
    rows = np.where((V[:, 0, 0] != 0) & np.isfinite(rows), rows, 0)
    features = np.vstack([rows, np.ones(len(u))])
    with np.errstate(all="ignore"):  # a start that ran away
        pairs = (features[:, None] * features) @ V.reshape(len(V), -1)
        V = pairs.reshape(*pairs.shape[:2], *V.shape[1:]).transpose(2, 0, 3, 1)
        local = _local(layout, (features @ u).T, V, inner, np.eye(len(features)))
    found = Optimum(layout, inner, point, *local)
    return found._replace(kinks=_kinks(project, found)) if NATS < found.shortfall < NEAR else found


def _kinks(project: Partial, found: Optimum) -> tuple[int, ...]:
    """The coefficients along which the likelihood falls both ways, far faster than a parabola."""
    curvature = np.diagonal(found.information)[len(found.inner) :]
    steps = np.diag(PROBE / np.sqrt(np.where(curvature > 0, curvature, np.inf)))
    heights = np.asarray(_heights(project, found.outer[:, None] + np.hstack([steps, -steps])))
    falls = found.log_likelihood - heights.reshape(2, -1)
    corner = (falls.min(axis=0) > 0) & (falls.sum(axis=0) > 4 * PROBE**2)
    return tuple(np.flatnonzero(corner).tolist())


def _local(
    layout: Layout, u: np.ndarray, V: np.ndarray, inner: np.ndarray, features: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """The information, the score and the log likelihood.

    `features` are the curve, its tangents and the constant, in the basis of `u` (q, k) and `V`.
    """
    roles, u, V = layout.by_role(), u.ravel(), V.reshape(u.size, u.size)
    slots = np.kron(roles[0], features[0, :, None]) + np.kron(roles[1], features[-1, :, None])
    jacobian = np.hstack([slots, np.kron((roles[0] @ inner)[:, None], features[1:-1].T)])
    w = slots @ inner
    information, score = jacobian.T @ V @ jacobian, jacobian.T @ (u - V @ w)
    value = float(w @ (u - V @ w / 2))
    if not np.isfinite(information.sum() + value):
        return np.zeros_like(information), np.zeros_like(score), -np.inf
    return information, score, value


def _profile(project: Partial, outer: jax.Array) -> tuple[jax.Array, jax.Array]:
    a, A = project(outer[:, None])
    return optimise.profile(a[:, 0], A[:, :, 0])


@jax.jit
def _heights(project: Partial, outer: jax.Array) -> jax.Array:
    return jax.vmap(optimise.profile, -1)(*project(outer))[0]


@jax.jit
def _linearise(
    project: Partial, b: Partial, nodes: jax.Array, outer: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return _profile(project, outer)[1], with_tangents(b, outer, nodes.ravel())


@jax.jit
def _round(project: Partial, points: jax.Array, roots: jax.Array, unit: jax.Array) -> jax.Array:
    def run(point: jax.Array, root: jax.Array) -> jax.Array:
        def height(step: jax.Array) -> jax.Array:
            return _profile(project, point + root @ step)[0] / unit

        return point + root @ lbfgs.maximise(height, jnp.zeros_like(point), ROUND_STEPS).point

    return jax.vmap(run)(points, roots)
