"""JSON Lines. The fields of a nested object become columns such as `user.age`."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from fastabs._utils.errors import InputError
from fastabs.io.arrow_arrays import as_arrow, escape_surrogates, gather_strings
from fastabs.io.batches import TableBatch
from fastabs.io.cells import normalize_column_name
from fastabs.io.column_selection import ColumnSelection
from fastabs.io.numbers import DecimalMark, parse_numbers
from fastabs.io.parse_options import ParseOptions
from fastabs.io.sizes import MAX_FIELDS, MAX_NESTING_DEPTH, get_max_batch_rows
from fastabs.io.streams import Member
from fastabs.io.text_blocks import TEXT_BYTES, TextBlock, iter_text_blocks
from fastabs_ext.json_tokens import Kind, Status, Tokenizer, merge_kinds, tabulate_tokens

_ERROR_BY_STATUS = {
    Status.MALFORMED: "the line is not a valid JSON object",
    Status.TOO_DEEP: f"the nesting exceeds the limit of {MAX_NESTING_DEPTH} levels",
}


def iter_batches(member: Member, selection: ColumnSelection, options: ParseOptions) -> Iterator[TableBatch]:
    """A missing field is null, so a selected field may be absent from the first blocks."""
    header: dict[str, None] = {}
    object_names: set[str] = set()
    literal_names = [name for name in ",".join(selection.patterns).split(",") if name and not {*"*?["} & {*name}]
    # A block ends before a line that starts an object, since an indented object spans several lines.
    for block in iter_text_blocks(member, options, lambda data, stop: data.rfind(b"\n{", 0, stop + 1) + 1 or stop):
        if block.first_line == 1 and block.data.lstrip().startswith(b"["):
            raise InputError(f"{member.name} is one JSON array: save it as JSON Lines, one object per line")
        fields = _Fields(member.name, selection)
        tokenizer = Tokenizer(block.data, fields.resolve_key, MAX_NESTING_DEPTH)
        tokens, records = tokenizer.read_records()
        starts, statuses, token_ends = records.T
        rows = np.flatnonzero(statuses == Status.VALID)
        if len(rows) < len(records) and not options.skip_errors:
            row = int((statuses != Status.VALID).argmax())
            raise InputError(f"{_locate_row(member.name, block, starts, row)}: {_ERROR_BY_STATUS[statuses[row]]}")
        if (skipped := len(records) - len(rows)) == len(records):
            yield TableBatch(pa.table({}), partial(_locate_row, member.name, block, starts), skipped, rows, skipped)
            continue
        kinds = dict(zip(fields.columns, merge_kinds(tokens, len(fields.columns)), strict=True))
        object_names.update(name for name, kind in kinds.items() if kind & Kind.EXPANDED)
        header |= {
            name: None
            for name in (kinds if header else fields.names)  # The first block's other names are for error messages.
            if name not in kinds or kinds[name] > (Kind.EMPTY | Kind.EXPANDED if name in object_names else 0)
        }
        seen = {*map(normalize_column_name, [*header, *selection.partition_columns])}
        late_names = [] if len(block.data) < TEXT_BYTES / 2 and block.first_line == 1 else literal_names
        names = [*header, *(name for name in late_names if normalize_column_name(name) not in seen)]
        names = [names[index] for index in selection.get_indices(member.name, names)]
        offsets, size = np.append(np.int32(0), token_ends[rows]), get_max_batch_rows(len(names))
        for start in range(0, len(rows), size):
            stop, cells = min(start + size, len(rows)), tabulate_tokens(tokens, offsets[start:][: size + 1], len(kinds))
            columns = [
                _convert_cells(name, tokenizer, cells[fields.columns[name]], kinds[name])
                if name in kinds
                else pa.nulls(stop - start)
                for name in names
            ]
            yield TableBatch(  # The offsets are from the start of the block, so only its last batch counts its rows.
                pa.table(columns, names),
                partial(_locate_row, member.name, block, starts[rows[start:stop]]),
                len(records) * (stop == len(rows)),
                rows[start:stop] if skipped or len(rows) > size else None,
                0 if start else skipped,
            )
    if header:
        selection.get_indices(member.name, list(header))


class _Fields:
    """The names of the keys in a block, and the column index of those that are selected."""

    def __init__(self, file_name: str, selection: ColumnSelection) -> None:
        self._file_name, self._selection = file_name, selection
        self.names: list[str] = []
        self.columns: dict[str, int] = {}

    def resolve_key(self, parent: int, key: bytes) -> tuple[int, bool]:
        name = escape_surrogates(json.loads(f'"{key.decode()}"', strict=False)) if b"\\" in key else key.decode()
        self.names.append(name := f"{self.names[parent]}.{name}" if parent >= 0 else name)
        is_expanded = self._selection.may_match_inside(name)
        if not self._selection.matches(name):
            return -1, is_expanded
        if self.columns.setdefault(name, len(self.columns)) == MAX_FIELDS:
            raise InputError(
                f"{self._file_name}: the field {name[:80]!r} exceeds the limit of {MAX_FIELDS:,} selected fields; "
                "name the columns without a wildcard"
            )
        return self.columns[name], is_expanded


def _convert_cells(name: str, tokenizer: Tokenizer, cells: np.ndarray, kinds: int) -> Any:
    """Convert tokens, whose kinds are among `kinds`. Only arrays and floats have another type than text."""
    kinds &= ~(Kind.EMPTY | Kind.EXPANDED)
    if kinds == Kind.ARRAY:
        offsets, elements = tokenizer.split_arrays(cells)
        values = _convert_cells(name, tokenizer, elements, merge_kinds(elements, 1)[0])
        return pa.ListArray.from_arrays(offsets, values, mask=pa.array(cells[:, 2] != Kind.ARRAY))
    if not kinds & ~(Kind.INTEGER | Kind.LITERAL | Kind.STRING):
        return gather_strings(tokenizer.text, cells)
    if not kinds & ~(Kind.INTEGER | Kind.FLOAT):
        return pa.array(parse_numbers(gather_strings(tokenizer.text, cells), DecimalMark(".")), from_pandas=True)
    is_quoted = (cells[:, 2:3] & (Kind.STRING | Kind.ESCAPED) > 0) & (cells[:, 1:2] > cells[:, :1])
    encoded = gather_strings(tokenizer.text, cells[:, :2] + is_quoted * np.array([-1, 1], np.int32)).dictionary_encode()
    distinct = json.loads(f"[{','.join(encoded.dictionary.tolist())}]", strict=False, parse_int=str)
    return as_arrow(f"the column {name!r}", distinct).take(encoded.indices)


def _locate_row(name: str, block: TextBlock, starts: np.ndarray, row: int) -> str:
    return f"{name}, line {block.first_line + block.data.count(b'\n', 0, starts[row])}"
