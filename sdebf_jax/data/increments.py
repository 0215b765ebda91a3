"""The increments of a panel that every model in one comparison is scored on."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sdebf_jax.data.columns import Categories, Column, is_missing
from sdebf_jax.data.gaps import spans_gap
from sdebf_jax.data.observations import Observations
from sdebf_jax.data.ordering import exclude
from sdebf_jax.notices import Notice
from sdebf_jax.wording import counted, find, fold, some, tally

Transform = Callable[[Any], Any]

MAX_LEVELS = 100
GROUP_CODES = range(3, 9)  # how many whole numbers may be labels; two fit the same either way


class Block(NamedTuple):
    """Increments, each with what is known at its left end."""

    x: np.ndarray  # (size,)
    dx: np.ndarray  # (size,)
    dt: np.ndarray  # (size,); 0 marks an entry that is not used
    g: np.ndarray  # (p, size) transformed covariates
    sigma: np.ndarray  # (size,) known diffusion coefficient, else 1
    individual: np.ndarray  # (size,) int32 index into the panel's ids, never decreasing


class _Regressor(NamedTuple):
    """One line of `Block.g`: numbers, or the indicator of one level of a category."""

    name: str
    values: np.ndarray
    level: int | None = None

    def at(self, rows: slice | np.ndarray) -> np.ndarray:
        return self.values[rows] if self.level is None else self.values[rows] == self.level


class Increments:
    """A choice of increments, kept as one flag per row. Made by `Panel.increments`.

    An increment is left out when it spans a gap, or when sigma or any listed covariate is missing
    at its left end. With `keep_gaps`, only a step beyond the panel's own `max_gap` is a gap.

    Attributes:
        panel: The panel. Its time, state or id is among its covariates if it is listed.
        used: Whether the increment that starts at each row of the panel is used, shape (N,).
        names: Names of the lines of `Block.g`. A category has one for each level but its first.
        groups: The lines that belong to each covariate.
        count: Number of increments used.
        active: Whether each individual has an increment used, shape (n,).
        individuals: Number of those that have.
        idle: Ids of the other individuals.
        dropped: Number of increments left out, by the first reason that applies.
    """

    def __init__(
        self,
        panel: Observations,
        covariates: Sequence[str],
        transforms: Mapping[str, Transform],
        keep_gaps: bool = False,
    ) -> None:
        covariates = [covariates] if isinstance(covariates, str) else covariates
        self.panel = panel = panel.with_covariates([*covariates, *transforms])
        columns = _columns(panel, covariates)
        self.used = np.ones(len(panel.time), bool)
        self.used[panel.offsets[1:] - 1] = False
        longest = np.inf if keep_gaps and panel.max_gap is None else panel.max_gap
        self.dropped = exclude(self.used, {"gap": spans_gap(panel.time, panel.offsets, longest)})
        needed = [*columns.items(), *([] if panel.sigma is None else [("sigma", panel.sigma)])]
        for name, column in needed:
            self.dropped |= exclude(self.used, {f"{name} missing": is_missing(column)})
        self._count()

        for name in transforms:
            find(name, panel.covariates, "covariate")
        functions = {fold(name): function for name, function in transforms.items()}
        self._regressors: list[_Regressor] = []
        self.groups: dict[str, tuple[int, ...]] = {}
        for name, column in columns.items():
            start = len(self._regressors)
            if isinstance(column, Categories):
                if fold(name) in functions:
                    raise ValueError(f"{name!r} holds categories, which cannot be transformed.")
                self._regressors += self._indicators(name, column)
            else:
                self._regressors.append(self._numbers(name, column, functions.get(fold(name))))
            self.groups[name] = tuple(range(start, len(self._regressors)))
        self.names = tuple(regressor.name for regressor in self._regressors)
        self._untransformed = {
            name: column
            for name, column in columns.items()
            if not isinstance(column, Categories) and fold(name) not in functions
        }
        self._filler = self.at(np.array([self.used.argmax()]))

    def blocks(self, size: int) -> Sequence[Block]:
        """All the increments, in blocks of exactly `size` that are built when they are indexed.

        Entry j of block b starts at row `b * size + j` of the panel. Entries that are not used
        have dx = dt = 0, and take x, g and sigma from one that is, so they add exactly nothing.
        """
        return _Blocks(self, size)

    def sample(self, size: int) -> Block:
        """Up to `size` used increments, evenly spread over the panel, with no padding."""
        size = min(size, self.count)
        ranks = (2 * np.arange(size) + 1) * self.count // (2 * size)
        # The used row of rank r lies past r by the number of unused rows before it.
        unused = np.flatnonzero(~self.used)
        return self.at(ranks + np.searchsorted(unused - np.arange(len(unused)), ranks, "right"))

    def at(self, rows: np.ndarray) -> Block:
        """The increments that start at these rows of the panel, which must be used ones."""
        panel = self.panel
        g = np.array([regressor.at(rows) for regressor in self._regressors], np.float64)
        return Block(
            x=panel.state[rows],
            dx=panel.state[rows + 1] - panel.state[rows],
            dt=panel.time[rows + 1] - panel.time[rows],
            g=g.reshape(len(self._regressors), len(rows)),
            sigma=np.ones(len(rows)) if panel.sigma is None else panel.sigma[rows],
            individual=panel.owner(rows).astype(np.int32),
        )

    def extremes(self, line: int) -> np.ndarray:
        """The used rows at which one line of `Block.g` is least and greatest."""
        values = self._regressors[line].at(slice(None))
        first = values[self.used.argmax()]
        ends = (end(where=self.used, initial=first) for end in (values.min, values.max))
        return np.array([((values == end) & self.used).argmax() for end in ends])

    def without(self, start: int, stop: int) -> "Increments":
        """The same columns, less the increments that start at rows `start:stop`."""
        rest = copy.copy(self)
        rest.used = self.used.copy()
        rest.used[start:stop] = False
        rest._count()
        return rest

    def counts(self) -> dict[str, Any]:
        """What was used and what was left out, as the JSON holds it under "data"."""
        return {
            "individuals": self.individuals,
            "increments": self.count,
            "dropped": sum(self.dropped.values()),
            "dropped_by_reason": dict(self.dropped),
            "rows_left_out": dict(self.panel.skipped),
            "idle_individuals": len(self.idle),
            "time_unit": self.panel.clock.unit,
        }

    def notices(self) -> list[Notice]:
        """What was left out, and which covariates may be categories in disguise."""
        found = []
        losses = [tally(self.panel.skipped, "row"), tally(self.dropped, "increment")]
        if any(losses):
            found.append(Notice("dropped", f"For every model, {'; '.join(filter(None, losses))}."))
        if len(self.idle):
            message = f"Individuals with no usable increment add nothing: {some(self.idle)}."
            found.append(Notice("idle", message))
        for name, column in self._untransformed.items():
            if codes := _group_codes(column, self.panel.offsets[:-1]):
                message = (
                    f"{name!r} is taken as a quantity, but each individual has one of the values "
                    f"{', '.join(map(str, codes))}. If these label groups, list it in "
                    "--categorical, or in read_panel's categorical=."
                )
                found.append(Notice("group_codes", message))
        return found

    def __repr__(self) -> str:
        dropped = f"; {tally(self.dropped, 'increment')}" if self.dropped else ""
        owners = counted(self.individuals, "individual")
        return f"Increments({self.count:,} used, of {owners}{dropped})"

    def _count(self) -> None:
        panel = self.panel
        self.count = int(np.count_nonzero(self.used))
        if not self.count:
            why = [tally(self.dropped, "increment") or "no individual is observed at two times"]
            why += [tally(panel.skipped, "row")] if panel.skipped else []
            raise ValueError(f"Nothing is left to analyse: {', '.join(why)}.")
        self.active = np.logical_or.reduceat(self.used, panel.offsets[:-1])
        self.individuals = int(np.count_nonzero(self.active))
        self.idle = panel.ids[~self.active]

    def _indicators(self, name: str, column: Categories) -> list[_Regressor]:
        seen = np.zeros(len(column.levels), bool)
        seen[column.codes[self.used]] = True
        levels = np.flatnonzero(seen)
        if not 2 <= len(levels) <= MAX_LEVELS:
            raise ValueError(
                f"A category needs 2 to {MAX_LEVELS} levels, and {name!r} has {len(levels):,}: "
                f"{some(column.levels[levels[:6]])}. Leave it out of the covariates."
            )
        return [_Regressor(f"{name}={column.levels[k]}", column.codes, k) for k in levels[1:]]

    def _numbers(self, name: str, column: np.ndarray, transform: Transform | None) -> _Regressor:
        values = column
        if transform is not None:
            with np.errstate(all="ignore"):
                transformed = np.asarray(transform(column[self.used]), np.float64)
            if transformed.shape != (self.count,):
                raise ValueError(
                    f"The transform of {name!r} must keep the shape of its argument, but turned "
                    f"{(self.count,)} into {transformed.shape}."
                )
            values = np.zeros(len(column))
            values[self.used] = transformed
        if (bad := self.used & ~np.isfinite(values)).any():
            row = int(bad.argmax())
            fault = f"{name!r} is"
            if transform:
                fault = f"The transform of {name!r} turns {column[row]} into"
            where = self.panel.describe(row)
            raise ValueError(f"{fault} {values[row]} at {where}. Covariates must be finite.")
        return _Regressor(name, values)

    def _block(self, start: int, size: int) -> Block:
        panel = self.panel
        stop = min(start + size, len(panel.time) - 1)
        left, right, filled = slice(start, stop), slice(start + 1, stop + 1), stop - start
        lines = _aligned((4 + len(self._regressors), size))
        x, dx, dt, sigma = lines[:4, :filled]
        x[:] = panel.state[left]
        np.subtract(panel.state[right], x, out=dx)
        np.subtract(panel.time[right], panel.time[left], out=dt)
        sigma[:] = 1.0 if panel.sigma is None else panel.sigma[left]
        for line, regressor in zip(lines[4:], self._regressors, strict=True):
            line[:filled] = regressor.at(left)

        filler = np.vstack([self._filler.x, [0], [0], self._filler.sigma, self._filler.g])
        lines[:, np.flatnonzero(~self.used[left])] = filler
        lines[:, filled:] = filler

        first, last = panel.owner([start, stop - 1])
        edges = np.concatenate([[start], panel.offsets[first + 1 : last + 1], [start + size]])
        individual = np.repeat(np.arange(first, last + 1, dtype=np.int32), np.diff(edges))
        return Block(lines[0], lines[1], lines[2], lines[4:], lines[3], individual)


@dataclasses.dataclass(frozen=True)
class _Blocks(Sequence[Block]):
    increments: Increments
    size: int

    def __len__(self) -> int:
        return -(-(len(self.increments.used) - 1) // self.size)

    def __getitem__(self, index: Any) -> Any:
        return self.increments._block(range(len(self))[index] * self.size, self.size)


def _columns(panel: Observations, names: Sequence[str]) -> dict[str, Column]:
    columns, found = {}, set()
    for name in names:
        known = find(name, panel.covariates, "covariate")
        if known in found:
            raise ValueError(f"The covariate {name!r} is listed twice.")
        found.add(known)
        columns[name] = panel.covariates[known]
    return columns


def _group_codes(column: np.ndarray, starts: np.ndarray) -> list[int]:
    """The values of a column that gives each individual one of a few whole numbers, else none."""
    if len(np.unique(column[starts])) > GROUP_CODES.stop:  # most columns need no pass
        return []
    low, high = np.fmin.reduceat(column, starts), np.fmax.reduceat(column, starts)
    codes = np.unique(low[np.isfinite(low)])
    labels = len(codes) in GROUP_CODES and not (codes % 1).any() and not (low < high).any()
    return list(map(int, codes)) if labels else []


def _aligned(shape: tuple[int, int]) -> np.ndarray:
    """An empty array on a 64-byte boundary, which XLA reads on a CPU without copying it."""
    size = shape[0] * shape[1]
    buffer = np.empty(size + 8)
    skip = -buffer.ctypes.data % 64 // 8
    return buffer[skip : skip + size].reshape(shape)
