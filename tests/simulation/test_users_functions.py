"""Any JAX function can be a drift, a basis, a diffusion or a transform.

XLA aborts the interpreter if any of `WAYS_TO_PULL` is compiled into one native function, as the
drift, basis or diffusion of a design without covariates.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import sdebf_jax as sb
from sdebf_jax.model import formula
from sdebf_jax.model.whitelist import built_in
from sdebf_jax.studies.stream import segments, total
from sdebf_jax.studies.system import build_system

K = np.linspace(-3, 3, 9)


def pull(x):
    """The mean of K under Gaussian weights about x, less x, in NumPy."""
    return softmax(-(np.subtract.outer(x, K) ** 2) / 2, axis=-1) @ K - x


def bumps(x):
    return jnp.exp(-((x - K) ** 2) / 2)


WAYS_TO_PULL = {
    "softmax": lambda x: jax.nn.softmax(-((x - K) ** 2) / 2) @ K - x,
    "ratio of sums": lambda x: jnp.sum(K * bumps(x)) / jnp.sum(bumps(x)) - x,
    "max plus sum": lambda x: jnp.max(K - 3 - x) + jnp.sum(K * bumps(x) / jnp.sum(bumps(x))),
    "gradient": jax.grad(lambda x: jax.nn.logsumexp(-((x - K) ** 2) / 2)),
}
OTHER_WAYS = {
    "sorts": lambda x: jnp.sort(jnp.stack([WAYS_TO_PULL["softmax"](x), 1e9]))[0],
    "scatters": lambda x: (
        jnp.zeros(2).at[(x > 0).astype(int)].add(WAYS_TO_PULL["softmax"](x)).sum()
    ),
    "solves": lambda x: jnp.linalg.solve(jnp.eye(2), jnp.stack([WAYS_TO_PULL["softmax"](x), x]))[0],
    "interpolates": lambda x: WAYS_TO_PULL["softmax"](jnp.interp(x, 10 * K, 10 * K)),
}
WAYS = WAYS_TO_PULL | OTHER_WAYS
ROLES = ["drift", "basis", "diffusion", "transform"]
STEPS, N = 7, 70


def study(role, f):
    """A design, a truth and a candidate that use f in one role, and are built in otherwise."""
    own = {
        "drift": sb.drifts.function(lambda x, beta: beta[0] * f(x), 1),
        "basis": sb.drifts.basis([f]),
    }
    design = sb.Design(
        STEPS,
        x0=1.5,
        diffusion=(lambda x: jnp.exp(f(x))) if role == "diffusion" else "constant",
        covariates={"z": [[1.0], [2.0]]} if role == "transform" else {},
        transforms={"z": jnp.vectorize(f)} if role == "transform" else {},
    )
    drift = own.get(role, sb.drifts.constant())
    return design, sb.Truth(drift, [0.7], dict.fromkeys(design.names, 0.5)), drift


def cases(*quick):
    """Every way in every role. Only those named run by default."""
    return [
        pytest.param(role, way, marks=() if (role, way) in quick else pytest.mark.slow)
        for role in ROLES
        for way in WAYS
    ]


@pytest.mark.parametrize(("role", "way"), cases(*zip(ROLES, WAYS_TO_PULL, strict=True)))
def test_paths_and_their_sums(monkeypatch, role, way):
    for loop in ("paths", "spans"):  # whether XLA aborts also depends on the rest of the loop
        monkeypatch.setattr(f"sdebf_jax.kernels.{loop}.one_function", pytest.fail)
    design, truth, _ = study(role, WAYS[way])
    paths = sb.simulate(design, truth, N, seed=0).state.reshape(N, -1)
    x, dx, z = paths[:, :-1], np.diff(paths), np.resize([1.0, 2.0], N)[:, None]
    drift = 0.7 * {"transform": 1 + 0.5 * pull(z), "diffusion": 1}.get(role, pull(x))
    sigma = np.exp(pull(x)) if role == "diffusion" else 1

    key = sb.kernels.replicate_key(sb.kernels.stream_key(0, "state"), 0)
    noise = jax.jit(sb.kernels.normals)(key, np.arange(N)[:, None], np.arange(STEPS))
    np.testing.assert_allclose(dx, drift / STEPS + sigma * noise / np.sqrt(STEPS), atol=1e-5)
    found = total(design, truth, [], segments([0], [N]), seed=0).log_likelihood
    assert found[0] == pytest.approx(np.sum(drift * (dx - drift / STEPS / 2) / sigma**2), rel=1e-10)


@pytest.mark.parametrize(("role", "way"), cases())
def test_every_entry_point(role, way):
    design, truth, drift = study(role, WAYS[way])
    model = sb.Model(drift, design.names, prior="normal:0.5,1")
    study_ = sb.sweep(design, truth, [model], [N], replicates=2, delta_paths=2000)
    assert np.isfinite(study_.models[0].log_in).all()
    assert sb.kl_rate(design, truth, model, paths=2000).delta == pytest.approx(0, abs=1e-4)

    panel = sb.simulate(design, truth, N, seed=0)
    options = {"diffusion": design.diffusion} if role == "diffusion" else {}
    ranking = sb.select(panel, drifts=[drift], **options)
    assert np.isfinite(ranking.to_frame()["log_evidence"]).all()
    model = sb.Model(drift, design.names, transforms=design.transforms, **options)
    assert np.isfinite(sb.fit(panel, model).log_likelihood)
    covariates = dict.fromkeys(design.names, 1.0)
    predicted = sb.posterior(panel, model).predict([0, 0.5], 1.5, covariates=covariates, paths=20)
    assert np.isfinite(predicted.paths).all()


def test_the_whitelist_goes_by_what_a_function_is():
    states = np.linspace(0.1, 3, 50)
    names = [
        "linear",
        "logistic",
        "gompertz",
        "double-well",
        "spline:4",
        "piecewise:2",
        "b0*sin(x)",
    ]
    for drift in map(sb.drifts.get, names):
        assert built_in([drift.function(states), drift.place(states).psi])
    for name in ["michaelis-menten", "piecewise:2:free", "tanh(b0*x)"]:
        assert built_in(sb.drifts.get(name).function())
    assert built_in([sb.diffusions.power(power).shape for power in (0, 0.5, 1, 0.3)])

    harmless = sb.drifts.basis([jnp.sin])
    assert not built_in(harmless.function()) and not built_in(harmless.place(states).psi)
    assert not built_in(sb.drifts.function(lambda x, beta: x, 1).function())
    assert not built_in(sb.diffusions.function(lambda x: 1 + x * x).shape)
    assert built_in(sb.diffusions.function(formula.parse("1 + x^2")).shape)


def test_a_formula_of_every_function_runs_as_one_native_function():
    calls = [
        f"{name}({'x, b1' if count == 2 else 'x'})"
        for name, (_, count) in formula.FUNCTIONS.items()
    ]
    truth = sb.Truth(f"b0*({' + '.join(calls)} + x^b1) + 0*b2", [0.01, 0.5, 1.0])
    design = sb.Design(3, x0=0.5, sigma=0.01)
    x = sb.simulate(design, truth, 4, seed=0).state.reshape(4, -1)
    with jax.enable_x64(True):
        drift = np.asarray(jax.jit(truth.drift.function())(x[:, :-1], truth.beta))
    found = total(design, truth, [], segments([0], [4]), seed=0).log_likelihood
    assert found[0] == pytest.approx(np.sum(drift * (np.diff(x) - drift / 6)) / 0.01**2, rel=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("diffusion", ["constant", "proportional", sb.diffusions.power(0.3)])
@pytest.mark.parametrize(
    "name",
    [
        *("zero", "constant", "poly:7", "logistic", "gompertz", "double-well", "michaelis-menten"),
        *("piecewise:3:free", "piecewise:knots=1,2", "spline:knots=1,2,3", "b0", "2", "-x"),
        "b0*exp(-(x-1)^2)/(exp(-(x-1)^2) + exp(-(x+1)^2)) + b1*max(x, 2)",
    ],
)
def test_every_built_in_family_runs_as_one_native_function(name, diffusion):
    drift = sb.drifts.get(name)
    design = sb.Design(4, x0=1.5, sigma=0.1, diffusion=diffusion)
    truth = sb.Truth(drift, np.full(drift.size, 0.001))
    assert built_in(build_system(design, truth, seed=0))
    states = sb.simulate(design, truth, N, seed=0).state
    sums = total(design, truth, [drift.place(states)], segments([0], [N]), seed=0)
    assert not sums.exploded.any()
