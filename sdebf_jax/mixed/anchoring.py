"""Anchors that fit each individual's likelihood over the whole posterior of its effects.

Fisher's information at one point misses how the effects interact, as a rate does with a level. Here
the quadratic Q_i is fitted to the scores at +- the axes of that posterior. So Q_i has the
likelihood's mean slope and mean curvature, and the nodes have about half as much left to correct.
"""

import dataclasses

import numpy as np

from sdebf_jax.kernels.mixed import Anchors
from sdebf_jax.mixed.mode import Mode, effects

REACH = 1.5  # standard deviations along each axis
ROUNDS = 2


def matched(mode: Mode) -> Mode:
    """The same mode, whose likelihood has such anchors."""
    evaluator = mode.evaluator
    for _ in range(ROUNDS if mode.family.live.any() else 0):
        evaluator = evaluator.anchored(_fitted(dataclasses.replace(mode, evaluator=evaluator)))
    return dataclasses.replace(mode, evaluator=evaluator)


@np.errstate(all="ignore")
def _fitted(mode: Mode) -> Anchors:
    """An individual whose filter fails at one of the points keeps the anchors that it has."""
    family, theta, old = mode.family, mode.point.theta, mode.evaluator.anchors
    live = np.flatnonzero(family.live)
    own = np.array(family.form.own)[live]
    eta, covariance = effects(family, old, theta)
    L = np.linalg.cholesky(covariance[:, live][:, :, live])  # (n, k, k): its columns are the axes
    centres = np.tile(theta[: family.form.size], (len(eta), 1))
    centres[:, own] += eta[:, live]

    def score(offsets: np.ndarray) -> np.ndarray:
        """(n, d), with each individual's effects moved by its row of `offsets` (n, k)."""
        return mode.evaluator.expand(centres + offsets @ np.eye(centres.shape[1])[own]).score

    middle = score(0 * L[:, 0])
    above, below = (
        np.stack([score(sign * REACH * axis) for axis in np.moveaxis(L, 2, 0)], axis=1)
        for sign in (1, -1)
    )
    usable = np.isfinite(above + below + middle[:, None]).all(axis=(1, 2))
    slope = middle + np.sum(above + below - 2 * middle[:, None], axis=1) / (2 * REACH**2)
    along = np.where(usable[:, None, None], below - above, 0) / (2 * REACH)  # L' C, (n, k, d)

    # The curvature in the effects themselves is made symmetric, and nowhere negative.
    curvature = along[:, :, own] @ L
    values, vectors = np.linalg.eigh((curvature + curvature.mT) / 2)
    along[:, :, own] = (vectors * values.clip(0)[:, None]) @ vectors.mT @ np.linalg.inv(L)
    C = np.linalg.solve(L.mT, along)
    u = slope[:, own] + np.einsum("nkd,nd->nk", C, centres)
    new = Anchors(old.u.copy(), old.C.copy())
    new.u[np.ix_(usable, live)], new.C[np.ix_(usable, live)] = u[usable], C[usable]
    return new
