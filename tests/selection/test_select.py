from dataclasses import replace

import jax
import numpy as np
import oracles
import pytest
from scipy import optimize, special

import sdebf_jax as sb
from sdebf_jax import runtime
from sdebf_jax.inference import reduction

DATA = oracles.paths(0, 60, [1, 0.5, 0.15, 0])


def test_probabilities_follow_from_the_evidences():
    ranking = sb.select(
        DATA.panel(), DATA.names, ["constant", "linear"], model_prior="bernoulli:0.3"
    )
    frame = ranking.to_frame()
    size = frame.covariates.map(len)
    expected = special.softmax(frame.log_evidence + size * np.log(0.3) + (3 - size) * np.log(0.7))
    np.testing.assert_allclose(frame.probability, expected, rtol=1e-9)
    assert len(frame) == 16 and frame.probability.is_monotonic_decreasing
    for name, chance in ranking.inclusion.items():
        assert chance == pytest.approx(expected[[name in used for used in frame.covariates]].sum())
    chance = ranking.inclusion["z2"]
    odds = np.log(chance / (1 - chance) / (0.3 / 0.7))
    assert ranking.log_inclusion_bayes_factor["z2"] == pytest.approx(odds)
    assert ranking.median_model.name == "linear [z0]"


@pytest.mark.parametrize(
    ("model_prior", "masses"),
    [("bernoulli:0.2", [0.04, 0.16, 0.16, 0.64]), ("beta-binomial", [1 / 6, 1 / 6, 1 / 3, 1 / 3])],
)
def test_forced_terms(model_prior, masses):
    ranking = sb.select(DATA.panel(), DATA.names, always="z2", model_prior=model_prior)
    assert sorted(row.prior_probability for row in ranking.models) == pytest.approx(masses)
    assert all("z2" in row.model.covariates for row in ranking.models)
    assert ranking.inclusion["z2"] == 1


@pytest.mark.parametrize(
    "drift",
    [
        "linear",
        pytest.param("spline:4", marks=pytest.mark.slow),
        pytest.param("tanh(b0 + b1*x)", marks=pytest.mark.slow),
    ],
)
def test_the_default_prior_ignores_units(drift):
    other = oracles.Paths(DATA.time * 1e-10, DATA.x * 100, DATA.z * 1000)
    first, second = (
        sb.select(d.panel(None), "z1", drift, shifts="z1", plain=True) for d in (DATA, other)
    )
    assert second.term_inclusion == pytest.approx(first.term_inclusion, abs=1e-3)
    assert second.models[0].log_evidence == pytest.approx(first.models[0].log_evidence, abs=0.01)


def test_overwhelming_evidence_stays_finite():
    z = np.repeat(np.linspace(-1, 1, 10_000)[:, None], 2, axis=1)
    x = np.column_stack([np.zeros(10_000), 1 + 3 * z[:, 0]])
    ranking = sb.select(
        sb.Panel.from_arrays([0, 1], x, covariates={"z": z}, sigma=1), "z", "constant"
    )
    assert sum(row.probability for row in ranking.models) == pytest.approx(1)
    assert ranking.log_inclusion_bayes_factor["z"] == pytest.approx(15_000, rel=0.01)


def test_missing_values_cost_every_model_the_same_increments():
    data = DATA._replace(z=DATA.z.copy())
    data.z[2, :, :2] = np.nan
    ranking = sb.select(data.panel(), data.names)
    assert ranking.to_dict()["data"]["dropped"] == 120
    rest = oracles.Paths(DATA.time[2:], DATA.x[:, 2:], DATA.z[:0, :, 2:])
    [empty] = [row for row in ranking.models if not row.model.covariates]
    assert empty.log_evidence == pytest.approx(oracles.default_evidence(rest, 2), abs=1e-3)


@pytest.mark.slow
def test_roles_are_told_apart():
    data = oracles.paths(1, 300, [1, 0.5, 0], shifts=[0, 0.7])
    ranking = sb.select(data.panel(), data.names, shifts=data.names, prior="normal:0,1")
    factors = ranking.log_inclusion_bayes_factor
    assert min(factors["z0"], factors["shift:z1"]) > 20  # decisive
    assert max(factors["z1"], factors["shift:z0"]) < 1  # barely worth a mention
    assert min(ranking.inclusion.values()) > 0.99


def test_roles_are_found_whatever_the_origin():
    """With its origin unknown, a shift can be mimicked by a weak multiplier of a large b0."""
    data = oracles.paths(1, 300, [1, 0.5, 0], shifts=[0, 0.7])
    unknown = sb.select(data.panel(), data.names, shifts=data.names)
    assert min(unknown.inclusion.values()) > 0.99
    assert min(unknown.term_inclusion[term] for term in ("z0", "shift:z1")) > 0.99
    assert max(unknown.term_inclusion[term] for term in ("z1", "shift:z0")) < 0.95


def test_a_category_enters_as_a_group():
    kinds = np.array(["a", "b", "c"])[np.arange(60) % 3]
    panel = sb.Panel.from_arrays(DATA.time, DATA.x, covariates={"kind": kinds}, sigma=1)
    ranking = sb.select(panel, "kind")
    contrasts = np.array([[1, -1, 0], [1, 1, -2]])  # uncorrelated, as the levels are equally common
    z = contrasts[:, np.arange(60) % 3, None] * np.ones(41)
    [full] = [row for row in ranking.models if row.model.covariates]
    assert ranking.count == 2
    assert full.log_evidence == pytest.approx(
        oracles.default_evidence(DATA._replace(z=z), 2), abs=1e-3
    )


@pytest.mark.slow
def test_the_number_of_pieces():
    bent = oracles.paths(2, 400, [1], lambda x: 1 - 2 * np.abs(x), horizon=0.5)
    knots = ["zero", "linear", "piecewise:knots=0", "piecewise:knots=-1,0,1"]
    assert sb.select(bent.panel(), drifts=knots).best.drift.name == "piecewise:knots=0"


def test_zero_drift_has_no_multipliers():
    ranking = sb.select(oracles.paths(3, 400, [0, 0]).panel(), "z0", ["zero", "linear"])
    assert ranking.count == 3 and ranking.best.drift.name == "zero"
    assert ranking.models[0].log_evidence == 0


def test_redundant_covariates_are_named_and_share_their_evidence():
    data = DATA._replace(z=np.array([DATA.z[0], 1 - 2 * DATA.z[0], np.full_like(DATA.x, 0.1)]))
    ranking = sb.select(data.panel(), data.names, model_prior="uniform")
    assert ranking.inclusion["z0"] == pytest.approx(ranking.inclusion["z1"], abs=1e-4)
    assert ranking.inclusion["z2"] == pytest.approx(0.5, abs=1e-4)
    [message] = [notice.message for notice in ranking.warnings if notice.code == "collinear"]
    assert all(name in message for name in data.names)


def test_sigma_and_effects_are_those_of_least_squares():
    x, dx, dt, g = DATA.flat()
    centred = g[1:] - g[1:].mean(axis=1, keepdims=True)
    fit = optimize.least_squares(
        lambda p: (dx - (1 + p[2:] @ centred) * (p[0] + p[1] * x) * dt) / np.sqrt(dt),
        [0, -1, 0, 0, 0],
        ftol=1e-14,
    )
    sigma = np.sqrt(np.mean(fit.fun**2))
    errors = sigma * np.sqrt(np.diag(np.linalg.inv(fit.jac.T @ fit.jac)))
    ranking = sb.select(DATA.panel(None), always=DATA.names, plain=True)
    assert ranking.to_dict()["diffusion"]["scale"] == pytest.approx(sigma, rel=1e-8)
    found = np.array([effect[1:] for effect in ranking.effects])
    np.testing.assert_allclose(found, np.column_stack([fit.x, errors])[2:], atol=1e-4)


def test_new_data_and_priors_compile_nothing():
    def run(n, sd):
        data = oracles.paths(n, n, [1, 0.5, 0.15, 0])
        sb.select(data.panel(), data.names, prior=sb.priors.normal(0, sd))

    run(5, 1.0)
    compiled = []
    listener = lambda name, *_, **__: compiled.append(name) if "backend_compile" in name else None  # noqa: E731
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        for n in range(6, 26):
            run(n, 1 + n / 20)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert not compiled


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariates": ["zz0"]}, "z0"),
        ({"model_prior": "bernoulli:1"}, "0 < P < 1"),
        ({"method": "mcmc"}, "Unknown method"),
        ({"draws": 0}, "draws"),
        ({"top": 0}, "top"),
        ({"diffusion": -1.0}, "positive"),
        ({"covariates": [f"c{j}" for j in range(101)]}, "limit is 100"),
        ({"drifts": "b0*x + b1*2*x"}, "collinear"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        sb.select(DATA.panel(), **options)


@pytest.mark.slow
def test_a_shift_has_an_unknown_origin():
    """Measured from its mean, `treated` would leave a constant for shift:z to patch up."""
    covariates = {"z": sb.CovariateSDE((0, -1), 1, 0), "treated": [[0], [1]]}
    design = sb.Design(steps=40, x0=sb.Uniform(-2, 2), covariates=covariates)
    truth = sb.Truth("linear", [0.5, -1], {"z": 0.5}, {"treated": 1})
    panel = sb.simulate(design, truth, 5000, seed=0)
    assert sb.select(panel, "z", shifts=["z", "treated"]).best.terms == ("z", "shift:treated")

    model = sb.Model("linear", "z", shifts="treated")
    kelvin, years = (
        float(sb.evidence(panel, replace(model, transforms={"treated": lambda z, c=c: z + c})))
        for c in (273, 2000)
    )
    assert kelvin == pytest.approx(years, abs=1e-6)
    assert abs(kelvin - float(sb.evidence(panel, model))) < 1e-6


def test_nested_polynomials_share_their_sums(monkeypatch):
    def numbers_summed(drifts):
        """How many numbers the pass over the data brings back from its blocks."""
        sizes = []

        def counting(call, blocks):
            for sums in runtime.concurrently(call, blocks):
                sizes.extend(np.size(leaf) for leaf in jax.tree.leaves(sums))
                yield sums

        with monkeypatch.context() as patch:
            patch.setattr(reduction, "concurrently", counting)
            sb.prepare(DATA.panel(), *map(sb.Model, drifts))
        return sum(sizes)

    nested = [f"poly:{degree}" for degree in range(4)]
    assert numbers_summed([*nested, "logistic"]) == numbers_summed(["poly:3", "logistic"]) > 0


@pytest.mark.parametrize("degree", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_shared_sums_give_each_drift_its_own_evidence(degree):
    together = sb.select(DATA.panel(), drifts=[f"poly:0-{degree}", "logistic"])
    for row in together.models:
        assert row.log_evidence == pytest.approx(float(sb.evidence(DATA.panel(), row.model)))
