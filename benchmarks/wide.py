"""Every public function and command, on inputs of many shapes. These cases have no peers.

A case takes a size, of which 1 is usual, builds its input and returns the call to time.
"""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

import sdebf_jax as sb
from benchmarks.harness import sdebf

Call = Callable[[], Any]
Case = Callable[[float], Call]

NAMES = ("z0", "z1", "z2")
MANY = tuple(f"z{j}" for j in range(20))
TANH = "tanh(b0 + b1*x)"
PROCESS, SHARED = sb.CovariateSDE((0, -1)), sb.CovariateSDE((0, -1), shared=True)
TRUTH = sb.Truth("linear", [0.5, -1.0], {"z0": 0.5})
MODEL = sb.Model("linear", NAMES)
VARIED = sb.Truth("linear", [0.5, -1.0], {"z0": 0.5}, random={"level": 0.5})
ERROR = 0.05  # tau, in the cases with allowances
GRID = {
    "truth.beta[0]": np.linspace(0.1, 1, 10).tolist(),
    "truth.beta[1]": np.linspace(-2, -0.2, 10).tolist(),
}


def design(steps: int = 100, names: tuple[str, ...] = NAMES, **more: Any) -> sb.Design:
    settings = {"x0": sb.Uniform(-2, 2), "covariates": dict.fromkeys(names, PROCESS)}
    return sb.Design(steps, **settings | more)


def usual(size: float) -> tuple[sb.Design, int]:
    return design(), round(1000 * size)


def one_long(size: float) -> tuple[sb.Design, int]:
    return design(round(1e5 * size), horizon=1000 * size), 1


def many_short(size: float) -> tuple[sb.Design, int]:
    return design(1, horizon=0.01), round(1e5 * size)


def uneven(size: float) -> tuple[sb.Design, int]:
    """One path in a hundred has half of the steps."""
    times = [np.arange(1 + steps) / 100 for steps in (5000, *range(1, 100))]
    covariates = dict.fromkeys(NAMES, PROCESS)
    return sb.Design(times=times, covariates=covariates), round(1000 * size)


def twenty(size: float) -> tuple[sb.Design, int]:
    return design(names=MANY), round(1000 * size)


Shape = Callable[[float], tuple[sb.Design, int]]
SHAPES: dict[str, Shape] = {
    "usual": usual,
    "one-long": one_long,
    "many-short": many_short,
    "uneven": uneven,
    "20-covariates": twenty,
}


def panel(size: float, shape: Shape = usual) -> sb.Panel:
    plan, n = shape(size)
    return sb.simulate(plan, TRUTH, n, seed=1)


def on_panel(call: Callable[[sb.Panel], Any], shape: Shape = usual) -> Case:
    return lambda size: functools.partial(call, panel(size, shape))


def on_ranking(call: Callable[[sb.Ranking], Any]) -> Case:
    return on_panel(lambda data: call(sb.select(data, NAMES)))


def simulating(shape: Shape) -> Case:
    return lambda size: functools.partial(panel, size, shape)


def sweeping(shape: Shape, *models: sb.Model, replicates: int = 10) -> Case:
    """A sweep whose delta takes as many paths as its data, or the least that it can."""

    def build(size: float) -> Call:
        plan, n = shape(size)
        options = {"replicates": replicates, "delta_paths": replicates * n, "progress": False}
        return functools.partial(sb.sweep, plan, TRUTH, models, [-(-n // 10), n], **options)

    return build


def small_replicates(size: float) -> Call:
    options = {"replicates": round(1000 * size), "delta_paths": 1000, "progress": False}
    return functools.partial(sb.sweep, design(), TRUTH, [MODEL], [5, 15], **options)


def varied(**more: Any) -> Shape:
    return lambda size: (design(**more), round(1000 * size))


def gradient(size: float) -> Call:
    key, time = sb.kernels.stream_key(1, "state"), np.linspace(0, 1, round(100 * size) + 1)

    def mean_end(rate: jax.Array) -> jax.Array:
        return sb.kernels.euler_paths(key, jax.lax.mul, rate, np.ones(10_000), time)[:, -1].mean()

    return functools.partial(jax.jit(jax.grad(mean_end)), -1.0)


def from_arrays(size: float) -> Call:
    frame = panel(size).to_frame()
    return lambda: sb.Panel.from_arrays(frame["time"], frame["x"], id=frame["id"])


def in_folder(prepare: Callable[[Path, float], Call]) -> Case:
    def build(size: float) -> Call:
        folder = tempfile.TemporaryDirectory()
        call = prepare(Path(folder.name), size)
        return lambda: (call(), folder)  # the folder lasts as long as the call

    return build


def table(folder: Path, size: float) -> Path:
    panel(size).to_frame().drop(columns="sigma").to_csv(folder / "panel.csv", index=False)
    return folder / "panel.csv"


def study(folder: Path, size: float, more: str = "") -> Path:
    (folder / "study.toml").write_text(
        f"n = [10, {round(1000 * size)}]\n[design]\nsteps = 100\n[covariates.z]\ndrift = [0, -1]\n"
        '[truth]\ndrift = "linear"\nbeta = [0.5, -1]\nxi = { z = 0.5 }\n'
        '[[models]]\ncovariates = ["z"]\n[[models]]\n' + more
    )
    return folder / "study.toml"


def grid_study(folder: Path, size: float) -> Path:
    keys = "".join(f'"{key}" = {values}\n' for key, values in GRID.items())
    return study(folder, size / 5, f"[grid]\n{keys}")


@functools.cache
def _cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def command(arguments: Callable[[Path, float], list[Any]]) -> Case:
    """A whole process. Only its very first run finds no compiled kernels."""

    def prepare(folder: Path, size: float) -> Call:
        return functools.partial(sdebf, arguments(folder, size), _cache().name)

    return in_folder(prepare)


def evidence_of(drift: str, **options: Any) -> Case:
    return on_panel(lambda data: sb.evidence(data, sb.Model(drift, NAMES, **options)))


def select_all(data: sb.Panel) -> dict[str, Any]:
    return sb.select(data, list(data.covariates)).to_dict()


def gridded(plan: sb.Design, truth: sb.Truth, model: sb.Model, replicates: int) -> Case:
    def build(size: float) -> Call:
        n = max(round(100 * size), 2)
        options = {"grid": GRID, "replicates": replicates, "delta_paths": 10 * n, "progress": False}
        return functools.partial(sb.sweep, plan, truth, [model], [n], **options)

    return build


def imperfect(size: float, shape: Shape) -> pd.DataFrame:
    """A tenth of the plain cases' rows, with random levels, error and no known sigma."""
    plan, n = shape(size / 10)
    plan = dataclasses.replace(plan, measurement_error=ERROR)
    return sb.simulate(plan, VARIED, n, seed=1).to_frame().drop(columns="sigma")


def allowing(call: Callable[[sb.Panel], Any], shape: Shape = usual) -> Case:
    return lambda size: functools.partial(call, sb.read_panel(imperfect(size, shape)))


def allowing_command(shape: Shape, *flags: str) -> Case:
    def arguments(folder: Path, size: float) -> list[Any]:
        frame = imperfect(size, shape)
        frame.to_csv(folder / "panel.csv", index=False)
        names = ",".join(frame.columns.intersection(MANY))
        return ["select", folder / "panel.csv", "--covariates", names, *flags]

    return command(arguments)


WITH = ["--plain", "--covariates", ",".join(NAMES)]
CASES: dict[str, Case] = {
    **{f"simulate/{name}": simulating(shape) for name, shape in SHAPES.items()},
    **{f"sweep/{name}": sweeping(shape, MODEL) for name, shape in SHAPES.items()},
    "sweep/small-replicates": small_replicates,
    "sweep/horizons": sweeping(
        varied(horizon=sb.Uniform(0.5, 2), covariates=dict.fromkeys(NAMES, SHARED)), MODEL
    ),
    "sweep/cubic": sweeping(usual, sb.Model("poly:3", NAMES)),
    "sweep/spline-12": sweeping(usual, sb.Model("spline:12")),
    "sweep/non-linear": sweeping(usual, sb.Model(TANH, ["z0"])),
    "sweep/uniform-prior": sweeping(usual, sb.Model("linear", ["z0"], prior="uniform:-2,2")),
    "kl_rate": lambda size: functools.partial(
        sb.kl_rate, design(), TRUTH, "linear", paths=round(1e5 * size)
    ),
    "paper": lambda size: functools.partial(sb.paper, replicates=round(10 * size)),
    "euler_paths/gradient": gradient,
    "from_arrays": from_arrays,
    "read_panel": in_folder(lambda *place: functools.partial(sb.read_panel, table(*place))),
    **{f"select/{name}": on_panel(select_all, shape) for name, shape in SHAPES.items()},
    "select/10-covariates": on_panel(select_all, varied(names=MANY[:10])),
    "select/cubic": on_panel(lambda data: sb.select(data, NAMES, "poly:3")),
    "select/non-linear": on_panel(lambda data: sb.select(data, NAMES, TANH)),
    "select/uniform-prior": on_panel(lambda data: sb.select(data, NAMES, prior="uniform:-2,2")),
    "prepare": on_panel(lambda data: sb.prepare(data, MODEL)),
    "evidence": evidence_of("linear"),
    "evidence/spline-8": evidence_of("spline:8"),
    "evidence/free-knots": evidence_of("piecewise:2:free"),
    "bayes_factor": on_panel(lambda data: sb.bayes_factor(data, MODEL, TRUTH)),
    "log_likelihood": on_panel(lambda data: sb.log_likelihood(data, MODEL, beta=[0.5, -1])),
    "fit": on_panel(lambda data: sb.fit(data, MODEL)),
    "fit/non-linear": on_panel(lambda data: sb.fit(data, sb.Model(TANH, NAMES))),
    "posterior": on_panel(lambda data: sb.posterior(data, MODEL).predict(np.arange(11) / 10, 0)),
    "check": on_panel(lambda data: sb.check(data, MODEL)),
    "compare_diffusions": on_panel(lambda data: sb.compare_diffusions(data, MODEL)),
    "stability": on_ranking(sb.Ranking.stability),
    "sensitivity": on_ranking(sb.Ranking.sensitivity),
    "command/select": command(lambda *place: ["select", table(*place), *WITH]),
    "command/report": command(
        lambda folder, size: ["select", table(folder, size), *WITH, "--report", folder / "r.html"]
    ),
    "command/fit": command(lambda *place: ["fit", table(*place), *WITH]),
    "command/sweep": command(lambda *place: ["sweep", study(*place)]),
    "command/simulate": command(
        lambda folder, size: [
            *("simulate", study(folder, size)),
            *("-n", round(1000 * size), "-o", folder / "paths.csv"),
        ]
    ),
    "command/paper": command(lambda _, size: ["paper", "--replicates", round(10 * size)]),
    "grid": gridded(design(), TRUTH, MODEL, replicates=10),
    "command/grid": command(lambda *place: ["sweep", grid_study(*place)]),
    **{f"mixed/{name}": allowing(select_all, shape) for name, shape in SHAPES.items()},
    "mixed/curved": allowing(lambda data: sb.select(data, NAMES, TANH).to_dict()),
    "mixed/fit": allowing(lambda data: sb.fit(data, MODEL).to_dict()),
    "mixed/grid": gridded(
        design(observe_every=10, measurement_error=ERROR),
        VARIED,
        sb.Model("linear", random="level", measurement_error="auto", transition="exact"),
        replicates=2,
    ),
    **{f"mixed-command/{name}": allowing_command(shape) for name, shape in SHAPES.items()},
    "mixed-command/curved": allowing_command(usual, "--drift", TANH),
}
