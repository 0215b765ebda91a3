"""Counter-based noise: a draw depends on (seed, replicate, stream, individual, step) alone.

The generator is Threefry-2x32 (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as
1, 2, 3", 2011). A hash of the seed and the stream's name enciphers the replicate into a key, which
enciphers (individual, step // 2) into two words, which Box-Muller turns into two steps' normals.
Everything is 32-bit arithmetic, so no JAX setting changes a draw.
"""

import hashlib
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from sdebf_jax.counts import check_count
from sdebf_jax.kernels.elementary import polynomial, split
from sdebf_jax.runtime import on_cpu

NOISE_VERSION = 1
"""Changes whenever a seed's draws do, so that a stored run is never resumed with other noise."""

TAIL_BOUND = math.sqrt(64 * math.log(2))
"""No draw exceeds this (6.66) in size. An exact normal does so once in 3.7e10 draws."""

# Threefry's authors know of no statistical flaw from 13 rounds on; 20 is their default, which adds
# a safety margin. Keys are derived rarely, so they get the margin.
_DRAW_ROUNDS, _KEY_ROUNDS = 13, 20
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def _fit(function: Callable[..., np.ndarray], degree: int, low: float, high: float) -> np.ndarray:
    series = np.polynomial.Chebyshev.interpolate(function, degree, domain=[low, high])
    return series.convert(kind=np.polynomial.Polynomial).coef


# Polynomials good to float32 rounding. Unlike `jnp.cos` and `jnp.sin`, they vectorise on a CPU.
_COS = _fit(lambda square: np.cos(np.sqrt(square)), 4, 0, math.pi**2 / 4)
_SIN_OVER_X = _fit(lambda square: np.sinc(np.sqrt(square) / math.pi), 4, 0, math.pi**2 / 4)
_LOG1P_OVER_F = _fit(lambda f: np.log1p(f) / f, 7, math.sqrt(0.5) - 1, math.sqrt(2) - 1)


def key_words(key: ArrayLike) -> jax.Array:
    """The two words (2, ...) of a `stream_key`, a `jax.random.key` or a `jax.random.PRNGKey`."""
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        words = jax.random.key_data(key)  # two for JAX's default generator, more for some others
        return jnp.stack([words[..., 0], words[..., -1]])
    words = jnp.asarray(key, jnp.uint32)
    if words.shape[:1] != (2,):
        raise ValueError(
            f"key must come from stream_key(seed, name) or jax.random.key(seed), and this has the "
            f"shape {words.shape}. For several keys, use jax.vmap."
        )
    return words


def threefry(
    key: ArrayLike, left: ArrayLike, right: ArrayLike, rounds: int = _DRAW_ROUNDS
) -> tuple[jax.Array, jax.Array]:
    """Encipher the counters (left, right) under `key` (2, ...); all three broadcast."""
    k0, k1 = key_words(key)
    k0, k1, a, b = jnp.broadcast_arrays(k0, k1, jnp.uint32(left), jnp.uint32(right))
    schedule = (k0, k1, k0 ^ k1 ^ np.uint32(_PARITY))
    a, b = a + k0, b + k1
    for done in range(1, rounds + 1):
        turn = _ROTATIONS[(done - 1) % 8]
        a = a + b
        b = a ^ ((b << np.uint32(turn)) | (b >> np.uint32(32 - turn)))
        if done % 4 == 0:
            j = done // 4
            a, b = a + schedule[j % 3], b + (schedule[(j + 1) % 3] + np.uint32(j))
    return a, b


def stream_key(seed: int, name: str) -> np.ndarray:
    """The key (2,) of the stream of noise called `name`, for any seed of 0 or more.

    It is a hash taken in Python, so the seed cannot be traced. Batch over `replicate_key` instead.

    >>> stream_key(1, "state").shape
    (2,)
    """
    check_count(seed, "seed", 0, None)
    digest = hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=8).digest()
    return np.frombuffer(digest, "<u4").astype(np.uint32)


def replicate_key(key: ArrayLike, replicate: ArrayLike, level: int = 0) -> jax.Array:
    """The key (2, ...) of a stream in one replicate.

    Args:
        key: From `stream_key`, or a JAX key.
        replicate: Indices below 2^32.
        level: 0 for the stream's steps, and 1 for their midpoints.
    """
    return jnp.stack(threefry(key, replicate, level, _KEY_ROUNDS))


def uniforms(key: ArrayLike, individual: ArrayLike) -> jax.Array:
    """One float32 draw from the open interval (0, 1) for each individual."""
    word, _ = threefry(key, individual, 0)
    return (jnp.float32(word >> np.uint32(9)) + 0.5) * 2.0**-23


def normal_pairs(key: ArrayLike, individual: ArrayLike, pair: ArrayLike) -> jax.Array:
    """The normals of steps 2 pair and 2 pair + 1, as the two parts of a complex64.

    XLA gives a CPU loop one output, so two real arrays would each run the cipher.
    """
    a, b = threefry(key, individual, pair)
    # Signed words, since CPUs convert those to floats in one instruction.
    level = (jnp.float32(jnp.int32(a >> np.uint32(1))) + 0.5) * 2.0**-31
    angle = jnp.float32(lax.bitcast_convert_type(b, jnp.int32)) * (math.pi * 2.0**-32)
    # The fused GPU kernel finds this call by its name, and has the hardware compute it.
    transform = box_muller if on_cpu() else jax.jit(box_muller)
    return transform(level, angle, (a & np.uint32(1)) != 0)


def box_muller(level: jax.Array, angle: jax.Array, opposite: jax.Array) -> jax.Array:
    """sqrt(-2 log level) exp(i angle), negated where `opposite`: the angle covers half a circle."""
    radius = jnp.sqrt(-2 * _log(level))
    radius = jnp.where(opposite, -radius, radius)
    cos, sin = polynomial(_COS, angle * angle), angle * polynomial(_SIN_OVER_X, angle * angle)
    return lax.complex(radius * cos, radius * sin)


def normals(key: ArrayLike, individual: ArrayLike, step: ArrayLike) -> jax.Array:
    """Standard normals in float32, at most `TAIL_BOUND` in size.

    Args:
        key: A JAX key, or (2, ...) from `stream_key` or `replicate_key`.
        individual: indices below 2^32.
        step: indices below 2^32. The three arguments broadcast.

    >>> key = stream_key(1, "state")
    >>> block = normals(key, np.arange(100)[:, None], np.arange(50))
    >>> bool(block[7, 3] == normals(key, 7, 3))
    True
    """
    step = jnp.uint32(step)
    pairs = normal_pairs(key, individual, step >> np.uint32(1))
    return jnp.where(jnp.broadcast_to(step & np.uint32(1), pairs.shape), pairs.imag, pairs.real)


def _log(x: jax.Array) -> jax.Array:
    """log x for a positive, normal float32, without special cases or a division."""
    e, f = split(x)
    return e * math.log(2) + f * polynomial(_LOG1P_OVER_F, f)
