"""Bayes factors for panels of stochastic differential equations, on JAX."""
