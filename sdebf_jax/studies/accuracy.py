"""The error and the cost of each estimator, in a sweep whose models name theirs.

Models that differ only in their names, methods and draws have the same evidence. The most
reliable of them is the reference, against which the others' actual errors are measured.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from sdebf_jax.inference.estimators import methods
from sdebf_jax.model.model import Model
from sdebf_jax.studies.rates import finite_mean
from sdebf_jax.studies.result import Accuracy, Trajectories


def with_accuracy(
    models: Sequence[Model],
    values: Sequence[Trajectories],
    usual: methods.Method,
    seconds: dict[str, np.ndarray],
) -> Iterator[Trajectories]:
    """Each model's `values` with its `Accuracy`, given each one's cost by name."""
    bare = [dataclasses.replace(model, name="-", method=None, draws=None) for model in models]
    names = {kind: name for name, kind in methods.METHODS.items()}
    for model, form, one in zip(models, bare, values, strict=True):
        alike = (other for other, its in zip(values, bare, strict=True) if its == form)
        reference = min(alike, key=lambda v: (-v.reliable.sum(), v.error[v.reliable].sum()))
        known = reference.reliable & (reference is not one)
        miss = one.log_in - np.where(known, reference.log_in, np.nan)
        method, share = methods.get(model.method or usual, model.draws), one.reliable.mean(axis=0)
        collapsed = one.n[one.n > np.max(one.n, where=share >= 0.5, initial=0)]
        accuracy = Accuracy(
            method=names.get(type(method), repr(method)),
            draws=getattr(method, "draws", None),
            seconds=seconds[model.name],
            reference=reference.name,
            actual_error=np.sqrt(finite_mean(miss**2)),
            bias=finite_mean(miss),
            stated_error=np.sqrt(finite_mean(one.error**2)),
            reliable_share=share,
            collapses_at=int(collapsed[0]) if len(collapsed) else None,
        )
        yield dataclasses.replace(one, estimation=accuracy)
