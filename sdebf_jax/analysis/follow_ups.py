"""The costlier analyses of one ranking, which the command, the plots and the page share."""

import dataclasses
import functools
from typing import TYPE_CHECKING

from sdebf_jax.checks.partition import Partition
from sdebf_jax.checks.sample import ResidualSample
from sdebf_jax.checks.sensitivity import FACTORS, Sensitivity, ranked_again, sensitivity
from sdebf_jax.checks.stability import (
    Accumulation,
    Stability,
    accumulation,
    partition_of,
    stability,
)
from sdebf_jax.fitting.posterior import Posterior, averaged
from sdebf_jax.inference.prepared import Prepared, as_plain
from sdebf_jax.inference.probabilities import Probabilities
from sdebf_jax.notices import Notice
from sdebf_jax.runtime import float64

if TYPE_CHECKING:
    from sdebf_jax.checks.mixed_partition import MixedPartition

MOST_TERMS = 12  # with more, ranking again under each prior is slow
LIKELIEST = 6  # terms that are then kept
FILTERED_FACTORS = (0.25, 1.0, 4.0)  # with allowances, each other prior costs half a ranking


class FollowUps:
    """Each is computed when it is first read, with its default settings and the ranking's seed."""

    def __init__(self, ranking: Probabilities) -> None:
        self.ranking, self.seed = ranking, ranking.settings.seed

    @functools.cached_property
    def partition(self) -> "Partition | MixedPartition":
        return partition_of(self.ranking)

    @functools.cached_property
    def stability(self) -> Stability:
        return stability(self.ranking, None, self.seed, self.partition)

    @functools.cached_property
    def accumulation(self) -> Accumulation:
        return accumulation(self.ranking, self.partition)

    @functools.cached_property
    def sensitivity(self) -> Sensitivity:
        """That of the ranking, or of its likeliest terms where ranking again would be slow."""
        ranking, settings = self.ranking, self.ranking.settings
        factors = FACTORS if isinstance(ranking.prepared, Prepared) else FILTERED_FACTORS
        if len(settings.terms) <= MOST_TERMS:
            return sensitivity(ranking, factors)
        terms = sorted(settings.terms, key=lambda term: -ranking.term_inclusion.get(str(term), 0))
        fewer = dataclasses.replace(settings, terms=tuple(terms[:LIKELIEST]), strategy="auto")
        found = sensitivity(ranked_again(ranking, fewer), factors)
        message = (
            f"Only the {LIKELIEST} likeliest terms are candidates here, so the probabilities "
            "differ from the ranking's. --sensitivity covers all of them."
        )
        return dataclasses.replace(found, warnings=(Notice("reduced", message), *found.warnings))

    @functools.cached_property
    def posterior(self) -> Posterior:
        return averaged(self.ranking, seed=self.seed)

    @functools.cached_property
    @float64()
    def sample(self) -> ResidualSample:
        """The residuals of a plain ranking's largest model."""
        prepared, prior = as_plain(self.ranking.prepared), self.ranking.best.prior
        return ResidualSample(prepared, prepared.reduction.fullest(prior))
