"""The mathematics of each drift family, as pure functions of the state.

Arrays that depend on the data come first, to be bound with `Partial`.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, xlogy

SHAPE_SD = 2.0  # default prior sd of a non-linear drift's coefficients, on the standardised state


def polynomial(x: jax.Array, beta: jax.Array) -> jax.Array:
    """b0 + b1 x + ..., by Horner's rule; zero for no coefficients."""
    if len(beta) == 0:
        return jnp.zeros_like(x)
    value = beta[-1] + jnp.zeros_like(x)
    for j in range(len(beta) - 2, -1, -1):
        value = value * x + beta[j]
    return value


def logistic(x: jax.Array) -> jax.Array:
    return jnp.stack([x, x**2])


def gompertz(x: jax.Array) -> jax.Array:
    return jnp.stack([x, xlogy(x, x)])


def double_well(x: jax.Array) -> jax.Array:
    return jnp.stack([x, x**3])


def hinges(knots: jax.Array, x: jax.Array) -> jax.Array:
    """1, x and (x - knot)+ for each knot."""
    return jnp.stack([jnp.ones_like(x), x, *(jnp.maximum(x - knot, 0) for knot in knots)])


def natural_spline(knots: jax.Array, x: jax.Array) -> jax.Array:
    """1, x and the natural cubic spline terms, scaled to the units of x; linear past the ends."""
    width = knots[-1] - knots[0]

    def cubed(knot: jax.Array) -> jax.Array:
        beyond = jnp.maximum(x - knot, 0) ** 3 - jnp.maximum(x - knots[-1], 0) ** 3
        return beyond / ((knots[-1] - knot) * width)

    last = cubed(knots[-2])
    return jnp.stack([jnp.ones_like(x), x, *(cubed(knot) - last for knot in knots[:-2])])


def combine(features: Callable[..., jax.Array], x: jax.Array, beta: jax.Array) -> jax.Array:
    """sum_k beta_k features_k(x)."""
    return sum((beta[k] * row for k, row in enumerate(features(x))), jnp.zeros_like(x))


def unit_responses(b: Callable[..., jax.Array], identity: jax.Array, x: jax.Array) -> jax.Array:
    """The features of a function b(x, beta) that is linear in beta."""
    return jnp.stack([b(x, unit) for unit in identity])


def michaelis_menten(x: jax.Array, beta: jax.Array) -> jax.Array:
    return beta[0] * x / (jnp.abs(beta[1]) + x)


def standard_michaelis_menten(typical: jax.Array, x: jax.Array, e: jax.Array) -> jax.Array:
    """The half-saturation constant is log-normal about a typical state."""
    return x / (typical * jnp.exp(SHAPE_SD * e[0]) + x)


def free_hinges(x: jax.Array, beta: jax.Array) -> jax.Array:
    """A piecewise linear drift whose coefficients are followed by its knots."""
    count = len(beta) // 2 + 1
    return combine(lambda state: hinges(beta[count:], state), x, beta[:count])


def standard_free_hinges(quantiles: jax.Array, x: jax.Array, e: jax.Array) -> jax.Array:
    """Knots are ordered uniform draws between two quantiles; slopes are independent normals.

    Breaking the remaining interval knot by knot orders them, so no mode merely relabels another.
    """
    low, centre, high = quantiles
    pieces = len(e) // 2
    slopes, state = e[:pieces], (x - centre) / (high - low)
    value, rest = slopes[0] * state, jnp.ones(())
    for j in range(1, pieces):
        rest = rest * ndtr(-e[pieces + j]) ** (1 / (pieces - j))
        knot = (high - centre) / (high - low) - rest
        value += (slopes[j] - slopes[j - 1]) * (
            jnp.maximum(state - knot, 0) - jnp.maximum(-knot, 0)
        )
    return value + e[pieces] / 4


def standardised(
    b: Callable[..., jax.Array], centre: jax.Array, scale: jax.Array, x: jax.Array, e: jax.Array
) -> jax.Array:
    return b((x - centre) / scale, SHAPE_SD * e)


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """A user's sigma(x), b(x, beta) or b(x, beta, t), written for one state, applied to many."""

    function: Callable[..., jax.Array]

    def __call__(self, x: jax.Array, *others: jax.Array) -> jax.Array:
        beta, points = others[:1], jnp.broadcast_arrays(x, *others[1:])

        def one(state: jax.Array, *time: jax.Array) -> jax.Array:
            return jnp.reshape(self.function(state, *beta, *time), ())

        values = jax.vmap(one)(*map(jnp.ravel, points))
        return values.reshape(points[0].shape).astype(jnp.result_type(x, float))


@dataclasses.dataclass(frozen=True)
class Stacked:
    """A user's basis functions, each written for one state, as features of shape (k, ...)."""

    functions: tuple[Callable[..., jax.Array], ...]

    def __call__(self, x: jax.Array) -> jax.Array:
        def one(state: jax.Array) -> jax.Array:
            return jnp.stack([jnp.asarray(f(state), state.dtype) for f in self.functions])

        return jax.vmap(one, out_axes=1)(jnp.ravel(x)).reshape(len(self.functions), *jnp.shape(x))


@jax.jit
def _tangents(b: Callable[..., jax.Array], x: jax.Array, beta: jax.Array) -> jax.Array:
    slope = jax.jvp(lambda state: b(state, beta), (x,), (jnp.ones_like(x),))[1]
    return jnp.column_stack([slope, x * slope, b(x, beta), jax.jacfwd(b, 1)(x, beta)])


def symmetries(b: Callable[..., jax.Array], size: int, states: np.ndarray) -> tuple[bool, bool]:
    """Whether a continuous family b(x, beta) absorbs a shift of the state, and a change of unit.

    It does if b'(x), or x b'(x), is a combination of b and its derivatives in beta.
    """
    x = np.concatenate([np.linspace(-3.05, 3.1, 64), np.quantile(states, np.linspace(0, 1, 64))])
    absorbed = np.ones(2, bool)
    for beta in np.random.default_rng(0).uniform(0.3, 1.3, (2, size)):
        rows = np.asarray(_tangents(b, x, beta))
        rows = rows[np.isfinite(rows).all(axis=1)]
        rows = rows / np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-100)
        moves, span = rows[:, :2], rows[:, 2:]
        misfit = moves - span @ np.linalg.lstsq(span, moves)[0]
        absorbed &= (len(rows) > 2 * size + 2) & (np.abs(misfit).max(axis=0, initial=0) < 1e-7)
    return bool(absorbed[0]), bool(absorbed[1])
