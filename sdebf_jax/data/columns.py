"""Columns by name: numbers or categories, converted when they are first used."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from sdebf_jax.data.batches import gather
from sdebf_jax.wording import find, fold


class Categories(NamedTuple):
    """A column of labels: row i holds `levels[codes[i]]`, or nothing where the code is -1."""

    codes: np.ndarray
    levels: np.ndarray

    def labels(self) -> np.ndarray:
        """The label of each row, with None where it is missing."""
        return np.append(self.levels.astype(object), np.array([None]))[self.codes]


Column = np.ndarray | Categories


def take(column: Column, index: np.ndarray) -> Column:
    """Rows `index` of a column."""
    if isinstance(column, Categories):
        return Categories(gather(column.codes, index), column.levels)
    return gather(column, index)


def ramps(counts: np.ndarray) -> np.ndarray:
    """0, 1, ..., count - 1 for each count in turn."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def is_missing(column: Column) -> np.ndarray:
    """Whether each row of a column lacks a value."""
    return column.codes < 0 if isinstance(column, Categories) else np.isnan(column)


class Covariates(Mapping[str, Column]):
    """Covariate columns. Each is converted on first use, so an unused one cannot stop a run."""

    def __init__(self, loaders: Mapping[str, Callable[[], Column]]) -> None:
        self._columns: dict[str, Column | Callable[[], Column]] = dict(loaders)

    def __getitem__(self, name: str) -> Column:
        if name not in self:
            raise KeyError(name)
        name = find(name, self, "covariate")
        column = self._columns[name]
        if callable(column):
            column = self._columns[name] = column()
        return column

    def __contains__(self, name: object) -> bool:
        return any(fold(name) == fold(known) for known in self._columns)

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"Covariates({list(self)})"

    def __reduce__(self) -> tuple[type, tuple[dict[str, Column]]]:
        """Travel to another process as the converted columns."""
        return dict, (dict(self),)
