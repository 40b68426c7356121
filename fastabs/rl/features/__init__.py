"""Bases, abstractions, bounds and value functions."""
