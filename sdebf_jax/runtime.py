"""How host code calls kernels: in float64, on every core, leaving the caller's settings alone."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from sdebf_jax.threads import in_threads

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextlib.contextmanager
def float64() -> Iterator[None]:
    """Set what our kernels need, for this thread and this block only. Also a decorator.

    Never put it round a `yield`: the settings would leak to the consumer.
    """
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("highest"),
        jax.threefry_partitionable(True),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


def for_threads(call: Callable[[Item], Result]) -> Callable[[Item], Result]:
    """`call` in float64 and on this thread's default device, which another would not inherit."""
    device = jax.default_device.value

    def run(item: Item) -> Result:
        with float64(), jax.default_device(device):
            return call(item)

    return run


def on_cpu() -> bool:
    """Whether kernels are shaped for a CPU. Either shape is right on any device, if slower."""
    return jax.default_backend() == "cpu"


def concurrently(call: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`in_threads` for calls of kernels, in float64 and with NumPy values as results.

    XLA runs a cache-sized batch on one core, so concurrent calls are what fills a CPU. The first
    call runs alone, so that the others find its compiled code.
    """

    @for_threads
    def run(item: Item) -> Result:
        return jax.device_get(call(item))

    remaining = iter(items)
    yield from map(run, itertools.islice(remaining, 1))
    yield from in_threads(run, remaining)


def bucket(size: int, smallest: int, largest: int) -> int:
    """Round a batch size up to `smallest` times a power of 4, so that few shapes are compiled."""
    while smallest < min(size, largest):
        smallest *= 4
    return min(smallest, largest)


def jax_key(*entropy: int) -> jax.Array:
    """A key from whole numbers of any size, whatever generator the caller has made the default."""
    words = np.random.SeedSequence([len(entropy), *entropy]).generate_state(2)
    return jax.random.wrap_key_data(jax.numpy.asarray(words), impl="threefry2x32")


def generator(key: jax.Array) -> np.random.Generator:
    """Randomness for host code, from a key."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def in_batches(kernel: Callable[..., Result], *arrays: Any, size: int = 512) -> Result:
    """Apply a kernel along pytrees' last axis, `size` points at a time, so it compiles once."""
    count = jax.tree.leaves(arrays)[0].shape[-1]

    def batch(start: int) -> Result:
        rows = np.minimum(np.arange(start, start + size), count - 1)
        return kernel(*jax.tree.map(lambda array: array[..., rows], arrays))

    results = map(batch, range(0, count, size))
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1)[..., :count], *results)
