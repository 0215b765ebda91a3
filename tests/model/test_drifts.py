import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import interpolate

from sdebf_jax import drifts
from sdebf_jax.runtime import float64

X = np.random.default_rng(0).gamma(3, size=500)


@pytest.mark.parametrize(
    ("drift", "plain"),
    [
        ("constant", lambda x: 1 + 0 * x),
        ("poly:3", lambda x: 1 + 2 * x + 3 * x**2 + 4 * x**3),
        ("logistic", lambda x: x + 2 * x**2),
        ("Gompertz", lambda x: x + 2 * x * np.log(x)),
        ("double well", lambda x: x + 2 * x**3),
        ("piecewise:knots=2", lambda x: 1 + 2 * x + 3 * (x - 2).clip(0)),
        ("piecewise:2", lambda x: 1 + 2 * x + 3 * (x - np.median(X)).clip(0)),
        ("b0*sin(x) - b1/(1 + x^2)", lambda x: np.sin(x) - 2 / (1 + x**2)),
        (drifts.basis([lambda x: 1, jnp.cos]), lambda x: 1 + 2 * np.cos(x)),
        ("michaelis-menten", lambda x: x / (2 + x)),
        ("piecewise:2:free", lambda x: 1 + 2 * x + 3 * (x - 4).clip(0)),
        ("-x", lambda x: -x),
    ],
)
@float64()
def test_families_are_the_documented_functions(drift, plain):
    drift = drifts.get(drift)
    beta = np.arange(1.0, drift.size + 1)
    np.testing.assert_allclose(drift.function(X)(X, beta), plain(X), atol=1e-10)
    if drift.linear:
        basis = drift.place(X, shifts=True)
        np.testing.assert_allclose(basis.mixing @ beta @ basis.psi(X), plain(X), atol=1e-7)
        np.testing.assert_allclose(basis.constant @ basis.psi(X), 1, atol=1e-7)


@float64()
def test_splines_span_the_natural_cubic_splines():
    knots, x = [1.0, 2.0, 4.0, 7.0], np.linspace(1, 7, 50)
    wanted = interpolate.CubicSpline(knots, [0, 1, -1, 2], bc_type="natural")(x)
    features = np.asarray(drifts.spline(knots=knots).place(X).psi(x)).T
    np.testing.assert_allclose(features @ np.linalg.lstsq(features, wanted)[0], wanted, atol=1e-9)


@pytest.mark.parametrize(
    ("text", "linear"),
    [("b0*(1 - x/2) + exp(x)*b1", True), ("b0*b1*x", False), ("b0 - x", False), ("x/b0", False)],
)
def test_linear_formulas_take_the_fast_path(text, linear):
    assert drifts.get(text).linear == linear


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("open('f')", "not allowed"),
        ("x.real", "not allowed"),
        ("y + b0", "not allowed"),
        ("b0 if x else 1", "not allowed"),
        ("b1*x", "skips b0"),
        ("2x", "cannot be read"),
        ("tanh(x, b0)", "takes 1"),
        ("x+" * 300 + "x", "limit is 500"),
        ("-" * 400 + "x", "nested"),
        ("linaer", "Did you mean 'linear'"),
        ("poly:99", "from 0 to 23"),
        ("spline:knots=1,1,2", "distinct"),
    ],
)
def test_bad_drifts_are_refused(text, message):
    with pytest.raises(ValueError, match=message):
        drifts.get(text)


@given(st.text("xb01 +-*/^().,:epitanh", max_size=12))
def test_any_text_is_a_drift_or_a_value_error(text):
    try:
        drift = drifts.get(text)
    except ValueError as error:
        assert str(error)
    else:
        time = [1.0] if drift.timed else []
        assert drift.function(X)(jnp.ones(3), jnp.ones(drift.size), *time).shape == (3,)


@pytest.mark.parametrize(
    "drift",
    [
        drifts.get("b0*x + b1*sin(t)"),
        drifts.function(lambda x, b, t: b[0] * x + b[1] * jnp.sin(t), 2, timed=True),
    ],
)
@float64()
def test_a_timed_drift_takes_the_time_and_has_no_summed_statistics(drift):
    assert drift.timed and not drift.linear and not drift.polynomial
    for t in (0.5, np.arange(len(X))):
        found = drift.function()(X, np.array([2.0, 3.0]), t)
        np.testing.assert_allclose(found, 2 * X + 3 * np.sin(t), atol=1e-12)
    with pytest.raises(ValueError, match="depends on the time"):
        drift.place(X)
