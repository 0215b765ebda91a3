"""K(theta_0, theta) at a given theta."""

import numpy as np
import pytest

from sdebf_jax.model.design import CovariateSDE, Design, Truth
from sdebf_jax.studies.limit import kl_rate
from sdebf_jax.studies.simulate import simulate
from sdebf_jax.studies.study_file import read_study

STUDY = """
n = [5]
replicates = 3
design = { steps = 4, horizon = 2.0, sigma = 2.0 }
covariates.z.values = [[1], [3]]
truth = { drift = "constant", beta = 1.0 }
[[models]]
drift = "constant"
at = { beta = 0.2, xi = { Z = 0.5 }, shifts = { z = 0.1 } }
"""


def study(tmp_path, text=STUDY):
    (tmp_path / "study.toml").write_text(text)
    return read_study(tmp_path / "study.toml")


def test_the_divergence_at_a_point(tmp_path):
    plan = study(tmp_path)
    limit = kl_rate(plan.design, plan.truth, plan.models[0], paths=64)
    # The drifts are 0.4 and 0.8 for a true 1, and T / (2 sigma^2) is a quarter.
    assert limit.delta == pytest.approx((0.6**2 + 0.2**2) / 2 / 4)
    assert (limit.name, limit.dimension) == ("constant at b0=0.2, z=0.5, shift:z=0.1", 0)


@pytest.mark.slow
def test_log_in_at_a_point_is_the_log_likelihood_ratio(tmp_path):
    plan = study(tmp_path)
    x = simulate(plan.design, plan.truth, 5, seed=0).state.reshape(5, -1)
    drift = np.array([0.4, 0.8, 0.4, 0.8, 0.4])
    ratio = ((drift - 1) * x[:, -1] - (drift**2 - 1)).sum() / 4
    for _ in range(2):  # the second run reads the folder
        assert plan.run(out=tmp_path / "out")[0].log_in[0, 0] == pytest.approx(ratio)


@pytest.mark.slow
def test_a_correlated_covariate_stands_in_for_the_one_that_acts():
    covariates = {"a": CovariateSDE(), "b": CovariateSDE(correlation={"a": 0.8})}
    design, truth = Design(10, covariates=covariates), Truth("zero", shifts={"a": 1.0})
    limit = kl_rate(design, truth, Truth("zero", shifts={"b": 0.5}))
    # E (a - b / 2)^2 = (1.25 - 0.8) t, and the left ends of the steps have a mean of 0.45.
    assert abs(limit.delta - 0.45 * 0.45 / 2) < 4 * limit.delta_error < 0.002


def test_mistakes_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"models\[0\].at: .* leave out 'prior'"):
        study(tmp_path, STUDY + 'prior = "normal:0,1"')
    with pytest.raises(ValueError, match=r"models\[0\].at: .* 1 coefficients"):
        study(tmp_path, STUDY.replace("beta = 0.2", "beta = [1, 2]"))
    with pytest.raises(ValueError, match="Leave out random"):
        kl_rate(Design(), Truth("zero"), Truth("zero", random="sigma=1"))
