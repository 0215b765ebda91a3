"""Posterior draws of one model's drift, for any drift and prior."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from sdebf_jax.inference.estimators import methods, results
from sdebf_jax.inference.estimators.results import Sample
from sdebf_jax.inference.joint import Columns
from sdebf_jax.inference.scoring import sample_model
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.model import families, priors
from sdebf_jax.runtime import float64, generator, in_batches

TOLERANCE = 0.05  # of the evidence behind the draws, in nats


class Draws(NamedTuple):
    """Equally weighted draws of the drift (multipliers . c) function(x, outer) + shifts . c.

    Here c = (1, (g - centre) / scale) are the summary's standardised columns. Only the product is
    identified, not `multipliers` and `outer` apart.
    """

    multipliers: np.ndarray  # (draws, q)
    shifts: np.ndarray  # (draws, q)
    outer: np.ndarray  # (draws, size)
    function: Partial
    ess: float  # of the weighted sample that they were taken from; NaN after SMC
    reliable: bool

    @property
    def size(self) -> int:
        return len(self.outer)

    def curve(self, x: np.ndarray, columns: np.ndarray, time: np.ndarray) -> np.ndarray:
        """(draws, points): the drift at each state, with its own `columns`, at any time."""
        b = np.asarray(_evaluate(self.function, x, self.outer))
        return (self.multipliers @ columns) * b + self.shifts @ columns


@float64()
def posterior_draws(
    summary: Summary,
    subset: Subsets,
    prior: priors.Default | priors.Each,
    count: int,
    seed: int = 0,
    index: int = 0,
) -> Draws:
    """Draw from the posterior of model `index` of `subset`."""
    sampler = methods.Importance(max(2**17, 8 * count), TOLERANCE)

    def sample(key: jax.Array, likelihood: Any, prior: Any) -> Sample:
        problem = key, likelihood, prior
        drawn = sampler.sample(*problem, least=max(4 * count, methods.FEWEST_DRAWS))
        if not drawn.sound and (tempered := methods.SMC().sample(*problem)).sound:
            return tempered
        return drawn

    columns = Columns.of(subset).take(index)
    key = columns.key(seed)
    drawn, model = sample_model(sample, key, summary, columns, prior, goal=np.inf)
    results.refuse_failures(drawn.evidence, summary.drift.name)
    xi, shifts, beta, _ = drawn.draws(count, generator(jax.random.fold_in(key, 2)))
    if model.layout.basis is None:
        function = model.likelihood.b
        xi = xi * in_batches(Partial(_factors, model.likelihood), beta)[None]
    else:
        function, beta = Partial(families.combine, summary.basis.psi), model.layout.basis @ beta
    multipliers, shifts = xi.T @ model.layout.multipliers, shifts.T @ model.layout.shifts
    return Draws(multipliers, shifts, beta.T, function, float(drawn.evidence.ess), drawn.sound)


@jax.jit
def _evaluate(function: Partial, x: jax.Array, outer: jax.Array) -> jax.Array:
    return jax.vmap(function, (None, 0))(x, outer)


@jax.jit
def _factors(likelihood: Any, beta: jax.Array) -> jax.Array:
    return jax.vmap(likelihood.factor, 1)(beta)
