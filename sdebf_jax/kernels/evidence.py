"""The evidence of the paper's model by quadrature, under `jit`, `vmap` and `grad`."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import logsumexp

from sdebf_jax.kernels import gaussian, quadrature, radial
from sdebf_jax.kernels.interfaces import Estimator, LogEvidence, Quadratic, Status
from sdebf_jax.kernels.likelihoods import Bilinear
from sdebf_jax.kernels.polar import (
    MAX_DIRECTIONS,
    Polar,
    ScaledNormal,
    outer_size,
    polar,
    posterior_draw,
    swaps,
)
from sdebf_jax.kernels.quadrature import SphereIntegral
from sdebf_jax.kernels.statistics import Statistics
from sdebf_jax.runtime import on_cpu

TOLERANCE = 1e-3  # nats
RADIAL_TOLERANCE = 2e-4  # above it, the radial rule is replaced by the fine one
ROUNDING = 2 * gaussian.RIDGE  # units in the last place of the terms of a log evidence
CPU_BATCH, WIDEST_BATCH = 16, 1024  # evidences at a time, on a CPU and on an accelerator


class Integral(NamedTuple):
    """A quadrature, and the size in nats of the terms that were rounded to give it."""

    sphere: SphereIntegral
    magnitude: jax.Array

    def error(self, eps: Any) -> jax.Array:
        """The whole error, for statistics of this relative precision."""
        rounding = ROUNDING * eps * self.magnitude
        return self.sphere.angular_error + self.sphere.radial_error + rounding


def log_evidence(stats: Statistics, mean: Any = 0.0, sd: Any = 1.0) -> LogEvidence:
    """The log evidence of the drift (xi . g) (beta . psi) under independent normal priors.

    One block of coefficients integrates out exactly, and the other by adaptive quadrature. In
    float64 the result is within 0.001 nats from n = 1 to 1e8. Derivatives in all three arguments
    are posterior means, such as E[xi (x) beta] for `u`, taken on the quadrature's own nodes.

    Args:
        stats: `u` (q, k) and `V` (q, k, q, k) of one data set, with k or q at most 2.
        mean: The prior mean: one number, or a pair for xi and beta, each a number or a vector.
        sd: The prior standard deviation, likewise. Zero fixes a coefficient.

    Returns:
        `value`, `error` and `status`, which is 0 if the error is within 0.001. The error includes
        rounding, which grows as V nears singularity. In float32 it passes that limit once the
        value is about 100.

    Raises:
        ValueError: If the shapes are wrong, or both blocks have more than two coefficients.

    >>> stats = Statistics(jnp.ones((1, 1)), jnp.ones((1, 1, 1, 1)))
    >>> found = log_evidence(stats, mean=(1.0, 0.0), sd=(0.001, 1.0))
    >>> round(float(found.value), 3), int(found.status)
    (-0.097, 0)
    """
    u, V = map(jnp.asarray, stats)
    if u.ndim != 2 or V.shape != 2 * u.shape or not 0 < min(u.shape) <= MAX_DIRECTIONS:
        raise ValueError(
            f"u must have shape (q, k), with k or q at most {MAX_DIRECTIONS}, and V shape "
            f"(q, k, q, k), not {u.shape} and {V.shape}. Use vmap for a batch, and sb.evidence for "
            "larger models."
        )
    known = (not isinstance(leaf, jax.Array) and not np.any(leaf) for leaf in jax.tree.leaves(mean))
    means, sds = _each_coefficient(mean, u.shape, "mean"), _each_coefficient(sd, u.shape, "sd")
    return _log_evidence(u, V, means, sds, all(known))


@functools.partial(jax.jit, static_argnums=4)
def _log_evidence(
    u: jax.Array, V: jax.Array, mean: jax.Array, sd: jax.Array, centred: bool
) -> LogEvidence:
    likelihood = Bilinear.of(Statistics(u.astype(float), V.astype(float)))
    prior = ScaledNormal.independent(mean, jnp.where(sd < 0, jnp.nan, sd), u.shape[1], centred)
    dtype = jnp.result_type(u, V, 1.0)
    eps = float(jnp.finfo(dtype).eps)
    value, error = _with_posterior_derivatives(eps, likelihood, prior, mean, sd)
    finite = jnp.isfinite(value) & jnp.isfinite(error)
    status = jnp.where(error <= TOLERANCE, Status.OK.value, Status.INACCURATE.value)
    status = jnp.where(finite, status, Status.NOT_FINITE.value)
    value, error = value.astype(dtype), jnp.where(finite, error, jnp.inf).astype(dtype)
    ess = jnp.full_like(value, jnp.nan)
    return LogEvidence(value, error, ess, status, jnp.full_like(status, Estimator.QUADRATURE.value))


def by_rule(likelihood: Bilinear, prior: ScaledNormal, fine: bool = False) -> Integral:
    """The integral by the usual radial rule, or by the fine one."""
    form = polar(likelihood, prior, fine)
    sphere = quadrature.integrate(form)
    # With nearly collinear regressors, the terms of w'Vw exceed it at a typical w = xi (x) beta.
    one_sd = jnp.ones_like(form.inner_mean)
    xi, shifts, beta, _ = posterior_draw(form, prior, swaps(likelihood), sphere.peak, one_sd)
    terms = jnp.sum(jnp.einsum("lklk->lk", likelihood.V) * jnp.outer(xi, beta) ** 2)
    terms += jnp.sum(jnp.diagonal(likelihood.shift_V) * shifts**2)
    return Integral(sphere, jnp.maximum(terms / 2, abs(sphere.log_value)))


@jax.custom_batching.custom_vmap
def by_quadrature(likelihood: Bilinear, prior: ScaledNormal) -> Integral:
    """The integral by the usual radial rule, or by the fine one where that falls short."""
    first = by_rule(likelihood, prior)
    rough = first.sphere.radial_error > RADIAL_TOLERANCE
    return lax.cond(rough, lambda: by_rule(likelihood, prior, fine=True), lambda: first)


@by_quadrature.def_vmap
def _in_a_batch(size: int, batched: list, *problem: Any) -> tuple[Integral, Integral]:
    """A few at a time, in bounded memory. Plain `vmap` would give every one the fine rule too."""

    def take(rows: Any) -> list:
        def some(varies: bool, field: jax.Array) -> jax.Array:
            return field[rows] if varies else lax.broadcast(field, jnp.shape(rows))

        return jax.tree.map(some, batched, list(problem))

    def refine(state: tuple[Integral, jax.Array]) -> tuple[Integral, jax.Array]:
        found, rough = state
        likelihood, prior = take(j := rough.argmax())
        fine = by_rule(likelihood, prior, fine=True)
        return jax.tree.map(lambda a, b: a.at[j].set(b), found, fine), rough.at[j].set(False)

    width = min(size, CPU_BATCH if on_cpu() else WIDEST_BATCH)
    rows = np.minimum(np.arange(size + -size % width), size - 1).reshape(-1, width)
    found = lax.map(lambda some: jax.vmap(by_rule)(*take(some)), rows)
    found = jax.tree.map(lambda field: lax.collapse(field, 0, 2)[:size], found)
    rough = found.sphere.radial_error > RADIAL_TOLERANCE
    found, _ = lax.while_loop(lambda state: state[1].any(), refine, (found, rough))
    return found, jax.tree.map(lambda _: True, found)


def applies(likelihood: Any, prior: Any) -> ScaledNormal | None:
    """The prior in the form that `by_quadrature` takes, if it can serve these two."""
    if not (isinstance(likelihood, Bilinear) and hasattr(prior, "scaled_normal")):
        return None
    return (
        prior.scaled_normal() if 0 < outer_size(*likelihood.cross.shape) <= MAX_DIRECTIONS else None
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_posterior_derivatives(
    eps: float, likelihood: Bilinear, prior: ScaledNormal, mean: jax.Array, sd: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The log evidence and its error. `prior` is N(mean, sd^2), and gets no derivative itself."""
    found = by_quadrature(likelihood, prior)
    return found.sphere.log_value, found.error(eps)


@_with_posterior_derivatives.defjvp
def _on_fixed_nodes(eps: float, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """Hold the outer block's nodes still, and differentiate the integrand at them."""
    likelihood, prior, _, _ = lax.stop_gradient(primals)
    found = by_quadrature(likelihood, prior)
    form = dataclasses.replace(polar(likelihood, prior), rule=radial.FINE)
    outer, log_mass = _posterior_nodes(form, found.sphere)
    swapped, M = swaps(likelihood), len(likelihood.u)
    outer *= prior.sd[:, None] if swapped else jnp.diagonal(prior.root)[:, None]

    def log_evidence(likelihood: Bilinear, mean: jax.Array, sd: jax.Array) -> jax.Array:
        stats = likelihood.u, likelihood.V
        means, sds = jnp.split(mean, [M]), jnp.split(sd, [M])  # inner block first
        if swapped:
            stats = likelihood.u.T, likelihood.V.transpose(1, 0, 3, 2)
            means, sds = means[::-1], sds[::-1]

        def height(point: jax.Array) -> jax.Array:
            # A fixed coefficient moves with its mean, and has no density.
            free = sds[1] > 0
            spread = jnp.where(free, sds[1], 1)
            moved = jnp.where(free, point, point + means[1] - lax.stop_gradient(means[1]))
            given = Quadratic(*gaussian.project(Statistics(*stats), moved))
            log_prior = -(((point - means[1]) / spread) ** 2) / 2 - jnp.log(spread)
            inner = gaussian.log_mean_likelihood(given, means[0], sds[0])
            return inner + jnp.sum(jnp.where(free, log_prior, 0))

        heights = jax.vmap(height, 1)(outer)
        return found.sphere.log_value + logsumexp(log_mass + (heights - lax.stop_gradient(heights)))

    at, along = ((likelihood, mean, sd) for likelihood, _, mean, sd in (primals, tangents))
    value, slope = jax.jvp(log_evidence, at, along)
    error = found.error(eps)
    return (value, error), (slope, jnp.zeros_like(error))


def _posterior_nodes(form: Polar, found: SphereIntegral) -> tuple[jax.Array, jax.Array]:
    """The outer block at each node, in prior sds, as (K, nodes); and their log probabilities."""
    rays = form.along(found.omega)
    share = rays.mass / rays.mass.sum(axis=0, keepdims=True)
    log_mass = jnp.log(share) + (rays.log_value + found.log_weight)[None]
    heading = jnp.matmul(form.W, found.omega, precision="highest")
    outer = (heading[:, None] * jnp.exp(rays.log_radius)[None]).reshape(form.dimension, -1)
    log_mass = jnp.nan_to_num(log_mass.ravel(), nan=-jnp.inf, neginf=-jnp.inf)
    if form.centred and form.dimension == 2:  # the arcs cover half the circle
        outer, log_mass = jnp.hstack([outer, -outer]), jnp.tile(log_mass, 2)
    return jnp.where(log_mass[None] > -jnp.inf, outer, 0), log_mass - logsumexp(log_mass)


def _each_coefficient(given: Any, shape: tuple[int, ...], name: str) -> jax.Array:
    """(q + k,): one value for each of xi and then of beta."""
    parts = given if isinstance(given, tuple | list) else (given, given)
    if len(parts) != 2 or any(
        jnp.shape(jnp.asarray(part)) not in [(), (size,)]
        for part, size in zip(parts, shape, strict=True)
    ):
        raise ValueError(
            f"{name} must be one number, or a pair for xi and beta whose members are numbers or "
            f"have lengths {shape[0]} and {shape[1]}."
        )
    each = (jnp.asarray(part, float) for part in parts)
    return jnp.concatenate([jnp.broadcast_to(a, n) for a, n in zip(each, shape, strict=True)])
