"""Adaptive quadrature over the directions of a `Polar` form in one or two dimensions.

The circle is cut into arcs, each with a Clenshaw-Curtis rule. The worst arc is split while its
error, or a peak that could hide between its nodes, matters.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import logsumexp
from numpy.polynomial.chebyshev import chebvander

from sdebf_jax.kernels.polar import Polar

ARC_TOLERANCE = 1e-4  # of each arc's error, relative to the whole integral
MAX_SPLITS = 128
ORDER, PARTS = 15, 4  # 64 rays for each split, which fill vector registers
HEAVIEST = 32  # arcs whose directions stand for the posterior
REACH = 5.5  # widths on either side of a peak, within which it gets arcs of its own
SHARP = 0.05  # the width, as a share of its arc, of a peak that gets arcs of its own


def _clenshaw_curtis(order: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on [0, 1]."""
    angles, degrees = np.pi * np.arange(order + 1) / order, np.arange(order + 1)
    moments = np.zeros(order + 1)
    moments[::2] = 1 / (1 - degrees[::2] ** 2)
    return (1 - np.cos(angles)) / 2, np.linalg.solve(np.cos(np.outer(degrees, angles)), moments)


_NODES, _WEIGHTS = _clenshaw_curtis(ORDER)
# Two rules of lower order, applied to the polynomial through those nodes. One may agree by chance.
_COARSE = np.linalg.solve(
    chebvander(2 * _NODES - 1, ORDER).T,
    np.transpose([w @ chebvander(2 * x - 1, ORDER) for x, w in map(_clenshaw_curtis, (8, 10))]),
).T
_GAPS = np.diff(_NODES)


class SphereIntegral(NamedTuple):
    """The log evidence, and the rule that gave it."""

    log_value: jax.Array
    angular_error: jax.Array  # relative
    radial_error: jax.Array  # relative
    omega: jax.Array  # (K, rays): the directions that matter
    log_weight: jax.Array  # (rays,): their weights in the rule, up to a constant
    peak: jax.Array  # (K,): r omega, where the integrand is about highest


class _Arcs(NamedTuple):
    """Each field has shape (arcs,). Logarithms are of contributions to the integral."""

    log_value: jax.Array
    log_error: jax.Array
    log_radial_error: jax.Array
    start: jax.Array
    length: jax.Array
    summit: jax.Array  # of a parabola through the highest nodes, as a fraction of the arc
    width: jax.Array  # likewise; NaN where there is no summit
    angle: jax.Array  # of the highest node
    log_radius: jax.Array  # of the peak along that direction


def integrate(form: Polar) -> SphereIntegral:
    """Integrate over the sphere. NaN flows through to the errors."""
    if form.dimension == 1:
        signs = jnp.array([[1.0, -1.0]])
        rays = form.along(signs)
        value = logsumexp(rays.log_value)
        radial_error = _relative(logsumexp(rays.log_error), value)
        peak = (signs * jnp.exp(rays.log_peak)[None])[:, rays.log_value.argmax()]
        return SphereIntegral(value, 0 * value, radial_error, signs, jnp.zeros(2), peak)

    arcs, (value, log_error, log_radial_error) = _adapted_arcs(form)
    heaviest = lax.top_k(arcs.log_value, HEAVIEST)[1]
    used = arcs.log_value[heaviest] > -jnp.inf
    start, length = (jnp.where(used, field[heaviest], 0) for field in (arcs.start, arcs.length))
    best = arcs.log_value.argmax()  # `heaviest` costs a sort, which only derivatives need
    angle, radius = arcs.angle[best], jnp.exp(arcs.log_radius[best])
    return SphereIntegral(
        log_value=value + np.log(2) if form.centred else value,
        angular_error=_relative(log_error, value),
        radial_error=_relative(log_radial_error, value),
        omega=_directions(start, length),
        log_weight=jnp.log(length[:, None] * _WEIGHTS[None]).ravel(),
        peak=radius * jnp.stack([jnp.cos(angle), jnp.sin(angle)]),
    )


def _relative(log_error: jax.Array, log_value: jax.Array) -> jax.Array:
    return jnp.exp(jnp.minimum(log_error - log_value, 80))


def _directions(start: jax.Array, length: jax.Array) -> jax.Array:
    """(2, arcs x nodes): unit vectors at the nodes of each arc."""
    angle = (start[:, None] + length[:, None] * _NODES[None]).ravel()
    return jnp.stack([jnp.cos(angle), jnp.sin(angle)])


def _adapted_arcs(form: Polar) -> tuple[_Arcs, jax.Array]:
    """The arcs, and the logs of the sums of their values, errors and radial errors.

    Each turn measures `PARTS` arcs: first those that cover the circle, then the parts of the worst.
    The arcs are columns of one table, in which -inf marks those that are not in use.
    """
    first, room = _first_edges(form), PARTS * MAX_SPLITS
    covering = len(first) // PARTS

    def unfinished(state: tuple) -> jax.Array:
        turn, table, worst, (log_value, _, _) = state
        rough = _Arcs(*table[:, worst]).log_error > log_value + np.log(ARC_TOLERANCE)
        return (turn < covering) | (rough & (turn < MAX_SPLITS))

    def split(state: tuple) -> tuple:
        turn, table, worst, _ = state
        worst = jnp.where(turn < covering, room - 1, worst)
        edges = lax.dynamic_slice_in_dim(first, PARTS * turn, PARTS + 1)
        edges = jnp.where(turn < covering, edges, _cuts(_Arcs(*table[:, worst])))
        parts = jnp.stack(_measure(form, edges[:-1], jnp.diff(edges)))
        table = lax.dynamic_update_slice_in_dim(table, empty[:, :1], worst, 1)
        table = lax.dynamic_update_slice_in_dim(table, parts, PARTS * turn, 1)
        arcs = _Arcs(*table)
        logs = jnp.stack([arcs.log_value, arcs.log_error, arcs.log_radial_error])
        return turn + 1, table, jnp.argmax(arcs.log_error), logsumexp(logs, axis=1)

    empty = jnp.full((len(_Arcs._fields), room), -jnp.inf, first.dtype)
    _, table, _, totals = lax.while_loop(unfinished, split, (0, empty, 0, empty[:3, 0]))
    return _Arcs(*table), totals


def _first_edges(form: Polar) -> jax.Array:
    """Eighths of the circle, or of its half if opposite rays are equal.

    A narrow prior is a spike, which an arc finds only if it ends there. So an edge lies along the
    prior's longest axis. Others move to the prior's mean, or for a centred prior to a sharp peak.
    """
    (a, b), (_, d) = form.W
    along = jnp.arctan2(-2 * a * b, b * b + d * d - a * a) / 2
    if form.centred:
        summit, width = _lone_peak(form)
        reach = jnp.maximum(REACH * width, 0.01)
        about = jnp.stack([0, reach, 2 * reach, (along - summit + reach) % np.pi, np.pi])
        even = along + np.linspace(0, np.pi, PARTS + 1)
        return jnp.where(width < SHARP * np.pi, summit - reach + jnp.sort(about), even)
    mean, eighths = form.outer_mean, jnp.arange(2 * PARTS + 1.0)
    towards = jnp.arctan2(mean[1] / d, (mean[0] - b * mean[1] / d) / a)
    towards = (towards - along) / (np.pi / 4) % 8
    nearest = jnp.where(towards < 4, 0, 4) + jnp.clip(jnp.round(towards % 4), 1, 3)
    return along + np.pi / 4 * jnp.where(eighths == nearest, towards, eighths)


def _lone_peak(form: Polar) -> tuple[jax.Array, jax.Array]:
    """The angle and width of the peak of `form.roughly`. The width is NaN if there are several."""
    step = np.pi / (PARTS * len(_NODES))
    angle = step * np.arange(-1, PARTS * len(_NODES) + 1)
    height = form.roughly(jnp.asarray([np.cos(angle), np.sin(angle)], form.W.dtype))
    rise, fall = height[1:-1] - height[:-2], height[1:-1] - height[2:]
    peak, bend = (rise > 0) & (fall >= 0), rise + fall
    place = angle[1:-1] + step / 2 * (rise - fall) / bend
    width = jnp.where(peak.sum() == 1, step * lax.rsqrt(bend.sum(where=peak)), jnp.nan)
    return place.sum(where=peak), width


def _cuts(arc: _Arcs) -> jax.Array:
    """(PARTS + 1,): where to split one arc, about a sharp summit or else evenly."""
    even = np.linspace(0, 1, PARTS + 1)
    reach = jnp.maximum(REACH * arc.width, 0.01)  # a parabola places a summit only so well
    about = jnp.clip(jnp.clip(arc.summit, 0, 1) + reach * (even - 0.5) / (0.5 - even[1]), 0, 1)
    sharp = (arc.width < SHARP) & (even % 1 > 0)
    return arc.start + arc.length * jnp.where(sharp, about, even)


def _measure(form: Polar, start: jax.Array, length: jax.Array) -> _Arcs:
    """Integrate over each of `PARTS` arcs, and look for a peak that its nodes would miss."""
    rays = form.along(_directions(start, length))
    height, slack = rays.log_value.reshape(PARTS, -1), rays.log_error.reshape(PARTS, -1)
    top = height.max(axis=1)
    height, gaps = height - top[:, None], _GAPS[None]
    sums = jnp.sum(jnp.exp(height)[None] * np.vstack([_WEIGHTS, _COARSE])[:, None], axis=2)

    slope = jnp.diff(height, axis=1) / gaps
    bend = -2 * jnp.diff(slope, axis=1) / (gaps[:, :-1] + gaps[:, 1:])
    bend = jnp.hstack([bend[:, :1], bend, bend[:, -1:]])
    # How far a parabola through two nodes, with twice the bend seen there, rises above the higher.
    most = jnp.maximum(bend[:, :-1], bend[:, 1:])
    spare = most * gaps - jnp.abs(slope)
    bulge = jnp.where(spare > 0, spare**2 / (4 * most), 0)
    hidden = jnp.max(jnp.maximum(height[:, :-1], height[:, 1:]) + bulge, axis=1)
    log_error = jnp.where(hidden > 1, hidden, jnp.log(jnp.abs(sums[1:] - sums[:1]).max(0)))

    rows, best = np.arange(PARTS), jnp.clip(height.argmax(axis=1), 1, ORDER - 1)
    summit = jnp.asarray(_NODES[:-1] + _GAPS / 2)[best] + slope[rows, best] / bend[rows, best]
    width = jnp.where(jnp.abs(summit - 0.5) < 0.55, lax.rsqrt(bend[rows, best]), jnp.nan)
    logs = (
        top + jnp.log(sums[0]),
        top + log_error,
        logsumexp(slack + np.log(_WEIGHTS)[None], axis=1),
    )
    value, error, radial_error = (each + jnp.log(length) for each in logs)
    peak = start + length * jnp.asarray(_NODES)[best], rays.log_peak.reshape(PARTS, -1)[rows, best]
    return _Arcs(value, error, radial_error, start, length, summit, width, *peak)
