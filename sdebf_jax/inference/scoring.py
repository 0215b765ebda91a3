"""Score many models on many data sets from their statistics."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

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


class _Route(NamedTuple):
    """How a model is scored. Those with one route share compiled code."""

    batched: Estimator  # EXACT for a drift that is always zero, QUADRATURE, or NONE: one at a time
    outer_xi: int = 0  # the length of xi, if it is the outer block and so cannot be padded


@float64()
def score(
    summary: Summary,
    subsets: Subsets,
    prior: priors.Prior,
    method: methods.Method | str = "auto",
    seed: int = 0,
) -> LogEvidence:
    """The evidence of every model in `subsets`: (models,), or for a batch (data sets, models).

    A data set on which a model cannot be scored gets a status that says why.
    """
    if isinstance(prior, priors.Paper):
        raise ValueError("The paper's prior is centred on a fit, so it needs a panel.")
    check_count(seed, "seed", 0, None)
    method, sets, batch = methods.get(method), summary.individuals.size, summary.individuals.ndim

    def scored(best: Estimator, columns: Columns, pairs: tuple[Any, Any]) -> LogEvidence:
        data, member = pairs
        own = summary.take(data) if batch else summary
        return _scored(own, columns.take(member), prior, method, seed, best)

    # SMC and prior draws fill the cores by themselves, and so does a batch of quadratures.
    threaded = isinstance(method, methods.Auto | methods.Importance)
    step = max(MAX_ELEMENTS * sets // max(summary.statistics.V.size, 1), 1)
    found = results.failed(Status.NOT_FINITE, (sets, len(subsets.shifts)))
    routes = _routes(summary, subsets, prior, method)
    for route in dict.fromkeys(routes):
        models, best = np.flatnonzero([one == route for one in routes]), route.batched
        columns = Columns.of(subsets.take(models), padded=not route.outer_xi)
        data, member = np.divmod(np.arange(sets * len(models)), len(models))
        if best == Estimator.NONE:
            pairs = list(zip(data, member, strict=True))
        else:
            pairs = [(data[j : j + step], member[j : j + step]) for j in range(0, len(data), step)]
        run = concurrently if threaded and best == Estimator.NONE else map
        parts = run(functools.partial(scored, best, columns), pairs)
        for (i, j), part in zip(pairs, parts, strict=True):
            results.put(found, (i, models[j]), part)
    return found if batch else results.take(found, 0)


@float64()
def score_one(
    summary: Summary, subset: Subsets, prior: Resolvable, method: methods.Method, seed: int
) -> LogEvidence:
    """`score` of one model on one data set."""
    (route,) = _routes(summary, subset, prior, method)
    columns = Columns.of(subset, padded=not route.outer_xi)
    return _scored(summary, columns, prior, method, seed, route.batched)


def quick_to_score(summary: Summary, largest: Subsets, prior: priors.Prior) -> bool:
    """Whether quadrature serves this model, and all that drop some of its terms."""
    few = summary.drift.linear and summary.drift.size <= MAX_DIRECTIONS
    return few and bool(all_normal(summary, largest, prior))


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
        return sample_model(sample, key, summary.refine(), columns, prior, goal)
    while rough > goal and finest.refine is not None:
        finest = finest.refine()
        rough = roughness(finest)
    value, error = drawn.evidence.value, math.hypot(drawn.evidence.error, rough)
    if finest is not summary:
        finer = joint(finest, columns, prior)
        ratios = np.exp(log_ratios(finer, model, drawn.draws(REWEIGHTED, rng)))
        ratios = np.nan_to_num(ratios)  # where the finer table finds the drift undefined
        value = value + math.log(ratios.mean())
        error = math.hypot(error, ratios.std() / math.sqrt(np.fmin(REWEIGHTED, drawn.evidence.ess)))
    return drawn.amended(value=value, error=error), model


def _routes(
    summary: Summary, subsets: Subsets, prior: Resolvable, method: methods.Method
) -> list[_Route]:
    """That of each model."""
    k = int(free_terms(summary, prior).sum())
    allowed = isinstance(method, methods.Auto | methods.Quadrature)

    def route(covariates: int, S: int, normal: bool) -> _Route:
        if summary.drift.linear and k == S == 0:
            return _Route(Estimator.EXACT)
        if not (summary.drift.linear and k and normal):
            return _Route(Estimator.NONE)
        size = outer_size(1 + covariates, k, S)
        batched = Estimator.QUADRATURE if allowed and size <= MAX_DIRECTIONS else Estimator.NONE
        return _Route(batched, size if size < k else 0)

    each = *(masks.sum(axis=-1) for masks in subsets), all_normal(summary, subsets, prior)
    return list(map(route, *(np.ravel(values).tolist() for values in each)))


def _scored(
    summary: Summary, columns: Columns, prior: Resolvable, method: Any, seed: int, best: Estimator
) -> LogEvidence:
    """One model on one data set. Or a batch of such pairs, unless `best` is `NONE`."""
    if best == Estimator.EXACT:
        return results.estimate(np.zeros(columns.shifts.shape[:-1]), 0, np.nan, Status.OK, best)
    model = joint(summary, columns, prior)
    if best == Estimator.QUADRATURE:
        found = batch_quadrature(model.likelihood, model.prior.scaled_normal())
        if not model.exists.all():
            results.put(found, ~model.exists, results.failed(Status.COLLINEAR_DRIFT))
    elif not model.exists:
        found = results.failed(Status.COLLINEAR_DRIFT)
    elif summary.drift.linear or not hasattr(method, "sample"):
        found = results.estimate(*method(columns.key(seed), model.likelihood, model.prior))
    else:
        problem = columns.key(seed), summary, columns, prior
        found = sample_model(method.sample, *problem, goal=method.limit / 2)[0].evidence
    # Rounding grows with the evidence, which quadrature has already counted. Stated priors take the
    # columns as they are, which multiplies it by the square of their distance from zero in sds.
    lost = float(best != Estimator.QUADRATURE)
    if isinstance(prior, priors.Each):
        offsets = np.concatenate([[0], (summary.centre / summary.scale) ** 2, [0]])
        lost += offsets[np.concatenate(columns, axis=-1)].max(axis=-1, initial=0)
    error = found.error + ROUNDING * np.finfo(float).eps * lost * abs(found.value)
    return results.held_to(found._replace(error=error), getattr(method, "limit", math.inf))


@jax.jit
def _log_likelihoods(likelihood: Any, draws: Params) -> jax.Array:
    return jax.vmap(likelihood, -1)(draws)
