"""Importance sampling of the direction omega of a `Polar` form, whose other integrals are exact.

A prior that is not normal is replaced by one that is, and each draw is then weighted by the ratio
of the two, summed along the ridge (c xi, beta / c). That stays efficient however thin the ridge.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp

from sdebf_jax.inference.estimators import importance
from sdebf_jax.inference.estimators.about_modes import prior_points
from sdebf_jax.inference.estimators.mixture import Mixture
from sdebf_jax.inference.estimators.modes import find_modes
from sdebf_jax.inference.estimators.results import Sample
from sdebf_jax.kernels import polar, radial
from sdebf_jax.kernels._cpu import batch_jit
from sdebf_jax.kernels.interfaces import Params
from sdebf_jax.kernels.likelihoods import Bilinear
from sdebf_jax.kernels.polar import Polar, ScaledNormal
from sdebf_jax.kernels.priors import Independent, Laws, centre_and_spread
from sdebf_jax.runtime import in_batches, jax_key

STARTS = 8
UNIFORM_CANDIDATES, PRIOR_CANDIDATES = 384, 128
STRIDES = np.sqrt([2, 5]) / 2  # irrational, so that successive draws' radii spread evenly
RIDGE = np.outer([1, -1], np.exp(0.35 * np.arange(-20, 21))).ravel()  # values of c
WIDENING = 1.2  # of a normal law that stands in for another
NEARLY_CENTRED = 0.2  # sds from zero

_polar = batch_jit(static_argnums=2)(polar.polar)


def sample_direction(
    likelihood: Bilinear, prior: ScaledNormal, rng: np.random.Generator, goal: float, most: int
) -> Sample:
    """Estimate the evidence alone. The points kept are the radial rule's relative errors."""
    for fine in (False, True):
        form = _polar(likelihood, prior, fine)

        def labelled(omega: np.ndarray, form: Polar = form) -> tuple[np.ndarray, np.ndarray]:
            value, log_error = _both_signs(form, omega)
            return value, np.exp(np.minimum(log_error - value, 50))

        sample = importance.integrate(labelled, _proposal(form, rng), rng, goal, most)
        radial_error = float(sample.weights @ sample.points)
        if not radial_error > goal / 2:
            break
    return sample.amended(error=np.hypot(sample.evidence.error, radial_error))


def sample_coefficients(
    likelihood: Bilinear, prior: Any, rng: np.random.Generator, goal: float, most: int, least: int
) -> Sample:
    """Estimate the evidence, keeping draws of (xi, shifts, beta), shape (draws, M + S + k).

    The prior either has a `scaled_normal` form, or is `Independent`.
    """
    normal, reweight = prior.scaled_normal(), None
    (M, k), S = likelihood.u.shape, len(likelihood.shift_u)
    if normal is None:
        stand_in = _stand_in(prior)
        normal = stand_in.scaled_normal()
        powers = np.repeat([1, 0, -1], [M, S, k])  # of c, along the ridge
        pinned = ((prior.laws.sd == 0) & (prior.laws.mean != 0) & (powers != 0)).any()
        ridge = np.ones(1) if pinned else RIDGE
        reweight = functools.partial(_along_ridge, prior, stand_in, powers, ridge)
    form = _polar(likelihood, normal, False)
    if reweight is not None:  # the laws are those of the coefficients as the user knows them
        normal = stand_in.scaled_normal(mixed=False)
    coefficients = functools.partial(_coefficients, form, normal, polar.swaps(likelihood))

    def labelled(omega: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count, signed = len(omega), np.concatenate([omega, -omega]).T
        uniforms = (rng.random((2, 1)) + STRIDES[:, None] * np.arange(2 * count)) % 1
        value, radius = in_batches(functools.partial(_draw_radii, form), signed, uniforms)
        both = np.logaddexp(value[:count], value[count:])
        chosen = np.arange(count) + count * (np.log(rng.random(count)) > value[:count] - both)
        normals = rng.standard_normal((len(form.inner_mean), count))
        theta = in_batches(coefficients, radius[chosen] * signed[:, chosen], normals)
        if reweight is None:
            return both, theta.T
        log_ratio, moved = in_batches(reweight, theta, rng.random(count))
        return both + log_ratio, moved.T

    mixture = _proposal(form, rng)
    if reweight is not None:
        mixture = importance.adapt(lambda omega: labelled(omega)[0], mixture, rng)
    sample = importance.integrate(labelled, mixture, rng, goal, most, least)
    return sample._replace(params=lambda theta, _: Params(*np.split(theta.T, [M, M + S])))


def _both_signs(form: Polar, omega: np.ndarray) -> np.ndarray:
    """(2, count): the log integral and log error along the axes `omega` (count, K)."""

    def one_way(omega: np.ndarray) -> np.ndarray:
        def logs(omega: np.ndarray) -> tuple[jax.Array, jax.Array]:
            rays = _along(form, omega, np.full(omega.shape[1], 0.5))
            return rays.log_value, rays.log_error

        return np.array(in_batches(logs, omega.T))

    if form.centred:
        return one_way(omega) + np.log(2)
    return np.logaddexp(*np.split(one_way(np.concatenate([omega, -omega])), 2, axis=1))


def _proposal(form: Polar, rng: np.random.Generator) -> Mixture:
    """A mixture on the axes through the origin, adapted to the posterior of omega."""
    K = form.dimension
    if K == 1:
        one = np.ones(1)
        return Mixture(one, np.zeros((1, 0)), np.zeros((1, 0, 0)), one, np.ones((1, 1, 1)))

    def height(points: np.ndarray) -> np.ndarray:
        """Of the direction, with a well in the length so that modes are points."""
        length = np.linalg.norm(points, axis=1)
        return _both_signs(form, points / length[:, None])[0] - 8 * np.log(length) ** 2

    outer = np.asarray(form.outer_mean) + rng.standard_normal((PRIOR_CANDIDATES, K))
    from_prior = np.linalg.solve(form.W, outer.T).T
    candidates = np.vstack([rng.standard_normal((UNIFORM_CANDIDATES, K)), from_prior])
    candidates /= np.linalg.norm(candidates, axis=1, keepdims=True)
    heights, neighbouring = height(candidates), 0.9 if K < 4 else 0.7  # a cosine
    # The best candidates, but only one from each neighbourhood, and the best that the prior offers.
    starts = [UNIFORM_CANDIDATES + heights[UNIFORM_CANDIDATES:].argmax()]
    for _ in range(STARTS - 1):
        starts.append(heights.argmax())
        heights[np.abs(candidates @ candidates[starts[-1]]) > neighbouring] = -np.inf
    mixture = Mixture.about(find_modes(height, candidates[starts], antipodal=True), axes=True)
    return importance.adapt(lambda omega: _both_signs(form, omega)[0], mixture, rng)


def _stand_in(true: Independent) -> Independent:
    """Normal laws that cover the true ones."""
    theta = _thetas(true, prior_points(true, jax_key(0)))
    centre, spread = centre_and_spread(np.asarray(theta)[true.not_normal])
    mean, sd = np.array(true.laws.mean), np.array(true.laws.sd)
    # An exactly symmetric stand-in lets opposite rays share their work.
    mean[true.not_normal] = np.where(np.abs(centre) < NEARLY_CENTRED * spread, 0, centre)
    sd[true.not_normal] = WIDENING * spread
    laws = Laws(mean, sd, np.full(len(sd), -np.inf), np.full(len(sd), np.inf))
    return Independent(laws, true.mixing, true.sizes, centred=not mean.any())


def _along(form: Polar, omega: np.ndarray, offset: np.ndarray) -> radial.RadialIntegral:
    """`form.along` in two kernels: models of many sizes share the second, which compiles slowly."""
    return _radial(_padded_rays(form, omega), float(len(omega)), form.cauchy, form.rule, offset)


def _draw_radii(form: Polar, omega: np.ndarray, uniforms: np.ndarray) -> tuple[jax.Array, ...]:
    """Each ray's unbiased log integral, and a draw of its radius, from uniforms (2, rays)."""
    rays = _along(form, omega, uniforms[0])
    return rays.log_value, _quantile(rays.log_radius, rays.mass, uniforms[1])


_radial = batch_jit(static_argnums=(2, 3))(radial.integrate)
_thetas = jax.jit(jax.vmap(Independent.theta, (None, 1), 1))


@batch_jit()
def _padded_rays(form: Polar, omega: jax.Array) -> radial.Rays:
    def padded(rows: jax.Array) -> jax.Array:
        return jnp.pad(rows, ((0, -len(rows) % radial.GROUP), (0, 0))) if rows.ndim == 2 else rows

    return jax.tree.map(padded, form.rays(omega))


@jax.jit
def _quantile(log_radius: jax.Array, mass: jax.Array, level: jax.Array) -> jax.Array:
    below = jax.lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros_like(level), mass)[1]
    chosen = jnp.argmax(below > level[None] * below[-1:], axis=0)
    return jnp.exp(jnp.take_along_axis(log_radius, chosen[None], axis=0)[0])


@functools.partial(jax.jit, static_argnums=2)
def _coefficients(
    form: Polar, prior: ScaledNormal, swapped: bool, points: jax.Array, normals: jax.Array
) -> jax.Array:
    """(M + S + k, count): draws given `points` = r omega."""
    draw = functools.partial(polar.posterior_draw, form, prior, swapped)
    params = jax.vmap(draw, 1, 1)(points, normals)
    return jnp.concatenate([params.xi, params.shifts, params.beta])


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, None, None, None, 1, 0), out_axes=-1)
def _along_ridge(
    true: Independent,
    stand_in: Independent,
    powers: jax.Array,
    ridge: jax.Array,
    theta: jax.Array,
    uniform: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The log ratio of the priors' masses on theta's ridge, and a draw from the true one's.

    That draw is returned in the coefficients that the likelihood takes.
    """
    stretch = ridge[None, :] ** powers[:, None]
    log_jacobian = jnp.sum(jnp.where(true.free[:, None], jnp.log(jnp.abs(stretch)), 0), axis=0)
    wanted, drawn = (
        jax.vmap(prior.log_prob, 1)(stretch * theta[:, None]) + log_jacobian
        for prior in (true, stand_in)
    )
    total = logsumexp(wanted)
    chosen = jnp.argmax(jnp.cumsum(jnp.exp(wanted - total)) > uniform)
    params = true.split(stretch[:, chosen] * theta)
    return total - logsumexp(drawn), jnp.concatenate([params.xi, params.shifts, params.beta])
