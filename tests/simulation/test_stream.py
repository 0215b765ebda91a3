"""Streamed sums against plain NumPy sums of the paths that `simulate` keeps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sdebf_jax.kernels.blocks import sum_flat
from sdebf_jax.kernels.reducers import Increment
from sdebf_jax.kernels.spans import NOBODY, Spans, reduce_spans
from sdebf_jax.model import drifts
from sdebf_jax.model.bases import Basis
from sdebf_jax.model.design import CovariateSDE, Design, Truth, Uniform
from sdebf_jax.runtime import device
from sdebf_jax.studies import chunks, kernel_choice
from sdebf_jax.studies.simulate import simulate
from sdebf_jax.studies.stream import pilot, segments, stream, total

SHARED = CovariateSDE((0.1, -1.0), shared=True, standardise=True)
OWN = CovariateSDE((0.2, -0.5), sigma=0.7, z0=Uniform(-1, 1))
TRUTH = Truth("linear", [0.5, -1.0], {"intercept": 0.8, "a": 0.5, "b": -0.3}, shifts={"b": 0.2})
DESIGNS = {
    "shared": Design(21, sigma=[1, 2, 3], covariates={"a": SHARED, "b": np.linspace(0, 1, 22)}),
    "own": Design(
        150,
        horizon=Uniform(0.5, 2),
        x0=Uniform(-1, 1),
        covariates={"a": CovariateSDE(standardise=True), "c": SHARED, "b": OWN},
        transforms={"b": jnp.tanh},
    ),
    "ragged": Design(
        times=[[0, 0.1, 0.5, 0.6], [0.2, 0.3], [0, 0.05, 0.4]],
        x0=[5, 6],
        sigma=0.3,
        diffusion="sqrt",
        covariates={"a": OWN, "b": [[1.0], [-1.0]]},
    ),
    "uneven": Design(
        times=[np.linspace(0, 1, points) for points in (2, 200, 9, 3, 31, 150, 2)],
        covariates={"a": CovariateSDE(standardise=True), "b": SHARED},
    ),
}


def assert_same(a, b):
    for left, right in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_allclose(left, right, rtol=1e-10, atol=1e-10)


def increments(panel, start, stop):
    ends = set(panel.offsets[1:] - 1)
    left = np.array([r for r in range(panel.offsets[start], panel.offsets[stop]) if r not in ends])
    dx, dt = (values[left + 1] - values[left] for values in (panel.state, panel.time))
    g = {name: values[left] for name, values in panel.covariates.items()}
    return panel.state[left], dx, dt, g, panel.sigma[left]


def padded(values):
    widths = [(0, 0)] * (values.ndim - 1) + [(0, 4096 - values.shape[-1])]
    return np.pad(values, widths)


@pytest.mark.parametrize(
    ("name", "candidates"),
    [
        ("shared", ["tanh(b0 + b1*x)", "linear", "poly:3", "poly:9", "linear"]),
        ("own", ["linear", "poly:3"]),
        ("ragged", ["constant", "tanh(b0 + b1*x)"]),
        pytest.param("uneven", ["linear"], marks=pytest.mark.slow),
    ],
)
def test_sums_are_those_of_the_kept_paths(name, candidates):
    design = DESIGNS[name]
    states = simulate(design, TRUTH, 40, seed=3).state
    centre, scale = np.linspace(-1, 1, len(design.names)), np.linspace(2, 3, len(design.names))
    placed = [drifts.get(drift).place(states) for drift in candidates]
    spans = segments([2, 0], [1, 13, 40])
    sums = total(design, TRUTH, placed, spans, seed=3, centre=centre, scale=scale)
    assert not sums.exploded.any() and (sums.first_exploded == NOBODY).all()
    for row, (replicate, start, stop) in enumerate(zip(*spans, strict=True)):
        panel = simulate(design, TRUTH, 40, seed=3, replicate=replicate)
        x, dx, dt, g, sigma = increments(panel, start, stop)
        drift = (0.8 + 0.5 * g["a"] - 0.3 * g["b"]) * (0.5 - x) + 0.2 * g["b"]
        assert_same(sums.log_likelihood[row], np.sum(drift * (dx - drift * dt / 2) / sigma**2))
        g = (np.array(list(g.values())) - centre[:, None]) / scale[:, None]
        for candidate, statistics in zip(placed, sums.statistics, strict=True):
            ours = [values[row] for values in statistics]
            if isinstance(candidate, Basis) and len(candidate.mixing) <= 4:
                powers = np.vander(x, len(candidate.mixing), increasing=True)
                psi = np.linalg.solve(candidate.mixing.T, powers.T)
                f = np.vstack([np.ones_like(x), g])[:, None] * psi / sigma
                assert_same(ours, [f @ (dx / sigma), np.einsum("akm,blm,m->akbl", f, f, dt)])
            else:
                with jax.enable_x64(True):
                    step = Increment(*map(padded, (x, dx, dt, g, sigma**-2)))
                    assert_same(ours, sum_flat((candidate.reducer,), step)[0])


PLAIN = Design(9, x0=Uniform(-1, 1), covariates={"a": OWN, "b": SHARED})
LINEAR = [drifts.linear().place(np.array([-1.0, 1.0]))]


@pytest.mark.parametrize("chunk", [7, 64, 1000])
def test_chunk_size_changes_only_rounding(chunk):
    spans = segments(range(3), [3, 10, 10, 75, 2001])
    whole = total(PLAIN, TRUTH, LINEAR, spans, seed=1)
    assert_same(total(PLAIN, TRUTH, LINEAR, spans, seed=1, chunk=chunk), whole)


def test_single_long_paths():
    design, truth = Design(30_001, horizon=50), Truth("linear", [0.5, -1.0])
    sums = total(design, truth, [], segments([0, 1], [1, 3]), seed=5)
    x = np.array([simulate(design, truth, 3, seed=5, replicate=r).state for r in (0, 1)])
    x = x.reshape(2, 3, -1)
    drift = 0.5 - x[..., :-1]
    each = np.sum(drift * (np.diff(x) - drift * 25 / 30_001), axis=2)
    assert_same(sums.log_likelihood, np.add.reduceat(each, [0, 1], axis=1).ravel())


def test_units_cover_many_small_spans_once_and_in_order():
    spans = segments(range(700), [1, 4, 25])
    reached = spans.start.copy()
    last = 0
    for unit in stream(PLAIN, TRUTH, LINEAR, spans, seed=1):
        assert unit.index[0] >= last
        assert (unit.spans.start == reached[unit.index]).all()
        assert (unit.spans.replicate == spans.replicate[unit.index]).all()
        reached[unit.index], last = unit.spans.stop, unit.index[-1]
    assert (reached == spans.stop).all()


def test_resumes_from_any_individual():
    whole = total(PLAIN, TRUTH, LINEAR, Spans([4], [0], [500]), seed=1)
    first = next(stream(PLAIN, TRUTH, LINEAR, Spans([4], [0], [137]), seed=1))
    rest = next(stream(PLAIN, TRUTH, LINEAR, Spans([4], [137], [500]), seed=1))
    assert_same(chunks.add(chunks.add(None, first, 1), rest, 1), whole)


@device("cpu")
def test_new_grids_seeds_steps_and_numbers_compile_nothing(monkeypatch):
    traces = []
    monkeypatch.setattr(
        kernel_choice, "reduce_spans", lambda *a: traces.append(1) or reduce_spans(*a)
    )
    for seed, n in enumerate([[1], [5, 70], range(10, 3000, 150)]):
        truth = Truth("constant", [float(seed)])
        steps = 3 + 400 * seed
        total(Design(steps, sigma=1 + seed), truth, LINEAR, segments(range(seed + 1), n), seed=seed)
    assert len(traces) == 1


def test_exploded_paths_are_counted_and_spare_other_spans():
    design = Design(50, x0=[0.0] * 16 + [30.0], sigma=0.01)
    sums = total(design, Truth("poly:3", [0, 0, 0, 1]), LINEAR, segments([0], [16, 40, 45]), seed=0)
    assert sums.exploded.tolist() == [0, 2, 0]
    assert sums.first_exploded.tolist() == [NOBODY, 16, NOBODY]
    assert np.isfinite(sums.log_likelihood).tolist() == [True, False, True]


def test_a_finite_path_whose_sums_overflow_counts_as_exploded():
    design = Design(50, x0=[0.0, 1e200] + [0.0] * 15)
    sums = total(design, Truth("poly:3", [0, 0, 0, 0]), LINEAR, segments([0], [1, 3]), seed=0)
    assert sums.exploded.tolist() == [0, 1] and sums.first_exploded[1] == 1


def test_reflections_are_those_of_the_kept_paths():
    design, truth = Design(10, x0=0.01, diffusion="sqrt"), Truth("linear", [0.1, -1])
    count = total(design, truth, [], segments([0], [33]), seed=0).reflections[0]
    with pytest.warns(UserWarning, match=f"^{count} of the steps ended below zero"):
        simulate(design, truth, 33, seed=0)


def test_expected_sums_meet_the_closed_form_on_noise_of_their_own():
    steps, truth = 20, Truth("linear", [0.0, -1.0])
    spans = segments(range(40), [1000])
    sums = total(Design(steps), truth, LINEAR, spans, seed=0, expected=True)
    u, V = (a[:, 0] for a in sums.statistics[0])  # psi is (1, x), and the drift is -x
    assert_same(u, -V[:, :, 0, 1])
    assert_same(2 * sums.log_likelihood, V[:, 1, 0, 1])
    variances = (1 - (1 - 1 / steps) ** (2 * np.arange(steps))) / (2 - 1 / steps)
    estimates = 2 * sums.log_likelihood / 1000
    error = estimates.std(ddof=1) / np.sqrt(40)
    assert abs(estimates.mean() - variances.mean()) < 4 * error < 0.01
    data = total(Design(steps), truth, LINEAR, spans, seed=0).statistics[0].V[:, 0, 1, 0, 1]
    assert abs(np.corrcoef(data, estimates)[0, 1]) < 4 / np.sqrt(40)


@pytest.mark.parametrize("name", ["shared", pytest.param("ragged", marks=pytest.mark.slow)])
def test_halving_the_step_keeps_the_brownian_paths(name):
    design = DESIGNS[name]
    constant = Design(**{**vars(design), "diffusion": "constant"})
    spans = segments(range(50), [1])
    coarse, fine = (
        total(constant, Truth("zero"), LINEAR, spans, seed=2, halved=halved).statistics[0]
        for halved in (False, True)
    )
    # u[0, 0] is (X(T) - X(0)) / sigma^2, and V[0, 0, 0, 0] is T / sigma^2.
    np.testing.assert_allclose(fine.u[:, 0, 0], coarse.u[:, 0, 0], atol=1e-5)
    assert_same(fine.V[:, 0, 0, 0, 0], coarse.V[:, 0, 0, 0, 0])
    assert not np.allclose(fine.u[:, 0, 1], coarse.u[:, 0, 1])
    assert np.corrcoef(fine.u[:, 1, 0], coarse.u[:, 1, 0])[0, 1] > 0.9


def test_pilot_gives_the_covariates_moments():
    design = Design(200, covariates={"w": CovariateSDE(z0=1e6), "one": [[3.0]]})
    found = pilot(design, Truth("zero"), seed=0)
    np.testing.assert_allclose(found.centre, [1e6, 3], atol=4 * np.sqrt(1 / 3 / 256), rtol=0)
    np.testing.assert_allclose(found.scale, [np.sqrt(0.5), 1], rtol=0.15)


@pytest.mark.parametrize("spans", [([0], [5], [3]), ([-1], [0], [3]), ([0], [0], [2.5])])
def test_bad_spans_are_refused(spans):
    with pytest.raises(ValueError, match="numbers of individuals"):
        stream(PLAIN, TRUTH, LINEAR, Spans(*spans), seed=0)
