"""Whole sweeps, with delta and every evidence, beside a Numba loop that only simulates and sums."""

import dataclasses
import functools
from typing import Any

import numpy as np

from benchmarks import simulation_peers as peers
from benchmarks.harness import Contest, Peer, Scale, job
from benchmarks.simulation import BETA, NAMES, STEPS, TRUTH, XI, design_with, shared_covariates
from sdebf_jax.model.model import Model
from sdebf_jax.studies.sweep import sweep

DESIGN = design_with(shared=True)
MODELS = [
    Model("zero"),
    Model("linear", prior="normal:0,1"),
    Model("linear", NAMES, prior="normal:0,1"),
]


def _contest(replicates: int, n: int, scale: Scale) -> Contest:
    paths = replicates * n
    options = {"delta_paths": 320} if scale.quick else {}
    ours = functools.partial(
        sweep, DESIGN, TRUTH, MODELS, [n // 10, n], replicates=replicates, progress=False, **options
    )

    def prepare() -> Any:
        return peers.numba_shared(paths, shared_covariates(), XI, BETA)

    def agree(result: Any, sums: Any) -> bool:
        """The zero drift's log I_n is minus the truth's log likelihood, of variance about V."""
        truth = sums[-1]
        return abs(result["zero"].log_in[:, -1].sum() + truth) < 6 * np.sqrt(4 * truth)

    return Contest(
        f"{replicates:,} x {n:,} paths of {STEPS} steps, 3 shared covariates, 3 models, 2 n",
        ours,
        {"Numba, fused, sums only": Peer(prepare, agree, target=1, repeats=1)},
        repeats=1,
        work=paths * STEPS,
        unit="path-steps",
    )


@job("sweep-one")
def one_replicate(scale: Scale) -> Contest:
    return _contest(1, scale(1_000_000, 2000), scale)


@job("sweep-many")
def many_replicates(scale: Scale) -> Contest:
    return _contest(scale(1000, 2), 1000, scale)


@job("sweep-wide")
def wide_replicates(scale: Scale) -> Contest:
    """For a GPU, at sizes that no peer on a CPU would finish."""
    contest = _contest(scale(10, 2), 1000 if scale.quick else 100_000, scale)
    return dataclasses.replace(contest, peers={})


@job("sweep-nonlinear")
def nonlinear_candidate(scale: Scale) -> Contest:
    """The same drift as a formula, which goes through a table, beside its linear form."""
    n = scale(1_000_000, 2000)
    options = {"delta_paths": 320} if scale.quick else {}

    def of(drift: str) -> Any:
        model = Model(drift, NAMES, prior="normal:0,1")
        return functools.partial(
            sweep, DESIGN, TRUTH, [model], [n // 10, n], replicates=1, progress=False, **options
        )

    def agree(ours: Any, theirs: Any) -> bool:
        return np.allclose(ours[0].log_in, theirs[0].log_in, rtol=0, atol=0.05)

    peer = Peer(lambda: of("linear"), agree, target=1 / 8, repeats=1)
    description = f"{n:,} paths of {STEPS} steps, 3 shared covariates, 1 non-linear model, 2 n"
    return Contest(description, of("b0 + b1*x + 0*tanh(b0)"), {"Ours, linear": peer}, repeats=1)
