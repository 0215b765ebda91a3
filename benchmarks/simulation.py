"""Streamed sums and kept paths, beside Numba and diffrax.

The peers draw other noise, so answers agree when they differ by under five standard errors.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import simulation_peers as peers
from benchmarks.cuda_peer import cupy_own, cupy_shared
from benchmarks.harness import Contest, Peer, Scale, job
from sdebf_jax.model import drifts
from sdebf_jax.model.design import CovariateSDE, Design, Truth
from sdebf_jax.studies.simulate import simulate
from sdebf_jax.studies.stream import segments, total

STEPS = 500
NAMES = ("a", "b", "c")
XI, BETA = np.array([1.0, 0.5, -0.3, 0.2]), np.array([0.5, -1.0])
TRUTH = Truth("linear", BETA, dict(zip(("intercept", *NAMES), XI, strict=True)))


def design_with(shared: bool) -> Design:
    return Design(STEPS, covariates=dict.fromkeys(NAMES, CovariateSDE((0, -1), shared=shared)))


def shared_covariates() -> np.ndarray:
    """(1, g) at the left end of each step, for peers."""
    covariates = simulate(design_with(shared=True), TRUTH, 1, seed=0).covariates
    return np.vstack([np.ones(STEPS), *(covariates[name][:-1] for name in NAMES)])


def _streamed(
    design: Design, n: int, loops: dict[str, Callable[[], Any]], description: str
) -> Contest:
    basis = drifts.linear().place(np.array([-1.0, 1.0]))  # (1, x)

    def sums(replicates: range, size: int) -> tuple[Any, ...]:
        result = total(design, TRUTH, [basis], segments(replicates, [size]), seed=0)
        return *result.statistics[0], result.log_likelihood

    def agree(ours: Any, theirs: Any) -> bool:
        spreads = (singles.std(axis=0) for singles in sums(range(1, 1001), 1))
        return all(
            np.all(np.abs(a[0] - b) <= 5 * np.sqrt(2 * n) * spread + 1e-9 * n)
            for a, b, spread in zip(ours, theirs, spreads, strict=True)
        )

    return Contest(
        f"{n:,} paths of {STEPS} steps, {description}",
        functools.partial(sums, range(1), n),
        {label: Peer(prepare, agree, target=2) for label, prepare in loops.items()},
        work=n * STEPS,
        unit="path-steps",
    )


@job("stream-shared")
def stream_shared(scale: Scale) -> Contest:
    n = scale(400_000, 2000)
    loops = {
        "Numba, fused": lambda: peers.numba_shared(n, shared_covariates(), XI, BETA),
        "CuPy, fused": lambda: cupy_shared(n, shared_covariates(), XI, BETA),
    }
    return _streamed(design_with(shared=True), n, loops, "3 shared covariates")


@job("stream-own")
def stream_own(scale: Scale) -> Contest:
    n = scale(100_000, 2000)
    loops = {
        "Numba, fused": lambda: peers.numba_own(n, STEPS, XI, BETA),
        "CuPy, fused": lambda: cupy_own(n, STEPS, XI, BETA),
    }
    return _streamed(design_with(shared=False), n, loops, "3 covariates per individual")


@job("keep-paths")
def keep_paths(scale: Scale) -> Contest:
    n, design, truth = scale(50_000, 2000), Design(STEPS), Truth("linear", BETA)

    def ours() -> np.ndarray:
        return simulate(design, truth, n, seed=0).state.reshape(n, -1)

    def agree(a: np.ndarray, b: np.ndarray) -> bool:
        some = [1, STEPS // 2, STEPS]
        moments = [np.hstack([x[:, some], x[:, some] ** 2]) for x in (a, b)]
        difference = moments[0] - moments[1]
        error = difference.std(axis=0) / np.sqrt(n)
        return a.shape == b.shape and bool(np.all(np.abs(difference.mean(axis=0)) < 5 * error))

    return Contest(
        f"{n:,} paths of {STEPS} steps",
        ours,
        {
            "Numba": Peer(lambda: peers.numba_paths(n, STEPS, BETA), agree, target=2, repeats=12),
            "diffrax": Peer(lambda: peers.diffrax_paths(n, STEPS, BETA), agree, target=15),
        },
        repeats=12,
        work=n * STEPS,
        unit="path-steps",
    )
