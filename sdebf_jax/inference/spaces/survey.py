"""Survey a space of models: score each one if they are few, or else screen them."""

import dataclasses

import numpy as np

from sdebf_jax.inference.estimators import methods
from sdebf_jax.inference.estimators.problems import Problems
from sdebf_jax.inference.estimators.scoring import score
from sdebf_jax.inference.spaces.space import Space, Survey, partners
from sdebf_jax.inference.summary import Scores, Summary
from sdebf_jax.model import priors

# The most optional terms for which every model is scored, by the cost of one evidence.
EXACT_BY_QUADRATURE, EXACT_BY_SAMPLING, EXACT_AT_MOST = 10, 7, 12
ENUMERATED = 21
STRATEGIES = ("auto", "exact", "enumeration", "search")


def survey(
    summary: Summary,
    space: Space,
    prior: priors.Default | priors.Each,
    method: methods.Method,
    seed: int,
    top: int,
    strategy: str = "auto",
) -> Survey:
    """Find the `top` models of a space and the mass of each term."""
    count = len(space)
    largest = Problems.cross(summary, space.subsets(np.ones((1, count))), prior)
    screenable = count > 0 and largest.gaussian(inner_only=True)[0]
    if strategy == "auto":
        quick = summary.drift.linear and summary.drift.size <= 2 and largest.gaussian()[0]
        few = count <= (EXACT_BY_QUADRATURE if quick else EXACT_BY_SAMPLING)
        wanted = count <= EXACT_AT_MOST and (
            2**count <= top or not isinstance(method, methods.Auto)
        )
        strategy = "exact" if few or wanted else "enumeration" if count <= ENUMERATED else "search"
    if strategy != "exact" and screenable:
        from sdebf_jax.inference.spaces.screening import screen

        if strategy == "enumeration" and count > ENUMERATED + 3:
            raise ValueError(f"At most {ENUMERATED + 3} terms can be enumerated, not {count}.")
        space = dataclasses.replace(space, origins=summary.remote & largest.default)
        return screen(largest, space, method, seed, top, strategy)
    if count > EXACT_AT_MOST:
        raise ValueError(
            f"Scoring all models of {count} optional terms one by one would take too long; the "
            f"limit is {EXACT_AT_MOST}. Larger spaces are screened, which needs the default prior "
            "or normal priors on the covariates' coefficients."
        )
    models = space.models(np.arange(2**count))
    scores = Scores(
        *(field[0] for field in score(summary, space.subsets(models), prior, method, seed))
    )
    return tally(space, scores.log_evidence, models, scores, "exact")


def tally(
    space: Space,
    log_evidence: np.ndarray,
    models: np.ndarray,
    scores: Scores,
    method: str,
) -> Survey:
    """Sum over every model, given their evidences in the order of `Space.models`."""
    numbers = np.arange(len(log_evidence), dtype=np.int32)
    # A model whose evidence could not be computed carries no mass, and is marked unreliable.
    mass = (
        np.nan_to_num(log_evidence, nan=-np.inf, neginf=-np.inf)
        + space.log_prior[np.bitwise_count(numbers)]
    )
    bits = 1 << np.arange(len(space), dtype=np.int32)
    with_term = np.array([log_sum(mass[numbers & bit != 0]) for bit in bits])
    without, neither = (
        np.array([log_sum(mass[numbers & bit == 0]) for bit in flags])
        for flags in (bits, bits | bits[partners(space.terms)])
    )
    return Survey(models, scores, log_sum(mass), with_term, without, neither, method)


def log_sum(logs: np.ndarray) -> float:
    top = np.max(logs, initial=-np.inf)
    return float(top + np.log(np.sum(np.exp(logs - top)))) if np.isfinite(top) else float(top)
