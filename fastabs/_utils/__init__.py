"""Validation, errors, seeds, atomic files, serialization, executors and progress reporting."""
