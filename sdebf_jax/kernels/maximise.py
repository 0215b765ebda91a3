"""The maximum of any likelihood, by Optax's L-BFGS from several starts.

Where the likelihood is quadratic in xi and the shifts, they are solved for exactly at every point
and only the other parameters are searched. The search runs in rounds. Each round takes coordinates
in which the curvature at its first point is the identity, so no parameter's units matter.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from sdebf_jax.kernels.interfaces import ConditionallyGaussian, Likelihood, Params
from sdebf_jax.kernels.newton import whitener

MAX_ROUNDS = 10
ROUND_STEPS = 30
MEMORY = 10  # the most pairs of gradients that L-BFGS keeps


class Bounds(NamedTuple):
    """A box. Infinite ends leave a parameter free, and equal ends fix it."""

    low: Params
    high: Params


class Ending(enum.IntEnum):
    """Why a search ended."""

    CONVERGED = 0  # the slope is zero, or points out of the box
    STALLED = 1  # nothing more is gained although there is a slope, as on a corner
    STILL_RISING = 2  # at the limit of steps
    UNDEFINED = 3  # the likelihood is not finite at the start


class Optimum(NamedTuple):
    """Where searches ended. Every array has a first axis with one entry for each start."""

    params: Params
    log_likelihood: Any  # -inf where the status is UNDEFINED
    status: Any  # an `Ending`

    def take(self, index: Any) -> "Optimum":
        """One search, without the first axis."""
        return jax.tree.map(lambda field: field[index], self)

    def best(self) -> "Optimum":
        """The search that ended highest."""
        return self.take(self.log_likelihood.argmax())


@jax.jit
def maximise(likelihood: Likelihood, starts: Params, bounds: Bounds | None = None) -> Optimum:
    """Climb a log likelihood from each start. Use `vmap` for many data sets.

    The results carry no derivatives. That of the maximum is the derivative of
    `likelihood(optimum.params)`, by the envelope theorem.

    Args:
        likelihood: A pytree that maps `Params` to nats. Wrap a plain function in
            `jax.tree_util.Partial`.
        starts: `Params` whose arrays have a first axis, with one entry for each start.
        bounds: The box to stay within.

    >>> from jax.scipy.stats import norm
    >>> def log_density(params):  # of the observations 1 and 3, with mean beta and sd nuisance
    ...     return norm.logpdf(jnp.array([1.0, 3.0]), params.beta, params.nuisance).sum()
    >>> none = jnp.zeros((1, 0))
    >>> starts = Params(none, none, beta=jnp.zeros((1, 1)), nuisance=jnp.full(1, 3.0))
    >>> found = maximise(jax.tree_util.Partial(log_density), starts).best()
    >>> round(float(found.params.beta[0]), 2), round(float(found.params.nuisance), 2)
    (2.0, 1.0)
    """
    return jax.vmap(_climb, (None, 0, None))(*lax.stop_gradient((likelihood, starts, bounds)))


def with_best_linear(likelihood: ConditionallyGaussian, params: Params, moving: Any) -> Params:
    """`params`, with the entries of (xi, shifts) that `moving` marks at their maximum."""
    a, A, _ = likelihood.quadratic(params.beta, params.nuisance)
    held = jnp.where(moving, 0, jnp.concatenate([params.xi, params.shifts]))
    root = whitener(A * jnp.outer(moving, moving))
    linear = held + _times(root.T, _times(root, a - _times(A, held)))
    xi, shifts = jnp.split(linear, [len(params.xi)])
    return params._replace(xi=xi, shifts=shifts)


def _climb(likelihood: Likelihood, start: Params, bounds: Bounds | None) -> Optimum:
    """One search, over the vector theta = (xi, shifts, beta, nuisance)."""
    theta, unravel = ravel_pytree(start)
    eps, endless = jnp.finfo(theta.dtype).eps, jnp.full_like(theta, jnp.inf)
    low, high = (ravel_pytree(end)[0].astype(theta.dtype) for end in bounds or (-endless, endless))
    linear = 0
    if isinstance(likelihood, ConditionallyGaussian):
        linear = len(start.xi) + len(start.shifts)
    # A linear coefficient with a bound is searched like the rest. Those before `first` never are.
    solved = jnp.isinf(low) & jnp.isinf(high) & (jnp.arange(len(theta)) < linear)
    first = 0 if bounds else linear

    def log_likelihood(theta: jax.Array) -> jax.Array:
        return likelihood(unravel(theta))

    def completed(theta: jax.Array) -> jax.Array:
        """theta within the box, and with the solved coefficients at their maximum."""
        theta = jnp.where(theta < low, low, jnp.where(theta > high, high, theta))
        if not linear:
            return theta
        held = unravel(lax.stop_gradient(theta))
        best = with_best_linear(likelihood, held, solved[:linear])  # type: ignore[arg-type]
        # The slope in them is zero, so no derivative need pass through the solution.
        return jnp.where(solved, ravel_pytree(best)[0], theta)

    def directions(theta: jax.Array, nats: jax.Array) -> jax.Array:
        """Rows along which the profile of log L / nats has curvature 1, in the searched entries."""

        def gradient(searched: jax.Array) -> tuple[jax.Array, jax.Array]:
            slope = jax.grad(log_likelihood)(theta.at[first:].set(searched)) / nats
            return -slope, slope[first:]

        hessian, slope = jax.jacfwd(gradient, has_aux=True)(theta[first:])
        curvature = hessian[first:]
        size = jnp.abs(jnp.diagonal(curvature)) + slope**2
        blocked = jnp.where(slope > 0, (theta >= high)[first:], (theta <= low)[first:])
        free = ~blocked & (~solved & (low < high))[first:] & (size > 0)
        unit = jnp.where(free, size**-0.5, 0)
        if linear:  # solving for the linear coefficients flattens the likelihood
            here = unravel(theta)
            A = likelihood.quadratic(here.beta, here.nuisance).A  # type: ignore[attr-defined]
            root = whitener(A * jnp.outer(solved[:linear], solved[:linear]) / nats)
            coupling = jnp.matmul(root, hessian[:linear], precision="highest")
            curvature -= jnp.matmul(coupling.T, coupling, precision="highest")
        # Damping in proportion to the slope keeps steps short along ridges, and ends at the top.
        identity = jnp.eye(len(unit), dtype=theta.dtype)
        damping = jnp.linalg.norm(unit * slope) + eps**0.75
        root = whitener(curvature * jnp.outer(unit, unit) + damping * identity)
        concave = jnp.all(jnp.diagonal(root) > 0)
        return jnp.where(concave, root, identity) * unit[None]

    def one_round(state: _Progress) -> _Progress:
        nats = jnp.maximum(2 * jnp.abs(state.value), 1)
        rows = directions(state.point, nats)

        def moved(z: jax.Array) -> jax.Array:
            return completed(state.point.at[first:].add(_times(rows.T, z)))

        end = _lbfgs(lambda z: log_likelihood(moved(z)) / nats, jnp.zeros_like(theta[first:]))
        point = moved(end.point)
        value = log_likelihood(point)
        rising = value - state.value > eps**0.8 * nats
        return _Progress(point, value, end.slope, rising, state.count + 1)

    theta = completed(theta)
    value = log_likelihood(theta)
    defined = jnp.isfinite(value)
    end = _Progress(theta, value, jnp.zeros_like(value), defined & (first < len(theta)), 0)
    if first < len(theta):
        end = lax.while_loop(lambda now: now.rising & (now.count < MAX_ROUNDS), one_round, end)
    status = jnp.select(
        [~defined, end.rising, end.slope < eps ** (1 / 3)],
        [Ending.UNDEFINED, Ending.STILL_RISING, Ending.CONVERGED],
        Ending.STALLED,
    )
    return Optimum(unravel(end.point), jnp.where(defined, end.value, -jnp.inf), status)


class _Progress(NamedTuple):
    point: jax.Array
    value: jax.Array
    slope: jax.Array  # the length of the gradient, in coordinates without units
    rising: jax.Array  # whether to go on
    count: Any  # of rounds or of steps


def _lbfgs(height: Callable[[jax.Array], jax.Array], start: jax.Array) -> _Progress:
    """Optax's L-BFGS with a stopping rule, for a function whose curvature is of order 1."""
    import optax  # slow to import, and drifts that are linear in beta do without it

    def loss(point: jax.Array) -> jax.Array:
        return -height(point)

    solver = optax.lbfgs(memory_size=min(len(start) + 1, MEMORY))
    eps = jnp.finfo(start.dtype).eps

    def step(carry: tuple[_Progress, jax.Array, Any]) -> tuple[_Progress, jax.Array, Any]:
        now, grad, state = carry
        move, state = solver.update(
            grad, state, now.point, value=-now.value, grad=grad, value_fn=loss
        )
        new_loss, new_grad = (optax.tree_utils.tree_get(state, name) for name in ("value", "grad"))
        gain, slope = -new_loss - now.value, jnp.linalg.norm(new_grad)
        rising = (gain > eps) & (slope > eps**0.5) & (now.count + 1 < ROUND_STEPS)
        taken = jnp.isfinite(gain + slope) & (gain >= -eps)
        after = jax.tree.map(
            lambda new, old: jnp.where(taken, new, old),
            _Progress(now.point + move, -new_loss, slope, rising, now.count + 1),
            now._replace(rising=False),
        )
        return after, new_grad, state

    first_loss, grad = jax.value_and_grad(loss)(start)
    slope = jnp.linalg.norm(grad)
    first = _Progress(start, -first_loss, slope, slope > eps**0.75, 0)
    # Optax makes some of its state in the default float type, whatever that of the point.
    state = jax.tree.map(
        lambda x: x.astype(start.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x,
        solver.init(start),
    )
    return lax.while_loop(lambda carry: carry[0].rising, step, (first, grad, state))[0]


def _times(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    return jnp.sum(matrix * vector[None], axis=1)
