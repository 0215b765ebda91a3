"""Quadrature for a batch of evidences, on every core or in one wide call."""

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
    """`by_quadrature` along a first axis, compiling the fine rule only if it is needed.

    The caller adds the rounding error, and judges the total.
    """
    _, M, k, S = likelihood.cross.shape

    def padded(field: np.ndarray) -> np.ndarray:
        more = [(0, -k % PADDED_DRIFT if size == k else 0) for size in field.shape[1:]]
        return np.pad(field, [(0, 0), *more])

    if outer_size(M, k, S) == 1 < k:  # two rays: idle coefficients cost little, and save compiling
        likelihood, prior = jax.tree.map(padded, (likelihood, prior))
    value, angular_error, radial_error = _in_calls(likelihood, prior, fine=False)
    if len(rough := np.flatnonzero(radial_error > RADIAL_TOLERANCE)):
        likelihood, prior = jax.tree.map(lambda field: field[rough], (likelihood, prior))
        refined = _in_calls(likelihood, prior, fine=True)
        value[rough], angular_error[rough], radial_error[rough] = refined
    return estimate(value, angular_error + radial_error, np.nan, Status.OK, Estimator.QUADRATURE)


def _in_calls(likelihood: Bilinear, prior: ScaledNormal, fine: bool) -> np.ndarray:
    """(3, evidences): the log values, and the angular and radial errors."""
    total, linear = prior.sd.shape
    numbers = NODES * (NODE_NUMBERS + linear)
    size = batch_size(numbers, cpu=CPU_BATCH, most=FINE_BATCH if fine else WIDEST_BATCH)

    def call(start: int) -> jax.Array:
        rows = np.arange(start, start + size)
        some = jax.tree.map(lambda field: field.take(rows, 0, mode="clip"), (likelihood, prior))
        return _integrate(*some, min(size, total - start), fine, on_cpu())

    starts = range(0, total, size)
    results = [call(0)] if len(starts) == 1 else list(concurrently(call, starts))
    return np.concatenate(results)[:total].T


@batch_jit(static_argnums=(3, 4))
def _integrate(
    likelihood: Bilinear, prior: ScaledNormal, count: jax.Array, fine: bool, in_turn: bool
) -> jax.Array:
    """(batch, 3). Taken `in_turn`, each stays in a CPU's cache, and only `count` are computed."""

    def one(problem: tuple[Bilinear, ScaledNormal]) -> jax.Array:
        found = by_rule(*problem, fine)
        return jnp.stack([found.log_value, found.angular_error, found.radial_error])

    if not in_turn:
        return jax.vmap(one)((likelihood, prior))

    def add(j: jax.Array, results: jax.Array) -> jax.Array:
        return results.at[j].set(one(jax.tree.map(lambda field: field[j], (likelihood, prior))))

    return lax.fori_loop(0, count, add, jnp.zeros((len(prior.sd), 3)))
