"""Pairs of a data set and a model, laid out in arrays of one shape so that they share kernels.

A problem's inner block has a slot for the intercept, then its multipliers, then its shifts. Models
with fewer terms leave slots empty. The outer block holds the drift's own coefficients.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.kernels.statistics import Statistics
from sdebf_jax.model import priors
from sdebf_jax.model.bases import Basis
from sdebf_jax.wording import find

STANDARD = priors.normal()
FIXED_SD = 1e-7
COLLINEAR = 1e-11  # least eigenvalue of a correlation matrix that still counts as independent


class Laws(NamedTuple):
    """`priors.Marginal`s, one for each coefficient along the last axis."""

    mean: np.ndarray
    sd: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def widths(self) -> np.ndarray:
        """The sds, with one too small to matter standing for a fixed coefficient."""
        return np.maximum(self.sd, FIXED_SD * np.abs(self.mean))


@dataclasses.dataclass(frozen=True)
class Problems:
    """Evidence problems that share a drift and a prior."""

    summary: Summary
    prior: priors.Default | priors.Each
    data: np.ndarray  # (problems,): which data set
    slots: np.ndarray  # (problems, T): the column of (1, g) in each inner slot, or -1
    shifts: int  # the last slots, which add to the drift

    @classmethod
    def cross(
        cls, summary: Summary, subsets: Subsets, prior: priors.Default | priors.Each
    ) -> "Problems":
        """Every data set with every model, models varying fastest."""
        multipliers, shifts = (_pack(masks) for masks in subsets)
        origins = np.append(summary.remote, False)[np.where(shifts > 0, shifts - 1, -1)]
        if isinstance(prior, priors.Default) and origins.any():  # each takes a slot for a constant
            shifts = np.stack([shifts, origins - 1], axis=2).reshape(len(shifts), -1)
        slots = np.hstack([np.zeros((len(shifts), 1), int), multipliers, shifts])
        data = np.repeat(np.arange(len(summary)), len(slots))
        return cls(summary, prior, data, np.tile(slots, (len(summary), 1)), shifts.shape[1])

    def __len__(self) -> int:
        return len(self.data)

    def take(self, index: np.ndarray | list[int] | slice) -> "Problems":
        return dataclasses.replace(self, data=self.data[index], slots=self.slots[index])

    @property
    def default(self) -> bool:
        return isinstance(self.prior, priors.Default)

    @property
    def multipliers(self) -> int:
        """The number of slots, the intercept's included, that multiply the drift."""
        return self.slots.shape[1] - self.shifts

    def columns(self) -> np.ndarray:
        """(problems, T, q): each slot's regressor, in the columns of the statistics."""
        if not isinstance(self.prior, priors.Default):
            rows = self.summary.loadings()
            return np.vstack([rows, np.zeros(len(rows))])[self.slots]
        sizes = np.append(1.0, np.full(len(self.summary.names), self.prior.effect_scale))
        roles = np.zeros((2, len(sizes) + 1, len(sizes)))
        roles[0, :-1] = np.diag(sizes)
        if self.shifts:
            roles[1, :-1] = sizes[:, None] * self.summary.shift_loadings()
        return roles[(np.arange(self.slots.shape[1]) >= self.multipliers).astype(int), self.slots]

    @functools.cached_property
    def laws(self) -> tuple[np.ndarray, list[priors.Law]]:
        """The distinct laws, and (problems, T + size) which of them each coefficient has.

        Law 0 is N(0, 1), which empty slots take. The default prior is built from it alone.
        """
        prior, size = self.prior, self.summary.drift.size
        if isinstance(prior, priors.Default):
            return np.zeros((len(self), self.slots.shape[1] + size), int), [STANDARD]
        known: dict[int, priors.Law] = {id(STANDARD): STANDARD}

        def numbered(names: list[str], block: str) -> np.ndarray:
            found = [prior.law(name, block) for name in names]
            known.update((id(law), law) for law in found)
            return np.array([*(list(known).index(id(law)) for law in found), 0])

        blocks = coefficient_names(self.summary)
        xi, shift, beta = (numbered(names, block) for block, names in blocks.items())
        inner = [xi[self.slots[:, : self.multipliers]], shift[self.slots[:, self.multipliers :]]]
        return np.hstack([*inner, np.tile(beta[:-1], (len(self), 1))]), list(known.values())

    def gaussian(self, inner_only: bool = False) -> np.ndarray:
        """For each problem, whether its laws are all normal or fixed, or its prior the default."""
        index, known = self.laws
        normal = np.array([isinstance(law, priors.Marginal) and law.gaussian for law in known])
        return normal[index[:, : self.slots.shape[1]] if inner_only else index].all(axis=1)

    def marginals(self) -> Laws:
        """(problems, T + size) parameters of the laws; a user's own object stands as N(0, 1)."""
        index, known = self.laws
        built_in = [law if isinstance(law, priors.Marginal) else known[0] for law in known]
        table = np.array([[getattr(law, field) for law in built_in] for field in Laws._fields])
        return Laws(*table[:, index])

    def statistics(self) -> Statistics:
        """A basis drift's statistics for each problem."""
        u, V = self.summary.statistics[:2]
        return Statistics(u[self.data], V[self.data])

    def typical_size(self) -> np.ndarray:
        """The default prior's scale: a drift worth one unit of information for each individual."""
        assert isinstance(self.prior, priors.Default)
        return self.prior.scale * np.sqrt(self.summary.individuals[self.data])

    def shift_unit(self) -> np.ndarray:
        """The constant drift that is worth one unit of information in all."""
        placed, V = self.summary.placed, np.asarray(self.summary.statistics.V)
        if isinstance(placed, Basis):
            return (V[self.data, 0, :, 0] @ placed.constant @ placed.constant) ** -0.5
        return V[self.data, :, 0, 0, 0].sum(axis=1) ** -0.5

    def outer_map(self) -> np.ndarray:
        """(problems, k, size): from a basis drift's outer block to the coefficients of psi.

        Under the default prior the outer block is whitened by the model without covariates.
        """
        placed = self.summary.placed
        assert isinstance(placed, Basis)
        k, size = placed.mixing.shape
        if not self.default:
            return np.broadcast_to(placed.mixing, (len(self), k, size))
        span = np.eye(k) if size == k else np.linalg.qr(placed.mixing)[0]
        information = span.T @ np.asarray(self.summary.statistics.V)[self.data, 0, :, 0] @ span
        scale = np.sqrt(np.maximum(np.diagonal(information, 0, 1, 2), 1e-300))
        values, vectors = np.linalg.eigh(information / scale[:, None] / scale[:, :, None])
        if not (
            np.all(values > COLLINEAR)
            and np.all(scale > 1e-7 * scale.max(axis=1, initial=0)[:, None])
        ):
            raise ValueError(
                f"The terms of the drift {self.summary.drift.name!r} are collinear on these "
                "states, so the default prior is undefined. Use fewer terms, or poly:K for powers."
            )
        return span @ (vectors / scale[:, :, None] / np.sqrt(values)[:, None])

    def rounding(self, log_evidence: np.ndarray) -> np.ndarray:
        """The error of float64 arithmetic, which grows when raw columns lie far from zero."""
        offset = np.append(0.0, self.summary.centre / self.summary.scale) * (not self.default)
        worst = np.max(offset[np.maximum(self.slots, 0)] ** 2, axis=1)
        return np.finfo(float).eps * 64 * (1 + worst) * np.abs(log_evidence)


def coefficient_names(summary: Summary) -> dict[str, list[str]]:
    """The names by which a prior knows the coefficients of each block."""
    columns = ["intercept", *summary.names]
    return {
        "xi": columns,
        "shift": [f"shift:{name}" for name in columns],
        "beta": [f"b{k}" for k in range(summary.drift.size)],
    }


def check_names(prior: priors.Prior, summaries: list[Summary]) -> None:
    """Refuse a prior that names a coefficient which no model has."""
    blocks = [names for summary in summaries for names in coefficient_names(summary).values()]
    known = {part for names in blocks for name in names for part in (name, name.partition("=")[0])}
    for name, _ in prior.named if isinstance(prior, priors.Each) else ():
        if name not in known:
            spelling = find(name, sorted(known), "coefficient")
            raise ValueError(f"The prior names {name!r}; write it {spelling!r}.")


def _pack(masks: np.ndarray) -> np.ndarray:
    """The columns of (1, g) that each row of `masks` uses, padded with -1."""
    width = int(masks.sum(axis=1).max(initial=0))
    if width > 7 or (width and masks.shape[1] > 10):  # few widths, so few compilations
        width = min(max(width | 3, 7), masks.shape[1])
    order = np.argsort(~masks, axis=1, kind="stable")[:, :width]
    return np.where(np.take_along_axis(masks, order, axis=1), order + 1, -1)
