"""Whether one individual, or one observation, decides the result.

A linear approximation finds the suspects: an outlier that moves the estimates by a standard error
or more, or one that holds nearly all the information on something. Only then is the analysis
repeated without it, exactly.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from sdebf_jax.checks.checks import skipped
from sdebf_jax.checks.examined import Examined, chi_square_bound, inverse_root
from sdebf_jax.checks.excerpt import SUSPECTS, largest
from sdebf_jax.checks.verdict import LEVELS, Check, Level
from sdebf_jax.inference.prepared import Prepared
from sdebf_jax.inference.residuals import pieces
from sdebf_jax.inference.sigma.variation import reduce_under
from sdebf_jax.inference.spaces.space import chance

Claims = dict[str, float]  # the log odds of each conclusion, by what it is the probability of

MOVE = 0.4  # in a probability that crosses one half: a caution
SWING = 7.0  # in its log odds: a failure
LEVERAGE = 0.95
FEWEST = {"individual": 3, "observation": 30}  # with fewer, each one rightly matters
FEWEST_FOR_LEVERAGE = 8


class Unit(NamedTuple):
    """Rows `start:stop` of the panel, and what leaving them out would do."""

    name: str
    start: int
    stop: int
    shift: float  # of the estimates, in standard errors
    outlying: bool
    alone: bool  # in informing some coefficient


def influence(data: Examined, claims: Claims, redo: Callable[[Prepared], Claims]) -> Check:
    """Check the `claims`, which `redo` computes for other data."""
    if not data.design.size:
        return skipped("influence", "There is no fitted drift.")
    worst = Check("influence", "ok", 0.0, "No one individual or observation decides the result.")
    for units in (_observations(data), _individuals(data, claims)):
        suspects = [unit for unit in units if (unit.outlying and unit.shift >= 1) or unit.alone]
        for unit in sorted(suspects, key=lambda unit: (not unit.alone, -unit.shift))[:2]:
            try:
                found = _compared(unit, claims, redo(_without(data.prepared, unit)))
            except ValueError:  # nothing can be fitted to the rest
                finding = f"The model cannot be fitted without {unit.name}."
                found = Check("influence", "caution", 1.0, finding, "Check it, or get more data.")
            if found is not None and LEVELS.index(found.level) > LEVELS.index(worst.level):
                worst = found
            if worst.level == "fail":
                return worst
    return worst


def _compared(unit: Unit, before: Claims, after: Claims) -> Check | None:
    flips = [
        (abs(chance(odds) - chance(after[claim])), abs(odds - after[claim]), claim)
        for claim, odds in before.items()
        if claim in after and (odds > 0) != (after[claim] > 0)
    ]
    if not flips or max(flips)[0] < MOVE:
        return None
    move, swing, claim = max(flips)
    finding = (
        f"Without {unit.name}, the probability of {claim} goes from "
        f"{chance(before[claim]):.2f} to {chance(after[claim]):.2f}."
    )
    remedy = "Look at it for an error. If it is sound, report the result with and without it."
    level: Level = "fail" if swing >= SWING else "caution"
    return Check("influence", level, move, finding, remedy)


def _without(prepared: Prepared, unit: Unit) -> Prepared:
    increments, noise = prepared.increments.without(unit.start, unit.stop), prepared.noise
    drifts = [summary.drift for summary in prepared.reduction.summaries]
    noise, reduction = reduce_under(
        increments, drifts, prepared.largest, noise, noise.scale_estimated
    )
    return dataclasses.replace(prepared, increments=increments, noise=noise, reduction=reduction)


def _observations(data: Examined) -> Iterator[Unit]:
    """A false reading spoils the increments on both sides of it, so those go together."""
    if data.increments.count < FEWEST["observation"]:
        return
    rows, design, z = data.rows, data.design, data.z
    root = data.root
    if len(data.extremes):
        block = data.increments.at(data.extremes)
        extra = data.regressors(block)
        root = inverse_root(data.weight * data.information + extra @ extra.T)
        rows, z = np.append(rows, data.extremes), np.append(z, data.residuals(block))
        design = np.hstack([design, extra])
    leverage = np.minimum(np.sum((root.T @ design) ** 2, axis=0), 1 - 1e-9)
    places = {
        np.argmax(z**2 * leverage / (1 - leverage) ** 2),
        leverage.argmax(),
        np.abs(z).argmax(),
    }
    offsets = data.increments.panel.offsets
    for row in sorted(rows[list(places)].tolist()):
        owner = np.searchsorted(offsets, row, "right") - 1
        start, stop = max(row - 1, offsets[owner]), min(row + 2, offsets[owner + 1])
        name = f"the increments around {data.increments.describe(row)}"
        yield _unit(data, name, start, stop, data.increments.count)


def _individuals(data: Examined, claims: Claims) -> Iterator[Unit]:
    count, panel = data.increments.individuals, data.increments.panel
    if count < FEWEST["individual"]:
        return
    whitened = data.root.T @ data.design
    scores = np.sum(np.add.reduceat(whitened * data.z, data.starts, axis=1) ** 2, axis=0)
    leverage = np.add.reduceat(np.sum(whitened**2, axis=0), data.starts)
    read = data.block.individual[data.starts]
    chosen = [read[largest(scores, SUSPECTS)], read[largest(leverage, 2)], data.suspects]
    if len(data.extremes):
        extra = data.regressors(data.increments.at(data.extremes))
        reach = np.abs(extra) / np.sqrt(np.diagonal(data.information) + 1e-300)[:, None]
        rows = data.extremes[largest(reach.max(axis=0), SUSPECTS)]
        chosen.append(np.searchsorted(panel.offsets, rows, "right") - 1)
        if _could_hide(data, claims):
            chosen.append(np.arange(len(panel)))
    for i in np.unique(np.concatenate(chosen)):
        name = f"individual {str(panel.ids[i])!r}"
        yield _unit(data, name, panel.offsets[i], panel.offsets[i + 1], count)


def _could_hide(data: Examined, claims: Claims) -> bool:
    """Whether one of a few long paths could carry a claim, unseen by the sample and by the scan.

    To give a whole effect of z standard errors, one of n paths needs a chi-square of n z^2.
    """
    total, count = data.increments.count, data.increments.individuals
    weakest = min((odds for odds in claims.values() if odds > 0), default=math.inf)
    needed = count * (2 * weakest + math.log(total))
    return needed < 8 * math.sqrt(2 * total / count) and needed < 50 * data.weight


def _unit(data: Examined, name: str, start: int, stop: int, among: int) -> Unit:
    size = len(data.design)
    score, own, count = np.zeros(size), np.zeros((size, size)), 0
    for block in pieces(data.increments, start, stop):
        design = data.regressors(block)
        score, own = score + design @ data.residuals(block), own + design @ design.T
        count += len(block.x)
    inside = data.design[:, slice(*np.searchsorted(data.rows, [start, stop]))]
    weight = (data.increments.count - count) / max(len(data.rows) - inside.shape[1], 1)
    root = inverse_root(weight * (data.information - inside @ inside.T) + own)
    # Along each axis the unit holds a share h of the information, and its score has variance
    # h (1 - h) reduce_under the model.
    shares, axes = np.linalg.eigh(root.T @ own @ root)
    squares = (axes.T @ root.T @ score) ** 2
    tested = (shares > 1e-12) & (shares < 1 - 1e-7)
    moved = squares[tested] / (1 - shares[tested])
    # Half the chance of a false alarm is shared out equally, and half by information.
    tries = 2 / (1 / among + shares.sum() / max(len(shares), 1))
    statistic = np.sum(moved / shares[tested])
    outlying = tested.any() and statistic > chi_square_bound(tested.sum(), tries)
    alone = among >= FEWEST_FOR_LEVERAGE and shares.max(initial=0) > LEVERAGE
    shift = math.sqrt(np.sum(moved / (1 - shares[tested])))
    return Unit(name, int(start), int(stop), shift, bool(outlying), bool(alone))
