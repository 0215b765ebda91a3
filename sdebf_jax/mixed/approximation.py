"""A normal approximation to a model's posterior, and a map that turns normals into its draws.

The likelihood is taken to be normal in coordinates u, which are the coefficients themselves and
log(v + v_0) for a variance v. Here v_0 is the sampling variance that blurs v. Expectation
propagation then replaces each parameter's prior by a normal factor in u, its site.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import interpolate, special

from sdebf_jax.mixed import mode as modes
from sdebf_jax.mixed.laws import Logistic
from sdebf_jax.mixed.mode import Mode, solve

SWEEPS, DAMPING = 12, 0.7
GRID = (np.arange(160) + 0.5) / 160
GRID_REACH = 8.0  # standard deviations
KNOTS = np.linspace(-3.5, 3.5, 29)  # normal scores at which a standard deviation's law is matched
FLAT = 0.01  # the share of that law which is uniform from zero, so that it reaches a ridge's end
RIDGE_LEFT = 0.3, 0.05  # the shares of a variance that are left, at two points along its ridge
FLATTEST = 1e-3  # a site's least precision, as a share of the posterior's


class Sites(NamedTuple):
    """Each is exp(constant + slope u - precision u^2 / 2), of u less its value at the mode."""

    constant: np.ndarray
    slope: np.ndarray
    precision: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Approximation:
    """The posterior about a mode, for all D parameters.

    Attributes:
        mode: The mode.
        laws: The prior.
        blur: (D,): v_0 of each variance.
        gradient, information: The likelihood's, in u.
        sites: Those of the entries that the mode frees. The rest have their priors' moments.
        marginals: (D, knots): each variance's log standard deviation at the normal scores `KNOTS`.
    """

    mode: Mode
    laws: Logistic
    blur: np.ndarray
    gradient: np.ndarray
    information: np.ndarray
    sites: Sites
    marginals: np.ndarray

    def coordinates(self, theta: np.ndarray) -> np.ndarray:
        """u less its value at the mode, for theta (..., D)."""
        return _coordinates(theta, self.mode.point.theta, self.blur, self.laws.squared)

    def distance(self, thetas: np.ndarray) -> np.ndarray:
        """(count,): the squared distance of each beta from the mode's, in standard errors."""
        family, free = self.mode.family, self.mode.free
        beta = np.isin(np.arange(len(family)), family.at.beta) & free
        offsets = (thetas - self.mode.point.theta)[:, beta]
        covariance = self.normal[1][np.ix_(beta[free], beta[free])]
        return np.sum(offsets.T * solve(covariance, offsets.T), axis=0)

    def log_evidence(self, free: np.ndarray) -> np.ndarray:
        """(models,): of the models that free the entries `free` (models, D) and hold the rest.

        The entries that all of them free are integrated out once.
        """
        common, rest = free.all(axis=0), free.any(axis=0) & ~free.all(axis=0)
        # Measured from the held values, an entry that a model lacks is zero.
        held = np.where(common, 0, self.coordinates(self.mode.family.held))
        constant, slope, precision = self.sites
        a = self.gradient + slope - self.information @ held - precision * held
        base = self.mode.value + held @ (self.gradient - self.information @ held / 2)
        each = constant + held * (slope - precision * held / 2) + math.log(2 * math.pi) / 2
        unit = (np.diagonal(self.information) + precision) ** -0.5
        A = (self.information + np.diag(precision)) * np.outer(unit, unit)
        a, each = a * unit, each + np.log(unit)

        inner, cross = A[np.ix_(common, common)], A[np.ix_(common, rest)]
        pulled = np.linalg.solve(inner, np.column_stack([a[common], cross]))
        base += (a[common] @ pulled[:, 0] - np.linalg.slogdet(inner)[1]) / 2
        a, A = a[rest] - cross.T @ pulled[:, 0], A[np.ix_(rest, rest)] - cross.T @ pulled[:, 1:]
        on = free[:, rest]
        a, A = a * on, np.where(on[:, :, None] & on[:, None], A, np.eye(len(a)))
        fit = np.sum(a * np.linalg.solve(A, a[:, :, None])[:, :, 0], axis=1)
        return base + free @ each + (fit - np.linalg.slogdet(A)[1]) / 2

    def moved(self, free: np.ndarray) -> Mode:
        """The same quadratic about its mode in the model that frees the entries `free` (D,)."""
        mode, squared = self.mode, self.laws.squared
        theta, held = mode.point.theta, mode.family.held
        u = np.where(free, 0, self.coordinates(held))
        precision = (self.information + np.diag(self.sites.precision))[np.ix_(free, free)]
        u[free] = solve(precision, -(self.information @ u)[free])
        variance = np.maximum((theta + self.blur) * np.exp(u.clip(-30, 3)) - self.blur, theta / 4)
        there = np.where(free, np.where(squared, variance, theta + u), held)
        u, stretch = self.coordinates(there), np.where(squared & free, there + self.blur, 1)
        rise = self.gradient - self.information @ u
        return dataclasses.replace(
            mode,
            point=mode.point._replace(theta=there),
            free=free,
            value=mode.value + u @ (self.gradient + rise) / 2,
            gradient=rise / stretch,
            information=self.information / np.outer(stretch, stretch),
        )

    @functools.cached_property
    def normal(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and covariance of the free entries of u."""
        return _normal(self.gradient, self.information, self.sites, self.mode.free)

    @np.errstate(all="ignore")
    def transport(self, normals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points theta (count, D) from `normals` (count, free), and the map's log Jacobians.

        Standard normals give about the posterior. The variances come first, with their own
        marginals and a normal copula, and the coefficients are normal given them, and as wide as
        they make them. The Jacobian is that of the coefficients and the log standard deviations.
        """
        free, mean = self.mode.free, self.normal[0]
        outer, (copula, regression, root) = self.laws.squared[free], self._factors
        scores, marginals = normals[:, outer] @ copula.T, self.marginals[free][outer]
        cell = np.searchsorted(KNOTS[1:-1], scores)
        each = np.arange(len(marginals))
        slopes = (np.diff(marginals) / np.diff(KNOTS))[each, cell]
        log_sd = marginals[each, cell] + slopes * (scores - KNOTS[cell])

        theta = np.tile(self.mode.point.theta, (len(normals), 1))
        theta[:, free & self.laws.squared] = np.exp(2 * log_sd.clip(-300, 300))
        u = self.coordinates(theta)[:, free][:, outer]
        # The start's mean is blurred by its variance and the error's together.
        rest, blurring = self.mode.family.at.nuisance, theta.copy()
        blurring[:, rest.start_variance] += theta[:, rest.error] - self.mode.point.theta[rest.error]
        widening = self.coordinates(blurring.clip(0))[:, free][:, outer] @ self._dependence.T / 2
        spread = (normals[:, ~outer] * np.exp(widening)) @ root.T
        theta[:, free & ~self.laws.squared] += (
            mean[~outer] + (u - mean[outer]) @ regression + spread
        )
        volume = sum(np.log(np.diagonal(L)).sum() for L in (copula, root))
        return theta, volume + np.log(slopes).sum(axis=1) + widening.sum(axis=1)

    def ridges(self) -> np.ndarray:
        """Normals (count, free) at which one variance is small, and the others make up for it.

        The data often fix only a sum of variances, as of the start's and the error's. That ridge
        is straight in the variances, so in u it bends far away from the normal law.
        """
        squared, outer = self.mode.free & self.laws.squared, self.laws.squared[self.mode.free]
        v, stretch = self.mode.point.theta[squared], (self.mode.point.theta + self.blur)[squared]
        covariance = self.normal[1][np.ix_(outer, outer)] * np.outer(stretch, stretch)
        falls = covariance * (v / np.diagonal(covariance))[:, None]  # as each row's v goes to zero
        points = np.vstack([np.maximum(v - (1 - left) * falls, left * v) for left in RIDGE_LEFT])
        scores = [
            interpolate.make_interp_spline(marginal, KNOTS, k=1)(np.log(column) / 2)
            for marginal, column in zip(self.marginals[squared], points.T, strict=True)
        ]
        normals = np.zeros((len(points), len(outer)))
        normals[:, outer] = np.linalg.solve(self._factors[0], np.reshape(scores, points.T.shape)).T
        return normals

    @functools.cached_property
    def _dependence(self) -> np.ndarray:
        """`mode.dependence` of the free coefficients on the free variances."""
        mode, squared = self.mode, self.laws.squared
        at = mode.point.theta, mode.free, mode.information, mode.erosion
        found = modes.dependence(mode.family, *at)
        return found[np.ix_(mode.free & ~squared, mode.free & squared)]

    @functools.cached_property
    def _factors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The root of the copula's correlation, and the coefficients' regression and root."""
        outer, covariance = self.laws.squared[self.mode.free], self.normal[1]
        # The covariates' terms come last, so that models which differ in them agree in the rest.
        order = np.append(np.flatnonzero(outer), np.flatnonzero(~outer)[::-1])
        sd = np.sqrt(np.diagonal(covariance))
        correlation = (covariance / np.outer(sd, sd))[np.ix_(order, order)]
        L, count = np.linalg.cholesky(correlation + 1e-12 * np.eye(len(sd))), outer.sum()
        copula = L[:count, :count]
        cross, own = L[count:, :count][::-1], L[count:, count:][::-1, ::-1]
        regression = np.linalg.solve(copula.T, cross.T) * np.outer(1 / sd[outer], sd[~outer])
        return copula, regression, own * sd[~outer, None]


@np.errstate(all="ignore")
def approximate(mode: Mode, laws: Logistic, share: float = 1.0) -> Approximation:
    """Expectation propagation, with each parameter's tilted law on a grid.

    `share` is how much of the data the mode's quadratic holds.
    """
    family, theta, free, squared = mode.family, mode.point.theta, mode.free, laws.squared
    blur = modes.blur(family, theta, mode.information)
    stretch = np.where(squared, np.where(free, theta + blur, 0), 1)
    gradient, information = mode.gradient * stretch, mode.information * np.outer(stretch, stretch)

    # An entry that this model holds keeps a normal law with its prior's variance.
    variance, offset = (math.pi * laws.scale) ** 2 / 3, laws.centre - theta
    constant = -(np.log(2 * math.pi * variance) + offset**2 / variance) / 2
    sites = Sites(constant, offset / variance, 1 / variance)
    own = laws.take(free)
    slope, precision = own.slope_and_precision(theta[free])
    sites.slope[free], sites.precision[free] = slope * stretch[free], precision * stretch[free] ** 2
    if not mode.converged:  # the gradient is that of a rough surface, and leads nowhere
        gradient[free] = -sites.slope[free]

    there, v0, is_variance = theta[free, None], blur[free, None], own.squared[:, None]
    columns = Logistic(*(field[:, None] for field in own))
    for _ in range(SWEEPS):
        mean, covariance = _normal(gradient, information, sites, free)
        spread = np.diagonal(covariance)
        cavity = (  # the precision and the slope of each marginal without its site
            np.maximum(1 / spread - sites.precision[free], 0),
            mean / spread - sites.slope[free],
        )
        ends = mean[:, None] + GRID_REACH * np.sqrt(spread)[:, None] * np.array([-1, 1])
        as_sd = np.sqrt(((there + v0) * np.exp(ends.clip(max=50)) - v0).clip(0))
        as_sd[:, 1] = as_sd[:, 1].clip(np.sqrt(there[:, 0]), as_sd[:, 0] + 20 * own.scale)
        low, high = np.where(is_variance, as_sd, there + ends).T
        roots = low[:, None] + (high - low)[:, None] * GRID
        u = _coordinates(np.where(is_variance, roots**2, roots), there, v0, is_variance)
        logs = columns.log_density(roots) + u * (cavity[1][:, None] - cavity[0][:, None] * u / 2)
        weights = special.softmax(logs, axis=1)
        first = np.sum(weights * u, axis=1)
        second = np.sum(weights * (u - first[:, None]) ** 2, axis=1).clip(1e-4 * spread)
        precision = np.maximum(1 / second - cavity[0], FLATTEST / second)
        slope = first * (cavity[0] + precision) - cavity[1]
        sites.precision[free] += DAMPING * (precision - sites.precision[free])
        sites.slope[free] += DAMPING * (slope - sites.slope[free])

    # With its constant, a site times its cavity has the mass of the prior times that cavity.
    mass = special.logsumexp(logs, axis=1) + np.log((high - low) / len(GRID))
    precision, slope = cavity[0] + sites.precision[free], cavity[1] + sites.slope[free]
    sites.constant[free] = mass - (slope**2 / precision + np.log(2 * math.pi / precision)) / 2
    marginals = np.zeros((len(theta), len(KNOTS)))
    for j, index in zip(np.flatnonzero(own.squared), np.flatnonzero(free & squared), strict=True):
        edges = np.append(0, np.linspace(low[j], high[j], len(GRID) + 1))
        below = (1 - FLAT) * np.append([0, 0], np.cumsum(weights[j])) + FLAT * edges / high[j]
        marginals[index] = np.log(np.interp(special.ndtr(KNOTS), below, edges))
    return Approximation(mode, laws, blur, gradient, information, sites, marginals)


def _coordinates(
    theta: np.ndarray, mode: np.ndarray, blur: np.ndarray, squared: np.ndarray
) -> np.ndarray:
    with np.errstate(all="ignore"):
        logs = np.nan_to_num(np.log((theta + blur) / (mode + blur)), posinf=0, neginf=0)
    return np.where(squared, logs, theta - mode)


def _normal(
    gradient: np.ndarray, information: np.ndarray, sites: Sites, free: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    precision = (information + np.diag(sites.precision))[np.ix_(free, free)]
    covariance = solve(precision, np.eye(len(precision)))
    return covariance @ (gradient + sites.slope)[free], (covariance + covariance.T) / 2
