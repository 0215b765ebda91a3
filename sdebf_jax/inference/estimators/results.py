"""What the estimators hand back on the host: evidences, and the weighted draws behind them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sdebf_jax.kernels.interfaces import Estimator, LogEvidence, Params, Status

_FAILURES = {
    Status.UNDEFINED_DRIFT: "The drift is undefined on these states for every draw from the prior.",
    Status.COLLINEAR_DRIFT: (
        "The terms of the drift {drift!r} are collinear on these states, so the default prior is "
        "undefined. Use fewer terms, or poly:K for powers."
    ),
}


class Sample(NamedTuple):
    """Weighted points from a posterior, and the evidence that they estimate."""

    points: np.ndarray  # (count, ...), in the sampler's own coordinates
    weights: np.ndarray  # (count,), summing to 1
    evidence: LogEvidence
    # From some points to their coefficients, along a last axis. It draws any that are not in them.
    params: Callable[[np.ndarray, np.random.Generator], Params] | None = None

    @property
    def sound(self) -> bool:
        """Whether the stated error can be believed."""
        return self.evidence.status in (Status.OK, Status.INACCURATE)

    def draws(self, count: int, rng: np.random.Generator) -> Params:
        """Equally weighted draws of the coefficients, in random order along a last axis."""
        assert self.params is not None
        return self.params(self.points[resampled(self.weights, count, rng)], rng)

    def amended(self, **changes: Any) -> "Sample":
        """With some fields of the evidence replaced."""
        return self._replace(evidence=self.evidence._replace(**changes))


def resampled(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """(count,): positions drawn systematically by their weights, in random order."""
    levels = (np.arange(count) + rng.random()) / count
    return rng.permutation(np.searchsorted(np.cumsum(weights), levels).clip(max=len(weights) - 1))


def estimate(value: Any, error: Any, ess: Any, status: Any, estimator: Any) -> LogEvidence:
    """An evidence of NumPy arrays in the shape of `value`, which may be written to."""
    fields = [np.empty(np.shape(value), dtype) for dtype in (float, float, float, "i1", "i1")]
    for field, given in zip(fields, (value, error, ess, status, estimator), strict=True):
        field[...] = given
    return LogEvidence(*fields)


def failed(status: Status, shape: tuple[int, ...] = ()) -> LogEvidence:
    """Evidences that could not be computed."""
    return estimate(np.full(shape, np.nan), np.inf, np.nan, status, Estimator.NONE)


def held_to(found: LogEvidence, limit: float) -> LogEvidence:
    """Mark as inaccurate what has an error above `limit`, and no worse fault."""
    finite = np.isfinite(found.value) & np.isfinite(found.error)
    verdict = np.where(found.error <= limit, Status.OK.value, Status.INACCURATE.value)
    verdict = np.where(finite, verdict, Status.NOT_FINITE.value)
    status = np.where(found.status <= Status.INACCURATE.value, verdict, found.status)
    error = np.where(finite, found.error, np.inf)
    return estimate(found.value, error, found.ess, status, found.estimator)


def take(found: LogEvidence, index: Any) -> LogEvidence:
    """Some of a batch."""
    return jax.tree.map(lambda field: field[index], found)


def put(found: LogEvidence, index: Any, other: LogEvidence) -> None:
    """Write `other` over some of a batch."""
    for mine, theirs in zip(found, other, strict=True):
        mine[index] = theirs


def stack(parts: Sequence[LogEvidence]) -> LogEvidence:
    """A batch along a new first axis."""
    return jax.tree.map(lambda *fields: np.stack(fields), *parts)


def estimator_name(code: Any) -> str:
    """What the user calls an `Estimator`."""
    return Estimator(int(code)).name.lower()


def failure(status: Any, drift: str) -> str | None:
    """Why a model cannot be scored at all on its data, if that is what the status says."""
    message = _FAILURES.get(Status(int(status)))
    return message and message.format(drift=drift)


def refuse_failures(found: LogEvidence, drift: str) -> None:
    """Raise the `failure` of any evidence of a batch."""
    for status in set(np.ravel(found.status).tolist()):
        if message := failure(status, drift):
            raise ValueError(message)
