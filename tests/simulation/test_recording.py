"""Kept paths, however they are cut into blocks and whichever kernel steps them."""

import pickle

import jax
import numpy as np
import pytest

import sdebf_jax as sb
from sdebf_jax.kernels.paths import sample_paths
from sdebf_jax.runtime import float64
from sdebf_jax.studies import recording
from sdebf_jax.studies.system import build_system


def test_short_paths_are_not_judged_by_what_a_longer_one_left_behind():
    times = [np.linspace(0, 1, 4)] * 200 + [np.linspace(0, 1, 9)]
    design = sb.Design(times=times, x0=5, sigma=0.1, diffusion="sqrt")
    panel = sb.simulate(design, sb.Truth("zero"), 500, seed=0)
    np.testing.assert_allclose(panel.sigma, 0.1 * np.sqrt(panel.state))
    explosive = sb.Design(times=times, x0=[0.0] * 3 + [1e200] + [0.0] * 300)
    with pytest.raises(ValueError, match="Individual 3 exploded"):
        sb.simulate(explosive, sb.Truth("poly:2", [0, 0, 1]), 300, seed=0)


def test_cohorts_of_lengths_change_no_path(monkeypatch):
    times = [np.linspace(0, 1, points) for points in (2, 100, 3, 90)]
    study = sb.Design(times=times, covariates={"z": sb.CovariateSDE()}), sb.Truth("linear", [1, -1])
    together = sb.simulate(*study, 150, seed=0).to_frame()
    monkeypatch.setattr(recording, "_IDLE", 0)
    np.testing.assert_allclose(sb.simulate(*study, 150, seed=0).to_frame(), together, atol=1e-12)


@pytest.mark.parametrize(("steps", "shared"), [(4, True), (5, False)])
def test_the_composable_kernel_gives_the_simulated_paths(steps, shared):
    covariates = {"z": sb.CovariateSDE(shared=shared)}
    design = sb.Design(steps, x0=9, sigma=[0.1, 0.2], diffusion="sqrt", covariates=covariates)
    truth = sb.Truth("linear", [1, -1], {"z": 0.3})
    with float64():
        paths = jax.device_get(sample_paths(build_system(design, truth, 4), 0, np.arange(3)))
    panel = sb.simulate(design, truth, 3, seed=4)
    columns = [panel.state, panel.covariates["z"], panel.sigma]
    for ours, column in zip([paths.state, paths.g[:, 0], paths.sigma], columns, strict=True):
        np.testing.assert_allclose(ours - column.reshape(3, -1).T, 0, atol=1e-6)


def test_a_simulated_panel_can_go_to_another_process_before_its_times_are_read():
    panel = sb.simulate(sb.Design(2, horizon=[1, 4]), sb.Truth("zero"), 3, seed=0)
    assert pickle.loads(pickle.dumps(panel)).time.tolist() == [0, 0.5, 1, 0, 2, 4, 0, 0.5, 1]
