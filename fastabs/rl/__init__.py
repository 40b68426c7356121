"""Bases, abstractions, selection, Sarsa(λ), options and suites."""
