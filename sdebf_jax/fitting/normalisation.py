"""From the coordinates of a search to the coefficients of the drift as the user wrote it."""

from typing import NamedTuple

import numpy as np

from sdebf_jax.fitting import continuation
from sdebf_jax.inference.fitted import Fitted, Quantity
from sdebf_jax.inference.origins import (
    Origin,
    constant_step,
    constant_weights,
    typical_states,
    with_tangents,
)
from sdebf_jax.model.bases import Basis
from sdebf_jax.model.design import INTERCEPT

NEGLIGIBLE = 1e-7  # an intercept below this share of the whole multiplier counts as zero
OPEN = 1e-3  # share of a coefficient that may move with the curve unchanged, through rounding


class Normalised(NamedTuple):
    """The drift (xi . (1, g)) b(x; beta) + shifts . (g, 1), in the data's own units."""

    xi: dict[str, Quantity]
    shifts: dict[str, Quantity]
    beta: list[Quantity]
    pivot: str | None  # the xi that is set to 1, or None if no coefficient of b can take its size

    def named(self) -> dict[str, Quantity]:
        """Every coefficient, by the names of `Fit.estimates`."""
        return {
            **{f"xi:{name}": one for name, one in self.xi.items()},
            **{f"shift:{name}": one for name, one in self.shifts.items()},
            **{f"b{k}": one for k, one in enumerate(self.beta)},
        }


def normalised(fitted: Fitted) -> Normalised | None:
    """The fitted drift with the intercept 1, where it has such a form.

    None if a non-linear drift that was fitted on the standardised state has no form on the raw one.
    """
    summary, subset, origin = fitted.summary, fitted.regression.subset, fitted.regression.origin
    names = [INTERCEPT, *summary.names]
    xi, shifts = (
        [fitted.linear(gradient) for gradient in summary.raw_columns(gradients.T).T]
        for gradients in fitted.column_gradients()
    )
    sizes = np.abs([one.value for one in xi]) * np.linalg.norm(summary.loadings(), axis=1)
    pivot = 0 if sizes[0] >= NEGLIGIBLE * sizes.max() else int(sizes.argmax())
    offset = shifts[0] if origin is Origin.ABSORBED else None
    rewrite = _rewritten_basis if isinstance(summary.placed, Basis) else _rewritten_curve
    if (rewritten := rewrite(fitted, xi[pivot], offset)) is None:
        return None
    size, beta = rewritten
    one = Quantity(1.0, np.zeros_like(fitted.theta))

    def multiplier(j: int) -> Quantity:
        ratio = one if j == pivot else xi[j].over(xi[pivot])
        return ratio if size is None else ratio.times(size)

    added = [*(1 + np.flatnonzero(subset.shifts)), *([0] if origin.reported else [])]
    return Normalised(
        xi={names[j]: multiplier(j) for j in (0, *(1 + np.flatnonzero(subset.multipliers)))},
        shifts={names[j]: shifts[j] for j in added},
        beta=beta,
        pivot=names[pivot] if size is None else None,
    )


def _rewritten_basis(
    fitted: Fitted, weight: Quantity, offset: Quantity | None
) -> tuple[None, list[Quantity]]:
    """The user's beta for the curve: weight x the fitted b + offset."""
    terms = fitted.summary.raw_terms(np.asarray(fitted.regression.layout.basis).T).T
    beta = [fitted.linear(row).times(weight) for row in terms @ _beta_gradients(fitted)]
    if offset is not None:
        constant = fitted.summary.raw_terms(constant_weights(fitted.summary))
        beta = [
            Quantity(one.value + share * offset.value, one.gradient + share * offset.gradient)
            for one, share in zip(beta, constant.tolist(), strict=True)
        ]
    return None, beta


def _rewritten_curve(
    fitted: Fitted, weight: Quantity, offset: Quantity | None
) -> tuple[Quantity | None, list[Quantity]] | None:
    """(size, beta) with size x b(x; beta) = weight x the fitted b + offset.

    The size is None, for 1, if beta can take it. A gradient is NaN if the curve leaves it open.
    """
    b, states = fitted.summary.curve.b, typical_states(fitted.summary)
    centre, scale = fitted.regression.frame
    raw = continuation.unstandardised(b, fitted.params.beta, states, centre, scale)
    if raw is None:
        return None
    beta, size = raw[0], raw[1] * weight.value
    absorbed = continuation.multiplied(b, beta, states, size) if size else None
    if absorbed is not None:
        beta, size = absorbed, 1.0
    # How the curve at these states moves with theta, and how it moves with (size, beta).
    old = np.asarray(with_tangents(b, fitted.params.beta, (states - centre) / scale))
    moves = np.outer(old[0], weight.gradient) + weight.value * old[1:].T @ _beta_gradients(fitted)
    if offset is not None and size:
        beta, moves = (
            beta + offset.value / size * constant_step(b, beta, states),
            moves + offset.gradient[None],
        )
    new = np.asarray(with_tangents(b, beta, states))
    jacobian = np.column_stack([new[0] if absorbed is None else 0 * new[0], size * new[1:].T])
    gradients = continuation.solve(jacobian, moves)
    lengths = np.linalg.norm(jacobian, axis=0)
    unit = jacobian / np.where(lengths > 0, lengths, 1)
    gradients[np.diagonal(continuation.solve(unit, unit)) < 1 - OPEN] = np.nan
    found = [
        Quantity(float(value), row) for value, row in zip([size, *beta], gradients, strict=True)
    ]
    return found[0] if absorbed is None else None, found[1:]


def _beta_gradients(fitted: Fitted) -> np.ndarray:
    """(size, d): the derivatives of the fitted beta in theta."""
    return np.eye(len(fitted.theta))[len(fitted.theta) - len(fitted.params.beta) :]
