"""The cells of a grid: every combination of some settings of a design and a truth.

A key is a path such as "design.horizon", "truth.xi.z", "truth.beta[1]" or "covariates.z.sigma".
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sdebf_jax.model.design import Design, Truth, Uniform
from sdebf_jax.wording import find, located

MAX_CELLS = 4096
HORIZON = "design.horizon"
_TABLES = ("design", "truth", "covariates")

Changes = dict[tuple[str, ...], Callable[[Any], Any]]  # by path, from the old value to the new


class Cell(NamedTuple):
    """One study of a grid."""

    at: dict[str, Any]  # the grid's value for each key, as JSON values
    design: Design
    truth: Truth


def combinations(grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The settings of each cell. The last key varies fastest.

    >>> combinations({"truth.beta": [[0], [1]], "design": {"sigma": [2]}})[1]
    {'truth.beta': [1], 'design.sigma': 2}
    """
    axes = dict(_axes(grid, ""))
    if len(set(map(_path, axes))) < len(axes):
        raise ValueError("The grid has a key twice.")
    _check_size(math.prod(map(len, axes.values())))
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def with_settings(tables: Any, at: Mapping[str, Any]) -> Any:
    """A study file's tables, with a cell's settings."""
    return _changed(tables, _settings(at))


def cell(design: Design, truth: Truth, at: Mapping[str, Any]) -> Cell:
    """The design and the truth with a cell's settings."""
    with naming(shown := as_json(at)):
        return _changed_cell(Cell(shown, design, truth), _settings(at))


def shrunk(cells: Sequence[Cell], keys: Sequence[str] | str, n: Sequence[int]) -> list[Cell]:
    """Each cell at each n, which joins its `at`, with the settings under `keys` over sqrt(n)."""

    def divided(key: str, size: int, value: Any) -> Any:
        numbers = np.asarray(0.0 if value is None else value)
        if value is None or numbers.dtype.kind not in "iuf":
            raise ValueError(
                f"shrink: {key!r} must be a number or a list of numbers that the study sets, "
                'such as "truth.xi.z" or "truth.beta[0]".'
            )
        return (numbers / math.sqrt(size)).tolist()

    _check_size(len(cells) * len(n))
    listed = [keys] if isinstance(keys, str) else keys
    return [
        _changed_cell(
            one._replace(at=one.at | {"n": size}),
            {_path(key): functools.partial(divided, key, size) for key in listed},
        )
        for one in cells
        for size in n
    ]


def as_json(value: Any) -> Any:
    """A setting as a JSON value. A function or a family goes by its name."""
    if isinstance(value, Uniform):
        return {"uniform": [value.low, value.high]}
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    return str(getattr(value, "name", None) or getattr(value, "__name__", value))


def text(value: Any) -> str:
    """A setting as a table or a figure shows it."""
    return value if isinstance(value, str) else json.dumps(value)


def label(at: Mapping[str, Any]) -> str:
    """A cell in words."""
    return ", ".join(f"{key} = {text(value):.60}" for key, value in at.items())


def naming(at: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Say in which cell a mistake lies."""
    return located(f"In the grid's cell {label(at)}" if at else "")


def _axes(grid: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, list[Any]]]:
    for key, values in grid.items():
        if isinstance(values, Mapping):  # a dotted key that TOML has read as tables
            yield from _axes(values, f"{prefix}{key}.")
            continue
        listed = list(values) if np.iterable(values) and not isinstance(values, str) else []
        if not listed:
            raise ValueError(f"The grid's {prefix}{key} must list one or more values.")
        if len({text(as_json(value)) for value in listed}) < len(listed):
            raise ValueError(f"The grid's {prefix}{key} lists two values that read the same.")
        yield f"{prefix}{key}", listed


def _check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise ValueError(f"The grid has {cells:,} cells, and the limit is {MAX_CELLS:,}.")


def _path(key: str) -> tuple[str, ...]:
    table, *rest = re.sub(r"\[(\d+)\]", r".\1", str(key)).split(".")
    if table not in _TABLES or not rest:
        raise ValueError(
            f"{key!r} is not a setting of design, truth or covariates. Write it like "
            '"design.horizon", "truth.xi.z", "truth.beta[0]" or "covariates.z.sigma".'
        )
    return table, *rest


def _settings(at: Mapping[str, Any]) -> Changes:
    return {_path(key): functools.partial(lambda new, _: new, value) for key, value in at.items()}


def _changed_cell(old: Cell, changes: Changes) -> Cell:
    def in_design(path: tuple[str, ...]) -> tuple[str, ...]:
        """Where a `Design` keeps what a study file has under [covariates]."""
        if path[0] != "covariates":
            return path
        name, rest = find(path[1], old.design.names, "covariate"), path[2:]
        if rest == ("transform",):
            return "design", "transforms", name
        return "design", "covariates", name, *(() if rest == ("values",) else rest)

    both = {"design": old.design, "truth": old.truth}
    new = Cell(old.at, **_changed(both, {in_design(path): f for path, f in changes.items()}))
    new.truth.coefficients(new.design.names)
    return new


def _changed(value: Any, changes: Changes) -> Any:
    """A copy of nested dataclasses, mappings and lists, each built once with all its changes."""
    if () in changes:
        value = changes[()](value)
    below: dict[str, Changes] = {}
    for path, change in changes.items():
        if path:
            below.setdefault(path[0], {})[path[1:]] = change
    if not below:
        return value
    if dataclasses.is_dataclass(value):
        known = [field.name for field in dataclasses.fields(value)]
        fields = {find(name, known, "key"): inner for name, inner in below.items()}
        new = {name: _changed(getattr(value, name), inner) for name, inner in fields.items()}
        return dataclasses.replace(value, **new)  # type: ignore[type-var]
    if value is None or isinstance(value, Mapping):
        old = dict(value or {})
        return old | {name: _changed(old.get(name), inner) for name, inner in below.items()}
    entries = {str(i): entry for i, entry in enumerate(value if np.iterable(value) else ())}
    if missing := below.keys() - entries.keys():
        raise ValueError(f"{as_json(value)!r:.60} has no entry {min(missing)!r}.")
    return [_changed(entry, below.get(i, {})) for i, entry in entries.items()]
