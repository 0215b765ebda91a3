"""Whole selections: a million subsets, and the command from start to finish."""

import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import sdebf_jax as sb
from benchmarks.harness import Contest, Peer, Scale, job, sdebf

PROBABLE, CERTAIN = 0.5, 0.99  # inclusion probabilities
BRIEFLY = ("--drift", "linear", "--random", "level", "--draws", "256")  # for --quick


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


def imports() -> object:
    return subprocess.run([sys.executable, "-c", "import jax, pandas; jax.devices()"], check=True)


def selecting(*arguments: Any) -> Callable[[], dict]:
    """`sdebf select` as a whole process. Only the first call finds no compiled kernels."""
    cache = tempfile.TemporaryDirectory()
    return lambda: json.loads(sdebf(["select", "--json", *arguments], cache.name))


def start_up(cached: bool, limit: float) -> Contest:
    ours = selecting("--plain") if cached else lambda: selecting("--plain")()
    peer = Peer(lambda: imports, lambda result, _: len(result["models"]) == 16, 1 / limit, 5)
    state = "compiled kernels cached" if cached else "first run"
    return Contest(f"`sdebf select --plain`, {state}", ours, {"The imports": peer}, 3)


@job("command")
def command(scale: Scale) -> Contest:
    return start_up(cached=True, limit=3)


@job("command-first")
def first_command(scale: Scale) -> Contest:
    return start_up(cached=False, limit=8)


@job("command-default", slow=True)
def default_command(scale: Scale) -> Contest:
    """One first run and one with compiled kernels cached, which have a row each."""

    def agree(result: dict, _: object) -> bool:
        return result["inclusion"]["humidity"] > PROBABLE

    peers = {
        "The imports": Peer(lambda: imports, agree, 1 / 8, 2),
        "The imports, again": Peer(lambda: imports, agree, 1 / 25, 2, against_first=True),
    }
    ours = selecting(*(BRIEFLY if scale.quick else ()))
    return Contest("`sdebf select`, compiled kernels cached", ours, peers, 1)


@job("command-large", slow=True)
def large_command(scale: Scale) -> Contest:
    """Of two covariates, one is each individual's constant and multiplies the drift."""
    dose, walk = sb.CovariateSDE(z0=sb.Uniform(-1, 1), sigma=0), sb.CovariateSDE((0, -1))
    covariates = {"dose": dose, "z": walk}
    design = sb.Design(
        99, horizon=20, x0=sb.Uniform(-2, 2), covariates=covariates, measurement_error=0.2
    )
    truth = sb.Truth("linear", [0.5, -1], {"dose": 0.6}, random={"level": 0.5})
    frame = sb.simulate(design, truth, scale(10_000, quick=200), seed=0).to_frame()
    folder = tempfile.TemporaryDirectory()  # removed when the calls below are

    def path() -> Path:
        return Path(folder.name, "panel.csv")

    def select(*flags: str) -> dict:
        return selecting(path(), "--covariates", ",".join(covariates), *flags)()

    def agree(*results: dict) -> bool:
        return all(result["inclusion"]["dose"] > CERTAIN for result in results)

    frame.drop(columns="sigma").round(5).to_csv(path(), index=False)
    ours = functools.partial(select, *(BRIEFLY if scale.quick else ()))
    peer = Peer(lambda: functools.partial(select, "--plain"), agree, 1 / 15, repeats=0)
    description = f"`sdebf select`, {len(frame):,} rows, 2 covariates, first run"
    return Contest(description, ours, {"Ours, `--plain`": peer}, 0)
