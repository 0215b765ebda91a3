"""The evidence along rays from the origin of the drift's coefficients.

The drift is bilinear in two blocks of coefficients: eta ~ N(mu, I), and r omega for a direction
omega. Given omega, let lambda be the eigenvalues of eta's information and h its score in their
basis. Then eta integrates out at every radius r at once:

    log E L = sum_t [(r^2 h_t^2 + 2 r h_t mu_t - r^2 lambda_t mu_t^2) / (1 + r^2 lambda_t)
                     - log(1 + r^2 lambda_t)] / 2.

What remains is smooth in s = log r. Two scans find its peaks, and the trapezoid rule on a sinh map
about each peak integrates it. Rays lie along the last axis, where they vectorise.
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

from sdebf_jax.kernels.elementary import log

Integrand = Callable[[jax.Array], jax.Array]  # s (..., rays) -> its log, in the same shape

NEGLIGIBLE = 18.0  # nats below the peak
GROUP = 4  # eigenvalues that share one logarithm and one division
NEWTON_STEPS = 5
REACH = 8  # widths of a peak, within which a Gaussian one is negligible


@dataclasses.dataclass(frozen=True)
class Rule:
    """How finely to integrate."""

    points: int  # in each scan
    peaks: int
    nodes: int  # about each peak


CENTRED = Rule(points=24, peaks=1, nodes=40)
OFF_CENTRE = Rule(points=64, peaks=2, nodes=40)  # either block may be the one to give way
FINE = Rule(points=128, peaks=3, nodes=160)


class Rays(NamedTuple):
    """The integrand r^dimension x prior x E L along each ray."""

    curvature: jax.Array  # (T, rays): lambda
    slope: jax.Array  # (T, rays): h
    mean: jax.Array | None  # (T, rays): mu, or None if it and `centre` are zero
    precision: jax.Array  # (rays,): the prior of r omega depends on precision (r - centre)^2
    centre: jax.Array  # (rays,)
    constant: jax.Array  # (rays,): the log of a factor


class RadialIntegral(NamedTuple):
    """The integral along each ray, and the nodes that gave it."""

    log_radius: jax.Array  # (nodes, rays)
    mass: jax.Array  # (nodes, rays): in proportion to each node's share of the integral
    log_value: jax.Array  # (rays,)
    log_error: jax.Array  # (rays,): log of the absolute error
    log_peak: jax.Array  # (rays,): s at the highest peak


class _Scan(NamedTuple):
    """Evenly spaced values of the log integrand."""

    low: jax.Array  # (rays,): the range of s that matters
    high: jax.Array
    top: jax.Array  # (rays,): the highest value
    s: jax.Array  # (points, rays)
    value: jax.Array  # (points, rays)
    rise: jax.Array  # (points, rays): how far a peak might rise above a local maximum; else -1


class _Peaks(NamedTuple):
    place: jax.Array  # (peaks, rays): in s
    width: jax.Array
    left: jax.Array  # where its nodes begin
    right: jax.Array
    picked: jax.Array  # (points, rays): the local maxima of the scan that were climbed


def integrate(
    rays: Rays, dimension: int, cauchy: bool, rule: Rule, offset: jax.Array | float = 0.5
) -> RadialIntegral:
    """Integrate each ray over r > 0.

    Args:
        rays: The integrands.
        dimension: The length of omega.
        cauchy: Whether the prior of r omega is multivariate Cauchy rather than normal.
        rule: The numbers of points.
        offset: Where nodes sit within their steps, a number or (rays,). A uniform draw makes the
            rule unbiased.
    """
    f = functools.partial(_log_integrand, rays, dimension, cauchy)
    scan = _scan(f, *_range(rays, dimension, cauchy), rule)
    return _trapezoid(f, scan, _peaks(f, scan, rule.peaks), rule, offset, rays.constant)


def _log_integrand(rays: Rays, dimension: int, cauchy: bool, s: jax.Array) -> jax.Array:
    """The module's formula at s = log r (..., rays), with the log prior and Jacobian added."""
    r2, row = jnp.exp(2 * s), functools.partial(lax.broadcast_to_rank, rank=s.ndim)
    # Term t is (square_t r^2 + cross_t r) / (1 + lambda_t r^2).
    r, terms, distance = None, [rays.curvature, rays.slope**2], row(rays.precision) * r2
    if rays.mean is not None:
        r, square = jnp.exp(s), rays.slope**2 - rays.curvature * rays.mean**2
        terms = [rays.curvature, square, 2 * rays.slope * rays.mean]
        distance = row(rays.precision) * (r - row(rays.centre)) ** 2
    prior = -(dimension + 1) * log(1 + distance) if cauchy else -distance
    largest = jnp.finfo(s.dtype).max ** 0.9  # beyond this determinant the integrand counts as zero

    def add(value: jax.Array, group: list[jax.Array]) -> tuple[jax.Array, None]:
        """Sum fractions over their common denominator, which is the determinant too."""
        fraction, product = jnp.zeros_like(s), jnp.ones_like(s)
        for curvature, square, *cross in zip(*(map(row, term) for term in group), strict=True):
            factor = 1 + r2 * curvature
            fraction = fraction * factor + sum((r * c for c in cross), r2 * square) * product
            product *= factor
        gain = jnp.where(product < largest, fraction / product - log(product), -jnp.inf)
        return value + gain, None

    if len(rays.curvature) <= GROUP:
        return dimension * s + add(prior, terms)[0] / 2
    room = (0, -len(rays.curvature) % GROUP), (0, 0)  # zero eigenvalues change nothing
    groups = [jnp.pad(term, room).reshape(-1, GROUP, s.shape[-1]) for term in terms]
    return dimension * s + lax.scan(add, prior, groups)[0] / 2


def _range(rays: Rays, dimension: int, cauchy: bool) -> tuple[jax.Array, jax.Array]:
    """Limits on s, beyond which the integrand only falls and is negligible."""
    floor = 1e-30 * rays.curvature.max(0) + jnp.finfo(rays.slope.dtype).tiny
    curvature, mean = rays.curvature + floor[None], 0 if rays.mean is None else rays.mean
    pull = jnp.abs(rays.slope * mean).sum(0) + rays.precision * jnp.abs(rays.centre)
    stiffness = rays.precision + (rays.curvature * (1 + mean**2)).sum(0)
    low = -log(pull + jnp.sqrt(stiffness)) - NEGLIGIBLE / dimension
    if cauchy:
        reach = ((rays.slope / curvature) ** 2).sum(0) + 1 / rays.precision
        return low, log(jnp.minimum(reach, 1e30 / rays.precision)) / 2 + NEGLIGIBLE
    gain = (rays.slope**2 / curvature).sum(0) + 4 * (NEGLIGIBLE + dimension)
    return low, log(2 * jnp.abs(rays.centre) + jnp.sqrt(gain / rays.precision))


def _scan(f: Integrand, low: jax.Array, high: jax.Array, rule: Rule) -> _Scan:
    """Twice shrink the range to the points that matter, allowing for a peak between two of them."""
    index = np.arange(rule.points, dtype=low.dtype)[:, None]

    def shrink(_: int, last: _Scan) -> _Scan:
        step = (last.high - last.low) / (rule.points - 1)
        s = last.low[None] + step[None] * index
        value = f(s)
        before = jnp.concatenate([value[:1], value[:-1]])
        after = jnp.concatenate([value[1:], value[-1:]])
        summit = ((value > before) | (index == 0)) & (value >= after)
        rise = jnp.where(summit, (2 * value - before - after) / 4, -1)
        level = top = value.max(0)
        if rule.peaks > 1:  # a twin of the highest peak may have been sampled as badly
            level -= 4 * jnp.where(value == top[None], rise, 0).max(0)
        matters = value + rise > level[None] - NEGLIGIBLE
        first = jnp.where(matters, s, last.high[None]).min(0)
        final = jnp.where(matters, s, last.low[None]).max(0)
        return _Scan(first - step, final + step, top, s, value, rise)

    empty = jnp.zeros((rule.points, len(low)), low.dtype)
    return lax.fori_loop(0, 2, shrink, _Scan(low, high, low, empty, empty, empty))


def _peaks(f: Integrand, scan: _Scan, count: int) -> _Peaks:
    """Climb from the scan's highest local maxima. A ray with too few repeats its highest."""
    spacing = (scan.s[1] - scan.s[0])[None]
    starts: list[jax.Array] = []
    picked = jnp.zeros(scan.s.shape, bool)
    for _ in range(count):
        height = jnp.where((scan.rise >= 0) & ~picked, scan.value + scan.rise, -jnp.inf)
        best = height.max(0)[None]
        chosen = (height == best) & (best > scan.top[None] - 2 * NEGLIGIBLE)
        start = jnp.where(chosen, scan.s, -jnp.inf).max(0)
        starts.append(jnp.where(jnp.isfinite(start), start, starts[0]) if starts else start)
        picked |= scan.s == starts[-1][None]

    def climb(turn: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        """A Newton step from f at three points, and f at the next three.

        Their spread shrinks to the width of the peak. The last three lie `REACH` widths apart.
        """
        peak, spread, (below, at, above) = state
        bend = jnp.maximum((2 * at - below - above) / spread**2, 0.5)
        step = jnp.clip((above - below) / (2 * spread * bend), -spacing / 2, spacing / 2)
        width = lax.rsqrt(bend)
        spread = jnp.minimum(spread, jnp.maximum(width, jnp.abs(step)))
        peak, spread = peak + step, jnp.where(turn < NEWTON_STEPS, spread, REACH * width)
        return peak, spread, f(peak[None] + np.array([-1.0, 0, 1])[:, None, None] * spread[None])

    peak = jnp.stack(starts)
    flat = peak, jnp.broadcast_to(spacing / 2, peak.shape), jnp.zeros((3, *peak.shape), peak.dtype)
    peak, reach, (below, top, above) = lax.fori_loop(0, NEWTON_STEPS + 1, climb, flat)

    # Where the integrand has died within reach of a peak, its nodes stop there.
    low, high = scan.low[None], scan.high[None]
    left = jnp.where(below < top - NEGLIGIBLE, jnp.maximum(peak - reach, low), low)
    right = jnp.where(above < top - NEGLIGIBLE, jnp.minimum(peak + reach, high), high)
    return _Peaks(peak, reach / REACH, left, right, picked)


def _trapezoid(
    f: Integrand,
    scan: _Scan,
    peaks: _Peaks,
    rule: Rule,
    offset: jax.Array | float,
    constant: jax.Array,
) -> RadialIntegral:
    """The trapezoid rule in t, where s = peak + core sinh(t)."""
    peak, left, right, core = peaks.place, peaks.left, peaks.right, 3 * peaks.width

    def mapped(end: jax.Array) -> jax.Array:
        sinh = (end - peak) / core
        return jnp.sign(sinh) * log(jnp.abs(sinh) + jnp.sqrt(1 + sinh * sinh))

    first, step = mapped(left), (mapped(right) - mapped(left)) / rule.nodes
    position = np.arange(rule.nodes, dtype=peak.dtype)[:, None] + jnp.reshape(offset, (1, -1))
    half = jnp.exp(first[None] + step[None] * position[:, None]) / 2  # (nodes, peaks, rays)
    nodes = peak[None] + core[None] * (half - 0.25 / half)
    weight = (step * core)[None] * (half + 0.25 / half)
    if rule.peaks > 1:  # each place belongs, smoothly, to the rule whose nodes are densest there

        def density(j: int | slice) -> jax.Array:
            centre, size = (lax.broadcast_to_rank(a[j], 3) for a in (peak, core))
            return (size**2 + (nodes - centre) ** 2) ** -2

        inside = (nodes[None] >= left[:, None, None]) & (nodes[None] <= right[:, None, None])
        every = sum(jnp.where(inside[j], density(j), 0) for j in range(rule.peaks))
        weight *= density(slice(None)) / jnp.maximum(density(slice(None)), every)
    heights = f(nodes)
    top = heights.max((0, 1))
    mass = weight * jnp.exp(heights - top[None, None])
    even, odd = (mass[start::2].sum((0, 1)) for start in (0, 1))

    # Halving the step about squares the trapezoid rule's error; the power 1.5 leaves a margin.
    coarse = jnp.abs(even - odd) / (even + odd)
    covered = ((scan.s[None] >= left[:, None]) & (scan.s[None] <= right[:, None])).any(0)
    lost = ~peaks.picked & (~covered | (scan.rise > 1))
    missed = jnp.where(lost, scan.value + jnp.maximum(scan.rise, 0), -jnp.inf).max(0)
    # A scan that beat every node means that the climb failed.
    missed = jnp.where(scan.top > top + 1, jnp.maximum(scan.top, missed), missed)
    log_value = top + log(even + odd)
    log_error = jnp.maximum(log_value + 1.5 * log(coarse + 1e-7), missed + math.log(2))
    nodes, mass = (lax.collapse(values, 0, 2) for values in (nodes, mass))
    return RadialIntegral(nodes, mass, log_value + constant, log_error + constant, peak[0])
