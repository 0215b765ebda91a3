"""The log likelihood of given coefficients, summed directly over a panel."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from sdebf_jax.data.panel import Panel
from sdebf_jax.inference.prepared import Comparable, Prepared, as_plain
from sdebf_jax.inference.reduction import PILOT, block_size
from sdebf_jax.kernels import statistics
from sdebf_jax.mixed.preparing import prepared_for
from sdebf_jax.model.model import Model
from sdebf_jax.runtime import concurrently, float64
from sdebf_jax.wording import find

if TYPE_CHECKING:
    from sdebf_jax.mixed.filtered import Filtered

CoefficientsLike = Mapping[str, float] | Sequence[float] | np.ndarray


@float64()
def log_likelihood(
    data: Panel | Comparable,
    model: Model,
    *,
    beta: Sequence[float] | np.ndarray = (),
    xi: CoefficientsLike | None = None,
    shifts: CoefficientsLike | None = None,
) -> float:
    """U - V / 2, the log density against the driftless process (the paper's 2.5).

    It is the plain model's even if sigma is unknown, and refuses a model that names an allowance.

    Args:
        data: A panel, or the result of `prepare`.
        model: The drift, covariates and diffusion. Its prior is ignored.
        beta: The drift's coefficients.
        xi: The intercept and then the multipliers, or some of them by name. Left out, the
            intercept is 1 and a multiplier is 0.
        shifts: The additive effects, in order or by name. By name, "intercept" is a constant.

    >>> panel = Panel.from_arrays([0, 0.1, 1], [1, 2, 1], sigma=1)
    >>> round(log_likelihood(panel, Model("linear"), beta=[0, 1]), 10)
    -2.85
    """
    prepared = plainly_prepared(data, model)
    increments, diffusion = prepared.increments, prepared.noise
    beta = np.atleast_1d(np.asarray(beta, float))
    if beta.shape != (model.drift.size,) or not np.isfinite(beta).all():
        raise ValueError(
            f"The drift {model.drift.name!r} needs {model.drift.size} finite values of beta, "
            f"not {beta.tolist()}."
        )
    names = ["intercept", *increments.names]

    def columns(covariates: Sequence[str]) -> list[str]:
        return [increments.names[j] for name in covariates for j in increments.groups[name]]

    given_xi = {"intercept": 1.0} | _named("xi", xi, ["intercept", *columns(model.covariates)])
    constant = ["intercept"] if model.shifts and isinstance(shifts, Mapping) else []
    given_shifts = _named("shifts", shifts, [*columns(model.shifts), *constant])
    factors = np.array([given_xi.get(name, 0.0) for name in names])
    added = np.array([given_shifts.get(name, 0.0) for name in names])

    b = model.drift.function(increments.sample(PILOT).x)
    blocks = increments.blocks(block_size(increments, len(names)))

    def one_block(index: int) -> jax.Array:
        block = blocks[index]
        data = block.x, block.dx, block.dt, block.g, diffusion.base(block)
        return _sum(b, diffusion.shape, beta, factors, added, *data)

    total = float(sum(concurrently(one_block, range(len(blocks)))))
    if not np.isfinite(total):
        raise ValueError(f"With beta = {beta.tolist()} the drift is undefined at some state.")
    return total


def plainly_prepared(data: Panel | Comparable, *models: Model) -> Prepared:
    """The paper's statistics, whether or not sigma is known."""
    if any(model.stated_allowances or model.drift.timed for model in models):
        raise ValueError(
            "The likelihood of given coefficients is the paper's, which has no allowances and no "
            "time in the drift. Use fit or evidence."
        )
    if isinstance(data, Comparable) and not isinstance(data, Prepared):
        shared = cast("Filtered", data).setting.diffusion
        models = tuple(replace(model, diffusion=model.diffusion or shared) for model in models)
        data = cast(Panel, data.increments.panel)
    return as_plain(prepared_for(data, *(replace(model, plain=True) for model in models)))


def _named(role: str, given: CoefficientsLike | None, names: list[str]) -> dict[str, float]:
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return {find(name, names, "coefficient"): float(value) for name, value in given.items()}
    values = np.atleast_1d(np.asarray(given, float))
    if values.shape != (len(names),):
        raise ValueError(f"{role} needs a value for each of {names}, not {values.tolist()}.")
    return dict(zip(names, values, strict=True))


@jax.jit
def _sum(
    b: Partial,
    shape: Partial,
    beta: jax.Array,
    xi: jax.Array,
    shifts: jax.Array,
    x: jax.Array,
    dx: jax.Array,
    dt: jax.Array,
    g: jax.Array,
    base: jax.Array,
) -> jax.Array:
    """U - V / 2 of one block: xi and shifts are (1 + p,), g is (p, m), and the other data (m,)."""
    factor, added = jnp.stack([xi, shifts]) @ statistics.with_intercept(g)
    return statistics.log_likelihood(factor * b(x, beta) + added, dx, dt, base * shape(x))
