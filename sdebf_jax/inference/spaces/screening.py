"""Survey a large space on shared nodes, by enumeration or by stochastic search.

The nodes are improved until they give the true evidence of models drawn from the posterior. The
models that end up listed are then scored again at full accuracy.
"""

import dataclasses
import functools
import math

import jax
import numpy as np
from scipy import special

from sdebf_jax.inference.estimators import methods, results
from sdebf_jax.inference.joint import Columns, Joint, joint
from sdebf_jax.inference.maximum import fit_model
from sdebf_jax.inference.scoring import score
from sdebf_jax.inference.spaces.nodes import Guide, approximate, guide, shared_nodes
from sdebf_jax.inference.spaces.space import Space, Survey, partners
from sdebf_jax.inference.summary import Summary
from sdebf_jax.kernels import subsets
from sdebf_jax.kernels.interfaces import LogEvidence
from sdebf_jax.kernels.subsets import Nodes
from sdebf_jax.model import priors
from sdebf_jax.runtime import batch_size, concurrently, jax_key

NODE_COUNTS = (256, 256, 512, 1024, 1024)  # in successive attempts
MISFIT = 0.009  # sd of the nodes' error in log evidence; probabilities move by at most half of it
CHECKS = 16  # models on which that is measured
CHAINS, PASSES, MAX_STRETCHES = 8, 256, 64
SEARCH_ERROR = 0.002
STANDS_OUT = 2.5  # standard errors
UNVISITED = 7.0  # nats below the total mass
PART = 64  # nodes to a call
CACHED_TERMS = 13  # whose subsets fit in a CPU's cache
SUBSET_NUMBERS = 64  # held for each subset while they are enumerated

_enumerate = jax.jit(subsets.enumerate_subsets, static_argnums=(1, 2))
_gibbs = jax.jit(subsets.gibbs, static_argnums=(5, 6))


@dataclasses.dataclass(frozen=True)
class _Scorer:
    """Evidences of a space's models at full accuracy, each computed once."""

    summary: Summary
    space: Space
    prior: priors.Default | priors.Each
    method: methods.Method
    seed: int
    known: dict[bytes, LogEvidence] = dataclasses.field(default_factory=dict)

    def __call__(self, models: np.ndarray) -> LogEvidence:
        new = _distinct(models[[model.tobytes() not in self.known for model in models]])
        if len(new):
            chosen = self.space.subsets(new)
            scores = score(self.summary, chosen, self.prior, self.method, self.seed)
            results.refuse_failures(scores, self.summary.drift.name)
            for j, model in enumerate(new):
                self.known[model.tobytes()] = results.take(scores, j)
        return results.stack([self.known[model.tobytes()] for model in models])

    def joint(self, model: np.ndarray, padded: bool) -> tuple[Joint, Columns]:
        columns = Columns.of(self.space.subsets(model), padded)
        return joint(self.summary, columns, self.prior), columns


def screen(
    summary: Summary,
    space: Space,
    prior: priors.Default | priors.Each,
    method: methods.Method,
    seed: int,
    top: int,
    strategy: str,
) -> Survey:
    """Survey a space on one data set, by "enumeration" or "search"."""
    rng = np.random.default_rng([seed, len(space)])
    precise = _Scorer(summary, space, prior, methods.Auto(), seed)
    listed = precise if method == precise.method else _Scorer(summary, space, prior, method, seed)
    nodes, misfit = _settled_nodes(precise, rng)

    def shortlist(models: np.ndarray, log_evidence: np.ndarray) -> np.ndarray:
        """The best models, and the very best less each of its terms, where the nodes are poor."""
        mass = log_evidence + space.log_prior[models.sum(axis=1)]
        best = models[np.argsort(-mass)[: top + 4]]
        return _distinct(np.vstack([best, _flips(best[0])[best[0]]]))

    if strategy == "enumeration":
        log_evidence = _every_model(nodes, space)
        mass = log_evidence + space.log_prior[np.bitwise_count(np.arange(len(log_evidence)))]
        numbers = np.argpartition(-mass, min(top + 4, len(mass) - 1))[: top + 4]
        models = shortlist(space.models(numbers), log_evidence[numbers])
        scores = listed(models)
        log_evidence[models @ (1 << np.arange(len(space)))] = scores.value
        found = Survey.of_every_model(space, log_evidence, models, scores, strategy)
        return found._replace(error=misfit / 2, total_error=misfit)

    visited, log_odds = _search(nodes, space, rng, MAX_STRETCHES)
    # The mass of a set of models, over its share of the visits, is the total. Half of the chains
    # choose the set and the others count it, or lucky models would bias the share.
    frequent = _most_visited(visited[: CHAINS // 2], 256)
    members = {model.tobytes() for model in frequent}
    shares = np.array(
        [np.mean([m.tobytes() in members for m in chain]) for chain in visited[CHAINS // 2 :]]
    )
    share = max(shares.mean(), 1 / visited[..., 0].size)
    candidates = _distinct(np.vstack([frequent, *map(_flips, frequent[:2])]))
    log_evidence = approximate(nodes, space, candidates)
    mass = (log_evidence + space.log_prior[candidates.sum(axis=1)])[: len(frequent)]
    log_total = float(special.logsumexp(mass) - math.log(share))
    total_error = math.hypot(
        misfit, shares.std(ddof=1) / share / math.sqrt(len(shares)) if shares.any() else 1
    )

    models = shortlist(candidates, log_evidence)
    scores = listed(models)
    mass = scores.value + space.log_prior[models.sum(axis=1)]
    partner = partners(space.terms)
    later, earlier = (
        np.maximum(partner, np.arange(len(space))),
        np.minimum(partner, np.arange(len(space))),
    )
    log_in, log_out = -np.logaddexp(0, -log_odds), -np.logaddexp(0, log_odds)
    blocked = visited[..., earlier] & (earlier != later)
    masses = []
    for logs, among in [
        (log_in, models),
        (log_out, ~models),
        (np.where(blocked, -np.inf, log_out[..., later]), ~models & ~models[:, partner]),
    ]:
        sampled = log_total + special.logsumexp(logs, axis=(0, 1)) - math.log(logs[..., 0].size)
        # Chains never visit what is very improbable; there, the scored models are the better guide.
        scored = special.logsumexp(np.where(among, mass[:, None], -np.inf), axis=0)
        masses.append(
            np.where(sampled < log_total - UNVISITED, np.maximum(sampled, scored), sampled)
        )
    error = math.hypot(misfit / 2, _chain_error(log_odds))
    with_term, without, neither = masses
    return Survey(
        models, scores, log_total, with_term, without, neither, strategy, error, total_error
    )


def _settled_nodes(exact: _Scorer, rng: np.random.Generator) -> tuple[Nodes, float]:
    """Nodes that suit the posterior, and the sd of their error in a model's log evidence."""
    space, everything = exact.space, np.ones(len(exact.space), bool)
    largest = exact.joint(everything, padded=False)
    guides: dict[bytes, Guide] = {}

    def nodes_from(models: np.ndarray, count: int) -> Nodes:
        for model, value in zip(models, exact(models).value, strict=True):
            if model.tobytes() not in guides:
                own, columns = exact.joint(model, padded=True)
                guides[model.tobytes()] = guide(model, value, own, columns.key(exact.seed))
        return shared_nodes(*largest, space, [guides[model.tobytes()] for model in models], count)

    models = _distinct(np.array([_promising(exact), ~everything]))
    for count in NODE_COUNTS:
        nodes = nodes_from(models, count)

        visited = _search(nodes, space, rng, 1)[0].reshape(-1, len(space))
        checks = visited[rng.choice(len(visited), CHECKS, replace=False)]
        best = _most_visited(visited, 1)[0]
        # Neighbours that the nodes underrate would never be visited, so try those directly.
        flips = _flips(best)
        rough = approximate(nodes, space, flips) + space.log_prior[flips.sum(axis=1)]
        near = np.vstack([best, flips[np.argsort(-rough)[:8]]])
        scores = exact(np.vstack([checks, near]))
        gap = scores.value - approximate(nodes, space, np.vstack([checks, near]))
        mass = scores.value[CHECKS:] + space.log_prior[near.sum(axis=1)]
        weights = np.append(np.ones(CHECKS), CHECKS / 4 * special.softmax(mass))
        bias = np.average(gap, weights=weights)
        misfit = math.sqrt(np.average((gap - bias) ** 2, weights=weights))
        if misfit <= MISFIT + np.max(scores.error):
            break
        sizes = checks.sum(axis=1)
        worst = np.vstack([checks, near])[np.argmax(weights * (gap - bias) ** 2)]
        models = _distinct(
            np.array([near[mass.argmax()], checks[sizes.argmin()], checks[sizes.argmax()], worst])
        )
    return nodes._replace(log_weight=nodes.log_weight + bias), misfit


def _promising(exact: _Scorer) -> np.ndarray:
    """The terms that stand out in the largest model."""
    space, subset = exact.space, exact.space.largest
    with np.errstate(all="ignore"):
        ratios = [
            np.divide(effect.estimate, effect.error)
            for effect in fit_model(exact.summary, subset, exact.prior).effects()
        ]
    strong = np.zeros(space.columns.shape[1:], bool)
    strong[np.array(subset)] = np.abs(ratios) > STANDS_OUT
    return (space.columns[:-1] & strong).any(axis=(1, 2))


def _every_model(nodes: Nodes, space: Space) -> np.ndarray:
    together = (
        batch_size(SUBSET_NUMBERS, cpu=2**CACHED_TERMS, most=2 ** len(space)).bit_length() - 1
    )

    def part(start: int) -> jax.Array:
        rows = slice(start, start + PART)
        some = Nodes(nodes.log_weight[rows], nodes.a[rows], nodes.A[rows], nodes.mean)
        return _enumerate(some, space.sizes, together)

    parts = concurrently(part, range(0, len(nodes.a), PART))
    return functools.reduce(np.logaddexp, map(np.array, parts))


def _search(
    nodes: Nodes, space: Space, rng: np.random.Generator, stretches: int
) -> tuple[np.ndarray, np.ndarray]:
    """Models and conditional log odds (chains, passes, terms), from empty to full starts."""
    on_device = jax.device_put((nodes, space.log_prior))
    states: list[tuple] = [
        (rng.random(len(space)) < density, rng.integers(len(nodes.a)))
        for density in np.linspace(0, 1, CHAINS)[np.argsort(np.arange(CHAINS) % 2, kind="stable")]
    ]

    def advance(job: tuple) -> subsets.Chain:
        key = jax_key(job[0])
        return _gibbs(key, *on_device, *job[1], space.sizes, PASSES)

    paths = []
    for stretch in range(1 + stretches):
        keys = rng.integers(2**63, size=CHAINS)
        chains = list(concurrently(advance, zip(keys, states, strict=True)))
        states = [(chain.models[-1], chain.node) for chain in chains]
        paths.append([np.array([c.models for c in chains]), np.array([c.log_odds for c in chains])])
        if stretch:  # the first is burn-in
            visited, log_odds = (
                np.concatenate(part, axis=1) for part in zip(*paths[1:], strict=True)
            )
            if stretch >= 4 and _chain_error(log_odds) <= SEARCH_ERROR:
                break
    return visited, log_odds


def _chain_error(log_odds: np.ndarray) -> float:
    """The largest standard error of an inclusion probability, from the chains' disagreement."""
    means = special.expit(log_odds).mean(axis=1)
    return float(means.std(axis=0, ddof=1).max() / math.sqrt(CHAINS))


def _most_visited(visited: np.ndarray, count: int) -> np.ndarray:
    models = visited.reshape(-1, visited.shape[-1])
    _, first, visits = np.unique(
        np.packbits(models, axis=1), axis=0, return_index=True, return_counts=True
    )
    return models[first[np.argsort(-visits, kind="stable")[:count]]]


def _flips(model: np.ndarray) -> np.ndarray:
    return model ^ np.eye(len(model), dtype=bool)


def _distinct(models: np.ndarray) -> np.ndarray:
    """Without repeats, in their order."""
    return models[np.sort(np.unique(models, axis=0, return_index=True)[1])]
