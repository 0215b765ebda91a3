"""A bilinear likelihood under a normal or Cauchy prior, as an integral over directions.

The drift is bilinear in xi and beta. Call one the inner block and the other the outer block, each
in units of its prior. Write the outer block as r W omega, with omega on the unit sphere and W
chosen to make the posterior round. The inner block and the shifts integrate out exactly, and r by
`radial`, so

    evidence = integral over the sphere of exp(`Polar.along`(omega).log_value).
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sdebf_jax.kernels import gaussian, radial
from sdebf_jax.kernels.interfaces import Params
from sdebf_jax.kernels.likelihoods import Bilinear

FIXED_SD = 1e-7  # as a share of the value
MAX_DIRECTIONS = 2  # the longest omega that quadrature takes
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScaledNormal:
    """A prior with (xi, shifts) = sd * eta and beta = root @ y, where eta ~ N(linear_mean, I).

    Either y ~ N(beta_mean, I), or y is standard multivariate Cauchy and |y| multiplies the shifts.
    """

    sd: Any  # (M + S,)
    linear_mean: Any  # (M + S,)
    root: Any  # (k, k)
    beta_mean: Any  # (k,)
    cauchy: bool = dataclasses.field(metadata=_STATIC)
    centred: bool = dataclasses.field(metadata=_STATIC)  # all means are zero

    @classmethod
    def independent(cls, mean: Any, sd: Any, k: int, centred: bool) -> "ScaledNormal":
        """From the means and sds (..., M + S + k) of independent normals, in NumPy or JAX.

        A fixed coefficient, whose sd is zero, gets one that is too small to matter.
        """
        xp, T = sd.__array_namespace__(), sd.shape[-1] - k
        sd = xp.maximum(sd, FIXED_SD * abs(mean))
        mean = mean / xp.where(sd > 0, sd, 1)
        root = xp.eye(k).reshape(*[1] * (sd.ndim - 1), k, k) * sd[..., None, T:]
        return cls(sd[..., :T], mean[..., :T], root, mean[..., T:], False, centred)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Polar:
    """One evidence in polar form, with T inner coefficients (shifts last) and K outer ones."""

    likelihood: Bilinear  # of the inner block and r omega
    inner_mean: Any  # (T,)
    outer_mean: Any  # (K,)
    W: Any  # (K, K), upper triangular
    cauchy: bool = dataclasses.field(metadata=_STATIC)
    centred: bool = dataclasses.field(metadata=_STATIC)  # so opposite rays are equal
    rule: radial.Rule = dataclasses.field(metadata=_STATIC)

    @property
    def dimension(self) -> int:
        return self.W.shape[-1]

    def along(self, omega: jax.Array) -> radial.RadialIntegral:
        """The integral along each direction of `omega` (K, rays)."""
        return radial.integrate(self.rays(omega), self.dimension, self.cauchy, self.rule)

    def roughly(self, omega: jax.Array) -> jax.Array:
        """(rays,): log E L where the outer block has length 1, which is cheap beside `along`."""
        length = jnp.linalg.norm(_product("kj,jr->kr", self.W, omega), axis=0, keepdims=True)
        a, A, _ = jax.vmap(self.likelihood.quadratic, 1, -1)(omega / length)
        return gaussian.integrate_out(a, A, self.inner_mean[:, None], len(a))[0]

    def rays(self, omega: jax.Array) -> radial.Rays:
        """The integrand along each direction of `omega` (K, rays)."""
        K, S = self.dimension, len(self.likelihood.shift_u)
        heading = jnp.matmul(self.W, omega, precision="highest")
        precision = jnp.sum(heading**2, axis=0)
        centre = jnp.sum(self.outer_mean[:, None] * heading, axis=0) / precision
        miss = self.outer_mean[:, None] - heading * centre[None]
        constant = jnp.sum(jnp.log(jnp.diagonal(self.W))) - jnp.sum(miss**2, axis=0) / 2

        a, A, _ = jax.vmap(self.likelihood.quadratic, 1, -1)(omega)
        mean = jnp.broadcast_to(self.inner_mean[:, None], a.shape)
        if self.cauchy:
            constant += math.lgamma((K + 1) / 2) - (K + 1) / 2 * math.log(math.pi)
            if S:  # the shifts grow with r |W omega|, as the rest of the drift does with r
                unit = jnp.ones_like(a).at[-S:].set(jnp.sqrt(precision)[None])
                a, A = a * unit, A * unit[:, None] * unit[None, :]
        else:
            constant -= K / 2 * math.log(2 * math.pi)
            if S:
                gained, a, A = gaussian.integrate_out(a, A, mean, S)
                constant, mean = constant + gained, mean[: len(a)]
        vectors = jnp.stack([a] if self.centred else [a, mean], axis=1)
        curvature, turned = gaussian.diagonalise(A, vectors)
        means = None if self.centred else turned[:, 1]
        return radial.Rays(curvature, turned[:, 0], means, precision, centre, constant)


def outer_size(M: int, k: int, S: int) -> int:
    """The length of omega for M multipliers, k drift coefficients and S shifts.

    Beta is the outer block, unless it is too long to be one and xi is shorter.
    """
    return M if k > max(M, MAX_DIRECTIONS) and not S else k


def swaps(likelihood: Bilinear) -> bool:
    """Whether xi is the outer block."""
    return outer_size(*likelihood.cross.shape) != likelihood.u.shape[1]


def polar(likelihood: Bilinear, prior: ScaledNormal, fine: bool = False) -> Polar:
    """The polar form of an evidence. With `fine`, the radial rule is the slow and careful one."""
    M = len(likelihood.u)
    inner, shift_sd, outer = jnp.diag(prior.sd[:M]), prior.sd[M:], prior.root
    inner_mean, outer_mean = prior.linear_mean, prior.beta_mean
    if swaps(likelihood):  # a Cauchy prior is a ratio of normals, so either block may carry it
        u, V = likelihood.u.T, likelihood.V.transpose(1, 0, 3, 2)
        likelihood = likelihood._replace(u=u, V=V, cross=likelihood.cross.swapaxes(0, 1))
        inner, outer, inner_mean, outer_mean = outer, inner, outer_mean, inner_mean

    # The information on the outer block, averaged over the prior of the inner one.
    typical = _product("lt,t->l", inner, inner_mean[: len(inner)])
    moments = _product("lt,mt->lm", inner, inner) + typical[:, None] * typical[None, :]
    W = _whitening(_product("lm,lkmj->kj", moments, likelihood.V), outer)
    change = jnp.kron(inner, _product("kj,ji->ki", outer, W))  # of the products xi_l beta_k
    size, shape = len(change), (len(inner), len(outer))
    half = _product("ab,ac->bc", change, likelihood.V.reshape(size, size))
    cross = _product("ab,as->bs", change, likelihood.cross.reshape(size, len(shift_sd)))
    likelihood = Bilinear(
        u=_product("ab,a->b", change, likelihood.u.ravel()).reshape(shape),
        V=_product("bc,cd->bd", half, change).reshape(2 * shape),
        shift_u=likelihood.shift_u * shift_sd,
        cross=(cross * shift_sd[None]).reshape(*shape, len(shift_sd)),
        shift_V=likelihood.shift_V * shift_sd[:, None] * shift_sd[None, :],
    )
    rule = radial.FINE if fine else radial.CENTRED if prior.centred else radial.OFF_CENTRE
    return Polar(likelihood, inner_mean, outer_mean, W, prior.cauchy, prior.centred, rule)


def posterior_draw(
    form: Polar, prior: ScaledNormal, swapped: bool, point: jax.Array, normal: jax.Array
) -> Params:
    """A draw of all coefficients given `point` = r omega (K,), from standard normals (T,)."""
    outer, S = _product("kj,j->k", form.W, point), len(form.likelihood.shift_u)
    shift_sd = jnp.full(S, jnp.linalg.norm(outer) if form.cauchy else 1.0)
    sd = jnp.concatenate([jnp.ones(len(normal) - S), shift_sd])
    inner = gaussian.posterior_draw(form.likelihood.quadratic(point), form.inner_mean, sd, normal)
    eta, y = (outer, inner) if swapped else (inner, outer)
    xi, shifts = jnp.split(prior.sd * eta, [len(eta) - S])
    return Params(xi, shifts, _product("kj,j->k", prior.root, y))


def _whitening(information: jax.Array, root: jax.Array) -> jax.Array:
    """A triangular W with W'(I + root' information root)W = I, by Gram-Schmidt.

    That product is never formed: with states far from zero it is singular to rounding.
    """
    size = len(root)

    def orthogonalise(j: jax.Array, W: jax.Array) -> jax.Array:
        mapped = _product("kj,ji->ki", root, W)
        seen = _product("k,kj,ji->i", mapped[:, j], information, mapped)
        overlap = seen + _product("k,ki->i", W[:, j], W)
        square = jnp.maximum(overlap[j], jnp.sum(W[:, j] ** 2))
        later = jnp.where(jnp.arange(size) > j, overlap / square, 0)
        return (W - W[:, j, None] * later[None, :]).at[:, j].multiply(lax.rsqrt(square))

    return lax.fori_loop(0, size, orthogonalise, jnp.eye(size, dtype=root.dtype), unroll=size <= 2)


def _product(subscripts: str, *operands: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, *operands, precision="highest")
