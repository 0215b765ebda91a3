"""The shapes that kernels take on an accelerator, run here whatever the device is."""

import subprocess
import sys
import types

import jax
import numpy as np
import pytest

import sdebf_jax as sb
from sdebf_jax import runtime


def answers():
    covariates = {"a": sb.CovariateSDE((0, -1)), "b": sb.CovariateSDE(shared=True)}
    design, truth = sb.Design(9, covariates=covariates), sb.Truth("linear", [1, -1], {"a": 0.5})
    models = [sb.Model("linear", ["a"], prior="normal:0.3,1"), sb.Model("constant", ["b"])]
    study = sb.sweep(design, truth, models, [613, 2001], replicates=2, delta_paths=20_000)
    panel = sb.simulate(design, truth, 300, seed=1)
    curve = sb.prepare(panel, sb.Model("tanh(b0*x)", ["a"])).reduction.summaries[0].statistics
    uneven = sb.simulate(
        sb.Design(times=[[0, 1], [0, 1, 2, 4]], x0=50, diffusion="sqrt"),
        sb.Truth("zero"),
        5,
        seed=1,
    )
    parts = [panel.state, panel.covariates["a"], panel.covariates["b"], uneven.state, uneven.sigma]
    parts += [curve.u, *([*one.log_in.ravel(), one.delta] for one in study.models)]
    return np.concatenate([np.ravel(part) for part in parts])


def as_on_a_gpu(job, folder):
    subprocess.run([sys.executable, __file__, job.__name__, folder / "found.npy"], check=True)
    return np.load(folder / "found.npy")


def test_they_give_the_same_answers(tmp_path):
    np.testing.assert_allclose(as_on_a_gpu(answers, tmp_path), answers(), rtol=1e-7, atol=1e-6)


def inferences():
    """The filter's maximum, enumerated inclusions, and an evidence by prior draws and its error."""
    design = sb.Design(5, covariates=dict.fromkeys("abc", sb.CovariateSDE()))
    truth = sb.Truth("linear", [1, -1], {"a": 0.5}, random={"level": 0.5})
    panel = sb.simulate(design, truth, 200, seed=1)
    fit = sb.fit(panel, sb.Model("linear", random="level", transition="exact"))
    ranking = sb.select(panel[:40], ["a", "b", "c"], strategy="enumeration")
    drawn = sb.evidence(panel[:5], sb.Model("linear"), method="prior", draws=2**18)
    return [fit.log_likelihood, *ranking.inclusion.values(), drawn.log_evidence, drawn.error]


@pytest.mark.slow
def test_so_do_the_filter_the_subsets_and_prior_draws(tmp_path):
    *found, drawn, error = as_on_a_gpu(inferences, tmp_path)
    *expected, other, other_error = inferences()
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
    assert abs(drawn - other) < 4 * np.hypot(error, other_error) < 0.1  # batches change the draws


@pytest.fixture
def with_a_gpu(monkeypatch):
    """A machine whose default device is a GPU of 16 GB, of which JAX takes three quarters."""
    card = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 12 * 10**9})
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: [card])


@pytest.mark.parametrize(
    ("chosen", "small", "large"),
    [("auto", "cpu", "gpu"), ("cpu", "cpu", "cpu"), ("gpu", "gpu", "gpu")],
)
def test_only_large_jobs_go_to_a_gpu_unless_a_device_is_chosen(with_a_gpu, chosen, small, large):
    def in_a_large_job(_=None):
        with runtime.accelerated(True), runtime.float64():
            return runtime.platform()

    with sb.device(chosen), runtime.float64():
        assert in_a_large_job() == large
        assert runtime.platform() == small
        assert set(runtime.concurrently(in_a_large_job, range(3))) == {large}
    assert jax.default_device.value is None


def test_batches_fit_the_memory(with_a_gpu):
    assert runtime.batch_size(10, cpu=7, most=2**20) == 2**20
    assert runtime.batch_size(10**6, cpu=7, most=2**20) == 128  # four in flight hold 4.1 GB
    assert runtime.batch_size(10**12, cpu=7, most=2**20) == 1
    with sb.device("cpu"):
        assert runtime.batch_size(10**6, cpu=7, most=2**20) == 7


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match="Choose from auto, cpu, gpu"), sb.device("cuda"):
        pass
    if jax.default_backend() == "cpu":
        with pytest.raises(ValueError, match="JAX finds no GPU"), sb.device("gpu"):
            pass


@pytest.mark.slow
def test_a_sweep_names_its_device_and_kernel_even_when_resumed(tmp_path):
    study = sb.Design(4), sb.Truth("zero"), ["zero"], [10]
    first, again = (sb.sweep(*study, replicates=2, out=tmp_path) for _ in range(2))
    for result in (first, again, sb.load_sweep(tmp_path)):
        assert (result.device, result.to_dict()["kernel"]) == ("cpu", "native")


if __name__ == "__main__":
    runtime.platform, runtime._UNKNOWN_MEMORY = lambda: "gpu", 2**27
    np.save(sys.argv[2], globals()[sys.argv[1]]())
