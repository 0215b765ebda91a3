"""Evidences of models with allowances, for data that hold each part of the panel so many times.

Near a mode, each part's log likelihood is a quadratic in the parameters. A weighted sum of these is
scored by `approximate`, as the ranking screens its models, and so needs no sampling.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from sdebf_jax.checks.partition import FEWEST_INDIVIDUALS, STRETCHES, by_drift, by_id, stretches
from sdebf_jax.inference.probabilities import Probabilities
from sdebf_jax.inference.summary import Subsets
from sdebf_jax.mixed.approximation import approximate
from sdebf_jax.mixed.filtered import Filtered
from sdebf_jax.mixed.laws import Logistic
from sdebf_jax.mixed.mode import DIFFERENCE, Mode, Point, differences, pool
from sdebf_jax.model import drifts, priors
from sdebf_jax.model.drifts import Drift
from sdebf_jax.model.model import Model
from sdebf_jax.runtime import float64


class Quadratics:
    """The log likelihood of each of k parts about one mode.

    A part is an individual, in the order of `Readings`, or else the increments that `labels` (m,)
    give one number.

    Attributes:
        pooled: The expansion at the mode.
        values: (k,): each part's log likelihood there.
        scores: (k, D): its gradient.
        shares: (k, n): how much of each individual's increments it has. None for individuals.
    """

    def __init__(self, mode: Mode, labels: np.ndarray | None = None) -> None:
        self.mode, self.pooled = mode, pool(mode.evaluator, mode.point)
        self.values, self.scores = differences(mode.evaluator, mode.point.theta, mode.information)
        self.shares: np.ndarray | None = None
        if labels is not None:
            self._divide(labels)

    def log_evidence(self, weights: np.ndarray, free: np.ndarray, laws: Logistic) -> np.ndarray:
        """(models,): of those that free the entries `free` (models, D), at `weights` (k,)."""
        each = weights if self.shares is None else weights @ self.shares
        mode = dataclasses.replace(
            self.mode,
            value=float(weights @ self.values),
            gradient=weights @ self.scores,
            information=self.pooled.information(self.mode.family, each),
        )
        try:
            with np.errstate(all="ignore"):
                return approximate(mode, laws, each.mean()).log_evidence(free)
        except np.linalg.LinAlgError:
            return np.full(len(free), np.nan)

    def _divide(self, labels: np.ndarray) -> None:
        """Share each individual's value and score out among its stretches.

        A stretch has its own increments' terms, less what the individual's effects take up of its
        score. What integrating those effects out adds is shared by length.
        """
        mode, family, owner = self.mode, self.mode.family, self.mode.family.readings.owner
        shape, d = (labels.max() + 1, len(self.values)), family.form.size
        own, (theta, eta) = list(family.form.own), mode.point

        def summed(terms: np.ndarray) -> np.ndarray:
            sums = np.bincount(labels * shape[1] + owner, terms, np.prod(shape))
            return sums.reshape(shape)

        def log_density(innovations: np.ndarray) -> np.ndarray:
            value, variance = innovations
            return -summed(np.log(variance) + value**2 / variance) / 2

        values, scores = log_density(self.pooled.expansion.innovations), np.zeros((*shape, d))
        information = np.einsum("ndd->d", self.pooled.expansion.information)
        for j in np.union1d(np.flatnonzero(family.ever[:d]), own).astype(int):
            if information[j] > 0:
                step = DIFFERENCE / np.sqrt(information[j])
                moved = pool(
                    mode.evaluator, Point(theta + step * (np.arange(len(theta)) == j), eta)
                )
                scores[..., j] = (log_density(moved.expansion.innovations) - values) / step
        taken = self.pooled.covariance @ self.pooled.anchors.C
        scores = scores.sum(axis=1) - np.einsum("knr,nrd->kd", scores[..., own], taken)
        scores = np.pad(scores, ((0, 0), (0, len(theta) - d))) * family.ever
        counts = summed(np.ones(len(labels)))
        self.shares, lengths = counts / counts.sum(axis=0), counts.sum(axis=1) / len(labels)
        self.values = values.sum(axis=1) + lengths * (self.values.sum() - values.sum())
        self.scores = scores + np.outer(lengths, self.scores.sum(axis=0) - scores.sum(axis=0))


class MixedPartition:
    """A `Partition` for a ranking with allowances. Unit weights give the ranking's evidences."""

    def __init__(self, ranking: Probabilities) -> None:
        assert isinstance(ranking.prepared, Filtered)
        self.ranking, self.prepared = ranking, ranking.prepared
        increments, readings = self.prepared.increments, self.prepared.setting.readings
        self.by_individual = increments.individuals >= FEWEST_INDIVIDUALS
        self._labels = None
        if self.by_individual:  # the parts are in the order of the ids
            self._order = np.argsort(by_id(increments))
            self.increments = np.bincount(self._order[readings.owner])
        else:
            self._labels = np.zeros(increments.count, int)
            for label, rows in enumerate(stretches(increments, STRETCHES)):
                self._labels[np.searchsorted(readings.rows, rows)] = label
            self.increments = np.bincount(self._labels)
            self._order = np.arange(len(self.increments))
        self.individuals = np.full(len(self.increments), int(self.by_individual))
        self._quadratics = functools.cache(self._expanded)

    def __len__(self) -> int:
        return len(self.increments)

    @float64()
    def log_evidence(self, weights: np.ndarray, models: Sequence[Model], seed: int) -> np.ndarray:
        """As `Partition.log_evidence`.

        Each model's approximation is moved, in proportion to the data, by what it lacks at unit
        weights. A model that the ranking does not list is moved as the best of its drift is.
        """
        weights = np.vstack([weights[:, self._order], np.ones(len(self))])
        prepared = self.prepared

        def scored(drift: Drift, subsets: Subsets) -> np.ndarray:
            parts, laws = self._quadratics(drift)
            free = np.atleast_2d(parts.mode.family.free(subsets))
            return np.array([parts.log_evidence(row, free, laws) for row in weights])

        null = scored(drifts.zero(), Subsets.of(np.zeros(len(prepared.increments.names))))
        known = {row.model.name: row.log_evidence for row in self.ranking.models}
        found = np.empty((len(weights), len(models)))
        for drift, places, subsets in by_drift(prepared, models):
            values = scored(drift, subsets) - null
            lacks = np.array([known.get(models[j].name, np.nan) for j in places]) - values[-1]
            lacks[np.isnan(lacks)] = next(iter(lacks[np.isfinite(lacks)]), 0.0)
            found[:, places] = values + np.outer(weights.mean(axis=1), lacks)
        return found[:-1]

    def _expanded(self, drift: Drift) -> tuple[Quadratics, Logistic]:
        """About the mode of this drift's largest model, with its prior."""
        settings = self.ranking.settings
        prior = next((m.prior for m in settings.largest if m.drift == drift), priors.default())
        scorer = self.prepared.scorer(drift, prior, settings.seed)
        return Quadratics(scorer.peaks[0].largest.mode, self._labels), scorer.laws
