"""Whether the default `select` is calibrated on panels that break the paper's assumptions.

Run `python -m scripts.calibration [NAME ...]` from the repository's root. It prints the tables of
docs/real_panels.md. A name is one of `untidy_panels.KINDS`, "power" or "prior".
"""

import argparse
import dataclasses
import itertools
import math
import zlib
from typing import NamedTuple

import numpy as np

import sdebf_jax as sb
from scripts.untidy_panels import EFFECTS, KINDS, Kind, Process
from sdebf_jax.mixed.described import Described

FOUND = 0.95  # an inclusion probability
DRAWS = 256  # for each evidence; the default takes ten times as many. Intervals have the default.
# The stated prior from which models are drawn.
EFFECT_SD, RATE, RATE_SD, CONSTANT_SD = 0.3, 1.0, 0.25, 0.5
BINS = (0, 0.15, 0.3, 0.6, 0.95, 1)


class Run(NamedTuple):
    """What `select` concludes from one panel."""

    idle: list[float]  # each idle covariate's inclusion probability
    real: list[float]
    holds: bool  # whether the interval holds the truth
    reverts: bool  # whether it is sure of a drift that depends on the state
    plain_idle: list[float]
    plain_holds: bool | None  # None where the plain model has no such quantity


def generator(name: str, number: int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(name.encode()), number])


def run(kind: Kind, rng: np.random.Generator) -> Run:
    """The interval is that of the most probable model that has the quantity."""
    panel, names, (drift, quantity, truth) = kind.panel(rng), kind.idle + kind.real, kind.truth
    ranking = sb.select(panel, names, draws=DRAWS, top=1)
    likely = [term for term, chance in ranking.term_inclusion.items() if chance > 0.5]
    likely += [f"shift:{name}" for name in kind.real]
    shifts = [term.removeprefix("shift:") for term in likely if term.startswith("shift:")]
    model = sb.Model(drift, [term for term in likely if term in names], shifts=shifts)
    estimate = Described(ranking.prepared, model).quantities[quantity]
    try:
        plain = sb.select(panel, names, plain=True)
        theirs = plain.quantities.get(quantity)
    except ValueError:  # too few readings for it
        plain = theirs = None
    return Run(
        [ranking.inclusion[name] for name in kind.idle],
        [ranking.inclusion[name] for name in kind.real],
        estimate.low <= truth <= estimate.high,
        ranking.drift_probability["constant"] < 1 - FOUND,
        [plain.inclusion[name] for name in kind.idle] if plain else [],
        theirs and theirs.low <= truth <= theirs.high,
    )


def kind_row(name: str, runs: int) -> str:
    kind = KINDS[name]
    found = [run(kind, generator(name, number)) for number in range(runs)]

    def passing(chances: list[list[float]]) -> str:
        columns = zip(*filter(None, chances), strict=True)
        return ", ".join(str(np.sum(np.array(column) > FOUND)) for column in columns)

    note = f"Found in {passing([one.real for one in found])}" if kind.real else ""
    if kind.truth[1:] == ("rate", 0.0):
        note = f"False mean reversion in {sum(one.reverts for one in found)}"
    plain = [one.plain_holds for one in found if one.plain_holds is not None]
    cells = [
        kind.title,
        ", ".join(kind.idle),
        passing([one.idle for one in found]),
        passing([one.plain_idle for one in found]),
        kind.truth[1],
        str(sum(one.holds for one in found)),
        str(sum(plain)) if plain else "",
        note,
    ]
    return f"| {' | '.join(cells)} |"


def power_row(name: str, runs: int) -> str:
    counts = np.zeros(2, int)
    for number in range(runs):
        panel = EFFECTS[name].panel(generator(f"power {name}", number))
        rankings = sb.select(panel, name, draws=DRAWS, top=1), sb.select(panel, name, plain=True)
        counts += [ranking.inclusion[name] > FOUND for ranking in rankings]
    return f"| {name} | {counts[0]} | {counts[1]} | {counts[0] / counts[1]:.2f} |"


def prior_run(rng: np.random.Generator) -> list[tuple[float, bool]]:
    """Each term's probability, and whether it is there, for a model drawn from the prior."""
    size = rng.integers(3)  # the default prior over models gives each size the same mass
    present = rng.permutation(np.arange(2) < size)
    response, shift = present * rng.normal(0, EFFECT_SD, 2)
    rate, constant = rng.normal(RATE, RATE_SD), rng.normal(0, CONSTANT_SD)
    base = Process(step=0.3, level_sd=0.5, log_sigma_sd=0.2, error=0.2)
    process = dataclasses.replace(
        base, response=(response, 0), shift=shift, b=lambda x: constant - rate * x
    )
    normal = sb.priors.normal
    prior = sb.priors.each(
        xi=normal(0, EFFECT_SD),
        beta=[normal(0, CONSTANT_SD), normal(-RATE, RATE_SD)],
        intercept=sb.priors.fixed(1),
    )
    ranking = sb.select(process.panel(rng), "z", "linear", prior=prior, draws=DRAWS)
    return list(zip(ranking.term_inclusion.values(), present, strict=True))


def prior_rows(runs: int) -> str:
    pairs = [pair for number in range(runs) for pair in prior_run(generator("prior", number))]
    chances, present = np.array(pairs).T
    rows = []
    for index, (low, high) in enumerate(itertools.pairwise(BINS)):
        inside = np.digitize(chances, BINS[1:-1]) == index
        mine = chances[inside]
        expected = f"{mine.sum():.1f} +- {math.sqrt(mine @ (1 - mine)):.1f}"
        rows.append(f"| {low} to {high} | {len(mine)} | {expected} | {present[inside].sum():.0f} |")
    return "\n".join(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*KINDS, "power", "prior"])
    parser.add_argument("--runs", type=int, default=100)
    arguments = parser.parse_args()
    for name in arguments.names:
        if name == "power":
            for effect in EFFECTS:
                print(power_row(effect, arguments.runs), flush=True)
        elif name == "prior":
            print(prior_rows(arguments.runs), flush=True)
        else:
            print(kind_row(name, arguments.runs), flush=True)


if __name__ == "__main__":
    main()
