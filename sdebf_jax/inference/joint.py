"""A model on its data as the estimators take it: a `Likelihood` and a `Prior`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sdebf_jax.inference import default_prior
from sdebf_jax.inference.layout import Layout, chosen_columns, rows_at, with_constant
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.kernels import table
from sdebf_jax.kernels.priors import Independent, Laws, UserLaw, centre_and_spread
from sdebf_jax.model import priors
from sdebf_jax.runtime import jax_key
from sdebf_jax.wording import find

PILOT_DRAWS = 2048  # that find the centre and spread of a user's law
PADDING = priors.fixed(0)


class Columns(NamedTuple):
    """The `chosen_columns` of some models, in each role."""

    multipliers: np.ndarray  # (..., m)
    shifts: np.ndarray  # (..., s)

    @classmethod
    def of(cls, subsets: Subsets, padded: bool = True) -> "Columns":
        return cls(*(chosen_columns(masks, padded) for masks in subsets))

    def take(self, index: Any) -> "Columns":
        return Columns(self.multipliers[index], self.shifts[index])

    def key(self, seed: int) -> jax.Array:
        """One model's randomness, which does not depend on what else is being scored."""
        used = [role[role > 0].tolist() for role in self]
        return jax_key(seed, *used[0], 0, *used[1])


class Joint(NamedTuple):
    """The joint law of data and coefficients. A batch has one leading axis on every array."""

    likelihood: Any
    prior: Any
    layout: Layout
    exists: np.ndarray  # False: the default prior is undefined on these data


def joint(
    summary: Summary,
    columns: Columns,
    prior: priors.Default | priors.Each,
    order: int = table.ORDER,
) -> Joint:
    """Put a model on its data.

    Args:
        summary: One data set, or one for each model of a batch.
        columns: The model's covariates. A batch needs a linear drift, and laws `all_normal`.
        prior: The prior as the user stated it.
        order: The moments of a non-linear drift's table to use.
    """
    multipliers, shifts = columns
    resolved: Any
    if default := isinstance(prior, priors.Default):
        layout, resolved, exists = default_prior.resolve(prior, summary, multipliers, shifts)
    else:
        layout, resolved = independent(prior, summary, with_constant(multipliers), shifts)
        exists = np.ones(multipliers.shape[:-1], bool)
    if summary.drift.linear:
        return Joint(layout.bilinear(summary), resolved, layout, exists)
    b = summary.curve.standard if default else summary.curve.b
    likelihood = dataclasses.replace(layout.tabulated(summary, b, order), unit_information=default)
    return Joint(likelihood, resolved, layout, exists)


def all_normal(
    summary: Summary, subsets: Subsets, prior: priors.Prior, beta: bool = True
) -> np.ndarray:
    """For each model, whether its prior is the default or has only normal and fixed laws.

    Without `beta`, the laws of the drift's own coefficients do not count.
    """
    if not isinstance(prior, priors.Each):
        return np.ones(subsets.multipliers.shape[:-1], bool)
    xi, shift, own = (  # whether each law is of another kind
        np.array([not (isinstance(law, priors.Marginal) and law.gaussian) for law in laws], bool)
        for laws in _laws(prior, summary).values()
    )
    covariates = subsets.multipliers @ xi[1:] | subsets.shifts @ shift[1:]
    return ~(covariates | xi[0] | (beta and own.any()))


def coefficient_names(summary: Summary) -> dict[str, list[str]]:
    """The names by which a prior knows the coefficients of each block."""
    columns = ["intercept", *summary.names]
    return {
        "xi": columns,
        "shift": [f"shift:{name}" for name in columns],
        "beta": [f"b{k}" for k in range(summary.drift.size)],
    }


def check_names(prior: priors.Prior, summaries: Sequence[Summary]) -> None:
    """Refuse a prior that names a coefficient which no model has."""
    if not (isinstance(prior, priors.Each) and prior.named):
        return
    blocks = [names for summary in summaries for names in coefficient_names(summary).values()]
    known = {part for names in blocks for name in names for part in (name, name.partition("=")[0])}
    for name, _ in prior.named:
        if name not in known:
            spelling = find(name, sorted(known), "coefficient")
            raise ValueError(f"The prior names {name!r}; write it {spelling!r}.")


def free_terms(summary: Summary, prior: priors.Prior) -> np.ndarray:
    """(size,) bool: the terms of the drift, less any of a linear one that the prior fixes at 0."""
    if not (isinstance(prior, priors.Each) and summary.drift.linear):
        return np.ones(summary.drift.size, bool)
    return np.array([law != PADDING for law in _laws(prior, summary)["beta"]], bool)


def _laws(prior: priors.Each, summary: Summary) -> dict[str, list[priors.Law]]:
    """The law of each of `coefficient_names`."""
    if not prior.named:
        q, k = 1 + len(summary.names), summary.drift.size
        return {"xi": [prior.xi] * q, "shift": [prior.shift] * q, "beta": [prior.beta] * k}
    blocks = coefficient_names(summary).items()
    return {block: [prior.law(name, block) for name in names] for block, names in blocks}


def independent(
    prior: priors.Each, summary: Summary, multipliers: np.ndarray, shifts: np.ndarray
) -> tuple[Layout, Independent]:
    """Laws on the coefficients of the columns as they are, for `multipliers` (..., M), (..., S)."""
    batch, q, terms = multipliers.shape[:-1], 1 + len(summary.names), free_terms(summary, prior)
    known = [*(law for laws in _laws(prior, summary).values() for law in laws), PADDING]
    own = 2 * q + terms.nonzero()[0] + np.zeros((*batch, 1), int)
    which = np.concatenate([multipliers, np.where(shifts > 0, q + shifts, -1), own], axis=-1)
    built_in = [law if isinstance(law, priors.Marginal) else PADDING for law in known]
    laws = Laws(*np.array([(law.mean, law.sd, law.low, law.high) for law in built_in]).T[:, which])

    users: dict[int, list[int]] = {}
    for position, index in enumerate(() if batch else which):
        if not isinstance(known[index], priors.Marginal):
            users.setdefault(id(known[index]), []).append(position)
    brought = tuple(_user_law(known[which[at[0]]], tuple(at)) for at in users.values())
    for user in brought:
        draws, at = np.asarray(user.sample(jax_key(0), PILOT_DRAWS)), list(user.positions)
        laws.mean[at], laws.sd[at] = centre_and_spread(draws)

    if not summary.drift.linear:
        basis, mixing = None, np.eye(len(terms))
    elif terms.all():
        basis, mixing = summary.span
    else:
        basis, mixing = np.linalg.qr(summary.basis.mixing[:, terms])
    raw = summary.loadings()
    return Layout(rows_at(raw, multipliers), rows_at(raw, shifts), basis), Independent(
        laws,
        mixing + np.zeros((*batch, 1, 1)),
        sizes=(multipliers.shape[-1], shifts.shape[-1]),
        bounded=tuple(np.flatnonzero(np.isfinite(laws.low) | np.isfinite(laws.high)).tolist()),
        users=brought,
        centred=not laws.mean.any(),
    )


def _user_law(law: Any, positions: tuple[int, ...]) -> UserLaw:
    with jax.numpy_rank_promotion("allow"):
        size = np.size(law.sample(jax_key(0), (1,)))
    if size not in (1, len(positions)):
        raise ValueError(
            f"The prior {type(law).__name__} draws {size} values, but it covers {len(positions)} "
            "coefficients in this model. Give a scalar law, or one of that size."
        )
    return UserLaw(law, positions, joint=size > 1)
