"""What a sweep has computed so far, and the layout of its `state.npz` in format 1.

An array is stored as "SECTION/POSITION". The tables here fix both parts, so no name or order of
fields elsewhere does. Stored folders depend on them: a change needs a new format version.
"""

import dataclasses
import functools
import io
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sdebf_jax.inference.estimators import methods, results
from sdebf_jax.kernels.interfaces import Estimator, LogEvidence, Method, Status
from sdebf_jax.kernels.spans import Sums
from sdebf_jax.kernels.statistics import Statistics
from sdebf_jax.kernels.table import Grid, Table
from sdebf_jax.model.bases import Basis, Curve
from sdebf_jax.studies.candidates import Candidates
from sdebf_jax.studies.ledger import Ledger
from sdebf_jax.studies.simulator import KINDS

# The stored order of each type's fields. A function is stored as the arrays bound to it.
FIELDS: dict[type, tuple[str, ...]] = {
    Basis: ("psi", "mixing", "constant"),
    Curve: ("b", "standard", "origin", "grid"),
    Grid: ("centre", "scale", "edges"),
    Ledger: ("key", "rows"),
    Sums: ("statistics", "log_likelihood", "exploded", "first_exploded", "reflections"),
    Statistics: ("u", "V"),
    Table: ("u", "V", "outside"),
}
METHOD_KEYS: dict[type, str] = {
    methods.Auto: "Auto(draws={0.draws!r}, tolerance={0.tolerance!r})",
    methods.Importance: "Importance(draws={0.draws!r}, tolerance={0.tolerance!r})",
    methods.PriorDraws: "PriorDraws(draws={0.draws!r})",
    methods.Quadrature: "Quadrature()",
    methods.SMC: "SMC(draws={0.draws!r})",
}
# An evidence's label is its estimator's, or `_EXPLODED`, or `FAILED` and the reason.
_ESTIMATORS = {
    Estimator.NONE: "none",
    Estimator.EXACT: "exact",
    Estimator.QUADRATURE: "quadrature",
    Estimator.IMPORTANCE: "importance",
    Estimator.SMC: "smc",
    Estimator.PRIOR: "prior",
    Estimator.APPROXIMATION: "approximation",
}
_EXPLODED, FAILED = "exploded", "failed: "
_FRAME, _SCORES = "frame", "scores of models {} by {}"
_CLOSEST = "closest "  # only a study of models with allowances has such sections
_SCORING = re.compile(_SCORES.format(r"(\[\d+(?:, \d+)*\])", "(.*)"), re.DOTALL)

_FAILURES = (Status.UNDEFINED_DRIFT, Status.COLLINEAR_DRIFT, Status.REFUSED)


class Scoring(NamedTuple):
    """Some models that are scored together, and by what."""

    models: tuple[int, ...]  # positions among the candidates
    method: str  # from `method_key`


def method_key(method: Method) -> str:
    """The name under which a method's evidences are kept. A user's own goes by its repr."""
    return METHOD_KEYS.get(type(method), "{0!r}").format(method)


@dataclasses.dataclass
class Checkpoint:
    """Sums and evidences by replicate and n.

    Attributes:
        candidates: With the bases and scalings in which the sums hold.
        sums: Ledgers of `Sums`, for each of `simulator.KINDS` that has been run.
        evidences: Ledgers of `LogEvidence` (data sets, models).
        refusals: The reason behind each ledger's `Status.REFUSED`.
        closest: The text of a `Closest` for each model with allowances, by `limit.sample_key`.
    """

    candidates: Candidates
    sums: dict[str, Ledger] = dataclasses.field(default_factory=dict)
    evidences: dict[Scoring, Ledger] = dataclasses.field(default_factory=dict)
    refusals: dict[Scoring, str] = dataclasses.field(default_factory=dict)
    closest: dict[str, str] = dataclasses.field(default_factory=dict)

    def scorings(self, method: Method) -> list[Scoring]:
        """The names of the ledgers of all the models' evidences, by their own method or this."""
        groups, own = self.candidates.groups(), self.candidates.method
        return [Scoring(group, method_key(own(group[0], method))) for group in groups]

    def scored(self, method: Method) -> np.ndarray:
        """The keys of the data sets on which this method has scored every model."""
        held = (self.evidences[scoring].key for scoring in self.scorings(method))
        return functools.reduce(np.intersect1d, held)

    def _reason(self, scoring: Scoring, status: int) -> str:
        """Why evidences whose status is one of `_FAILURES` could not be computed."""
        drift = self.candidates.models[scoring.models[0]].drift.name
        return results.failure(status, drift) or self.refusals.get(scoring, "")

    def labels(self, scoring: Scoring, found: LogEvidence) -> np.ndarray:
        """How each evidence was computed, or why it was not: the text that is stored and shown."""
        text = np.empty(found.status.shape, object)
        for estimator, label in _ESTIMATORS.items():
            text[found.estimator == estimator] = label
        for status in _FAILURES:
            text[found.status == status] = FAILED + self._reason(scoring, status)
        text[found.status == Status.EXPLODED] = _EXPLODED
        return text

    def to_bytes(self) -> bytes:
        """The content of `state.npz`."""
        sections: dict[str, Any] = {_FRAME: _frame(self.candidates), **self.sums}
        for scoring, (key, found) in self.evidences.items():
            labels = np.char.encode(self.labels(scoring, found).astype(str), "utf-8")
            name = _SCORES.format(list(scoring.models), scoring.method)
            sections[name] = key, found.value, found.error, found.reliable, labels, found.ess
        sections |= {_CLOSEST + key: np.array([t.encode()]) for key, t in self.closest.items()}
        arrays: dict[str, Any] = {
            f"{name}/{position}": array
            for name, section in sections.items()
            for position, array in enumerate(_flattened(section))
        }
        np.savez(content := io.BytesIO(), **arrays)
        return content.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes, candidates: Candidates) -> "Checkpoint":
        """A stored checkpoint of these candidates, whose own bases and scalings it replaces.

        Raises:
            ValueError: If its arrays are not laid out as this study's.
        """
        sections = _sections(content)
        stored, expected = sections.pop(_FRAME, []), _frame(candidates)
        if list(map(np.shape, stored)) != list(map(np.shape, _flattened(expected))):
            raise ValueError("The checkpoint has other drifts or covariates.")
        placed, centre, scale = _rebuilt(expected, stored)
        checkpoint = cls(dataclasses.replace(candidates, placed=placed, centre=centre, scale=scale))
        statistics = tuple(_blank(Statistics if isinstance(d, Basis) else Table) for d in placed)
        sums = _blank(Ledger)._replace(rows=_blank(Sums)._replace(statistics=statistics))
        for name, arrays in sections.items():
            if np.ndim(arrays[0]) != 1 or len({np.shape(array)[:1] for array in arrays}) > 1:
                raise ValueError(f"The checkpoint's {name!r} is not a ledger.")
            if name in KINDS:
                checkpoint.sums[name] = _rebuilt(sums, arrays)
            elif name.startswith(_CLOSEST):
                checkpoint.closest[name.removeprefix(_CLOSEST)] = bytes(arrays[0][0]).decode()
            elif match := _SCORING.fullmatch(name):
                checkpoint._read_evidences(Scoring(tuple(json.loads(match[1])), match[2]), arrays)
            else:
                raise ValueError(f"The checkpoint's {name!r} is no part of a sweep.")
        return checkpoint

    def _read_evidences(self, scoring: Scoring, arrays: Sequence[np.ndarray]) -> None:
        """Add a stored section. Format 1 has no statuses, so unreliable counts as inaccurate."""
        if max(scoring.models) >= len(self.candidates.models):
            raise ValueError("The checkpoint has other models.")
        key, value, error, reliable, labels, ess = arrays
        status = np.where(reliable, Status.OK, Status.INACCURATE)
        found = results.estimate(value, error, ess, status, Estimator.NONE)
        estimators = {label: estimator for estimator, label in _ESTIMATORS.items()}
        statuses = {FAILED + self._reason(scoring, status): status for status in _FAILURES}
        statuses[_EXPLODED] = Status.EXPLODED
        for label in np.unique(labels.astype(bytes)):
            where, text = labels == label, label.decode()
            if text in estimators:
                found.estimator[where] = estimators[text]
            elif text in statuses:
                found.status[where] = statuses[text]
            else:
                found.status[where] = Status.REFUSED
                self.refusals[scoring] = text.removeprefix(FAILED)
        self.evidences[scoring] = Ledger(key, found)


def stored_values(content: bytes) -> list[Ledger]:
    """For each model that has any, ((log I_n, error, reliable, label), exploded paths).

    This needs no knowledge of the models. Of several methods, that with the most values is read.
    """
    sections, found = _sections(content), {}
    for name, (key, *columns) in sorted(sections.items(), key=lambda item: np.size(item[1][0])):
        if match := _SCORING.fullmatch(name):
            data = dict(zip(FIELDS[Sums][::-1], sections["data"][::-1], strict=False))
            sums = Ledger(sections["data"][0], (data["log_likelihood"], data["exploded"]))
            log_truth, exploded = sums.get(key)
            for j, model in enumerate(json.loads(match[1])):
                value, error, reliable, labels, _ = (column[:, j] for column in columns)
                with np.errstate(invalid="ignore"):
                    values = value - log_truth, error, reliable, np.char.decode(labels, "utf-8")
                found[model] = Ledger(key, (values, exploded))
    return [found[model] for model in sorted(found)]


def _frame(candidates: Candidates) -> tuple[Any, ...]:
    return candidates.placed, candidates.centre, candidates.scale


def _sections(content: bytes) -> dict[str, list[np.ndarray]]:
    """Each section's arrays, in the order of their positions."""
    found: dict[str, dict[int, np.ndarray]] = {}
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        for label, array in arrays.items():
            name, _, position = label.rpartition("/")
            found.setdefault(name, {})[int(position)] = array
    return {name: [section[i] for i in sorted(section)] for name, section in found.items()}


def _flattened(value: Any) -> list[Any]:
    """The arrays of `value`, in their stored order."""
    if type(value) in FIELDS:
        value = tuple(getattr(value, field) for field in FIELDS[type(value)])
    if type(value) is tuple:
        return [array for part in value for array in _flattened(part)]
    return jax.tree.leaves(value)


def _rebuilt(like: Any, arrays: Sequence[np.ndarray]) -> Any:
    """The inverse of `_flattened`, for a value with the structure of `like`."""
    if len(arrays) != len(_flattened(like)):
        raise ValueError("The checkpoint has other drifts.")

    def build(part: Any, rest: Iterator[np.ndarray]) -> Any:
        if fields := FIELDS.get(type(part)):
            return type(part)(**{field: build(getattr(part, field), rest) for field in fields})
        if type(part) is tuple:
            return tuple(build(item, rest) for item in part)
        return jax.tree.map(lambda _: next(rest), part)

    return build(like, iter(arrays))


def _blank(kind: type) -> Any:
    return kind(**dict.fromkeys(FIELDS[kind], 0))
