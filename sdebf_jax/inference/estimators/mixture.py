"""Mixtures of Student t's, as proposals on flat space or on the axes through the origin.

On axes, each component lives in the plane that touches the unit sphere at its own pole.
"""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
from scipy import special

from sdebf_jax.inference.estimators.modes import Modes

MAX_COMPONENTS = 32
HEAVY_SHARE, BROAD_SHARE = 0.08, 0.02  # of the draws, spent on guarding the tails


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Components lie along the first axis."""

    share: np.ndarray  # (c,)
    centre: np.ndarray  # (c, d)
    root: np.ndarray  # (c, d, d)
    freedom: np.ndarray  # (c,) degrees of freedom
    frame: np.ndarray | None  # (c, d + 1, d + 1): columns are the pole and the plane's axes

    @classmethod
    def about(cls, modes: Modes, axes: bool) -> "Mixture":
        """One component for each mode. With `axes`, only a point's direction counts."""
        point, root, log_mass = (
            field[:MAX_COMPONENTS] for field in (modes.point, modes.root, modes.log_mass)
        )
        share = np.exp(log_mass - log_mass.max())
        frame = None
        if axes:
            frame = np.linalg.qr(point[:, :, None], "complete")[0]
            root = frame[:, :, 1:].mT @ root / np.linalg.norm(point, axis=1)[:, None, None]
            point = np.zeros(root.shape[:2])
        root = np.asarray(np.linalg.qr(root.mT, "r")).mT
        freedom = np.full(len(share), 8.0 + 2 * point.shape[1])
        return cls(share / share.sum(), point, root, freedom, frame)

    @property
    def dimension(self) -> int:
        return self.centre.shape[1]

    def guarded(self) -> "Mixture":
        """Add a heavy-tailed twin of each component, and one as broad as the prior.

        Light components get more than their share, since their mass is the least well known.
        """
        d, share = self.dimension, self.share + 0.1 * np.sqrt(self.share) + 1e-3
        share /= share.sum()
        return Mixture(
            np.concatenate(
                [share * (1 - HEAVY_SHARE - BROAD_SHARE), share * HEAVY_SHARE, [BROAD_SHARE]]
            ),
            np.concatenate([self.centre, self.centre, np.zeros((1, d))]),
            np.concatenate([self.root, 1.5 * self.root, np.eye(d)[None]]),
            np.concatenate([self.freedom, np.full(len(share), 2.0), [1.0]]),
            None
            if self.frame is None
            else np.concatenate([self.frame, self.frame, self.frame[:1]]),
        )

    def draw(self, uniforms: np.ndarray) -> np.ndarray:
        """Points from `uniforms` (points, d + 2)."""
        which = np.minimum(
            np.searchsorted(np.cumsum(self.share), uniforms[:, 0]), len(self.share) - 1
        )
        half = self.freedom[which] / 2
        stretch = np.sqrt(half / special.gammaincinv(half, uniforms[:, -1]))
        standard = special.ndtri(uniforms[:, 1:-1]) * stretch[:, None]
        points = self.centre[which] + np.einsum("nij,nj->ni", self.root[which], standard)
        if self.frame is None:
            return points
        lifted = np.einsum("nij,nj->ni", self.frame[which], np.insert(points, 0, 1, axis=1))
        return lifted / np.linalg.norm(lifted, axis=1, keepdims=True)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        parts = np.array([part[0] for part in self._components(points)])
        return np.logaddexp.reduce(parts, axis=0)

    def log_owned(self, points: np.ndarray) -> np.ndarray:
        """(c, count): the log of each component's share of the density at each point."""
        return special.log_softmax([part[0] for part in self._components(points)], axis=0)

    def refitted(self, points: np.ndarray, weights: np.ndarray) -> "Mixture":
        """An EM step towards weighted points. A component that few points inform moves little."""
        d, parts = self.dimension, list(self._components(points))
        owned = special.softmax([part[0] for part in parts], axis=0) * weights
        centre, root = self.centre.copy(), self.root.copy()
        for j, (_, standard, squares) in enumerate(parts):
            total = owned[j].sum()
            if total < 1e-100:
                continue
            mine = owned[j] / total
            trust = 1 / (1 + 2 * (d + 1) * np.sum(mine**2))
            mine *= (self.freedom[j] + d) / (self.freedom[j] + squares)
            move = trust * (standard @ mine) / mine.sum()
            offsets = standard - move[:, None]
            spread = trust * (offsets * mine) @ offsets.T / mine.sum() + (1 - trust) * np.eye(d)
            centre[j] += root[j] @ move
            root[j] = root[j] @ np.linalg.cholesky(spread)
        share = owned.sum(axis=1) / weights.sum() + 1e-6
        return dataclasses.replace(self, share=share / share.sum(), centre=centre, root=root)

    def split(self) -> "Mixture":
        """Halve the heaviest components along their longest axes, to follow a bent posterior."""
        chosen = np.argsort(-self.share)[: min(8, MAX_COMPONENTS - len(self.share))]
        chosen = chosen[self.share[chosen] > self.share.max() / 4]
        if not len(chosen):
            return self
        axes, lengths, _ = np.linalg.svd(self.root[chosen])
        move = 0.7 * axes[:, :, 0] * lengths[:, :1]
        share, centre = self.share.copy(), self.centre.copy()
        share[chosen] /= 2
        centre[chosen] -= move
        index = np.append(np.arange(len(share)), chosen)
        centre = np.concatenate([centre, self.centre[chosen] + move])
        frame = None if self.frame is None else self.frame[index]
        return Mixture(share[index], centre, self.root[index], self.freedom[index], frame)

    @functools.cached_property
    def _standardisers(self) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of each root, and the log of each share times its density's constant."""
        d, freedom = self.dimension, self.freedom
        return np.linalg.inv(self.root), (
            np.log(self.share)
            + special.gammaln((freedom + d) / 2)
            - special.gammaln(freedom / 2)
            - d / 2 * np.log(freedom * np.pi)
            - np.linalg.slogdet(self.root)[1]
        )

    def _components(self, points: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """Each log of share times density, the standardised points (d, n) and their squares."""
        d, columns = self.dimension, np.ascontiguousarray(points.T)
        for j, (inverse, constant) in enumerate(zip(*self._standardisers, strict=True)):
            flat, freedom = columns, self.freedom[j]
            if self.frame is not None:
                turned = self.frame[j].T @ columns
                pole = np.where(np.abs(turned[0]) > 1e-50, turned[0], 1e-50)
                flat, constant = turned[1:] / pole, constant - (d + 1) * np.log(np.abs(pole))
            standard = inverse @ (flat - self.centre[j, :, None])
            squares = np.einsum("in,in->n", standard, standard)
            yield constant - (freedom + d) / 2 * np.log(1 + squares / freedom), standard, squares
