"""The evidence along rays from the origin of the drift's coefficients.

The drift is bilinear in an inner block eta ~ N(mu, I) and an outer block r omega. In the
eigenbasis of the direction's information matrix, eta integrates out at every radius at once:

    log E L = sum_t [(r^2 h_t^2 + 2 r h_t mu_t - r^2 lambda_t mu_t^2) / (1 + r^2 lambda_t)
                     - log(1 + r^2 lambda_t)] / 2.

What remains is smooth in s = log r. Two scans find its peaks, and the trapezoid rule on a sinh map
about each peak integrates it. Rays lie along the last axis.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

NEGLIGIBLE = 18.0  # nats below the peak
GROUP = 8  # eigenvalues that share one logarithm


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


class Nodes(NamedTuple):
    """A quadrature rule for each ray, with the integrand folded into the weights."""

    log_radius: jax.Array  # (nodes, rays)
    share: jax.Array  # (nodes, rays): of the integral
    log_value: jax.Array  # (rays,)
    log_error: jax.Array  # (rays,): log of the absolute error


def log_integrand(rays: Rays, dimension: int, cauchy: bool, s: jax.Array) -> jax.Array:
    """The log integrand in s = log r, (points, rays), with the outer prior unnormalised."""
    r = jnp.exp(s)
    distance = rays.precision[None] * (r - rays.centre[None]) ** 2
    prior = -(dimension + 1) * jnp.log(1 + distance) if cauchy else -distance
    if rays.mean is None:
        terms = [rays.curvature, rays.slope**2]
    else:
        square = rays.slope**2 - rays.curvature * rays.mean**2
        terms = [rays.curvature, square, 2 * rays.slope * rays.mean]

    def add(total: jax.Array, group: list[jax.Array]) -> tuple[jax.Array, None]:
        product = jnp.ones_like(r)
        for curvature, square, *cross in zip(*(term[:, None] for term in group), strict=True):
            factor = 1 + r**2 * curvature
            total += r * (r * square + sum(cross)) / factor
            product *= factor
        return total - jnp.log(product), None

    q = rays.curvature.shape[0]
    if q <= GROUP:
        total, _ = add(prior, terms)
    else:
        padded = [jnp.pad(term, ((0, -q % GROUP), (0, 0))) for term in terms]
        total, _ = lax.scan(add, prior, [term.reshape(-1, GROUP, s.shape[-1]) for term in padded])
    return dimension * s + total / 2


def _range(rays: Rays, dimension: int, cauchy: bool) -> tuple[jax.Array, jax.Array]:
    """Limits on log r, beyond which the integrand only falls and is negligible."""
    mean = jnp.zeros_like(rays.slope) if rays.mean is None else rays.mean
    pull = rays.precision * jnp.abs(rays.centre) + jnp.sum(jnp.abs(rays.slope * mean), axis=0)
    stiffness = rays.precision + jnp.sum(rays.curvature * (1 + mean**2), axis=0)
    low = -jnp.log(pull + jnp.sqrt(stiffness)) - NEGLIGIBLE / dimension
    floor = 1e-30 * jnp.max(rays.curvature, axis=0, keepdims=True) + jnp.finfo(low.dtype).tiny
    curvature = rays.curvature + floor
    if cauchy:
        reach = jnp.sum((rays.slope / curvature) ** 2, axis=0) + 1 / rays.precision
        return low, jnp.log(jnp.minimum(reach, 1e30 / rays.precision)) / 2 + NEGLIGIBLE
    gain = jnp.sum(rays.slope**2 / curvature, axis=0) + 4 * (NEGLIGIBLE + dimension)
    return low, jnp.log(2 * jnp.abs(rays.centre) + jnp.sqrt(gain / rays.precision))


def integrate(
    rays: Rays, dimension: int, cauchy: bool, rule: Rule, offset: jax.Array | float = 0.5
) -> Nodes:
    """Integrate each ray over r > 0.

    Args:
        rays: The integrands.
        dimension: The size of the outer block.
        cauchy: Whether its prior is multivariate Cauchy rather than normal.
        rule: The numbers of points.
        offset: Where nodes sit within their steps. A uniform draw makes the rule unbiased.
    """

    def f(s: jax.Array) -> jax.Array:
        return log_integrand(rays, dimension, cauchy, s)

    low, high = _range(rays, dimension, cauchy)
    index = jnp.arange(rule.points, dtype=low.dtype)[:, None]

    def scan(_: int, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        """Shrink the range to the points that matter, allowing for a peak between two of them."""
        low, high = state[:2]
        step = (high - low) / (rule.points - 1)
        s = low[None] + step[None] * index
        value = f(s)
        before = jnp.concatenate([value[:1], value[:-1]])
        after = jnp.concatenate([value[1:], value[-1:]])
        summit = ((value > before) | (index == 0)) & (value >= after)
        rise = jnp.where(summit, (2 * value - before - after) / 4, -1)
        level = jnp.max(value, axis=0, keepdims=True)
        if rule.peaks > 1:  # a twin of the highest peak may have been sampled as badly
            level -= 4 * jnp.max(jnp.where(value == level, rise, 0), axis=0, keepdims=True)
        matters = value + rise > level - NEGLIGIBLE
        first = jnp.min(jnp.where(matters, s, high[None]), axis=0)
        last = jnp.max(jnp.where(matters, s, low[None]), axis=0)
        return first - step, last + step, s, value, rise

    empty = jnp.zeros((rule.points, low.shape[0]), low.dtype)
    low, high, s, value, rise = lax.fori_loop(0, 2, scan, (low, high, empty, empty, empty))
    spacing = (s[1] - s[0])[None]

    starts: list[jax.Array] = []
    picked = jnp.zeros(s.shape, bool)
    for _ in range(rule.peaks):  # a ray with too few summits repeats its highest point
        height = jnp.where((rise >= 0) & ~picked, value + rise, -jnp.inf)
        best = jnp.max(height, axis=0, keepdims=True)
        chosen = (height == best) & (best > jnp.max(value, axis=0, keepdims=True) - 2 * NEGLIGIBLE)
        start = jnp.max(jnp.where(chosen, s, -jnp.inf), axis=0)
        starts.append(jnp.where(jnp.isfinite(start), start, starts[0]) if starts else start)
        picked |= s == starts[-1][None]

    def climb(_: int, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        """A Newton step from three points, whose spread shrinks to the width of the peak."""
        peak, spread = state[:2]
        below, at, above = jnp.split(f(jnp.concatenate([peak - spread, peak, peak + spread])), 3)
        bend = jnp.maximum((2 * at - below - above) / spread**2, 0.5)
        step = jnp.clip((above - below) / (2 * spread * bend), -spacing / 2, spacing / 2)
        width = lax.rsqrt(bend)
        return peak + step, jnp.minimum(spread, jnp.maximum(width, jnp.abs(step))), width, at

    peak = jnp.stack(starts)
    spread = jnp.broadcast_to(spacing / 2, peak.shape)
    peak, _, width, top = lax.fori_loop(0, 5, climb, (peak, spread, spread, spread))

    # Where the integrand has died within a few widths of a peak, its nodes stop there.
    near = jnp.stack([peak - 8 * width, peak + 8 * width])
    died = f(near.reshape(2 * rule.peaks, -1)).reshape(near.shape) < top[None] - NEGLIGIBLE
    left = jnp.where(died[0], jnp.maximum(near[0], low[None]), low[None])
    right = jnp.where(died[1], jnp.minimum(near[1], high[None]), high[None])

    core = 3 * width
    ends = jnp.arcsinh((jnp.stack([left, right]) - peak[None]) / core[None])
    step = (ends[1] - ends[0]) / rule.nodes
    position = jnp.arange(rule.nodes, dtype=low.dtype)[:, None] + jnp.reshape(offset, (1, -1))
    grown = jnp.exp(ends[0][None] + step[None] * position[:, None])  # (nodes, peaks, rays)
    nodes = peak[None] + core[None] * (grown - 1 / grown) / 2
    weight = (step * core)[None] * (grown + 1 / grown) / 2
    if rule.peaks > 1:  # each place belongs, smoothly, to the rule whose nodes are densest there
        here = nodes[:, :, None]
        inside = (here >= left[None, None]) & (here <= right[None, None])
        density = (core[None, None] ** 2 + (here - peak[None, None]) ** 2) ** -2
        own = (core[None] ** 2 + (nodes - peak[None]) ** 2) ** -2
        weight *= own / jnp.maximum(own, jnp.sum(jnp.where(inside, density, 0), axis=2))
    nodes = nodes.reshape(rule.nodes * rule.peaks, -1)
    heights = f(nodes)
    highest = jnp.max(heights, axis=0, keepdims=True)
    mass = weight.reshape(nodes.shape) * jnp.exp(heights - highest)
    even, odd = jnp.sum(mass.reshape(-1, 2, rule.peaks, mass.shape[1]), axis=(0, 2))
    total = even + odd

    # Halving the step about squares the trapezoid rule's error; the power 1.5 leaves a margin.
    coarse = jnp.abs(even - odd) / total
    covered = jnp.any((s[:, None] >= left[None]) & (s[:, None] <= right[None]), axis=1)
    lost = ~picked & (~covered | (rise > 1))
    missed = jnp.max(jnp.where(lost, value + jnp.maximum(rise, 0), -jnp.inf), axis=0)
    passed = jnp.max(value, axis=0)  # a scan that beat every node means that the climb failed
    missed = jnp.where(passed > highest[0] + 1, jnp.maximum(passed, missed), missed)
    log_value = highest[0] + jnp.log(total)
    log_error = jnp.maximum(log_value + 1.5 * jnp.log(coarse + 1e-7), missed + math.log(2))
    return Nodes(nodes, mass / total[None], log_value, log_error)
