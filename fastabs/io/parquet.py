"""Parquet files."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from fastabs._utils import progress
from fastabs._utils.errors import InputError
from fastabs.io.arrow_arrays import as_arrow, is_text
from fastabs.io.batches import TableBatch, get_batch_size
from fastabs.io.column_selection import ColumnSelection
from fastabs.io.frames import select_columns
from fastabs.io.parse_options import ParseOptions
from fastabs.io.sizes import get_max_batch_rows
from fastabs.io.streams import Member

_SAMPLE_ROWS = 256


def iter_batches(member: Member, selection: ColumnSelection, options: ParseOptions) -> Iterator[TableBatch]:
    with open_parquet(member) as (file, text_columns):
        table = pa.Table.from_batches([], file.schema_arrow)
        names = select_columns(member.name, zip(table.column_names, table.columns, strict=True), selection).column_names
        categorical_names, first_row = _get_categorical_names(file), 0
        for table in iter_parquet_tables(file, names):
            table.validate(full=True)  # The reader does not check that text is UTF-8.
            while any(map(pa.types.is_struct, table.schema.types)):
                table = table.flatten()
            columns = [as_arrow(f"the column {name!r}", table[name]) for name in names]
            columns = [
                cells.dictionary_encode() if name in categorical_names else cells
                for name, cells in zip(names, columns, strict=True)
            ]
            table = pa.table(columns, names)
            yield TableBatch.from_table(table, member.name, first_row, dictionary_columns=text_columns)
            first_row += len(table)


def _get_categorical_names(file: Any) -> set[str]:
    """Arrow's reader restores only text categories, but its writer stores the type of the others too."""
    if (encoded := (file.metadata.metadata or {}).get(b"ARROW:schema")) is None:
        return set()
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))
    return {field.name for field in schema if pa.types.is_dictionary(field.type)}


@contextmanager
def open_parquet(member: Member) -> Iterator[tuple[Any, frozenset[str]]]:
    """Yield the open file and the names of its string columns, which are read as dictionaries for speed."""
    with member.open_seekable() as file, pa.OSFile(str(member.path)) if member.path else nullcontext(file) as source:
        try:
            probe = pyarrow.parquet.ParquetFile(source)
            text_columns = [field.name for field in probe.schema_arrow if is_text(field.type)]
            reader_options = {"read_dictionary": text_columns, "buffer_size": 1 << 16, "pre_buffer": False}
            yield (
                pyarrow.parquet.ParquetFile(source, metadata=probe.metadata, **reader_options),
                frozenset(text_columns),
            )
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if getattr(error, "errno", None):
                raise
            raise InputError(f"{member.name}: {str(error).splitlines()[0]}") from None


def iter_parquet_tables(file: Any, names: Sequence[str], row_groups: Sequence[int] | None = None) -> Iterator[Any]:
    """Yield the columns `names` in tables of bounded size."""
    batch_size = get_max_batch_rows(len(names))
    if any(pa.types.is_nested(dtype) for dtype in file.schema_arrow.types):
        # The metadata of column chunks has the lists' sizes, but pyarrow aborts if it is corrupt.
        for sample in islice(file.iter_batches(_SAMPLE_ROWS, row_groups, names, use_threads=False), 1):
            batch_size = get_batch_size(sample)
    for batch in file.iter_batches(batch_size, row_groups, names, use_threads=False):
        progress.raise_if_cancelled()
        yield pa.Table.from_batches([batch])
