"""Splitting of text into large blocks of complete lines, in UTF-8 with LF newlines."""

import io
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastabs._utils import progress
from fastabs._utils.errors import InputError
from fastabs.io.compression import HEAD_BYTES, CorruptStreamError
from fastabs.io.parse_options import ParseOptions
from fastabs.io.sizes import MAX_LINE_BYTES
from fastabs.io.streams import Member

TEXT_BYTES = 2 << 20
# Parsing has an overhead per column and block, so a file with few lines in its head gets larger blocks.
_WIDE_FILE_LINES, _WIDE_FACTOR = 32, 12
# With on_error="skip", this replaces a line that cannot be decoded. It is invalid in every format.
UNDECODABLE_LINE = b"\0"
_ENCODING_HINT = "specify its encoding with encoding= (--encoding), such as "


class TextBlock(NamedTuple):
    """`data` has `line_count` lines, and starts at line number `first_line` of its file."""

    data: bytes
    first_line: int
    line_count: int


def iter_text_blocks(
    member: Member, options: ParseOptions, find_boundary: Callable[[bytes, int], int] = lambda data, stop: stop
) -> Iterator[TextBlock]:
    """`find_boundary(data, stop)` may move the end of a block back to a record boundary."""
    stream: Any = io.BufferedReader(member.stream)
    reader = io.TextIOWrapper(stream, options.encoding, newline="") if options.encoding else stream
    line, remainder, is_first, is_last = 1, b"", True, False
    is_wide = len(member.stream.head) == HEAD_BYTES and member.stream.head.count(b"\n") < _WIDE_FILE_LINES
    size = TEXT_BYTES * (_WIDE_FACTOR if is_wide else 1)
    try:
        while not is_last:
            progress.raise_if_cancelled()
            # Completing the last line avoids a copy of the block without it.
            parts = [reader.read(size), reader.readline(min(size, MAX_LINE_BYTES))]
            is_last = len(parts[0]) < size
            data = b"".join([remainder, *(map(str.encode, parts) if options.encoding else parts)])
            data = data.removeprefix(b"\xef\xbb\xbf" * is_first)
            if is_first and b"\0" in data[:64]:
                raise InputError(f"{member.name} is not UTF-8 text; {_ENCODING_HINT}'utf-16'")
            is_first, trailing_cr = False, b"\r" * (not is_last and data.endswith(b"\r"))
            if b"\r" in data:
                data = data.removesuffix(trailing_cr).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            _check_line_lengths(member.name, data, line)
            if is_last and data[-1:] not in b"\n":
                data += b"\n"
            stop = len(data) if is_last else find_boundary(data, data.rfind(b"\n") + 1)
            data, remainder = data[:stop], data[stop:] + trailing_cr
            if data:
                line_count = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
                yield TextBlock(_validate_utf8(member.name, data, line, options.skip_errors), line, line_count)
                line += line_count
    except CorruptStreamError as error:
        raise InputError(f"{member.name}, after line {line - 1}: {error}") from None
    except UnicodeError as error:
        raise InputError(f"{member.name} is not in the encoding {options.encoding!r}: {error}") from None


def _check_line_lengths(name: str, data: bytes, line: int) -> None:
    start = 0
    while len(data) - start > MAX_LINE_BYTES:
        if not (line_end := data.rfind(b"\n", start, start + MAX_LINE_BYTES + 1) + 1):
            line += data.count(b"\n", 0, start)
            raise InputError(f"{name}, line {line}: the line exceeds the limit of {MAX_LINE_BYTES:,} bytes")
        start = line_end


def _validate_utf8(name: str, data: bytes, line: int, skip_errors: bool) -> bytes:
    try:
        data.isascii() or data.decode()
    except UnicodeDecodeError as error:
        if not skip_errors or line == 1 + data.count(b"\n", 0, error.start) == 1:
            line += data.count(b"\n", 0, error.start)
            raise InputError(f"{name}, line {line}: the text is not UTF-8; {_ENCODING_HINT}'cp1252'") from None
        text = data.decode(errors="surrogateescape")
        return re.sub("(?m)^.*[\udc80-\udcff].*$", UNDECODABLE_LINE.decode(), text).encode()
    return data
