"""Adaptive quadrature over directions, for drifts of one or two coefficients.

The circle is cut into arcs, each with a Clenshaw-Curtis rule. An arc is split while its error, or
a peak that could hide between its nodes, matters. The arcs of all problems share kernel calls.
"""

from typing import NamedTuple

import jax
import numpy as np

from sdebf_jax.inference.estimators.polar import FINE, Polar
from sdebf_jax.runtime import concurrently

TOLERANCE = 1e-4  # for each arc, relative to the whole integral
RADIAL_TOLERANCE = 2e-4
MAX_ROUNDS = 24
MAX_ARCS = 2000  # for each problem
ORDER = 16
PARTS = 4


def _clenshaw_curtis(order: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on [0, 1]."""
    angles, degrees = np.pi * np.arange(order + 1) / order, np.arange(order + 1)
    moments = np.zeros(order + 1)
    moments[::2] = 1 / (1 - degrees[::2] ** 2)
    return (1 - np.cos(angles)) / 2, np.linalg.solve(np.cos(np.outer(degrees, angles)), moments)


_NODES, _WEIGHTS = _clenshaw_curtis(ORDER)
_COARSE = _clenshaw_curtis(ORDER // 2)[1]
_GAPS = np.diff(_NODES)


class Arcs(NamedTuple):
    """Arcs of all problems. Logarithms are of contributions to the integral."""

    problem: np.ndarray
    start: np.ndarray
    length: np.ndarray
    log_value: np.ndarray
    log_error: np.ndarray
    log_radial_error: np.ndarray
    summit: np.ndarray  # of a parabola through the highest nodes, as a fraction of the arc
    width: np.ndarray  # likewise; NaN where there is no summit


def quadrature(polar: Polar) -> tuple[np.ndarray, np.ndarray]:
    """The log evidence of each problem, and its error."""
    value, error, radial_error = _points(polar) if polar.dimension == 1 else _circle(polar)
    error = error + radial_error
    rough = np.flatnonzero(~(radial_error <= RADIAL_TOLERANCE))
    if len(rough) and polar.kind.rule != FINE:
        value[rough], error[rough] = quadrature(polar.take(rough).refined())
    return value, error


def _evaluate(polar: Polar, problem: np.ndarray, omega: np.ndarray) -> np.ndarray:
    """`Polar.rays`, in batches of a size that depends only on the number of problems."""
    count, slots = polar.inner_sd.shape
    if count <= 2:
        size = 4
    elif jax.default_backend() == "cpu":  # what stays in a core's cache
        size = 16 if slots <= 6 and polar.kind.rule != FINE else 4
    else:
        size = 2048 if slots <= 6 else 256

    def batch(start: int) -> jax.Array:
        rows = np.minimum(np.arange(start, start + size), len(problem) - 1)
        return polar.rays(problem[rows], omega[rows])

    starts = range(0, len(problem), size)
    results = [batch(start) for start in starts] if len(starts) < 8 else concurrently(batch, starts)
    return np.concatenate(list(results), axis=1)[:, : len(problem)]


def _points(polar: Polar) -> tuple[np.ndarray, ...]:
    """In one dimension the sphere is the two signs."""
    count = len(polar.inner_sd)
    signs = np.broadcast_to(np.array([[1.0], [-1.0]]), (count, 2, 1))
    with np.errstate(invalid="ignore"):
        value, log_error = np.logaddexp.reduce(_evaluate(polar, np.arange(count), signs), axis=2)
        return value, np.zeros(count), np.exp(np.minimum(log_error - value, 700))


def _circle(polar: Polar) -> tuple[np.ndarray, ...]:
    count, centred = len(polar.inner_sd), polar.kind.centred
    # A narrow prior is a spike, which an arc finds only if it ends there: start from the prior's
    # mean, and cut along its longest axis.
    W = polar.arrays.W
    axis = np.linalg.svd(W)[2][:, -1]
    along = np.arctan2(axis[:, 1], axis[:, 0])[:, None]
    edges = along + np.pi / 4 * np.arange(5 if centred else 9)
    if not centred:
        mean = np.linalg.solve(W, polar.arrays.outer_mean[:, :, None])[:, :, 0]
        towards = along + (np.arctan2(mean[:, 1], mean[:, 0])[:, None] - along) % (2 * np.pi)
        edges = np.sort(np.hstack([edges, towards]), axis=1)

    arcs = _measure(polar, np.arange(count), edges)
    for _ in range(MAX_ROUNDS):
        total = _sum(arcs.log_value, arcs.problem, count)
        room = np.bincount(arcs.problem, minlength=count) < MAX_ARCS
        split = (arcs.log_error > total[arcs.problem] + np.log(TOLERANCE)) & room[arcs.problem]
        if not split.any():
            break
        parents = Arcs(*(field[split] for field in arcs))
        edges = parents.start[:, None] + parents.length[:, None] * _cuts(parents)
        parts = _measure(polar, parents.problem, edges)
        arcs = Arcs(*(np.append(old[~split], new) for old, new in zip(arcs, parts, strict=True)))

    total = _sum(arcs.log_value, arcs.problem, count)
    errors = (
        np.bincount(arcs.problem, np.exp(np.minimum(log - total[arcs.problem], 700)), count)
        for log in (arcs.log_error, arcs.log_radial_error)
    )
    return (total + np.log(2) * centred, *errors)


def _cuts(arcs: Arcs) -> np.ndarray:
    """Where to split each arc, as fractions: about a sharp summit, or else evenly."""
    even = np.linspace(0, 1, PARTS + 1)
    reach = np.maximum(5.5 * arcs.width, 0.01)[:, None]  # a parabola places a summit only so well
    about = np.clip(
        np.clip(arcs.summit, 0, 1)[:, None] + reach * np.linspace(-1, 1, PARTS - 1), 0, 1
    )
    sharp = (arcs.width < 0.05)[:, None]
    inner = np.where(sharp, about, even[1:-1])
    return np.hstack([np.zeros_like(reach), inner, np.ones_like(reach)])


def _measure(polar: Polar, problem: np.ndarray, edges: np.ndarray) -> Arcs:
    """Integrate over the arcs between each row's edges."""
    length = np.diff(edges, axis=1)
    real = length > 0
    problem = np.broadcast_to(problem[:, None], real.shape)[real]
    start, length = edges[:, :-1][real], length[real]
    angle = start[:, None] + length[:, None] * _NODES
    height, radial = _evaluate(polar, problem, np.stack([np.cos(angle), np.sin(angle)], axis=2))

    with np.errstate(all="ignore"):  # NaN flows through to an unreliable result
        top = height.max(axis=1)
        height = height - top[:, None]
        base = top + np.log(length)
        values = np.exp(height)
        fine = values @ _WEIGHTS
        log_error = np.log(np.abs(fine - values[:, ::2] @ _COARSE))

        slope = np.diff(height, axis=1) / _GAPS
        bend = -2 * np.diff(slope, axis=1) / (_GAPS[:-1] + _GAPS[1:])
        bend = np.hstack([bend[:, :1], bend, bend[:, -1:]])
        bulge = np.maximum(np.maximum(bend[:, :-1], bend[:, 1:]), 0) * _GAPS**2 / 4
        hidden = np.max(np.maximum(height[:, :-1], height[:, 1:]) + bulge, axis=1)
        log_error = np.where(hidden > 1, hidden, log_error)

        rows, best = np.arange(len(top)), np.clip(height.argmax(axis=1), 1, ORDER - 1)
        summit = _NODES[best] + _GAPS[best] / 2 + slope[rows, best] / bend[rows, best]
        width = np.where(np.abs(summit - 0.5) < 0.55, bend[rows, best] ** -0.5, np.nan)
        radial = np.logaddexp.reduce(radial + np.log(_WEIGHTS), axis=1) + np.log(length)
        return Arcs(
            problem, start, length, base + np.log(fine), base + log_error, radial, summit, width
        )


def _sum(logs: np.ndarray, group: np.ndarray, count: int) -> np.ndarray:
    total = np.full(count, -np.inf)
    with np.errstate(invalid="ignore"):
        np.logaddexp.at(total, group, logs)
    return total
