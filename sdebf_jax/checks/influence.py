"""Whether one individual, or one observation, decides the result.

A linear approximation finds the suspects: an outlier that moves the estimates by a standard error
or more, or one that holds nearly all the information on something. Only then is the analysis
repeated without it, exactly.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from sdebf_jax.checks.excerpt import SUSPECTS, largest
from sdebf_jax.checks.sample import ResidualSample, inverse_root
from sdebf_jax.checks.significance import chi_square_bound
from sdebf_jax.checks.verdict import LEVELS, Check, Level, skipped
from sdebf_jax.data.observations import Observations
from sdebf_jax.inference.prepared import Prepared
from sdebf_jax.inference.residuals import pieces
from sdebf_jax.inference.sigma.estimation import Estimation

Claims = dict[str, float]  # the log odds of each conclusion, by what it is the probability of

MOVE = 0.4  # in a probability: a caution
SWING = 7.0  # in its log odds: a failure
DOUBT = 0.1  # in the probability, without which such a swing changes no conclusion
LEVERAGE = 0.95  # of the information on some combination of the coefficients
DELETIONS = 2  # of observations, and of individuals, for which the analysis is repeated
FEWEST_INDIVIDUALS, FEWEST_OBSERVATIONS = 3, 30  # with fewer, each one rightly matters
FEWEST_FOR_LEVERAGE = 8


class Rows(NamedTuple):
    """An individual or an observation, as the panel's rows `start:stop`."""

    name: str
    start: int
    stop: int


def whole_path(panel: Observations, individual: int) -> Rows:
    start, stop = panel.offsets[individual : individual + 2].tolist()
    return Rows(f"individual {str(panel.ids[individual])!r}", start, stop)


class Case(NamedTuple):
    """What leaving out some rows would do, to first order."""

    rows: Rows
    shift: float  # of the estimates, in standard errors
    outlying: bool  # whether that shift is too large for chance
    alone: bool  # in informing some coefficient


def influence(data: ResidualSample, claims: Claims, redo: Callable[[Prepared], Claims]) -> Check:
    """Check the `claims`, which `redo` computes for other data."""
    if not data.design.size:
        return skipped("influence", "There is no fitted drift.")
    kinds = _observations(data), _individuals(data, claims)
    return decisive(kinds, claims, lambda rows: redo(_without(data.prepared, rows)))


def decisive(
    kinds: Iterable[Iterable[Case]], claims: Claims, without: Callable[[Rows], Claims]
) -> Check:
    """The worst change in the `claims`, from leaving out the chief suspects of each kind."""
    worst = Check("influence", "ok", 0.0, "No one individual or observation decides the result.")
    for cases in kinds:
        suspects = [case for case in cases if (case.outlying and case.shift >= 1) or case.alone]
        for case in sorted(suspects, key=lambda case: (not case.alone, -case.shift))[:DELETIONS]:
            try:
                found = _compared(case.rows, claims, without(case.rows))
            except ValueError:  # nothing can be fitted to the rest
                finding = f"The model cannot be fitted without {case.rows.name}."
                found = Check("influence", "caution", 1.0, finding, "Check it, or get more data.")
            if found is not None and LEVELS.index(found.level) > LEVELS.index(worst.level):
                worst = found
            if worst.level == "fail":
                return worst
    return worst


def _compared(rows: Rows, before: Claims, after: Claims) -> Check | None:
    """The finding, if without the rows a probability crosses one half, or its odds collapse."""
    flips = [
        (abs(expit(odds) - expit(after[claim])), abs(odds - after[claim]), claim)
        for claim, odds in before.items()
        if claim in after
        and ((odds > 0) != (after[claim] > 0) or abs(odds - after[claim]) >= SWING)
    ]
    flips = [flip for flip in flips if flip[0] >= (MOVE if flip[1] < SWING else DOUBT)]
    if not flips:
        return None
    move, swing, claim = max(flips)
    finding = (
        f"Without {rows.name}, the probability of {claim} goes from "
        f"{expit(before[claim]):.2f} to {expit(after[claim]):.2f}."
    )
    remedy = "Look at it for an error. If it is sound, report the result with and without it."
    level: Level = "fail" if swing >= SWING else "caution"
    return Check("influence", level, float(move), finding, remedy)


def _without(prepared: Prepared, rows: Rows) -> Prepared:
    """The rest of the data, with only the diffusion's scale estimated again."""
    increments, diffusion = prepared.increments.without(rows.start, rows.stop), prepared.noise
    drifts = [summary.drift for summary in prepared.reduction.summaries]
    rest = Estimation(increments, drifts, prepared.largest)
    reduction = (rest.with_scale if diffusion.scale_estimated else rest.reduced)(diffusion)
    return dataclasses.replace(prepared, increments=increments, reduction=reduction)


def _observations(data: ResidualSample) -> Iterator[Case]:
    """The most influential readings, each with the increments on both sides of it."""
    if data.increments.count < FEWEST_OBSERVATIONS:
        return
    extreme_z, extra = data.at_extremes
    rows, z = np.append(data.rows, data.extremes), np.append(data.z, extreme_z)
    root = inverse_root(data.weight * data.information + extra @ extra.T)
    design = np.hstack([data.design, extra])
    leverage = np.minimum(np.sum((root.T @ design) ** 2, axis=0), 1 - 1e-9)
    cook = z**2 * leverage / (1 - leverage) ** 2
    places = {cook.argmax(), leverage.argmax(), np.abs(z).argmax()}
    panel = data.increments.panel
    for row in sorted(rows[list(places)].tolist()):
        own = whole_path(panel, panel.owner(row))
        name = f"the increments around {panel.describe(row)}"
        near = Rows(name, max(row - 1, own.start), min(row + 2, own.stop))
        yield _case(data, near, data.increments.count)


def _individuals(data: ResidualSample, claims: Claims) -> Iterator[Case]:
    """The individuals with the largest scores, leverages or regressors, or oddest variation."""
    count, panel = data.increments.individuals, data.increments.panel
    if count < FEWEST_INDIVIDUALS:
        return
    whitened = data.root.T @ data.design
    scores = np.sum(data.by_individual(whitened * data.z) ** 2, axis=0)
    leverage = data.by_individual(np.sum(whitened**2, axis=0))
    read = data.block.individual[data.starts]
    chosen = [read[largest(scores, SUSPECTS)], read[largest(leverage, DELETIONS)], data.suspects]
    if len(data.extremes):
        _, extra = data.at_extremes
        reach = np.abs(extra) / np.sqrt(np.diagonal(data.information) + 1e-300)[:, None]
        rows = data.extremes[largest(reach.max(axis=0), SUSPECTS)]
        chosen.append(panel.owner(rows))
        if _could_hide(data, claims):
            chosen.append(np.arange(len(panel)))
    for i in np.unique(np.concatenate(chosen)):
        yield _case(data, whole_path(panel, i), count)


def _could_hide(data: ResidualSample, claims: Claims) -> bool:
    """Whether one of a few long paths could carry a claim, unseen by the sample and by the scan.

    To give a whole effect of z standard errors, one of n paths needs a chi-square of n z^2.
    That can hide within 8 standard deviations of a path's quadratic variation, which is what the
    scan sees, if it also adds under 50 to the chi-square of the part that the sample reads.
    """
    total, count = data.increments.count, data.increments.individuals
    weakest = min((odds for odds in claims.values() if odds > 0), default=math.inf)
    needed = count * (2 * weakest + math.log(total))
    return needed < 8 * math.sqrt(2 * total / count) and needed < 50 * data.weight


def _case(data: ResidualSample, rows: Rows, among: int) -> Case:
    """The deletion diagnostics of these rows, which are one `among` so many like them."""
    size, (_, start, stop) = len(data.design), rows
    score, own, count = np.zeros(size), np.zeros((size, size)), 0
    for block in pieces(data.increments, start, stop):
        design = data.regressors(block)
        score, own = score + design @ data.residuals(block), own + design @ design.T
        count += len(block.x)
    inside = data.design[:, slice(*np.searchsorted(data.rows, [start, stop]))]
    weight = (data.increments.count - count) / max(len(data.rows) - inside.shape[1], 1)
    total = weight * (data.information - inside @ inside.T) + own
    return deletion(rows, score, own, total, among)


def deletion(rows: Rows, score: np.ndarray, own: np.ndarray, total: np.ndarray, among: int) -> Case:
    """A case with this `score` (d,), and its `own` part (d, d) of the `total` information."""
    root = inverse_root(total)
    # Along each axis the case holds a share h of the information, and its score has variance
    # h (1 - h) under the model.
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
    return Case(rows, shift, bool(outlying), bool(alone))
