"""Baseline: polars splits a Webscope file into string columns, without conversion or validation."""

import polars as pl


def split(path, separator, column_count):
    """Return the line count. `column_count` is the maximum number of fields in a line."""
    schema = {str(column): pl.String for column in range(column_count)}
    options = {"has_header": False, "quote_char": None, "missing_columns": "insert"}
    return pl.read_csv(path, separator=separator, schema=schema, **options).height
