"""Simulation studies: designs, the limit delta, sweeps and the paper."""
