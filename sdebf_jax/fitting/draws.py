"""Posterior draws of one model's drift, for any drift and prior."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from sdebf_jax.inference.estimators import methods, results
from sdebf_jax.inference.estimators.results import Sample
from sdebf_jax.inference.joint import Columns
from sdebf_jax.inference.origins import Origin, constant_weights, shift_origin
from sdebf_jax.inference.prepared import Prepared
from sdebf_jax.inference.scoring import sample_model
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.model import families
from sdebf_jax.model.model import Model
from sdebf_jax.runtime import generator, in_batches

TOLERANCE = 0.05  # of the evidence behind the draws, in nats


class Draws(NamedTuple):
    """Equally weighted draws of the drift (multipliers . c) function(x, beta) + shifts . c.

    Here c = (1, (g - centre) / scale) are the summary's standardised columns. Only the product is
    identified, not `multipliers` and `beta` apart.
    """

    summary: Summary
    multipliers: np.ndarray  # (draws, q)
    shifts: np.ndarray  # (draws, q)
    beta: np.ndarray  # (draws, k); for a drift that is linear in them, the weights on psi
    function: Partial
    with_constant: bool  # whether results have the shift "intercept"
    ess: float  # of the weighted sample that they were taken from; NaN after SMC
    reliable: bool

    @classmethod
    def of(
        cls, data: Prepared, model: Model, subsets: Subsets, index: int, count: int, seed: int
    ) -> "Draws":
        """`count` draws of a model, padded like the others of `subsets`, where it is at `index`."""
        summary, prior = data.summary(model.drift), data.prior(model.prior, model.drift)
        sampler = methods.Importance(max(2**17, 8 * count), TOLERANCE)

        def sample(key: jax.Array, likelihood: Any, law: Any) -> Sample:
            drawn = sampler.sample(key, likelihood, law, max(4 * count, methods.FEWEST_DRAWS))
            if not drawn.sound and (tempered := methods.SMC().sample(key, likelihood, law)).sound:
                return tempered
            return drawn

        columns = Columns.of(subsets).take(index)
        key = columns.key(seed)
        drawn, joint = sample_model(sample, key, summary, columns, prior, goal=np.inf)
        results.refuse_failures(drawn.evidence, model.drift.name)
        xi, shifts, beta, _ = drawn.draws(count, generator(jax.random.fold_in(key, 2)))
        if (layout := joint.layout).basis is None:
            b = joint.likelihood.b
            xi = xi * in_batches(Partial(_factors, joint.likelihood), beta)[None]
        else:
            b, beta = Partial(families.combine, summary.basis.psi), layout.basis @ beta
        coefficients = xi.T @ layout.multipliers, shifts.T @ layout.shifts, beta.T
        origin, ess = shift_origin(summary, subsets.take(index), prior), float(drawn.evidence.ess)
        return _at_origin(cls(summary, *coefficients, b, origin.reported, ess, drawn.sound), origin)

    @staticmethod
    def joined(parts: Sequence["Draws"]) -> "Draws":
        """The draws of one drift under several models."""
        widest = max(parts, key=lambda part: part.beta.shape[1])  # it has `_plus` if any has
        k = widest.beta.shape[1]
        return widest._replace(
            multipliers=np.vstack([part.multipliers for part in parts]),
            shifts=np.vstack([part.shifts for part in parts]),
            beta=np.vstack([np.pad(p.beta, ((0, 0), (0, k - p.beta.shape[1]))) for p in parts]),
            with_constant=any(part.with_constant for part in parts),
        )

    @staticmethod
    def identified(drifts: Sequence["Draws"], terms: Subsets) -> dict[str, np.ndarray]:
        """The draws of each quantity, for models that have some of the `terms`."""
        summary, multipliers = drifts[0].summary, np.vstack([part.multipliers for part in drifts])
        xi = summary.raw_columns(multipliers)
        shifts = summary.raw_columns(np.vstack([part.shifts for part in drifts]))
        multiplied, shifted = map(np.flatnonzero, terms)
        found = {
            f"{prefix}:{summary.names[j]}": xi[:, 1 + j] / base + 0.0  # so that no zero is -0.0
            for prefix, base in [("effect", multipliers[:, 0]), ("xi", xi[:, 0])]
            if base.all()  # a prior may fix the intercept at zero
            for j in multiplied
        }
        found |= {f"shift:{summary.names[j]}": shifts[:, 1 + j] for j in shifted}
        if any(part.with_constant for part in drifts):
            found["shift:intercept"] = shifts[:, 0]
        if len(drifts) == 1 and summary.drift.linear and xi[:, 0].all():
            beta = summary.raw_terms(drifts[0].beta) * xi[:, :1]
            found |= {f"b{k}": values for k, values in enumerate(beta.T)}
        return found

    @property
    def size(self) -> int:
        return len(self.beta)

    def curve(self, x: np.ndarray, columns: np.ndarray, time: np.ndarray) -> np.ndarray:
        """(draws, points): the drift at each state, with its own `columns`, at any time."""
        b = np.asarray(_evaluate(self.function, x, self.beta))
        return (self.multipliers @ columns) * b + self.shifts @ columns


def _at_origin(draws: Draws, origin: Origin) -> Draws:
    """The same drifts, with the constant that the data do not identify placed as `fit` has it."""
    if origin not in (Origin.ABSORBED, Origin.MEANS):
        return draws
    summary = draws.summary
    # The shifts' value where every covariate is zero, or at the means, is to become zero.
    zeroed = summary.raw_columns(draws.shifts) if origin is Origin.ABSORBED else draws.shifts
    excess, intercept = zeroed[:, :1], np.eye(1, draws.shifts.shape[1])
    if summary.drift.linear and summary.drift.size == 1:  # b is a constant
        b = draws.beta @ np.linalg.pinv(constant_weights(summary)[None])
        multipliers = draws.multipliers + excess / b * intercept
        return draws._replace(multipliers=multipliers, shifts=draws.shifts - excess * intercept)
    # Add k to b, and take k times the multipliers from the shifts.
    k = excess / draws.multipliers[:, :1]
    moved = draws._replace(shifts=draws.shifts - k * draws.multipliers)
    if summary.drift.linear:
        return moved._replace(beta=draws.beta + k * constant_weights(summary)[None])
    return moved._replace(beta=np.hstack([draws.beta, k]), function=Partial(_plus, draws.function))


def _plus(b: Partial, x: jax.Array, coefficients: jax.Array) -> jax.Array:
    """b, with one more coefficient that is added to it."""
    return b(x, coefficients[:-1]) + coefficients[-1]


@jax.jit
def _evaluate(function: Partial, x: jax.Array, beta: jax.Array) -> jax.Array:
    return jax.vmap(function, (None, 0))(x, beta)


@jax.jit
def _factors(likelihood: Any, beta: jax.Array) -> jax.Array:
    return jax.vmap(likelihood.factor, 1)(beta)
