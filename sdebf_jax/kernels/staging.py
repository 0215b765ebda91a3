"""Keep XLA from repeating or scattering the work in a simulation's loop."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Tree = TypeVar("Tree")


def stage(index: jax.Array, compute: Callable[[], Tree]) -> Tree:
    """`compute()`, stored once, in a loop whose counter is `index`.

    XLA's CPU back end ignores `optimization_barrier` when it fuses, and would repeat the work in
    every reader, the noise included. It does not fuse across a branch.
    """
    return lax.platform_dependent(
        cpu=lambda: lax.cond(jnp.int32(index) >= 0, compute, lambda: zeros_like(compute)),
        default=compute,
    )


def zeros_like(compute: Callable[[], Tree]) -> Tree:
    """Zeros in the shapes of `compute()`, which is not run."""
    return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(compute))


def compiler_options(platform: str) -> dict[str, Any]:
    """Options for an outermost `jit` that is called from every core at once.

    XLA would split single steps between threads, which then wait for each other.
    """
    return {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"} if platform == "cpu" else {}


def batch_jit(*static: int) -> Callable[[Callable[..., Tree]], Callable[..., Tree]]:
    """`jax.jit` with `compiler_options`, for a kernel that only host code calls.

    The back end is looked up at the first call, so importing starts no device.
    """

    def decorate(kernel: Callable[..., Tree]) -> Callable[..., Tree]:
        @functools.cache
        def compiled() -> Callable[..., Tree]:
            options = compiler_options(jax.default_backend())
            return jax.jit(kernel, static_argnums=static, compiler_options=options)

        return lambda *arguments: compiled()(*arguments)

    return decorate
