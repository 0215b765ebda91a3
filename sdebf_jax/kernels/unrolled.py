"""Write out a traced function of small arrays as operations on their single entries.

A GPU thread holds numbers, not arrays, and Mosaic GPU cannot slice or stack them. So here an array
is a NumPy array of objects, each a traced scalar or a vector with one number for each thread.
NumPy does the slicing and stacking while the kernel is traced, and only arithmetic is left.
A complex entry is a pair of real ones. What cannot be written out raises `NotImplementedError`.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

_ARITHMETIC = """abs add and atan2 bitcast_convert_type convert_element_type cos div eq erf exp
    ge gt integer_pow le log lt max min mul ne neg not or rsqrt shift_left shift_right_arithmetic
    shift_right_logical sign sin square sub tanh xor"""
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}  # and where each keeps its function


class InMemory(NamedTuple):
    """A long array (size,) that stays in memory. All threads read the same entry at a time."""

    reference: Any


def entries(values: Iterable[Any], shape: Sequence[int]) -> np.ndarray:
    """An array of objects."""
    return np.fromiter(values, object).reshape(shape)


def unrolled(function: Any, *arguments: Any, **replaced: Callable[..., Any]) -> list[np.ndarray]:
    """The results of a jaxpr.

    Args:
        function: The jaxpr.
        arguments: Its constants and then its arguments, each from `entries` or `InMemory`.
        replaced: By name, a function of single entries to take the place of a jitted one.
    """
    known = dict(zip([*function.constvars, *function.invars], arguments, strict=True))

    def read(variable: Any) -> Any:
        if isinstance(variable, Literal):
            aval: Any = variable.aval
            return _constant(np.asarray(variable.val, aval.dtype))
        return known[variable]

    for equation in function.eqns:
        results = _apply(equation, replaced, *map(read, equation.invars))
        several = equation.primitive.multiple_results
        known.update(zip(equation.outvars, results if several else [results], strict=True))
    return list(map(read, function.outvars))


def _apply(equation: Any, replaced: dict[str, Any], *inputs: Any) -> Any:
    name, options = equation.primitive.name, equation.params
    if name == "jit" and options["name"] in replaced:
        return [_entrywise(replaced[options["name"]], inputs)]
    if name in _CALLS:
        called = options[_CALLS[name]]
        return unrolled(called.jaxpr, *map(_constant, called.consts), *inputs, **replaced)
    if name == "reduce":
        return _reduce(options["jaxpr"].jaxpr, inputs[: len(inputs) // 2], *options["dimensions"])
    if any(isinstance(one, InMemory) for one in inputs):
        if name != "dynamic_slice" or options["slice_sizes"] != (1,) or jnp.ndim(inputs[1].item()):
            raise NotImplementedError("Threads cannot read different entries of one array.")
        return entries([inputs[0].reference[jnp.int32(inputs[1].item())]], (1,))
    if name in _LAYOUT:
        return _LAYOUT[name](*inputs, **options)
    return _entrywise(_on_entries(equation), inputs)


def _entrywise(function: Callable[..., Any], arrays: Sequence[np.ndarray]) -> np.ndarray:
    arrays = np.broadcast_arrays(*arrays)
    return entries(map(function, *(array.flat for array in arrays)), arrays[0].shape)


def _on_entries(equation: Any) -> Callable[..., Any]:
    name, dtypes = equation.primitive.name, [v.aval.dtype for v in equation.invars]
    result = equation.outvars[0].aval.dtype
    if name == "bitcast_convert_type" and dtypes[0].kind in "iu" and result.kind in "iu":
        # Mosaic GPU would keep the word's old signedness. A conversion has the same bits.
        return lambda word: lax.convert_element_type(word, result)
    if name in _SPECIAL:
        return _SPECIAL[name]
    if name in _ARITHMETIC.split() and all(dtype.kind != "c" for dtype in (*dtypes, result)):
        return functools.partial(equation.primitive.bind, **equation.params)
    raise NotImplementedError(f"The operation {name!r} cannot be written out.")


def _constant(values: Any) -> np.ndarray:
    return entries(np.ravel(values), np.shape(values))


def _reduce(combine: Any, arrays: Sequence[np.ndarray], axis: int) -> list[np.ndarray]:
    rows = zip(*(_unstack(array, axis=axis) for array in arrays), strict=True)
    return list(functools.reduce(lambda a, b: tuple(unrolled(combine, *a, *b)), rows))


def _unstack(array: np.ndarray, *, axis: int) -> list[np.ndarray]:
    return [np.moveaxis(array, axis, 0)[i, ...] for i in range(array.shape[axis])]


def _broadcast(array: np.ndarray, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(array, new), shape)


def _slice(array: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    index: Any = (*map(slice, start_indices, limit_indices, strides or [1] * array.ndim), ...)
    return array[index]


_LAYOUT: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "reduce_sum": lambda array, *, axes, **_: array.sum(axes, keepdims=True).squeeze(axes),
    "reshape": lambda array, *, new_sizes, **_: array.reshape(new_sizes),
    "slice": _slice,
    "split": lambda array, *, sizes, axis: np.split(array, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda array, *, dimensions: array.squeeze(dimensions),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "transpose": lambda array, *, permutation: array.transpose(permutation),
    "unstack": _unstack,
}
_SPECIAL: dict[str, Callable[..., Any]] = {
    "complex": lambda real, imaginary: (real, imaginary),
    "real": lambda pair: pair[0],
    "imag": lambda pair: pair[1],
    "sqrt": lambda x: jnp.where(x == 0, x, x * lax.rsqrt(x)),  # Mosaic GPU has none in jax 0.10
    "select_n": lambda *values: lax.select_n(*jnp.broadcast_arrays(*values)),
}
