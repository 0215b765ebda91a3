"""How host code calls kernels: in float64, on every core, leaving the caller's settings alone."""

import collections
import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax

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


def cores() -> int:
    """The number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def in_threads(call: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `call(item)` in order, with a few calls in flight on every core."""
    workers = cores()
    pending: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(workers) as pool:
        try:
            for item in items:
                pending.append(pool.submit(call, item))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def concurrently(call: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`in_threads` for calls of kernels, in float64 and with NumPy values as results.

    XLA runs a cache-sized batch on one core, so concurrent calls are what fills a CPU. The first
    call runs alone, so that the others find its compiled code.
    """

    @float64()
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
