"""Each reducer against NumPy, on flat increments and on a panel's tiles."""

import jax
import numpy as np
import pytest
from jax.tree_util import Partial

from sdebf_jax.kernels.blocks import TotalsReducer, sum_block, sum_flat
from sdebf_jax.kernels.moments import BasisReducer
from sdebf_jax.kernels.reducers import Increment
from sdebf_jax.kernels.table import TableReducer
from sdebf_jax.model import bases, diffusions
from sdebf_jax.runtime import float64

M = 600


def increments(p, offset=0.0):
    rng = np.random.default_rng(0)
    x, dx, g = offset + rng.standard_t(3, M), rng.normal(size=M), rng.normal(size=(p, M))
    dt, sigma = rng.uniform(0.5, 2, (2, M))
    return x, dx, dt, g, sigma


def flat(reducer, x, dx, dt, g, sigma):
    return sum_flat((reducer,), Increment(x, dx, dt, g, sigma**-2))[0]


def tiled(reducer, x, dx, dt, g, sigma):
    """In a block of 1,024 whose last tile with data is part padding."""

    def padded(values, filler=0.0):
        return np.pad(
            values, [(0, 0)] * (values.ndim - 1) + [(0, 1024 - M)], constant_values=filler
        )

    block = padded(x, x[0]), padded(dx), padded(dt), padded(g, 9.0), padded(sigma, 1.0)
    shape, p = diffusions.constant().shape, len(g)
    return sum_block(128, (reducer,), shape, np.zeros(p), np.ones(p), M, *block)[0]


def waves(frequencies, x):
    return jax.numpy.stack([jax.numpy.cos(frequency * x) for frequency in frequencies])


@float64()
@pytest.mark.parametrize(("way", "p", "k"), [(flat, 1, 2), (tiled, 1, 2), (tiled, 4, 3)])
def test_a_basis_gives_u_and_v(way, p, k):
    x, dx, dt, g, sigma = data = increments(p)
    found = way(BasisReducer(Partial(waves, np.arange(float(k)))), *data)
    f = np.vstack([np.ones(M), g])[:, None] * np.cos(np.outer(range(k), x)) / sigma
    np.testing.assert_allclose(found.u, f @ (dx / sigma), atol=1e-10)
    np.testing.assert_allclose(found.V, np.einsum("akm,blm,m->akbl", f, f, dt), atol=1e-10)


@float64()
def test_the_totals_leave_out_the_padding():
    x, dx, dt, g, sigma = data = increments(2)
    found = tiled(TotalsReducer(), *data)
    terms = {"variation": dx**2 / dt, "exposure": dt, "state": abs(x) * dt}
    for name, values in terms.items():
        np.testing.assert_allclose(found[name], np.sum(values / sigma**2), rtol=1e-12)
    np.testing.assert_allclose([found["g"], found["g_squared"]], np.sum([g, g**2], 2), rtol=1e-10)


@float64()
@pytest.mark.parametrize(("way", "offset"), [(flat, 0), (flat, 1e6), (tiled, 0)])
def test_a_table_holds_the_chebyshev_moments_of_each_cell(way, offset):
    x, dx, dt, g, sigma = increments(2, offset)
    grid = bases.grid(x[:50], 16, 0.0)
    x[:15] = grid.edges[1:-1]
    found = way(TableReducer(grid), x, dx, dt, g, sigma)

    cell = np.clip(np.searchsorted(grid.edges, x, "right") - 1, 0, 15)
    left, right = grid.edges[cell], grid.edges[cell + 1]
    T = np.polynomial.chebyshev.chebvander((2 * x - left - right) / (right - left), 7)
    f, inside = np.vstack([np.ones(M), g]) / sigma, cell == np.arange(16)[:, None]
    u = np.einsum("cm,mj,am->cja", inside, T, f * dx / sigma)
    V = np.einsum("cm,mj,am,bm->cjab", inside, T, f * dt, f)
    np.testing.assert_allclose(found.u, u, rtol=1e-7, atol=1e-7)
    np.testing.assert_allclose(found.V, V, rtol=1e-7, atol=1e-7)
    assert found.outside == np.sum((x < grid.edges[0]) | (x > grid.edges[-1])) > 0
