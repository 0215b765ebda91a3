"""Inference for real panels: random effects, measurement error and exact transitions."""
