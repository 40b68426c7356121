"""Reader of Webscope text. Python opens and decompresses files, and the compiled parser parses the lines."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from fastabs._utils import progress
from fastabs._utils.errors import InputError
from fastabs._utils.executors import has_spare_core
from fastabs.clicklog import limits
from fastabs.clicklog.encoding import Encoder
from fastabs.clicklog.events import Part, ProgressCallback
from fastabs.clicklog.feature_matrix import FeatureMatrix
from fastabs.clicklog.feature_names import Features, make_numbered_features
from fastabs.clicklog.formats.webscope.line_blocks import LineBlock, LineTooLongError, iter_line_blocks
from fastabs.clicklog.log import ClickLog, make_unchecked_log, replace_fields
from fastabs.clicklog.pools import Pools, sort_pools
from fastabs.clicklog.ragged import find_unique_codes
from fastabs.clicklog.read_options import ReadOptions
from fastabs.clicklog.scanning.chunk_store import ChunkStore, StoredChunk, assign_first_rows
from fastabs.clicklog.scanning.line_counts import LineCounts
from fastabs.clicklog.user_chunk import Users
from fastabs.io.compression import CorruptStreamError
from fastabs.io.provenance import Provenance
from fastabs.io.sizes import MAX_BATCH_CELLS, MAX_BATCH_ROWS
from fastabs.io.streams import Member, Source, iter_members
from fastabs_ext.webscope import LineError, Parser

RANGE_BYTES = 128 << 20

_TABLE_HINT = (
    "If this is a table, name its columns with action= and reward= (--action, --reward). A table needs a header row, "
    "and commas, semicolons, tabs or bars as delimiters; see format= (--format)"
)
_ERROR_MESSAGES = {
    "time": "expected a time in integer seconds, found {token}",
    "article": "expected the id of the article shown, found {token}",
    "click": "the click must be 0 or 1, not {token}",
    "user": "expected '|user', found {token}",
    "flag": "expected a feature's number, found {token}",
    "value": "expected a feature as number:value, found {token}",
    "pool": "expected '|' and the id of an article, found {token}",
    "overflow": "the number in {token} is too large",
    "feature": f"the feature number in {{token}} is 0 or too large; the limit is {limits.MAX_FEATURE_INDEX:,}",
    "duplicate": "{token} is listed twice",
    "not in pool": "the article shown, {token}, is missing from its pool",
    "changed": "the features of {token} differ from those on earlier lines; is the line truncated?",
    "truncated": "the line is truncated: its pool ends at {token}, a prefix of the previous line's pool",
    "pool size": f"the pool exceeds the limit of {limits.MAX_POOL_SIZE:,} articles",
    "actions": f"{{token}} exceeds the limit of {limits.MAX_ACTIONS:,} articles, or {MAX_BATCH_CELLS:,} values",
}


def load_chunks(
    files: Iterable[Member], options: ReadOptions, store: ChunkStore, counts: LineCounts
) -> list[StoredChunk]:
    chunks = (chunk for member in files for chunk in read_member_chunks(member, options.skip_errors))
    return list(assign_first_rows(map(store.add_chunk, counts.count_chunks(chunks))))


def read_users(member: Member, features: Features, options: ReadOptions) -> Iterator[Users]:
    return (Users.from_log(log, Encoder(features)(log)) for log in read_member_chunks(member, skip=False))


def make_parts(source: Source, first: Member, options: ReadOptions) -> list[Part]:
    """Return one part or, for a large uncompressed file, one per line-aligned byte range."""
    skip = options.skip_errors
    if first.path is None or source.size is None or source.size <= RANGE_BYTES:
        return [_FilePart(source, skip)]
    part_count = -(-source.size // RANGE_BYTES)
    boundaries = {0, source.size}
    with source.open() as file:
        for offset in (source.size * k // part_count for k in range(1, part_count)):
            file.seek(offset)
            if (newline_index := file.read(1 << 16).find(b"\n")) >= 0:
                boundaries.add(offset + newline_index + 1)
    return [_ByteRangePart(source, skip, start, stop, first.provenance) for start, stop in pairwise(sorted(boundaries))]


@dataclass(frozen=True)
class _FilePart(Part):
    source: Source
    skip: bool

    @property
    def nbytes(self) -> int:
        return self.source.size or 0

    def iter_chunks(self, advance: ProgressCallback) -> Iterator[ClickLog]:
        for member in iter_members(self.source, advance):
            is_pipe = self.source.size is None  # A thread that blocks on a pipe cannot be cancelled.
            yield from read_member_chunks(member, self.skip, member.path is None and not is_pipe and has_spare_core())


@dataclass(frozen=True)
class _ByteRangePart(Part):
    source: Source
    skip: bool
    start: int
    stop: int
    provenance: Provenance

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    def iter_chunks(self, advance: ProgressCallback) -> Iterator[ClickLog]:
        with self.source.open() as file:
            file.seek(self.start)
            try:
                for chunk in _parse_blocks(
                    _report_progress(iter_line_blocks(file.read, self.nbytes), advance), self.skip
                ):
                    yield replace_fields(chunk, provenance=self.provenance)
            except _ParseError as error:
                file.seek(0)
                raise error.to_input_error(self.source.name, _count_lines(file, self.start)) from None


def read_member_chunks(member: Member, skip: bool, prefetch: bool = False) -> Iterator[ClickLog]:
    event_count, provenance = 0, member.provenance
    try:
        with closing(iter_line_blocks(member.stream.read1, prefetch=prefetch)) as blocks:
            for chunk in _parse_blocks(blocks, skip):
                event_count += len(chunk)
                yield replace_fields(chunk, provenance=provenance)
    except _ParseError as error:
        raise error.to_input_error(member.name) from None
    if not event_count and not skip:
        raise InputError(f"{member.name} holds no events")


class _ParseError(Exception):
    """`args` is the number of preceding lines, and the message."""

    def to_input_error(self, name: str, line_offset: int = 0) -> InputError:
        return InputError(f"{name}, line {line_offset + self.args[0] + 1}: {self.args[1]}")


def _parse_blocks(blocks: Iterator[LineBlock], skip: bool) -> Iterator[ClickLog]:
    """Yield chunks of events. The last may be empty, and carry only a count of skipped lines."""
    parser = Parser(
        skip=skip,
        max_features=limits.MAX_FEATURE_INDEX,
        max_pool_size=limits.MAX_POOL_SIZE,
        max_actions=limits.MAX_ACTIONS,
        max_events=MAX_BATCH_ROWS,
        max_cells=MAX_BATCH_CELLS,
    )
    truncated_lines = 0
    try:
        for data, start, stop, unterminated in blocks:
            progress.raise_if_cancelled()
            while (start := parser.feed(data, start, stop, unterminated)) < stop:
                yield drain_chunk(parser)
    except LineError as error:
        raise _ParseError(parser.line_count, _format_error(*error.args)) from None
    except LineTooLongError:
        raise _ParseError(parser.line_count, f"the line exceeds the limit of {limits.MAX_LINE_BYTES:,} bytes") from None
    except CorruptStreamError as error:
        if not (skip and error.truncated):
            raise _ParseError(parser.line_count, str(error)) from None
        truncated_lines = 1
    if parser.events or parser.skipped or truncated_lines:
        yield drain_chunk(parser, truncated_lines)


def drain_chunk(parser: Parser, truncated_lines: int = 0) -> ClickLog:
    row_count, skipped, buffers = parser.events, parser.skipped + truncated_lines, parser.drain_events()
    pool_members = np.frombuffer(buffers["pool_members"], np.int32)
    present = find_unique_codes(pool_members).astype(np.int32)
    id_bytes, feature_bytes = parser.get_articles(present)
    ids = np.frombuffer(id_bytes, np.int64)
    order = ids.argsort()
    index_by_article = np.zeros(present.max(initial=0) + 1, np.int32)
    index_by_article[present[order]] = np.arange(len(order))
    starts = np.append(0, np.frombuffer(buffers["pool_ends"], np.int64))
    if parser.has_values:
        contexts = _make_dense_matrix(buffers["rows"], row_count)
    else:
        bits = _reshape_rows(buffers["rows"], np.uint64, row_count)
        contexts = FeatureMatrix.from_bits(make_numbered_features(buffers["features"], "sparse"), bits)
    return make_unchecked_log(
        contexts,
        ids[order],
        index_by_article.take(np.frombuffer(buffers["action_index"], np.int32)),
        sort_pools(Pools(starts, index_by_article.take(pool_members))),
        np.frombuffer(buffers["pool_index"], np.int32),
        np.frombuffer(buffers["clicks"], np.uint8),
        timestamps=np.frombuffer(buffers["times"], np.int64),
        action_features=_make_dense_matrix(feature_bytes, len(ids))[order] if parser.has_values else None,
        skipped=skipped,
    )


def _reshape_rows(raw: bytearray, dtype: Any, row_count: int) -> np.ndarray:
    return np.frombuffer(raw, dtype).reshape(row_count, len(raw) // (8 * row_count or 1))


def _make_dense_matrix(raw: bytearray, row_count: int) -> FeatureMatrix:
    rows = _reshape_rows(raw, np.float64, row_count)
    return FeatureMatrix.from_numbers(make_numbered_features(rows.shape[1], "sparse"), rows)


def _format_error(error_code: str, line: bytes, offset: int) -> str:
    token, *rest = line[offset:].split(maxsplit=1) or [b""]
    if not token:
        return "the line is truncated"
    message = _ERROR_MESSAGES[error_code].format(token=repr(token[:40].decode(errors="replace")))
    if b"\0" in line:
        return f"{message}. The file is not UTF-8 or ASCII text"
    if b"|user" not in line and (error_code == "time" or b"|" not in line):
        return f"{message}. {_TABLE_HINT}"
    if message.startswith("expected") and not rest:
        return f"the line is truncated: {message}"
    return message


def _report_progress(blocks: Iterator[LineBlock], advance: ProgressCallback) -> Iterator[LineBlock]:
    for block in blocks:
        yield block
        advance(block.stop - block.start)


def _count_lines(file: Any, size: int) -> int:
    """Count the lines in the next `size` bytes. Only an error message needs this."""
    line_count, follows_cr = np.intp(0), False
    for data, start, stop, _ in iter_line_blocks(file.read, size):
        progress.raise_if_cancelled()
        text = np.frombuffer(data[start:stop], np.uint8)
        is_cr, is_lf = text == ord("\r"), text == ord("\n")
        line_count += np.count_nonzero(is_cr | is_lf) - np.count_nonzero(is_lf & np.append(follows_cr, is_cr[:-1]))
        follows_cr = is_cr[-1]
    return int(line_count)
