"""What `fit` adds to a quick maximum: finer tables, and a test of convergence."""

import numpy as np

from sdebf_jax.inference.fitted import Fitted
from sdebf_jax.inference.least_squares import generalised_inverse
from sdebf_jax.inference.maximum import climb_from

NATS = 1e-3  # of log likelihood: the table's allowed error, and the gain that counts as progress
NEAR = 10.0  # nats from a maximum, within which to look for corners
PROBE = 0.003  # standard deviations


def refined(fitted: Fitted) -> Fitted:
    """The same peak on finer tables, until interpolation moves its height by under `NATS`."""
    while table_error(fitted) > NATS and fitted.summary.refine is not None:
        finer = fitted.regression._replace(summary=fitted.summary.refine())
        fitted = Fitted(finer, climb_from(finer, fitted.params).params)
    return fitted


def table_error(fitted: Fitted) -> float:
    """The error of the log likelihood from interpolating a non-linear drift, in nats."""
    return abs(float(fitted.table_errors().sum()))


def shortfall(fitted: Fitted) -> float:
    """The gain in log likelihood that one more scoring step predicts.

    Coefficients that rest on a corner of the likelihood, as a free knot does, take no part.
    """
    if not np.isfinite(fitted.log_likelihood):
        return np.inf
    gain = fitted.score @ fitted.covariance @ fitted.score / 2
    if NATS < gain < NEAR:
        moving = np.append(
            np.ones(len(fitted.theta) - len(fitted.params.beta)), ~_on_corners(fitted)
        )
        covariance = generalised_inverse(fitted.information * np.outer(moving, moving))
        gain = fitted.score @ covariance @ fitted.score / 2
    return float(gain)


def _on_corners(fitted: Fitted) -> np.ndarray:
    """(size,): whether log L falls both ways along each beta, far faster than a parabola."""
    beta = fitted.params.beta
    curvature = np.diagonal(fitted.information)[len(fitted.theta) - len(beta) :]
    steps = np.diag(PROBE / np.sqrt(np.where(curvature > 0, curvature, np.inf)))
    heights = [
        Fitted(fitted.regression, fitted.params._replace(beta=beta + step)).log_likelihood
        for step in (*steps, *-steps)
    ]
    falls = fitted.log_likelihood - np.reshape(heights, (2, len(beta)))
    return (falls.min(axis=0) > 0) & (falls.sum(axis=0) > 4 * PROBE**2)
