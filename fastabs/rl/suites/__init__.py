"""Grids of settings, each run over many seeds."""
