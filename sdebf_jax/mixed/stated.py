"""A prior that the user states, and any prior in the form that every `Method` takes.

The user's coefficients (c w, beta / c) give one drift for every c, where w are the multipliers that
make phi 1 at the covariates' means. The filter's parameters leave c out, so it is integrated here.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from sdebf_jax.inference.joint import Columns, independent
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.kernels.interfaces import Params
from sdebf_jax.kernels.mixed import Form
from sdebf_jax.kernels.priors import LOG_ROOT_TWO_PI, Independent, standard_normals
from sdebf_jax.mixed.family import Family
from sdebf_jax.mixed.laws import Logistic
from sdebf_jax.model import priors
from sdebf_jax.runtime import in_batches

RIDGE = np.linspace(-9, 9, 361)  # log |c|, about where the two blocks are equally far out
_STATIC = {"static": True}


def bare_summary(family: Family) -> Summary:
    """What names a family's coefficients, with no statistics."""
    return Summary.bare(family.drift, family.readings.increments.names)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stated:
    """The user's laws on one model's e = (xi, shifts, beta), of lengths 1 + m, s and k.

    Attributes:
        laws: Those laws.
        linear: (D, 1 + m + s + k): theta's coefficients from e, once c is taken out.
        means: (1 + m,): of the multipliers' columns, so that c = xi . means.
        powers: (1 + m + s + k,): taking c out multiplies e by c to these.
        factor: (D,): 1 at the entry that is c itself, if the drift cannot take that factor.
    """

    laws: Independent
    linear: Any
    means: Any
    powers: Any
    factor: Any

    @classmethod
    def of(cls, family: Family, subset: Subsets, prior: priors.Each) -> "Stated":
        readings, placed, at = family.readings, family.placed, family.at
        subset = subset._replace(multipliers=subset.multipliers & family.multiplied)
        multipliers, shifts = Columns.of(subset, padded=False)
        layout, laws = independent(prior, bare_summary(family), np.append(0, multipliers), shifts)
        terms = np.eye(family.drift.size) if layout.basis is None else layout.basis @ laws.mixing
        M, S, unmix = 1 + len(multipliers), len(shifts), np.linalg.pinv(readings.mix).T
        means = np.append(1, readings.centre[multipliers - 1])
        linear = np.zeros((len(family), M + S + terms.shape[1]))
        linear[at.xi[0], :M], linear[at.xi[1:], 1:M] = means, unmix[:, multipliers - 1]
        linear[at.shifts[1:], M : M + S] = unmix[:, shifts - 1]
        constant = readings.centre - family.setting.origin @ unmix  # of columns that never vary
        linear[at.shifts[0], M : M + S] = constant[shifts - 1]
        linear[at.beta, M + S :] = placed.mixing @ terms
        degrees = 0 * terms[0] if placed.factor else placed.degrees[: len(terms)] @ np.abs(terms)
        factor = np.eye(len(family))[at.beta[-1]] * placed.factor
        return cls(laws, linear, means, np.concatenate([-np.ones(M), np.zeros(S), degrees]), factor)

    def coefficients(self, e: jax.Array) -> jax.Array:
        """(D,): theta, with zeros in the entries that are no coefficients."""
        c = e[: len(self.means)] @ self.means
        return self.linear @ (e * c**self.powers) + c * self.factor

    def has_density(self, free: np.ndarray) -> bool:
        """Whether it gives the free coefficients a density, as it does not if it fixes some."""
        sd, used = self.laws.laws.sd, np.abs(self.linear[free]).any(axis=1).sum()
        whole = not (self.powers % 1).any() and used == len(sd) - 1
        gives_c = self.laws.laws.mean[0] != 0 and not self.factor.any()  # if the intercept is fixed
        return bool(whole and (sd[1:] > 0).all() and (sd[0] > 0 or gives_c))

    def distance(self) -> float:
        """The squared distance of c from zero, in its prior's standard deviations."""
        mean, sd = (field[: len(self.means)] * self.means for field in self.laws.laws[:2])
        return float(mean.sum() ** 2 / max(sd @ sd, 1e-300))

    def log_density(self, thetas: np.ndarray, free: np.ndarray, rng: np.random.Generator) -> Any:
        """(count,): of the free coefficients, whose entries are `self.entries(free)`.

        The grid of c is shifted at random for each point, so the density has no bias.
        """
        rows = (free | (np.arange(len(free)) == 0)) & np.abs(self.linear).any(axis=1)
        square = self.linear[rows]
        e = np.linalg.solve(square, thetas[:, rows].T)
        c = thetas @ self.factor if self.factor.any() else None
        if not self.laws.laws.sd[0]:  # the intercept is known, and with it c
            c = self.laws.laws.mean[0] / e[0]
        if c is None:
            found = in_batches(functools.partial(_along_ridge, self), e, rng.random(len(thetas)))
        else:
            found = in_batches(functools.partial(_at_c, self), e, c)
            found = found - (0 if self.factor.any() else np.log(np.abs(e[0])))
        return found - np.linalg.slogdet(square)[1]

    def at_c(self, e: jax.Array, c: jax.Array) -> jax.Array:
        """The joint log density of c and of e with c taken out."""
        jacobian = -(jnp.sum(self.powers) + 1) * jnp.log(jnp.abs(c))
        e = jnp.where(self.laws.laws.sd > 0, e / c**self.powers, self.laws.laws.mean)
        return self.laws.log_prob(e) + jacobian


@jax.jit
def _at_c(stated: Stated, e: jax.Array, c: jax.Array) -> jax.Array:
    return jax.vmap(stated.at_c, (1, 0))(e, c)


@jax.jit
def _along_ridge(stated: Stated, e: jax.Array, jitter: jax.Array) -> jax.Array:
    mean, sd, low, high = stated.laws.laws
    reach, step = jnp.abs(mean) + jnp.minimum(sd, high - low), RIDGE[1] - RIDGE[0]

    def one(e: jax.Array, jitter: jax.Array) -> jax.Array:
        xi, beta = (
            jnp.linalg.norm(e / reach * side) for side in (stated.powers < 0, stated.powers > 0)
        )
        logs = jnp.log(jnp.where(beta > 0, beta, 1 / xi) / xi) / 2 + RIDGE + step * jitter
        c = jnp.concatenate([jnp.exp(logs), -jnp.exp(logs)])
        return logsumexp(jax.vmap(stated.at_c, (None, 0))(e, c), b=jnp.abs(c)) + math.log(step)

    return jax.vmap(one, (1, 0))(e, jitter)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MixedPrior:
    """A `Prior` on z = (a normal for each entry of theta, the z of any stated laws).

    Attributes:
        laws: The default laws.
        held: (D,): the entries that those do not govern, or zero where `stated` does.
        governed: (D,) bool: the entries that they do.
        stated: The user's laws on the coefficients, if any.
        form: How theta becomes `Params`.
    """

    laws: Logistic
    held: Any
    governed: Any
    stated: Stated | None
    form: Form = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(
        cls, family: Family, free: np.ndarray, laws: Logistic, stated: Stated | None
    ) -> "MixedPrior":
        others = np.arange(len(family)) > (-1 if stated is None else family.at.beta[-1])
        return cls(laws, family.held * others, free & others, stated, family.form)

    @property
    def free(self) -> np.ndarray:
        return np.append(self.governed, [] if self.stated is None else self.stated.laws.free) > 0

    def draw(self, key: jax.Array, count: int) -> jax.Array:
        own, other = jax.random.split(key)
        z = standard_normals(own, len(self.held), count)
        return z if self.stated is None else jnp.vstack([z, self.stated.laws.draw(other, count)])

    def log_density(self, z: jax.Array) -> jax.Array:
        own, other = jnp.split(z, [len(self.held)])
        terms = -(own**2) / 2 - LOG_ROOT_TWO_PI
        if self.stated is None:
            return terms
        return jnp.concatenate([terms, self.stated.laws.log_density(other)])

    def params(self, z: jax.Array) -> Params:
        own, other = jnp.split(z, [len(self.held)])
        theta = jnp.where(self.governed, self.laws.at(own), self.held)
        if self.stated is not None:
            theta += self.stated.coefficients(self.stated.laws.theta(other))
        return self.form.params(theta)

    def linear_part(self, params: Params) -> None:
        return None
