"""The evidence of many covariate subsets, from nodes in the drift's coefficients that they share.

At each node the optional coefficients are jointly Gaussian, so a term enters by a Schur complement.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdebf_jax.kernels.elementary import log
from sdebf_jax.kernels.gaussian import integrate_out


class Nodes(NamedTuple):
    """A subset's evidence is sum_j exp(log_weight_j) E exp(a_j.e - e'A_j e / 2) on its columns."""

    log_weight: jax.Array  # (nodes,)
    a: jax.Array  # (nodes, m)
    A: jax.Array  # (nodes, m, m)
    mean: jax.Array  # (m,): e ~ N(mean, I)


class Chain(NamedTuple):
    """A Gibbs sampler's path."""

    models: jax.Array  # (passes, terms) bool
    log_odds: jax.Array  # (passes, terms): of each term given the others, when it was drawn
    node: jax.Array  # where it ended


def every_subset(
    a: jax.Array, A: jax.Array, mean: jax.Array, sizes: tuple[int, ...]
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The log evidence at one node of all 2^terms subsets, in O(2^terms) operations.

    Each term doubles the batch into "left out" and "integrated out". The terms have `sizes`
    columns each and run from the last column; term t is bit t of the index, which is the last
    axis. Also returns each subset's `a` and `A` on any columns that are left.
    """
    total, a, A = jnp.zeros(1, a.dtype), a[:, None], A[:, :, None]
    for size in sizes:
        rest = a.shape[0] - size
        gain, a_in, A_in = integrate_out(a, A, mean[: rest + size, None], size)
        total = jnp.concatenate([total, total + gain])
        a = jnp.concatenate([a[:rest], a_in], axis=-1)
        A = jnp.concatenate([A[:rest, :rest], A_in], axis=-1)
    return total, a, A


def enumerate_subsets(nodes: Nodes, sizes: tuple[int, ...], together: int) -> jax.Array:
    """The log evidence of every subset, summed over the nodes.

    The subsets of the last `together` terms are taken at once, for each subset of the others.
    """
    first, last = sizes[:-together], sizes[-together:]
    gain, a, A = jax.vmap(lambda a, A: every_subset(a, A, nodes.mean, first))(nodes.a, nodes.A)

    def add(state: tuple[jax.Array, jax.Array], node: list[jax.Array]) -> tuple:
        top, total = state
        log_weight, a, A = node
        value = log_weight + every_subset(a, A, nodes.mean, last)[0]
        ratio = jnp.exp(-jnp.abs(value - top))
        total = jnp.where(value > top, total * ratio + 1, total + ratio)
        return (jnp.maximum(top, value), total), None

    def over_nodes(part: list[jax.Array]) -> jax.Array:
        zeros = jnp.zeros(2 ** len(last), a.dtype)
        (top, total), _ = lax.scan(add, (zeros + jnp.finfo(a.dtype).min, zeros), part)
        return top + log(total)

    parts = [jnp.moveaxis(field, -1, 0) for field in (nodes.log_weight[:, None] + gain, a, A)]
    return lax.map(over_nodes, parts).T.ravel()


def _sweep(M: jax.Array, mean: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Move column k in or out of a precision matrix bordered by a + mean; the log evidence gained.

    The sweep operator is its own inverse, and a column that is in has a negative pivot.
    """
    row = M[k]
    pivot, here = row[k], jnp.arange(len(row)) == k
    gain = (row[-1] ** 2 / pivot - jnp.sign(pivot) * mean[k] ** 2 - jnp.log(jnp.abs(pivot))) / 2
    edge = jnp.where(here, -1 / pivot, row / jnp.abs(pivot))
    rest = M - row[:, None] * (row / pivot)[None, :]
    return jnp.where(
        here[:, None], edge[None, :], jnp.where(here[None, :], edge[:, None], rest)
    ), gain


def gibbs(
    key: jax.Array,
    nodes: Nodes,
    log_prior: jax.Array,
    model: jax.Array,
    node: jax.Array,
    sizes: tuple[int, ...],
    passes: int,
) -> Chain:
    """Sample subsets: each pass proposes another node and then redraws every term given the rest.

    Args:
        key: For the draws.
        nodes: With columns as for `every_subset`.
        log_prior: (terms + 1,): of one model, by its number of terms.
        model: (terms,) bool, where to start.
        node: Likewise.
        sizes: The number of columns of each term.
        passes: The length of the chain.
    """
    m, widest = sum(sizes), max(sizes)
    first = m - np.cumsum(sizes)
    owner = np.repeat(np.arange(len(sizes)), sizes)[::-1]
    # Each term's columns, padded with a copy of its last, and then the border.
    members = first[:, None] + np.minimum(np.arange(widest), np.array(sizes)[:, None] - 1)
    members, counts = jnp.asarray(np.insert(members, widest, m, axis=1)), jnp.asarray(sizes)

    def swept(M: jax.Array, mean: jax.Array, columns: jax.Array, count: jax.Array | int) -> tuple:
        def one(i: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            M, gain = _sweep(state[0], mean, columns[i])
            return M, state[1] + gain

        return lax.fori_loop(0, count, one, (M, jnp.zeros((), M.dtype)))

    def build(node: jax.Array, model: jax.Array) -> tuple[jax.Array, jax.Array]:
        border = (nodes.a[node] + nodes.mean)[:, None]
        M = jnp.block([[nodes.A[node] + jnp.eye(m), border], [border.T, jnp.zeros((1, 1))]])
        M, gain = swept(M, nodes.mean, jnp.nonzero(model[owner], size=m)[0], model[owner].sum())
        return M, nodes.log_weight[node] + gain

    def redraw(state: tuple, draw: tuple[jax.Array, jax.Array]) -> tuple[tuple, jax.Array]:
        (M, value, model), (term, threshold) = state, draw
        own, on, size = members[term], model[term], model.sum()
        block, mean = M[own[:, None], own[None, :]], nodes.mean[own[:-1]]
        _, gain = swept(block, mean, jnp.arange(widest), counts[term] if widest > 1 else 1)
        log_odds = gain + log_prior[size + jnp.where(on, -1, 1)] - log_prior[size]
        flip = log_odds > threshold
        M, gain = swept(M, nodes.mean, own, flip * counts[term])
        return (M, value + gain, model.at[term].set(on ^ flip)), jnp.where(on, -log_odds, log_odds)

    def one_pass(state: tuple, draws: tuple[jax.Array, ...]) -> tuple[tuple, tuple]:
        (M, value, model, node), (proposed, threshold, thresholds) = state, draws
        other, reached = build(proposed, model)
        move = reached - value > threshold
        start = (jnp.where(move, other, M), jnp.where(move, reached, value), model)
        end, log_odds = lax.scan(redraw, start, (jnp.arange(len(sizes)), thresholds))
        return (*end, jnp.where(move, proposed, node)), (end[2], log_odds)

    keys = jax.random.split(key, 3)
    draws = (
        jax.random.randint(keys[0], (passes,), 0, len(nodes.a), jnp.result_type(node)),
        -jax.random.exponential(keys[1], (passes,)),
        jax.random.logistic(keys[2], (passes, len(sizes))),
    )
    end, (models, log_odds) = lax.scan(one_pass, (*build(node, model), model, node), draws)
    return Chain(models, log_odds, end[3])
