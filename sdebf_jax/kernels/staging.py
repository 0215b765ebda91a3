"""How XLA is asked to compile our loops. Nothing here changes a result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from sdebf_jax.runtime import on_cpu

Tree = TypeVar("Tree")

_CPU_OPTIONS = {
    # Calls come from every core at once. XLA would split single steps between threads too, which
    # then wait for each other.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "",  # a library that `one_function` could not call
}
_UNTESTED = (0, 12)  # the first version of JAX on which `one_function` has not been tried
_NEEDS_RUNTIME = ("sort", "top_k", "scatter", "fft", "conv_", "rng_", "ragged")
_ALSO_PLAIN = ("xla_metadata_value", "add_any", "stack", "unstack", "tile")


def stage(index: jax.Array, compute: Callable[[], Tree]) -> Tree:
    """`compute()`, stored once. `index` is a counter or a flag whose value XLA cannot foresee.

    XLA's CPU back end ignores `optimization_barrier` when it fuses, and would repeat the work in
    every reader, the noise included. It does not fuse across a branch.
    """
    if not on_cpu():
        return compute()
    once = jax.jit(compute, inline=True)  # so that it is traced once
    return lax.cond(jnp.int32(index) >= 0, once, lambda: zeros_like(once))


def joined(index: jax.Array, parts: Callable[[], Sequence[jax.Array]]) -> jax.Array:
    """`jnp.concatenate(parts())`, staged. Partition that are joined as they are made are slow."""
    values = stage(index, parts)
    return stage(index, lambda: jnp.concatenate(values))


def zeros_like(compute: Callable[[], Tree]) -> Tree:
    """Zeros in the shapes of `compute()`, which is not run."""
    return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(compute))


def one_function(compute: Callable[..., Tree], *carried: Any) -> Tree:
    """`compute(*carried)`, which a CPU runs as one native function.

    XLA otherwise dispatches each operation of a loop on every turn, which costs more than a small
    one takes. Work that calls XLA's runtime, as a user's drift might, is left to that way.
    Sums and products in it need `compiler_options`, and on a CPU it must not be under `vmap`.

    Args:
        compute: It closes over all other inputs.
        carried: Large arrays that a loop in it updates and it returns, which then are not copied.
    """
    if not on_cpu() or jax.__version_info__ >= _UNTESTED:
        return compute(*carried)
    call = jax.jit(compute, inline=True)
    traced = jax.make_jaxpr(call)(*carried)
    if not _self_contained(traced):
        return call(*carried)

    @jax.jit
    def function() -> tuple[jax.Array, Tree]:
        # XLA aborts on such a function if it leaves an input unread, so a flag reads them all.
        read = (jnp.ravel(value)[0] != 0 for value in traced.consts if jnp.size(value))
        return functools.reduce(jnp.logical_xor, read, jnp.array(False)), call(*carried)

    # These attributes are how XLA marks the small loops that it compiles so by itself.
    flag, result = function()
    flag = set_xla_metadata(flag, xla_cpu_small_call=True, inlineable=False)
    return lax.optimization_barrier((flag, result))[1]


def _self_contained(jaxpr: Any) -> bool:
    def plain(equation: Any) -> bool:
        name = equation.primitive.name
        inner = [part for part in jax.tree.leaves(equation.params) if hasattr(part, "eqns")]
        known = inner or hasattr(lax, f"{name}_p") or name in _ALSO_PLAIN
        needy = any(word in name for word in _NEEDS_RUNTIME)
        return bool(known) and not needy and all(map(_self_contained, inner))

    return all(map(plain, jaxpr.eqns))


def compiler_options() -> dict[str, Any]:
    """Options for an outermost `jit` that is called from every core at once."""
    return _CPU_OPTIONS if on_cpu() else {}


def batch_jit(
    *static: int, donate: int | None = None
) -> Callable[[Callable[..., Tree]], Callable[..., Tree]]:
    """`jax.jit` with `compiler_options`, for a kernel that only host code calls.

    The back end is looked up at the first call, so importing starts no device.
    """

    def decorate(kernel: Callable[..., Tree]) -> Callable[..., Tree]:
        @functools.cache
        def compiled() -> Callable[..., Tree]:
            options = compiler_options()
            return jax.jit(
                kernel, static_argnums=static, donate_argnums=donate, compiler_options=options
            )

        return lambda *arguments: compiled()(*arguments)

    return decorate
