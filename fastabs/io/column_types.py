"""Inference of a column's type from its first rows."""

from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastabs.io.arrow_arrays import (
    as_numpy,
    get_string_buffers,
    is_list,
    is_number,
    match_pattern,
    split_lists,
    to_plain_array,
)
from fastabs.io.dates import DATE_PATTERN
from fastabs.io.numbers import NUMBER_PATTERN, cast_or_none, is_missing

LOW_CARDINALITY = 100  # Any text column with at most this many values may be one-hot encoded.
_MIN_REPEAT_FRACTION = 0.05
_SAMPLE_CELLS = 128
_SAMPLE_LISTS = 1000
_LETTERS = r"a-z\x{b0}-\x{10ffff}"  # RE2 takes milliseconds to compile the exact class.
# A number with a unit or currency, a time of day, or a date that `TimeColumn` needs a format to parse.
_MEASUREMENT = (
    rf"{NUMBER_PATTERN}( [{_LETTERS}/]{{1,7}}\.?)?|\d+[.,]\d+[{_LETTERS}/]{{1,4}}"
    rf"|[{_LETTERS}$]{{1,3}}\.? ?[\d.,]+[.,]\d\d"
    rf"|{DATE_PATTERN}|(.*[ T])?\d\d?:\d\d(:\d\d(\.\d+)?)?([ Z+-].*)?|\d\d\.\d\d\.\d\d|\d{{8}}T\d{{6}}.*"
)


def infer_column_type(cells: Any, is_categorical: bool = False) -> str | None:
    """Return "number", "category", "entry" (vector), "tag", "date" or "other"; None if every cell is empty.

    A column is numeric if most of its cells are, so that a non-numeric cell raises an error.
    """
    if is_categorical:
        return "category"
    if pa.types.is_dictionary(cells.type) and cells.null_count < len(cells):
        cells = cells.drop_null()
    cells = to_plain_array(cells)
    if cells.null_count == len(cells):
        return None
    if is_number(cells.type):
        return (
            None if pa.types.is_floating(cells.type) and pc.all(cells.is_null(nan_is_null=True)).as_py() else "number"
        )
    if is_list(cells.type):
        return _infer_list_type(cells)
    if cells.type != pa.string():
        return "date" if pa.types.is_temporal(cells.type) else "other"
    cells = cells.drop_null() if cells.null_count else cells
    sample = cast_or_none(cells.take(_get_sample_indices(len(cells))), pa.float64())
    if sample is not None and np.isfinite(as_numpy(sample)).all() and not _has_leading_zeros(cells):
        return "number"
    return _infer_text_type(cells)


def is_mostly_unique(distinct_count: int, cell_count: int) -> bool:
    return distinct_count > max(LOW_CARDINALITY, (1 - _MIN_REPEAT_FRACTION) * cell_count)


def are_measurements(distinct: Any) -> bool:
    """Whether a column has high cardinality, and most of its `distinct` values are quantities or times."""
    if len(distinct) <= LOW_CARDINALITY:
        return False
    sample = distinct.take(_get_sample_indices(len(distinct)))
    return bool(match_pattern(sample, _MEASUREMENT).mean() > 0.5) and not match_pattern(distinct[:1000], r"0\d+").any()


def are_padded_codes(cells: Any) -> bool:
    """Whether later rows of a numeric column are fixed-width, zero-padded codes, such as postcodes."""
    if type(cells) is not pa.StringArray or not _has_leading_zeros(cells.take(_get_sample_indices(len(cells)))):
        return False
    return bool(match_pattern(cells, r"0\d\d+").sum() > 1) and _infer_text_type(cells) == "category"


@lru_cache(4)
def _get_sample_indices(count: int) -> Any:
    return pa.array(np.arange(0, count, count // _SAMPLE_CELLS + 1))


def _has_leading_zeros(text: Any) -> bool:
    offsets, data = get_string_buffers(text)
    starts = offsets[:-1][offsets[1:] - offsets[:-1] > 1]
    return bool(((data[starts] == ord("0")) & (data[starts + 1] - ord("0") < 10)).any())


def _infer_text_type(cells: Any) -> str | None:
    value_counts = cells.value_counts()
    text, counts = (
        pc.ascii_lower(pc.utf8_trim_whitespace(value_counts.field("values"))),
        as_numpy(value_counts.field("counts")),
    )
    is_present = ~as_numpy(is_missing(text))
    text, counts = text.filter(is_present), counts[is_present]
    if not len(text):
        return None

    def get_match_fraction(pattern: str) -> float:
        return counts[match_pattern(text, pattern)].sum() / counts.sum()

    if get_match_fraction(r".*[\d\[].*|true|false") < 0.5:
        return "category"
    if get_match_fraction(r"\[.*\]") > 0.5:
        return _infer_list_type(cells)
    if get_match_fraction(DATE_PATTERN) > 0.5:
        return "date"
    if (
        get_match_fraction(f"{NUMBER_PATTERN}|true|false") < 0.5
        or get_match_fraction(r"\d+(\.\d+){2}\.\d\d?|\d+\.\d\d?\.\d+(\.\d+)?") > 0.25
    ):
        return "category"  # The second pattern matches version numbers and IP addresses.
    padded_fraction = get_match_fraction(r"0\d+")
    if not padded_fraction or get_match_fraction(r".*[.,]\d.*"):
        return "number"
    # Zero padding indicates codes if it is frequent or gives a fixed width. A single 07 is a typo.
    widths = pc.min_max(pc.utf8_length(text)).as_py()
    is_fixed_width = widths["min"] == widths["max"] > 2 and padded_fraction * counts.sum() > 1.5
    is_typo = padded_fraction * counts.sum() < 1.5 and get_match_fraction(r"0\d") > 0 and len(text) > 2
    return "category" if is_fixed_width or (padded_fraction >= 0.25 and not is_typo) else "number"


def _infer_list_type(cells: Any) -> str | None:
    """Numeric lists with floats or of equal length are vectors. Other lists contain tags."""
    lists = split_lists(cells[:_SAMPLE_LISTS], split_on_spaces=False)
    element_type, sizes = infer_column_type(lists.elements[: 8 * _SAMPLE_LISTS]), lists.sizes[lists.sizes > 0]
    if element_type == "number":
        members = to_plain_array(lists.elements)
        has_fractions = (
            pa.types.is_floating(members.type) or match_pattern(members[:1000].cast(pa.string()), r".*\..*").any()
        )
        return "entry" if has_fractions or sizes.min() == sizes.max() else "tag"
    return "tag" if element_type == "category" else element_type and "other"
