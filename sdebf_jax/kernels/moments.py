"""The statistics (u, V) of groups of individuals, a step at a time.

Arrays over individuals have shape (members, groups).
"""

import functools
from collections.abc import Callable, Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from sdebf_jax.kernels.staging import joined, stage
from sdebf_jax.kernels.statistics import Statistics, with_intercept

_AT_ONCE = 10  # sums whose loop a CPU keeps in registers and vectorises
FEW_SUMS = 60  # beyond this many sums, a loop for each few takes too long to compile


class Increment(NamedTuple):
    """One step of each individual."""

    x: jax.Array
    dx: jax.Array
    dt: jax.Array  # may be a scalar
    g: jax.Array  # (p, members, groups)
    weight: jax.Array  # 1 / sigma^2, or 0 for an individual that does not count


class Moments(NamedTuple):
    """V is symmetric in the covariates and in the basis, so it has only `numpy.triu_indices`."""

    u: jax.Array  # (q, k, groups)
    V: jax.Array  # (pairs of q, pairs of k, groups)


def moment_count(q: int, k: int) -> int:
    """The number of distinct sums for q covariates, the intercept included, and k functions."""
    return q * k + _pairs(q) * _pairs(k)


def blank_moments(q: int, k: int, groups: int, dtype: DTypeLike) -> Moments:
    shapes = (q, k, groups), (_pairs(q), _pairs(k), groups)
    return Moments(*(jnp.zeros(shape, dtype) for shape in shapes))


def step_moments(
    index: jax.Array, psi: Callable[[jax.Array], jax.Array], increment: Callable[[], Increment]
) -> Moments:
    """Sum one step over each group's members.

    Args:
        index: The counter of the loop that this is in.
        psi: The basis.
        increment: Gives the step. It is a function so that its arithmetic joins the sums' loops.
    """
    shapes = jax.eval_shape(increment)
    q, k = len(shapes.g) + 1, len(jax.eval_shape(psi, shapes.x))
    method = _in_registers if moment_count(q, k) <= FEW_SUMS else _as_arrays
    return stage(index, lambda: method(index, psi, increment))


def _in_registers(
    index: jax.Array, psi: Callable[[jax.Array], jax.Array], increment: Callable[[], Increment]
) -> Moments:
    def factors(basis: Sequence[jax.Array]) -> tuple[list[jax.Array], list[jax.Array], jax.Array]:
        _, dx, dt, g, weight = increment()
        second = [weight * dt * a * b for a, b in combinations_with_replacement(basis, 2)]
        return [weight * dx * value for value in basis], second, g

    # LLVM vectorises a reduction only if its body is short, so all but the least work is stored.
    step = increment()
    if len(step.g):
        first, second, g = stage(index, lambda: factors(list(psi(step.x))))
    else:
        basis = list(psi(step.x))
        first, second, g = factors(
            stage(index, lambda: list(psi(step.x))) if len(basis) > 2 else basis
        )
    ones_g = [1.0, *g]
    terms = [a * term for a in ones_g for term in first]
    terms += [a * b * term for a, b in combinations_with_replacement(ones_g, 2) for term in second]
    sums = [s for i in range(0, len(terms), _AT_ONCE) for s in _sums(terms[i : i + _AT_ONCE])]
    cut, groups = len(ones_g) * len(first), step.x.shape[1]
    u, V = stage(index, lambda: (jnp.concatenate(sums[:cut]), jnp.concatenate(sums[cut:])))
    return Moments(u.reshape(-1, len(first), groups), V.reshape(-1, len(second), groups))


def _as_arrays(
    index: jax.Array, psi: Callable[[jax.Array], jax.Array], increment: Callable[[], Increment]
) -> Moments:
    x, dx, dt, g, weight = increment()
    basis = joined(index, lambda: [row[None] for row in psi(x)])
    ones_g = joined(index, lambda: [jnp.ones_like(x)[None], g])
    changes, weighted = stage(
        index, lambda: (basis * (weight * dx)[None], basis * (weight * dt)[None])
    )

    def pairs(left: jax.Array, right: jax.Array, multiply: Callable[..., jax.Array]) -> jax.Array:
        return joined(index, lambda: [multiply(left[a, None], right[a:]) for a in range(len(left))])

    if len(g):
        V = _outer_sum(pairs(ones_g, ones_g, jnp.multiply), pairs(weighted, basis, jnp.multiply))
    else:
        V = pairs(weighted, basis, lambda one, several: _outer_sum(one, several)[0])[None]
    return Moments(_outer_sum(ones_g, changes), V)


def with_shared(moments: Moments, g: jax.Array) -> Moments:
    """A step's moments with the shared covariates g (p,), from those without any."""
    ones_g = with_intercept(g)
    return Moments(ones_g[:, None, None] * moments.u, _products(ones_g)[:, None, None] * moments.V)


def to_statistics(moments: Moments) -> Statistics:
    """Each group's statistics, with the groups first."""

    def positions(size: int) -> np.ndarray:
        upper = np.zeros((size, size), np.int32)
        upper[np.triu_indices(size)] = np.arange(_pairs(size))
        return np.maximum(upper, upper.T)

    q, k, _ = moments.u.shape
    V = moments.V[positions(q)[:, None, :, None], positions(k)[None, :, None, :]]
    return Statistics(jnp.moveaxis(moments.u, -1, 0), jnp.moveaxis(V, -1, 0))


def _pairs(size: int) -> int:
    return size * (size + 1) // 2


def _sums(terms: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Sum each term over its members. One reduction of several operands is one loop."""
    zeros = [np.zeros((), terms[0].dtype)] * len(terms)
    return lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), (0,))


def _outer_sum(left: jax.Array, right: jax.Array) -> jax.Array:
    # Written out, because XLA's CPU reductions would not vectorise over the groups.
    terms = (left[:, None, member] * right[None, :, member] for member in range(left.shape[1]))
    return functools.reduce(jnp.add, terms)


def _products(values: jax.Array) -> jax.Array:
    a, b = np.triu_indices(len(values))
    return values[a] * values[b]
