"""The error and the cost of each estimator, in a sweep whose models name theirs.

Models that differ only in their names, methods and draws have the same evidence. The most
reliable of them is the reference, against which the others' actual errors are measured.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sdebf_jax.model.model import Model
from sdebf_jax.studies.rates import finite_mean


class EstimatorUse(NamedTuple):
    """How one model's evidences were computed."""

    method: str
    draws: int | None  # the most that the method may use
    seconds: np.ndarray  # (len(n),) for one evidence by itself, once compiled
    reference: str  # a model's name, which may be its own


class Accuracy(NamedTuple):
    """An `EstimatorUse`, and its errors in nats. The arrays have the shape (len(n),)."""

    method: str
    draws: int | None
    seconds: np.ndarray
    reference: str
    actual_error: np.ndarray  # root mean square, against the reference; NaN for that model itself
    bias: np.ndarray  # the mean of the same differences
    stated_error: np.ndarray  # root mean square of the errors that the method gives
    reliable_share: np.ndarray
    collapses_at: int | None  # the n from which most values stay unreliable


def references(
    models: Sequence[Model], reliable: Sequence[np.ndarray], error: Sequence[np.ndarray]
) -> list[str]:
    """For each model, the one like it that has most reliable values, and then the least errors."""
    bare = [dataclasses.replace(model, name="-", method=None, draws=None) for model in models]
    doubt = [(-ok.sum(), errors[ok].sum()) for ok, errors in zip(reliable, error, strict=True)]
    alike = ([j for j, other in enumerate(bare) if other == one] for one in bare)
    return [models[min(positions, key=doubt.__getitem__)].name for positions in alike]


def accuracy(
    estimation: EstimatorUse,
    n: np.ndarray,
    miss: np.ndarray,
    error: np.ndarray,
    reliable: np.ndarray,
) -> Accuracy:
    """From arrays (replicates, len(n)), of which `miss` is log I_n less the reference's."""
    share = reliable.mean(axis=0)
    collapsed = n[n > np.max(n, where=share >= 0.5, initial=0)]
    actual, stated = (np.sqrt(finite_mean(values**2)) for values in (miss, error))
    first = int(collapsed[0]) if len(collapsed) else None
    return Accuracy(*estimation, actual, finite_mean(miss), stated, share, first)
