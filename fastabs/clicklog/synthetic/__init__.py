"""Synthetic days, whose click probabilities are known."""
