"""Step many individuals through time: the loop body behind kept paths, streams and predictions.

It looks up each individual's clock, covariates and noise, and hands them to `euler_step`. Below,
`...` is the shape of the individuals, and steps go in pairs because normals are drawn in pairs.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from sdebf_jax.kernels import effects, noise
from sdebf_jax.kernels._cpu import real_or_imaginary, stored
from sdebf_jax.kernels.euler import euler_step
from sdebf_jax.kernels.sde import PerIndividual, RandomEffect, Series, Signal, System


class State(NamedTuple):
    """Where a walk has got to."""

    x: jax.Array  # (...)
    z: jax.Array | None = None  # (r, ...) the system's processes
    reflections: jax.Array | None = None  # (...) steps so far that ended below zero


class Step(NamedTuple):
    """One Euler step, with coefficients at its left end. What all individuals share is a scalar."""

    x: jax.Array
    x_next: jax.Array
    dt: jax.Array  # 0 past an individual's last time
    g: jax.Array  # as the data record it: (p,) if shared, else (p, ...)
    drift: jax.Array
    sigma: jax.Array  # the design's, without the truth's effects on it
    true_g: jax.Array  # as the truth's drift takes it


def rows(values: ArrayLike, like: jax.Array) -> jax.Array:
    """`values` (r, ...) with axes added, so that each row broadcasts against a row of `like`."""
    return jnp.expand_dims(values, range(jnp.ndim(values), like.ndim))


def weighted_rows(weights: jax.Array, values: jax.Array) -> jax.Array:
    """sum_j weights[j] * values[j], written out so that it stays elementwise."""
    return functools.reduce(jnp.add, map(jnp.multiply, weights, values))


class Walk:
    """Some individuals of a system, to be stepped through time inside a traced function.

    Args:
        system: The design and truth.
        replicate: Indices below 2^32 that broadcast against `individual`.
        individual: Indices below 2^32, of any shape.

    Attributes:
        start: The `State` at the first time.
        steps: How many it takes to reach every individual's last time.
    """

    def __init__(self, system: System, replicate: ArrayLike, individual: ArrayLike) -> None:
        self.system = system = jax.tree.map(jnp.asarray, system)
        self.individual = jnp.uint32(individual)
        self.replicate = lax.broadcast_to_rank(jnp.uint32(replicate), self.individual.ndim)
        self.horizon = self._constant(system.horizon)
        self.scale = self._constant(system.scale)
        self._grid = self._own_sequence(system.grid)
        self.steps: Any = system.steps
        if self.steps is None:
            # One idle step, if any grid is longer, so that a fault there shows in every block.
            own, every = (jnp.subtract(g.last, g.first).max() for g in (self._grid, system.grid))
            self.steps = jnp.int32(jnp.minimum(own + 1, every))
        self._sources = [
            self._own_sequence(source) if isinstance(source, Series) else source
            for source, _ in system.covariates
        ]
        self._departures, self._sigma_departure = jax.tree.map(
            lambda effect: stored(effects.draw, effect, self.replicate, self.individual),
            (system.effects, system.sigma_effect),
            is_leaf=lambda node: isinstance(node, RandomEffect),
        )
        self._root_horizon = jnp.sqrt(self.horizon)
        self._keys = self._replicate_keys(noise.key_words(system.key)[:, None])
        x = self._to_all(self._constant(system.start))
        self.start = State(x, None, jnp.zeros(x.shape, jnp.int32) if system.reflect else None)
        self._standardisation = None
        if (processes := system.processes) is not None:
            z = jnp.stack([self._to_all(self._constant(start)) for start in processes.start])
            self.start = self.start._replace(z=z)
            self._process_keys = self._replicate_keys(jnp.asarray(processes.key))
            if processes.standardise is not None:
                self._standardisation = self._time_moments(z, rows(processes.standardise, z))

    def advance(self, state: State, pair: jax.Array) -> tuple[State, list[Step]]:
        """Take steps 2 pair and 2 pair + 1."""
        normals = stored(self._normals, self._keys, pair)
        z_normals = None if state.z is None else stored(self._normals, self._process_keys, pair)
        steps, transforms = [], [transform for _, transform in self.system.covariates]
        for half in (0, 1):
            point, x = 2 * pair + half, state.x
            g, sigma = self._covariates(state.z, point, transforms), self.sigma(x)
            others = self.system.recorded
            recorded = g if others is None else self._covariates(state.z, point, others)
            state, drift, dt = stored(self._move, state, g, sigma, point, half, normals, z_normals)
            steps.append(Step(x, state.x, dt, recorded, drift, sigma, g))
        return state, steps

    def time(self, point: jax.Array) -> jax.Array:
        """Each individual's time at a point of its grid."""
        return _look_up(self._grid, point) * self.horizon

    def _move(
        self,
        state: State,
        g: jax.Array,
        sigma: jax.Array,
        point: jax.Array,
        half: int,
        normals: jax.Array,
        z_normals: jax.Array | None,
    ) -> tuple[State, jax.Array, jax.Array]:
        """The next state, the drift and dt, using one half of each pair of normals."""
        system, (x, z, reflections) = self.system, state
        dt, root_dt = self._clock(point)
        drift = effects.own_drift(system, self._departures, x, g, self.time(point))
        sigma = effects.own_sigma(system, self._sigma_departure, sigma, g)
        dW = root_dt * real_or_imaginary(normals[0], half).astype(x.dtype)
        x = euler_step(x, drift, sigma, dt, dW)
        if reflections is not None:
            x, reflections = jnp.abs(x), reflections + (x < 0)
        if z is not None and z_normals is not None:
            z = self._move_processes(z, dt, root_dt, real_or_imaginary(z_normals, half))
        return State(x, z, reflections), self._to_all(drift), dt

    def _move_processes(
        self, z: jax.Array, dt: jax.Array, root_dt: jax.Array, normals: jax.Array
    ) -> jax.Array:
        processes = self.system.processes
        assert processes is not None
        drift = rows(processes.intercept, z) + rows(processes.slope, z) * z
        normals = normals.astype(z.dtype)
        if processes.mixing is not None:
            columns = rows(jnp.asarray(processes.mixing).T, z[None])
            normals = weighted_rows(columns, normals[:, None])
        dW = _each_row(root_dt) * normals
        return euler_step(z, drift, rows(processes.sigma, z), _each_row(dt), dW)

    def sigma(self, x: jax.Array) -> jax.Array:
        """The design's sigma at these states."""
        shape = self.system.shape
        return self.scale if shape is None else self.scale * jnp.asarray(shape(x), x.dtype)

    def _time_moments(self, z: jax.Array, chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Mean over time and 1 / sd of the chosen processes, from a first pass over their noise."""

        def two_steps(pair: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            (now, span, first, second), pair = carry, jnp.uint32(pair)
            draws = stored(self._normals, self._process_keys, pair)
            for half in (0, 1):
                dt, root_dt = self._clock(2 * pair + half)
                weight = _each_row(dt)
                span, first = span + weight, first + weight * (now - z)
                second = second + weight * (now - z) ** 2
                now = self._move_processes(now, dt, root_dt, real_or_imaginary(draws, half))
            return now, span, first, second

        pairs, zero = (self.steps + 1) // 2, jnp.zeros_like(z)
        _, span, first, second = lax.fori_loop(0, pairs, two_steps, (z, *[zero] * 3))
        variance = second / span - (first / span) ** 2
        inverse_sd = lax.rsqrt(jnp.where(chosen & (variance > 0), variance, 1))
        return jnp.where(chosen, z + first / span, 0), inverse_sd

    def _covariates(self, z: jax.Array | None, point: jax.Array, transforms: Any) -> jax.Array:
        """g at a point of the grid, (p,) if shared and else (p, ...)."""
        if z is not None and self._standardisation is not None:
            mean, inverse_sd = self._standardisation
            z = (z - mean) * inverse_sd
        if z is not None and all(part is None for part in (*self._sources, *transforms)):
            return z
        time = self.time(point)
        own = iter(() if z is None else z)
        values = []
        for source, transform in zip(self._sources, transforms, strict=True):
            if source is None:
                value = next(own)
            elif isinstance(source, Signal):
                value = _interpolate(source, time)
            else:
                value = _look_up(source, point)
            values.append(value if transform is None else transform(value).astype(value.dtype))
        if not self.system.shares_covariates:
            values = [self._to_all(value) for value in values]
        return stored(jnp.stack, values) if values else jnp.zeros(0, time.dtype)

    def _clock(self, point: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The step from a point, and its square root."""
        left, right = (_look_up(self._grid, point + ahead) for ahead in (0, 1))
        dt = right - left
        root = jnp.where(dt > 0, jnp.sqrt(jnp.where(dt > 0, dt, 1)), 0)  # with a finite gradient
        return dt * self.horizon, root * self._root_horizon

    def _normals(self, keys: list[jax.Array], pair: jax.Array) -> jax.Array:
        """(streams, ...): the normals of two steps, as real and imaginary parts."""
        if not self.system.bridged:
            return noise.normal_pairs(keys[0], self.individual, pair)
        whole, middle = (noise.normals(key, self.individual, pair) for key in keys)
        return lax.complex((whole + middle) * math.sqrt(0.5), (whole - middle) * math.sqrt(0.5))

    def _replicate_keys(self, keys: jax.Array) -> list[jax.Array]:
        """For r streams (2, r), the keys of their steps, and of their midpoints if bridged."""
        keys = keys.reshape(keys.shape + (1,) * self.replicate.ndim)
        levels = range(1 + self.system.bridged)
        return [noise.replicate_key(keys, self.replicate, level) for level in levels]

    def _constant(self, spread: PerIndividual) -> jax.Array:
        """Each individual's value, or a scalar if all have the same."""
        low = self._own_entry(jnp.asarray(spread.low))
        if spread.width is None or spread.key is None:
            return low
        key = noise.replicate_key(spread.key, self.replicate)
        return low + spread.width * noise.uniforms(key, self.individual).astype(low.dtype)

    def _own_sequence(self, series: Series) -> Series:
        ends = (self._own_entry(jnp.uint32(end)) for end in (series.first, series.last))
        return Series(series.values, *ends)

    def _own_entry(self, values: jax.Array) -> jax.Array:
        if len(values) == 1:
            return values[0]
        return values.at[self.individual % len(values)].get(mode="promise_in_bounds")

    def _to_all(self, values: jax.Array) -> jax.Array:
        return jnp.broadcast_to(values, self.individual.shape)


def _look_up(series: Series, point: jax.Array) -> jax.Array:
    index = jnp.minimum(series.first + point, series.last)
    return jnp.asarray(series.values).at[index].get(mode="promise_in_bounds")


def _each_row(values: jax.Array) -> jax.Array:
    return values[None] if values.ndim else values


def _interpolate(signal: Signal, time: jax.Array) -> jax.Array:
    values = jnp.asarray(signal.values)
    position = (time - signal.origin) / signal.spacing
    knot = jnp.clip(position.astype(jnp.int32), 0, len(values) - 2)
    left, right = (values.at[knot + ahead].get(mode="promise_in_bounds") for ahead in (0, 1))
    return left + (position - knot.astype(position.dtype)) * (right - left)
