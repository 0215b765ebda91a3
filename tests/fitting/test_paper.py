import json

import numpy as np
import oracles
import pytest
from scipy import optimize, stats
from typer.testing import CliRunner

from sdebf_jax.cli.main import app
from sdebf_jax.studies.paper import NAMES, Frequency, paper, paper_panel


def test_the_design_is_that_of_section_7():
    panel, _ = paper_panel(3)
    assert panel.state.shape == (15 * 500,) and panel.time.max() == 1
    assert not panel.state[::500].any() and panel.sigma[::500].tolist() == list(range(10, 85, 5))
    for name in NAMES:
        z = panel.covariates[name].reshape(15, 500)[:, :-1]
        assert (z == z[0]).all() and (z.mean(), z.std()) == pytest.approx((0, 1))


def test_both_tables_match_a_computation_from_the_raw_paths():
    arguments = ["paper", "--seed", "3", "--replicates", "2", "--json"]
    printed = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    panel, truth = paper_panel(3)
    x, sigma = panel.state.reshape(15, 500), panel.sigma[::500, None]
    g = np.stack([np.ones(499), *(panel.covariates[name][:499] for name in NAMES)])
    f = g[:, None, None] * (np.stack([np.ones_like(x), x])[..., :-1] / sigma[None])
    u = np.einsum("lkit,it->lk", f, np.diff(x) / sigma)
    V = np.einsum("lkit,mjit->lkmj", f, f) / 499

    def height(theta):
        w = np.outer(theta[:4], theta[4:]).ravel()
        return w @ u.ravel() - w @ V.reshape(8, 8) @ w / 2

    starts = np.random.default_rng(0).standard_normal((8, 6))
    runs = [optimize.minimize(lambda t: -height(t), start, tol=1e-10) for start in starts]
    xi, beta = np.split(min(runs, key=lambda run: run.fun).x, [4])
    balance = np.sign(xi[0]) * np.sqrt(np.linalg.norm(beta) / np.linalg.norm(xi))
    nodes, log_weights = oracles.product_rule(-7, 7, 300, 2)
    log_weights = log_weights + stats.norm.logpdf(nodes).sum(axis=1)
    true = height(np.append(list(truth.xi.values()), truth.beta))
    for case, sd, base in (("case1", 0.8, true), ("case2", 0.1, 0)):
        b = beta / balance + sd * nodes
        a, A = b @ u.T, np.einsum("nk,lkmj,nj->nlm", b, V, b, optimize=True)
        for row in printed[case]:
            kept = np.flatnonzero([1, *row["model"]])
            inner = oracles.log_gaussian_mean(
                a[:, kept], A[:, kept][:, :, kept], balance * xi[kept], sd
            )
            expected = np.logaddexp.reduce(inner + log_weights) - base
            assert 15 * row["value"] == pytest.approx(expected, abs=1e-3)
    assert [len(printed["case1"]), len(printed["case2"]), printed["replicates"]] == [7, 8, 2]
    assert printed["case1"][3] | {"model": [0, 1, 1], "published": -1.11729} == printed["case1"][3]


def test_frequencies_count_the_replicates():
    study = paper(seed=1, replicates=4)
    assert study.frequencies["case1"].held == sum(max(one[0, :7]) < 0 for one in study.values)
    assert study.frequencies["case2"].held == sum(max(one[1]) == one[1, 7] for one in study.values)
    found, expected = Frequency.of(np.arange(20) < 3), stats.binomtest(3, 20)
    assert (found.low, found.high) == pytest.approx(expected.proportion_ci(method="wilson"))
    with pytest.raises(ValueError, match="replicates"):
        paper(replicates=0)
