"""A panel's increments as the filter takes them, and the sizes that free its priors of units."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import numpy as np

from sdebf_jax.data.increments import Increments
from sdebf_jax.kernels.mixed import BETWEEN, RESTART, SEEN
from sdebf_jax.runtime import on_cpu

MOST_PADDING = 1.6  # steps that are filtered, for each that is not padding
FREE_PADDING = 256  # steps in all, up to which padding costs less than compiling would
CPU_WIDTHS, GPU_WIDTHS = (64, 16, 4, 1), (4096, 256, 16, 1)
FEWEST_WIDE_TEAMS = 32  # below which the widest teams gain too little to be compiled
FEWEST_STEPS, FEWEST_TEAMS = 2**14, 8  # that there is room for, so that small panels share code
FEWEST_CELLS = 2**20  # steps times individuals
START_SLOPES, CLEAR_SLOPE = 4, 2.5  # columns, and standard errors
WANDERING = 3.0  # times the median individual's sd, beyond which one counts less in `Units`
SPACED = 1024  # increments that stand for all, where a rough answer will do
FORGOTTEN = 0.8  # 1 less the correlation of two readings that hardly depend on each other
EXPLAINED = 1e-6  # first readings that vary less than this share of the states' sd are known


class Units(NamedTuple):
    """Rough sizes of a panel, in its own units."""

    spread: float  # the standard deviation of the states
    within: float  # that about each individual's own mean
    step: float  # the root mean square of the increments
    sigma: float  # what sigma would be with no drift and no error
    rate: float  # of a drift that could hold, or carry, the paths as they are


@dataclasses.dataclass(frozen=True, eq=False)
class Teams:
    """The steps in the layout of `kernels.mixed.Mixed`."""

    steps: jax.Array  # (steps, 5 + p, W)
    bounds: np.ndarray  # (room + 1,), where room is at least `count`
    count: int
    seats: np.ndarray  # (n,): each individual's place among the room * W
    ends: tuple[np.ndarray, np.ndarray]  # (increments,) twice: the step and lane of each reading

    @property
    def width(self) -> int:
        return self.steps.shape[-1]

    @property
    def work(self) -> int:
        """The filter steps in one pass."""
        return int(self.bounds[-1]) * self.width

    def seated(self, values: np.ndarray, filler: np.ndarray | float = 0.0) -> np.ndarray:
        """(room, W, ...) from each individual's `values` (n, ...)."""
        table = np.empty(((len(self.bounds) - 1) * self.width, *values.shape[1:]))
        table[:], table[self.seats] = filler, values
        return table.reshape(len(self.bounds) - 1, self.width, *values.shape[1:])

    def unseated(self, table: np.ndarray) -> np.ndarray:
        """The inverse of `seated`."""
        return table.reshape(table.shape[0] * table.shape[1], *table.shape[2:])[self.seats]


class Readings:
    """The m increments that are used, of the n individuals that have any.

    Attributes:
        rows: (m,): the row of the panel at which each starts.
        block: Their states, steps and raw covariates.
        owner: (m,): whose each is, from 0 to n - 1.
        firsts: (n,): each individual's first increment.
        centre: (p,): the mean of each column.
        mix: (p, p): what gives the centred columns unit variance, and whitens a category's.
        g: (p, m): the columns, centred and mixed.
    """

    first_ending = SEEN  # of the step to an individual's first reading, under a free start
    least_room = 0  # for teams, beyond what these data need

    def __init__(self, increments: Increments) -> None:
        self.increments, self.rows = increments, np.flatnonzero(increments.used)
        self.block = increments.at(self.rows)
        opens = np.diff(self.block.individual, prepend=-1) > 0
        self.owner, self.firsts = np.cumsum(opens) - 1, np.flatnonzero(opens)
        self.centre = self.block.g.mean(axis=1)
        varies = np.ptp(self.block.g, axis=1) > 0
        self.mix = np.diag(1 / np.where(varies, self.block.g.std(axis=1), np.inf))
        for lines in map(list, increments.groups.values()):
            if len(lines) > 1:
                self.mix[np.ix_(lines, lines)] = _contrasts(self.block.g[lines], self.block.x)
        self.g = self.standardised(self.block.g)

    def __len__(self) -> int:
        return len(self.firsts)

    def spaced(self) -> tuple[np.ndarray, ...]:
        """x, dx, dt, the time at the start and the owner of `SPACED` evenly spaced increments."""
        chosen = np.linspace(0, len(self.rows) - 1, SPACED).astype(int)
        x, dx, dt = (values[chosen] for values in self.block[:3])
        return x, dx, dt, self.increments.panel.time[self.rows[chosen]], self.owner[chosen]

    def standardised(self, g: np.ndarray) -> np.ndarray:
        """Any raw columns (p, points), as `g` has them."""
        return self.mix @ (g - self.centre[:, None])

    @functools.cached_property
    def states(self) -> np.ndarray:
        """(m + n,): each individual's first reading, and the one at the end of each increment."""
        return np.insert(self.block.x + self.block.dx, self.firsts, self.block.x[self.firsts])

    @functools.cached_property
    def varies_in_time(self) -> np.ndarray:
        """(p,) bool: whether a column changes within any individual."""
        return (self.g != self.g[:, self.firsts][:, self.owner]).any(axis=1)

    @functools.cached_property
    def start_columns(self) -> np.ndarray:
        """(p,) bool: those on which the start's mean depends.

        Of many, they are the few that go most with the first readings, and any that clearly do.
        Slopes for the rest would only fit noise, and through the start the own levels too.
        """
        first, g = self.block.x[self.firsts], self.g[:, self.firsts]
        differ, g = np.ptp(g, axis=1) > 0, g - g.mean(axis=1, keepdims=True)
        errors = np.linalg.norm(g, axis=1) * first.std()
        z = np.divide(abs(g @ first), errors, out=np.zeros(len(g)), where=differ & (errors > 0))
        return differ & ((np.argsort(np.argsort(-z)) < START_SLOPES) | (z > CLEAR_SLOPE))

    @functools.cached_property
    def start_is_known(self) -> bool:
        """Whether the covariates fix the first readings, whose density would then be infinite."""
        first = self.block.x[self.firsts]
        columns = np.column_stack(
            [np.ones(len(self)), self.g[self.start_columns][:, self.firsts].T]
        )
        rest = first - columns @ np.linalg.lstsq(columns, first)[0]
        return bool(rest.std() <= EXPLAINED * self.units.spread)

    @functools.cached_property
    def within(self) -> np.ndarray:
        """(n,): the variance of each individual's readings about their own mean."""
        ends, firsts = self.block.x + self.block.dx, self.block.x[self.firsts]
        counts = np.bincount(self.owner)
        means = (firsts + np.bincount(self.owner, ends)) / (counts + 1)
        squares = np.bincount(self.owner, (ends - means[self.owner]) ** 2)
        return (squares + (firsts - means) ** 2) / counts

    @functools.cached_property
    def ordinary(self) -> np.ndarray:
        """(n,): 1, or less for an individual who moves so far that it would outweigh the rest."""
        moving = self.within[self.within > 0]
        most = WANDERING**2 * np.quantile(moving, 0.5, method="lower")
        return most / np.maximum(self.within, most)

    @property
    def outweighed(self) -> bool:
        """Whether such individuals have most of the variance."""
        return bool(np.average(self.ordinary, weights=self.within) < 1 / 2)

    @functools.cached_property
    def units(self) -> Units:
        block, panel, states = self.block, self.increments.panel, self.states
        if not block.dx.any():
            raise ValueError("The state never changes, so there is nothing to analyse.")
        counts = np.diff(self.firsts, append=len(self.rows))
        within = math.sqrt(np.average(self.within * self.ordinary**2, weights=counts))

        def moves(first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """The change of state, and of time, over the increments `first` to `last`."""
            left, right = self.rows[first], self.rows[last] + 1
            dx = (panel.state[right] - panel.state[left]) * self.ordinary[self.owner[first]]
            return dx, panel.time[right] - panel.time[left]

        # Over several steps, measurement error adds little to the variance that a drift must undo.
        every, lasts = np.arange(len(self.rows)), self.firsts + counts - 1
        reach = np.sqrt(counts // 4).astype(int)
        dx, dt = moves(every, np.minimum(every + reach[self.owner], lasts[self.owner]))
        if np.mean(dx**2) > 2 * FORGOTTEN * within**2:  # so long a stretch hides a fast rate
            dx, dt = moves(every, every)
        pull = (dx @ dx) / dt.sum() / (2 * within)
        dx, dt = moves(self.firsts, lasts)
        speed = math.sqrt((dx @ dx) / (dt @ dt))
        squares = np.sum(moves(every, every)[0] ** 2)
        found = Units(
            spread=float(states.std()),
            within=within,
            step=math.sqrt(squares / len(every)),
            sigma=math.sqrt(squares / block.dt.sum()),
            rate=max(math.hypot(pull, speed) / within, len(self) / dt.sum()),
        )
        if not all(1e-75 < size < 1e75 for size in found):
            raise ValueError("The data overflow float64. Rescale the state or the time.")
        return found

    def teams(self, parts: np.ndarray, free_start: bool, exact: bool, known_sigma: bool) -> Teams:
        """Divide each increment into `parts` (m,) steps, and seat like lengths together.

        Args:
            parts: At least 1.
            free_start: Score each individual's first reading, and do not just start from it.
            exact: Take the drift at the middle of a step, and not at its start.
            known_sigma: Use the panel's sigma column.
        """
        block = self.block
        opens = ~self.increments.used[self.rows - 1]  # a run of increments has an opening step
        counts = parts + opens
        source = np.repeat(np.arange(len(counts)), counts)
        index = np.arange(len(source))
        part = index - (np.cumsum(counts) - parts)[source]  # -1 in an opening step
        lengths = np.add.reduceat(counts, self.firsts)
        starts = np.cumsum(lengths) - lengths

        dt = (block.dt / parts)[source]
        time = self.increments.panel.time[self.rows][source]
        time = time + (np.maximum(part, 0) + (0.5 if exact else 0)) * dt
        ending = np.select([part < 0, part == parts[source] - 1], [RESTART, SEEN], BETWEEN)
        if free_start:
            ending[starts] = self.first_ending
        y = block.x[source] + np.where(part < 0, 0, block.dx[source])
        sigma = block.sigma[source] if known_sigma else np.ones(len(source))

        order, width = np.argsort(-lengths, kind="stable"), self.width(lengths)
        seats, longest = np.argsort(order), lengths[order][::width]
        room = max(2 ** math.ceil(math.log2(len(longest))), FEWEST_TEAMS)
        bounds = np.cumsum(np.pad(longest, (1, room - len(longest))))
        bounds = np.pad(bounds, (0, max(self.least_room - room, 0)), "edge")
        team, lane = np.divmod(np.repeat(seats, lengths), width)
        place = bounds[team] + index - np.repeat(starts, lengths)
        # Sizes are rounded up so that few shapes are compiled. The loops never reach the excess.
        steps = np.zeros((_rounded(bounds[-1], width), 5 + len(self.g), width))
        steps[: bounds[-1], 1] = np.median(time)
        fields = [np.where(part < 0, 0, dt), time, sigma, y, ending, *self.g[:, source]]
        for field, values in enumerate(fields):
            steps[place, field, lane] = values
        last = np.cumsum(counts) - 1
        return Teams(jax.device_put(steps), bounds, len(longest), seats, (place[last], lane[last]))

    def width(self, lengths: np.ndarray) -> int:
        """The widest teams that need little padding."""
        widest, *others = CPU_WIDTHS if on_cpu() else GPU_WIDTHS
        widths = [widest, *others] if len(lengths) >= FEWEST_WIDE_TEAMS * widest else others
        ordered, most = np.sort(lengths)[::-1], max(MOST_PADDING * lengths.sum(), FREE_PADDING)
        return next(width for width in widths if width * ordered[::width].sum() <= most)


def _rounded(steps: int, width: int) -> int:
    """The next power of 2, and at least `FEWEST_STEPS` unless teams are as wide as a GPU's."""
    return max(2 ** math.ceil(math.log2(steps)), min(FEWEST_STEPS, FEWEST_CELLS // width))


def _contrasts(indicators: np.ndarray, x: np.ndarray) -> np.ndarray:
    """What whitens a category's indicators (levels - 1, m), whatever its levels are called.

    The level that is left out is the one with the lowest mean state, and not the first by name.
    """
    count = len(indicators)
    every = np.vstack([1 - indicators.sum(axis=0), indicators])
    kept = np.argsort(every @ x / every.sum(axis=1), kind="stable")[1:]
    values, vectors = np.linalg.eigh(np.cov(every[kept], bias=True))
    return vectors / np.sqrt(values) @ vectors.T @ np.vstack([-np.ones(count), np.eye(count)])[kept]
