"""Estimators of the evidence, which work on statistics alone."""
