"""Whole selections: a million subsets, and the command from start to finish."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable

import numpy as np

import sdebf_jax as sb
from benchmarks.harness import Contest, Peer, Scale, job


@job("subsets")
def subsets(scale: Scale) -> Contest:
    names = [f"z{j}" for j in range(4 if scale.quick else 20)]
    walk = sb.CovariateSDE(drift=(0.0, -1.0), sigma=1.0, z0=0.0, shared=False)
    design = sb.Design(steps=100, x0=sb.Uniform(-2, 2), covariates=dict.fromkeys(names, walk))
    truth = sb.Truth("linear", [0.5, -1], {"z0": 0.6, "z1": -0.4, "z2": 0.2, "z3": 0.15})
    panel = sb.simulate(design, truth, scale(1000, quick=50), seed=0)
    prepared = sb.prepare(panel, sb.Model("linear", names))

    def ours() -> sb.Ranking:
        return sb.select(panel, names, strategy="enumeration")

    few = 2 if scale.quick else 100
    masks = np.random.default_rng(0).random((few, len(names))) < 0.5

    def one_at_a_time() -> Callable[[], sb.Evidence]:
        best = ours().best
        models = [sb.Model("linear", np.array(names)[mask].tolist()) for mask in masks[1:]]
        return lambda: [sb.evidence(prepared, model) for model in [best, *models]][0]  # noqa: RUF015

    def agree(ranking: sb.Ranking, best: sb.Evidence) -> bool:
        return abs(ranking.models[0].log_evidence - best.log_evidence) < 1e-3

    peer = Peer(one_at_a_time, agree, 100, 1, work=few / 2 ** len(names))
    return Contest(
        f"all 2^{len(names)} subsets, n = {len(panel):,}", ours, {"one at a time": peer}, 1
    )


def start_up(cached: bool, limit: float) -> Contest:
    kept = tempfile.TemporaryDirectory()

    def ours() -> dict:
        with tempfile.TemporaryDirectory() as empty:
            cache = {"XDG_CACHE_HOME": kept.name if cached else empty, "SDEBF_NO_CACHE": ""}
            command = [sys.executable, "-m", "sdebf_jax", "select", "--plain", "--json"]
            done = subprocess.run(command, env=os.environ | cache, capture_output=True, check=True)
        return json.loads(done.stdout)

    def imports() -> object:
        return subprocess.run(
            [sys.executable, "-c", "import jax, pandas; jax.devices()"], check=True
        )

    peer = Peer(lambda: imports, lambda result, _: len(result["models"]) == 16, 1 / limit, 5)
    state = "compiled kernels cached" if cached else "first run"
    return Contest(
        f"`sdebf select --plain`, whole process, {state}", ours, {"import jax, pandas": peer}, 3
    )


@job("command")
def command(scale: Scale) -> Contest:
    return start_up(cached=True, limit=3)


@job("command-first")
def first_command(scale: Scale) -> Contest:
    return start_up(cached=False, limit=8)
