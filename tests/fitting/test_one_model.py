"""`fit`, a ranking, the posterior and the checks estimate one model, whatever the labels."""

import numpy as np
import oracles
import pytest

import sdebf_jax as sb

DATA = oracles.paths(0, 1500, [1.0, 0.5, 0.0], shifts=[0.3, 0.6])
MEANS = DATA.flat()[3][1:].mean(axis=1)
ORIGINS = [(0.0, 0.0), (2.0, 1.5), (-3.0, 273.0)]


def moved(origin):
    return DATA._replace(z=DATA.z + np.array(origin)[:, None, None])


def about_means(drift, start):
    """SciPy's regression on the centred covariates."""
    return oracles.regression(moved(-MEANS), drift, start)


def assert_all_agree(origin, model, expected, height):
    """`expected` maps each term to its estimate and error."""
    panel = moved(origin).panel()
    fit = sb.fit(panel, model)
    assert fit.converged and "not_identified" not in {notice.code for notice in fit.warnings}
    again = sb.log_likelihood(panel, model, beta=fit.beta, xi=fit.xi, shifts=fit.shifts)
    assert [fit.log_likelihood, again] == pytest.approx([height, height], abs=1e-5)

    ranking = sb.select(panel, drifts=model.drift, always=model.terms, prior=model.prior)
    posterior = ranking.posterior()
    from_fit = {name: (value, fit.errors[name]) for name, value in fit.estimates.items()}
    from_fit |= {term: (value, error) for term, value, error in fit.effects}
    assert [effect.term for effect in ranking.effects] == list(expected)
    for term, *found in ranking.effects:
        value, error = expected[term]
        assert found == pytest.approx([value, error], rel=1e-4)
        assert from_fit[term] == pytest.approx((value, error), rel=1e-4)
        draws = posterior.draws[term if ":" in term else f"effect:{term}"]
        assert abs(np.median(draws) - value) < 0.4 * error
        assert draws.std() == pytest.approx(error, rel=0.15)
    assert ("shift:intercept" in posterior.draws) == ("intercept" in fit.shifts)
    return fit, posterior


def assert_drawn_about(fit, posterior, name):
    assert abs(np.median(posterior.draws[name]) - fit.estimates[name]) < 0.5 * fit.errors[name]


@pytest.mark.parametrize("origin", ORIGINS)
def test_shifts_have_a_free_constant(origin):
    values, errors, height = about_means(
        lambda x, z, t: (1 + t[0] * z[0]) * (t[2] + t[3] * x) + t[1] * z[1] + t[4], [1, 0, 1, -1, 0]
    )
    expected = {"z0": (values[0], errors[0]), "shift:z1": (values[1], errors[1])}
    fit, posterior = assert_all_agree(
        origin, sb.Model("linear", "z0", shifts="z1"), expected, height
    )
    constant = values[4] - values[1] * (MEANS[1] + origin[1])
    assert fit.shifts["intercept"] == pytest.approx(constant, rel=1e-5) and fit.parameters == 5
    assert_drawn_about(fit, posterior, "shift:intercept")


@pytest.mark.parametrize("origin", ORIGINS[1:])
def test_without_multipliers_b0_takes_the_constant(origin):
    values, errors, height = oracles.regression(
        moved(origin), lambda x, z, t: t[0] * z[1] + t[1] + t[2] * x, [0, 0, 0]
    )
    expected = {"shift:z1": (values[0], errors[0])}
    fit, posterior = assert_all_agree(origin, sb.Model("linear", shifts="z1"), expected, height)
    assert list(fit.shifts) == ["z1"]
    assert [fit.beta[0], fit.errors["b0"]] == pytest.approx([values[1], errors[1]], rel=1e-4)
    assert_drawn_about(fit, posterior, "b0")


@pytest.mark.parametrize("origin", ORIGINS[:2])
@pytest.mark.parametrize(("drift", "shift"), [("linear", 0), ("constant", 1)])
def test_a_constant_that_is_not_identified_makes_the_shifts_vanish_at_the_means(
    origin, drift, shift
):
    def whole(x, z, t):
        return (1 + t[0] * z[0]) * np.polynomial.polynomial.polyval(x, t[2:]) + t[1] * z[shift]

    model = sb.Model(drift, "z0", shifts=f"z{shift}")
    values, errors, height = about_means(whole, np.ones(2 + model.drift.size))
    expected = {"z0": (values[0], errors[0]), f"shift:z{shift}": (values[1], errors[1])}
    fit, posterior = assert_all_agree(origin, model, expected, height)
    assert fit.shifts["intercept"] == pytest.approx(-values[1] * (MEANS + origin)[shift], rel=1e-4)
    assert_drawn_about(fit, posterior, "shift:intercept")


@pytest.mark.slow
@pytest.mark.parametrize("multipliers", [[], ["z0"]])
def test_a_non_linear_drift_that_holds_a_constant_follows_the_same_rule(multipliers):
    data = oracles.paths(1, 1000, [1.0, 0.5], lambda x: 0.5 - 2 * np.tanh(x), shifts=[0.6])
    data = data._replace(z=data.z + 4)
    zero = data.flat()[3][1].mean() if multipliers else 0

    def whole(x, z, t):
        factor = 1 + t[4] * (z[0] - zero) if multipliers else 1
        return factor * (t[1] + t[2] * np.tanh(t[3] * x)) + t[0] * (z[0] - zero)

    values, errors, height = oracles.regression(
        data, whole, [0, 0, -2, 1, 0.5][: 4 + len(multipliers)]
    )
    model = sb.Model("b0 + b1*tanh(b2*x)", multipliers, shifts="z0")
    fit, posterior = sb.fit(data.panel(), model), sb.posterior(data.panel(), model)
    again = sb.log_likelihood(data.panel(), model, beta=fit.beta, xi=fit.xi, shifts=fit.shifts)
    assert [fit.log_likelihood, again] == pytest.approx([height, height], abs=1e-3)
    assert not np.isnan(list(fit.errors.values())).any()
    assert [fit.shifts["z0"], fit.errors["shift:z0"]] == pytest.approx([values[0], errors[0]], 1e-3)
    assert_drawn_about(fit, posterior, "shift:z0")
    if not multipliers:
        assert [fit.beta[0], fit.errors["b0"]] == pytest.approx([values[1], errors[1]], rel=1e-3)
    at_means = whole(np.ones(1), data.flat()[3][1:].mean(axis=1), values)
    assert posterior.drift_curve(1.0).median == pytest.approx(at_means, abs=0.03)


def test_an_explicit_prior_measures_shifts_from_zero_but_sigma_does_not():
    data = moved((0.0, 20.0))

    def whole(x, z, t):
        return (1 + t[0] * z[0]) * (t[2] + t[3] * x) + t[1] * z[1]

    peaks = [oracles.regression(data, whole, start) for start in ([1, 0, 1, -1], [0, 0.6, -12, -1])]
    values, errors, height = max(peaks, key=lambda peak: peak[2])
    model = sb.Model("linear", "z0", shifts="z1", prior="normal:0,10", plain=True)
    fit = sb.fit(data.panel(), model)
    assert fit.log_likelihood == pytest.approx(height) and list(fit.shifts) == ["z1"]
    ranking = sb.select(data.panel(), always=model.terms, prior=model.prior)
    assert ranking.effects[1][1:] == pytest.approx((values[1], errors[1]), rel=1e-4)
    x, dx, dt, g = data.flat()
    drift = whole(x, g[1:], values)
    np.testing.assert_allclose(ranking.residuals()["drift"], drift, atol=1e-4)
    assert sb.check(data.panel(), model).to_frame().equals(fit.diagnosis.to_frame())

    with_constant = about_means(
        lambda x, z, t: (1 + t[0] * z[0]) * (t[2] + t[3] * x) + t[1] * z[1] + t[4], [1, 0, 1, -1, 0]
    )[2]
    sigma = np.sqrt((np.sum(dx**2 / dt) - 2 * with_constant) / len(x))
    assert sb.prepare(data.panel(None), model).noise.scale == pytest.approx(sigma, rel=1e-9)


@pytest.mark.parametrize("role", ["covariates", "shifts"])
def test_only_the_names_of_contrasts_depend_on_the_first_level(role):
    arm = np.arange(len(DATA.x)) % 3
    x = (
        DATA.x
        + (0.3 * arm + 0.6 * np.resize([-1, 1], len(arm)) * (arm == 0))[:, None] * DATA.time[None]
    )

    def fitted(labels):
        covariates = {"arm": np.array(labels)[arm], "z0": DATA.z[0]}
        panel = sb.Panel.from_arrays(DATA.time, x, covariates=covariates)
        terms = (
            {"covariates": ["z0", "arm"]}
            if role == "covariates"
            else {"covariates": "z0", role: "arm"}
        )
        fit = sb.fit(panel, sb.Model("linear", **terms, plain=True))
        return fit, {term.removeprefix("shift:"): rest for term, *rest in fit.fitted.effects()}

    (first, of_first), (second, of_second) = fitted(["a", "b", "c"]), fitted(["z", "b", "c"])
    assert of_second["arm=z"] == pytest.approx([-of_first["arm=b"][0], of_first["arm=b"][1]])
    assert of_second["arm=c"][0] == pytest.approx(of_first["arm=c"][0] - of_first["arm=b"][0])
    assert of_second["z0"] == pytest.approx(of_first["z0"])
    assert second.log_likelihood == pytest.approx(first.log_likelihood)
    for mine, theirs in zip(first.diagnosis.checks, second.diagnosis.checks, strict=True):
        assert mine.level == theirs.level, mine.code
        assert mine.value == pytest.approx(theirs.value, nan_ok=True), mine.code
