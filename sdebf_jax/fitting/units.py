"""From the well-conditioned coordinates of the statistics back to the data's own units."""

import numpy as np

from sdebf_jax.inference.summary import Summary
from sdebf_jax.model.bases import Basis


def raw_columns(summary: Summary, weights: np.ndarray) -> np.ndarray:
    """Coefficients (..., q) of the columns (1, g), from those of the standardised columns."""
    slopes = weights[..., 1:] / np.expand_dims(summary.scale, tuple(range(weights.ndim - 1)))
    return np.concatenate([weights[..., :1] - slopes @ summary.centre[:, None], slopes], axis=-1)


def raw_terms(basis: Basis, weights: np.ndarray) -> np.ndarray:
    """The drift's own beta (..., size), from the coefficients (..., k) of psi."""
    # Terms may differ in size by many orders, which a triangular solve bears and an SVD does not.
    span, triangle = np.linalg.qr(basis.mixing)
    flat = (weights @ span).reshape(int(np.prod(weights.shape[:-1])), len(triangle))
    return np.linalg.solve(triangle, flat.T).T.reshape(*weights.shape[:-1], len(triangle))
