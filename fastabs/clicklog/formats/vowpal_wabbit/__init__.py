"""Vowpal Wabbit's contextual-bandit logs. Each format is parsed to `Example`s, which `reader` turns into events."""
