"""Prior times likelihood in the prior's coordinates z: what the general samplers integrate."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from sdebf_jax.kernels import gaussian
from sdebf_jax.kernels.interfaces import ConditionallyGaussian, Likelihood, Params, Prior


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Integrand:
    """Any likelihood under any prior, for one point z of shape (d,).

    Attributes:
        likelihood: The likelihood.
        prior: The prior.
        sampled: (d,) bool: the entries of z that are left for a sampler.
        collapsed: How many leading entries, those of (xi, shifts), are integrated out exactly.
    """

    likelihood: Any
    prior: Any
    sampled: Any
    collapsed: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, likelihood: Likelihood, prior: Prior) -> "Integrand":
        """Integrate out what the likelihood and the prior allow. For use on the host."""
        sampled, collapsed = np.array(prior.free), 0
        if isinstance(likelihood, ConditionallyGaussian):
            normal = _linear_part.eval_shape(prior, np.zeros(len(sampled)))
            collapsed = 0 if normal is None else len(normal[0])
        sampled[:collapsed] = False
        return cls(as_pytree(likelihood), prior, sampled, collapsed)

    def log_likelihood(self, z: jax.Array) -> jax.Array:
        """It is -inf where the drift is undefined on the data."""
        params = self.prior.params(z)
        if self.collapsed:
            quadratic = self.likelihood.quadratic(params.beta, params.nuisance)
            value = gaussian.log_mean_likelihood(quadratic, *self.prior.linear_part(params))
        else:
            value = self.likelihood(params)
        return jnp.where(jnp.isfinite(value), value, -jnp.inf)

    def log_prior(self, z: jax.Array) -> jax.Array:
        return jnp.sum(jnp.where(self.sampled, self.prior.log_density(z), 0))

    def params(self, z: jax.Array, normal: jax.Array) -> Params:
        """The coefficients at z. Those integrated out are drawn, from normals (collapsed,)."""
        params = self.prior.params(z)
        if not self.collapsed:
            return params
        quadratic = self.likelihood.quadratic(params.beta, params.nuisance)
        mean, sd = self.prior.linear_part(params)
        linear = gaussian.posterior_draw(quadratic, mean, sd, normal)
        xi, shifts = jnp.split(linear, [len(params.xi)])
        return params._replace(xi=xi, shifts=shifts)


def as_pytree(function: Any) -> Any:
    """A callable that `jit` accepts as an argument."""
    return Partial(function) if jax.tree_util.all_leaves([function]) else function


@jax.jit
def _linear_part(prior: Prior, z: jax.Array) -> tuple[jax.Array, jax.Array] | None:
    return prior.linear_part(prior.params(z))
