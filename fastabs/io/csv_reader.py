"""Delimited text, tokenized one block at a time, which supports pipes, size limits and line numbers."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastabs._utils.errors import InputError
from fastabs.io.arrow_arrays import as_numpy, gather_strings
from fastabs.io.batches import TableBatch
from fastabs.io.cells import normalize_column_name
from fastabs.io.column_selection import ColumnSelection
from fastabs.io.csv_output import ESCAPED_FORMULA
from fastabs.io.parse_options import ParseOptions
from fastabs.io.sizes import MAX_RECORD_BYTES
from fastabs.io.streams import Member
from fastabs.io.text_blocks import UNDECODABLE_LINE, TextBlock, iter_text_blocks
from fastabs_ext.csv_tokens import split_records

MAX_PREAMBLE_LINES = 100
_DELIMITERS = ",;\t|"


def iter_batches(member: Member, selection: ColumnSelection, options: ParseOptions) -> Iterator[TableBatch]:
    """Yield batches of string columns. An empty cell is null."""
    blocks = iter_text_blocks(member, options)
    header, delimiter, body = _find_header(member.name, next(blocks, TextBlock(b"", 1, 0)), selection)
    column_indices = selection.get_indices(member.name, header, include_first=True)
    parser, rest = _Parser(member.name, header, delimiter, column_indices, options.skip_errors), None
    for block in chain([body], blocks):
        if rest is not None:
            block = TextBlock(rest.data + block.data, rest.first_line, rest.line_count + block.line_count)
        batch, rest = parser.parse_block(block)
        yield batch
        if rest is not None and len(rest.data) > MAX_RECORD_BYTES:
            break
    if rest is not None:
        raise InputError(
            f"{member.name}, line {rest.first_line}: a quotation mark is not closed"
            + f" within the limit of {MAX_RECORD_BYTES:,} bytes" * (len(rest.data) > MAX_RECORD_BYTES)
        )


def _find_header(name: str, block: TextBlock, selection: ColumnSelection) -> tuple[list[str], str, TextBlock]:
    """Return the header, the delimiter, and the lines after the header."""
    lines = list(islice(io.BytesIO(block.data), MAX_PREAMBLE_LINES))
    best: dict[str, tuple[tuple[int, int], list[str], int]] = {}  # For each delimiter: a rank, cells and a line count.
    for line_index, line in enumerate(lines):
        for delimiter in [separator for separator in _DELIMITERS if separator.encode() in line] or ",":
            reader = csv.reader(map(bytes.decode, lines[line_index:]), delimiter=delimiter, skipinitialspace=True)
            with suppress(csv.Error):
                cells = [_unescape_formula(cell).strip() for cell in next(reader)]
                # If no selected name is present, the header is the first line with the most non-empty cells.
                rank = selection.count_matches(cells), sum(map(bool, cells[1:])) + any(cells)
                if rank > best.get(delimiter, [(0, 0)])[0]:
                    best[delimiter] = rank, cells, line_index + reader.line_num
        if any(selection.is_satisfied_by(cells) for _, cells, _ in best.values()):
            break
    if not best:
        raise InputError(f"{name} is empty, or has no header in its first {MAX_PREAMBLE_LINES} lines")

    def rank_delimiter(delimiter: str) -> tuple[int, ...]:
        """Decimal commas can split a row into more cells than the header has, but not into more names."""
        (match_count, cell_count), cells, _ = best[delimiter]
        return match_count, cell_count > 1, sum(cell[:1].isalpha() for cell in cells), cell_count

    _, header, line_count = best[delimiter := max(best, key=rank_delimiter)]
    body = block.data[sum(map(len, lines[:line_count])) :]
    return header, delimiter, TextBlock(body, block.first_line + line_count, block.line_count - line_count)


class _Parser:
    def __init__(
        self, name: str, header: list[str], delimiter: str, column_indices: list[int], skip_errors: bool
    ) -> None:
        self._name, self._delimiter, self._skip_errors = name, delimiter, skip_errors
        self._keys, self._names = [*map(normalize_column_name, header)], [header[index] for index in column_indices]
        self._slots = np.full(len(header), -1, np.int32)
        self._slots[column_indices] = range(len(column_indices))
        self._has_trailer: bool | None = None  # Whether the rows end in a delimiter that the header lacks.
        initials = "".join(
            name[:1].lower() + name[:1].upper() for name in header if len(name) > 3 or not name.isdigit()
        )
        self._is_header_initial = np.zeros(256, bool)
        self._is_header_initial[list(f' \t\n"\ufeff{delimiter}{initials}'.encode() + UNDECODABLE_LINE)] = True

    def parse_block(self, block: TextBlock) -> tuple[TableBatch, TextBlock | None]:
        """Return the complete records, and the lines of a last record whose quote is still open."""
        split, width = partial(split_records, block.data, block.line_count, ord(self._delimiter)), len(self._slots)
        text, spans, records, size, line_count = split(self._slots, bool(self._has_trailer))
        starts, lines, cell_counts, flags = records.T
        if self._has_trailer is None and (count := len(counts := cell_counts[cell_counts > 0][:MAX_PREAMBLE_LINES])):
            self._has_trailer = bool((counts == width + 1).all()) and split(self._slots, True)[1].shape[1] >= count
            if self._has_trailer:
                return self.parse_block(block)
        locate_record = partial(_locate_line, self._name, block.first_line, lines)
        for record in np.flatnonzero(flags)[:1].tolist():  # The rows in it cannot be counted, so it is never skipped.
            reason = f"joins {flags[record]} lines that appear to be separate rows"
            reason = reason if flags[record] > 0 else "is not closed, or has text after it"
            raise InputError(f"{locate_record(record)}: a quotation mark {reason}")
        is_valid, is_malformed = cell_counts == width, (cell_counts != width) & (cell_counts > 0)
        full_records, headers = np.flatnonzero(is_valid), []
        for record in full_records[self._find_suspect_rows(text, spans)].tolist():
            cells = self._split_keys(line := block.data[starts[record] : block.data.index(b"\n", starts[record])])
            if line == UNDECODABLE_LINE:
                is_valid[record], is_malformed[record] = False, True
            elif cells == self._keys:
                is_valid[record] = False
                headers.append(record)
            elif sorted(cells) == sorted(self._keys):
                raise InputError(f"{locate_record(record)}: this header has the columns in another order")
        if (skipped := int(is_malformed.sum())) and not self._skip_errors:
            record = int(is_malformed.argmax())
            reason = "has more cells" if cell_counts[record] > width else "is truncated: it has fewer cells"
            raise InputError(f"{locate_record(record)}: the line {reason} than the header")
        rows = full_records[is_valid[full_records]] if headers or skipped else full_records
        spans = spans if len(rows) == len(full_records) else spans.compress(is_valid[full_records], axis=1)
        batch = TableBatch(
            pa.table(_gather_columns(text, spans), self._names),
            partial(_locate_line, self._name, block.first_line, lines if len(rows) == len(lines) else lines[rows]),
            len(records),  # As in pandas, only blank lines are not counted as rows.
            None if len(rows) == len(records) else rows,
            skipped,
            self._delimiter,
            file_ends=tuple(rows.searchsorted(headers).tolist()),  # Concatenated files.
        )
        rest = TextBlock(block.data[size:], block.first_line + line_count, block.line_count - line_count)
        return batch, rest if rest.data else None

    def _find_suspect_rows(self, text: bytearray, spans: np.ndarray) -> np.ndarray:
        """Find the rows that may be a repeated header, from the first byte of each cell."""
        rows, data = np.arange(spans.shape[1]), np.frombuffer(text, np.uint8)
        for starts in spans[::-1, :, 0]:
            if not len(rows := rows[self._is_header_initial.take(data.take(starts[rows]))]):
                break
        return rows

    def _split_keys(self, record: bytes) -> list[str]:
        with suppress(csv.Error):  # A cell over the limit of the csv module is not a column name.
            rows = csv.reader([record.decode().lstrip("\ufeff")], delimiter=self._delimiter, skipinitialspace=True)
            return [*map(normalize_column_name, next(rows, [])[: len(self._keys)])]
        return []


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and re.match(ESCAPED_FORMULA, cell) else cell


def _gather_columns(text: bytearray, spans: np.ndarray) -> list[pa.StringArray]:
    """A quoted cell loses the apostrophe that `write_csv` puts before a formula."""
    columns = [gather_strings(text, column_spans) for column_spans in spans]
    data = np.frombuffer(text, np.uint8)
    for index, cells in enumerate(columns if b"'" in text else ()):
        starts = spans[index, :, 0]
        if (is_escaped := (data[starts] == ord("'")) & (data[starts - 1] == ord('"'))).any():
            starts += is_escaped & as_numpy(pc.match_substring_regex(cells, ESCAPED_FORMULA), False)
            columns[index] = gather_strings(text, spans[index])
    return columns


def _locate_line(name: str, first_line: int, lines: np.ndarray, row: int) -> str:
    return f"{name}, line {first_line + int(lines[row])}"
