"""Whether one individual decides a covariate's effect, in a model with allowances."""

import math

import numpy as np

from sdebf_jax.checks.excerpt import SUSPECTS, largest
from sdebf_jax.checks.influence import (
    FEWEST_INDIVIDUALS,
    Claims,
    Rows,
    decisive,
    deletion,
    whole_path,
)
from sdebf_jax.checks.mixed_partition import Quadratics
from sdebf_jax.checks.sample import inverse_root
from sdebf_jax.checks.verdict import Check, skipped
from sdebf_jax.inference.summary import Subsets
from sdebf_jax.mixed.described import Described

CONSTANT = 1e-6  # of a column's sd: what rounding may leave of it


def influence(described: Described) -> Check:
    """Leave each suspect out of the approximate Bayes factors for the model's covariates."""
    data, family, readings = described.data, described.family, described.family.readings
    subset, panel, count = data.subset(described.model), data.increments.panel, len(readings)
    lacking = {}
    for name, lines in data.increments.groups.items():
        kept = ~np.isin(np.arange(len(readings.g)), lines)
        if ((subset.multipliers | subset.shifts) & ~kept).any():
            lacking[name] = family.free(Subsets(subset.multipliers & kept, subset.shifts & kept))
    if count < FEWEST_INDIVIDUALS or not lacking:
        return skipped("influence", "This needs three individuals, and a covariate in the model.")
    scorer = data.scorer_of(described.model, described.seed)
    parts = Quadratics(scorer.mode(subset))
    free, read = np.vstack([parts.mode.free, *lacking.values()]), readings.block.individual

    def claims(without: Rows | None) -> Claims:
        weights = np.ones(count)
        if without is not None:
            weights[readings.owner[np.searchsorted(readings.rows, without.start)]] = 0
        # The prior is for one sd of each column, which may owe most of that to the case.
        spread = readings.g[:, weights[readings.owner] > 0].std(axis=1)
        scale = scorer.laws.scale.copy()
        for slopes in (family.at.xi[1:], family.at.shifts[1:]):
            scale[slopes] /= np.where(spread > CONSTANT, spread, 1)
        whole, *rest = parts.log_evidence(weights, free, scorer.laws._replace(scale=scale))
        odds = zip(lacking, whole - np.array(rest), strict=True)
        return {f"an effect of {name!r}": one for name, one in odds if math.isfinite(one)}

    entries = np.concatenate([family.at.xi, family.at.shifts, family.at.beta])
    entries = entries[parts.mode.free[entries]]
    block = np.ix_(entries, entries)
    total, scores = parts.mode.information[block], parts.scores[:, entries]
    alone = np.einsum("ndd->nd", parts.pooled.expansion.information)[:, entries]
    criteria = [
        np.sum((scores @ inverse_root(total)) ** 2, axis=1),
        np.max(alone / alone.sum(axis=0, keepdims=True).clip(1e-300), axis=1),
    ]
    cases = []
    for j in np.unique([largest(values, SUSPECTS) for values in criteria]):
        own = parts.pooled.information(family, (np.arange(count) == j).astype(float))[block]
        rows = whole_path(panel, int(read[readings.firsts[j]]))
        cases.append(deletion(rows, scores[j], own, total, count))
    return decisive([cases], claims(None), claims)
