"""A CSV writer that escapes spreadsheet formulas (CSV injection)."""

import re
from collections.abc import Iterable, Sequence
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastabs._utils.atomic_files import FilePath, open_atomic

_FORMULA_PREFIX = r"(?:[\t\r\n]|[ \t\r\n]*[-=+@＝＋＠－])"
# The CSV reader removes one apostrophe from such a cell, so text that already has this form is escaped too.
ESCAPED_FORMULA = f"^'+{_FORMULA_PREFIX}"
_NEEDS_ESCAPE = re.compile(rf"(?!-[0-9]+(\.[0-9]+)?\Z)'*{_FORMULA_PREFIX}")  # A negative number is safe.
_TEXT = pa.large_string()


def write_csv(path: FilePath, header: Sequence[str], blocks: Iterable[Sequence[Any]]) -> int:
    """Write blocks of columns atomically, and return the number of rows.

    Text is always quoted and numbers never are. A formula is escaped with a leading apostrophe.
    """
    row_count = 0
    with open_atomic(path) as file:
        file.write(_format_lines([[name] for name in header]))
        for columns in blocks:
            file.write(_format_lines(columns))
            row_count += len(columns[0])
    return row_count


def _format_cell(cell: Any) -> str:
    if cell is None or isinstance(cell, Number | np.bool_):
        return "" if cell is None else str(cell)
    text = f"'{cell}" if isinstance(cell, str) and _NEEDS_ESCAPE.match(cell) else str(cell)
    return '"' + text.replace('"', '""') + '"'


def _format_column(column: Any) -> Any:
    array = np.asarray(column)
    if array.dtype.kind not in "iuf":
        cells = array.tolist()
        texts = {cell: _format_cell(cell) for cell in set(cells)}
        return pa.array([texts[cell] for cell in cells], _TEXT)
    # Arrow formats numbers six times as fast as Python, but writes the float 1.0 as 1.
    digits = pa.array(array).cast(_TEXT)
    if array.dtype.kind == "f" and (array == np.rint(array)).any():
        return pc.replace_substring_regex(digits, r"^-?\d+$", r"\0.0")
    return digits


def _format_lines(columns: Sequence[Any]) -> Any:
    comma, empty, newline = (pa.scalar(text, _TEXT) for text in (",", "", "\n"))
    rows = pc.binary_join_element_wise(*map(_format_column, columns), comma)
    lines = pc.binary_join_element_wise(rows, empty, newline)
    return lines.buffers()[2][: pc.sum(pc.binary_length(lines), min_count=0).as_py()]
