"""Quadrature for a batch of evidences, on every core or in one wide call."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdebf_jax.inference.estimators.results import estimate
from sdebf_jax.kernels._cpu import batch_jit
from sdebf_jax.kernels.evidence import CPU_BATCH, RADIAL_TOLERANCE, WIDEST_BATCH, by_rule
from sdebf_jax.kernels.interfaces import Estimator, LogEvidence, Status
from sdebf_jax.kernels.likelihoods import Bilinear
from sdebf_jax.kernels.polar import ScaledNormal, outer_size
from sdebf_jax.runtime import batch_size, concurrently, on_cpu

FINE_BATCH = 128  # evidences at a time on an accelerator, by the fine rule that few need
# An evidence holds about this many nodes at once, each with these numbers and its coefficients.
NODES, NODE_NUMBERS = 2**12, 32
PADDED_DRIFT = 8  # coefficients


def batch_quadrature(likelihood: Bilinear, prior: ScaledNormal) -> LogEvidence:
    """`by_quadrature` of one problem or a batch, compiling the fine rule only if it is needed.

    The caller judges the errors.
    """
    *batch, M, k, S = likelihood.cross.shape
    fields, structure = jax.tree.flatten((likelihood, prior))
    if outer_size(M, k, S) == 1 < k:  # two rays: idle coefficients cost little, and save compiling
        fields = [np.pad(field, _padding(field.shape, len(batch), k)) for field in fields]
    # Each problem becomes one row, since to send a kernel many small arrays is slow.
    shapes, count = tuple(field.shape[len(batch) :] for field in fields), math.prod(batch)
    rows = np.concatenate([field.reshape(count, -1) for field in fields], axis=1)

    def integrated(rows: np.ndarray, fine: bool) -> np.ndarray:
        numbers = NODES * (NODE_NUMBERS + M + S)
        size = batch_size(numbers, cpu=CPU_BATCH, most=FINE_BATCH if fine else WIDEST_BATCH)

        def call(start: int) -> np.ndarray:
            some = rows.take(np.arange(start, start + size), 0, mode="clip")
            wanted = min(size, len(rows) - start)
            return np.asarray(_integrate(some, wanted, structure, shapes, fine, on_cpu()))[:wanted]

        starts = range(0, len(rows), size)
        return np.concatenate([call(0)] if len(starts) == 1 else list(concurrently(call, starts)))

    found = integrated(rows, fine=False)
    if (rough := found[:, 2] > RADIAL_TOLERANCE).any():
        found[rough] = integrated(rows[rough], fine=True)
    value, error, _ = found.T.reshape(3, *batch)
    return estimate(value, error, np.nan, Status.OK, Estimator.QUADRATURE)


def _padding(shape: tuple[int, ...], skipped: int, k: int) -> list[tuple[int, int]]:
    """What lengthens each axis of beta, which has length k, after the `skipped` axes of a batch."""
    return [(0, -k % PADDED_DRIFT if j >= skipped and n == k else 0) for j, n in enumerate(shape)]


@batch_jit(static_argnums=(2, 3, 4, 5))
def _integrate(
    rows: jax.Array, count: jax.Array, structure: Any, shapes: tuple, fine: bool, in_turn: bool
) -> jax.Array:
    """(rows, 3): each log evidence, its whole error, and the radial rule's part of that.

    Taken `in_turn`, each stays in a CPU's cache, and only the first `count` are computed.
    """

    def one(row: jax.Array) -> jax.Array:
        fields = lax.split(row, list(map(math.prod, shapes)))
        likelihood, prior = structure.unflatten(map(jnp.reshape, fields, shapes))
        found = by_rule(likelihood, prior, fine)
        error = found.error(jnp.finfo(row.dtype).eps)
        return jnp.stack([found.sphere.log_value, error, found.sphere.radial_error])

    if not in_turn:
        return jax.vmap(one)(rows)
    blank = jnp.zeros((len(rows), 3))
    return lax.fori_loop(0, count, lambda j, found: found.at[j].set(one(rows[j])), blank)
