"""Simulate and reduce in one step, keeping no paths.

Individuals are stepped in blocks of shape (GROUP, groups). A group lies within one span of one
replicate, so its members can be summed at every step, and a block may mix any spans.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from sdebf_jax.kernels.paths import State, Step, System, Walk, rows, stage
from sdebf_jax.kernels.statistics import Statistics, with_intercept

GROUP = 10  # grids of n are decimal, so spans of them fill their groups
STRETCH = 128  # most steps that are stored for a drift without a basis
NOBODY = np.uint32(2**32 - 1)

_FEW = 2  # the moments of a basis this small stay in registers


class Spans(NamedTuple):
    """Individuals `start <= i < stop` of `replicate`, as integer arrays of one length."""

    replicate: Any
    start: Any
    stop: Any


class Reduction(NamedTuple):
    """What to simulate, and what to sum."""

    system: System
    bases: tuple[Partial, ...]  # each a psi, summed to `Statistics`
    others: tuple[Any, ...]  # each with `reduce(x, dx, dt, g, sigma)`, giving arrays that add
    centre: ArrayLike  # (p,): the sums use (g - centre) / scale
    scale: ArrayLike


class Sums(NamedTuple):
    """Sums over the individuals of spans, with one leading row for each span.

    A span in which a path exploded keeps that path, so its other sums are not to be used.
    """

    statistics: tuple[Any, ...]  # one `Statistics` or `Table` for each drift
    log_likelihood: Any  # U - V / 2 at the truth
    exploded: Any  # paths whose state or sums overflowed or became NaN
    first_exploded: Any  # the lowest such individual, or NOBODY
    reflections: Any  # steps reflected at zero


def reduce_spans(reduction: Reduction, spans: Spans, groups: int, expected: bool = False) -> Sums:
    """Simulate the individuals of `spans` and sum them, in memory that follows `groups`.

    Args:
        reduction: The system and the drifts. Bases come first in the result.
        spans: Of any sizes, zero too; the loop's length is not compiled in.
        groups: Groups in a block.
        expected: Sum the truth's drift times dt in place of dX. Then u estimates its own
            expectation with less noise, and the log likelihood is the truth's V / 2.
    """
    replicate, start, stop = (jnp.uint32(values) for values in spans)
    sizes = (stop - start + (GROUP - 1)) // GROUP
    ends = jnp.cumsum(sizes, dtype=jnp.uint32)
    lane = jnp.arange(GROUP, dtype=jnp.uint32)[:, None]

    def one_block(block: jax.Array) -> tuple[jax.Array, Sums]:
        group = block * groups + jnp.arange(groups, dtype=jnp.uint32)
        span = jnp.searchsorted(ends, group, side="right")  # past the last for a spare group
        individual = (start[span] + (group - ends[span] + sizes[span]) * GROUP)[None] + lane
        # A spare lane repeats its group's last individual, so it can explode only if that one does.
        last = (stop[span] - 1)[None]
        walk = Walk(reduction.system, replicate[span], jnp.minimum(individual, last))
        return span, _reduce_block(reduction, walk, individual <= last, expected)

    def add_block(block: jax.Array, total: Sums) -> Sums:
        span, sums = one_block(block)
        added = jax.tree.map(lambda a, b: a.at[span].add(b, mode="drop"), total, sums)
        first = total.first_exploded.at[span].min(sums.first_exploded, mode="drop")
        return added._replace(first_exploded=first)

    one_block = jax.jit(one_block)  # traced once, for its shapes and for the loop
    shapes = one_block.eval_shape(jnp.uint32(0))[1]
    total = jax.tree.map(lambda a: jnp.zeros((len(sizes), *a.shape[1:]), a.dtype), shapes)
    total = total._replace(first_exploded=jnp.full(len(sizes), NOBODY))
    return lax.fori_loop(jnp.uint32(0), (ends[-1] + (groups - 1)) // groups, add_block, total)


def _reduce_block(reduction: Reduction, walk: Walk, live: jax.Array, expected: bool) -> Sums:
    """The sums of each group."""
    dtype, groups = walk.start.x.dtype, live.shape[1]
    q = 1 + len(reduction.system.covariates)
    centre, inverse_scale = jnp.asarray(reduction.centre), 1 / jnp.asarray(reduction.scale)

    def increment(step: Step) -> tuple[jax.Array, jax.Array]:
        dx = step.drift * step.dt if expected else step.x_next - step.x
        return dx, (step.g - rows(centre, step.g)) * rows(inverse_scale, step.g)

    def two_steps(carry: tuple[State, Any, jax.Array], pair: jax.Array) -> tuple[Any, Any]:
        state, packed, truth = carry
        state, steps = walk.advance(state, pair)
        for step in steps:
            weight = live.astype(dtype) / step.sigma**2
            packed, truth = _add_step(pair, reduction.bases, step, increment, weight, packed, truth)
        return (state, packed, truth), steps if reduction.others else None

    pairs = (reduction.system.steps + 1) // 2
    stretches = -(-pairs // (STRETCH // 2)) if reduction.others else 1
    length = -(-pairs // stretches)

    def one_stretch(carry: Any, index: jax.Array) -> tuple[Any, tuple[Any, ...]]:
        carry, stored = lax.scan(
            two_steps, carry, index * length + jnp.arange(length, dtype=jnp.uint32)
        )
        if not reduction.others:
            return carry, ()
        flat = _by_group(stored, increment, live)
        return carry, tuple(jax.vmap(other.reduce)(*flat) for other in reduction.others)

    def add_stretch(index: jax.Array, carry: Any) -> Any:
        carry, tables = carry
        carry, more = one_stretch(carry, index)
        return carry, jax.tree.map(jnp.add, tables, more)

    sizes = [len(jax.eval_shape(psi, walk.start.x)) for psi in reduction.bases]
    packed = [
        Statistics(
            jnp.zeros((q, k, groups), dtype), jnp.zeros((_pairs(q), _pairs(k), groups), dtype)
        )
        for k in sizes
    ]
    carry = (walk.start, packed, jnp.zeros(groups, dtype))
    flat = [jnp.zeros((groups, *shape), dtype) for shape in [(1,)] * 3 + [(q - 1, 1), (1,)]]
    shapes = tuple(jax.eval_shape(jax.vmap(other.reduce), *flat) for other in reduction.others)
    tables = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes)
    (end, packed, truth), tables = lax.fori_loop(
        jnp.uint32(0), jnp.uint32(stretches), add_stretch, (carry, tables)
    )

    statistics = (*map(_unpack, packed), *tables)
    exploded = live & _exploded(end.x, (statistics, truth))
    reflections = 0 if end.reflections is None else end.reflections
    return Sums(
        statistics,
        truth,
        exploded.sum(0, dtype=int),
        jnp.where(exploded, walk.individual, NOBODY).min(0),
        jnp.where(live, reflections, 0).sum(0, dtype=int),
    )


def _add_step(
    index: jax.Array,
    bases: Sequence[Partial],
    step: Step,
    increment: Callable[[Step], tuple[jax.Array, jax.Array]],
    weight: jax.Array,
    packed: Sequence[Statistics],
    truth: jax.Array,
) -> tuple[list[Statistics], jax.Array]:
    """Add one step to each basis's u (q, k, groups) and V (pairs of q, pairs of k, groups).

    Shared covariates multiply a group's moments of psi once, not each individual's.
    """
    shared = step.g.ndim == 1
    ones_g = stage(index, lambda: with_intercept(increment(step)[1]))
    products_g = stage(index, lambda: _products(ones_g))
    added = []
    truth_term = step.drift * weight * (increment(step)[0] - step.drift * step.dt / 2)
    truth_sum = None
    for psi, (u, V) in zip(bases, packed, strict=True):
        if shared and u.shape[1] <= _FEW:
            values, k = psi(step.x), u.shape[1]
            terms = [value * weight * increment(step)[0] for value in values]
            terms += [
                values[a] * weight * values[b] for a, b in zip(*np.triu_indices(k), strict=True)
            ]
            truth_sum, *sums = _sum_together([truth_term, *terms])
            first, second = stage(
                index, lambda s=sums, k=k: (jnp.stack(s[:k]), jnp.stack(s[k:]) * step.dt)
            )
        else:
            values = stage(index, lambda psi=psi: psi(step.x))
            first, second = stage(
                index, lambda v=values: _moments(v, step, increment, weight, shared)
            )
        added.append(Statistics(u + _outer(ones_g, first), V + _outer(products_g, second)))
    if truth_sum is None:
        truth_sum = _sum_lanes(truth_term)
    return added, truth + truth_sum


def _moments(values, step, increment, weight, shared):
    first = values * (weight * increment(step)[0])[None]
    second = _products(values) * (weight * step.dt)[None]
    return (_sum_lanes(first), _sum_lanes(second)) if shared else (first, second)


def _outer(g: jax.Array, moments: jax.Array) -> jax.Array:
    if g.ndim == 1:
        return g[:, None, None] * moments[None]
    return sum(g[:, None, lane] * moments[None, :, lane] for lane in range(GROUP))


def _sum_lanes(terms: jax.Array) -> jax.Array:
    return sum(terms[..., lane, :] for lane in range(GROUP))


def _sum_together(terms: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Sum each term over its lanes. One reduction of many operands reads the states once."""
    zeros = [np.zeros((), terms[0].dtype)] * len(terms)
    return lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), (0,))


def _pairs(size: int) -> int:
    return size * (size + 1) // 2


def _products(values: jax.Array) -> jax.Array:
    """values[a] * values[b] for a <= b."""
    a, b = np.triu_indices(len(values))
    return values[a] * values[b]


def _unpack(packed: Statistics) -> Statistics:
    """Symmetric statistics with the groups first."""

    def positions(size: int) -> np.ndarray:
        upper = np.zeros((size, size), np.int32)
        upper[np.triu_indices(size)] = np.arange(_pairs(size))
        return np.maximum(upper, upper.T)

    u, V = (jnp.moveaxis(sums, -1, 0) for sums in packed)
    of_g, of_psi = map(positions, u.shape[1:])
    return Statistics(u, V[:, of_g[:, None, :, None], of_psi[None, :, None, :]])


def _by_group(
    stored: Sequence[Step],
    increment: Callable[[Step], tuple[jax.Array, jax.Array]],
    live: jax.Array,
) -> list[jax.Array]:
    """Stored steps as each group's flat increments (x, dx, dt, g, sigma), the groups first."""

    def spread(step: Step) -> list[jax.Array]:
        dx, g = increment(step)
        g = jnp.broadcast_to(rows(g, step.x[None]), (len(g), *live.shape))
        dx, dt = jnp.where(live, dx, 0), jnp.where(live, step.dt, 0)
        return [step.x, dx, dt, g, jnp.broadcast_to(step.sigma, live.shape)]

    steps = jax.tree.map(lambda *halves: jnp.concatenate(halves), *stored)
    arrays = (jnp.moveaxis(a, (0, -1), (-1, 0)) for a in jax.vmap(spread)(steps))
    return [lax.collapse(a, a.ndim - 2) for a in arrays]


def _exploded(x: jax.Array, sums: Any) -> jax.Array:
    """The paths that are not finite, or else the largest of a group whose sums are not."""
    finite = [jnp.isfinite(a).all(tuple(range(1, a.ndim))) for a in jax.tree.leaves(sums)]
    size = jnp.abs(x)
    return ~jnp.isfinite(x) | (~jnp.stack(finite).all(0)[None] & (size == size.max(0)[None]))
