"""The paper's likelihood (2.5), from sums that one pass over the data leaves.

The drift is (xi . g) b(x; beta) + shifts . h, with M regressors g and S regressors h. Below,
<f> is sum f dX / sigma^2, and <f, f'> is sum f f' dt / sigma^2.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from sdebf_jax.kernels.interfaces import Params, Quadratic
from sdebf_jax.kernels.statistics import Statistics, bilinear_log_likelihood

MOST_UNROLLED = 16  # products xi_l beta_k, up to which log L is summed term by term


class Bilinear(NamedTuple):
    """The likelihood of a drift with b = beta . psi(x), for k functions psi."""

    u: Any  # (M, k): <g psi>
    V: Any  # (M, k, M, k): <g psi, g psi>
    shift_u: Any  # (S,): <h>
    cross: Any  # (M, k, S): <g psi, h>
    shift_V: Any  # (S, S): <h, h>

    @classmethod
    def of(cls, stats: Statistics) -> "Bilinear":
        """The paper's model, which has no shifts."""
        u, V = map(jnp.asarray, stats)
        empty = (jnp.zeros(shape, u.dtype) for shape in [(0,), (*u.shape, 0), (0, 0)])
        return cls(u, V, *empty)

    def __call__(self, params: Params) -> jax.Array:
        if self.u.size <= MOST_UNROLLED and not self.shift_u.size:
            return bilinear_log_likelihood(Statistics(self.u, self.V), params.xi, params.beta)
        return _at(self.quadratic(params.beta), params)

    def quadratic(self, beta: jax.Array, nuisance: Any = None) -> Quadratic:
        pairs = beta[:, None] * beta[None, :]
        return _joined(
            jnp.einsum("lk,k->l", self.u, beta, precision="highest"),
            jnp.einsum("lkmj,kj->lm", self.V, pairs, precision="highest"),
            jnp.einsum("lks,k->ls", self.cross, beta, precision="highest"),
            self.shift_u,
            self.shift_V,
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tabulated:
    """The likelihood of any other drift, from its values at the N nodes of a table.

    With weights for each node, <g b> is u @ b(nodes), and <g b, g b> is V @ b(nodes)^2.
    """

    b: Partial  # (x, beta) -> b
    nodes: Any  # (N,)
    u: Any  # (M, N)
    V: Any  # (M, M, N)
    shift_u: Any  # (S,): <h>
    cross: Any  # (M, S, N)
    shift_V: Any  # (S, S): <h, h>
    # Whether b is rescaled at each beta so that <g_0 b, g_0 b> = 1, which leaves its size to xi.
    unit_information: bool = dataclasses.field(default=False, metadata={"static": True})

    def __call__(self, params: Params) -> jax.Array:
        return _at(self.quadratic(params.beta), params)

    def quadratic(self, beta: jax.Array, nuisance: Any = None) -> Quadratic:
        b = self.b(self.nodes, beta)
        a, A, cross = (
            jnp.matmul(weights, values, precision="highest")
            for weights, values in [(self.u, b), (self.V, b**2), (self.cross, b)]
        )
        factor = self._factor(A[0, 0])
        return _joined(factor * a, factor**2 * A, factor * cross, self.shift_u, self.shift_V)

    def factor(self, beta: jax.Array) -> jax.Array:
        """What multiplies b at this beta: 1, unless it has unit information."""
        return self._factor(jnp.sum(self.V[0, 0] * self.b(self.nodes, beta) ** 2))

    def _factor(self, information: jax.Array) -> jax.Array:
        if not self.unit_information:
            return jnp.ones_like(information)
        return jnp.where(information > 0, information**-0.5, 0)


def _joined(
    a: jax.Array, A: jax.Array, cross: jax.Array, shift_u: jax.Array, shift_V: jax.Array
) -> Quadratic:
    """The quadratic in (xi, shifts), from its blocks."""
    if not len(shift_u):
        return Quadratic(a, A)
    return Quadratic(jnp.concatenate([a, shift_u]), jnp.block([[A, cross], [cross.T, shift_V]]))


def _at(quadratic: Quadratic, params: Params) -> jax.Array:
    e = jnp.concatenate([params.xi, params.shifts])
    return jnp.sum(e * (quadratic.a - jnp.sum(quadratic.A * e[None], axis=1) / 2))
