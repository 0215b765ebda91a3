"""Estimating the diffusion, and choosing its family."""
