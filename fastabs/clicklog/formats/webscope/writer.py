"""Writing synthetic events in the Webscope formats."""

import bz2
import lzma
from collections.abc import Callable, Iterable
from compression import zstd
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from isal import igzip

from fastabs._numba.random import make_random_state
from fastabs._utils.atomic_files import FilePath, open_atomic
from fastabs.clicklog.formats.webscope.writer_kernels import EventArrays, StringTable, write_lines
from fastabs.clicklog.log import ClickLog

_BLOCK_BYTES = 1 << 22
# Level 1 favours speed. The gzip header has no name or time, so the output is reproducible.
_COMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": lambda file: igzip.IGzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0),
    ".bz2": lambda file: bz2.BZ2File(file, "wb", compresslevel=1),
    ".xz": lambda file: lzma.LZMAFile(file, "wb", preset=1),  # noqa: SIM115
    ".zst": lambda file: zstd.ZstdFile(file, "wb", level=1),
}


def write_webscope(path: FilePath, chunks: Iterable[ClickLog], shuffle_pools: bool, rng: np.random.Generator) -> None:
    """Write R6A if the actions have features, otherwise R6B. The suffix of `path` selects the compression."""
    open_compressor, random = _COMPRESSORS.get(Path(path).suffix, nullcontext), make_random_state(rng)
    with open_atomic(path) as file, open_compressor(file) as stream:
        for chunk in chunks:
            prefixes, pool_entries = _format_actions(chunk)
            max_pool_size, feature_count = int(chunk.pools.sizes.max()), len(chunk.features)
            max_line_bytes = 64 + 16 * feature_count + max_pool_size * int(np.diff(pool_entries.starts).max())
            out = np.empty(max(_BLOCK_BYTES, max_line_bytes), np.uint8)
            order = np.empty(max(max_pool_size, feature_count) + 1, np.int64)
            lines_per_block = len(out) // max_line_bytes
            for start in range(0, len(chunk), lines_per_block):
                events = _get_event_arrays(chunk[start : start + lines_per_block])
                stream.write(out[: write_lines(events, prefixes, pool_entries, shuffle_pools, random, order, out)].data)


def _get_event_arrays(log: ClickLog) -> EventArrays:
    assert log.timestamps is not None
    matrix = log.context_matrix
    millionths = np.rint(matrix.numbers * 1e6).astype(np.int64)
    clicks = log.stored_rewards.astype(np.uint8)
    return EventArrays(
        log.timestamps, log.action_index, clicks, matrix.unpack_bits(), millionths, log.pool_index, *log.pools
    )


def _format_actions(log: ClickLog) -> tuple[StringTable, StringTable]:
    if log.action_features is None:
        names = entries = [f"id-{number}" for number in log.action_ids]
    else:
        names = [str(number) for number in log.action_ids]
        entries = [
            name + "".join(f" {j + 1}:{row[j]:.6f}" for j in np.roll(np.flatnonzero(row), -1))
            for name, row in zip(names, log.action_features.to_dense(), strict=True)
        ]
    prefixes = [f" {name} {click} |user" for name in names for click in (0, 1)]
    return _make_string_table(prefixes), _make_string_table([f" |{text}" for text in entries])


def _make_string_table(texts: list[str]) -> StringTable:
    text = np.frombuffer("".join(texts).encode(), np.uint8)
    return StringTable(text, np.cumsum([0, *map(len, texts)]))
