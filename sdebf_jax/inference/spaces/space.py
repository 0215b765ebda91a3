"""A space of models that share a drift: optional terms, forced terms, and a prior over them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import betaln

from sdebf_jax.data.increments import Increments
from sdebf_jax.inference.prepared import masks
from sdebf_jax.inference.summary import Subsets
from sdebf_jax.kernels.interfaces import LogEvidence

MAX_TERMS = 100


class Term(NamedTuple):
    """A covariate in one role. A category's columns enter and leave together."""

    covariate: str
    shift: bool

    @classmethod
    def named(cls, name: str) -> "Term":
        """From "NAME" or "shift:NAME"."""
        return cls(name.removeprefix("shift:"), name.startswith("shift:"))

    def __str__(self) -> str:
        return f"shift:{self.covariate}" if self.shift else self.covariate


@dataclasses.dataclass(frozen=True)
class Space:
    """A model is a row of booleans, one for each optional term."""

    terms: tuple[Term, ...]
    forced: tuple[Term, ...]
    columns: np.ndarray  # (terms + 1, 2, p) bool: those of each term, then of the forced ones
    log_prior: np.ndarray  # (terms + 1,): of one model, by its number of optional terms
    free_origins: bool = False  # whether each shift brings a constant, as under the default prior

    @classmethod
    def of(
        cls, increments: Increments, terms: Sequence[Term], forced: Sequence[Term], model_prior: str
    ) -> "Space":
        groups = [*([term] for term in terms), forced]
        columns = np.array([masks(increments, *by_role(group)) for group in groups])
        return cls(tuple(terms), tuple(forced), columns, log_model_prior(model_prior, len(terms)))

    def __len__(self) -> int:
        return len(self.terms)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of coefficients of each optional term."""
        extra = np.sum(self.columns[:-1, 1] & self.free_origins, axis=1)
        return tuple((self.columns[:-1].sum(axis=(1, 2)) + extra).tolist())

    @property
    def largest(self) -> Subsets:
        """The columns of the model with every term."""
        return Subsets(*self.columns.max(axis=0))

    def subsets(self, models: np.ndarray) -> Subsets:
        """The columns of one model (terms,), or of several (count, terms)."""
        used = np.tensordot(models.astype(float), self.columns[:-1], 1) + self.columns[-1] > 0
        return Subsets(used[..., 0, :], used[..., 1, :])

    def models(self, numbers: np.ndarray) -> np.ndarray:
        """The models whose terms are the bits of `numbers`, the first term lowest."""
        return (numbers[:, None] >> np.arange(len(self)) & 1).astype(bool)

    def chosen(self, model: np.ndarray) -> list[Term]:
        return [*self.forced, *(term for term, on in zip(self.terms, model, strict=True) if on)]

    def prior_inclusion(self) -> float:
        """The prior probability of each optional term."""
        count = len(self)
        return sum(
            math.exp(self.log_prior[size]) * math.comb(count - 1, size - 1)
            for size in range(1, count + 1)
        )


class Survey(NamedTuple):
    """What is known of a space. Masses are prior times evidence, as logarithms."""

    models: np.ndarray  # (count, terms): those scored at full accuracy
    scores: LogEvidence  # (count,)
    log_total: float
    log_with: np.ndarray  # (terms,): the mass of the models that have each term
    log_without: np.ndarray
    log_neither: np.ndarray  # (terms,): of those without its covariate in either optional role
    method: str  # "exact", "enumeration" or "search"
    error: float = 0.0  # that screening adds to an inclusion probability
    total_error: float = 0.0  # and to log_total
    shared_error: float = 0.0  # the part of each score's error that all of them have

    @classmethod
    def of_every_model(
        cls,
        space: Space,
        log_evidence: np.ndarray,
        models: np.ndarray,
        scores: LogEvidence,
        method: str,
    ) -> "Survey":
        """Sum over every model, given their evidences in the order of `Space.models`."""
        numbers = np.arange(len(log_evidence), dtype=np.int32)
        # A model whose evidence could not be computed carries no mass, and is marked unreliable.
        mass = np.nan_to_num(log_evidence, nan=-np.inf, neginf=-np.inf)
        mass += space.log_prior[np.bitwise_count(numbers)]
        bits = 1 << np.arange(len(space), dtype=np.int32)
        with_term = np.array([log_sum(mass[numbers & bit != 0]) for bit in bits])
        without, neither = (
            np.array([log_sum(mass[numbers & bit == 0]) for bit in flags])
            for flags in (bits, bits | bits[partners(space.terms)])
        )
        return cls(models, scores, log_sum(mass), with_term, without, neither, method)


def log_sum(logs: np.ndarray) -> float:
    """log sum exp of a vector, which is -inf if the vector is empty."""
    top = np.max(logs, initial=-np.inf)
    return float(top + np.log(np.sum(np.exp(logs - top)))) if np.isfinite(top) else float(top)


def by_role(terms: Sequence[Term]) -> tuple[list[str], list[str]]:
    """The covariates that multiply the drift, and those that shift it."""
    return (
        [term.covariate for term in terms if not term.shift],
        [term.covariate for term in terms if term.shift],
    )


def partners(terms: Sequence[Term]) -> np.ndarray:
    """For each term, the term with its covariate in the other role, or else itself."""
    index = {term: j for j, term in enumerate(terms)}
    return np.array(
        [index.get(Term(name, not shift), j) for j, (name, shift) in enumerate(terms)], int
    )


def log_model_prior(text: str, count: int) -> np.ndarray:
    """The log prior mass of one model with 0, 1, ..., `count` of `count` optional terms."""
    name, _, arguments = str(text).strip().lower().replace("_", "-").partition(":")
    try:
        values = [float(value) for value in arguments.split(",")] if arguments else []
    except ValueError:
        values = [math.nan]
    sizes = np.arange(count + 1)
    match name, values:
        case "uniform", []:
            return log_model_prior("bernoulli:0.5", count)
        case "bernoulli", [chance] if 0 < chance < 1:
            return sizes * math.log(chance) + (count - sizes) * math.log1p(-chance)
        case "beta-binomial", []:
            return log_model_prior("beta-binomial:1,1", count)
        case "beta-binomial", [a, b] if 0 < a < math.inf and 0 < b < math.inf:
            return betaln(a + sizes, b + count - sizes) - betaln(a, b)
    raise ValueError(
        f"Unknown model prior {text!r}. Choose beta-binomial, beta-binomial:A,B, uniform, or "
        "bernoulli:P with 0 < P < 1."
    )
