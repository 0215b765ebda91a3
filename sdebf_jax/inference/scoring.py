"""Score many models on many data sets from their statistics."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from sdebf_jax.counts import check_count
from sdebf_jax.inference.estimators import methods, results
from sdebf_jax.inference.estimators.quadrature import batch_quadrature
from sdebf_jax.inference.estimators.results import Sample
from sdebf_jax.inference.joint import Columns, Joint, all_normal, free_terms, joint
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.kernels import table
from sdebf_jax.kernels.evidence import ROUNDING
from sdebf_jax.kernels.interfaces import Estimator, LogEvidence, Params, Status
from sdebf_jax.kernels.polar import MAX_DIRECTIONS, outer_size
from sdebf_jax.model import priors
from sdebf_jax.runtime import concurrently, float64, generator, in_batches

MAX_ELEMENTS = 2**22  # of the statistics that are laid out at one time
CORRECTABLE = 0.08  # nats of a table's error, up to which a finer one can reweight its draws
PROBES, REWEIGHTED = 256, 2048  # posterior draws that measure that error, and that correct it

Resolvable = priors.Default | priors.Each


@float64()
def score(
    summary: Summary,
    subsets: Subsets,
    prior: priors.Prior,
    method: methods.Method | str = "auto",
    seed: int = 0,
) -> LogEvidence:
    """The evidence of every model in `subsets` on every data set, shape (data sets, models).

    A data set on which a model cannot be scored gets a status that says why.
    """
    if isinstance(prior, priors.Paper):
        raise ValueError("The paper's prior is centred on a fit, so it needs a panel.")
    check_count(seed, "seed", 0, None)
    estimator: Any = methods.get(method)
    batched = isinstance(estimator, methods.Auto | methods.Quadrature)
    found = results.failed(Status.NOT_FINITE, (len(summary), len(subsets.multipliers)))
    for models, columns, best in _groups(summary, subsets, prior):
        data, member = np.divmod(np.arange(len(summary) * len(models)), len(models))
        if best == Estimator.EXACT:
            part = results.estimate(np.zeros(len(data)), 0, np.nan, Status.OK, Estimator.EXACT)
        elif best == Estimator.QUADRATURE and batched:
            part = _by_quadrature(summary, data, columns.take(member), prior)
        else:
            pairs = [(summary.take(i), columns.take(j)) for i, j in zip(data, member, strict=True)]
            one = functools.partial(_by_method, estimator, prior, seed)
            # SMC and prior draws fill the cores by themselves.
            spread = isinstance(estimator, methods.Auto | methods.Importance) and len(pairs) > 1
            part = results.stack(list((concurrently if spread else map)(one, pairs)))
        part.error[:] += _rounding(summary, columns, prior)[member] * abs(part.value)
        results.put(found, (data, models[member]), part)
    return results.held_to(found, getattr(estimator, "limit", math.inf))


def by_quadrature(summary: Summary, subsets: Subsets, prior: priors.Prior) -> bool:
    """Whether these models, and all that drop some of their terms, are quick to score."""
    few = summary.drift.linear and summary.drift.size <= MAX_DIRECTIONS
    return few and bool(all_normal(summary, subsets, prior).all())


def sample_model(
    sample: Callable[..., Sample],
    key: jax.Array,
    summary: Summary,
    columns: Columns,
    prior: Resolvable,
    goal: float,
) -> tuple[Sample, Joint]:
    """Run `sample(key, likelihood, prior)` for one model on one data set.

    A non-linear drift's table is refined until it is close. Finer ones then correct the evidence,
    until what they leave is within `goal`, and that is added to the error.
    """
    model = joint(summary, columns, prior)
    if not model.exists:
        return Sample(np.zeros(0), np.zeros(0), results.failed(Status.COLLINEAR_DRIFT)), model
    drawn, rng = sample(key, model.likelihood, model.prior), generator(key)
    if summary.drift.linear or not np.isfinite(drawn.evidence.value):
        return drawn, model

    def log_ratios(top: Joint, bottom: Joint, draws: Params) -> np.ndarray:
        logs = (
            in_batches(functools.partial(_log_likelihoods, one.likelihood), draws)
            for one in (top, bottom)
        )
        with np.errstate(invalid="ignore"):
            return np.subtract(*logs)

    def roughness(summary: Summary) -> float:
        """How far the top moments move the log likelihood at posterior draws."""
        fine, coarse = (
            joint(summary, columns, prior, order) for order in (table.ORDER, table.ORDER - 2)
        )
        moves = log_ratios(fine, coarse, probes)
        moves = moves[np.isfinite(moves)]
        return math.sqrt(np.mean(moves**2)) if len(moves) else math.inf

    probes = drawn.draws(PROBES, rng)
    finest, rough = summary, roughness(summary)
    if rough > CORRECTABLE and summary.refine is not None:
        return sample_model(sample, key, summary.refine().take(0), columns, prior, goal)
    while rough > goal and finest.refine is not None:
        finest = finest.refine().take(0)
        rough = roughness(finest)
    value, error = drawn.evidence.value, math.hypot(drawn.evidence.error, rough)
    if finest is not summary:
        finer = joint(finest, columns, prior)
        ratios = np.exp(log_ratios(finer, model, drawn.draws(REWEIGHTED, rng)))
        ratios = np.nan_to_num(ratios)  # where the finer table finds the drift undefined
        value = value + math.log(ratios.mean())
        error = math.hypot(error, ratios.std() / math.sqrt(np.fmin(REWEIGHTED, drawn.evidence.ess)))
    return drawn.amended(value=value, error=error), model


def _groups(
    summary: Summary, subsets: Subsets, prior: Resolvable
) -> Iterator[tuple[np.ndarray, Columns, Estimator]]:
    """Models that share compiled code: their positions and columns, and what can score them.

    That is `EXACT` for a drift that is zero whatever its coefficients, and `NONE` if only sampling.
    """
    k = free_terms(summary, prior).sum() if summary.drift.linear else -1
    M, S = 1 + subsets.multipliers.sum(axis=1), subsets.shifts.sum(axis=1)
    # The length of omega where it has one, 0 for the zero drift, and else -1.
    sizes = np.where(all_normal(summary, subsets, prior) & (k > 0), outer_size(M, k, S), -1)
    sizes[(k == 0) & (S == 0)] = 0
    for size in set(sizes.tolist()):
        models = np.flatnonzero(sizes == size)
        best = Estimator.QUADRATURE if 0 < size <= MAX_DIRECTIONS else Estimator.NONE
        columns = Columns.of(subsets.take(models), padded=not 0 < size < k)  # xi may be omega
        yield models, columns, best if size else Estimator.EXACT


def _by_quadrature(
    summary: Summary, data: np.ndarray, columns: Columns, prior: Resolvable
) -> LogEvidence:
    found = results.failed(Status.COLLINEAR_DRIFT, data.shape)
    step = max(MAX_ELEMENTS // summary.statistics.V[0].size, 1)
    for start in range(0, len(data), step):
        rows = np.arange(start, min(start + step, len(data)))
        model = joint(summary.take(data[rows]), columns.take(rows), prior)
        part = batch_quadrature(model.likelihood, model.prior.scaled_normal())
        results.put(found, rows[model.exists], results.take(part, model.exists))
    return found


def _by_method(
    method: Any, prior: Resolvable, seed: int, pair: tuple[Summary, Columns]
) -> LogEvidence:
    summary, columns = pair
    key = columns.key(seed)
    if not summary.drift.linear and hasattr(method, "sample"):
        drawn, _ = sample_model(method.sample, key, summary, columns, prior, method.limit / 2)
        return results.estimate(*drawn.evidence)
    model = joint(summary, columns, prior)
    if not model.exists:
        return results.failed(Status.COLLINEAR_DRIFT)
    return results.estimate(*method(key, model.likelihood, model.prior))


def _rounding(summary: Summary, columns: Columns, prior: Resolvable) -> np.ndarray:
    """Each model's relative error. Explicit priors lose more on columns far from zero."""
    offsets = np.concatenate([[0], (summary.centre / summary.scale) ** 2, [0]])
    largest = offsets[np.concatenate(columns, axis=1)].max(axis=1, initial=0)
    return ROUNDING * np.finfo(float).eps * (1 + largest * isinstance(prior, priors.Each))


@jax.jit
def _log_likelihoods(likelihood: Any, draws: Params) -> jax.Array:
    return jax.vmap(likelihood, -1)(draws)
