"""Simulate individuals and keep their paths."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from sdebf_jax.kernels._cpu import batch_jit, one_function
from sdebf_jax.kernels.sde import PerIndividual, Series, System
from sdebf_jax.kernels.walk import State, Walk


class Paths(NamedTuple):
    """Whole paths of n individuals. One that explodes stays infinite or NaN from there on."""

    state: jax.Array  # (points, n)
    g: jax.Array  # (points, p, n), or (points, p, 1) if shared
    sigma: jax.Array  # (points, n), or (1, n) if it does not depend on the state
    horizon: jax.Array  # (n,)
    reflections: jax.Array  # (n,)


@functools.partial(jax.jit, static_argnames=("n", "points"))
def blank_paths(system: System, n: int, points: int) -> Paths:
    """Room for `record_paths`, which is `Paths` with the points moved to the last axis."""
    dtype, p = jnp.result_type(system.start.low), len(system.covariates)
    return Paths(
        state=jnp.zeros((n, points), dtype),
        g=jnp.zeros((p, 1 if system.shares_covariates else n, points), dtype),
        sigma=jnp.zeros((n, 1 if system.shape is None else points), dtype),
        horizon=jnp.zeros(n, dtype),
        reflections=jnp.zeros(n, jnp.int32),
    )


@batch_jit(static_argnames="native", donate_argnames="into")
def record_paths(
    system: System, individual: jax.Array, counts: jax.Array, into: Paths, native: bool
) -> Paths:
    """Write paths over those of `into`, whose memory is reused.

    Args:
        system: The design and truth.
        individual: (turns, lanes). Each row is stepped together.
        counts: (3,): the replicate, how many of `individual` to simulate, and how many points.
        into: From `blank_paths`.
        native: Whether all the system's functions are built in, as `one_function` needs.
    """
    lanes = individual.shape[1]

    def record_all(into: Paths) -> Paths:
        replicate, count, points = counts

        def turn(j: jax.Array, paths: Paths) -> Paths:
            return _record_row(system, replicate, individual[j], points, paths, j * lanes)

        return lax.fori_loop(jnp.uint32(0), (count + (lanes - 1)) // lanes, turn, into)

    return one_function(record_all, into) if native else record_all(into)


def _record_row(
    system: System,
    replicate: ArrayLike,
    individual: ArrayLike,
    points: jax.Array,
    into: Paths,
    first: ArrayLike,
) -> Paths:
    """Write the first `points` of some paths over those of `into`, from number `first`."""
    walk, n = Walk(system, replicate, individual), jnp.size(individual)
    first, zero = jnp.uint32(first), jnp.uint32(0)

    def put(table: jax.Array, values: jax.Array, *point: jax.Array) -> jax.Array:
        column = jnp.broadcast_to(values, n).reshape(n, *[1] * len(point))
        return lax.dynamic_update_slice(table, column, (first, *point))

    def two_points(pair: jax.Array, carry: tuple[State, Paths]) -> tuple[State, Paths]:
        state, paths = carry
        state, steps = walk.advance(state, pair)
        for half, step in enumerate(steps):  # a point past the last repeats it, in its place
            point = 2 * pair + half
            column = step.g.reshape(len(step.g), 1 if system.shares_covariates else n, 1)
            paths = paths._replace(
                state=put(paths.state, step.x, point),
                g=lax.dynamic_update_slice(paths.g, column, (zero, first, point)),
                sigma=put(paths.sigma, step.sigma, point) if system.shape else paths.sigma,
            )
        return state, paths

    end, paths = lax.fori_loop(zero, (points + 1) // 2, two_points, (walk.start, into))
    reflections = jnp.int32(0) if end.reflections is None else end.reflections
    return paths._replace(
        sigma=paths.sigma if system.shape else put(paths.sigma, walk.scale, zero),
        horizon=put(paths.horizon, walk.horizon),
        reflections=put(paths.reflections, reflections),
    )


@jax.jit
def sample_paths(system: System, replicate: ArrayLike, individual: ArrayLike) -> Paths:
    """The paths of individuals (n,) in one replicate, in the dtype of the system's arrays."""
    assert system.steps is not None
    walk, n, points = Walk(system, replicate, individual), jnp.size(individual), system.steps + 1
    # A scan, since the derivative of `record_paths` would copy all the paths at every step.
    end, halves = lax.scan(walk.advance, walk.start, jnp.arange(-(-points // 2), dtype=jnp.uint32))
    step = jax.tree.map(lambda *pair: lax.collapse(jnp.stack(pair, 1), 0, 2)[:points], *halves)
    return Paths(
        state=step.x,
        g=step.g[..., None] if system.shares_covariates else step.g,
        sigma=step.sigma if system.shape else jnp.broadcast_to(walk.scale, (1, n)),
        horizon=jnp.broadcast_to(walk.horizon, n),
        reflections=jnp.zeros(n, jnp.int32) if end.reflections is None else end.reflections,
    )


@jax.jit
def whole_paths(system: System, replicate: ArrayLike, individual: ArrayLike) -> Paths:
    """`sample_paths`, laid out as by `blank_paths`. A GPU writes a point of all paths at once."""
    return Paths(*(jnp.moveaxis(a, 0, -1) for a in sample_paths(system, replicate, individual)))


def euler_paths(
    key: ArrayLike,
    drift: Callable[[jax.Array, jax.Array], jax.Array],
    beta: ArrayLike,
    x0: ArrayLike,
    time: ArrayLike,
    sigma: ArrayLike = 1.0,
    *,
    shape: Callable[[jax.Array], jax.Array] | None = None,
    replicate: ArrayLike = 0,
) -> jax.Array:
    """Euler-Maruyama paths of dX = drift(X, beta) dt + sigma shape(X) dW.

    It composes with `jit`, `vmap` and `grad`. For covariates, give `sample_paths` a `System`.

    Args:
        key: A JAX key, or a `stream_key`. With the name "state", that has `simulate`'s noise.
        drift: (x, beta) -> b, elementwise in x.
        beta: The drift's coefficients.
        x0: (n,) starts, whose dtype the paths follow.
        time: (points,) increasing times, or (n, points) for one grid each.
        sigma: A number, or (n,).
        shape: Elementwise dependence of the diffusion on the state, if any.
        replicate: Which replicate's noise to use.

    Returns:
        The states, (n, points).

    >>> key = jax.random.key(0)
    >>> halving = lambda x, rate: -rate * x
    >>> euler_paths(key, halving, 0.5, jnp.array([8.0]), jnp.arange(4.0), sigma=0.0).tolist()
    [[8.0, 4.0, 2.0, 1.0]]
    """
    dtype = jnp.result_type(x0, 1.0)
    one, grid = jnp.ones(1, dtype), jnp.asarray(time, dtype)
    system = System(
        key=key,
        grid=Series.of_rows(grid),
        horizon=PerIndividual(one),
        start=PerIndividual(jnp.atleast_1d(jnp.asarray(x0, dtype))),
        scale=PerIndividual(jnp.atleast_1d(jnp.asarray(sigma, dtype))),
        drift=drift if isinstance(drift, Partial) else Partial(drift),
        beta=jnp.asarray(beta, dtype),
        xi=one,
        shape=shape if shape is None or isinstance(shape, Partial) else Partial(shape),
        steps=grid.shape[-1] - 1,
    )
    return sample_paths(system, replicate, jnp.arange(jnp.size(x0))).state.T
