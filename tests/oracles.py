"""Slow, plain NumPy versions of the mathematics, and small random panels to apply them to."""

from decimal import Decimal, localcontext
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

import sdebf_jax as sb


class Paths(NamedTuple):
    time: np.ndarray  # (points,)
    x: np.ndarray  # (n, points)
    z: np.ndarray  # (p, n, points)

    @property
    def names(self):
        return [f"z{j}" for j in range(len(self.z))]

    def panel(self, sigma=1.0):
        covariates = dict(zip(self.names, self.z, strict=True))
        return sb.Panel.from_arrays(self.time, self.x, covariates=covariates, sigma=sigma)

    def flat(self):
        """x, dx, dt and (1, z) at the left ends."""
        x, dx = self.x[:, :-1].ravel(), np.diff(self.x).ravel()
        dt = np.tile(np.diff(self.time), len(self.x))
        return x, dx, dt, np.vstack([np.ones(len(x)), self.z[:, :, :-1].reshape(-1, len(x))])

    def statistics(self, size):
        """u and V for the powers of x, with sigma = 1."""
        x, dx, dt, g = self.flat()
        f = g[:, None] * x ** np.arange(size)[:, None]
        return f @ dx, np.einsum("lkn,mjn,n->lkmj", f, f, dt, optimize=True)


def paths(seed, n, xi, drift=lambda x: 0.5 - x, steps=40, horizon=1.0, shifts=None, rho=0.0):
    """Euler paths with sigma = 1 and len(xi) - 1 covariates that have correlation rho."""
    rng = np.random.default_rng(seed)
    p, dt = len(xi) - 1, horizon / steps
    z = np.sqrt(1 - rho) * rng.standard_normal((p, n, steps + 1))
    z += np.sqrt(rho) * rng.standard_normal((n, steps + 1))
    factor = xi[0] + np.tensordot(xi[1:], z, 1)
    added = np.tensordot(np.zeros(p) if shifts is None else shifts, z, 1)
    x = np.empty((n, steps + 1))
    x[:, 0] = 1.5 * rng.standard_normal(n)
    for t in range(steps):
        move = factor[:, t] * drift(x[:, t]) + added[:, t]
        x[:, t + 1] = x[:, t] + move * dt + np.sqrt(dt) * rng.standard_normal(n)
    return Paths(np.linspace(0, horizon, steps + 1), x, z)


def log_gaussian_mean(a, A, mean, sd):
    """log E exp(a.xi - xi'A xi / 2) for independent xi ~ N(mean, sd^2), over leading axes."""
    mean, sd = (np.broadcast_to(value, a.shape[-1:]) for value in (mean, sd))
    precision, pull = A + np.diag(sd**-2.0), a + mean / sd**2
    fit = np.sum(pull * np.linalg.solve(precision, pull[..., None])[..., 0], axis=-1)
    log_det = np.linalg.slogdet(precision)[1] + 2 * np.log(sd).sum()
    return (fit - np.sum((mean / sd) ** 2) - log_det) / 2


def product_rule(low, high, points, dimension):
    """Gauss-Legendre nodes (count, dimension) and log weights on a cube."""
    nodes, weights = special.roots_legendre(points)
    nodes, weights = low + (high - low) * (nodes + 1) / 2, (high - low) * weights / 2
    index = np.indices([points] * dimension).reshape(dimension, -1).T
    return nodes[index], np.log(weights)[index].sum(axis=1)


def grid_evidence(data, b, size, xi_law, beta_law, points=120, shift=False):
    """Evidence with xi normal, by summing the data at every node of a grid in beta.

    `beta_law` is a frozen SciPy distribution, and b(x, beta) broadcasts.
    """
    x, dx, dt, g = data.flat()
    low, high = beta_law.support()
    low, high = max(low, beta_law.ppf(1e-9)), min(high, beta_law.isf(1e-9))
    beta, log_weights = product_rule(low, high, points, size)
    values = b(x[None], beta.T[:, :, None]) + np.zeros((len(beta), 1))
    pairs = (g[:, None] * g * dt).reshape(-1, len(x)).T
    q = len(g)
    a, A = values @ (g * dx).T, (values**2 @ pairs).reshape(-1, q, q)
    if shift:  # every covariate also adds to the drift
        cross = (values @ pairs).reshape(-1, q, q)[:, :, 1:]
        own = np.broadcast_to(pairs.sum(axis=0).reshape(q, q)[1:, 1:], (len(a), q - 1, q - 1))
        a = np.hstack([a, np.tile(g[1:] @ dx, (len(a), 1))])
        A = np.block([[A, cross], [cross.mT, own]])
    heights = log_gaussian_mean(a, A, *xi_law) + beta_law.logpdf(beta).sum(axis=1)
    return special.logsumexp(heights + log_weights)


def log_integral(f, low, high, points, floor=-np.inf):
    """log of the integral of exp(f), by the trapezoid rule, zooming in wherever f matters."""
    t = np.linspace(low, high, points)
    y = f(t)
    bend = np.pad(np.abs(np.diff(y, 2)), 1, "edge")
    padded = np.pad(y, 1, constant_values=-np.inf)
    reach = y + np.where((y >= padded[:-2]) & (y >= padded[2:]), bend, 0)
    floor = max(floor, y.max() - 22)
    parts = [-np.inf]
    for start, stop in np.flatnonzero(np.diff(np.pad(reach > floor, 1))).reshape(-1, 2):
        run = slice(start, stop)
        if np.all(bend[run][reach[run] > floor + 14] < 0.7):
            parts.append(special.logsumexp(y[run][t[run] < high]) + np.log(t[1] - t[0]))
        else:
            ends = t[max(start - 1, 0)], t[min(stop, points - 1)]
            parts.append(log_integral(f, *ends, max(65, 3 * (stop - start)), floor))
    return special.logsumexp(parts)


def polar_evidence(u, V, xi_law, log_prior):
    """Evidence of a drift of one or two coefficients at any n. `log_prior` takes (points, size)."""
    size = u.shape[1]

    def along(omega):
        a, A = u @ omega, np.einsum("k,lkmj,j->lm", omega, V, omega)

        def height(s):
            r = np.exp(s)[:, None]
            inner = log_gaussian_mean(r * a, r[:, :, None] ** 2 * A, *xi_law)
            return inner + log_prior(r * omega) + size * s

        return log_integral(height, -34, 18, 417)

    if size == 1:
        return np.logaddexp(along(np.ones(1)), along(-np.ones(1)))

    def heights(angles):
        return np.array([along(np.array([np.cos(t), np.sin(t)])) for t in angles])

    angles = np.linspace(0, 2 * np.pi, 24)
    start = angles[heights(angles).argmin()]
    return log_integral(heights, start, start + 2 * np.pi, 257)


def normal_log_prior(mean, sd):
    return lambda beta: np.sum(
        -(((beta - mean) / sd) ** 2) / 2 - np.log(sd * np.sqrt(2 * np.pi)), axis=1
    )


def default_evidence(data, size):
    """The default prior's evidence, from its definition in docs/mathematics.md."""
    left = data.z[:, :, :-1]
    z = (data.z - left.mean(axis=(1, 2), keepdims=True)) / left.std(axis=(1, 2), keepdims=True)
    u, V = data._replace(z=z).statistics(size)
    law = stats.multivariate_t(shape=len(data.x) * np.linalg.inv(V[0, :, 0]), df=1)
    return polar_evidence(u, V, (0.0, 1.0), law.logpdf)


def random_statistics(rng, q, size, n):
    """(u, V) of n individuals with correlated features, often from outside the bilinear model."""
    features = rng.standard_normal((30, q, 1)) * rng.standard_normal((30, 1, size))
    features += rng.standard_normal((q, 1)) * rng.standard_normal(size)
    features *= np.exp(rng.normal(0, 0.7, (q, 1)) + rng.normal(0, 0.7, size))
    root = np.sqrt(n / 30) * features.reshape(30, -1)
    w = np.outer(rng.standard_normal(q), rng.standard_normal(size)) * rng.choice([0, 0.2, 1])
    w += rng.choice([0, 0.5]) * rng.standard_normal((q, size))
    u = root.T @ (root @ w.ravel() + rng.standard_normal(30))
    return u.reshape(q, size), (root.T @ root).reshape(q, size, q, size)


def regression(data, drift, start):
    """Estimates, errors and log likelihood by SciPy on the raw increments, for sigma = 1."""
    x, dx, dt, g = data.flat()
    found = optimize.least_squares(
        lambda theta: (dx - drift(x, g[1:], theta) * dt) / np.sqrt(dt),
        start,
        jac="3-point",
        xtol=1e-14,
        ftol=1e-14,
    )
    errors = np.sqrt(np.diag(np.linalg.inv(found.jac.T @ found.jac)))
    return found.x, errors, np.sum(dx**2 / dt) / 2 - found.cost


def precise_evidence(u, V, mean):
    """Evidence without covariates under N(mean, 1) priors, from u (k,) and V (k, k) of `Decimal`s.

    Beta is integrated out by elimination in 80 digits, which no conditioning disturbs.
    """

    def height(xi):
        pull = u * xi + Decimal(mean)
        precision, total = V * xi**2 + np.eye(len(u), dtype=int), -len(u) * Decimal(mean) ** 2
        while len(pull):
            pivot, row = precision[0, 0], precision[0, 1:]
            total += pull[0] ** 2 / pivot - pivot.ln()
            pull, precision = pull[1:] - row * pull[0] / pivot, precision[1:, 1:]
            precision = precision - np.outer(row, row) / pivot
        return float(total) / 2 + stats.norm.logpdf(float(xi), mean)

    def along(sign):
        return lambda s: s + np.array([height(Decimal(xi)) for xi in sign * np.exp(s)])

    with localcontext(prec=80):
        return np.logaddexp(*(log_integral(along(sign), -60, 4, 400) for sign in (1, -1)))


def precise_statistics(data, size):
    """`Paths.statistics` without covariates, as `Decimal`s."""
    x, dx, dt = (np.array([*map(Decimal, values)]) for values in data.flat()[:3])
    with localcontext(prec=80):
        f = np.array([x**power for power in range(size)])
        return f @ dx, (f * dt) @ f.T
