"""Converted logs: events in Parquet, with the metadata that restores a `ClickLog`."""
