"""Fitters, each of which turns events into one immutable solution."""
