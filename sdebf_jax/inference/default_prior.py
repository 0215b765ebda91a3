"""The default prior: proper, free of units, origins and labels, and not centred on the estimate.

With n individuals, and information measured by V of the model without covariates:

    xi        N(0, I), on covariates that are centred and whitened
    beta      multivariate Cauchy, scaled so that a typical b has n units of information
    shifts    N(0, s^2 I), on the same columns, where a constant drift s has as much as b has
    gamma_0   N(0, s^2) for each shift, whose origin is thereby unknown

A drift that is not linear in beta has a shape e ~ N(0, I), is scaled to unit information, and is
multiplied by a Cauchy variable of scale sqrt(n). See docs/mathematics.md.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr

from sdebf_jax.inference.layout import Layout, rows_at, with_constant
from sdebf_jax.inference.least_squares import COLLINEAR
from sdebf_jax.inference.summary import Summary
from sdebf_jax.kernels.interfaces import Params
from sdebf_jax.kernels.polar import ScaledNormal
from sdebf_jax.kernels.priors import LOG_ROOT_TWO_PI, standard_normals
from sdebf_jax.model import priors

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DefaultPrior:
    """The default as a `Prior`, with z = (xi, shifts, beta, one more normal for the drift's size).

    Attributes:
        sd: (M + S,): of (xi, shifts) when the drift has size 1. Zero marks padding.
        multipliers: M.
        k: The length of beta.
        linear: Whether beta itself carries the size, as |beta|. Otherwise the size multiplies xi,
            and is kept as `Params.nuisance`.
    """

    sd: Any
    multipliers: int = dataclasses.field(metadata=_STATIC)
    k: int = dataclasses.field(metadata=_STATIC)
    linear: bool = dataclasses.field(metadata=_STATIC)

    @property
    def free(self) -> np.ndarray:
        return np.append(self.sd > 0, np.ones(self.k + 1, bool))

    def draw(self, key: jax.Array, count: int) -> jax.Array:
        return standard_normals(key, len(self.sd) + self.k + 1, count)

    def log_density(self, z: jax.Array) -> jax.Array:
        return -(z**2) / 2 - LOG_ROOT_TWO_PI

    def params(self, z: jax.Array) -> Params:
        eta, beta, last = z[: len(self.sd)], z[len(self.sd) : -1], z[-1]
        if self.linear:  # a normal vector over a normal is multivariate Cauchy
            given = Params(None, None, beta / jnp.abs(last))
        else:  # a quantile of the half-Cauchy law
            given = Params(None, None, beta, 1 / jnp.tan(jnp.pi / 2 * ndtr(-last)))
        linear = self.linear_part(given)[1] * eta
        return given._replace(xi=linear[: self.multipliers], shifts=linear[self.multipliers :])

    def linear_part(self, params: Params) -> tuple[jax.Array, jax.Array]:
        if not self.linear:
            return jnp.zeros_like(self.sd), self.sd * params.nuisance
        is_shift = np.arange(len(self.sd)) >= self.multipliers
        size = jnp.where(is_shift, jnp.linalg.norm(params.beta), 1) if is_shift.any() else 1
        return jnp.zeros_like(self.sd), self.sd * size

    def scaled_normal(self) -> ScaledNormal | None:
        """The form that quadrature takes."""
        if not self.linear:
            return None
        zero = np.zeros((*self.sd.shape[:-1], self.k))
        root = np.eye(self.k) + zero[..., None]
        return ScaledNormal(self.sd, 0 * self.sd, root, zero, cauchy=True, centred=True)


def resolve(
    settings: priors.Default, summary: Summary, multipliers: np.ndarray, shifts: np.ndarray
) -> tuple[Layout, DefaultPrior, np.ndarray]:
    """The regressors and the prior of some models, and whether it exists on their data.

    Args:
        settings: The two scales.
        summary: The data sets, with leading axes `...`.
        multipliers: (..., m), from `chosen_columns`.
        shifts: (..., s), likewise.
    """
    size = settings.scale * np.sqrt(np.asarray(summary.individuals, float))[..., None]
    columns, multipliers = contrasts(summary), with_constant(multipliers)
    xi_sd = np.where(multipliers == 0, 1.0, settings.effect_scale * (multipliers > 0))
    shift_rows, shift_sd = rows_at(columns, shifts), np.zeros(shifts.shape)
    if shifts.shape[-1]:
        shift_rows, shift_sd = _shifts(summary, columns, shifts)
        shift_sd = shift_sd * settings.effect_scale * size * _constant_information(summary) ** -0.5

    drift, basis, exists = summary.drift, None, np.ones(size.shape[:-1], bool)
    if drift.linear:
        basis, exists = summary.whitened
        basis = basis * size[..., None]
    linear, k = drift.linear and drift.size > 0, drift.size
    if not drift.linear:
        xi_sd, k = xi_sd * size, len(summary.curve.origin)
    prior = DefaultPrior(np.concatenate([xi_sd, shift_sd], axis=-1), xi_sd.shape[-1], k, linear)
    return Layout(rows_at(columns, multipliers), shift_rows, basis), prior, exists


def contrasts(summary: Summary) -> np.ndarray:
    """(q, q): the standardised columns, with those of each category made uncorrelated.

    Any other choice of reference level gives a rotation of these, which N(0, I) does not notice.
    """
    columns = np.eye(1 + len(summary.names))
    for lines in map(np.array, summary.categories):
        share, scale = summary.centre[lines], summary.scale[lines]
        correlation = (np.diag(share) - np.outer(share, share)) / np.outer(scale, scale)
        values, vectors = np.linalg.eigh(correlation)
        root = vectors / np.sqrt(np.where(values > COLLINEAR, values, np.inf))
        columns[np.ix_(1 + lines, 1 + lines)] = root @ vectors.T
    return columns


def _shifts(
    summary: Summary, columns: np.ndarray, shifts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The regressors (..., 1 + s, q) of gamma_0 and the shifts, and their sds in units of s."""
    anchored = np.zeros(len(columns) + 1, bool)
    if summary.anchored is not None:
        anchored[1:-1] = summary.anchored
        raw = summary.loadings()
        raw /= np.linalg.norm(raw, axis=1, keepdims=True)
        columns = np.where(anchored[:-1, None], raw, columns)
    origins = np.sum((shifts > 0) & ~anchored[shifts], axis=-1, keepdims=True)
    sd = np.concatenate([np.sqrt(origins), shifts > 0], axis=-1)
    return rows_at(columns, with_constant(shifts)), sd


def _constant_information(summary: Summary) -> np.ndarray:
    """(..., 1): sum dt / sigma^2, the information on a constant drift."""
    V = np.asarray(summary.statistics.V)
    if summary.drift.linear:
        constant = summary.basis.constant
        return (V[..., 0, :, 0, :] @ constant @ constant)[..., None]
    return V[..., 0, 0, 0].sum(axis=-1, keepdims=True)
