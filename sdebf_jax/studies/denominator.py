"""Settings for the truth's density of imperfect data, which is the denominator of I_n."""

import math

import numpy as np

from sdebf_jax.kernels.true_density import SigmaRule
from sdebf_jax.model.design import Design, Truth, Uniform
from sdebf_jax.runtime import bucket, float64

_REACH = 5.0  # of the nodes for log sigma_i, in standard deviations
_SPACING = 1.2  # between them, in standard deviations of log sigma_i given a whole path
_FEW_READINGS = 4  # added to a path's, since with few that law is far from normal
_FEWEST_NODES, _MOST_NODES = 16, 128
_STATES = np.outer([-1, 1], np.geomspace(1.3e-4, 1.3e6, 64)).ravel()  # where a drift is probed
_ROUNDING = 1e-9


def rule(design: Design, truth: Truth) -> SigmaRule:
    """The trapezoid rule for a random sigma, or else one node."""
    if not (sd := truth.random.get("sigma")):
        return SigmaRule(np.zeros(1), np.zeros(1), np.bool_(is_exact(design, truth)))
    count = bucket(_nodes_needed(design, truth), _FEWEST_NODES, _MOST_NODES)
    z = np.linspace(-_REACH, _REACH, count)
    return SigmaRule(sd * z, -(z**2) / 2 - np.logaddexp.reduce(-(z**2) / 2), np.False_)


def is_exact(design: Design, truth: Truth) -> bool:
    """Whether the drift is linear in all that the readings leave unknown, and that is normal."""
    roles = {role for role, _ in truth.spreads(design.names)}
    hidden_state = design.observe_every > 1 or design.measurement_error > 0
    if "size" in roles or _nodes_needed(design, truth) > _MOST_NODES:
        return False
    if hidden_state and (design.reflects or design.diffusion.of_state):
        return False
    if design.measurement_error and isinstance(design.x0, Uniform):
        return False
    if hidden_state or "level" in roles:  # then b's argument is unknown
        return _degree(design, truth) <= (0 if "xi" in roles else 1)
    return True


def _nodes_needed(design: Design, truth: Truth) -> int:
    readings = design.steps // design.observe_every + _FEW_READINGS
    narrowing = math.sqrt(1 + 2 * readings * truth.random.get("sigma", 0.0) ** 2)
    return 1 + math.ceil(2 * _REACH * narrowing / _SPACING)


@float64()
def _degree(design: Design, truth: Truth) -> int:
    """0 if b is constant in the state, 1 if it is affine, and otherwise 2."""
    drift, degree = truth.drift, 0
    for t in np.linspace(*design.span(), 12 if drift.timed else 1):
        x = np.append([0.0, 1.0], _STATES)
        b = np.asarray(drift.function()(x, truth.beta, *([t] if drift.timed else [])))
        if not np.isfinite(b).all():
            return 2
        size = np.abs(b[:2]).sum() * (1 + np.abs(x))
        if (np.abs(b - b[0] - (b[1] - b[0]) * x) > _ROUNDING * size).any():
            return 2
        degree = max(degree, int(b[1] != b[0]))
    return degree
