"""Abstraction selection: choosing a state abstraction from a library, given trajectories."""
