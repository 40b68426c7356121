"""Cython extensions for parsing, fitting and action selection. They do not import Numba."""
