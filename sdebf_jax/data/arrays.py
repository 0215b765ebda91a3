"""Lay out long, rectangular or ragged arrays as one row per observation."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from sdebf_jax.data import cells
from sdebf_jax.data.columns import Categories


@dataclasses.dataclass(frozen=True)
class LongForm:
    """Observations in one row each, in the order given.

    Attributes:
        individual: Whose each row is.
        time: Time of each row, of the type given.
        state: State of each row, of the type given.
        shape: (individuals, points) if the states came as a rectangle.
        member: For each row, the position of its individual in the order given. None when that
            order is unclear.
    """

    individual: Categories
    time: np.ndarray
    state: np.ndarray
    shape: tuple[int, ...] | None
    member: np.ndarray | None

    def spread(self, values: Any, name: str, *, may_be_shared: bool) -> np.ndarray:
        """One value per row, from a constant or one value per individual, time or row."""
        n, rows = len(self.individual.levels), len(self.state)
        if isinstance(values, Mapping):
            by_id = [values.get(label, np.nan) for label in self.individual.levels.tolist()]
            return np.array([*by_id, np.nan], dtype=object)[self.individual.codes]
        array = np.concatenate(values) if _is_nested(values) and not self.shape else _array(values)
        if array.ndim == 0 or array.shape == (rows,):
            return np.broadcast_to(array, (rows,))
        if self.shape and array.shape in (self.shape, (n, 1), (1, self.shape[1])):
            return np.broadcast_to(array, self.shape).reshape(-1)

        readings = []
        if array.shape == (n,):
            if self.member is None:
                raise ValueError(f"The ids are not in order, so give {name!r} as {{id: value}}.")
            readings.append(array[self.member])
        if may_be_shared and self.shape:
            if array.shape == self.shape[1:]:
                readings.append(np.tile(array, n))
        elif may_be_shared and array.shape == (grid := np.unique(self.time)).shape:
            readings.append(array[np.searchsorted(grid, self.time)])
        if len(readings) == 1:
            return readings[0]
        if readings:
            raise ValueError(
                f"{name!r} has {n} values, which could be one per individual or one per time. "
                "Give it in the shape of the states, or as {id: value}."
            )
        raise ValueError(
            f"{name!r} has shape {array.shape}, which does not fit {n} individuals with {rows} "
            "observations in all."
        )


def long_form(time: Any, state: Any, id: Any) -> LongForm:
    """Read the shapes that `Panel.from_arrays` accepts."""
    shape = None
    if _is_nested(state) and len({len(path) for path in state}) > 1:
        lengths = np.array([len(path) for path in state])
        states = np.concatenate(state)
        paths = time if _is_nested(time) else [_array(time)[:length] for length in lengths]
        if [len(path) for path in paths] != lengths.tolist():
            raise ValueError("Each individual needs as many times as states.")
        times = np.concatenate(paths)
    else:
        states, times = _array(state), _array(time)
        if states.ndim not in (1, 2) or times.shape not in (states.shape, states.shape[-1:]):
            raise ValueError(
                f"time has shape {times.shape} and state {states.shape}. Give both as (rows,), or "
                "state as (individuals, points) and time as that or (points,)."
            )
        if states.ndim == 1:
            return _long(times, states, id)
        shape = states.shape
        lengths = np.full(shape[0], shape[1])
        times, states = np.broadcast_to(times, shape).reshape(-1), states.reshape(-1)

    labels = np.arange(len(lengths)) if id is None else _array(id)
    if labels.shape != lengths.shape or (id is not None and len(set(labels)) < len(labels)):
        raise ValueError(f"id must hold {len(lengths)} different labels, one per individual.")
    member = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    return LongForm(Categories(member, labels), times, states, shape, member)


def one_individual(rows: int) -> Categories:
    """The ids of a table without an id column."""
    return Categories(np.zeros(rows, np.int8), np.array([0]))


def _long(time: np.ndarray, state: np.ndarray, id: Any) -> LongForm:
    if id is None:
        individual = one_individual(len(state))
    elif (labels := _array(id)).shape != state.shape:
        raise ValueError(f"id has shape {labels.shape} and state {state.shape}: they must agree.")
    else:
        individual = cells.labels(labels, "id")
    in_order = (individual.codes[1:] >= individual.codes[:-1]).all()
    return LongForm(individual, time, state, None, individual.codes if in_order else None)


def _is_nested(values: Any) -> bool:
    listed = isinstance(values, list | tuple) or (
        isinstance(values, np.ndarray) and values.dtype == object and values.ndim == 1
    )
    return listed and len(values) > 0 and np.ndim(values[0]) == 1


def _array(values: Any) -> np.ndarray:
    if np.ma.isMaskedArray(values):
        return np.ma.filled(values.astype(np.float64), np.nan)
    return np.asarray(values)
