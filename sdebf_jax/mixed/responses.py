"""Which responses to keep, where `auto` would give an individual too many random effects.

An individual's cost grows as the cube of their number. With s_i its score for a coefficient and V_i
the information, sum (s_i^2 - V_i) / sqrt(2 sum V_i^2) is about N(0, 1) if the coefficient is the
same for all. The responses with the largest values are kept.
"""

import dataclasses

import numpy as np

from sdebf_jax.mixed.family import Family
from sdebf_jax.mixed.mode import differences, pool
from sdebf_jax.mixed.scoring import Scorer
from sdebf_jax.mixed.setting import Setting
from sdebf_jax.model import priors
from sdebf_jax.model.drifts import Drift

ALWAYS, AT_MOST = 8, 14  # responses
CLEAR = 2.5  # the statistic that earns a place beyond the first


def thinned(setting: Setting, drift: Drift) -> Setting:
    """The setting with few enough responses, judged in this drift's largest model without them."""
    implied = sorted(setting.implied_responses)
    if len(implied) <= ALWAYS:
        return setting
    family = Family(dataclasses.replace(setting, omitted=frozenset(implied)), drift)
    mode = Scorer(family, priors.default(), 0).peaks[0].largest.mode
    entries = [(family.at.shifts if shift else family.at.xi)[1 + j] for shift, j in implied]
    scores = differences(mode.evaluator, mode.point.theta, mode.information)[1][:, entries]
    pooled = pool(mode.evaluator, mode.point)
    C = pooled.anchors.C[:, :, entries]
    V = pooled.expansion.information[:, entries, entries] - np.sum(C * (pooled.covariance @ C), 1)
    excess = np.sum(scores**2 - V, axis=0) / np.sqrt(2 * np.sum(V**2, axis=0)).clip(1e-300)
    kept = int(np.clip(np.sum(excess > CLEAR), ALWAYS, AT_MOST))
    omitted = frozenset(implied[j] for j in np.argsort(-excess)[kept:])
    return dataclasses.replace(setting, omitted=omitted)
