"""Adaptive quadrature over directions, for drifts of one or two coefficients.

The circle is cut into arcs, each with a Clenshaw-Curtis rule. The worst arc is split while its
error, or a peak that could hide between its nodes, matters.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial.chebyshev import chebvander

from sdebf_jax.inference.estimators.polar import FINE, Arrays, Kind, Polar, along_rays
from sdebf_jax.kernels import radial
from sdebf_jax.kernels.staging import batch_jit, one_function, stage
from sdebf_jax.runtime import bucket, concurrently, on_cpu

TOLERANCE = 1e-4  # for each arc, relative to the whole integral
RADIAL_TOLERANCE = 2e-4
MAX_SPLITS = 128
ORDER, PARTS = 15, 4  # 64 rays for each split, which fill vector registers


def _clenshaw_curtis(order: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on [0, 1]."""
    angles, degrees = np.pi * np.arange(order + 1) / order, np.arange(order + 1)
    moments = np.zeros(order + 1)
    moments[::2] = 1 / (1 - degrees[::2] ** 2)
    return (1 - np.cos(angles)) / 2, np.linalg.solve(np.cos(np.outer(degrees, angles)), moments)


_NODES, _WEIGHTS = _clenshaw_curtis(ORDER)
# A rule of half the order, applied to the polynomial through those nodes.
_COARSE = np.linalg.solve(
    chebvander(2 * _NODES - 1, ORDER).T,
    np.dot(_clenshaw_curtis(8)[1], chebvander(2 * _clenshaw_curtis(8)[0] - 1, ORDER)),
)
_GAPS = np.diff(_NODES)


class Arcs(NamedTuple):
    """Logarithms are of contributions to the integral."""

    log_value: jax.Array
    log_error: jax.Array
    log_radial_error: jax.Array
    start: jax.Array
    length: jax.Array
    summit: jax.Array  # of a parabola through the highest nodes, as a fraction of the arc
    width: jax.Array  # likewise; NaN where there is no summit


def quadrature(polar: Polar) -> tuple[np.ndarray, np.ndarray]:
    """The log evidence of each problem, and its error."""
    value, error, radial_error = _points(polar) if polar.dimension == 1 else _circles(polar)
    error = error + radial_error
    rough = np.flatnonzero(~(radial_error <= RADIAL_TOLERANCE))
    if len(rough) and polar.kind.rule != FINE:
        value[rough], error[rough] = quadrature(polar.take(rough).refined())
    return value, error


def _in_batches(kernel: Callable[[Arrays, int], jax.Array], polar: Polar, size: int) -> np.ndarray:
    """Join `kernel(arrays, count)` along axis 1, where `count` problems are padded to `size`."""
    total = len(polar.inner_sd)

    def batch(start: int) -> jax.Array:
        rows = np.arange(start, start + size)
        arrays = Arrays(*(field.take(rows, axis=0, mode="clip") for field in polar.arrays))
        return kernel(arrays, min(size, total - start))

    starts = range(0, total, size)
    results = [batch(0)] if len(starts) == 1 else list(concurrently(batch, starts))
    return np.concatenate(results, axis=1)[:, :total]


def _width(polar: Polar, cached: int) -> int:
    """Problems to a call. An accelerator takes them all at once, within its memory."""
    count, slots = polar.inner_sd.shape
    if on_cpu():
        return cached
    return bucket(count, 16, 1024 if slots <= 6 and polar.kind.rule != FINE else 64)


def _points(polar: Polar) -> tuple[np.ndarray, ...]:
    """In one dimension the sphere is the two signs."""
    count, size = len(polar.inner_sd), _width(polar, 64)
    signs, twice = np.resize([1.0, -1.0], (1, size)), polar.take(np.arange(2 * count) // 2)
    rays = _in_batches(lambda arrays, _: polar._replace(arrays=arrays).rays(signs), twice, size)
    with np.errstate(invalid="ignore"):
        value, log_error = np.logaddexp.reduce(rays.reshape(2, count, 2), axis=2)
        return value, np.zeros(count), np.exp(np.minimum(log_error - value, 700))


def _circles(polar: Polar) -> np.ndarray:
    kernel = functools.partial(_integrate, polar.kind)
    return _in_batches(kernel, polar, _width(polar, 16))


@batch_jit(0)
def _integrate(kind: Kind, arrays: Arrays, count: jax.Array) -> jax.Array:
    """(3, problems): the log integral and its two errors, for the first `count` at least."""
    if not on_cpu():
        return jax.vmap(functools.partial(_circle, kind), out_axes=1)(arrays)

    def add(j: jax.Array, results: jax.Array) -> jax.Array:
        result = _circle(kind, Arrays(*(field[j] for field in arrays)))
        return lax.dynamic_update_index_in_dim(results, result, j, 1)

    return lax.fori_loop(0, count, add, jnp.zeros((3, len(arrays.u))))


def _circle(kind: Kind, problem: Arrays) -> jax.Array:
    first, room = one_function(lambda: _first_edges(problem, kind.centred)), PARTS * MAX_SPLITS
    given = len(first) // PARTS

    def unfinished(state: tuple[jax.Array, ...]) -> jax.Array:
        turn, table, worst, totals = state
        rough = Arcs(*table[:, worst]).log_error > totals[0] + np.log(TOLERANCE)
        return (turn < given) | (rough & (turn < MAX_SPLITS))

    def split(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        turn, table, worst, _ = state

        def choose() -> tuple[jax.Array, jax.Array]:
            edges = lax.dynamic_slice_in_dim(first, PARTS * turn, PARTS + 1)
            edges = jnp.where(turn < given, edges, _cuts(Arcs(*table[:, worst])))
            angle = (edges[:-1, None] + jnp.diff(edges)[:, None] * _NODES[None]).ravel()
            return edges, jnp.stack([jnp.cos(angle), jnp.sin(angle)])

        def record() -> tuple[jax.Array, ...]:
            parts = jnp.stack(_measure(turn, edges, nodes.log_value, nodes.log_error))
            gone, spare = jnp.full((len(table), 1), -jnp.inf), room - 1
            new = lax.dynamic_update_slice_in_dim(
                table, gone, jnp.where(turn < given, spare, worst), 1
            )
            new = lax.dynamic_update_slice_in_dim(new, parts, PARTS * turn, 1)
            return turn + 1, new, *_survey(new, PARTS * (turn + 1))

        edges, omega = one_function(choose)
        rays = one_function(
            lambda: along_rays(kind, Arrays(*(a[..., None] for a in problem)), omega)
        )
        nodes = radial.integrate(rays, 2, kind.cauchy, kind.rule)
        return one_function(record)

    start = 0, jnp.zeros((len(Arcs._fields), room)), 0, jnp.zeros(3)
    value, *errors = lax.while_loop(unfinished, split, start)[3]  # type: ignore[arg-type]
    relative = (jnp.exp(jnp.minimum(error - value, 700)) for error in errors)
    return jnp.stack([value + np.log(2) * kind.centred, *relative])


def _survey(table: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The arc with the largest error, and the logs of the sums of the values and both errors."""

    def look(j: jax.Array, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        arc, (worst, totals) = Arcs(*table[:, j]), found
        worse = arc.log_error > Arcs(*table[:, worst]).log_error
        return jnp.where(worse, j, worst), jnp.logaddexp(totals, table[:3, j])

    return lax.fori_loop(0, count, look, (0, jnp.full(3, -jnp.inf)))


def _first_edges(problem: Arrays, centred: bool) -> jax.Array:
    """Eighths of the circle, or of its half if opposite rays are equal.

    A narrow prior is a spike, which an arc finds only if it ends there. So edges lie along the
    prior's longest axis, and the nearest other edge moves to the prior's mean.
    """
    (a, b), (_, d) = problem.W
    along = jnp.arctan2(-2 * a * b, b * b + d * d - a * a) / 2
    eighths = jnp.arange(PARTS + 1.0 if centred else 2 * PARTS + 1.0)
    if not centred:
        mean = problem.outer_mean
        towards = jnp.arctan2(mean[1] / d, (mean[0] - b * mean[1] / d) / a)
        towards = (towards - along) / (np.pi / 4) % 8
        nearest = jnp.where(towards < 4, 0, 4) + jnp.clip(jnp.round(towards % 4), 1, 3)
        eighths = jnp.where(eighths == nearest, towards, eighths)
    return along + np.pi / 4 * eighths


def _cuts(arc: Arcs) -> jax.Array:
    """Where to split an arc: about a sharp summit, or else evenly."""
    even = np.linspace(0, 1, PARTS + 1)
    reach = jnp.maximum(5.5 * arc.width, 0.01)  # a parabola places a summit only so well
    about = jnp.clip(jnp.clip(arc.summit, 0, 1) + reach * (even - 0.5) / (0.5 - even[1]), 0, 1)
    sharp = (arc.width < 0.05) & (even % 1 > 0)
    return arc.start + arc.length * jnp.where(sharp, about, even)


def _measure(turn: jax.Array, edges: jax.Array, height: jax.Array, slack: jax.Array) -> Arcs:
    """The arcs between the edges, from their rays. NaN flows through to an unreliable result."""
    start, length = edges[:-1], jnp.diff(edges)
    height, slack = height.reshape(PARTS, -1), slack.reshape(PARTS, -1)
    top, worst = stage(turn, lambda: (height.max(axis=1), slack.max(axis=1)))
    height, slack = stage(turn, lambda: (height - top[:, None], jnp.exp(slack - worst[:, None])))
    values, gaps = stage(turn, lambda: jnp.exp(height)), _GAPS[None]
    fine, coarse, slack = (
        jnp.sum(a * weights[None], axis=1)
        for a, weights in [(values, _WEIGHTS), (values, _COARSE), (slack, _WEIGHTS)]
    )

    slope = stage(turn, lambda: jnp.diff(height, axis=1) / gaps)
    bend = -2 * jnp.diff(slope, axis=1) / (gaps[:, :-1] + gaps[:, 1:])
    bend = stage(turn, lambda: jnp.hstack([bend[:, :1], bend, bend[:, -1:]]))
    bulge = jnp.maximum(jnp.maximum(bend[:, :-1], bend[:, 1:]), 0) * gaps**2 / 4
    hidden = jnp.max(jnp.maximum(height[:, :-1], height[:, 1:]) + bulge, axis=1)
    log_error = jnp.where(hidden > 1, hidden, jnp.log(jnp.abs(fine - coarse)))

    rows, best = np.arange(PARTS), jnp.clip(height.argmax(axis=1), 1, ORDER - 1)
    summit = jnp.asarray(_NODES[:-1] + _GAPS / 2)[best] + slope[rows, best] / bend[rows, best]
    width = jnp.where(jnp.abs(summit - 0.5) < 0.55, lax.rsqrt(bend[rows, best]), jnp.nan)
    logs = top + jnp.log(fine), top + log_error, worst + jnp.log(slack)
    value, error, radial_error = (each + jnp.log(length) for each in logs)
    return Arcs(value, error, radial_error, start, length, summit, width)
