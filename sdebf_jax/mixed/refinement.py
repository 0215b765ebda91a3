"""Correct an evidence for the nodes and the steps, by finer ones at a few posterior draws.

The ratio of two evidences is the posterior mean of the ratio of their likelihoods.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from sdebf_jax.inference.spaces.space import log_sum
from sdebf_jax.mixed.evaluation import Evaluator

AXES = ("rule", "halvings")
# The error of a rule, as a share of its change from the one before. Their errors fall about
# fivefold from one to the next, and that of the steps fourfold.
LEFT = {"rule": 0.5, "halvings": 1.0}


class Correction(NamedTuple):
    """What finer likelihoods add to a log evidence."""

    value: float = 0.0
    error: float = 0.0
    scatter: float = 0.0  # of the log ratio over the posterior

    def plus(self, other: "Correction") -> "Correction":
        errors = (math.hypot(*pair) for pair in zip(self[1:], other[1:], strict=True))
        return Correction(self.value + other.value, *errors)


def first_rung(evaluator: Evaluator, axis: str) -> Evaluator | None:
    """The next finer likelihood that differs in kind: a rule must gain a radius."""
    finer = evaluator.finer(axis)
    return finer.finer(axis) if finer and axis == "rule" and finer.radii == 1 else finer


def compare(
    coarse: Evaluator, fine: Evaluator, draws: np.ndarray, goal: float, budget: float
) -> Correction:
    """From `draws` (count, D) in random order, as many as `goal` needs and `budget` steps allow."""
    ratios, size = np.zeros(0), coarse.batch
    while True:
        more = draws[len(ratios) : size]
        with np.errstate(invalid="ignore"):
            ratios = np.append(ratios, np.nan_to_num(fine(more) - coarse(more), nan=-np.inf))
        value = log_sum(ratios) - math.log(len(ratios))
        if not math.isfinite(value):
            return Correction(0.0, math.inf, math.inf)
        scatter = float(np.subtract(*np.quantile(ratios.clip(-1e300), [0.84, 0.16]))) / 2
        # The first form fails when one ratio dominates, and the second takes them as log-normal.
        error = math.sqrt(max(np.sum(softmax(ratios) ** 2) - 1 / len(ratios), 0))
        error = max(error, math.sqrt(math.expm1(min(scatter**2, 9)) / len(ratios)))
        size *= 2
        if error <= goal or size > len(draws) or size * (coarse.work + fine.work) > budget:
            return Correction(value, error, scatter)


def remainder(
    rung: Evaluator, change: float, axis: str, draws: np.ndarray, goal: float, budget: float
) -> Correction:
    """What likelihoods finer than `rung` add, which itself changed the evidence by `change`.

    They are tried until one changes it by little, and that last change joins the error.
    """
    total = Correction()
    while LEFT[axis] * abs(change) > goal and (finer := rung.finer(axis)):
        if finer.work * finer.batch > budget:
            break
        step = compare(rung, finer, draws, goal, budget)
        total, rung, change = total.plus(step), finer, step.value
    return total.plus(Correction(0.0, LEFT[axis] * abs(change)))
