"""Quadratic forms, and their decomposition into goals and outcomes."""
