"""Whole sweeps, with delta and every evidence, beside a Numba loop that only simulates and sums."""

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
