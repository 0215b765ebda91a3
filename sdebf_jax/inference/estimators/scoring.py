"""Score many models on many data sets from their statistics."""

import numpy as np

from sdebf_jax.inference.estimators import methods
from sdebf_jax.inference.estimators.problems import Problems
from sdebf_jax.inference.summary import Scores, Subsets, Summary
from sdebf_jax.model import priors
from sdebf_jax.runtime import float64

MAX_ELEMENTS = 2**22  # of the statistics that are laid out at one time
FAILED = "failed: "


@float64()
def score(
    summary: Summary,
    subsets: Subsets,
    prior: priors.Prior,
    method: methods.Method | str = "auto",
    seed: int = 0,
) -> Scores:
    """The log evidence of every model in `subsets` on every data set: (data sets, models)."""
    if isinstance(prior, priors.Paper):
        raise ValueError("The paper's prior is centred on a fit, so it needs a panel.")
    problems, estimator = Problems.cross(summary, subsets, prior), methods.get(method)
    step = max(MAX_ELEMENTS // summary.statistics.V[0].size, 1)
    parts = [
        estimator(problems.take(slice(start, start + step)), seed)
        for start in range(0, len(problems), step)
    ]
    shape = (len(summary), len(subsets.multipliers))
    return Scores(*(np.concatenate(field).reshape(shape) for field in zip(*parts, strict=True)))


def score_sound(
    summary: Summary, subsets: Subsets, prior: priors.Prior, method: methods.Method | str, seed: int
) -> Scores:
    """`score`, where a data set that cannot be scored costs the others nothing.

    Its evidences are NaN, and its method is `FAILED` and the reason.
    """
    try:
        return score(summary, subsets, prior, method, seed)
    except ValueError as error:
        if len(summary) == 1:
            unknown = np.full((1, len(subsets.multipliers)), np.nan)
            return Scores.of(unknown, np.nan, False, f"{FAILED}{error}")
    halves = map(summary.take, np.array_split(np.arange(len(summary)), 2))
    parts = [score_sound(half, subsets, prior, method, seed) for half in halves]
    return Scores(*map(np.concatenate, zip(*parts, strict=True)))
