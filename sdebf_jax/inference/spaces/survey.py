"""Survey a space of models: score each one if they are few, or else screen them."""

import dataclasses

import numpy as np

from sdebf_jax.inference.estimators import methods, results
from sdebf_jax.inference.joint import all_normal
from sdebf_jax.inference.scoring import quick_to_score, score
from sdebf_jax.inference.spaces.space import Space, Survey
from sdebf_jax.inference.summary import Summary
from sdebf_jax.model import priors

# The most optional terms for which every model is scored, by the cost of one evidence.
EXACT_BY_QUADRATURE, EXACT_BY_SAMPLING, EXACT_AT_MOST = 10, 7, 12
ENUMERATED, ENUMERATED_AT_MOST = 21, 24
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
    count, largest = len(space), space.largest
    if strategy == "auto":
        quick = quick_to_score(summary, largest, prior)
        few = count <= (EXACT_BY_QUADRATURE if quick else EXACT_BY_SAMPLING)
        wanted = count <= EXACT_AT_MOST and (
            2**count <= top or not isinstance(method, methods.Auto)
        )
        strategy = "exact" if few or wanted else "enumeration" if count <= ENUMERATED else "search"
    if strategy != "exact" and count and all_normal(summary, largest, prior, beta=False):
        from sdebf_jax.inference.spaces.screening import screen  # its imports are slow

        if strategy == "enumeration" and count > ENUMERATED_AT_MOST:
            raise ValueError(f"At most {ENUMERATED_AT_MOST} terms can be enumerated, not {count}.")
        space = dataclasses.replace(space, free_origins=isinstance(prior, priors.Default))
        return screen(summary, space, prior, method, seed, top, strategy)
    if count > EXACT_AT_MOST:
        raise ValueError(
            f"Scoring all models of {count} optional terms one by one would take too long; the "
            f"limit is {EXACT_AT_MOST}. Larger spaces are screened, which needs the default prior "
            "or normal priors on the covariates' coefficients."
        )
    models = space.models(np.arange(2**count))
    scores = score(summary, space.subsets(models), prior, method, seed)
    results.refuse_failures(scores, summary.drift.name)
    return Survey.of_every_model(space, scores.value, models, scores, "exact")
