"""What every benchmark shares: the job registry, timing, and the check that answers agree.

A job is a function of a `Scale` that returns a `Contest`. `python -m benchmarks` finds the jobs
in every module of this folder.
"""

import dataclasses
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Scale:
    """How large to make a job."""

    size: float = 1.0  # multiplies the job's usual size
    quick: bool = False  # tiny inputs and one run: checks the answers, not the speed

    def __call__(self, usual: int, quick: int) -> int:
        return quick if self.quick else max(1, round(usual * self.size))


@dataclasses.dataclass(frozen=True)
class Peer:
    """Another way to do a job. It is skipped if `prepare` cannot import what it needs."""

    prepare: Callable[[], Callable[[], Any]]  # untimed set-up, which returns the call to time
    agree: Callable[[Any, Any], bool]  # (our answer, the peer's answer)
    target: float  # least ratio of the peer's time to ours
    repeats: int = 3
    work: float = 1.0  # the share of the job that the timed call does, for peers too slow for all
    seconds: Callable[[Any], float] | None = None  # from the answer, for peers that time themselves
    against_first: bool = False  # whether to compare with our first run, and not a warm one


@dataclasses.dataclass(frozen=True)
class Contest:
    """Our call and its peers, on the same input."""

    description: str  # the input's size, in words
    ours: Callable[[], Any]
    peers: Mapping[str, Peer]
    repeats: int = 5
    work: float = 0.0  # units of work in one call, for a rate
    unit: str = ""


@dataclasses.dataclass(frozen=True)
class Timing:
    answer: Any
    first: float  # seconds, with compilation
    warm: float  # the best of the later runs


Job = Callable[[Scale], Contest]
JOBS: dict[str, Job] = {}
SLOW: set[str] = set()  # the jobs that --quick leaves out, unless they are named


def job(name: str, slow: bool = False) -> Callable[[Job], Job]:
    """Register a job under `name`."""

    def register(build: Job) -> Job:
        JOBS[name] = build
        if slow:
            SLOW.add(name)
        return build

    return register


def sdebf(arguments: Iterable[Any], cache: str) -> bytes:
    """What the command prints, in a new process that keeps its compiled kernels in `cache`."""
    settings = os.environ | {"XDG_CACHE_HOME": cache, "SDEBF_NO_CACHE": ""}
    settings.pop("JAX_COMPILATION_CACHE_DIR", None)
    line = [sys.executable, "-m", "sdebf_jax", *map(str, arguments)]
    return subprocess.run(line, env=settings, capture_output=True, check=True).stdout


def measure(call: Callable[[], Any], repeats: int) -> Timing:
    """Run `call` once cold and `repeats` times warm."""
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        answer = jax.block_until_ready(call())
        seconds.append(time.perf_counter() - start)
    return Timing(answer, seconds[0], min(seconds[1:] or seconds))
