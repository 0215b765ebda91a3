"""One function is told from another, and is known again however it is written."""

import json

import jax.numpy as jnp
import pytest

from sdebf_jax.model import drifts
from sdebf_jax.model.design import CovariateSDE, Design, Truth
from sdebf_jax.model.model import Model
from sdebf_jax.studies.identity import functions_of, other_function, portray
from sdebf_jax.studies.spelling import canonical


@pytest.mark.parametrize(
    ("one", "same", "other"),
    [
        ("max(x-1500,0)", " max( 0 , x - 1.5e3 )", "max(x-1500.000001,0)"),
        ("x^2/2", "0.5*x*x", "2/x^2"),
        ("sqrt(1+x^2)", "(x**2 + 1)^0.5", "sqrt(1+x)^2"),
        ("b0*(x - 1) + b1", "b1 - b0 + x*b0", "b1*(x - 1) + b0"),
        ("x/(1+x)", "x * (x+1)^-1", "(1+x)/x"),
        ("2^x", "2.0**(+x)", "x^2"),
        ("exp(-x)", "exp(0-x)", "-exp(x)"),
        ("((x+sin(x)+1)^8+x)^8", "( (x + sin(x) + 1)**8 + x )**8", "((x+sin(x)+2)^8+x)^8"),
        ("x/0", "x / 0.0", "0"),
    ],
)
def test_a_formula_has_one_spelling(one, same, other):
    assert canonical(one) == canonical(same) != canonical(other)


def bump(at, height=1.0):
    """Zero except within 20 of `at`, which no grid over many scales would meet."""
    return lambda v, *beta: height * jnp.maximum(20 - jnp.abs(v - at), 0) / 20


def study(g=1.0, sigma=1.0, true=1.0, model=1.0, far=1e5, standardise=False):
    design = Design(
        steps=4,
        x0=7000,
        diffusion=lambda x: 1 + bump(7000, sigma)(x),
        covariates={"z": CovariateSDE(z0=-3000)},
        transforms={"z": lambda z: bump(-3000, g)(z) + jnp.maximum(z - far, 0)},
    )
    truth = Truth(drifts.basis([bump(7000, true)]), [1.0])
    family = drifts.function(lambda x, b: b[0] * bump(7000, model)(x), 1, standardise=standardise)
    return design, truth, [Model(family)]


def test_python_functions_are_probed_where_their_arguments_lie_and_widely():
    design, truth, models = study()
    stored = json.loads(json.dumps(portray(functions_of(design, truth, models), design, truth, 0)))
    assert other_function(stored, functions_of(*study())) is None
    for change, place in [
        ({"g": 1.001}, "design.transforms.z"),
        ({"far": 2e5}, "design.transforms.z"),
        ({"sigma": 1.001}, "design.diffusion"),
        ({"true": 1.001}, "truth.drift"),
        ({"model": 1.001}, "models[0].drift"),
        ({"standardise": True}, "models[0].drift"),
    ]:
        found = other_function(stored, functions_of(*study(**change)))
        assert found == f"{place} is another function"
