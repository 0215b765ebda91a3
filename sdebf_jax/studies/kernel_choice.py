"""Which kernel a stream gets. The fused one must first agree with the plain one, on the device."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from sdebf_jax.kernels.spans import Kernel, StreamTask, Sums, reduce_spans
from sdebf_jax.model.whitelist import built_in
from sdebf_jax.runtime import on_cpu
from sdebf_jax.studies import planning
from sdebf_jax.studies.devices import GROUP, local_call
from sdebf_jax.studies.planning import Plan, Share
from sdebf_jax.studies.processes import exchange

_HOPPER = 9.0  # the compute capability that Mosaic GPU needs
_TRIAL_STEPS = 33  # odd, so that a half-used pair is tried
_TRIAL_SPANS = ((0, 0, 7), (0, 7, 1500), (3, 2**31, 2**31 + 293))  # replicate, start, stop
_TRIAL_GROUPS = 64  # in the plain kernel's block
_TOLERANCE = 1e-4  # of the largest sum of each kind; two kernels round float32 noise differently
_UNCOVERED = "uncovered"

_faults: dict[Any, str] = {}  # of each fused kernel that has been tried, and "" for none


def choose(
    task: StreamTask, plan_for: Callable[[Kernel], Plan], devices: Sequence[Any]
) -> tuple[Kernel, Plan]:
    """The fastest kernel that is sound, with its plan. Every process makes the same choice."""
    if on_cpu():
        kernel = Kernel.NATIVE if built_in(task) else Kernel.LOOP
        return kernel, plan_for(kernel)
    plan = plan_for(Kernel.FUSED)
    allowed = can_fuse(devices[0]) and not os.environ.get("SDEBF_NO_FUSED")
    fault = _fault(task, plan, devices) if allowed else _UNCOVERED
    if not any(exchange(fault.encode())):
        return Kernel.FUSED, plan
    if fault not in ("", _UNCOVERED):
        message = f"The fused GPU kernel {fault}. The plain kernel runs instead, and is slower."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return Kernel.PLAIN, plan_for(Kernel.PLAIN)


def can_fuse(device: Any) -> bool:
    """Whether this is an NVIDIA GPU that Mosaic GPU compiles for."""
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= _HOPPER


def caller(
    task: StreamTask, kernel: Kernel, plan: Plan, devices: Sequence[Any]
) -> Callable[[Sequence[Share]], Sums]:
    """A function from one share for each device to their sums (devices, ...)."""
    # XLA stops an accelerator to test a loop on every turn, unless the count is compiled in.
    if kernel is not Kernel.PLAIN or task.cohorts:
        task = task._replace(system=dataclasses.replace(task.system, steps=None))
    call = local_call(reduce_spans, task, (plan.members, plan.groups, kernel), devices)
    return lambda shares: call([share.spans for share in shares])


def _fault(task: StreamTask, plan: Plan, devices: Sequence[Any]) -> str:
    """What is wrong with the very code that would run, or "". Each is tried only once."""
    grid = task.system.grid
    short = grid._replace(last=np.minimum(grid.last, np.add(grid.first, _TRIAL_STEPS)))
    task = task._replace(system=dataclasses.replace(task.system, grid=short, steps=None))
    if task.stops is not None:
        task = task._replace(stops=2 * np.arange(1, 1 + np.size(task.stops), dtype=np.uint32))
    leaves, structure = jax.tree.flatten(task)
    code = structure, *map(np.shape, leaves), plan.members, plan.groups, plan.width, *devices
    if code not in _faults:
        try:
            fused = _trial(task, Kernel.FUSED, plan, devices)
        except NotImplementedError:
            _faults[code] = _UNCOVERED
        except Exception as error:  # Pallas and its compilers raise errors of every type
            cause = str(error).strip().partition("\n")[0][:200]
            _faults[code] = f"failed to compile or run ({type(error).__name__}: {cause})"
        else:
            small = plan._replace(members=GROUP, groups=_TRIAL_GROUPS)
            plain = _trial(task, Kernel.PLAIN, small, devices)
            same = all(map(_close, jax.tree.leaves(fused), jax.tree.leaves(plain)))
            _faults[code] = "" if same else "gave other sums than the plain kernel on a trial"
    return _faults[code]


def _trial(task: StreamTask, kernel: Kernel, plan: Plan, devices: Sequence[Any]) -> Sums:
    share = planning.idle_share(plan)
    for column, values in zip(share.spans, zip(*_TRIAL_SPANS, strict=True), strict=True):
        column[: len(values)] = values[: plan.width]
    return caller(task, kernel, plan, devices)([share] * len(devices))


def _close(fused: np.ndarray, plain: np.ndarray) -> bool:
    finite = np.isfinite(plain)
    allowed = _TOLERANCE * np.abs(plain[finite]).max(initial=0)
    close = np.abs(fused[finite].astype(float) - plain[finite]) <= allowed
    return bool(close.all() and (np.isfinite(fused) == finite).all())
