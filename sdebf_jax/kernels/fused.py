"""A whole loop over time as one GPU kernel, written with Pallas for Mosaic GPU.

Each thread takes one group of individuals from the first step to the last, with their states and
sums in its registers. The loop's body is the plain kernel's own, written out by `unrolled`.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdebf_jax.kernels.unrolled import InMemory, entries, unrolled

THREADS = 128  # in a block of the kernel's grid: one warpgroup
_MOST_CARRIED = 320  # numbers in a thread: about 100 fit its registers, and the rest its cache
_MOST_LOADED = 1024  # entries of a shared array that are read once, before the loop


def thread_loop(turns: jax.Array, body: Callable[..., Any], start: Any) -> Any:
    """`lax.fori_loop(0, turns, body, start)` for one thread. Call it under one `jax.vmap`.

    Args:
        turns: At least this many. Threads come in blocks of `THREADS`, which take their most.
        body: It may close over arrays, the thread's own or shared.
        start: A pytree of small arrays.

    Raises:
        NotImplementedError: If `body` does what the kernel cannot.
    """
    carry, structure = jax.tree.flatten(start)
    if sum(array.size for array in carry) > _MOST_CARRIED:
        raise NotImplementedError("A thread cannot hold so many sums.")
    traced = jax.make_jaxpr(body)(jnp.uint32(0), start)

    @jax.custom_batching.custom_vmap
    def loop(turns: jax.Array, constants: list[Any], carry: list[Any]) -> list[Any]:
        return carry  # for its shapes: `vmap` calls `all_threads` in its place

    @loop.def_vmap
    def all_threads(threads: int, batched: Any, turns: Any, constants: Any, carry: Any) -> Any:
        _, own_constants, own_carry = batched
        turns = jnp.broadcast_to(turns, threads).reshape(-1, THREADS).max(axis=1)
        carry = [
            array if own else lax.broadcast(array, (threads,))
            for array, own in zip(carry, own_carry, strict=True)
        ]
        end = _launch(traced.jaxpr, turns, constants, own_constants, carry)
        return end, [True] * len(end)

    constants = list(map(jnp.asarray, traced.consts))
    return jax.tree.unflatten(structure, loop(turns, constants, carry))


def _launch(
    body: Any,
    turns: jax.Array,
    constants: list[jax.Array],
    own: list[bool],
    carry: list[jax.Array],
) -> list[jax.Array]:
    """The carry after the last turn. It, and the constants that are `own`, are (threads, ...)."""
    from jax.experimental import pallas
    from jax.experimental.pallas import mosaic_gpu

    arrays, own, fixed = [*constants, *carry], [*own, *[True] * len(carry)], len(constants)

    def kernel(turns: Any, *references: Any) -> None:
        block = lax.axis_index("block")
        mine = pallas.ds(block * THREADS, THREADS)

        def load(reference: Any, array: jax.Array, own: bool) -> Any:
            if not own and array.ndim == 1 and array.size > _MOST_LOADED:
                return InMemory(reference)
            shape = array.shape[1:] if own else array.shape
            values = (reference[j, mine] if own else reference[j] for j in range(math.prod(shape)))
            return entries((v != 0 if array.dtype == bool else v for v in values), shape)

        loaded = list(map(load, references, arrays, own))

        def turn(index: jax.Array, values: list[list[jax.Array]]) -> list[list[jax.Array]]:
            now = (entries(v, a.shape[1:]) for v, a in zip(values, carry, strict=True))
            pair = entries([jnp.uint32(index)], ())
            after = unrolled(body, *loaded[:fixed], pair, *now, box_muller=_box_muller)
            # What has come to be the same for all threads must still be held by each.
            return [
                [new if np.ndim(new) else jnp.where(old == old, new, new) for old, new in pairs]
                for pairs in map(zip, values, map(np.ravel, after))
            ]

        start = [list(array.flat) for array in loaded[fixed:]]
        end = lax.fori_loop(jnp.int32(0), turns[block], turn, start)
        for reference, values in zip(references[len(arrays) :], end, strict=True):
            for j, value in enumerate(values):
                reference[j, mine] = value

    inputs = list(map(_in_memory, arrays, own))
    lanes = mosaic_gpu.CompilerParams(lowering_semantics=mosaic_gpu.LoweringSemantics.Lane)
    call = mosaic_gpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(a.shape, a.dtype) for a in inputs[fixed:]],
        grid=turns.shape,
        grid_names=("block",),
        compiler_params=lanes,
    )
    ends = call(jnp.int32(turns), *inputs)
    return [end.T.reshape(a.shape) for end, a in zip(ends, carry, strict=True)]


def _box_muller(level: jax.Array, angle: jax.Array, opposite: jax.Array) -> tuple[Any, Any]:
    """`noise.box_muller`, in a third of the instructions and to about 1e-6."""
    # Near 1 the logarithm's error could change its sign, and zero has no reciprocal root.
    square = jnp.abs(_by_hardware("log2", level)) * (2 * math.log(2)) + np.finfo(np.float32).tiny
    radius = square * _by_hardware("rsqrt", square)
    radius = jnp.where(opposite, -radius, radius)
    return radius * _by_hardware("cos", angle), radius * _by_hardware("sin", angle)


def _by_hardware(name: str, x: jax.Array) -> jax.Array:
    """A float32 function as one instruction. Pallas's `approx_math` would reach float64 too."""
    from jax.experimental.pallas import mosaic_gpu

    layout = mosaic_gpu.Layout.WG_STRIDED(x.shape, vec_size=1)
    result = mosaic_gpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)
    inline = mosaic_gpu.inline_mgpu(arg_types=(layout,), return_type=result)
    return inline(lambda _, values: getattr(values, name)(approx=True))(x)


def _in_memory(array: jax.Array, own: bool) -> jax.Array:
    """(entries, threads), so that neighbouring threads read together, or (entries,) if shared."""
    if not array.size:
        return jnp.zeros(1)  # which is never read
    array = jnp.int32(array) if array.dtype == bool else array
    return array.reshape(len(array), -1).T if own else array.ravel()
