"""The statistics (u, V) of groups of individuals, a step at a time.

Arrays over individuals have shape (members, groups). Moments are one array (sums, groups): the
entries of u (q, k), then those of V (pairs of q, pairs of k). V is symmetric in the covariates and
in the basis, so only pairs a <= b are summed, in the order of `numpy.triu_indices`.
"""

from collections.abc import Callable, Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdebf_jax.kernels.staging import stage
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


def moment_count(q: int, k: int) -> int:
    """The number of distinct sums for q covariates, the intercept included, and k functions."""
    return q * k + _pairs(q) * _pairs(k)


def step_moments(
    index: jax.Array, psi: Callable[[jax.Array], jax.Array], increment: Callable[[], Increment]
) -> jax.Array:
    """Sum one step over each group's members.

    Args:
        index: The counter of the loop that this is in.
        psi: The basis.
        increment: Gives the step. It is a function so that its arithmetic joins the sums' loops.
    """
    shapes = jax.eval_shape(increment)
    q, k = len(shapes.g) + 1, len(jax.eval_shape(psi, shapes.x))
    method = _in_registers if moment_count(q, k) <= FEW_SUMS else _as_arrays
    sums = stage(index, lambda: jnp.concatenate(method(index, psi, increment)))
    return sums.reshape(moment_count(q, k), -1)


def _in_registers(
    index: jax.Array, psi: Callable[[jax.Array], jax.Array], increment: Callable[[], Increment]
) -> list[jax.Array]:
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
    return [s for i in range(0, len(terms), _AT_ONCE) for s in _sums(terms[i : i + _AT_ONCE])]


def _as_arrays(
    index: jax.Array, psi: Callable[[jax.Array], jax.Array], increment: Callable[[], Increment]
) -> list[jax.Array]:
    x, dx, dt, g, weight = increment()
    # Rows that are stacked as they are computed would not vectorise.
    rows = stage(index, lambda: [row.ravel() for row in psi(x)])
    basis = stage(index, lambda: jnp.concatenate(rows)).reshape(len(rows), *x.shape)
    if not len(g):
        changes, weighted = stage(index, lambda: ((weight * dx)[None], basis * (weight * dt)[None]))
        u, V = stage(index, lambda: (_outer_sum(changes, basis), _outer_sum(weighted, basis)))
        return [u.ravel(), V[np.triu_indices(len(basis))].ravel()]
    ones_g = stage(index, lambda: with_intercept(g))
    first, second, products_g = stage(
        index,
        lambda: (
            basis * (weight * dx)[None],
            _products(basis) * (weight * dt)[None],
            _products(ones_g),
        ),
    )
    return [
        sums.ravel()
        for sums in stage(
            index, lambda: (_outer_sum(ones_g, first), _outer_sum(products_g, second))
        )
    ]


def with_shared(moments: jax.Array, g: jax.Array, k: int) -> jax.Array:
    """A step's moments with the shared covariates g (p,), from those without any."""
    ones_g = with_intercept(g)
    parts = (ones_g, moments[:k]), (_products(ones_g), moments[k:])
    return jnp.concatenate([lax.collapse(a[:, None, None] * b[None], 0, 2) for a, b in parts])


def to_statistics(moments: jax.Array, q: int, k: int) -> Statistics:
    """Each group's statistics, with the groups first."""

    def positions(size: int) -> np.ndarray:
        upper = np.zeros((size, size), np.int32)
        upper[np.triu_indices(size)] = np.arange(_pairs(size))
        return np.maximum(upper, upper.T)

    in_V = positions(q)[:, None, :, None] * _pairs(k) + positions(k)[None, :, None, :]
    return Statistics(moments.T[:, : q * k].reshape(-1, q, k), moments.T[:, q * k + in_V])


def _pairs(size: int) -> int:
    return size * (size + 1) // 2


def _sums(terms: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Sum each term over its members. One reduction of several operands is one loop."""
    zeros = [np.zeros((), terms[0].dtype)] * len(terms)
    return lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), (0,))


def _outer_sum(left: jax.Array, right: jax.Array) -> jax.Array:
    # Written out, because XLA's CPU reductions would not vectorise over the groups.
    terms = [left[:, None, member] * right[None, :, member] for member in range(left.shape[1])]
    return sum(terms[1:], terms[0])


def _products(values: jax.Array) -> jax.Array:
    a, b = np.triu_indices(len(values))
    return values[a] * values[b]
