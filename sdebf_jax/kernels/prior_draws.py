"""The evidence as the mean likelihood of draws from the prior."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import logsumexp

from sdebf_jax.kernels.interfaces import Estimator, LogEvidence, Status

MIN_ESS = 200
MAX_SHARE = 0.02  # of the total weight in one draw; with more, larger ones are likely to be missing
MAX_ERROR = 0.1


class WeightSums(NamedTuple):
    """Logarithms of what the estimate needs of the likelihoods w."""

    first: jax.Array  # sum w
    second: jax.Array  # sum w^2
    largest: jax.Array  # max w

    def merged(self, other: "WeightSums") -> "WeightSums":
        """Those of both sets of draws."""
        return WeightSums(
            jnp.logaddexp(self.first, other.first),
            jnp.logaddexp(self.second, other.second),
            jnp.maximum(self.largest, other.largest),
        )

    def evidence(self, draws: Any) -> LogEvidence:
        """The mean of `draws` likelihoods, with its standard error."""
        finite = self.first > _floor(self.first) / 2
        ess = jnp.where(finite, jnp.exp(2 * self.first - self.second), 0)
        error = jnp.sqrt(jnp.maximum(1 / ess - 1 / draws, 0))  # rounding can dip below 0
        enough = (ess >= MIN_ESS) & (jnp.exp(self.largest - self.first) <= MAX_SHARE)
        status = jnp.select(
            [~finite, ~enough, error >= MAX_ERROR],
            [Status.NOT_FINITE.value, Status.FEW_DRAWS.value, Status.INACCURATE.value],
            Status.OK.value,
        )
        value = jnp.where(finite, self.first - jnp.log(draws), -jnp.inf)
        return LogEvidence(value, error, ess, status, jnp.full_like(status, Estimator.PRIOR.value))


def prior_draw_evidence(
    key: jax.Array,
    likelihood: Callable[[Any], jax.Array],
    prior: Any,
    draws: int = 2**16,
    batch_size: int = 2**10,
) -> LogEvidence:
    """The log of the mean likelihood of prior draws, in memory that follows `batch_size`.

    It collapses once the posterior is much narrower than the prior, and the status then says so.

    Args:
        key: A JAX key.
        likelihood: The log likelihood of one draw. A value that is not finite counts as -inf.
        prior: A function of a key that gives one draw, an object with `sample(key, shape)` such as
            a NumPyro distribution, or a `Prior`. A draw may be any pytree.
        draws: How many draws, as a Python integer.
        batch_size: How many of them to hold at once.

    >>> found = prior_draw_evidence(jax.random.key(0), lambda b: b - b**2 / 2, jax.random.normal)
    >>> bool(found.reliable & (abs(found.value + 0.0966) < 4 * found.error))
    True
    """
    if draws < 1 or batch_size < 1:
        raise ValueError(f"draws and batch_size must be positive, got {draws} and {batch_size}.")
    return weight_sums(key, likelihood, prior, draws, min(batch_size, draws)).evidence(draws)


def weight_sums(
    key: jax.Array, likelihood: Callable[[Any], jax.Array], prior: Any, draws: Any, batch_size: int
) -> WeightSums:
    """The sums behind `prior_draw_evidence`. Here `draws` may be traced, at the price of `grad`."""

    def log_likelihoods(index: jax.Array) -> jax.Array:
        return _log_likelihoods(jax.random.fold_in(key, index), likelihood, prior, batch_size)

    @jax.checkpoint
    def add_batch(index: jax.Array, sums: WeightSums) -> WeightSums:
        log_w = log_likelihoods(index)
        wanted = jnp.arange(batch_size) < draws - index * batch_size
        log_w = jnp.where(wanted & jnp.isfinite(log_w), log_w, _floor(log_w))
        return sums.merged(WeightSums(logsumexp(log_w), logsumexp(2 * log_w), log_w.max()))

    nothing = jnp.full((), -jnp.inf, jax.eval_shape(log_likelihoods, 0).dtype)
    start = WeightSums(nothing, nothing, nothing)
    return lax.fori_loop(0, -(-draws // batch_size), add_batch, start)


def _log_likelihoods(
    key: jax.Array, likelihood: Callable[[Any], jax.Array], prior: Any, count: int
) -> jax.Array:
    """(count,): at draws from any of the three kinds of prior."""
    if hasattr(prior, "draw"):
        return jax.vmap(lambda z: likelihood(prior.params(z)), 1)(prior.draw(key, count))
    if hasattr(prior, "sample"):
        return jax.vmap(likelihood)(prior.sample(key, (count,)))
    return jax.vmap(lambda key: likelihood(prior(key)))(jax.random.split(key, count))


def _floor(like: jax.Array) -> float:
    """Stands for log 0, so that a batch without any weight gives no NaN."""
    return float(jnp.finfo(like.dtype).min) / 4
