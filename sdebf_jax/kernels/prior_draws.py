"""The evidence as the mean likelihood of draws from the prior."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import logsumexp, softmax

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
    draw, params, axis = _sampler(prior, batch_size)
    log_likelihoods = jax.vmap(lambda point: likelihood(params(point)), axis)

    @jax.checkpoint
    def add_batch(index: jax.Array, state: tuple[WeightSums, Any]) -> tuple[WeightSums, Any]:
        sums, batch = state
        log_w = log_likelihoods(batch)
        wanted = jnp.arange(batch_size) < draws - index * batch_size
        log_w = jnp.where(wanted & jnp.isfinite(log_w), log_w, _floor(log_w))
        first = logsumexp(log_w)
        second = 2 * first + jnp.log(jnp.sum(softmax(log_w) ** 2))
        # Each batch is drawn a turn ahead, so it is made once and not in each of its readers.
        following = draw(jax.random.fold_in(key, index + 1))
        return sums.merged(WeightSums(first, second, log_w.max())), following

    batch = draw(jax.random.fold_in(key, 0))
    nothing = jnp.full((), -jnp.inf, jax.eval_shape(log_likelihoods, batch).dtype)
    start = WeightSums(nothing, nothing, nothing), batch
    return lax.fori_loop(0, -(-draws // batch_size), add_batch, start)[0]


def _sampler(prior: Any, count: int) -> tuple[Callable[..., Any], Callable[..., Any], int]:
    """A function from a key to `count` points, one from a point to a draw, and the points' axis."""
    if hasattr(prior, "draw"):
        return functools.partial(prior.draw, count=count), prior.params, 1
    if hasattr(prior, "sample"):
        return lambda key: prior.sample(key, (count,)), lambda point: point, 0
    return lambda key: jax.vmap(prior)(jax.random.split(key, count)), lambda point: point, 0


def _floor(like: jax.Array) -> float:
    """Stands for log 0, so that a batch without any weight gives no NaN."""
    return float(jnp.finfo(like.dtype).min) / 4
