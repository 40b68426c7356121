"""One package per log format."""
