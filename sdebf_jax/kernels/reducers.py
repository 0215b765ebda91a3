"""How increments become sums, alike for a simulation's steps and a panel's blocks.

Increments arrive as arrays (members, groups). All members of a group belong to one data set, the
group's owner, so a reducer may add them together at once.
"""

from typing import Any, NamedTuple, Protocol

import jax


class Increment(NamedTuple):
    """Steps of the state, each with what is known at its left end.

    Without an `owner` all belong to one data set, and the arrays may be flat.
    """

    x: Any  # (members, groups)
    dx: Any  # (members, groups)
    dt: Any  # (members, groups), or a scalar
    g: Any  # (p, members, groups), or (p,) if all share their covariates
    weight: Any  # (members, groups): 1 / sigma^2, or 0 for a step that does not count
    owner: jax.Array | None = None  # (groups,) the data set of each group


class Running(NamedTuple):
    """A reducer's sums so far, as pytrees. It keeps each sum in whichever way is the faster.

    Sums by group need no indexing at each step. The loop adds them up by owner when it is done.
    """

    by_group: Any = None  # (..., groups)
    by_owner: Any = None  # (owners, ...)


class Reducer(Protocol):
    """A pytree that sums increments, such as `moments.BasisReducer` and `table.TableReducer`."""

    def init(self, step: Increment, owners: int) -> Running:
        """Zeros, for increments shaped like `step` from this many data sets."""

    def update(self, sums: Running, step: Increment) -> Running:
        """`sums` with the increments added."""

    def finish(self, sums: Running) -> Any:
        """The statistics (owners, ...), from sums that have one group for each owner."""


def finish_one(reducer: Reducer, sums: Running) -> Any:
    """The statistics of the one data set that all groups belong to."""
    pooled = jax.tree.map(lambda a: a.sum(axis=-1, keepdims=True), sums.by_group)
    return jax.tree.map(lambda a: a[0], reducer.finish(Running(pooled, sums.by_owner)))
