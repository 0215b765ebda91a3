"""The reducer for drifts that are linear in their coefficients: the statistics (u, V).

With f = (1, g) (x) psi(x), for q - 1 covariates and k basis functions, u = sum f dx / sigma^2 and
V = sum f f' dt / sigma^2. V is symmetric in the covariates and in the basis, so each group keeps
the moments u (q, k, groups) and V (pairs of q, pairs of k, groups), with the pairs in the order of
`numpy.triu_indices`.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from sdebf_jax.kernels._cpu import joined, stored
from sdebf_jax.kernels.reducers import Increment, Running
from sdebf_jax.kernels.statistics import Statistics, sufficient_statistics, with_intercept
from sdebf_jax.runtime import on_cpu

_AT_ONCE = 10  # sums whose loop a CPU keeps in registers and vectorises
_FEW_SUMS = 60  # beyond this many sums, a loop for each few takes too long to compile
_CHEAP_BASIS = 2  # most functions that are cheaper to compute again than to store


class BasisReducer(NamedTuple):
    """Sums increments to `Statistics`."""

    psi: Partial  # x (...) -> (k, ...)

    def init(self, step: Increment, owners: int) -> Running:
        q, k, dtype = 1 + len(step.g), self._size(step), step.x.dtype
        if step.owner is None and (step.x.ndim == 1 or moment_count(q, k) > _FEW_SUMS):
            # Many sums of one data set are fastest as a matrix product.
            shapes = (1, q, k), (1, q, k, q, k)
            return Running(by_owner=Statistics(*(jnp.zeros(shape, dtype) for shape in shapes)))
        groups = step.x.shape[1]
        packed = (q, k, groups), (_pairs(q), _pairs(k), groups)
        return Running(by_group=tuple(jnp.zeros(shape, dtype) for shape in packed))

    def update(self, sums: Running, step: Increment) -> Running:
        if sums.by_group is None:
            x, dx, dt, weight = map(jnp.ravel, (step.x, step.dx, step.dt, step.weight))
            g = lax.collapse(step.g, 1)
            found = sufficient_statistics(self.psi, x, dx, dt, g, lax.rsqrt(weight))
            more = Running(by_owner=Statistics(found.u[None], found.V[None]))
        elif step.g.ndim > 1:
            more = Running(self._moments(step))
        else:  # shared covariates multiply a group's moments, not each member's
            u, V = self._moments(step._replace(g=jnp.zeros((0, *step.x.shape), step.x.dtype)))
            ones_g = with_intercept(step.g)
            a, b = np.triu_indices(len(ones_g))
            more = Running((ones_g[:, None, None] * u, (ones_g[a] * ones_g[b])[:, None, None] * V))
        return jax.tree.map(jnp.add, sums, more)

    def terms(self, step: Increment) -> tuple[list[jax.Array], list[jax.Array]] | None:
        """Each member's terms of u and V, or None if they are too many to write out.

        What all members share is left out, for `added` to put in: the covariates, and then dt.
        """
        g, psi = [] if step.g.ndim == 1 else list(step.g), list(self.psi(step.x))
        if moment_count(1 + len(g), len(psi)) > _FEW_SUMS:
            return None
        weighted = [step.weight * value for value in psi]
        by_dt = weighted if _shares_dt(step) else [value * step.dt for value in weighted]
        second = [left * right for j, left in enumerate(by_dt) for right in psi[j:]]
        return times_covariates(g, [value * step.dx for value in weighted], second)

    def added(self, sums: Running, step: Increment, totals: Sequence[list[jax.Array]]) -> Running:
        """What `update` gives, from the `totals` over members of `terms`."""
        u, V = (jnp.stack(part) for part in totals)
        if step.g.ndim == 1:
            one = jnp.ones((), u.dtype)
            factors = times_covariates(list(step.g), [one], [step.dt if _shares_dt(step) else one])
            by_u, by_V = map(jnp.stack, factors)
            u, V = by_u[:, None, None] * u[None], by_V[:, None, None] * V[None]
        return Running(jax.tree.map(lambda a, b: a + b.reshape(a.shape), sums.by_group, (u, V)))

    def finish(self, sums: Running) -> Statistics:
        return sums.by_owner if sums.by_group is None else unpacked(*sums.by_group)

    def _size(self, step: Increment) -> int:
        return len(jax.eval_shape(self.psi, step.x))

    def _moments(self, step: Increment) -> tuple[jax.Array, jax.Array]:
        few = moment_count(1 + len(step.g), self._size(step)) <= _FEW_SUMS
        return stored(_in_registers if few else _as_arrays, self.psi, step)


def moment_count(q: int, k: int) -> int:
    """The number of distinct sums for q covariates, the intercept included, and k functions."""
    return q * k + _pairs(q) * _pairs(k)


def unpacked(u: jax.Array, V: jax.Array) -> Statistics:
    """Each group's statistics, with the groups first, from its moments."""

    def positions(size: int) -> np.ndarray:
        upper = np.zeros((size, size), np.int32)
        upper[np.triu_indices(size)] = np.arange(_pairs(size))
        return np.maximum(upper, upper.T)

    q, k, _ = u.shape
    V = V[positions(q)[:, None, :, None], positions(k)[None, :, None, :]]
    return Statistics(jnp.moveaxis(u, -1, 0), jnp.moveaxis(V, -1, 0))


def _in_registers(psi: Partial, step: Increment) -> tuple[jax.Array, jax.Array]:
    """One step's moments, each sum written out."""

    def basis() -> list[jax.Array]:
        return list(psi(step.x))

    def products(values: Sequence[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        pairs = combinations_with_replacement(values, 2)
        first = [step.weight * step.dx * value for value in values]
        return first, [step.weight * step.dt * a * b for a, b in pairs]

    # LLVM vectorises a reduction only if its body is short, so all but the least work is stored.
    if len(step.g):
        first, second = stored(lambda: products(basis()))
    else:
        first, second = products(stored(basis) if len(basis()) > _CHEAP_BASIS else basis())
    of_u, of_V = times_covariates(list(step.g), first, second)
    terms, cut, groups = of_u + of_V, len(of_u), step.x.shape[1]
    sums = [s for i in range(0, len(terms), _AT_ONCE) for s in member_sums(terms[i : i + _AT_ONCE])]
    u, V = stored(lambda: (jnp.concatenate(sums[:cut]), jnp.concatenate(sums[cut:])))
    return u.reshape(-1, len(first), groups), V.reshape(-1, len(second), groups)


def _shares_dt(step: Increment) -> bool:
    return step.g.ndim == 1 and step.dt.ndim == 0


def times_covariates(
    g: Sequence[jax.Array], first: Sequence[jax.Array], second: Sequence[jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The terms of u and V, from those without covariates."""
    ones_g: list[jax.Array | float] = [1.0, *g]
    pairs = combinations_with_replacement(ones_g, 2)
    return [a * u for a in ones_g for u in first], [a * b * V for a, b in pairs for V in second]


def _as_arrays(psi: Partial, step: Increment) -> tuple[jax.Array, jax.Array]:
    """One step's moments, as outer products."""
    basis = joined(lambda: [row[None] for row in psi(step.x)])
    ones_g = joined(lambda: [jnp.ones_like(step.x)[None], step.g])
    by_dx, by_dt = stored(lambda: [basis * (step.weight * d)[None] for d in (step.dx, step.dt)])

    def pairs(left: jax.Array, right: jax.Array, multiply: Callable[..., jax.Array]) -> jax.Array:
        return joined(lambda: [multiply(left[a, None], right[a:]) for a in range(len(left))])

    if len(step.g):
        V = _outer_sum(pairs(ones_g, ones_g, jnp.multiply), pairs(by_dt, basis, jnp.multiply))
    else:
        V = pairs(by_dt, basis, lambda one, several: _outer_sum(one, several)[0])[None]
    return _outer_sum(ones_g, by_dx), V


def _pairs(size: int) -> int:
    return size * (size + 1) // 2


def member_sums(terms: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Sum each term over its members. One reduction of several operands is one loop."""
    zeros = [np.zeros((), terms[0].dtype)] * len(terms)
    return lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), (0,))


def _outer_sum(left: jax.Array, right: jax.Array) -> jax.Array:
    """(a, b, groups): the sums over members of left (a, members, groups) times right (b, ...)."""
    if not on_cpu():
        return (left[:, None] * right[None]).sum(axis=2)
    # Written out, because XLA's CPU reductions would not vectorise over the groups.
    terms = (left[:, None, member] * right[None, :, member] for member in range(left.shape[1]))
    return functools.reduce(jnp.add, terms)
