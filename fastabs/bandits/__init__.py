"""Contextual bandits, and their replay on logs."""
