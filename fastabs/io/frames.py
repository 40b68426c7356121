"""pandas, polars and Arrow dataframes, and dicts of columns. Only the selected columns are converted."""

import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, filterfalse
from typing import Any

import numpy as np
import pyarrow as pa

from fastabs._utils.errors import InputError
from fastabs.io.arrow_arrays import as_arrow
from fastabs.io.batches import TableBatch
from fastabs.io.cells import is_empty
from fastabs.io.column_selection import ColumnSelection
from fastabs.io.inputs import Frame
from fastabs.io.parse_options import ParseOptions
from fastabs.io.sizes import MAX_FIELDS, MAX_NESTING_DEPTH


def iter_batches(frame: Frame, selection: ColumnSelection, options: ParseOptions) -> Iterator[TableBatch]:
    first_row = 0
    for table in _iter_tables(frame, selection):
        yield TableBatch.from_table(table, frame.name, first_row)
        first_row += len(table)


def _iter_tables(frame: Frame, selection: ColumnSelection) -> Iterator[Any]:
    data = frame.data
    if isinstance(data, Mapping) or hasattr(data, "iloc"):
        if getattr(data, "ndim", 2) != 2:
            raise InputError(f"source must be a table, not {type(data).__name__}")
        yield select_columns(frame.name, data.items(), selection)
    elif hasattr(data, "collect_schema"):
        header = data.collect_schema().names()
        if hasattr(data, "collect"):
            data = data.select([header[0], *filter(selection.may_match_inside, header[1:])]).collect()
        columns = {column.name: column for column in data}
        yield select_columns(frame.name, ((name, columns.get(name, ())) for name in header), selection)
    else:
        for batch in pa.RecordBatchReader.from_stream(data):
            yield select_columns(frame.name, zip(batch.schema.names, batch.columns, strict=True), selection)


def select_columns(table_name: str, columns: Iterable[tuple[Any, Any]], selection: ColumnSelection) -> Any:
    """Convert the selected `columns` to an Arrow table. The fields of structs are columns such as `user.age`."""
    leaves = [leaf for name, values in columns for leaf in _expand_fields(str(name), values, selection, 0)]
    selected = [leaves[index] for index in selection.get_indices(table_name, [name for name, _ in leaves])]
    for name, values in selected:
        if not np.iterable(values) or isinstance(values, str | Mapping):
            raise InputError(f"the column {name!r} must contain a value for each row, not {reprlib.repr(values)}")
    arrays = [as_arrow(f"the column {name!r}", values) for name, values in selected]
    if len({*map(len, arrays)}) > 1:
        raise InputError(f"the columns must have equal lengths, not {[*map(len, arrays)]}")
    return pa.table(arrays, [name for name, _ in selected])


def _expand_fields(name: str, values: Any, selection: ColumnSelection, depth: int) -> Iterator[tuple[str, Any]]:
    if not selection.may_match_inside(name) or (fields := _get_fields(name, values, selection)) is None:
        yield name, values
        return
    if depth == MAX_NESTING_DEPTH:
        raise InputError(f"the nesting of the column {name[:80]!r} exceeds the limit of {MAX_NESTING_DEPTH} levels")
    for key, field_values in fields:
        yield from _expand_fields(f"{name}.{key}", field_values, selection, depth + 1)


def _get_fields(name: str, values: Any, selection: ColumnSelection) -> Iterable[tuple[Any, Any]] | None:
    """Return the fields of a column of structs or dicts, or None for any other column."""
    dtype = getattr(values, "dtype", object)
    if str(dtype).startswith("Struct"):  # polars
        return ((field.name, field) for field in values.struct.unnest())
    values = pa.array(values) if str(dtype).startswith("struct") else values  # pandas
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return zip(values.type.names, values.flatten(), strict=True) if pa.types.is_struct(values.type) else None
    if dtype != object or not isinstance(values, Collection) or isinstance(values, str | Mapping):  # noqa: E721
        return None
    if not isinstance(next(filterfalse(is_empty, values), None), Mapping):
        return None
    rows: list[Any] = [{} if is_empty(cell) else cell for cell in values]
    if not all(isinstance(row, Mapping) for row in rows):
        return None
    keys = dict.fromkeys(chain.from_iterable(rows))
    if len(selected := {key for key in keys if selection.may_match_inside(f"{name}.{key}")}) > MAX_FIELDS:
        raise InputError(f"the column {name!r} exceeds the limit of {MAX_FIELDS:,} selected fields")
    nulls = pa.nulls(len(rows))
    return ((key, [row.get(key) for row in rows] if key in selected else nulls) for key in keys)
