"""A result in a few sentences: what acts, in which role, and by how much."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sdebf_jax.analysis.equation import PILOT
from sdebf_jax.data.columns import Categories
from sdebf_jax.data.increments import Increments
from sdebf_jax.inference.estimates import Estimate
from sdebf_jax.inference.fitted import Effect
from sdebf_jax.inference.probabilities import Probabilities
from sdebf_jax.model.model import Model
from sdebf_jax.wording import figures, find, listed

SURE, LIKELY, UNLIKELY = 0.95, 0.75, 0.25  # probabilities that a covariate acts
AGAINST = -1.0  # a term's log Bayes factor, below which it is the data that speak against it
ONE_ROLE = 0.9  # the share of a covariate's probability that settles its role
CLEAR = 0.25  # a spread is told if its interval starts above this share of its estimate
LOW_AND_HIGH = (0.1, 0.9)  # the quantiles of the state at which a curved drift is told
MOST_TOLD = 5  # covariates that get a sentence each
MOST_LEVELS = 3  # of a category, beside its first, that are told one by one
MOST_NAMED = 10  # in one list


class Telling(NamedTuple):
    """One fitted model, and the sentences that it gives. Intervals are of 95%."""

    increments: Increments
    model: Model
    quantities: Mapping[str, Estimate]
    effects: Sequence[Effect]
    drift_at: Callable[[np.ndarray], list[Estimate]]  # some states, and the covariates' means

    def alone(self) -> list[str]:
        """The summary of a model that was not compared with others."""
        columns = self.model.columns
        told = [f"{name}: {self.size(name)}." for name in columns[:MOST_TOLD]]
        told += [f"The tables have {_some(rest)}." for rest in [columns[MOST_TOLD:]] if rest]
        return [self.drift(), *told, *self.spreads()]

    def among(self, ranking: Probabilities) -> list[str]:
        """The summary of the ranking whose best model this is."""
        return [*_drifts(ranking), self.drift(), *self._covariates(ranking), *self.spreads()]

    @property
    def has_level(self) -> bool:
        """Whether the drift is linear, and surely returns to a level."""
        return "rate" in self.quantities and self.quantities["rate"].low > 0

    def drift(self) -> str:
        """How the state moves at the covariates' means."""
        panel, found = self.increments.panel, self.quantities
        state, unit = panel.state_name, panel.time_unit
        per = f"per {panel.clock.one_unit}"
        if "slope" in found:
            return f"{state} changes by {_told(found['slope'])} {per}, whatever its value."
        if "rate" not in found:
            return self._curve(state, per)
        rate = f"{_told(found['rate'])} {per}"
        if self.has_level:
            half_life = f"{_told(found['half_life'])} {unit or ''}".rstrip()
            return (
                f"{state} returns to a level of {_told(found['level'])} at a rate of {rate}, "
                f"which is a half-life of {half_life}."
            )
        if found["rate"].high < 0:
            return f"{state} runs away: its rate of return is {rate}, so it has no half-life."
        return (
            f"The data do not show that {state} returns to a level: the rate is {rate}, which may "
            "be zero. So they identify no level and no half-life."
        )

    def size(self, name: str) -> str:
        """What a covariate does in this model."""
        increments = self.increments
        columns = [increments.names[j] for j in increments.groups[name]]
        column = increments.panel.covariates[find(name, increments.panel.covariates)]
        if not isinstance(column, Categories):
            return f"one unit {self._changes(name)}"
        if len(columns) > MOST_LEVELS:
            return f"the tables compare its {len(columns) + 1} levels"
        first = column.levels[column.codes[increments.used].min()]
        told = "; ".join(f"{one} {self._changes(one)}" for one in columns)
        return f"against {name}={first}, {told}"

    def spreads(self) -> list[str]:
        """The differences between individuals, and the measurement error, that the data show."""
        found = self.quantities.items()
        shown = {name: one for name, one in found if CLEAR * one.value < one.low < one.high}
        if "rate" in self.quantities and not self.has_level:
            shown.pop("sd:level", None)
        words = {"sd:level": "log size" if self.model.drift.sized else "level"}
        words["sd:rate"] = next((n for n in ("rate", "slope") if n in self.quantities), "strength")
        words["sd:sigma"] = "log sigma"
        words |= {f"sd:shift:{name}": f"shift by {name}" for name in self.increments.names}
        differences = [
            f"{words.get(name, f'response to {name[3:]}')} (sd {figures(one.value)})"
            for name, one in shown.items()
            if name.startswith("sd:")
        ]
        told = [f"Individuals differ in {_some(differences)}."] if differences else []
        if "measurement_error" in shown:
            told.append(f"Readings have an error with sd {_told(shown['measurement_error'])}.")
        return told

    def _curve(self, state: str, per: str) -> str:
        """A drift with no quantities of its own is told by its values."""
        drift, sample = self.model.drift, self.increments.sample(PILOT).x
        if drift.polynomial and not drift.size:
            return f"{state} has no drift of its own."
        if drift.timed:
            return f"The drift of {state} changes with time, as the equation shows."
        states = [figures(x, float(sample.std())) for x in np.quantile(sample, LOW_AND_HIGH)]
        low, high = map(_told, self.drift_at(np.array(states, float)))
        if drift.polynomial and drift.size == 1:
            return f"{state} changes by {low} {per}, whatever its value."
        return (
            f"{state} changes by {low} {per} when it is low ({states[0]}), and by {high} when it "
            f"is high ({states[1]})."
        )

    def _changes(self, column: str) -> str:
        """In the rate, the level or the slope if the model has them, and else in the drift."""
        found = {
            noun: self.quantities[f"{noun}:{column}"]
            for noun in ("rate", "level", "slope")
            if f"{noun}:{column}" in self.quantities and (noun != "level" or self.has_level)
        }
        told = [_change(f"the {noun}", one) for noun, one in found.items()]
        for term, value, error in self.effects:
            one = Estimate.normal(value, error)
            if term == column and not found.keys() & {"rate", "slope"}:
                what = "the rate" if "rate" in self.quantities else "the drift's strength"
                told.insert(0, _change(what, Estimate(*(100 * end for end in one)), "%"))
            elif term == f"shift:{column}" and not found.keys() & {"level", "slope"}:
                told.append(_change("the drift", one))
        return " and ".join(told) or "changes nothing"

    def _covariates(self, ranking: Probabilities) -> list[str]:
        chances = dict(sorted(ranking.inclusion.items(), key=lambda item: -round(item[1], 3)))
        acting = [name for name, chance in chances.items() if chance >= LIKELY]
        factors = ranking.log_inclusion_bayes_factor
        against = [
            name
            for name, chance in chances.items()
            if chance <= UNLIKELY
            and all(factors.get(term, -math.inf) < AGAINST for term in (name, f"shift:{name}"))
        ]
        undecided = [name for name in chances if name not in acting + against]
        groups = {
            "Also likely to act: {}.": acting[MOST_TOLD:],
            "The data leave open the effect of {}.": undecided,
            "The data speak against an effect of {}.": against,
        }
        found = [self._acting(ranking, name) for name in acting[:MOST_TOLD]]
        for sentence, names in groups.items():
            named = [
                f"{name} ({'probability ' * (j == 0)}{_chance(chances[name])})"
                for j, name in enumerate(names)
            ]
            found += [sentence.format(_some(named))] if names else []
        return found

    def _acting(self, ranking: Probabilities, name: str) -> str:
        chance = ranking.inclusion[name]
        if any(term.covariate == name for term in ranking.settings.forced):
            text = f"{name} is included by request"
            return f"{text}: {self.size(name)}." if name in self.model.columns else f"{text}."
        text = f"{name} {'acts' if chance >= SURE else 'probably acts'}"
        text += f" (probability {_chance(chance)})"
        multiplier, shift = (ranking.term_inclusion.get(one, 0) for one in (name, f"shift:{name}"))
        settled = max(multiplier, shift) >= ONE_ROLE * chance
        if not settled:
            text += (
                f", but its role is uncertain: it may multiply the drift ({_chance(multiplier)}) "
                f"or add to it ({_chance(shift)})"
            )
        if name not in self.model.columns:
            return f"{text}. The best model lacks it."
        return f"{text}{':' if settled else '. In the best model,'} {self.size(name)}."


def _drifts(ranking: Probabilities) -> list[str]:
    """Whether there is a drift at all, and how sure its family is."""
    best, chances, found = ranking.models[0], dict(ranking.drift_probability), []
    if best.log_evidence < 0:
        odds = f"log Bayes factor {-best.log_evidence:.1f}"
        found.append(f"The data favour zero drift over the best model ({odds}).")
    own = chances.pop(name := best.model.drift.name)
    if chances:
        text = f"The best model's drift is {name} (probability {_chance(own)})"
        rival = max(chances, key=chances.__getitem__)
        doubt = f", but it may be {rival} ({_chance(chances[rival])})"
        found.append(f"{text}{doubt if own < SURE else ''}.")
    return found


def _change(what: str, change: Estimate, unit: str = "") -> str:
    """
    >>> _change("the rate", Estimate(-46, -58, -34), "%")
    'lowers the rate by 46% (34% to 58%)'
    """
    value, low, high = change
    if not math.isfinite(high - low):
        return f"changes {what} by an amount that the data do not identify"
    if high < 0:
        return f"lowers {what} by {_told(Estimate(-value, -high, -low), unit)}"
    return f"{'raises' if low > 0 else 'changes'} {what} by {_told(change, unit)}"


def _told(estimate: Estimate, unit: str = "") -> str:
    if math.isnan(estimate.low):
        return f"{figures(estimate.value)}{unit} (not identified)"
    value, low, high = (text + unit for text in estimate.figures())
    return f"{value} ({low} to {high})"


def _chance(probability: float) -> str:
    return (
        ">0.99" if probability > 0.99 else "<0.01" if probability < 0.01 else f"{probability:.2f}"
    )


def _some(names: Sequence[str]) -> str:
    rest = len(names) - MOST_NAMED
    return listed([*names[:MOST_NAMED], f"{rest} more"] if rest > 0 else names)
