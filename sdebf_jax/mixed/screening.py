"""The models of a space that carry its mass under an approximate evidence."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from sdebf_jax.inference.spaces.space import Space, log_sum, partners
from sdebf_jax.inference.summary import Subsets

ENUMERATED, ENUMERATED_AT_MOST = 14, 20  # optional terms
BLOCK = 4096  # models at a time
CHAINS = 32
UPDATES, FEWEST_SWEEPS = 1600, 16  # of each chain

Evidences = Callable[[Subsets], np.ndarray]


class Pool(NamedTuple):
    """Models that together stand for a whole space."""

    models: np.ndarray  # (count, terms) bool
    log_evidence: np.ndarray  # (count,)
    log_weight: np.ndarray  # (count,): the prior mass that each stands for
    error: float = 0.0  # that a search adds to an inclusion probability

    @property
    def log_mass(self) -> np.ndarray:
        return np.nan_to_num(self.log_evidence, nan=-np.inf, neginf=-np.inf) + self.log_weight


def screen(evidences: Evidences, space: Space, strategy: str, seed: int) -> Pool:
    """Every model if they are few, and otherwise those that Gibbs chains visit."""
    if strategy == "enumeration" and len(space) > ENUMERATED_AT_MOST:
        raise ValueError(
            f"With allowances, at most {ENUMERATED_AT_MOST} terms can be enumerated, not "
            f"{len(space)}."
        )
    if len(space) and (strategy == "search" or (strategy == "auto" and len(space) > ENUMERATED)):
        return _searched(evidences, space, np.random.default_rng(seed))
    return _pool(evidences, space, space.models(np.arange(2 ** len(space))))


def _pool(evidences: Evidences, space: Space, models: np.ndarray) -> Pool:
    blocks = np.array_split(models, math.ceil(len(models) / BLOCK))
    values = np.concatenate([evidences(space.subsets(block)) for block in blocks])
    return Pool(models, values, space.log_prior[models.sum(axis=1)])


def _searched(evidences: Evidences, space: Space, rng: np.random.Generator) -> Pool:
    """The models of the first visits have their own masses. Later ones measure what those miss."""
    count = len(space)
    now = rng.random((CHAINS, count)) < np.linspace(0, 1, CHAINS)[:, None]
    mass, visits = _pool(evidences, space, now).log_mass, []
    for _ in range(max(UPDATES // count, FEWEST_SWEEPS)):
        for term in rng.permutation(count):
            other = now ^ (np.arange(count) == term)
            theirs = _pool(evidences, space, other).log_mass
            move = rng.random(CHAINS) < expit(theirs - mass)
            now, mass = np.where(move[:, None], other, now), np.where(move, theirs, mass)
            visits.append(now)
    early, late = np.split(np.array(visits[len(visits) // 5 :]), [len(visits) // 3])

    # The best model's neighbours give a Bayes factor to terms that no chain ever changes.
    first = _pool(evidences, space, np.unique(early.reshape(-1, count), axis=0))
    best, flips = first.models[first.log_mass.argmax()], np.eye(count, dtype=bool)
    near = [best ^ flips, best & ~(flips | flips[partners(space.terms)])]
    known = np.unique(np.vstack([first.models, *near]), axis=0)
    every = np.vstack([known, late.reshape(-1, count)])
    models, which = np.unique(every, axis=0, return_inverse=True)
    pool = _pool(evidences, space, models)
    visited = np.bincount(which[len(known) :], None, len(models))
    new = ~np.isin(np.arange(len(models)), which[: len(known)])
    per_visit = log_sum(pool.log_mass[~new]) - math.log(max(visited[~new].sum(), 1))
    pool.log_weight[new] = per_visit + np.log(visited[new]) - pool.log_evidence[new]
    error = late.mean(axis=0).std(axis=0, ddof=1).max() / math.sqrt(CHAINS)
    return pool._replace(error=float(error))
