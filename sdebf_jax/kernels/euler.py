"""The Euler-Maruyama scheme for the paper's (2.1), as elementwise arithmetic for any back end.

    dX = phi(t) b(X; beta) dt + sigma(X) dW,    phi(t) = xi_0 + sum_l xi_l g_l(t).

Every simulated step of a state or a covariate is a call of `euler_step`.
"""

from typing import Any

import jax


def euler_step(
    x: jax.Array, drift: jax.Array, sigma: jax.Array, dt: jax.Array, dW: jax.Array
) -> jax.Array:
    """X(t + dt), from x = X(t), the drift and sigma at time t, and dW ~ N(0, dt)."""
    return x + drift * dt + sigma * dW


def drift_with_covariates(b: jax.Array, g: Any, xi: Any, shifts: Any = None) -> jax.Array:
    """phi b + shifts . g, with phi as in the paper's (2.3). The paper has no shifts.

    Args:
        b: b(x; beta).
        g: p covariates, each of which broadcasts against b.
        xi: (1 + p,), the intercept first.
        shifts: (p,), or None.
    """
    phi = xi[0] + _dot(xi[1:], g)
    return phi * b if shifts is None else phi * b + _dot(shifts, g)


def _dot(weights: Any, g: Any) -> Any:
    return sum(weight * g_l for weight, g_l in zip(weights, g, strict=True))
