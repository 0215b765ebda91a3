"""Independent laws on the coefficients, as a `Prior`.

Every built-in law is a transformed standard normal z. A user's distribution is only centred and
scaled, so its z has the density that the user gives.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtr, ndtri

from sdebf_jax.kernels import noise
from sdebf_jax.kernels.interfaces import Params
from sdebf_jax.kernels.polar import ScaledNormal, outer_size

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_STATIC = {"static": True}


class Laws(NamedTuple):
    """N(mean, sd^2) cut to [low, high], for each of d coefficients along the last axis.

    An infinite sd makes the law uniform, and an sd of zero fixes the coefficient.
    """

    mean: Any
    sd: Any
    low: Any
    high: Any


@dataclasses.dataclass(frozen=True, eq=False)
class UserLaw:
    """A user's distribution on some coefficients: on each of them, or on all of them jointly."""

    law: Any
    positions: tuple[int, ...]
    joint: bool

    def __hash__(self) -> int:
        return hash((id(self.law), self.positions))

    def __eq__(self, other: object) -> bool:
        same_law = isinstance(other, UserLaw) and self.law is other.law
        return same_law and self.positions == other.positions  # type: ignore[attr-defined]

    @jax.numpy_rank_promotion("allow")
    def sample(self, key: jax.Array, count: int) -> jax.Array:
        """Draws, shape (positions, count)."""
        draws = self.law.sample(key, (count if self.joint else count * len(self.positions),))
        return jnp.asarray(draws, float).reshape(count, len(self.positions)).T

    @jax.numpy_rank_promotion("allow")
    def log_prob(self, theta: jax.Array) -> jax.Array:
        """The log density of its own entries of theta (d,)."""

        def one(value: jax.Array) -> jax.Array:
            # NumPyro's log_prob does not itself vanish outside the support.
            support = getattr(self.law, "support", None)
            inside = jnp.all(support(value)) if callable(support) else True
            return jnp.where(inside, jnp.sum(self.law.log_prob(value)), -jnp.inf)

        values = theta[np.array(self.positions)]
        return one(values) if self.joint else jax.vmap(one)(values).sum()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Independent:
    """Independent laws on theta = (xi, shifts, beta), of lengths M, S and k.

    Attributes:
        laws: Each of shape (d,). For a user's law they hold its centre and spread.
        mixing: (k, k): the likelihood takes `mixing @ beta`, in which it is well conditioned.
        sizes: M and S.
        bounded: The positions of the laws that have a bound.
        users: The distributions that the user brought.
        centred: Whether all means are zero.
    """

    laws: Laws
    mixing: Any
    sizes: tuple[int, int] = dataclasses.field(metadata=_STATIC)
    bounded: tuple[int, ...] = dataclasses.field(default=(), metadata=_STATIC)
    users: tuple[UserLaw, ...] = dataclasses.field(default=(), metadata=_STATIC)
    centred: bool = dataclasses.field(default=False, metadata=_STATIC)

    @property
    def free(self) -> Any:
        return self.laws.sd > 0

    @property
    def not_normal(self) -> list[int]:
        """The positions of the laws that are neither normal nor fixed."""
        return [*self.bounded, *(j for user in self.users for j in user.positions)]

    def draw(self, key: jax.Array, count: int) -> jax.Array:
        own, *others = jax.random.split(key, 1 + len(self.users)) if self.users else [key]
        z = standard_normals(own, len(self.laws.mean), count)
        for user, user_key in zip(self.users, others, strict=True):
            at = np.array(user.positions)
            theta = user.sample(user_key, count)
            z = z.at[at].set((theta - self.laws.mean[at, None]) / self.laws.sd[at, None])
        return z

    def log_density(self, z: jax.Array) -> jax.Array:
        terms = -(z**2) / 2 - LOG_ROOT_TWO_PI
        return self._with_users(terms, self.theta(z), jnp.log(self.laws.sd))

    def params(self, z: jax.Array) -> Params:
        return self.split(self.theta(z))

    def linear_part(self, params: Params) -> tuple[jax.Array, jax.Array] | None:
        linear = sum(self.sizes)
        if any(position < linear for position in self.not_normal):
            return None
        return self.laws.mean[:linear], self.laws.sd[:linear]

    def scaled_normal(self, mixed: bool = True) -> ScaledNormal | None:
        """The form that quadrature takes, if all are normal or fixed. `mixed` applies `mixing`."""
        if self.not_normal:
            return None
        (M, S), k = self.sizes, self.mixing.shape[-1]
        normal = ScaledNormal.independent(self.laws.mean, self.laws.sd, k, self.centred)
        root, mean = normal.root, normal.beta_mean
        if outer_size(M, k, S) != k:
            # Beta is integrated out through root' V root, which is singular to rounding if the
            # columns of the root are nearly parallel, as powers of a state far from zero are.
            # Its principal axes are orthogonal, and y is N(mean, I) in any orthonormal axes.
            axes = root.__array_namespace__().linalg.svd(self.mixing @ root)[2]
            root, mean = root @ axes.mT, (axes @ mean[..., None])[..., 0]
        root = self.mixing @ root if mixed else root
        return dataclasses.replace(normal, root=root, beta_mean=mean)

    def theta(self, z: jax.Array) -> jax.Array:
        """The coefficients (d,) as the user knows them."""
        mean, sd, low, high = self.laws
        if not self.bounded:
            return mean + sd * z
        flip, start, stop = self._levels()
        cut = mean + sd * flip * ndtri(start + ndtr(z * flip) * (stop - start))
        value = jnp.where(jnp.isinf(sd), low + ndtr(z) * (high - low), cut)
        unbounded = jnp.isinf(low) & jnp.isinf(high)
        return jnp.where(unbounded, mean + sd * z, jnp.clip(value, low, high))

    def split(self, theta: jax.Array) -> Params:
        """What the likelihood takes, from theta (d,)."""
        M, S = self.sizes
        beta = jnp.zeros_like(theta[M + S :])
        for column, coefficient in zip(self.mixing.T, theta[M + S :], strict=True):
            beta += column * coefficient  # written out, so that it fuses with a small likelihood
        return Params(theta[:M], theta[M : M + S], beta)

    def log_prob(self, theta: jax.Array) -> jax.Array:
        """The log density of the coefficients of theta (d,) that are not fixed."""
        mean, sd, low, high = self.laws
        _, start, stop = self._levels()
        normal = -(((theta - mean) / sd) ** 2) / 2 - LOG_ROOT_TWO_PI - jnp.log(sd * (stop - start))
        terms = jnp.where(jnp.isinf(sd), -jnp.log(high - low), normal)
        terms = jnp.where((theta >= low) & (theta <= high), terms, -jnp.inf)
        return jnp.sum(jnp.where(self.free, self._with_users(terms, theta, 0 * sd), 0))

    def _with_users(self, terms: jax.Array, theta: jax.Array, log_jacobian: jax.Array) -> jax.Array:
        """Replace the terms of each user's law by equal shares of its log density."""
        for user in self.users:
            at = np.array(user.positions)
            terms = terms.at[at].set(user.log_prob(theta) / len(at) + log_jacobian[at])
        return terms

    def _levels(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The normal's distribution function at both bounds, reflected into its accurate tail."""
        mean, sd, low, high = self.laws
        flip = jnp.where(low > mean, -1.0, 1.0)
        ends = flip * (low - mean) / sd, flip * (high - mean) / sd
        return flip, ndtr(jnp.minimum(*ends)), ndtr(jnp.maximum(*ends))


def standard_normals(key: jax.Array, size: int, count: int) -> jax.Array:
    """(size, count) draws from the simulator's generator, which is much faster than JAX's."""
    words, numbers = jax.random.key_data(key)[-2:], jnp.arange(count, dtype=jnp.uint32)
    rows = jnp.arange((size + 1) // 2, dtype=jnp.uint32)
    pairs = lax.map(lambda row: noise.normal_pairs(words, numbers, row), rows)
    return jnp.concatenate([pairs.real, pairs.imag])[:size].astype(float)


def centre_and_spread(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A mean and sd for each row that heavy tails do not disturb."""
    low, middle, high = np.quantile(draws, [0.16, 0.5, 0.84], axis=1)
    return middle, (high - low) / 2
