"""Spaces of models, and the ways to cover them."""
