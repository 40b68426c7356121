"""Numba kernels for the statistics of abstraction selection."""
