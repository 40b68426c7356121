"""Kernels that compute the features of a state."""
