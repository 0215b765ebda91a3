"""A fitted model as an equation in the data's own names and units.

    d X = [multiplier b(X) + shift] dt + sigma dW

Covariates are measured from their means, where the multiplier is 1. So a few digits suffice,
however far a column lies from zero.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from sdebf_jax.inference.estimates import Estimate
from sdebf_jax.inference.prepared import Comparable
from sdebf_jax.model.drifts import Drift
from sdebf_jax.wording import figures, printable

PILOT = 4096  # increments from which each column's spread is taken
FAR = 3.0  # standard deviations from zero, beyond which a polynomial is written about the mean
ROUNDING = 1e-9  # a sum with less than this share of its parts is zero


class DriftPoint(NamedTuple):
    """One point of a model's drift."""

    drift: Drift
    values: Mapping[str, float]  # as in `Fit.estimates`
    means: np.ndarray  # (p,): of the covariates' columns
    origin: float = 0.0  # the state from which a formula measures x


@np.errstate(all="ignore")
def equation(data: Comparable, point: DriftPoint, quantities: Mapping[str, Estimate]) -> str:
    """The population's equation, and then a line for each word that it uses."""
    sample, drift, values = data.increments.sample(PILOT), point.drift, point.values
    state, columns = _symbol(data.increments.panel.state_name), _columns(data)
    centred = [
        _from(column, mean, float(line.std()))
        for column, mean, line in zip(columns, point.means, sample.g, strict=True)
    ]

    def per_unit(prefix: str, found: Mapping[str, float]) -> np.ndarray:
        return np.array([found.get(prefix + name, 0.0) for name in data.increments.names])

    xi, shifts = per_unit("xi:", values), per_unit("shift:", values)
    size = values["xi:intercept"] + xi @ point.means  # the raw multiplier at the means
    parts = np.append(shifts * point.means, values.get("shift:intercept", 0.0))
    constant = parts.sum() if abs(parts.sum()) > ROUNDING * np.abs(parts).sum() else 0.0
    beta = np.array([values[f"b{k}"] for k in range(drift.size)])
    if drift.polynomial and drift.size and not xi.any():  # b can hold the constant
        beta[0], constant = beta[0] + constant / size, 0.0

    rate, spread = quantities.get("rate"), float(sample.x.std())
    lines, factor = [], "" if drift.linear or math.isclose(size, 1) else f"{figures(size)} "
    beta = beta * size if drift.linear else beta
    if rate is not None and rate.low > 0:
        level = quantities["level"].value - constant / rate.value
        factor, b = f"{figures(rate.value)} ", f"{figures(level, spread)} - {state}"
    elif drift.polynomial:
        centre = float(figures(sample.x.mean(), spread)) * (abs(sample.x.mean()) > FAR * spread)
        about = Polynomial(beta if drift.size else [0.0])(Polynomial([centre, 1])).coef
        x = _from(state, centre, spread)
        powers = ["", x, *(f"{x}^{k}" for k in range(2, len(about)))]
        b = _sum(zip(about, powers, strict=False))
    elif drift.formula is not None:
        b = _filled(drift.formula, beta, _from(state, point.origin, spread / 10))
    else:
        b = f"b({state}, t)" if drift.timed else f"b({state})"
        listed = ", ".join(figures(value) for value in beta)
        lines.append(
            f"b = {printable(drift.name)}" + f", with coefficients {listed}" * bool(listed)
        )
    if xi.any():
        factor = f"multiplier * {factor}"
        lines.append("multiplier = " + _sum([(1, ""), *zip(xi / size, centred, strict=True)]))
    terms = [] if b == "0" else [f"{factor}({b})" if factor else b]
    if shifts.any() or constant:
        terms.append("shift")
        lines.append("shift = " + _sum([(constant, ""), *zip(shifts, centred, strict=True)]))

    estimates = {name: one.value for name, one in quantities.items()}
    sigma = _sigma(data, estimates, state)
    if (on_sigma := per_unit("sigma:", estimates)).any():
        sigma += f" exp({_sum(zip(on_sigma, centred, strict=True))})"
    if error := estimates.get("measurement_error"):
        lines.append(f"reading = {state} + an error with sd {figures(error)}")
    moves = " + ".join(terms)
    if len(terms) > 1 or (not factor and " " in moves):
        moves = f"[{moves}]"
    moves += " dt + " if terms else ""
    return "\n".join([f"d {state} = {moves}{sigma} dW", *lines])


def _sigma(data: Comparable, estimates: Mapping[str, float], state: str) -> str:
    scale = figures(estimates["sigma"]) if "sigma" in estimates else "sigma"
    if data.noise.family == "function":
        return f"{scale} f({state})"
    power = figures(estimates.get("power", data.noise.power))
    return {"0": scale, "1": f"{scale} {state}"}.get(power, f"{scale} {state}^{power}")


def _columns(data: Comparable) -> list[str]:
    """Each column's symbol, inside its transform if it has one."""
    found = []
    for name in data.increments.names:
        own = getattr(data.transforms.get(name), "__name__", "")
        function = own if own.isidentifier() else "g"
        found.append(f"{function}({_symbol(name)})" if name in data.transforms else _symbol(name))
    return found


def _symbol(name: str) -> str:
    """A user's name, quoted if it could be read as part of the equation."""
    ours = ("multiplier", "shift", "reading", "t", "dt", "dW")
    return name if name.isidentifier() and name not in ours else repr(name)


def _from(symbol: str, origin: float, spread: float) -> str:
    """symbol - origin, in the digits that a column with this spread needs."""
    if not abs(origin) > ROUNDING * spread:
        return symbol
    return f"({symbol} {'-' if origin > 0 else '+'} {figures(abs(origin), spread)})"


def _sum(terms: Iterable[tuple[float, str]]) -> str:
    """Each coefficient times its symbol, less those that are zero.

    >>> _sum([(-1.5, ""), (0, "x"), (-2 / 3, "y")])
    '-1.5 - 0.667 y'
    """
    text = " ".join(
        f"{'-' if value < 0 else '+'} {figures(abs(value))} {symbol}".rstrip()
        for value, symbol in terms
        if value
    )
    return text[0].strip("+") + text[2:] if text else "0"


def _filled(formula: str, beta: np.ndarray, x: str) -> str:
    """A formula with its coefficients and its state put in.

    >>> _filled("tanh(b0 + b1*x) + b1**2", np.array([0.5, -2]), "gap")
    'tanh(0.5 - 2*gap) + (-2)**2'
    """

    def number(match: re.Match[str]) -> str:
        value = beta[int(match[1])]
        return f"({value:.4g})" if value < 0 else f"{value:.4g}"

    text = re.sub(r"\bb(\d+)\b", number, " ".join(formula.split()))
    negative = r"\(-([\d.]+(?:e[+-]\d+)?)\)(?! ?(\*\*|\^))"  # and not raised to a power
    for before, after in ((r"\+ ", "- "), ("- ", "+ "), (r"(?:^|(?<=\())", "-")):
        text = re.sub(before + negative, after + r"\1", text)
    return re.sub(r"\bx\b", lambda _: x, text)
