"""Slow, obviously right references."""
