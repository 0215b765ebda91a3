"""How often the defaults recover the true drift and covariates, beside other criteria.

Run `python -m scripts.recovery [SCENARIO ...]` from the repository's root. It prints the tables
of docs/recovery.md.
"""

import argparse
import collections
import importlib.util
import math
import warnings
from typing import NamedTuple

import numpy as np

import sdebf_jax as sb
from benchmarks.polynomial import force_inference_powers
from sdebf_jax.inference.maximum import fit_model

STEPS, HORIZON = 100, 2.0
SIZES = (10, 60, 360)
NAMES = ("z1", "z2", "z3")
DRIFTS = {"linear": {0, 1}, "double-well": {1, 3}, "poly:2": {0, 1, 2}}  # with their powers of x
LINEAR = (0.5, -1.0)


class Scenario(NamedTuple):
    truth: sb.Truth
    correlation: float = 0.0  # of z1 and z2
    peer: bool = False  # StochasticForceInference takes part; it has no covariates


SCENARIOS = {
    "none": Scenario(sb.Truth("linear", LINEAR)),
    "superfluous": Scenario(sb.Truth("linear", LINEAR, {"z1": 0.5, "z2": -0.3})),
    "correlated": Scenario(sb.Truth("linear", LINEAR, {"z1": 0.5}), correlation=0.9),
    "wells": Scenario(sb.Truth("double-well", (0.3, -0.3)), peer=True),
}


def covariates(rng: np.random.Generator, n: int, correlation: float) -> np.ndarray:
    """(3, n, points): stationary Ornstein-Uhlenbeck paths with rate 1 and variance 1."""
    memory = math.exp(-HORIZON / STEPS)
    z = rng.standard_normal((STEPS + 1, len(NAMES), n))
    for step in range(STEPS):
        z[step + 1] = memory * z[step] + math.sqrt(1 - memory**2) * z[step + 1]
    z[:, 1] = correlation * z[:, 0] + math.sqrt(1 - correlation**2) * z[:, 1]
    return np.moveaxis(z, 0, -1)


def choices(panel: sb.Panel) -> dict[str, sb.Model]:
    """The model that each criterion puts first, among the same models on the same increments."""
    ranking = sb.select(panel, NAMES, list(DRIFTS), plain=True)
    prepared, models = ranking.prepared, [row.model for row in ranking.models]
    fits = [fit_model(prepared.summary(m.drift), prepared.subset(m)) for m in models]
    penalties = {
        "AIC": 1.0,
        "BIC, increments": math.log(prepared.increments.count) / 2,
        "BIC, individuals": math.log(len(panel)) / 2,
    }
    return {"sdebf": ranking.best} | {
        name: models[np.argmax([fit.log_likelihood - penalty * fit.parameters for fit in fits])]
        for name, penalty in penalties.items()
    }


def study(scenario: Scenario, replicates: int) -> dict[tuple[str, int], np.ndarray]:
    """For each criterion and n, how many replicates got the drift, the subset and both right."""
    truth, time = scenario.truth, np.linspace(0, HORIZON, STEPS + 1)
    acting = set(truth.xi) - {"intercept"}
    right: dict[tuple[str, int], np.ndarray] = collections.defaultdict(lambda: np.zeros(3))
    for seed in range(replicates):
        z = covariates(np.random.default_rng(seed), max(SIZES), scenario.correlation)
        given = dict(zip(NAMES, z, strict=True))
        design = sb.Design(STEPS, HORIZON, x0=sb.Uniform(-1, 1), covariates=given)
        states = sb.simulate(design, truth, max(SIZES), seed=seed).state.reshape(z.shape[1:])
        for n in SIZES:
            first = {name: values[:n] for name, values in given.items()}
            panel = sb.Panel.from_arrays(time, states[:n], covariates=first)
            for name, model in choices(panel).items():
                drift, subset = model.drift == truth.drift, set(model.covariates) == acting
                right[name, n] += drift, subset, drift and subset
            if scenario.peer and importlib.util.find_spec("SFI"):
                with warnings.catch_warnings(action="ignore"):
                    kept = force_inference_powers(states[:n], HORIZON / STEPS, 3)
                family = next((name for name, powers in DRIFTS.items() if kept <= powers), None)
                right["StochasticForceInference", n] += family == truth.drift.name, np.nan, np.nan
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "scenarios", nargs="*", help=f"any of {', '.join(SCENARIOS)} (default: all)"
    )
    parser.add_argument("--replicates", type=int, default=20)
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"unknown scenario {', '.join(sorted(unknown))}")
    for name in arguments.scenarios or SCENARIOS:
        right = study(SCENARIOS[name], arguments.replicates)
        print(f"\n{name}: drift / subset / both right, of {arguments.replicates}\n")
        print(f"| Criterion | {' | '.join(f'n = {n}' for n in SIZES)} |")
        print("|---" * (1 + len(SIZES)) + "|")
        for criterion in dict.fromkeys(criterion for criterion, _ in right):
            counts = (right[criterion, n] for n in SIZES)
            cells = (" / ".join(f"{c:.0f}" for c in row[np.isfinite(row)]) for row in counts)
            print(f"| {criterion} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
