"""A prior in coordinates z of unit scale, in which every built-in law is a standard normal."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri

from sdebf_jax.inference.estimators.problems import Laws, Problems
from sdebf_jax.kernels import noise
from sdebf_jax.kernels.staging import stage
from sdebf_jax.model import priors

PILOT_DRAWS = 2048
LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


@dataclasses.dataclass(frozen=True, eq=False)
class Foreign:
    """A user's distribution on some coefficients: on each of them, or on all of them jointly."""

    law: Any
    rows: tuple[int, ...]
    joint: bool

    def __hash__(self) -> int:
        return hash((id(self.law), self.rows))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Foreign) and self.law is other.law and self.rows == other.rows

    def sample(self, key: jax.Array, count: int) -> jax.Array:
        """(rows, count)."""
        with jax.numpy_rank_promotion("allow"):
            draws = self.law.sample(key, (count * (1 if self.joint else len(self.rows)),))
        return jnp.asarray(draws, float).reshape(count, len(self.rows)).T

    def log_prob(self, theta: jax.Array) -> jax.Array:
        def one(value: jax.Array) -> jax.Array:
            # NumPyro's log_prob does not itself vanish outside the support.
            support = getattr(self.law, "support", None)
            inside = jnp.all(support(value)) if callable(support) else True
            return jnp.where(inside, jnp.sum(self.law.log_prob(value)), -jnp.inf)

        values = theta[np.array(self.rows)].T
        with jax.numpy_rank_promotion("allow"):
            each = jax.vmap(one)(values if self.joint else values.ravel())
        return each.reshape(len(values), -1).sum(axis=1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Coordinates:
    """Rows are coefficients, and points lie along the last axis.

    The coefficients of a user's distribution are only centred and scaled, by their `laws`.
    """

    laws: Laws
    bounded: bool = dataclasses.field(metadata={"static": True})
    foreign: tuple[Foreign, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, problem: Problems, size: int) -> "Coordinates":
        """For the only problem, with standard normal rows added or dropped to make `size`."""
        index, known = problem.laws
        laws = Laws(*(np.resize(field[0], size) for field in problem.marginals()))
        foreign = []
        for number in np.unique(index):
            if not isinstance(known[number], priors.Marginal):
                rows = np.flatnonzero(index[0] == number)
                foreign.append(_foreign(known[number], tuple(rows.tolist())))
                draws = np.asarray(foreign[-1].sample(jax_key(np.zeros(2, np.uint32)), PILOT_DRAWS))
                laws.mean[rows], laws.sd[rows] = centre_and_spread(draws)
        bounded = bool(np.isfinite(laws.low).any() or np.isfinite(laws.high).any())
        return cls(laws, bounded, tuple(foreign))

    def coefficients(self, z: jax.Array | np.ndarray) -> jax.Array:
        mean, sd, low, high = (field[:, None] for field in self.laws)
        if not self.bounded:
            return jnp.asarray(mean + sd * z)
        flip, start, stop = self._levels()
        level = ndtr(z * flip)
        cut = mean + sd * flip * ndtri(start + level * (stop - start))
        value = jnp.where(jnp.isinf(sd), low + ndtr(z) * (high - low), cut)
        free = jnp.isinf(low) & jnp.isinf(high)
        return jnp.where(free, mean + sd * z, jnp.clip(value, low, high))

    def log_prior(self, z: jax.Array, rows: jax.Array) -> jax.Array:
        """The log density of the coordinates that the mask `rows` marks."""
        log_sd = jnp.log(self.laws.sd)[:, None]
        terms = jnp.where(self._built_in()[:, None], -(z**2) / 2 - LOG_ROOT_TWO_PI, log_sd)
        return jnp.sum(jnp.where(rows[:, None], terms, 0), axis=0) + self._log_foreign(
            self.coefficients(z)
        )

    def log_density(self, theta: jax.Array, rows: jax.Array) -> jax.Array:
        """The log density of the coefficients that the mask `rows` marks."""
        mean, sd, low, high = (field[:, None] for field in self.laws)
        _, start, stop = self._levels()
        normal = -(((theta - mean) / sd) ** 2) / 2 - LOG_ROOT_TWO_PI - jnp.log(sd * (stop - start))
        terms = jnp.where(jnp.isinf(sd), -jnp.log(high - low), normal)
        terms = jnp.where((theta >= low) & (theta <= high), terms, -jnp.inf)
        counted = (rows & self._built_in())[:, None]
        return jnp.sum(jnp.where(counted, terms, 0), axis=0) + self._log_foreign(theta)

    def draw(self, key: jax.Array, start: jax.Array, count: int) -> jax.Array:
        """Draws number `start` to `start + count` of z, for a key from `noise.stream_key`."""
        size = self.laws.mean.shape[0]
        number = jnp.uint32(start) + jnp.arange(count, dtype=jnp.uint32)
        columns = np.arange((size + 1) // 2)[:, None]
        pairs = stage(number[0] >> 1, lambda: noise.normal_pairs(key, number[None, :], columns))
        z = jnp.concatenate([pairs.real, pairs.imag])[:size].astype(float)
        for j, foreign in enumerate(self.foreign):
            rows = np.array(foreign.rows)
            theta = foreign.sample(
                jax.random.fold_in(jax.random.fold_in(jax_key(key), j), start), count
            )
            z = z.at[rows].set((theta - self.laws.mean[rows, None]) / self.laws.sd[rows, None])
        return z

    def _levels(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The normal's distribution function at both bounds, reflected into its accurate tail."""
        mean, sd, low, high = (field[:, None] for field in self.laws)
        flip = jnp.where(low > mean, -1.0, 1.0)
        ends = flip * (low - mean) / sd, flip * (high - mean) / sd
        return flip, ndtr(jnp.minimum(*ends)), ndtr(jnp.maximum(*ends))

    def _built_in(self) -> np.ndarray:
        mask = np.ones(self.laws.mean.shape[0], bool)
        mask[[row for foreign in self.foreign for row in foreign.rows]] = False
        return mask

    def _log_foreign(self, theta: jax.Array) -> jax.Array | float:
        return sum((foreign.log_prob(theta) for foreign in self.foreign), 0.0)


@functools.partial(jax.jit, static_argnums=2)
def draw(coordinates: Coordinates, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Prior draws, as z and as coefficients."""
    z = coordinates.draw(key, jnp.uint32(0), count)
    return z, coordinates.coefficients(z)


def centre_and_spread(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A mean and sd for each row that heavy tails do not disturb."""
    low, middle, high = np.quantile(draws, [0.16, 0.5, 0.84], axis=1)
    return middle, (high - low) / 2


def jax_key(words: Any) -> jax.Array:
    """A key from two 32-bit words, whatever generator the caller has made the default."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _foreign(law: Any, rows: tuple[int, ...]) -> Foreign:
    with jax.numpy_rank_promotion("allow"):
        size = np.size(law.sample(jax_key(np.zeros(2, np.uint32)), (1,)))
    if size not in (1, len(rows)):
        raise ValueError(
            f"The prior {type(law).__name__} draws {size} values, but it covers {len(rows)} "
            "coefficients in this model. Give a scalar law, or one of that size."
        )
    return Foreign(law, rows, joint=size > 1)
