"""A basis drift with a Gaussian or default prior, reduced to an integral over directions.

Write the outer block, in units of its prior, as r W omega with omega on the unit sphere. W makes
the posterior round. The inner block integrates out exactly and r by `kernels.radial`, so

    evidence = integral over the sphere of exp(`Polar.rays`(omega)).
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdebf_jax.inference.estimators.problems import Laws, Problems
from sdebf_jax.kernels import gaussian, radial
from sdebf_jax.kernels.staging import batch_jit, one_function, stage
from sdebf_jax.kernels.statistics import Statistics
from sdebf_jax.model.bases import Basis

CENTRED = radial.Rule(points=24, peaks=1, nodes=40)
OFF_CENTRE = radial.Rule(points=64, peaks=2, nodes=40)  # either block may be the one to give way
FINE = radial.Rule(points=128, peaks=3, nodes=160)


class Arrays(NamedTuple):
    """Problems along the first axis. With shifts, the outer axes end with the constant function."""

    u: np.ndarray  # (problems, T, K)
    V: np.ndarray  # (problems, T, K, T, K)
    inner_mean: np.ndarray  # (problems, T), in prior standard deviations
    outer_mean: np.ndarray  # (problems, K), likewise
    W: np.ndarray  # (problems, K, K), triangular


@dataclasses.dataclass(frozen=True)
class Kind:
    """What fixes the compiled code."""

    cauchy: bool  # the outer prior; shifts then scale with the radius too
    centred: bool  # every prior mean is zero, so opposite rays are equal
    shifts: int
    rule: radial.Rule


class Polar(NamedTuple):
    arrays: Arrays
    kind: Kind
    inner_sd: np.ndarray  # (problems, T): a slot's coefficient is inner_sd x eta
    outer_sd: np.ndarray  # (problems, size, K): the outer block is outer_sd @ (r W omega)

    @property
    def dimension(self) -> int:
        return self.arrays.W.shape[1]

    def take(self, index: np.ndarray | list[int]) -> "Polar":
        arrays = Arrays(*(field[index] for field in self.arrays))
        return Polar(arrays, self.kind, self.inner_sd[index], self.outer_sd[index])

    def refined(self) -> "Polar":
        return self._replace(kind=dataclasses.replace(self.kind, rule=FINE))

    def rays(self, omega: np.ndarray) -> jax.Array:
        """(2, rays): log value and error at `omega` (K, rays), of one problem or of one each."""
        return self._nodes(omega, np.full(omega.shape[1], 0.5))[0]

    def draw_radii(self, omega: np.ndarray, uniforms: np.ndarray) -> jax.Array:
        """(2, rays): an unbiased log value and a radius for each ray."""
        return _choose(*self._nodes(omega, uniforms[0]), uniforms[1])

    def _nodes(self, omega: np.ndarray, offset: np.ndarray) -> tuple[jax.Array, ...]:
        # Two kernels, since models of many sizes share the second, which is slow to compile.
        rays = _padded_rays(self.kind, self._by_ray(), omega)
        return _radial(self.kind.cauchy, self.kind.rule, rays, float(len(omega)), offset)

    def _by_ray(self) -> Arrays:
        return Arrays(*(np.moveaxis(field, 0, -1) for field in self.arrays))


def polar(problems: Problems, laws: Laws | None = None, swap: bool = False) -> Polar:
    """Put problems in polar form.

    Args:
        problems: Of a basis drift.
        laws: Normal laws to use in place of the problems' own.
        swap: Integrate the drift's coefficients exactly, and take directions among the slots.
    """
    placed, (u, V) = problems.summary.placed, problems.statistics()
    assert isinstance(placed, Basis)
    T, S = problems.slots.shape[1], problems.shifts
    laws = laws or problems.marginals()
    sd = laws.widths()
    mean = laws.mean / np.where(sd > 0, sd, 1)
    inner_sd, free = sd[:, :T], (sd[:, T:] > 0).any(axis=0)
    outer_sd = (np.eye(sd.shape[1] - T) * sd[:, None, T:])[:, :, free]
    inner_mean, outer_mean = mean[:, :T], mean[:, T:][:, free]
    inner = problems.columns() * inner_sd[:, :, None]
    outer = problems.outer_map() @ outer_sd
    unit = placed.constant[None]
    if problems.default:
        size = problems.typical_size()
        outer, outer_sd = outer * size[:, None, None], outer_sd * size[:, None, None]
        if S:
            unit = unit * (size * problems.shift_unit())[:, None]
    if swap:  # the default prior is symmetric: either block may carry the heavy tails
        u, V = u.transpose(0, 2, 1), V.transpose(0, 2, 1, 4, 3)
        inner, outer = outer.transpose(0, 2, 1), inner.transpose(0, 2, 1)
        inner_mean, outer_mean = outer_mean, inner_mean

    u, V = in_slots(Statistics(u, V), inner)
    count, slots, _ = u.shape
    moments = np.eye(slots) + inner_mean[:, :, None] * inner_mean[:, None, :]
    moments[:, slots - S :] = moments[:, :, slots - S :] = 0
    values, vectors = np.linalg.eigh(np.einsum("plm,plkmj->pkj", moments, V))
    root = (vectors * np.sqrt(np.maximum(values, 0))[:, None]).transpose(0, 2, 1) @ outer
    identity = np.broadcast_to(np.eye(outer.shape[2]), (count, outer.shape[2], outer.shape[2]))
    W = np.linalg.inv(np.linalg.qr(np.concatenate([root, identity], axis=1), "r"))
    arrays = Arrays(*restrict(Statistics(u, V), outer @ W, unit, S), inner_mean, outer_mean, W)

    centred = not (inner_mean.any() or outer_mean.any())
    kind = Kind(problems.default, centred, S, CENTRED if centred else OFF_CENTRE)
    return Polar(arrays, kind, inner_sd, outer_sd)


def in_slots(stats: Statistics, inner: np.ndarray) -> Statistics:
    """Change each problem's covariate axes to the regressors `inner` (problems, T, q)."""
    (count, q, k), T = stats.u.shape, inner.shape[1]
    half = (inner @ stats.V.reshape(count, q, -1)).reshape(count, T * k, q, k)
    return Statistics(inner @ stats.u, (inner[:, None] @ half).reshape(count, T, k, T, k))


def restrict(
    stats: Statistics, outer: np.ndarray, unit: np.ndarray, shifts: int
) -> tuple[np.ndarray, np.ndarray]:
    """Change from psi to the outer block, and give the last `shifts` slots the constant function.

    Args:
        stats: (problems, T, k) and (problems, T, k, T, k).
        outer: (problems, k, K).
        unit: (problems, k) coefficients of the constant function.
        shifts: If there are any, the outer axes grow by one, for that function.
    """
    count, T, _ = stats.u.shape
    maps = np.zeros((count, T, outer.shape[1], outer.shape[2] + bool(shifts)))
    maps[:, : T - shifts, :, : outer.shape[2]] = outer[:, None]
    if shifts:
        maps[:, T - shifts :, :, -1] = unit[:, None]
    turned = maps.transpose(0, 1, 3, 2)
    half = (turned @ stats.V.reshape(*stats.u.shape, -1)).reshape(
        count, T * maps.shape[3], *stats.u.shape[1:]
    )
    V = (turned @ half.transpose(0, 2, 3, 1)).reshape(*turned.shape[:3], *turned.shape[1:3])
    return (turned @ stats.u[..., None])[..., 0], V


def along_rays(kind: Kind, arrays: Arrays, omega: jax.Array) -> radial.Rays:
    """The integrand along each direction of `omega` (K, rays).

    Problems lie along the last axis of `arrays`: one for all rays, or one for each.
    """
    K, opaque = len(omega), omega[0, 0] > 0
    u, V, mean, outer_mean, W = map(jnp.asarray, arrays)

    def dot(left: jax.Array, right: jax.Array) -> jax.Array:
        """Over the last axis but one. Written out, so that it vectorises over the rays."""
        terms = (
            left[..., k, :] * lax.broadcast_to_rank(row, left.ndim - 1)
            for k, row in enumerate(right)
        )
        return functools.reduce(jnp.add, terms)

    def prior() -> tuple[jax.Array, ...]:
        precision = dot(heading, heading)
        centre = dot(outer_mean, heading) / precision
        miss = outer_mean - heading * centre[None]
        log_volume = jnp.sum(jnp.log(jnp.abs(jnp.diagonal(W))), axis=1)
        return precision, centre, log_volume - dot(miss, miss) / 2

    heading = stage(opaque, lambda: dot(W, omega))
    precision, centre, constant = stage(opaque, prior)
    if kind.shifts:
        length = jnp.sqrt(precision) if kind.cauchy else jnp.ones_like(precision)
        omega = jnp.concatenate([omega, length[None]])
    a = stage(opaque, lambda: dot(u, omega))
    A = jnp.zeros((len(a), *a.shape))
    A = lax.fori_loop(0, len(omega), lambda k, A: A + omega[k, None, None] * dot(V[:, k], omega), A)
    mean = jnp.broadcast_to(mean, a.shape)
    if kind.cauchy:
        constant += math.lgamma((K + 1) / 2) - (K + 1) / 2 * math.log(math.pi)
    else:
        constant -= K / 2 * math.log(2 * math.pi)
        if kind.shifts:
            gained, a, A = gaussian.integrate_out(a, A, mean, kind.shifts)
            constant, mean = constant + gained, mean[: len(a)]
    curvature, turned = gaussian.diagonalise(A, jnp.stack([a] if kind.centred else [a, mean], 1))
    means = None if kind.centred else turned[:, 1]
    return radial.Rays(curvature, turned[:, 0], means, precision, centre, constant)


@batch_jit(0)
def _padded_rays(kind: Kind, arrays: Arrays, omega: jax.Array) -> radial.Rays:
    return one_function(lambda: along_rays(kind, arrays, omega).padded())


@batch_jit(0, 1)
def _radial(
    cauchy: bool, rule: radial.Rule, rays: radial.Rays, dimension: jax.Array, offset: jax.Array
) -> tuple[jax.Array, ...]:
    nodes = radial.integrate(rays, dimension, cauchy, rule, offset)
    return jnp.stack([nodes.log_value, nodes.log_error]), nodes.log_radius, nodes.mass


@batch_jit()
def _choose(logs: jax.Array, log_radius: jax.Array, mass: jax.Array, level: jax.Array) -> jax.Array:
    below = lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros_like(level), mass)[1]
    chosen = jnp.argmax(below > level[None] * below[-1:], axis=0)
    return jnp.stack([logs[0], jnp.exp(jnp.take_along_axis(log_radius, chosen[None], axis=0)[0])])
