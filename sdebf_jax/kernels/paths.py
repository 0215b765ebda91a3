"""Euler-Maruyama for dX = (phi(g) b(X) + shifts . g) dt + sigma(X) dW, many individuals at once.

A `System` holds a design and its true drift as arrays. A `Walk` steps any set of its individuals
through time, and is the one scheme behind both kept paths and streamed sums.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from sdebf_jax.kernels import noise
from sdebf_jax.kernels.staging import stage


class Spread(NamedTuple):
    """A constant for each individual i: `low[i % m]`, plus `width` times a uniform draw."""

    low: ArrayLike  # (m,)
    width: ArrayLike | None = None
    key: ArrayLike | None = None  # (2,), with `width`


class Tabulated(NamedTuple):
    """A covariate that is `values[point, i % m]` for individual i. The last row holds for ever."""

    values: ArrayLike  # (points, m)


class Signal(NamedTuple):
    """One covariate path in real time: straight lines between evenly spaced values."""

    values: ArrayLike  # (knots,)
    origin: ArrayLike
    spacing: ArrayLike


class Covariate(NamedTuple):
    """Where z_l comes from, and the function g_l of it."""

    source: Tabulated | Signal | None  # None: the next of the system's `processes`
    transform: Partial | None = None


class Processes(NamedTuple):
    """r covariates dz = (intercept + slope z) dt + sigma dW, each individual with its own paths."""

    intercept: ArrayLike  # (r,)
    slope: ArrayLike  # (r,)
    sigma: ArrayLike  # (r,)
    start: tuple[Spread, ...]
    key: ArrayLike  # (2, r)
    standardise: ArrayLike | None = None  # (r,) bool: to mean 0 and variance 1 over time


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class System:
    """Everything that fixes the paths of all individuals in all replicates.

    Attributes:
        key: (2,) key of the state's noise.
        grid: (points, m). Individual i has times `horizon_i * grid[:, i % m]`. A column that ends
            early repeats its last time.
        horizon: Factor on the grid.
        start: X(0).
        scale: sigma_i(x) is `scale_i * shape(x)`.
        drift: (x, beta) -> b, elementwise in x.
        beta: (k,).
        xi: (1 + p,), the intercept first.
        shifts: (p,), or None for no additive effects.
        covariates: p of them.
        processes: The covariates that have no other source.
        shape: x -> sigma / scale, or None for a constant.
        reflect: Whether a step that ends below zero is reflected.
        bridged: Whether steps 2j and 2j + 1 split the Brownian increment of step j of the same
            system on a grid half as fine.
    """

    key: ArrayLike
    grid: ArrayLike
    horizon: Spread
    start: Spread
    scale: Spread
    drift: Partial
    beta: ArrayLike
    xi: ArrayLike
    shifts: ArrayLike | None = None
    covariates: tuple[Covariate, ...] = ()
    processes: Processes | None = None
    shape: Partial | None = None
    reflect: bool = dataclasses.field(default=False, metadata={"static": True})
    bridged: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def steps(self) -> int:
        """The number of steps on the longest grid."""
        return jnp.shape(self.grid)[0] - 1

    @property
    def shares_covariates(self) -> bool:
        """Whether all individuals have the same covariates at each step."""
        sources = [covariate.source for covariate in self.covariates]
        return all(isinstance(s, Tabulated) and jnp.shape(s.values)[1] == 1 for s in sources)


class State(NamedTuple):
    """Where a walk has got to."""

    x: jax.Array
    z: jax.Array | None = None  # (r, ...) the system's processes
    reflections: jax.Array | None = None


class Step(NamedTuple):
    """One Euler step, with coefficients at its left end. What all individuals share is a scalar."""

    x: jax.Array
    x_next: jax.Array
    dt: jax.Array  # 0 past an individual's last time
    g: jax.Array  # (p,) if shared, else (p, ...)
    drift: jax.Array
    sigma: jax.Array


class Paths(NamedTuple):
    """Whole paths of n individuals. One that explodes stays infinite or NaN from there on."""

    state: jax.Array  # (points, n)
    g: jax.Array  # (points, p, n), or (points, p, 1) if shared
    sigma: jax.Array  # (points, n), or (1, n) if it does not depend on the state
    horizon: jax.Array  # (n,)
    reflections: jax.Array  # (n,)


def rows(values: ArrayLike, like: jax.Array) -> jax.Array:
    """`values` (r, ...) with axes added, so that each row broadcasts against a row of `like`."""
    return jnp.expand_dims(values, range(jnp.ndim(values), like.ndim))


class Walk:
    """Some individuals of a system, to be stepped through time inside a traced function.

    Args:
        system: The design and truth.
        replicate: Indices below 2^32 that broadcast against `individual`.
        individual: Indices below 2^32, of any shape.

    Attributes:
        start: The `State` at the first time.
        shared: The covariates (points, p) if all individuals have the same, else None.
    """

    def __init__(self, system: System, replicate: ArrayLike, individual: ArrayLike) -> None:
        self.system = system = jax.tree.map(jnp.asarray, system)
        self.individual = jnp.uint32(individual)
        self.replicate = lax.broadcast_to_rank(jnp.uint32(replicate), self.individual.ndim)
        self.horizon = self._constant(system.horizon)
        self.scale = self._constant(system.scale)
        self._root_horizon = jnp.sqrt(self.horizon)
        self._keys = self._replicate_keys(jnp.asarray(system.key)[:, None])
        x = self._to_all(self._constant(system.start))
        self.start = State(x, None, jnp.zeros(x.shape, jnp.int32) if system.reflect else None)
        self._standard = None
        if (processes := system.processes) is not None:
            z = jnp.stack([self._to_all(self._constant(start)) for start in processes.start])
            self.start = self.start._replace(z=z)
            self._process_keys = self._replicate_keys(jnp.asarray(processes.key))
            if processes.standardise is not None:
                self._standard = self._time_moments(z, rows(processes.standardise, z))
        self.shared = None
        if system.shares_covariates:
            points = jnp.arange(system.steps + 1, dtype=jnp.uint32)
            self.shared = jax.vmap(lambda point: self._covariates(None, point))(points)

    def advance(self, state: State, pair: jax.Array) -> tuple[State, list[Step]]:
        """Take steps 2 pair and 2 pair + 1, whose normals are drawn together."""
        draws = self._draws(self._keys, pair)
        z_draws = None if state.z is None else self._draws(self._process_keys, pair)
        state, first = self._step(state, pair, 0, draws, z_draws)
        state, second = self._step(state, pair, 1, draws, z_draws)
        return state, [first, second]

    def _step(
        self, state: State, pair: jax.Array, half: int, draws: jax.Array, z_draws: jax.Array | None
    ) -> tuple[State, Step]:
        system, (x, z, reflections) = self.system, state
        point, part, xi = 2 * pair + half, (jnp.real, jnp.imag)[half], jnp.asarray(system.xi)
        g = self._covariates(z, point) if self.shared is None else _row(self.shared, point)
        sigma = self.scale if system.shape is None else self.scale * system.shape(x)

        def move() -> tuple[State, jax.Array, jax.Array]:
            dt, root_dt = self._clock(point)
            drift = (xi[0] + _combine(xi[1:], g)) * system.drift(x, system.beta)
            if system.shifts is not None:
                drift = drift + _combine(jnp.asarray(system.shifts), g)
            moved = State(x + drift * dt + sigma * root_dt * part(draws[0]).astype(x.dtype))
            if reflections is not None:
                moved = State(jnp.abs(moved.x), reflections=reflections + (moved.x < 0))
            if z is not None and z_draws is not None:
                moved = moved._replace(z=self._move_processes(z, dt, root_dt, part(z_draws)))
            return moved, self._to_all(drift), dt

        moved, drift, dt = stage(pair, move)
        return moved, Step(x, moved.x, dt, g, drift, sigma)

    def _move_processes(
        self, z: jax.Array, dt: jax.Array, root_dt: jax.Array, draws: jax.Array
    ) -> jax.Array:
        assert self.system.processes is not None
        intercept, slope, sigma = (rows(values, z) for values in self.system.processes[:3])
        dw = _each_row(root_dt) * draws.astype(z.dtype)
        return z + (intercept + slope * z) * _each_row(dt) + sigma * dw

    def _time_moments(self, z: jax.Array, chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Mean over time and 1 / sd of the chosen processes, from a first pass over their noise."""

        def two_steps(pair: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            (now, span, first, second), pair = carry, jnp.uint32(pair)
            draws = self._draws(self._process_keys, pair)
            for half, part in enumerate((jnp.real, jnp.imag)):
                dt, root_dt = self._clock(2 * pair + half)
                weight = _each_row(dt)
                span, first = span + weight, first + weight * (now - z)
                second = second + weight * (now - z) ** 2
                now = self._move_processes(now, dt, root_dt, part(draws))
            return now, span, first, second

        pairs, zero = (self.system.steps + 1) // 2, jnp.zeros_like(z)
        _, span, first, second = lax.fori_loop(0, pairs, two_steps, (z, *[zero] * 3))
        variance = second / span - (first / span) ** 2
        inverse_sd = lax.rsqrt(jnp.where(chosen & (variance > 0), variance, 1))
        return jnp.where(chosen, z + first / span, 0), inverse_sd

    def _covariates(self, z: jax.Array | None, point: jax.Array) -> jax.Array:
        if z is not None and self._standard is not None:
            z = (z - self._standard[0]) * self._standard[1]
        if z is not None and all(s is None and t is None for s, t in self.system.covariates):
            return z
        time = self._look_up(self.system.grid, point) * self.horizon
        own = iter(() if z is None else z)
        values = []
        for source, transform in self.system.covariates:
            if source is None:
                value = next(own)
            elif isinstance(source, Signal):
                value = _interpolate(source, time)
            else:
                value = self._look_up(source.values, point)
            values.append(value if transform is None else transform(value).astype(value.dtype))
        if not self.system.shares_covariates:
            values = [self._to_all(value) for value in values]
        return jnp.stack(values) if values else jnp.zeros(0, time.dtype)

    def _clock(self, point: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The step from a point, and its square root."""
        left, right = (self._look_up(self.system.grid, point + ahead) for ahead in (0, 1))
        dt = right - left
        root = jnp.where(dt > 0, jnp.sqrt(jnp.where(dt > 0, dt, 1)), 0)  # with a finite gradient
        return dt * self.horizon, root * self._root_horizon

    def _draws(self, keys: list[jax.Array], pair: jax.Array) -> jax.Array:
        def draw() -> jax.Array:
            if not self.system.bridged:
                return noise.normal_pairs(keys[0], self.individual, pair)
            whole, middle = (noise.normals(key, self.individual, pair) for key in keys)
            return lax.complex(whole + middle, whole - middle) * math.sqrt(0.5)

        return stage(pair, draw)

    def _replicate_keys(self, keys: jax.Array) -> list[jax.Array]:
        keys = keys.reshape(keys.shape + (1,) * self.replicate.ndim)
        levels = range(1 + self.system.bridged)
        return [noise.replicate_key(keys, self.replicate, level) for level in levels]

    def _constant(self, spread: Spread) -> jax.Array:
        low = self._own_entry(jnp.asarray(spread.low))
        if spread.width is None or spread.key is None:
            return low
        key = noise.replicate_key(spread.key, self.replicate)
        return low + spread.width * noise.uniforms(key, self.individual).astype(low.dtype)

    def _look_up(self, table: ArrayLike, point: jax.Array) -> jax.Array:
        return self._own_entry(_row(table, point))

    def _own_entry(self, values: jax.Array) -> jax.Array:
        if len(values) == 1:
            return values[0]
        return values.at[self.individual % len(values)].get(mode="promise_in_bounds")

    def _to_all(self, values: jax.Array) -> jax.Array:
        return jnp.broadcast_to(values, self.individual.shape)


def _row(table: ArrayLike, point: jax.Array) -> jax.Array:
    """A row of a table, or its last one past the end."""
    return lax.dynamic_index_in_dim(jnp.asarray(table), point, keepdims=False)


def _each_row(values: jax.Array) -> jax.Array:
    return values[None] if values.ndim else values


def _combine(weights: jax.Array, g: jax.Array) -> ArrayLike:
    return sum(weight * row for weight, row in zip(weights, g, strict=True))


def _interpolate(signal: Signal, time: jax.Array) -> jax.Array:
    values = jnp.asarray(signal.values)
    position = (time - signal.origin) / signal.spacing
    knot = jnp.clip(position.astype(jnp.int32), 0, len(values) - 2)
    left, right = (values.at[knot + ahead].get(mode="promise_in_bounds") for ahead in (0, 1))
    return left + (position - knot.astype(position.dtype)) * (right - left)


@jax.jit
def sample_paths(
    system: System, replicate: ArrayLike, individual: ArrayLike, into: Paths | None = None
) -> Paths:
    """The paths of individuals (n,) in one replicate, in the dtype of the system's arrays.

    `into` is an earlier result to write over. Donated to an outer `jit`, it saves an allocation.
    """
    walk = Walk(system, replicate, individual)
    points, n, p = system.steps + 1, len(walk.individual), len(system.covariates)
    shapes: dict[str, tuple[int, ...]] = {"x": (n,)}
    if walk.shared is None:
        shapes["g"] = (p, n)
    if system.shape is not None:
        shapes["sigma"] = (n,)
    if into is None:
        kept = {name: jnp.zeros((points, *row), walk.start.x.dtype) for name, row in shapes.items()}
    else:
        kept = {name: getattr(into, "state" if name == "x" else name) for name in shapes}

    def two_points(pair: jax.Array, carry: tuple[State, Any]) -> tuple[State, Any]:
        (state, kept), pair = carry, jnp.uint32(pair)
        state, steps = walk.advance(state, pair)
        for half, step in enumerate(steps):  # a point past the last repeats it, in its place
            kept = {
                name: lax.dynamic_update_index_in_dim(
                    table, getattr(step, name), 2 * pair + half, 0
                )
                for name, table in kept.items()
            }
        return state, kept

    end, kept = lax.fori_loop(0, (points + 1) // 2, two_points, (walk.start, kept))
    return Paths(
        state=kept["x"],
        g=kept["g"] if walk.shared is None else walk.shared[..., None],
        sigma=kept.get("sigma", jnp.broadcast_to(walk.scale, (1, n))),
        horizon=jnp.broadcast_to(walk.horizon, n),
        reflections=jnp.zeros(n, jnp.int32) if end.reflections is None else end.reflections,
    )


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
        key: (2,) from `stream_key`. With the name "state", the noise is that of `simulate`.
        drift: (x, beta) -> b, elementwise in x.
        beta: The drift's coefficients.
        x0: (n,) starts, whose dtype the paths follow.
        time: (points,) increasing times, or (n, points) for one grid each.
        sigma: A number, or (n,).
        shape: Elementwise dependence of the diffusion on the state, if any.
        replicate: Which replicate's noise to use.

    Returns:
        The states, (n, points).

    >>> key = noise.stream_key(0, "state")
    >>> halving = lambda x, rate: -rate * x
    >>> euler_paths(key, halving, 0.5, jnp.array([8.0]), jnp.arange(4.0), sigma=0.0).tolist()
    [[8.0, 4.0, 2.0, 1.0]]
    """
    dtype = jnp.result_type(x0, 1.0)
    one = jnp.ones(1, dtype)
    system = System(
        key=key,
        grid=jnp.atleast_2d(jnp.asarray(time, dtype)).T,
        horizon=Spread(one),
        start=Spread(jnp.asarray(x0, dtype)),
        scale=Spread(jnp.atleast_1d(jnp.asarray(sigma, dtype))),
        drift=drift if isinstance(drift, Partial) else Partial(drift),
        beta=jnp.asarray(beta, dtype),
        xi=one,
        shape=shape if shape is None or isinstance(shape, Partial) else Partial(shape),
    )
    return sample_paths(system, replicate, jnp.arange(jnp.size(x0))).state.T
