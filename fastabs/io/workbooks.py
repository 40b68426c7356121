"""Workbooks. Every visible sheet that has any of the selected columns is read, unless a sheet is named."""

import os
import pickle
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fastabs._utils.errors import InputError
from fastabs.io.arrow_arrays import as_arrow
from fastabs.io.batches import TableBatch
from fastabs.io.column_selection import ColumnSelection
from fastabs.io.csv_reader import MAX_PREAMBLE_LINES
from fastabs.io.parse_options import ParseOptions
from fastabs.io.streams import Member

type Rows = dict[int, list[Any]]

# A cell takes at least 6 bytes in a file, and under 200 while it is read.
_BASE_MEMORY_BYTES, _MEMORY_PER_FILE_BYTE = 300 << 20, 32


def iter_batches(member: Member, selection: ColumnSelection, options: ParseOptions) -> Iterator[TableBatch]:
    sheets = {name: rows for name, rows in _read_sheets(member, options.sheet).items() if rows}
    if not sheets:
        raise InputError(f"{member.name} is empty; a hidden sheet is read only if sheet= (--sheet) names it")
    headers = {name: _find_header(rows, selection) for name, rows in sheets.items()}
    _, largest_header = headers[max(sheets, key=lambda name: len(sheets[name]))]
    names = [name for name, (_, header) in headers.items() if selection.count_matches(header)]
    for name in names or [name for name, (_, header) in headers.items() if {*header} == {*largest_header}]:
        yield _make_batch(f"{member.name}, sheet {name!r}", sheets[name], *headers[name], selection, options)


def _read_sheets(member: Member, sheet: str | None) -> dict[str, Rows]:
    with member.open_seekable() as file:
        size = file.seek(0, os.SEEK_END)
        with suppress(zipfile.BadZipFile):
            size = sum(entry.file_size for entry in zipfile.ZipFile(file).infolist())
        limit = _BASE_MEMORY_BYTES + _MEMORY_PER_FILE_BYTE * size
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        script = Path(__file__).with_name("workbook_process.py")
        command = [sys.executable, "-P", str(script), str(limit), *([] if sheet is None else [sheet])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
        process = subprocess.run(command, stdin=file, capture_output=True, env=environment)
    if process.returncode:
        raise InputError(
            f"{member.name} is corrupt, or exceeds the limit of {limit >> 20:,} MiB of memory for a workbook of its "
            "size. Delete any cell far outside the table, select its sheet with sheet= (--sheet), or save it as CSV"
        )
    if isinstance(sheets := pickle.loads(process.stdout), str):
        raise InputError(f"{member.name}: {sheets}")
    return sheets


def _find_header(rows: Rows, selection: ColumnSelection) -> tuple[int, list[str]]:
    """Find the first row with the most selected names, or else with the most non-empty cells."""
    texts = {
        index: ["" if cell is ... else str(cell).removesuffix(".0").strip() for cell in rows[index]]
        for index in sorted(rows)[:MAX_PREAMBLE_LINES]
    }
    ranks = {index: (selection.count_matches(row), sum(map(bool, row[1:])) + any(row)) for index, row in texts.items()}
    matching_indices = (index for index, row in texts.items() if selection.is_satisfied_by(row))
    return (index := next(matching_indices, max(ranks, key=ranks.__getitem__))), texts[index]


def _make_batch(
    name: str, rows: Rows, header_index: int, header: list[str], selection: ColumnSelection, options: ParseOptions
) -> TableBatch:
    column_indices = selection.get_indices(name, header, include_first=True)
    selected_indices = [index for index in column_indices if selection.matches(header[index])]
    cells, data_rows, skipped = [], [], 0
    for index in sorted(rows):
        row = rows[index] + [""] * (len(header) - len(rows[index]))
        if index <= header_index or row == rows[header_index] or not any(str(cell).strip() for cell in row):
            continue
        if ... not in row or not (uncomputed := [column for column in selected_indices if row[column] is ...]):
            cells.append([None if row[column] in ("", ...) else row[column] for column in column_indices])
            data_rows.append(index)
        elif options.skip_errors:
            skipped += 1
        else:
            raise InputError(
                f"{name}, row {index + 1}: the column {header[uncomputed[0]]!r} has a formula with no cached value; "
                "open the workbook in a spreadsheet program and save it"
            )
    columns = [as_arrow(name, [row[index] for row in cells]) for index in range(len(column_indices))]
    return TableBatch(
        pa.table(columns, [header[index] for index in column_indices]),
        lambda row: f"{name}, row {data_rows[row] + 1}",
        max(rows) - header_index,
        np.array(data_rows, np.int64) - header_index - 1,
        skipped,
    )
