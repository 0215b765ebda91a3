"""How host code calls kernels: in float64, on the right device, in batches that suit it."""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from sdebf_jax.threads import cores, in_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

DEVICES = ("auto", "cpu", "gpu")
_CALLS = 4  # of a kernel in flight on an accelerator: enough that it does not wait for the host
_SPARE = 2  # they hold no more than 1 / _SPARE of its memory, since counts of bytes are rough
_UNKNOWN_MEMORY = 2**32  # bytes of a device that does not say
_CPU_POINTS, _POINT_NUMBERS = 512, 2**14  # in one call of `in_batches`, and allowed for each

_unchosen = contextvars.ContextVar("unchosen", default=False)  # the default device is our doing


@contextlib.contextmanager
def device(name: str = "auto") -> Iterator[None]:
    """Run what is inside on the "cpu" or on the "gpu", in this thread.

    With "auto", as outside any such block, only jobs large enough to gain go to a GPU. A choice
    made by `jax.default_device` holds too.

    Raises:
        ValueError: If there is no such device.

    >>> with device("cpu"):
    ...     print(jax.numpy.ones(1).device.platform)
    cpu
    """
    if name not in DEVICES:
        raise ValueError(f"Unknown device {name!r}. Choose from {', '.join(DEVICES)}.")
    if name != "auto" and not _has(name):
        remedy = "pip install 'sdebf_jax[cuda]'" if name == "gpu" else "add cpu to JAX_PLATFORMS"
        raise ValueError(f"JAX finds no {name.upper()}. Use the device 'auto', or {remedy}.")
    with _on(None if name == "auto" else name, unchosen=False):
        yield


@contextlib.contextmanager
def accelerated(worthwhile: bool) -> Iterator[None]:
    """Run a job on an accelerator if that is `worthwhile`, and else on the CPU.

    A device that the user has chosen comes first.
    """
    chosen = jax.default_device.value is not None and not _unchosen.get()
    if chosen or jax.default_backend() == "cpu" or not _has("cpu"):
        yield
    else:
        with _on(jax.default_backend() if worthwhile else "cpu", unchosen=True):
            yield


@contextlib.contextmanager
def _on(where: Any, unchosen: bool) -> Iterator[None]:
    token = _unchosen.set(unchosen)
    try:
        with jax.default_device(where):
            yield
    finally:
        _unchosen.reset(token)


def _has(platform: str) -> bool:
    try:
        return bool(jax.local_devices(backend=platform))
    except RuntimeError:
        return False


def local_devices() -> list[Any]:
    """The devices that `jax.default_device` names, or else all of this process's."""
    chosen = jax.default_device.value
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def platform() -> str:
    """The kind of the default device, such as "cpu" or "gpu"."""
    chosen = jax.default_device.value
    return getattr(chosen, "platform", chosen) or jax.default_backend()


def on_cpu() -> bool:
    """Whether kernels are shaped for a CPU. Either shape is right on any device, if slower."""
    return platform() == "cpu"


def calls_in_flight() -> int:
    """How many threads call kernels at once."""
    return cores() if on_cpu() else _CALLS


def call_memory() -> int:
    """The bytes that one call may hold on an accelerator."""
    statistics = local_devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit", _UNKNOWN_MEMORY) // (_SPARE * _CALLS)


def batch_size(numbers: int, cpu: int, most: int) -> int:
    """How many items to give one call, if each holds this many float64 `numbers` as it works.

    On a CPU it is `cpu`, which suits the cache. On an accelerator it is the largest power of 2
    that fits the memory, up to `most`.
    """
    if on_cpu():
        return cpu
    fitting = max(call_memory() // (8 * int(numbers)), 1)
    return min(2 ** (fitting.bit_length() - 1), most)


@contextlib.contextmanager
def float64() -> Iterator[None]:
    """Set what our kernels need, for this thread and this block only. Also a decorator.

    Unless a device has been chosen, or the job is `accelerated`, they run on the CPU.
    Never put it round a `yield`: the settings would leak to the consumer.
    """
    with (
        accelerated(False) if jax.default_device.value is None else contextlib.nullcontext(),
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
    where, unchosen = jax.default_device.value, _unchosen.get()

    def run(item: Item) -> Result:
        with _on(where, unchosen), float64():
            return call(item)

    return run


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
    yield from in_threads(run, remaining, calls_in_flight())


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


def in_batches(kernel: Callable[..., Result], *arrays: Any) -> Result:
    """Apply a kernel along pytrees' last axis, in batches of one size, so it compiles once.

    An accelerator takes larger ones than a CPU, in fewer round trips.
    """
    count = jax.tree.leaves(arrays)[0].shape[-1]
    size = batch_size(_POINT_NUMBERS, cpu=_CPU_POINTS, most=16 * _CPU_POINTS)

    def batch(start: int) -> Result:
        rows = np.minimum(np.arange(start, start + size), count - 1)
        return kernel(*jax.tree.map(lambda array: array[..., rows], arrays))

    results = map(batch, range(0, count, size))
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1)[..., :count], *results)
