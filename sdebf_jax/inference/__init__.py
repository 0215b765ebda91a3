"""Fitting, evidence, selection and model checks."""
