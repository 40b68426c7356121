"""A whole table in memory, as scalar columns that are parsed on request."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats, Ints
from fastabs.io.arrow_arrays import Vocabulary, as_arrow, is_list, is_text, split_lists, to_plain_array
from fastabs.io.batches import RowErrors, TableBatch, concat_batches, read_batches
from fastabs.io.column_selection import ColumnSelection
from fastabs.io.column_types import infer_column_type
from fastabs.io.inputs import describe_inputs, find_inputs, iter_contents
from fastabs.io.numbers import BOOLEAN_LITERALS, DecimalMark, parse_numbers
from fastabs.io.parse_options import ParseOptions
from fastabs.io.total_rows import flag_total_rows


class Table:
    """The columns of `source` for which `is_selected(name)`. A vector `x` becomes the columns `x[0]`, `x[1]`, …"""

    def __init__(self, source: Any, is_selected: Callable[[str], bool], options: ParseOptions) -> None:
        inputs = find_inputs(source)
        batches = [*filter(len, read_batches(iter_contents(inputs), ColumnSelection(is_optional=is_selected), options))]
        if not batches:
            raise InputError(f"{describe_inputs(inputs)} has no rows")
        self._rows = concat_batches([replace(batch, table=pa.table([pa.nulls(len(batch))], [""])) for batch in batches])
        for header in (batch.table.column_names for batch in batches):
            if len({*header}) < len(header):
                raise InputError(f"{describe_inputs(inputs)} has two columns named {max(header, key=header.count)!r}")
        for errors in map(RowErrors, batches):
            flag_total_rows(errors, message="so the row seems to be a total. Remove it")
            if errors:
                raise errors.to_exception()
        names = dict.fromkeys(chain.from_iterable(batch.table.column_names for batch in batches))
        columns = {name: _concat_column(name, batches) for name in names}
        self._columns = dict(chain.from_iterable(map(_split_vectors, columns, columns.values(), strict=True)))
        self._vector_names = self._columns.keys() - names
        self._decimal = DecimalMark(options.decimal, batches[0].delimiter)
        numeric = (cells for cells in columns.values() if is_text(cells.type) and infer_column_type(cells) == "number")
        self._decimal.infer_from(numeric, self._rows)
        self.names, self.locate_row = [*self._columns], self._rows.locate_row

    def __len__(self) -> int:
        return len(self._rows)

    def is_numeric(self, name: str) -> bool:
        return infer_column_type(self._columns[name]) in ("number", None)

    def parse_floats(self, name: str, words: dict[str, float] = BOOLEAN_LITERALS) -> Floats:
        """A missing value is NaN, and a cell that is not a number is infinite."""
        decimal = DecimalMark(".") if name in self._vector_names else self._decimal
        return parse_numbers(self._columns[name], decimal, words, name)

    def encode_values(self, name: str) -> tuple[Ints, list[str]]:
        """Return a code for each cell, and the normalized text of each code. An empty cell has code 0."""
        vocabulary = Vocabulary(name, len(self), "values")
        return vocabulary.encode(self._columns[name]).astype(np.int64), vocabulary.texts

    def check_cells(self, name: str, is_invalid: np.ndarray, requirement: str) -> None:
        """Raise an error with the location and the content of the first invalid cell, if there is one."""
        if is_invalid.any():
            errors = RowErrors(replace(self._rows, table=pa.table({name: self._columns[name]})))
            errors.add(is_invalid, name, requirement + self._decimal.format_hint(self._columns[name], is_invalid))
            raise errors.to_exception()


def _concat_column(name: str, batches: Sequence[TableBatch]) -> Any:
    """A batch that lacks the column has nulls."""
    parts = [
        to_plain_array(batch.table[name] if name in batch.table.column_names else pa.nulls(len(batch)))
        for batch in batches
    ]
    dtype, *other_types = {part.type for part in parts if part.null_count < len(part)} or [pa.string()]
    if other_types:
        return as_arrow(f"the column {name!r}", [cell for part in parts for cell in part.tolist()])
    return pa.concat_arrays([part if part.type == dtype else pa.nulls(len(part), dtype) for part in parts])


def _split_vectors(name: str, cells: Any) -> Iterator[tuple[str, Any]]:
    """Flatten nested lists in row-major order. A column whose lists differ in length is left as it is."""
    elements, offsets = cells, np.arange(len(cells) + 1)
    is_bracketed = is_text(cells.type) and pc.starts_with(cells.drop_null()[:1], "[").true_count
    if is_bracketed:
        elements = pc.replace_substring_regex(cells, r"[\[\],\s]+", " ")
    while is_bracketed or is_list(elements.type):
        lists, is_bracketed = split_lists(elements, split_on_spaces=True), False
        elements, offsets = lists.elements, np.append(0, lists.sizes.cumsum())[offsets]
    sizes = np.diff(offsets)
    if elements is cells or not (width := sizes.max()) or ((sizes != width) & (sizes > 0)).any():
        yield name, cells
        return
    for index in range(width):
        yield f"{name}[{index}]", to_plain_array(elements.take(pa.array(offsets[:-1] + index, mask=sizes == 0)))
