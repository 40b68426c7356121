"""Arrow arrays: conversion from other column types, list splitting, and dictionary encoding."""

from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fastabs._utils.errors import InputError
from fastabs._utils.validation import Ints
from fastabs.io.cells import is_empty, normalize_value
from fastabs.io.sizes import MAX_NESTING_DEPTH
from fastabs_ext.strings import StringEncoder, gather_spans

_LIST_SEPARATOR = "\x1f"
# Suffix of a float in a mixed-type column, which exempts it from a decimal comma. It is whitespace.
FLOAT_MARKER = "\v"
_TEXT_TYPES = {dtype.id for dtype in (pa.string(), pa.large_string(), pa.string_view())}
_BINARY_TYPES = {dtype.id for dtype in (pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(1))}
_SMALL_DICTIONARY_SIZE = 512
_FLOAT_TYPES = (float, np.floating, Decimal)
_LIST_TYPES = (list, tuple, set, frozenset, np.ndarray)


class FlatLists(NamedTuple):
    """A column of lists, flattened. A null cell has size 0 and is flagged in `missing`."""

    sizes: Ints
    elements: Any
    missing: NDArray[np.bool_]

    def get_row_indices(self) -> Ints:
        return np.repeat(np.arange(len(self.sizes)), self.sizes)


def is_text(dtype: Any) -> bool:
    return dtype.id in _TEXT_TYPES


def is_number(dtype: Any) -> bool:
    types = pa.types
    return types.is_floating(dtype) or types.is_integer(dtype) or types.is_boolean(dtype) or types.is_decimal(dtype)


def is_list(dtype: Any) -> bool:
    return pa.types.is_list(dtype) or pa.types.is_large_list(dtype) or pa.types.is_fixed_size_list(dtype)


def as_arrow(name: str, values: Any, depth: int = 0) -> Any:
    """Convert a column to numbers, booleans, text, times, or dictionaries or lists of these, wherever it can be.

    A column with mixed types, or that Arrow would round, becomes text.
    """
    if depth == MAX_NESTING_DEPTH:
        raise InputError(f"the nesting of {name} exceeds the limit of {MAX_NESTING_DEPTH} levels")
    if hasattr(values, "to_arrow"):  # polars would export object addresses, and Arrow has no int128.
        is_exportable = not any(word in str(getattr(values, "dtype", "")) for word in ("Object", "Int128"))
        values = values.to_arrow() if is_exportable else values.to_list()
    if isinstance(values, pa.ChunkedArray):
        chunks = [_simplify_type(name, chunk, depth) for chunk in values.chunks]
        is_uniform = len({chunk.type for chunk in chunks}) == 1
        return pa.chunked_array(chunks) if is_uniform else as_arrow(name, values.to_pylist(), depth)
    if isinstance(values, pa.Array):
        return _simplify_type(name, values, depth)
    if isinstance(values, np.ndarray) and values.ndim > 1 and values.size:
        elements = as_arrow(name, values.reshape(-1, *values.shape[2:]), depth + 1)
        return pa.FixedSizeListArray.from_arrays(elements, values.shape[1])
    if getattr(values, "dtype", object) != object:  # noqa: E721
        with suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError):
            cells = pa.array(values, from_pandas=True)
            if "pandas." not in str(cells.type):  # Periods and intervals are formatted as pandas writes them.
                return as_arrow(name, cells, depth)
    cells = _convert_objects(name, list(values), depth)
    return cells.dictionary_encode() if str(getattr(values, "dtype", "")) == "category" else cells


def _convert_objects(name: str, cells: list[Any], depth: int) -> Any:
    types = {*map(type, cells)} - {type(None)}
    if len(types) > 1:
        cells = [None if type(cell) is not str and is_empty(cell) else cell for cell in cells]
        types = {*map(type, cells)} - {type(None)}
    if types and all(issubclass(cell_type, _LIST_TYPES) for cell_type in types):
        lists: list[Any] = [() if cell is None else cell for cell in cells]
        is_typed = types == {np.ndarray} and len({(cell.dtype, cell.shape[1:]) for cell in lists if len(cell)}) == 1
        elements = np.concatenate([*filter(len, lists)]) if is_typed else [*chain.from_iterable(lists)]
        offsets, mask = [0, *accumulate(map(len, lists))], pa.array([cell is None for cell in cells])
        return pa.ListArray.from_arrays(offsets, as_arrow(name, elements, depth + 1), mask=mask)
    if any(issubclass(cell_type, Mapping) for cell_type in types):  # Not a feature type, so only nulls matter.
        return pa.array([None if cell is None else {} for cell in cells], pa.struct([]))
    # Arrow would coerce other mixtures, such as a number among dates. It rejects an integer that a float rounds.
    if len(types) < 2 or types == {int, float}:
        with suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError):
            if not any(hasattr(cell_type, "__iter__") for cell_type in types - {str}):
                return _simplify_type(name, pa.array(cells, from_pandas=True), depth)
    return pa.array([_format_cell(name, cell) for cell in cells], pa.string())


def _format_cell(name: str, cell: Any) -> str | None:
    if isinstance(cell, _LIST_TYPES):
        return escape_surrogates("[" + ", ".join(f'"{normalize_value(name, member)}"' for member in cell) + "]")
    if is_empty(cell):
        return None
    return f"{cell}{FLOAT_MARKER}" if isinstance(cell, _FLOAT_TYPES) else escape_surrogates(normalize_value(name, cell))


def escape_surrogates(text: str) -> str:
    """Spell out the lone surrogates that a truncated emoji leaves, since UTF-8 cannot encode them."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _simplify_type(name: str, cells: Any, depth: int) -> Any:
    """Replace the alternative Arrow layouts of a type with its basic one."""
    dtype, types = cells.type, pa.types
    if types.is_run_end_encoded(dtype):
        runs = as_numpy(cells.run_ends).searchsorted(cells.offset + np.arange(len(cells)), "right")
        return as_arrow(name, cells.values, depth + 1).take(runs)
    if types.is_dictionary(dtype):
        values = as_arrow(name, cells.dictionary, depth + 1)
        if types.is_nested(values.type):
            return values.take(cells.indices)
        return cells if values.type == dtype.value_type else pa.DictionaryArray.from_arrays(cells.indices, values)
    if is_list(dtype) or types.is_list_view(dtype) or types.is_large_list_view(dtype):
        elements = as_arrow(name, cells.flatten(), depth + 1)
        if is_list(dtype) and elements.type == dtype.value_type:
            return cells
        offsets = np.append(0, as_numpy(pc.list_value_length(cells), 0).cumsum())
        return pa.LargeListArray.from_arrays(offsets, elements, mask=cells.is_null())
    if types.is_decimal(dtype) and dtype.bit_width < 128:
        return cells.cast(pa.decimal128(dtype.precision, dtype.scale))
    if types.is_interval(dtype):
        raise InputError(f"{name} must contain numbers, text or times, not {dtype}")
    if types.is_union(dtype):
        return as_arrow(name, cells.tolist(), depth + 1)
    if dtype.id in _BINARY_TYPES or dtype == pa.uuid():
        encoded = getattr(cells, "storage", cells).cast(pa.large_binary()).dictionary_encode()
        distinct = encoded.dictionary.cast(pa.binary(16)).cast(dtype) if dtype == pa.uuid() else encoded.dictionary
        return pa.array([_format_cell(name, cell) for cell in distinct.tolist()], pa.string()).take(encoded.indices)
    if isinstance(dtype, pa.BaseExtensionType):
        return as_arrow(name, cells.storage.cast(pa.bool_()) if dtype == pa.bool8() else cells.storage, depth + 1)
    return cells.cast(pa.large_string()) if types.is_string_view(dtype) else cells


def to_plain_array(cells: Any) -> Any:
    """Return a contiguous array with dictionaries decoded and all text as `pa.string()`."""
    if type(cells) is pa.StringArray:
        return cells
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.combine_chunks()
    if pa.types.is_dictionary(cells.type):
        cells = to_plain_array(cells.dictionary).take(cells.indices)
    return cells.cast(pa.string()) if is_text(cells.type) or pa.types.is_null(cells.type) else cells


def gather_strings(text: bytes | bytearray, spans: NDArray[np.int32]) -> Any:
    """Copy the ranges `spans[:, :2]` of a tokenizer's padded `text` into a string array. An empty range is null."""
    offsets, data, null_count = gather_spans(text, np.ascontiguousarray(spans))
    validity = pa.py_buffer(np.packbits(offsets[1:] > offsets[:-1], bitorder="little")) if null_count else None
    return pa.StringArray.from_buffers(len(spans), pa.py_buffer(offsets), pa.py_buffer(data), validity, null_count)


def as_numpy(cells: Any, fill_value: Any = None) -> NDArray[Any]:
    return (cells.fill_null(fill_value) if cells.null_count and fill_value is not None else cells).to_numpy(False)


def match_pattern(text: Any, pattern: str) -> NDArray[np.bool_]:
    """Return a mask of the cells that fully match `pattern`, ignoring case."""
    return as_numpy(pc.match_substring_regex(text, f"(?is)^(?:{pattern})$"), False)


def get_string_buffers(text: Any) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Return the offsets and the data buffer of a `pa.StringArray`, without copying."""
    _, offsets, data = text.buffers()
    return np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset), np.frombuffer(data or b" ", np.uint8)


def contains_character(text: Any, character: str) -> bool:
    offsets, data = get_string_buffers(text)
    return character.encode() in data[offsets[0] : offsets[-1]].tobytes()


def split_lists(cells: Any, split_on_spaces: bool, pipes_only: bool = False) -> FlatLists:
    """Flatten lists, or text such as 3|5, [3, 5] or ['a b', 'c']. The flags apply to unbracketed text."""
    cells = to_plain_array(cells)
    if not is_list(cells.type):
        text = pc.utf8_trim_whitespace(cells.cast(pa.string()))
        cells = pc.split_pattern(
            _normalize_separators(pc.if_else(pc.equal(text, ""), None, text), split_on_spaces, pipes_only),
            _LIST_SEPARATOR,
        )
        lists = _flatten_lists(cells)
        members = pc.utf8_trim_whitespace(lists.elements)
        is_nonempty = as_numpy(pc.not_equal(members, ""))
        sizes = np.bincount(lists.get_row_indices()[is_nonempty], minlength=len(cells))
        return FlatLists(sizes, members.filter(is_nonempty), lists.missing)
    return _flatten_lists(cells)


def _flatten_lists(cells: Any) -> FlatLists:
    sizes = as_numpy(pc.list_value_length(cells), 0).astype(np.int64)
    return FlatLists(sizes, cells.flatten(), as_numpy(cells.is_null()))


def _normalize_separators(text: Any, split_on_spaces: bool, pipes_only: bool) -> Any:
    """Replace the highest-priority separator of each cell with `_LIST_SEPARATOR`."""
    is_unbracketed = pa.array(np.ones(len(text), bool))
    if any(contains_character(text, bracket) for bracket in "[({"):
        # A tuple has commas, quotes or numbers, where a tag such as (no genres listed) has only words.
        tuple_pattern = ".*" if split_on_spaces else r"""[^()]*[,'"][^()]*|[\d\s.]*"""
        is_unbracketed = pa.array(~match_pattern(text, rf"\[.*\]|\((?:{tuple_pattern})\)|\{{.*\}}"))
        text = pc.if_else(is_unbracketed, text, pc.utf8_ltrim_whitespace(pc.utf8_slice_codeunits(text, 1, -1)))
    is_unsplit = pa.array(np.ones(len(text), bool))
    if contains_character(text, "'") or contains_character(text, '"'):
        is_unsplit = pa.array(~match_pattern(text, """['"].*['"][\\s,]*"""))
        unquoted = pc.replace_substring_regex(text, """(?:'([^']*)'|"([^"]*)")[\\s,;|]*""", rf"\1\2{_LIST_SEPARATOR}")
        text = pc.if_else(is_unsplit, text, unquoted)
    for separator in "|;,":
        if contains_character(text, separator):
            has_separator = pc.and_(is_unsplit, pc.match_substring(text, separator).fill_null(False))
            has_separator = (
                pc.and_not(has_separator, is_unbracketed) if pipes_only and separator != "|" else has_separator
            )
            text, is_unsplit = (
                pc.if_else(has_separator, pc.replace_substring(text, separator, _LIST_SEPARATOR), text),
                pc.and_not(is_unsplit, has_separator),
            )
    return pc.if_else(
        is_unsplit if split_on_spaces else pc.and_not(is_unsplit, is_unbracketed),
        pc.replace_substring(text, " ", _LIST_SEPARATOR),
        text,
    )


class Vocabulary:
    """An incremental dictionary encoder of normalized values. An empty cell has code 0.

    Only unseen strings, and the distinct values of other types, reach Python.
    """

    def __init__(self, name: str, max_size: int, unit: str) -> None:
        self._name, self._max_size, self._unit = f"the column {name!r}", max_size, unit
        self.texts, self.counts = [""], np.zeros(1, np.int64)
        self._code_by_text: dict[str, int] = {"": 0}
        self._code_by_cell: dict[Any, int] = {None: 0}
        self._strings, self._code_by_string = StringEncoder(), np.empty(0, np.uint8)

    def encode(self, cells: Any) -> NDArray[Any]:
        cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
        if pa.types.is_nested(cells.type):
            raise InputError(f"{self._name} must contain numbers or text, not {cells.type}")
        if is_text(cells.type) or cells.type in (pa.bool_(), pa.float32(), pa.float16(), pa.null()):
            return self._encode_strings(cells.cast(pa.string()) if cells.type != pa.string() else cells)
        if pa.types.is_signed_integer(cells.type) and not cells.null_count:
            values = as_numpy(cells)
            if 0 <= values.min(initial=0) <= values.max(initial=0) < len(values):  # These need no hashing.
                used = np.flatnonzero(counts := np.bincount(values))
                return self._map_indices(values, len(counts), used, self._encode_values(used.tolist()))
        if not (is_dictionary := pa.types.is_dictionary(cells.type)):
            cells = cells.dictionary_encode()
        size = len(distinct := cells.dictionary)
        indices, used = (
            as_numpy(cells.indices.cast(pa.int32()) if cells.null_count else cells.indices, size),
            np.arange(size),
        )
        if is_dictionary and size > _SMALL_DICTIONARY_SIZE:  # It may be shared with a far longer column.
            used = np.flatnonzero(np.bincount(indices, minlength=size + 1)[:-1])
            distinct = to_plain_array(distinct).take(used)
        try:
            codes = self.encode(distinct) if is_dictionary else self._encode_values(distinct.tolist())
        except OverflowError as error:
            raise InputError(f"{self._name} has a {distinct.type} that is not a valid time: {error}") from None
        return self._map_indices(indices, size + 1, used, codes)

    def _map_indices(self, indices: NDArray[Any], size: int, used: Ints, codes: Ints) -> NDArray[Any]:
        table = np.zeros(size, np.min_scalar_type(len(self.texts)))
        table[used] = codes
        return table.take(indices)

    def _encode_strings(self, cells: Any) -> NDArray[Any]:
        indices, new_strings = self._strings.encode(*get_string_buffers(cells))
        if new_strings:
            new_codes = [self._add_value(string.decode(errors="backslashreplace")) for string in new_strings]
            dtype = np.min_scalar_type(len(self.texts))
            self._code_by_string = np.append(self._code_by_string, np.array(new_codes, dtype))
        codes = self._code_by_string.take(indices)
        return codes * as_numpy(cells.is_valid()) if cells.null_count else codes

    def _encode_values(self, cells: list[Any]) -> Ints:
        self._code_by_cell |= {cell: self._add_value(cell) for cell in cells if cell not in self._code_by_cell}
        return np.fromiter(map(self._code_by_cell.__getitem__, cells), np.int64, len(cells))

    def _add_value(self, cell: Any) -> int:
        text = normalize_value(self._name, cell)
        if (code := self._code_by_text.setdefault(text, len(self.texts))) == len(self.texts):
            self.texts.append(text)
            if code > self._max_size:
                raise InputError(
                    f"{self._name} exceeds the limit of {self._max_size:,} {self._unit}; does it contain unique ids?"
                )
        return code

    def update_counts(self, codes: NDArray[Any]) -> None:
        """Count `codes`. Pass valid rows only, so that skipped rows do not add values."""
        counts = np.bincount(codes, minlength=len(self.texts))
        counts[: len(self.counts)] += self.counts
        self.counts = counts

    def find_codes(self, *texts: str) -> list[int]:
        return [self._code_by_text[text] for text in texts if text in self._code_by_text]

    def get_used_values(self) -> list[str]:
        return list(map(self.texts.__getitem__, np.flatnonzero(self.counts).tolist()))
