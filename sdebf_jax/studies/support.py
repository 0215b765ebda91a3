"""Where a prior lives: bounds for each coefficient, and points from which to search within them."""

from typing import Any, NamedTuple

import jax
import numpy as np

from sdebf_jax.inference.joint import coefficient_names
from sdebf_jax.inference.summary import Subsets, Summary
from sdebf_jax.model import priors

_FAR = 1e15  # a support that reaches this far counts as unbounded


class Support(NamedTuple):
    """A box of coefficients, with points inside it."""

    low: np.ndarray
    high: np.ndarray
    points: np.ndarray  # (count, coefficients)
    box: bool = True  # False: the support has another shape, and this is a slice through it

    @property
    def unbounded(self) -> bool:
        return bool(np.all(np.isinf(self.low) & np.isinf(self.high)))


def supports(
    prior: priors.Each, summary: Summary, subset: Subsets, beta: np.ndarray, count: int
) -> list[Support]:
    """The supports of one model's xi, shifts and beta, each with `count` points.

    The model has the intercept, the covariates in `subset`, and the terms where `beta` is true.
    """
    rng, names = np.random.default_rng(0), coefficient_names(summary)
    used = np.append(True, subset.multipliers), np.append(False, subset.shifts), beta
    return [
        _of_block([prior.law(names[block][j], block) for j in np.flatnonzero(mask)], count, rng)
        for block, mask in zip(("xi", "shift", "beta"), used, strict=True)
    ]


def _of_block(laws: list[priors.Law], count: int, rng: np.random.Generator) -> Support:
    """The support of coefficients with these laws. A law on a vector stands for all of them."""
    parts = [Support(np.zeros(0), np.zeros(0), np.zeros((count, 0)))]
    for law in laws:
        part = (_marginal if isinstance(law, priors.Marginal) else _probed)(law, count, rng)
        if len(part.low) == len(laws):
            return part
        if len(part.low) > 1:
            raise ValueError(f"A prior on {len(part.low)} values was given for {len(laws)}.")
        parts.append(part)
    return joined(parts)


def joined(parts: list[Support]) -> Support:
    """The support of several independent blocks."""
    low, high, points, box = zip(*parts, strict=True)
    return Support(np.hstack(low), np.hstack(high), np.hstack(points), all(box))


def _marginal(law: Any, count: int, rng: np.random.Generator) -> Support:
    low, high = (law.mean, law.mean) if law.sd == 0 else (law.low, law.high)
    if np.isfinite(high - low) and high - low < 10 * law.sd:
        points = rng.uniform(low, high, count)
    else:
        # The minimum may lie far out in the tails, so starts have many scales.
        spread = np.exp(rng.uniform(np.log(min(law.sd or 1, 1)), np.log(8 * max(law.sd, 1)), count))
        points = law.mean + spread * rng.standard_normal(count)
        points = np.where(points < low, 2 * low - points, np.minimum(points, 2 * high - points))
    return Support(np.array([low]), np.array([high]), np.clip(points, low, high)[:, None])


@jax.numpy_rank_promotion("allow")
def _probed(law: Any, count: int, rng: np.random.Generator) -> Support:
    """Find the ends of a user's law by bisection, outwards from two of its draws."""
    key = jax.random.key(rng.integers(2**31), impl="threefry2x32")
    draws = np.array(law.sample(key, (count,)), float)
    points = draws.reshape(count, -1)
    size = points.shape[1]

    def inside(values: np.ndarray) -> Any:
        batch = values.reshape(-1, *draws.shape[1:])
        stated = callable(getattr(law, "support", None))
        found = law.support(batch) if stated else law.log_prob(batch) > -np.inf
        return np.reshape(np.asarray(found), (*values.shape[:-1], -1)).all(axis=-1)

    # Axes: the draw, the direction, the coefficient that moves.
    near = np.arcsinh(np.broadcast_to(points[:2, None], (2, 2, size)))
    far = np.arcsinh(np.broadcast_to(np.array([-_FAR, _FAR])[:, None], near.shape))

    def reaches(at: np.ndarray) -> np.ndarray:
        moved = np.where(np.eye(size, dtype=bool), np.sinh(at)[..., None], points[:2, None, None])
        return inside(moved)

    endless = reaches(far)
    for _ in range(60):
        middle = (near + far) / 2
        fine = reaches(middle)
        near, far = np.where(fine, middle, near), np.where(fine, far, middle)
    ends = np.where(endless, np.array([-np.inf, np.inf])[:, None], np.sinh(near))
    low, high = ends[0]
    return Support(low, high, points, box=bool(np.allclose(ends[0], ends[1])))
