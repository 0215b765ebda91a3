"""All that we ask of XLA's CPU back end. Nothing here changes a result.

Together these make the two long loops, the simulation's and the Kalman filter's, about three times
as fast. On other devices they do nothing. The reducers are part of the first loop, so a pass over a
panel meets `stored` too, and in a table `one_function`. The host's batches of quadratures take
`compiler_options`.

`one_function` and `compiler_options` rest on behaviour that XLA does not document, so they also do
nothing on a version of JAX outside `_TRIED`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from sdebf_jax.runtime import on_cpu

Tree = TypeVar("Tree")

_TRIED = (0, 10, 2), (0, 11, 2)  # the oldest and newest; pyproject.toml allows some on either side
_OPTIONS = {
    # Calls come from every core at once. XLA would split single steps between threads too, which
    # then wait for each other.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "",  # a library that `one_function` could not call
}
if jax.__version_info__ < (0, 11):  # the older code generator, which takes half the time
    _OPTIONS["xla_cpu_use_fusion_emitters"] = False


def _tried() -> bool:
    oldest, newest = _TRIED
    return on_cpu() and oldest <= jax.__version_info__ <= newest


def stored(formula: Callable[..., Tree], *arguments: Any) -> Tree:
    """`formula(*arguments)`, computed once and written to memory.

    XLA's CPU back end would repeat the work in every loop that reads the result. It fuses across
    an `optimization_barrier` but not across a branch, so this is a branch that is always taken.
    """
    if not on_cpu():
        return formula(*arguments)
    compute = jax.jit(lambda: formula(*arguments), inline=True)  # so that it is traced once

    def never() -> Tree:
        return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(compute))

    return lax.cond(lax.optimization_barrier(True), compute, never)


def kept(values: Tree) -> Tree:
    """The same values, computed once and not again in each loop that reads them."""
    return stored(lambda same: same, values)


def joined(parts: Callable[..., Sequence[jax.Array]], *arguments: Any) -> jax.Array:
    """The concatenated `parts(*arguments)`, stored first: to join them as they come is slow."""
    return stored(jnp.concatenate, stored(parts, *arguments))


def real_or_imaginary(pairs: jax.Array, which: int) -> jax.Array:
    """The real parts for 0, the imaginary for 1. A loop that read only one would not vectorise."""
    if not on_cpu():
        return pairs.imag if which else pairs.real
    return pairs.real * (1 - which) + pairs.imag * which


def one_function(compute: Callable[..., Tree], *carried: Any) -> Tree:
    """`compute(*carried)`, which a CPU runs as one native function.

    XLA otherwise dispatches each operation of a loop on every turn, which costs more than a small
    one takes. It aborts the interpreter on operations that it cannot compile this way, so
    `compute` must call only functions that `model.whitelist.built_in` accepts, and must not be
    under `vmap`. Sums and products in it need `compiler_options`.

    Args:
        compute: It closes over all other inputs.
        carried: Large arrays that a loop in it updates and it returns, which then are not copied.
    """
    if not _tried():
        return compute(*carried)
    call = jax.jit(compute, inline=True)
    inputs = jax.make_jaxpr(call)(*carried).consts

    @jax.jit
    def function() -> tuple[jax.Array, Tree]:
        # XLA aborts on such a function if it leaves an input unread, so a flag reads them all.
        read = (jnp.ravel(value)[0] != 0 for value in inputs if jnp.size(value))
        return functools.reduce(jnp.logical_xor, read, jnp.array(False)), call(*carried)

    # These attributes are how XLA marks the small loops that it compiles so by itself.
    flag, result = function()
    flag = set_xla_metadata(flag, xla_cpu_small_call=True, inlineable=False)
    return lax.optimization_barrier((flag, result))[1]


def compiler_options() -> dict[str, Any]:
    """Options for an outermost `jit` that is called from every core at once."""
    return _OPTIONS if _tried() else {}


def batch_jit(**options: Any) -> Callable[[Callable[..., Tree]], Callable[..., Tree]]:
    """`jax.jit` with these options and `compiler_options`, for a kernel that only the host calls.

    The back end is looked up at each call, so importing starts no device.
    """

    def decorate(kernel: Callable[..., Tree]) -> Callable[..., Tree]:
        @functools.cache
        def compiled(for_cpu: bool) -> Callable[..., Tree]:
            return jax.jit(kernel, compiler_options=compiler_options(), **options)

        return functools.wraps(kernel)(lambda *arguments: compiled(on_cpu())(*arguments))

    return decorate
