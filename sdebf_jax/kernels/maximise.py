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
from sdebf_jax.kernels.newton import times, whitener

MAX_ROUNDS = 30
ROUND_STEPS = 20
MAX_BACKTRACKS = 12
DAMPINGS = (0.0, *(10.0**power for power in range(-8, 5)))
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

    Differentiating it raises. By the envelope theorem, the derivative of the maximum is that of
    `likelihood(params)`, with `params` found for `lax.stop_gradient(likelihood)`.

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
    return _climb_from_each(likelihood, starts, bounds)


@jax.custom_jvp
def _climb_from_each(likelihood: Likelihood, starts: Params, bounds: Bounds | None) -> Optimum:
    return jax.vmap(_climb, (None, 0, None))(likelihood, starts, bounds)


@_climb_from_each.defjvp
def _refuse_derivatives(primals: Any, tangents: Any) -> Any:
    raise ValueError(
        "maximise has no derivatives. Give it lax.stop_gradient(likelihood), and differentiate "
        "the likelihood at the parameters that it finds."
    )


def with_best_linear(likelihood: ConditionallyGaussian, params: Params, moving: Any) -> Params:
    """`params`, with the entries of (xi, shifts) that `moving` marks at their maximum."""
    a, A, _ = likelihood.quadratic(params.beta, params.nuisance)
    held = jnp.where(moving, 0, jnp.concatenate([params.xi, params.shifts]))
    root = whitener(A * jnp.outer(moving, moving))
    linear = held + times(root.T, times(root, a - times(A, held)))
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
        # Where the likelihood is not concave, take the least further damping that makes it so.
        dampings = jnp.linalg.norm(unit * slope) + jnp.asarray(DAMPINGS, theta.dtype) + eps**0.75
        identity = jnp.eye(len(unit), dtype=theta.dtype)
        curvature = jnp.where(jnp.outer(free, free), curvature * jnp.outer(unit, unit), identity)
        roots = jax.vmap(lambda damping: whitener(curvature + damping * identity))(dampings)
        concave = jnp.all(jnp.diagonal(roots, 0, 1, 2) > 0, axis=1)
        return roots[jnp.argmax(concave)] * unit[None]

    def one_round(state: _Progress) -> _Progress:
        nats = jnp.maximum(2 * jnp.abs(state.value), 1)
        rows = directions(state.point, nats)

        def height(z: jax.Array) -> tuple[jax.Array, jax.Array]:
            point = completed(state.point.at[first:].add(times(rows.T, z)))
            return log_likelihood(point) / nats, point

        end = _lbfgs(height, len(rows), state._replace(value=state.value / nats))
        rising = end.value - state.value / nats > eps**0.8
        return _Progress(end.point, end.value * nats, end.slope, rising, state.count + 1)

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
    rising: Any  # whether to go on
    count: Any  # of rounds or of steps


def _lbfgs(
    height: Callable[[jax.Array], tuple[jax.Array, jax.Array]], size: int, start: _Progress
) -> _Progress:
    """Optax's L-BFGS from z = 0, with a stopping rule.

    Args:
        height: From z (size,) to a value whose curvature is of order 1, and the point for that z.
        size: The length of z.
        start: The point and the value at z = 0.
    """
    import optax  # drifts that are linear in beta do without it

    # Backtracking compiles much faster than Optax's default line search.
    backtracking = optax.scale_by_backtracking_linesearch(
        MAX_BACKTRACKS, decrease_factor=0.3, increase_factor=100.0
    )
    solver = optax.lbfgs(memory_size=min(size + 1, MEMORY), linesearch=backtracking)
    dtype = start.value.dtype
    eps = jnp.finfo(dtype).eps

    def step(carry: tuple[_Progress, jax.Array, Any]) -> tuple[_Progress, jax.Array, Any]:
        before, z, state = carry
        (value, point), grad = jax.value_and_grad(height, has_aux=True)(z)
        gain, slope = value - before.value, jnp.linalg.norm(grad)
        rising = (gain > eps) & (slope > eps**0.5) & (before.count < ROUND_STEPS)
        after = _Progress(point, value, slope, rising | (before.count == 0), before.count + 1)
        taken = jnp.isfinite(gain + slope) & ((gain >= -eps) | (before.count == 0))
        after = jax.tree.map(
            lambda new, old: jnp.where(taken, new, old), after, before._replace(rising=False)
        )
        move, state = solver.update(
            -grad, state, z, value=-value, grad=-grad, value_fn=lambda z: -height(z)[0]
        )
        return after, z + move, state

    z = jnp.zeros(size, dtype)
    # Optax makes some of its state in the default float type, whatever that of the point.
    state = jax.tree.map(
        lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, solver.init(z)
    )
    first = start._replace(slope=jnp.full_like(start.slope, jnp.inf), count=0)
    return lax.while_loop(lambda carry: carry[0].rising, step, (first, z, state))[0]
