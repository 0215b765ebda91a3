"""A family's likelihood on the device, called from the host in batches."""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from sdebf_jax.kernels._cpu import batch_jit, one_function
from sdebf_jax.kernels.mixed import Anchors, Expansion, Mixed
from sdebf_jax.mixed import rules
from sdebf_jax.mixed.family import Family
from sdebf_jax.runtime import batch_size, calls_in_flight, for_threads
from sdebf_jax.threads import in_threads

CPU_LANES, GPU_LANES = 512, 2**18  # draws times individuals in one call
FEWEST_DRAWS, MOST_DRAWS = 16, 64  # in one call on a CPU, where narrow teams would waste more
LANE_NUMBERS = 16  # that one individual holds in one draw, for each parameter
REACH = 1.0  # ranges of the readings, by which a prediction may lie beyond them
MOST_HALVINGS = 5
FACTORISING = 10  # products in an individual's factorisation that cost as much as a step
COSTLIER, STARTING = 2, 3  # a step that is linearised, and an individual's start, in exact steps


class Effort(NamedTuple):
    """How finely the likelihood is computed."""

    rule: int = 0  # of `rules.ladder`
    halvings: int = 0  # of the steps


class Evaluator:
    """The log likelihood at one effort, with given anchors for each of the n individuals."""

    def __init__(self, family: Family, effort: Effort, anchors: Anchors | None = None) -> None:
        self.family, self.effort, self.teams = family, effort, family.teams(effort.halvings)
        n, r, teams = len(family.readings), len(family.spreads), self.teams
        self.anchors = anchors or Anchors(np.zeros((n, r)), np.zeros((n, r, family.form.size)))
        self._finer: dict[str, Evaluator] = {}
        self.radii = rules.ladder(int(family.live.sum()))[effort.rule].radii
        nodes = rules.nodes(family.live, effort.rule, teams)
        # The cost of one draw, in steps of the exact filter.
        steps = teams.work * (COSTLIER if family.approximate else 1) + STARTING * n
        self.work = steps * (2 * nodes.count if r else 1) + n * r**3 // FACTORISING
        cpu = min(max(CPU_LANES // teams.width, FEWEST_DRAWS), MOST_DRAWS)
        numbers = teams.width * (LANE_NUMBERS * len(family) + len(teams.bounds))
        self.batch = batch_size(numbers, cpu, most=max(GPU_LANES // teams.width, FEWEST_DRAWS))
        data = teams.steps, teams.bounds, teams.count, self._seated(self.anchors), nodes
        states = family.readings.block.x
        margin = REACH * np.ptp(family.readings.states)
        reach = np.array([states.min() - margin, states.max() + margin])
        b, shape, origin = family.placed.b, family.setting.shape, family.setting.origin
        self.likelihood = jax.device_put(Mixed(b, shape, origin, *data, family.form, reach))

    def anchored(self, anchors: Anchors) -> "Evaluator":
        """With other anchors, and the same data on the device."""
        other, seated = copy.copy(self), jax.device_put(self._seated(anchors))
        other.anchors, other._finer = anchors, {}
        other.likelihood = dataclasses.replace(self.likelihood, anchors=seated)
        return other

    def sampled(self, share: float) -> "Evaluator":
        """Of the first teams alone, about this share of them. The others add nothing."""
        other, teams = copy.copy(self), jax.device_put(math.ceil(share * self.teams.count))
        other.likelihood = dataclasses.replace(self.likelihood, teams=teams)
        return other

    def finer(self, axis: str) -> "Evaluator | None":
        """With the next rule, or with halved steps; None if there is nothing finer."""
        rungs = {
            "rule": len(rules.ladder(int(self.family.live.sum()))) - 1,
            "halvings": MOST_HALVINGS if self.family.approximate else 0,
        }
        if (now := getattr(self.effort, axis)) >= rungs[axis]:
            return None
        if axis not in self._finer:
            effort = self.effort._replace(**{axis: now + 1})
            self._finer[axis] = Evaluator(self.family, effort, self.anchors)
        return self._finer[axis]

    def __call__(self, thetas: np.ndarray) -> np.ndarray:
        """(count,) at `thetas` (count, D). It is -inf where the filter fails."""
        values = self._batches(thetas, lambda table: table.sum(axis=(1, 2)))
        return np.where(np.isfinite(values), values, -np.inf)

    def by_individual(self, thetas: np.ndarray) -> np.ndarray:
        """(count, n)."""
        return self._batches(thetas, lambda table: self.teams.unseated(table.transpose(1, 2, 0)).T)

    def expand(self, thetas: np.ndarray) -> Expansion:
        """At each individual's own `thetas` (n, d): arrays (n, ...), and innovations (2, m)."""
        *each, seen = jax.device_get(_expand(self.likelihood, self.teams.seated(thetas, thetas[0])))
        step, lane = self.teams.ends
        return Expansion._make([*map(self.teams.unseated, each), seen[step, :, lane].T])

    def _seated(self, anchors: Anchors) -> Anchors:
        return Anchors(*map(self.teams.seated, anchors))

    def _batches(
        self, thetas: np.ndarray, reduce: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        def one(start: int) -> np.ndarray:
            rows = np.minimum(np.arange(start, start + self.batch), len(thetas) - 1)
            with np.errstate(invalid="ignore", over="ignore"):
                return reduce(np.asarray(_by_individual(self.likelihood, thetas[rows])))

        starts = range(0, len(thetas), self.batch)
        parts = (
            in_threads(for_threads(one), starts, calls_in_flight())
            if len(starts) > 1
            else map(one, starts)
        )
        return np.concatenate(list(parts))[: len(thetas)]


@batch_jit()
def _by_individual(likelihood: Mixed, thetas: jax.Array) -> jax.Array:
    compute = jax.vmap(likelihood.by_individual)
    return one_function(lambda: compute(thetas)) if likelihood.form.built_in else compute(thetas)


@batch_jit()
def _expand(likelihood: Mixed, thetas: jax.Array) -> Expansion:
    return likelihood.expand(thetas)
