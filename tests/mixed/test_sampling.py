"""The sampler and the rules on integrals that are known, and evidences that were hard for them."""

import math

import numpy as np
import pytest
from scipy import special, stats

import sdebf_jax as sb
from sdebf_jax.mixed import linking, rules, sampling, survey


@pytest.mark.parametrize("dimension", [1, 2, 3, 5])
def test_every_rule_has_the_normals_moments(dimension):
    for rule in rules.ladder(dimension):
        points, shares = rule.pairs(dimension, np.random.default_rng(0))
        squares = np.sum(points**2, axis=1)
        assert shares @ squares == pytest.approx(dimension)
        if rule.radii > 1:
            assert shares @ squares**2 == pytest.approx(dimension * (dimension + 2))
        if rule.axes is None:
            assert shares @ points[:, -1] ** 6 == pytest.approx(15)


def integrated(log_density, scouts, seed):
    proposal = sampling.Proposal.standard(np.ones(scouts.shape[1], bool))
    rng = np.random.default_rng(seed)
    return sampling.sample(log_density, proposal, scouts, rng, 0.025, 2**15)[0]


@pytest.mark.parametrize("seed", range(3))
def test_the_proposal_learns_a_bent_and_narrow_density(seed):
    def log_density(z):
        bent = stats.norm.logpdf(z[:, 0], 0.3 * z[:, 1] ** 2, 0.6)
        return bent + stats.norm.logpdf(z[:, 1:], 0.4, 0.7).sum(axis=1)

    drawn = integrated(log_density, np.zeros((0, 16)), seed)
    assert drawn.evidence.error < 0.03 and abs(drawn.evidence.value) < 4 * drawn.evidence.error
    assert len(drawn.weights) <= 4096


def test_a_scout_finds_mass_that_the_draws_would_miss():
    far = np.append(9.0, np.zeros(9))

    def log_density(z):
        return np.logaddexp(*(stats.norm.logpdf(z - at).sum(axis=1) for at in (0 * far, far)))

    found = integrated(log_density, far[None], 0).evidence
    assert found.error < 0.03 and abs(found.value - math.log(2)) < 4 * found.error


def test_the_evidence_follows_the_ridge_between_the_start_and_the_error():
    """The first readings fix only the sum of two variances, and the increments say little more."""
    rng, times = np.random.default_rng(3), np.arange(4.0)
    steps = rng.normal(size=(200, 4)) * [0.2, 1, 1, 1]
    y = steps.cumsum(axis=1)
    model = sb.Model("zero", random="none", diffusion="constant")
    data = sb.prepare(sb.Panel.from_arrays(times, y), model)
    family = data.scorer_of(model).family
    laws, at = family.default_laws, family.at.nuisance

    def grid(index, low, high):
        """Midpoints, and the log of the prior's mass about each."""
        points = low + (high - low) * (np.arange(40) + 0.5) / 40
        law = stats.halflogistic if laws.squared[index] else stats.logistic
        logs = law.logpdf(points, laws.centre[index], laws.scale[index])
        return points, logs + math.log((high - low) / 40)

    ranges = {at.variance: (0.8, 1.2), at.error: (0, 0.28), at.start_variance: (0, 0.28)}
    axes, priors = zip(*(grid(index, *ends) for index, ends in ranges.items()), strict=True)
    sigma, tau, sd = (axis[..., None, None] for axis in np.ix_(*axes))
    covariance = sd**2 + sigma**2 * np.minimum.outer(times, times) + tau**2 * np.eye(4)
    precision, logs = np.linalg.inv(covariance), []
    for mean, prior in zip(*grid(at.start[0], -0.12, 0.12), strict=True):
        logs.append(prior - np.sum(precision * ((y - mean).T @ (y - mean)), axis=(3, 4)) / 2)
    rest = sum(np.ix_(*priors)) - len(y) * np.linalg.slogdet(covariance)[1] / 2
    expected = special.logsumexp(np.array(logs) + rest)
    for seed in range(3):
        found = data.scored(model, seed=seed).evidence
        assert found.error < 0.04 and abs(found.value - expected) < 3 * found.error


@pytest.mark.parametrize("moved", [linking.MOVED, 100], ids=["shared", "measured"])
def test_a_linked_evidence_is_the_one_sampled_alone(mixed_panel, monkeypatch, moved):
    """The second model is scored by its ratio to the first, or else by itself."""
    monkeypatch.setattr(linking, "MOVED", moved)
    both = ["dose", "z"]
    first, second = (sb.Model("linear", shifts=terms) for terms in (["dose"], both))
    data, fresh = (sb.prepare(mixed_panel, sb.Model("linear", both, shifts=both)) for _ in range(2))
    pivot = data.scored(first)
    linked, alone = data.scored(second), fresh.scored(second, seed=1)
    assert len(linked.weights) <= 512 < len(alone.weights)
    assert pivot.evidence.error < linked.evidence.error < 0.05
    error = np.hypot(linked.evidence.error, alone.evidence.error)
    assert abs(linked.evidence.value - alone.evidence.value) < 4 * error


def test_a_rough_evidence_is_not_kept_for_a_close_one(mixed_panel):
    model = sb.Model("linear", ["dose", "z"], shifts=["dose", "z"])
    data = sb.prepare(mixed_panel, model)
    assert sb.evidence(data, model, draws=128).error > 0.07
    assert sb.evidence(data, model).error < 0.05


def test_models_that_get_only_a_glance_are_within_their_errors(
    mixed_panel, mixed_ranking, monkeypatch
):
    monkeypatch.setattr(survey, "GLANCING", 0)
    ranking = sb.select(mixed_panel, ["dose", "z"], "linear", draws=256)
    sampled = {row.model.name: row for row in mixed_ranking.models}
    glanced = [row for row in ranking.models if row.method == "approximation"]
    glanced = [row for row in glanced if row.model.name in sampled]
    assert len(glanced) >= 3
    for row in glanced:
        other = sampled[row.model.name]
        assert abs(row.log_evidence - other.log_evidence) < 4 * math.hypot(row.error, other.error)
