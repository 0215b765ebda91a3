"""The fused GPU kernel: it lowers, its sums are the CPU's, and it is not used unless they are.

Without a GPU it runs in Pallas's interpreter.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu

import sdebf_jax as sb
from sdebf_jax import runtime
from sdebf_jax.kernels import fused, unrolled
from sdebf_jax.kernels.spans import Kernel, StreamTask, reduce_spans
from sdebf_jax.studies import devices, kernel_choice, planning, stream
from sdebf_jax.studies.stream import segments
from sdebf_jax.studies.system import build_system

ON_GPU = jax.default_backend() == "gpu"
EXACT = {"log2": jnp.log2, "rsqrt": jax.lax.rsqrt, "cos": jnp.cos, "sin": jnp.sin}
SHARED = sb.CovariateSDE((0.1, -1.0), shared=True)
OWN = sb.CovariateSDE((0.2, -0.5), sigma=0.7, z0=sb.Uniform(-1, 1))
TRUTH = sb.Truth("linear", [0.5, -1.0], {"intercept": 0.8, "a": 0.5})
SPANS = segments([2, 0], [1, 13, 700])
CASES = {
    "shared": (sb.Design(5, sigma=[1, 2, 3], covariates={"a": SHARED}), TRUTH, ["linear"]),
    "own": (
        sb.Design(
            6,
            horizon=sb.Uniform(0.5, 2),
            x0=sb.Uniform(-1, 1),
            covariates={"a": OWN, "b": sb.CovariateSDE(standardise=True)},
            transforms={"a": jnp.tanh},
        ),
        sb.Truth("tanh(b0 + b1*x)", [0.5, -1.0], {"a": 0.5}, shifts={"b": 0.2}),
        ["constant", "poly:3"],
    ),
    "reflected": (
        sb.Design(times=[[0, 0.1, 0.5, 0.6]], x0=0.05, diffusion="sqrt"),
        sb.Truth(sb.drifts.function(lambda x, b: b[0] * jnp.exp(-x) - x, 1), [0.1]),
        ["logistic", "spline:4"],
    ),
    "exploding": (
        sb.Design(12, x0=[0.0] * 16 + [30.0], sigma=0.01),
        sb.Truth("poly:3", [0, 0, 0, 1]),
        ["linear"],
    ),
}


def placed(names):
    return [sb.drifts.get(name).place(np.linspace(0.1, 2, 50)) for name in names]


def run(design, truth, names, **options):
    """The kernel's name, and the sums of the one chunk."""
    (chunk,) = stream.stream(design, truth, placed(names), SPANS, seed=1, **options)
    return chunk.kernel, chunk.sums


def assert_same(found, expected):
    """To the rounding of float32 noise, in the spans where no path exploded."""
    assert found.first_exploded.tolist() == expected.first_exploded.tolist()
    assert found.exploded.tolist() == expected.exploded.tolist()
    sound = expected.exploded == 0
    for left, right in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(left[sound], right[sound], atol=1e-5 * abs(right[sound]).max())


def on_cpu(*case, **options):
    with sb.device("cpu"):
        return run(*case, **options)[1]


@pytest.fixture
def on_gpu(monkeypatch):
    """`run` on the GPU if there is one, and else as if on one."""
    if ON_GPU and not kernel_choice.can_fuse(jax.devices()[0]):
        pytest.skip("this GPU is older than Hopper")
    monkeypatch.setattr(kernel_choice, "_faults", {})

    def pretend(*case, **options):
        with monkeypatch.context() as patch:
            from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

            interpreted = functools.partial(mosaic_gpu.kernel, interpret=InterpretGPUParams())
            patch.setattr(mosaic_gpu, "kernel", interpreted)
            patch.setattr(fused, "_by_hardware", lambda name, x: EXACT[name](x))
            patch.setattr(runtime, "platform", lambda: "gpu")
            patch.setattr(kernel_choice, "can_fuse", lambda _: True)
            patch.setattr(stream, "capacity", lambda: devices.Capacity(1280, 2**25, 2**30, 1))
            return run(*case, **options)

    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", not ON_GPU)  # for the interpreter's own threads
    yield functools.partial(run, devices=jax.devices()[:1]) if ON_GPU else pretend
    jax.config.update("jax_enable_x64", before)
    devices._sharded.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_its_sums_are_those_of_the_cpu(on_gpu, name):
    kernel, sums = on_gpu(*CASES[name])
    assert kernel == "fused"
    assert_same(sums, on_cpu(*CASES[name]))


@pytest.mark.slow
def test_expected_sums_at_half_the_step(on_gpu):
    kernel, sums = on_gpu(*CASES["shared"], expected=True, halved=True)
    assert kernel == "fused"
    assert_same(sums, on_cpu(*CASES["shared"], expected=True, halved=True))


@pytest.mark.slow
def test_sums_after_several_numbers_of_steps(on_gpu):
    """The trial holds the plain kernel's to the same."""
    case = sb.Design(10, covariates={"a": OWN}), TRUTH, ["linear"]
    kernel, sums = on_gpu(*case, stops=[2, 6, 10])
    assert kernel == "fused"
    assert_same(sums, on_cpu(*case, stops=[2, 6, 10]))


@pytest.mark.parametrize("name", CASES)
@runtime.float64()
def test_it_lowers_for_cuda(monkeypatch, name):
    design, truth, names = CASES[name]
    system = dataclasses.replace(build_system(design, truth, 1), steps=None)
    reducers, zeros = tuple(drift.reducer for drift in placed(names)), np.zeros(len(design.names))
    task = StreamTask(system, reducers, zeros, zeros + 1, np.False_, None)
    monkeypatch.setattr(runtime, "platform", lambda: "gpu")
    traced = jax.jit(lambda task: reduce_spans(task, SPANS, 1, 128, Kernel.FUSED)).trace(task)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_one_path_a_thread_gives_the_cpus_sums(on_gpu, monkeypatch):
    """The least that compiles: no trial, and no more paths to write out."""
    monkeypatch.setattr(kernel_choice, "_fault", lambda *_: "")
    monkeypatch.setattr(planning, "GROUP", 1)
    kernel, sums = on_gpu(*CASES["shared"])
    assert kernel == "fused"
    assert_same(sums, on_cpu(*CASES["shared"]))


def test_a_word_is_made_signed_by_a_conversion():
    """Mosaic GPU miscompiles the bitcast."""
    cast = jax.make_jaxpr(lambda word: jax.lax.bitcast_convert_type(word, jnp.int32))(np.uint32(0))

    def written_out(word):
        return unrolled.unrolled(cast.jaxpr, unrolled.entries([word], ()))[0].item()

    assert "bitcast" not in str(jax.make_jaxpr(written_out)(np.uint32(0)))
    assert written_out(jnp.uint32(2**32 - 5)) == -5


def refuse(word):
    raise RuntimeError("ptxas gave up")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("imaginary", "message"),
    [
        (lambda pair: abs(pair[1]), "gave other sums"),
        (refuse, r"failed to compile or run \(RuntimeError: ptxas gave up\)"),
    ],
)
def test_a_faulty_kernel_is_named_and_not_used(on_gpu, monkeypatch, imaginary, message):
    monkeypatch.setitem(unrolled._SPECIAL, "imag", imaginary)
    with pytest.warns(RuntimeWarning, match=message):
        kernel, sums = on_gpu(*CASES["shared"])
    assert kernel == "plain"
    assert_same(sums, on_cpu(*CASES["shared"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        (CASES["shared"][0], TRUTH, ["linear", "tanh(b0*x)", "poly:9"]),
        (sb.Design(times=[[0, 0.1, 0.5], [0.2, 0.3]], covariates={"a": OWN}), TRUTH, ["poly:6"]),
        (sb.Design(4), sb.Truth("softplus(b0*x)", [1.0]), ["linear"]),
        (sb.Design(4, measurement_error=0.1), sb.Truth("linear", [0.5, -1.0]), ["linear"]),
    ],
)
def test_what_it_does_not_cover_takes_the_plain_kernel_quietly(on_gpu, case):
    kernel, sums = on_gpu(*case)
    assert kernel == "plain"
    assert_same(sums, on_cpu(*case))
