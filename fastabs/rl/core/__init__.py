"""Compiled and vector environments, the episode loop, and rollouts."""
