"""What `scripts/gpu_offline.py` prints. Each job runs as if on a GPU, as far as its kernel's call.

That call is then compiled for an H100, and not run.
"""

import collections
import contextlib
import dataclasses
import functools
import math
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

import sdebf_jax as sb
from benchmarks.simulation import STEPS, TRUTH, design_with
from sdebf_jax import runtime
from sdebf_jax.inference import reduction
from sdebf_jax.inference.estimators import methods, quadrature
from sdebf_jax.inference.spaces import screening
from sdebf_jax.kernels.spans import Kernel
from sdebf_jax.mixed import evaluation
from sdebf_jax.studies import devices, kernel_choice, planning, recording, stream

H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }  dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 }  clock_rate_ghz: 1.98  core_count: 132  fpus_per_core: 128
  device_memory_size: 85000000000  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
}"""
CUDA = Path(sysconfig.get_path("purelib"), "nvidia", "cu13")
NAME = r"%[\w.-]+"  # of a value or a computation in a compiled module
JAX_SHARE = 0.75  # of a card's memory


@dataclasses.dataclass
class Compiled(Exception):
    """Ends a job at its kernel's call."""

    code: Any
    path_steps: int = 0  # in that call; of the filter, for each draw and node
    turns: tuple[int, ...] = ()  # of the loops whose counts are not compiled in, outermost first
    members: int = 0  # individuals in a thread of the fused kernel


class Cost(NamedTuple):
    launches: int
    moved: int  # bytes: each launch counts its operands and results once, or the slices it takes


@functools.cache
def card() -> Any:
    from jax.experimental import topologies

    found = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    return found.devices[0]


def compile_for_card(function: Callable[..., Any], *arguments: Any) -> Any:
    """Arrays among the arguments are traced, and all else is compiled in."""
    leaves, structure = jax.tree.flatten(arguments)
    there = jax.sharding.SingleDeviceSharding(card())
    shapes = {
        i: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=there)
        for i, leaf in enumerate(leaves)
        if hasattr(leaf, "shape")
    }

    def call(arrays: dict[int, Any]) -> Any:
        return function(*structure.unflatten(arrays.get(i, a) for i, a in enumerate(leaves)))

    return jax.jit(call).lower(shapes).compile()


def cost(text: str, name: str = "ENTRY", unknown: tuple[int, ...] = ()) -> Cost:
    """Of one computation in a compiled module.

    A loop whose count is not compiled in takes `unknown[depth]` turns, or else one.
    """
    found = _operations(text, name)
    sizes = {result: _bytes(shapes) for result, shapes, *_ in found}
    launches = moved = 0
    for result, _, kind, operands, rest in found:
        if kind in ("fusion", "custom-call", "copy"):
            launches += 1
            moved += sizes[result] + sum(sizes[a] for a in re.findall(NAME, operands))
            if fused := re.search(f"calls=({NAME})", rest):
                moved -= _untouched(text, fused[1])
        turns = 1
        if kind == "while":
            known = re.search(r'known_trip_count":{"n":"(\d+)', rest)
            turns = int(known[1]) if known else [*unknown, 1][0]
        if inner := re.search(r"(?:body=|branch_computations={(?:%\S+, )*)(%[\w.-]+)", rest):
            each = cost(text, inner[1], unknown[1:])
            launches, moved = launches + turns * each.launches, moved + turns * each.moved
    return Cost(launches, moved)


def _operations(text: str, name: str) -> list[tuple[str, ...]]:
    """The result, shapes, kind, operands and attributes of each, in one computation."""
    lines = re.findall(rf"^{re.escape(name)} .*?^}}", text, re.S | re.M)[0]
    return re.findall(r"(%\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)", lines)


def _untouched(text: str, fusion: str) -> int:
    """The bytes of a fusion's operands that lie outside the slices it reads, or writes in place."""
    sizes: dict[str, int] = {}
    operand_of: dict[str, str] = {}  # the fusion's operands, and views of them
    touched: collections.Counter[str] = collections.Counter()
    written = 0  # of the results, beyond the slices that change
    for result, shapes, kind, operands, _ in _operations(text, fusion):
        sizes[result], inputs = _bytes(shapes), re.findall(NAME, operands)
        if kind == "parameter" or (kind == "bitcast" and inputs[0] in operand_of):
            operand_of[result] = operand_of[inputs[0]] if inputs else result
            continue
        for value in operand_of.keys() & inputs:
            read = sizes[value]
            if value == inputs[0] and kind == "dynamic-update-slice":
                read, written = 0, written + sizes[value] - sizes[inputs[1]]
            elif value == inputs[0] and kind == "dynamic-slice":
                read = sizes[result]
            touched[operand_of[value]] += read
    return written + sum(max(sizes[value] - read, 0) for value, read in touched.items())


def _bytes(shapes: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sizes)))
        for bits, sizes in re.findall(r"[a-z](\d*)\[([\d,]*)\]", shapes)
    )


def loop_instructions(ptx: Path) -> int:
    """In the longest loop of a kernel's machine code."""
    tools, binary = CUDA / "bin", ptx.with_suffix(".bin")
    subprocess.run([tools / "ptxas", "-arch=sm_90a", ptx, "-o", binary], check=True)
    assembly = subprocess.check_output([tools / "nvdisasm", "-c", binary], text=True)
    lines = re.findall(r"^(\.L_\w+):|^\s+/\*\w+\*/\s+(.*?);", assembly, re.M)
    labels = {label: i for i, (label, _) in enumerate(lines) if label}
    jumps = ((i, re.search(r"BRA.*\((\.L_\w+)\)", code)) for i, (_, code) in enumerate(lines))
    return max(i - labels[jump[1]] for i, jump in jumps if jump)


def streamed(
    kernel: Kernel, design: sb.Design, *drifts: str, n: int = 10**7, stops: tuple[int, ...] = ()
) -> None:
    """One block of a stream, for each path-step."""

    def choose(task: Any, plan_for: Callable[..., Any], _: Any) -> None:
        plan = plan_for(kernel)
        mesh = jax.sharding.Mesh(np.array([card()]), (devices._AXIS,))
        with mock.patch.object(kernel_choice, "local_call") as local_call:
            kernel_choice.caller(task, kernel, plan, [])
        function, task, settings, _ = local_call.call_args.args
        share = jax.tree.map(lambda a: a[None], planning.idle_share(plan).spans)
        compiled = compile_for_card(devices._sharded(function, mesh, settings), task, share)
        turns = (1, len(stops), STEPS // 2 // len(stops)) if stops else (1, STEPS // 2)
        raise Compiled(compiled, plan.members * plan.groups * STEPS, turns, plan.members)

    placed = [sb.drifts.get(name).place(np.linspace(-1, 1, 9)) for name in drifts]
    with mock.patch.object(kernel_choice, "choose", choose):
        stream.total(design, TRUTH, placed, stream.segments([0], [n]), seed=0, stops=stops)


@contextlib.contextmanager
def stopping_at(module: Any, name: str) -> Iterator[None]:
    """Compile the first call of a module's kernel."""
    kernel = getattr(module, name)

    def stop(*arguments: Any) -> None:
        raise Compiled(compile_for_card(kernel, *arguments))

    with mock.patch.object(module, name, stop):
        yield


def noise_panel(p: int, n: int, readings: int = 100) -> sb.Panel:
    """Of n individuals, with p covariates."""
    rng, (who, time) = np.random.default_rng(0), np.divmod(np.arange(n * readings), readings)
    table = {key: rng.normal(size=len(who)) for key in ("x", *(f"z{j}" for j in range(p)))}
    return sb.read_panel(table | {"id": who, "time": time})


def inferred(module: Any, name: str, p: int, n: int = 20, **options: Any) -> None:
    """A kernel of a plain `select`."""
    panel = noise_panel(p, n)
    with stopping_at(module, name):
        sb.select(panel, drifts="linear", multipliers=list(panel.covariates), plain=True, **options)


@runtime.float64()
def filtered(
    drift: str, random: str, n: int = 256, readings: int = 100, expand: bool = False
) -> None:
    """The filter with 3 covariates: one batch of draws, or else the score and the information."""
    panel = noise_panel(3, n, readings)
    model = sb.Model(drift, list(panel.covariates), random=random, diffusion="constant")
    family = sb.prepare(panel, model).scorer_of(model).family
    evaluator = evaluation.Evaluator(family, evaluation.Effort())
    teams, likelihood = evaluator.teams, evaluator.likelihood
    steps = int(teams.bounds[1])
    if expand:
        thetas = teams.seated(np.zeros((n, family.form.size)))
        code = compile_for_card(evaluation._expand, likelihood, thetas)
        raise Compiled(code, teams.work, (teams.count, steps))
    thetas = np.zeros((evaluator.batch, len(family)))
    code = compile_for_card(evaluation._by_individual, likelihood, thetas)
    if not family.spreads:
        raise Compiled(code, len(thetas) * teams.work, (teams.count, steps))
    pairs = int(likelihood.nodes.count)
    raise Compiled(code, len(thetas) * teams.work * 2 * pairs, (teams.count, pairs, steps))


def kept() -> None:
    with stopping_at(recording, "whole_paths"):
        sb.simulate(design_with(shared=False), TRUTH, 200_000, seed=0)


SHARED, OWN = design_with(shared=True), design_with(shared=False)
MANY = sb.Design(STEPS, covariates=dict.fromkeys("abcdefghij", sb.CovariateSDE()))
NOISY = sb.Design(STEPS, covariates=OWN.covariates, measurement_error=0.1)
KERNELS: dict[str, Callable[[], None]] = {
    "fused, shared covariates": lambda: streamed(Kernel.FUSED, SHARED, "linear"),
    "fused, own covariates": lambda: streamed(Kernel.FUSED, OWN, "linear"),
    "fused, three drifts": lambda: streamed(Kernel.FUSED, SHARED, "constant", "linear", "poly:3"),
    "fused, two horizons": lambda: streamed(Kernel.FUSED, SHARED, "linear", stops=(100, STEPS)),
    "plain, shared covariates": lambda: streamed(Kernel.PLAIN, SHARED, "linear"),
    "plain, own covariates": lambda: streamed(Kernel.PLAIN, OWN, "linear"),
    "plain, two horizons": lambda: streamed(Kernel.PLAIN, SHARED, "linear", stops=(100, STEPS)),
    "plain, own, spans of 10": lambda: streamed(Kernel.PLAIN, OWN, "linear", n=10),
    "plain, 10 own covariates": lambda: streamed(Kernel.PLAIN, MANY, "linear"),
    "plain, a curved drift": lambda: streamed(Kernel.PLAIN, SHARED, "tanh(b0 + b1*x)"),
    "plain, measurement error": lambda: streamed(Kernel.PLAIN, NOISY, "linear"),
    "simulate": kept,
    "sums of a panel": lambda: inferred(reduction, "sum_block", 20, n=20_000),
    "quadrature": lambda: inferred(quadrature, "_integrate", 3),
    "prior draws": lambda: inferred(methods, "_weight_sums", 3, method="prior"),
    "subsets of 12 terms": lambda: inferred(screening, "_enumerate", 12, strategy="enumeration"),
    "filter, own levels": lambda: filtered("linear", "level"),
    "filter, all effects": lambda: filtered("linear", "auto"),
    "filter, a curved drift": lambda: filtered("poly:3", "auto"),
    "filter, many short paths": lambda: filtered("linear", "auto", n=2**17, readings=8),
    "filter's information": lambda: filtered("linear", "auto", expand=True),
}


def main(gigabytes: str, *chosen: str) -> None:
    memory = {"bytes_limit": int(JAX_SHARE * float(gigabytes) * 1e9)}
    pretended = types.SimpleNamespace(memory_stats=lambda: memory)
    print(f"jax {jax.__version__}, compiled for an H100, in batches for {gigabytes} GB")
    print(f"{'one call, or one block':<28}launches  GB moved  GB at peak  for a path-step")
    for name, job in KERNELS.items():
        if chosen and not name.startswith(chosen):
            continue
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.multiple(runtime, platform=lambda: "gpu", local_devices=lambda: [pretended]),
        ):
            os.environ.update(MOSAIC_GPU_DUMP_TO=folder, MOSAIC_GPU_DUMP_PTX="1")
            try:
                job()
            except Compiled as stop:
                found = stop
            else:
                sys.exit(f"{name}: the job did not reach its kernel.")
            instructions = sum(map(loop_instructions, Path(folder).glob("*.ptx")))
        launches, moved = cost(found.code.as_text(), unknown=found.turns)
        use = found.code.memory_analysis()
        peak = use.temp_size_in_bytes + use.argument_size_in_bytes + use.output_size_in_bytes
        each = f"{moved / found.path_steps:,.1f} bytes" if found.path_steps else ""
        if instructions:
            each += f", {instructions / (2 * found.members):.0f} instructions"
        print(
            f"{name:<28}{launches:>8,}{moved / 1e9:>10.2f}{peak / 1e9:>12.2f}  {each}", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
