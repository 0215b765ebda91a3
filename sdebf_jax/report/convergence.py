"""A sweep's results and a model's limit, as text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sdebf_jax.report.tables import Section, TextTable

if TYPE_CHECKING:
    from sdebf_jax.studies.grid_result import GridSweep
    from sdebf_jax.studies.horizons import HorizonRates
    from sdebf_jax.studies.limit import Limit
    from sdebf_jax.studies.result import Sweep, Trajectories

_MOST_ROWS = 13  # of a table by n


def limit_sections(limit: Limit) -> list[Section]:
    """Delta and the closest coefficients."""
    rows = _closest(limit)
    title = (
        f"{limit.name}: delta = {_with_error(limit.delta, limit.delta_error)} nats per "
        f"individual, from {limit.paths:,} paths; d = {limit.dimension}"
    )
    sections: list[Section] = [TextTable(["coefficient", "closest"], rows, "<", title)]
    if limit.step_check:
        sections.append([f"Halving the time step moves delta by {_with_error(*limit.step_check)}."])
    return sections


def sweep_sections(result: Sweep) -> list[Section]:
    """The limits, the rates, the choices and the n needed, each beside what the theory says."""
    n = result.n
    heading = _heading([result], f"Replicates: {result.replicates:,}. n: {n[0]:,} to {n[-1]:,}.")
    sections: list[Section] = [[heading], _limits(result), _unreliable(result)]
    wrong = [model.limit for model in result.models if abs(model.delta) > 0]
    if rows := [[w.name, ", ".join(map(" = ".join, _closest(w)))] for w in wrong if w.dimension]:
        sections.append(TextTable(["model", "its coefficients tend to"], rows, "<<"))
    checks = [(model.name, model.limit.step_check) for model in result.models]
    if rows := [[name, _with_error(*check)] for name, check in checks if check]:
        sections.append(TextTable(["model", "change in delta at half the step"], rows, "<"))
    if len(n) > 1:
        rows = [row for model in result.models for row in _rate_rows(model)]
        headers = ["model", "rate", "measured", "theory", "from n"]
        sections.append(TextTable(headers, rows, "<<"))
    if len(result.rivals) > 1:
        sections += [_choices(result), _comparisons(result)]
    return sections + _estimators(result)


def grid_sections(result: GridSweep) -> list[Section]:
    """A row for each cell and model at its largest n, and any rates in T and in nT."""
    from sdebf_jax.studies.grid import label, text

    first, rows, doubts = result[0], [], []
    keys = [key for key in first.at if key != "n"]
    for cell in result.cells:
        choices, where = cell.choices(), [*(text(cell.at[key]) for key in keys), f"{cell.n[-1]:,}"]
        for model in cell.models:
            chances = choices[model.name], cell.power(model.name)
            row = [model.name, _with_error(model.delta, model.delta_error)]
            row += [_interval(np.array(chance)[:, -1], 2) for chance in chances]
            rows.append([*where, *row])
            where = [""] * len(where)
        doubts += [f"At {label(cell.at)}, {line}" for line in _unreliable(cell)[:-1]]
    sizes = f"Cells: {len(result.cells):,}. Replicates: {first.replicates:,}."
    heading = _heading(result.cells, sizes)
    headers = [*keys, "n", "model", "delta", "chosen", f"B_n > {first.bayes_factor:g} against all"]
    sections: list[Section] = [[heading], TextTable(headers, rows, "<" * len(keys) + "><"), doubts]
    for one in result.horizons:
        model = result[one.at | {"design.horizon": result.axes["design.horizon"][0]}][one.name]
        name = f"{one.name} at {label(one.at)}" if one.at else one.name
        sections.append(_horizon_rates(one, name, model.limit.dimension))
    return sections


def _heading(cells: Sequence[Sweep], sizes: str) -> str:
    """The first line: the sizes, the seed, and any accelerator that simulated some cells."""
    text = f"{sizes} Seed: {cells[0].seed}. Brackets hold 95% intervals; +/- is one standard error."
    for device, kernel in sorted({(cell.device, cell.kernel) for cell in cells}):
        if device not in ("", "cpu"):
            text += f" Simulated on {device}, by the {kernel} kernel."
    return text


def _horizon_rates(one: HorizonRates, name: str, dimension: int) -> TextTable:
    rate = "exponent of its distance (-0.5 if ergodic)"
    if not one.delta.any():
        rate = f"coefficient of the logarithm ({-dimension / 2 + 0:g} if ergodic)"
    growing = {f"T, at n = {n:,}": rates for n, rates in one.in_horizon.items()}
    rows = [
        [
            label,
            _interval(rates.limit),
            _interval(rates.exponent or rates.log_n_coefficient or (), 2),
            "" if rates.asymptotic else "short grid",
        ]
        for label, rates in (growing | {"nT": one.in_total}).items()
    ]
    delta = _with_error(one.delta_per_time, one.delta_per_time_error)
    title = f"{name}: delta per unit of time = {delta}"
    return TextTable(["growing", "limit of log I / (nT)", rate, ""], rows, "<>><", title)


def _unreliable(result: Sweep) -> list[str]:
    lines = []
    for model in result.models:
        if (doubtful := model.doubtful).any():
            usable = result.n[np.isfinite(model.trusted).any(axis=0)]
            share = f"{doubtful.sum():,} of {doubtful.size:,}"
            rest = f"the rest reach n = {usable[-1]:,}" if len(usable) else "no n has enough others"
            lines.append(f"{model.name}: {share} values are UNRELIABLE, and {rest}.")
    return lines and [*lines, "No rate, choice or n needed uses an unreliable value."]


def _limits(result: Sweep) -> TextTable:
    if len(result.n) == 1:
        known = [
            [m.name, m.limit.dimension, _with_error(m.delta, m.delta_error)] for m in result.models
        ]
        return TextTable(["model", "d", "delta"], known, "<", "One n gives no limit and no rate.")
    rows = [
        [
            model.name,
            model.limit.dimension,
            _interval(model.rates.limit),
            _with_error(-model.delta, model.delta_error),
            _interval(model.rates.discrepancy),
        ]
        for model in result.models
    ]
    return TextTable(["model", "d", "limit of log I_n / n", "-delta", "difference"], rows, "<")


def _rate_rows(model: Trajectories) -> list[list[str]]:
    rates, start = model.rates, f"{model.rates.fitted_from:,}"
    if rates.log_n_coefficient:
        theory = f"{'' if model.limit.regular else 'over '}{-model.limit.dimension / 2 + 0:g}"
        label = "coefficient of log n in log I_n"
        return [[model.name, label, _interval(rates.log_n_coefficient, 2), theory, start]]
    assert rates.exponent and rates.spread_exponent
    label = "exponent of |log I_n / n + delta|"
    return [
        [model.name, label, _interval(rates.exponent, 2), "-0.5", start],
        ["", "exponent of its spread", _interval(rates.spread_exponent, 2), "-0.5", ""],
    ]


def _choices(result: Sweep) -> TextTable:
    every, count = result.choices(), len(result.n)
    choices = {model.name: every[model.name] for model in result.rivals}
    shown = range(count - 1, -1, -math.ceil(count / _MOST_ROWS))[::-1]
    rows = [
        [f"{result.n[j]:,}"] + [_interval(np.array(chance)[:, j], 2) for chance in choices.values()]
        for j in shown
    ]
    return TextTable(["n", *choices], rows, title="Chance that each model has the highest evidence")


def _estimators(result: Sweep) -> list[Section]:
    rows, lines = [], []
    for name, one in result.estimators().items():
        for j, n in enumerate(result.n):
            errors = (one.actual_error[j], one.bias[j], one.stated_error[j])
            shown = [f"{error:.2g}" if math.isfinite(error) else "-" for error in errors]
            cost = f"{one.reliable_share[j]:.0%}", f"{one.seconds[j]:.2g}"
            rows.append(["" if j else name, "" if j else one.reference, f"{n:,}", *shown, *cost])
        if one.collapses_at:
            lines.append(
                f"{name} collapses at n = {one.collapses_at:,}: most values are then unreliable."
            )
    headers = [
        "model",
        "reference",
        "n",
        "actual error",
        "bias",
        "stated error",
        "reliable",
        "seconds",
    ]
    title = "Estimators: root mean square errors in nats, and the time for one evidence"
    return [TextTable(headers, rows, "<<", title), lines] if rows else []


def _comparisons(result: Sweep) -> TextTable:
    def count(n: float) -> str:
        if not math.isfinite(n):
            return "-" if math.isnan(n) else "never"
        return f"{float(f'{n:.3g}'):,.0f}" if n < 1e9 else f"{n:.1e}"

    rows = []
    for pair in result.comparisons():
        n, low, high = result.n_needed(pair.first, pair.second)
        needed = f"{count(n)} [{count(low)}, {count(high).replace('never', 'no bound')}]"
        note = "extrapolated" if result.n[-1] < n < math.inf else ""
        note = "or fewer" if n <= result.n[0] else note
        theory = _with_error(pair.delta_difference, pair.delta_difference_error)
        rows.append([pair.second, _interval(pair.limit), theory, needed, note])
    needed = f"n for B_n > {result.bayes_factor:g}, {100 * result.probability:g}% of the time"
    headers = ["against", "limit of log B_n / n", "difference in delta", needed, ""]
    title = f"Bayes factors of the best model, {result.best.name}"
    return TextTable(headers, rows, "<>>><", title)


def _closest(limit: Limit) -> list[tuple[str, str]]:
    """Each coefficient's name, and its value with its error."""
    xi, shifts, beta, allowances = limit.closest
    names = [*xi, *(f"shift:{name}" for name in shifts), *(f"b{k}" for k in range(len(beta)))]
    values, errors = (
        [*part.xi.values(), *part.shifts.values(), *part.beta, *part.allowances.values()]
        for part in (limit.closest, limit.closest_error)
    )
    return list(zip([*names, *allowances], map(_with_error, values, errors), strict=True))


def _decimals(value: float, error: float) -> int:
    """Enough to show two digits of the error, but no more than five of the value."""
    least = max(error if math.isfinite(error) else abs(value) * 1e-3, abs(value) * 1e-4, 1e-8)
    return max(1 - math.floor(math.log10(least)), 0)


def _fixed(value: float, decimals: int) -> str:
    return f"{value:z.{decimals}f}" if math.isfinite(value) else "-"


def _with_error(value: float, error: float) -> str:
    if math.isnan(value):
        return "-"
    if error < 1e-9 * max(abs(value), 1e-3):
        return f"{round(value, 12):z.6g}"
    decimals = _decimals(value, error)
    return f"{_fixed(value, decimals)} +/- {_fixed(error, decimals)}"


def _interval(estimate: Sequence[float] | np.ndarray, decimals: int | None = None) -> str:
    value, low, high = estimate
    if not math.isfinite(value):
        return "-"
    decimals = decimals or _decimals(value, (high - low) / 2)
    ends = f" [{_fixed(low, decimals)}, {_fixed(high, decimals)}]" if math.isfinite(low) else ""
    return _fixed(value, decimals) + ends
