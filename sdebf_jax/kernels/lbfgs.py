"""Optax's L-BFGS, with the stopping rule and the status that it lacks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Maximum(NamedTuple):
    """Where one run of the optimiser ended."""

    point: jax.Array
    value: jax.Array  # -inf if the start was not valid
    converged: jax.Array  # the value is finite and the gradient is small
    steps: jax.Array


def maximise(
    objective: Callable[[jax.Array], jax.Array], start: jax.Array, max_steps: int = 200
) -> Maximum:
    """Run L-BFGS on a function whose value and curvature are of order 1. Add `vmap` for starts."""
    import optax

    def loss(point: jax.Array) -> jax.Array:
        return -objective(point)

    solver = optax.lbfgs(memory_size=min(max(len(start), 2), 10))
    tolerance = jnp.finfo(start.dtype).eps ** 0.5

    def step(carry: tuple[Maximum, jax.Array, Any, jax.Array]) -> tuple[Any, ...]:
        (point, height, _, steps), grad, state, _ = carry
        move, state = solver.update(grad, state, point, value=-height, grad=grad, value_fn=loss)
        value, slope = (optax.tree_utils.tree_get(state, name) for name in ("value", "grad"))
        taken = jnp.isfinite(value + jnp.sum(slope)) & (value <= tolerance - height)
        moved, grad = jnp.where(taken, point + move, point), jnp.where(taken, slope, grad)
        small = jnp.linalg.norm(grad) < tolerance
        going = ~small & jnp.any(moved != point) & (steps + 1 < max_steps)
        return (
            Maximum(moved, jnp.where(taken, -value, height), small, steps + 1),
            grad,
            state,
            going,
        )

    value, grad = jax.value_and_grad(loss)(start)
    valid = jnp.isfinite(value + jnp.sum(grad))
    small = valid & (jnp.linalg.norm(grad) < tolerance)
    first = Maximum(start, jnp.where(valid, -value, -jnp.inf), small, jnp.int32(0))
    # Optax makes some of its state in the default float type, whatever that of the point.
    state = jax.tree.map(
        lambda x: x.astype(start.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x,
        solver.init(start),
    )
    return lax.while_loop(lambda carry: carry[3], step, (first, grad, state, valid & ~small))[0]
