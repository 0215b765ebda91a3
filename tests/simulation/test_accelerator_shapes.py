"""The shapes that kernels take on an accelerator, run here whatever the device is."""

import subprocess
import sys

import numpy as np

import sdebf_jax as sb
from sdebf_jax import runtime


def answers():
    covariates = {"a": sb.CovariateSDE((0, -1)), "b": sb.CovariateSDE(shared=True)}
    design, truth = sb.Design(9, covariates=covariates), sb.Truth("linear", [1, -1], {"a": 0.5})
    models = [sb.Model("linear", ["a"], prior="normal:0.3,1"), sb.Model("constant", ["b"])]
    study = sb.sweep(design, truth, models, [613, 2001], replicates=2, delta_paths=20_000)
    panel = sb.simulate(design, truth, 300, seed=1)
    curve = sb.prepare(panel, sb.Model("tanh(b0*x)", ["a"])).reduction.summaries[0].statistics
    parts = [panel.state, curve.u, *([*one.log_in.ravel(), one.delta] for one in study.models)]
    return np.concatenate([np.ravel(part) for part in parts])


def test_they_give_the_same_answers(tmp_path):
    subprocess.run([sys.executable, __file__, tmp_path / "answers.npy"], check=True)
    np.testing.assert_allclose(np.load(tmp_path / "answers.npy"), answers(), rtol=1e-7, atol=1e-6)


if __name__ == "__main__":
    runtime.platform, runtime._UNKNOWN_MEMORY = lambda: "gpu", 2**27
    np.save(sys.argv[1], answers())
