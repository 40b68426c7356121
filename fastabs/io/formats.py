"""The table formats. A file's format is detected from its content, never from its name."""

import re
from importlib import import_module
from typing import Any, NamedTuple

from fastabs._utils.errors import InputError
from fastabs.io.cells import format_list
from fastabs.io.inputs import Frame
from fastabs.io.parse_options import ParseOptions
from fastabs.io.streams import Member

_SNIFF_BYTES = 8192


class Format(NamedTuple):
    """A format whose files match `pattern` near their start. Its `module` is imported lazily.

    The module of a table format has `iter_batches(source, selection, options)`.
    """

    name: str
    pattern: bytes
    module: str
    is_table: bool = True

    @property
    def reader(self) -> Any:
        return import_module(f"fastabs.{self.module}")


FRAME = Format("a dataframe", b"", "io.frames")
PARQUET = Format("Parquet", rb"\APAR1", "io.parquet")
WORKBOOK = Format("a workbook", rb"\A(PK\x03\x04|\xd0\xcf\x11\xe0)", "io.workbooks")
JSON_LINES = Format("JSON Lines", rb'(?m)\A\s*(\[\s*)?\{\s*"|^\{ ?"[^"].*\}\r?$', "io.json_lines")
DELIMITED = Format("CSV", b"", "io.csv_reader")
TABLE_FORMATS = {"csv": DELIMITED, "jsonl": JSON_LINES, "parquet": PARQUET, "workbook": WORKBOOK}


def decode_head(member: Member, encoding: str | None) -> bytes:
    """Return the first bytes of `member`. Text is converted to UTF-8 without a byte order mark."""
    head = member.stream.head[:_SNIFF_BYTES]
    if encoding and not any(re.match(binary.pattern, head) for binary in (PARQUET, WORKBOOK)):
        head = head.decode(encoding, "replace").encode()
    return head.removeprefix(b"\xef\xbb\xbf")


def detect_table_format(source: Member | Frame, options: ParseOptions) -> Format:
    """Return `DELIMITED` if no other format matches."""
    if isinstance(source, Frame):
        return FRAME
    if options.format is not None:
        if options.format not in TABLE_FORMATS:
            raise InputError(f"format must be one of {format_list([*TABLE_FORMATS])}, not {options.format!r}")
        return TABLE_FORMATS[options.format]
    head = decode_head(source, options.encoding)
    candidates = (PARQUET, WORKBOOK, JSON_LINES)
    return next((candidate for candidate in candidates if re.search(candidate.pattern, head)), DELIMITED)
