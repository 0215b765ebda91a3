"""Drifts, diffusions, priors and the model that joins them."""
