"""Any drift with any prior, as a likelihood in the prior's coordinates z. Samplers work on this.

The rows of z are the inner slots, the outer block and, under the default prior, the drift's size.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jax.tree_util import Partial

from sdebf_jax.inference.estimators.coordinates import Coordinates
from sdebf_jax.inference.estimators.polar import in_slots, restrict
from sdebf_jax.inference.estimators.problems import Problems
from sdebf_jax.kernels import gaussian, table
from sdebf_jax.kernels.staging import batch_jit
from sdebf_jax.kernels.statistics import Statistics, bilinear_log_likelihood
from sdebf_jax.model.bases import Basis

BATCH = 512
UNROLLED = 16
_STATIC = {"static": True}


class Quadratic(NamedTuple):
    """The log likelihood a.eta - eta'A eta / 2 of an inner block with coefficients unit x eta."""

    a: jax.Array  # (T, points)
    A: jax.Array  # (T, T, points)
    unit: jax.Array  # (T, points)
    outer: jax.Array  # (size, points)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Target:
    """One problem. Points lie along the last axis."""

    coordinates: Coordinates
    project: Partial  # the outer block -> a and A of the slots' coefficients
    small: Statistics | None  # the statistics, where summing them term by term is faster
    free: np.ndarray  # which rows of z matter
    sizes: np.ndarray | None  # the default prior's scales for the drift and for a shift
    slots: int = dataclasses.field(metadata=_STATIC)
    shifts: int = dataclasses.field(metadata=_STATIC)
    spherical: bool = dataclasses.field(metadata=_STATIC)  # the default prior of a basis drift
    collapsed: bool = dataclasses.field(metadata=_STATIC)  # the inner block is integrated out

    @property
    def dimension(self) -> int:
        return int(self.free.sum())

    def quadratic(self, theta: jax.Array) -> Quadratic:
        """The likelihood of the inner block, given the other coefficients."""
        outer = theta[self.slots :]
        if self.sizes is None:
            a, A = self.project(outer)
            sd = self.coordinates.laws.sd[: self.slots, None]
            unit = jnp.broadcast_to(sd if self.collapsed else 1, a.shape)
        else:
            outer, last = outer[:-1], outer[-1]
            a, A = self.project(outer)
            # The size of the drift is Cauchy: a ratio of normals, or a quantile of one.
            norm = jnp.sqrt(A[0, 0])
            size = norm / jnp.abs(last) if self.spherical else 1 / jnp.tan(jnp.pi / 2 * ndtr(-last))
            multiplier = jnp.where(norm > 0, self.sizes[0] * size / norm, 0)
            is_shift = np.arange(self.slots)[:, None] >= self.slots - self.shifts
            unit = jnp.where(is_shift, self.sizes[1] * size[None], multiplier[None])
        return Quadratic(a * unit, A * unit[:, None] * unit[None, :], unit, outer)

    def log_likelihood(self, z: jax.Array) -> jax.Array:
        """Zero likelihood where the drift is undefined on the data."""
        theta = self.coordinates.coefficients(z)
        if self.small is not None:
            eta, outer = theta[: self.slots], theta[self.slots :]
            if self.sizes is not None:
                outer = outer[:-1] * (self.sizes[0] / jnp.abs(outer[-1:]))
            return bilinear_log_likelihood(self.small, eta, outer)
        a, A, _, _ = self.quadratic(theta)
        if self.collapsed:
            value = gaussian.integrate_out(a, A, self.inner_mean()[:, None], self.slots)[0]
        else:
            eta = theta[: self.slots]
            value = jnp.sum(eta * (a - jnp.sum(A * eta[None], axis=1) / 2), axis=0)
        return jnp.where(jnp.isfinite(value), value, -jnp.inf)

    def inner_mean(self) -> jax.Array:
        """The prior mean of eta, when collapsed."""
        mean, sd = (field[: self.slots] for field in self.coordinates.laws[:2])
        return mean / jnp.where(sd > 0, sd, 1)

    def embed(self, points: np.ndarray) -> np.ndarray:
        """z (rows, points) from `points` (points, dimension)."""
        z = np.zeros((len(self.free), len(points)))
        z[self.free] = points.T
        return z

    def log_posterior(self, points: np.ndarray) -> np.ndarray:
        """Prior times likelihood at `points` (points, dimension), for use on the host."""
        return in_batches(functools.partial(_log_posterior, self), self.embed(points))


def target(problem: Problems, collapse: bool = True, order: int = table.ORDER) -> Target:
    """The target of the only problem.

    Args:
        problem: One problem.
        collapse: Integrate out the inner block, if its prior is Gaussian.
        order: Moments of a non-linear drift's table to use.
    """
    summary, placed = problem.summary, problem.summary.placed
    T, S = problem.slots.shape[1], problem.shifts
    columns = problem.columns()
    if isinstance(placed, Basis):
        size, stats = summary.drift.size, problem.statistics()
        u, V = restrict(in_slots(stats, columns), problem.outer_map(), placed.constant[None], S)
        project = Partial(_project_basis, Statistics(u[0], V[0]))  # type: ignore[arg-type]
    else:
        size = len(placed.origin) if problem.default else summary.drift.size
        moments = jax.tree.map(lambda field: field[problem.data[0]], summary.statistics)
        u, V = table.node_weights(moments, order)
        u, V = u @ columns[0].T, columns[0] @ V @ columns[0].T
        b = placed.standard if problem.default else placed.b
        weights = (
            u[:, : T - S].T.copy(),
            u[:, T - S :].sum(axis=0),
            np.moveaxis(V[:, : T - S], 0, -1).copy(),
            V[:, T - S :, T - S :].sum(0),
        )
        project = Partial(_project_curve, b, table.nodes(placed.grid).ravel(), *weights)

    coordinates = Coordinates.of(problem, T + size + problem.default)
    laws = coordinates.laws
    collapsed = bool(collapse and problem.gaussian(inner_only=True)[0])
    free = laws.sd > 0
    free[:T] &= (problem.slots[0] >= 0) & (not collapsed)
    if collapsed:
        laws.sd[:T] = laws.widths()[:T]
    sizes = None
    if problem.default:
        shift = problem.shift_unit()[0] if S else 0.0
        sizes = problem.typical_size()[0] * np.array([1.0, shift])
    spherical = isinstance(placed, Basis) and size > 0
    unrolled = spherical and not (collapsed or S) and T * size <= UNROLLED
    small = project.args[0] if unrolled else None
    return Target(coordinates, project, small, free, sizes, T, S, spherical, collapsed)


def in_batches(kernel: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    """Apply a kernel along the last axis, `BATCH` points at a time, so that it compiles once."""
    count = arrays[0].shape[-1]
    batches = (np.minimum(np.arange(s, s + BATCH), count - 1) for s in range(0, count, BATCH))
    results = [kernel(*(array[..., rows] for array in arrays)) for rows in batches]
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1)[..., :count], *results)


@batch_jit()
def _log_posterior(target: Target, z: jax.Array) -> jax.Array:
    return target.log_likelihood(z) + target.coordinates.log_prior(z, jnp.asarray(target.free))


def _project_basis(stats: Statistics, beta: jax.Array) -> tuple[jax.Array, jax.Array]:
    if stats.u.shape[1] > beta.shape[0]:
        beta = jnp.concatenate([beta, jnp.ones((1, beta.shape[1]), beta.dtype)])
    return gaussian.project(stats, beta)


def _project_curve(
    b: Partial,
    nodes: jax.Array,
    u: jax.Array,
    shift_u: jax.Array,
    V: jax.Array,
    shift_V: jax.Array,
    beta: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Sum over a table's nodes: `u` (M, nodes) and `V` (M, T, nodes) for the M multipliers."""
    M, points = len(u), beta.shape[1]
    values = jax.vmap(lambda node: jax.vmap(b, (None, 1))(node, beta))(nodes)
    values = jnp.where(V[0, 0, :, None] == 0, 0, values)  # b may be undefined where no data are
    cross = jnp.tensordot(V[:, M:], values, 1)
    constant_u, constant_V = (jnp.repeat(x[..., None], points, -1) for x in (shift_u, shift_V))
    top = jnp.concatenate([jnp.tensordot(V[:, :M], values**2, 1), cross], axis=1)
    bottom = jnp.concatenate([cross.swapaxes(0, 1), constant_V], axis=1)
    return jnp.concatenate([u @ values, constant_u]), jnp.concatenate([top, bottom])
