"""The evidence along rays from the origin of the drift's coefficients.

The drift is bilinear in an inner block eta ~ N(mu, I) and an outer block r omega. In the
eigenbasis of the direction's information matrix, eta integrates out at every radius at once:

    log E L = sum_t [(r^2 h_t^2 + 2 r h_t mu_t - r^2 lambda_t mu_t^2) / (1 + r^2 lambda_t)
                     - log(1 + r^2 lambda_t)] / 2.

What remains is smooth in s = log r. Two scans find its peaks, and the trapezoid rule on a sinh map
about each peak integrates it. Rays lie along the last axis.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdebf_jax.kernels.elementary import highest, log, total
from sdebf_jax.kernels.staging import one_function, stage

Integrand = Callable[[jax.Array], jax.Array]
Size = int | jax.Array

NEGLIGIBLE = 18.0  # nats below the peak
GROUP = 4  # eigenvalues that share one logarithm and one division
_LARGEST = 1e280  # determinant, beyond which the integrand counts as zero


@dataclasses.dataclass(frozen=True)
class Rule:
    """How finely to integrate."""

    points: int  # in each scan
    peaks: int
    nodes: int  # about each peak


class Rays(NamedTuple):
    """The integrand r^dimension x prior x E L along each ray."""

    curvature: jax.Array  # (q, rays): lambda
    slope: jax.Array  # (q, rays): h
    mean: jax.Array | None  # (q, rays): mu, or None for zero
    precision: jax.Array  # (rays,): the outer prior depends on precision (r - centre)^2
    centre: jax.Array  # (rays,)
    constant: jax.Array  # (rays,): the log of a factor

    def padded(self) -> "Rays":
        """With eigenvalues that change nothing, up to a whole number of groups."""
        room = (0, -len(self.curvature) % GROUP), (0, 0)
        curvature, slope, mean = jax.tree.map(lambda rows: jnp.pad(rows, room), self[:3])
        return self._replace(curvature=curvature, slope=slope, mean=mean)


class Nodes(NamedTuple):
    """A quadrature rule for each ray, with the integrand folded into the weights."""

    log_radius: jax.Array  # (nodes, rays)
    mass: jax.Array  # (nodes, rays): in proportion to each node's share of the integral
    log_value: jax.Array  # (rays,)
    log_error: jax.Array  # (rays,): log of the absolute error


class _Scan(NamedTuple):
    """Evenly spaced values of the log integrand."""

    low: jax.Array  # (rays,): the range that matters
    high: jax.Array
    top: jax.Array  # (rays,): the highest value
    s: jax.Array  # (points, rays)
    value: jax.Array
    rise: jax.Array  # how far a peak might rise above each summit; -1 elsewhere


class _Peaks(NamedTuple):
    place: jax.Array  # (peaks, rays)
    width: jax.Array
    left: jax.Array  # where its nodes begin
    right: jax.Array
    picked: jax.Array  # (points, rays): the summits of the scan that were climbed


def _log_integrand(rays: Rays, dimension: Size, cauchy: bool, s: jax.Array) -> jax.Array:
    """The log integrand in s = log r, (..., rays), with the outer prior unnormalised."""
    opaque, q = s.ravel()[0] > 0, len(rays.curvature)
    r = stage(opaque, lambda: jnp.exp(s))
    row = functools.partial(lax.broadcast_to_rank, rank=s.ndim)
    distance = row(rays.precision) * (r - row(rays.centre)) ** 2
    prior = -(dimension + 1) * log(1 + distance) if cauchy else -distance
    if rays.mean is None:
        terms = [rays.curvature, rays.slope**2]
    else:
        square = rays.slope**2 - rays.curvature * rays.mean**2
        terms = [rays.curvature, square, 2 * rays.slope * rays.mean]

    def add(value: jax.Array, group: list[jax.Array]) -> tuple[jax.Array, None]:
        """Sum fractions over a common denominator, which is the determinant too."""
        fraction, product = jnp.zeros_like(r), jnp.ones_like(r)
        for curvature, square, *cross in zip(*(map(row, term) for term in group), strict=True):
            factor = 1 + r**2 * curvature
            fraction = fraction * factor + r * (r * square + sum(cross)) * product
            product *= factor
        return value + jnp.where(
            product < _LARGEST, fraction / product - log(product), -jnp.inf
        ), None

    if q <= GROUP:
        return stage(opaque, lambda: dimension * s + add(prior, terms)[0] / 2)
    value, _ = lax.scan(add, prior, [term.reshape(-1, GROUP, s.shape[-1]) for term in terms])
    return dimension * s + value / 2


def _range(rays: Rays, dimension: Size, cauchy: bool) -> tuple[jax.Array, jax.Array]:
    """Limits on log r, beyond which the integrand only falls and is negligible."""
    floor = 1e-30 * highest(rays.curvature) + jnp.finfo(rays.slope.dtype).tiny
    curvature, mean = rays.curvature + floor[None], 0 if rays.mean is None else rays.mean
    pull = 0 if rays.mean is None else total(jnp.abs(rays.slope * mean))
    pull += rays.precision * jnp.abs(rays.centre)
    stiffness = rays.precision + total(rays.curvature * (1 + mean**2))
    low = -log(pull + jnp.sqrt(stiffness)) - NEGLIGIBLE / dimension
    if cauchy:
        reach = total((rays.slope / curvature) ** 2) + 1 / rays.precision
        return low, log(jnp.minimum(reach, 1e30 / rays.precision)) / 2 + NEGLIGIBLE
    gain = total(rays.slope**2 / curvature) + 4 * (NEGLIGIBLE + dimension)
    return low, log(2 * jnp.abs(rays.centre) + jnp.sqrt(gain / rays.precision))


def integrate(
    rays: Rays, dimension: Size, cauchy: bool, rule: Rule, offset: jax.Array | float = 0.5
) -> Nodes:
    """Integrate each ray over r > 0.

    Args:
        rays: The integrands.
        dimension: The size of the outer block.
        cauchy: Whether its prior is multivariate Cauchy rather than normal.
        rule: The numbers of points.
        offset: Where nodes sit within their steps. A uniform draw makes the rule unbiased.
    """
    rays = rays.padded() if len(rays.curvature) > GROUP else rays
    f = functools.partial(_log_integrand, rays, dimension, cauchy)
    # Three native functions, since XLA compiles them side by side.
    scan = one_function(lambda: _scan(f, *_range(rays, dimension, cauchy), rule))
    peaks = one_function(lambda: _peaks(f, scan, rule.peaks))
    return one_function(lambda: _trapezoid(f, scan, peaks, rule, offset, rays.constant))


def _scan(f: Integrand, low: jax.Array, high: jax.Array, rule: Rule) -> _Scan:
    """Twice shrink the range to the points that matter, allowing for a peak between two of them."""
    index = jnp.arange(rule.points, dtype=low.dtype)[:, None]

    def shrink(_: int, last: _Scan) -> _Scan:
        low, high = last[:2]
        step = (high - low) / (rule.points - 1)
        s = low[None] + step[None] * index
        value = f(s)
        before, after = stage(
            s[0, 0] > 0,
            lambda: (
                jnp.concatenate([value[:1], value[:-1]]),
                jnp.concatenate([value[1:], value[-1:]]),
            ),
        )
        summit = ((value > before) | (index == 0)) & (value >= after)
        rise = jnp.where(summit, (2 * value - before - after) / 4, -1)
        level = top = highest(value)
        if rule.peaks > 1:  # a twin of the highest peak may have been sampled as badly
            level -= 4 * highest(jnp.where(value == top[None], rise, 0))
        matters = value + rise > level[None] - NEGLIGIBLE
        first = -highest(jnp.where(matters, -s, -high[None]))
        final = highest(jnp.where(matters, s, low[None]))
        return _Scan(first - step, final + step, top, s, value, rise)

    empty = jnp.zeros((rule.points, len(low)), low.dtype)
    return lax.fori_loop(0, 2, shrink, _Scan(low, high, low, empty, empty, empty))


def _peaks(f: Integrand, scan: _Scan, count: int) -> _Peaks:
    """Climb from the scan's highest summits. A ray with too few repeats its highest."""
    low, high, level, s, value, rise = scan
    spacing = (s[1] - s[0])[None]
    starts: list[jax.Array] = []
    picked = jnp.zeros(s.shape, bool)
    for _ in range(count):
        height = jnp.where((rise >= 0) & ~picked, value + rise, -jnp.inf)
        best = highest(height)[None]
        chosen = (height == best) & (best > level[None] - 2 * NEGLIGIBLE)
        start = highest(jnp.where(chosen, s, -jnp.inf))
        starts.append(jnp.where(jnp.isfinite(start), start, starts[0]) if starts else start)
        picked |= s == starts[-1][None]

    def about(peak: jax.Array, spread: jax.Array) -> jax.Array:
        return f(peak[None] + np.array([-1.0, 0, 1])[:, None, None] * spread[None])

    def climb(_: int, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        """A Newton step from three points, whose spread shrinks to the width of the peak."""
        peak, spread = state[:2]
        below, at, above = about(peak, spread)
        bend = jnp.maximum((2 * at - below - above) / spread**2, 0.5)
        step = jnp.clip((above - below) / (2 * spread * bend), -spacing / 2, spacing / 2)
        width = 1 / jnp.sqrt(bend)
        return peak + step, jnp.minimum(spread, jnp.maximum(width, jnp.abs(step))), width, at

    peak = jnp.stack(starts)
    spread = jnp.broadcast_to(spacing / 2, peak.shape)
    peak, _, width, top = lax.fori_loop(0, 5, climb, (peak, spread, spread, spread))

    # Where the integrand has died within a few widths of a peak, its nodes stop there.
    died = about(peak, 8 * width) < top[None] - NEGLIGIBLE
    left = jnp.where(died[0], jnp.maximum(peak - 8 * width, low[None]), low[None])
    right = jnp.where(died[2], jnp.minimum(peak + 8 * width, high[None]), high[None])
    return _Peaks(peak, width, left, right, picked)


def _trapezoid(
    f: Integrand,
    scan: _Scan,
    peaks: _Peaks,
    rule: Rule,
    offset: jax.Array | float,
    constant: jax.Array,
) -> Nodes:
    (peak, width, left, right, picked), opaque = peaks, peaks.place[0, 0] > 0
    core = 3 * width

    def mapped(end: jax.Array) -> jax.Array:
        t = (end - peak) / core
        return jnp.sign(t) * log(jnp.abs(t) + jnp.sqrt(1 + t * t))

    first, step = stage(opaque, lambda: (mapped(left), (mapped(right) - mapped(left)) / rule.nodes))
    position = jnp.arange(rule.nodes, dtype=peak.dtype)[:, None] + jnp.reshape(offset, (1, -1))
    grown = stage(opaque, lambda: jnp.exp(first[None] + step[None] * position[:, None]))
    nodes = stage(opaque, lambda: peak[None] + core[None] * (grown - 1 / grown) / 2)
    weight = (step * core)[None] * (grown + 1 / grown) / 2  # (nodes, peaks, rays)
    if rule.peaks > 1:  # each place belongs, smoothly, to the rule whose nodes are densest there

        def density(j: int | slice) -> jax.Array:
            centre, size = (lax.broadcast_to_rank(a[j], 3) for a in (peak, core))
            return (size**2 + (nodes - centre) ** 2) ** -2

        inside = (nodes[None] >= left[:, None, None]) & (nodes[None] <= right[:, None, None])
        every = sum(jnp.where(inside[j], density(j), 0) for j in range(rule.peaks))
        weight *= density(slice(None)) / jnp.maximum(density(slice(None)), every)
    heights = f(nodes)
    top = highest(heights).max(axis=0)
    mass = stage(opaque, lambda: weight * jnp.exp(heights - top[None, None]))
    even, odd = total(mass.reshape(-1, 2, *peak.shape)).sum(axis=1)

    # Halving the step about squares the trapezoid rule's error; the power 1.5 leaves a margin.
    coarse = jnp.abs(even - odd) / (even + odd)
    _, _, passed, s, value, rise = scan
    covered = functools.reduce(
        jnp.logical_or, ((s >= a[None]) & (s <= b[None]) for a, b in zip(left, right, strict=True))
    )
    lost = ~picked & (~covered | (rise > 1))
    missed = highest(jnp.where(lost, value + jnp.maximum(rise, 0), -jnp.inf))
    # A scan that beat every node means that the climb failed.
    missed = jnp.where(passed > top + 1, jnp.maximum(passed, missed), missed)
    log_value = top + log(even + odd)
    log_error = jnp.maximum(log_value + 1.5 * log(coarse + 1e-7), missed + math.log(2))
    nodes, mass = (lax.collapse(values, 0, 2) for values in (nodes, mass))
    return Nodes(nodes, mass, log_value + constant, log_error + constant)
