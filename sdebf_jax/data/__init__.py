"""Panels, and reading them from tables."""
