"""Locale-aware parsing of numbers: decimal marks, thousands separators, currencies and percentages."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats
from fastabs.io.arrow_arrays import (
    FLOAT_MARKER,
    as_numpy,
    contains_character,
    get_string_buffers,
    is_number,
    match_pattern,
    to_plain_array,
)
from fastabs.io.batches import TableBatch
from fastabs.io.cells import MISSING_WORDS
from fastabs_ext.strings import parse_decimals

BOOLEAN_LITERALS = {"true": 1.0, "false": 0.0}
BOOLEAN_WORDS = BOOLEAN_LITERALS | {"yes": 1.0, "no": 0.0, "y": 1.0, "n": 0.0, "t": 1.0, "f": 0.0}
_GROUP_SEPARATORS = r"[ '’\x{a0}\x{202f}]"
_PREFIX = r"(?P<open>\(?)(?P<sign>[-+−]?)(?P<currency>[$€£¥₹]?)[ \x{a0}]?(?P<late_sign>[-−]?)"
_SUFFIX = r"(?P<power>e[-+]?\d+)?[ \x{a0}\x{202f}]?(?P<unit>[%$€£¥₹]?)(?P<close>[)-]?)"
# Matches any formatted number, even if its separators are ambiguous.
NUMBER_PATTERN = rf"{_PREFIX}[.,]?\d(?:[\d.,]|{_GROUP_SEPARATORS}\d{{3}})*{_SUFFIX}"
_TRIAL_CELLS = 64


class DecimalMark:
    """The decimal mark of tables that share a delimiter. Until `is_resolved`, 1,234 is not parsed as 1234."""

    def __init__(self, declared: str | None = None, delimiter: str | None = None) -> None:
        self.separator, self.is_resolved = declared or ".", declared is not None
        self._delimiter, self._has_parsed_points = delimiter, False
        self.currencies: dict[str, str] = {}  # The first currency of each column. Any other is an error.

    def infer_from(self, columns: Iterable[Any], batch: TableBatch) -> None:
        """Infer the mark from cells of the numeric `columns` that are valid with only one mark."""
        if self.is_resolved:
            return
        if not (texts := [text for text in map(to_plain_array, columns) if type(text) is pa.StringArray]):
            return
        for index, text in enumerate(texts if self._delimiter is None else ()):  # Delimited text has no mixed types.
            texts[index] = text.filter(~_has_float_marker(text)) if contains_character(text, FLOAT_MARKER) else text
        if self._delimiter != ";" and not any(contains_character(text, ",") for text in texts):
            self._has_parsed_points = self._has_parsed_points or any(contains_character(text, ".") for text in texts)
            return
        text = pa.concat_arrays(texts)
        comma_count, point_count = _count_decimal_cells(text, ","), _count_decimal_cells(text, ".")
        if comma_count or point_count:
            self.separator, self.is_resolved = (",."[point_count >= comma_count or self._has_parsed_points], True)
        elif self._delimiter == ";" and contains_character(text, ".") and match_pattern(text, r".*\d\.\d{3}\D*").any():
            # Locales that delimit with semicolons write 1234 as 1.234.
            raise InputError(
                f"{batch.locate_row(0)} onwards: numbers such as 1.234 are ambiguous; "
                "specify the decimal mark with decimal='.' or decimal=',' (--decimal)"
            )

    def format_hint(self, cells: Any, is_invalid: np.ndarray) -> str:
        """Return a suffix for the error message about the first invalid cell."""
        cell = to_plain_array(cells.slice(int(is_invalid.argmax()), 1)) if is_invalid.any() else None
        if type(cell) is not pa.StringArray or not contains_character(cell, ",."[self.separator == ","]):
            return ""
        return f". The decimal mark was assumed to be {self.separator!r}; see decimal= (--decimal)"


def _has_float_marker(text: Any) -> np.ndarray:
    return as_numpy(pc.ends_with(text, FLOAT_MARKER), False)


def _count_decimal_cells(text: Any, separator: str) -> int:
    if not contains_character(text, separator):
        return 0
    decimal, thousands = (
        rf"\D*(.*\d)?[{separator}]\d+(e[-+]?\d+)?\D*",
        rf"[^\d.,]*[1-9]\d{{0,2}}([{separator}]\d{{3}})+\D*",
    )
    return int((match_pattern(text, decimal) & ~match_pattern(text, thousands)).sum())


def parse_numbers(
    cells: Any, decimal: DecimalMark, words: dict[str, float] = BOOLEAN_LITERALS, column: str = ""
) -> Floats:
    """Parse `cells` as float64. A missing value becomes NaN, and an unparsable cell becomes infinity."""
    cells = to_plain_array(cells)
    if type(cells) is pa.StringArray:
        values = _parse_strings(cells, decimal, words, column)
        if decimal.separator == "," and contains_character(cells, FLOAT_MARKER):
            return np.where(_has_float_marker(cells), _parse_strings(cells, DecimalMark("."), words, column), values)
        return values
    if pa.types.is_decimal(cells.type):  # Casting through a string gives the same rounding as text input.
        return as_numpy(cells.cast(pa.string()).cast(pa.float64()))
    if is_number(cells.type):
        return as_numpy(cells.cast(pa.float64(), safe=False))
    return np.where(as_numpy(cells.is_null()), np.nan, np.inf)


def cast_numeric_columns(columns: list[Any], decimal: DecimalMark) -> Floats | None:
    """Cast string columns in one call, giving a row per column. Return None unless all cells are finite."""
    if not columns or any(type(cells) is not pa.StringArray or cells.null_count for cells in columns):
        return None
    values = _cast_floats(pa.concat_arrays(columns), decimal.separator)
    return values.reshape(len(columns), -1) if values is not None and np.isfinite(values).all() else None


def _parse_strings(cells: Any, decimal: DecimalMark, words: dict[str, float], column: str) -> Floats:
    if (values := _cast_floats(cells, decimal.separator)) is not None:
        return values
    encoded = cells.dictionary_encode()
    text = pc.ascii_lower(pc.utf8_trim_whitespace(encoded.dictionary))
    word_indices = as_numpy(pc.index_in(text, pa.array([*words, *MISSING_WORDS])), -1)
    text = pc.if_else(word_indices >= 0, None, text)
    if (values := _cast_floats(text, decimal.separator)) is None:
        values = _parse_formatted_numbers(text.fill_null(""), decimal, column)
    word_values = np.array([*words.values(), *[np.nan] * len(MISSING_WORDS)])
    return np.append(np.where(word_indices >= 0, word_values[word_indices], values), np.nan)[
        as_numpy(encoded.indices, -1)
    ]


def is_missing(lower_text: Any) -> Any:
    return pc.is_in(lower_text, pa.array(list(MISSING_WORDS)))


def cast_or_none(text: Any, dtype: Any) -> Any:
    try:
        if len(text) > 64 * _TRIAL_CELLS:  # A cast is slow to fail when many cells do.
            text[:_TRIAL_CELLS].cast(dtype)
        return text.cast(dtype)
    except pa.ArrowInvalid:
        return None


def _cast_floats(text: Any, separator: str) -> Floats | None:
    if (numbers := parse_decimals(*get_string_buffers(text), ord(separator))) is not None:
        if text.null_count:  # Arrow allows a null to have any content.
            numbers[as_numpy(text.is_null()) & ~np.isnan(numbers)] = np.nan
        return numbers
    if separator == ",":
        if contains_character(text, "."):
            return None
        text = pc.replace_substring(text, ",", ".")
    values = cast_or_none(text, pa.float64())
    return None if values is None else as_numpy(values)


def _parse_formatted_numbers(text: Any, decimal: DecimalMark, column: str) -> Floats:
    """Parse thousands separators, currencies, percentages, and accounting negatives such as (5) and 5-."""
    separator, thousands = (r"\.", ",") if decimal.separator == "." else (",", r"\.")
    leading_group, fraction = r"[1-9]\d{0,2}", rf"{separator}\d*"
    patterns = [
        rf"\d+(?:{fraction})?|{separator}\d+",
        rf"{leading_group}(?:{_GROUP_SEPARATORS}\d{{3}})+(?:{fraction})?",
        rf"{leading_group}(?:{thousands}\d{{2,3}})*{thousands}\d{{3}}"
        rf"(?:{fraction}){'?' * decimal.is_resolved}",
        rf"{leading_group}(?:{thousands}\d{{3}}){{2,}}",
    ]
    match = pc.extract_regex(text, rf"^{_PREFIX}(?P<digits>{'|'.join(patterns)}){_SUFFIX}$")
    groups = {field.name: match.field(field.name) for field in match.type}

    def is_group_in(name: str, *symbols: str) -> np.ndarray:
        return as_numpy(pc.is_in(groups[name], pa.array(symbols)))

    digits = pc.replace_substring(
        pc.replace_substring_regex(groups["digits"], f"{thousands}|{_GROUP_SEPARATORS}", ""), ",", "."
    )
    is_percent = is_group_in("unit", "%")
    is_valid = (
        as_numpy(match.is_valid())
        & (is_group_in("open", "(") == is_group_in("close", ")"))
        & (~is_percent | is_group_in("power", ""))
    )
    minus_count = np.sum([is_group_in(name, "-", "−", "(") for name in ("open", "sign", "late_sign", "close")], axis=0)
    currency = pc.binary_join_element_wise(groups["currency"], pc.if_else(is_percent, "", groups["unit"]), "")
    if len(currency_symbols := currency.filter(is_valid & as_numpy(pc.not_equal(currency, "")))):
        first = (
            decimal.currencies.setdefault(column, currency_symbols[0].as_py())
            if column
            else currency_symbols[0].as_py()
        )
        is_valid &= as_numpy(pc.is_in(currency, pa.array(["", first])))
    literals = pc.binary_join_element_wise(digits, pc.if_else(is_percent, "e-2", groups["power"]), "")
    values = as_numpy(pc.if_else(is_valid & (minus_count < 2), literals, "inf").cast(pa.float64()))
    return np.where(minus_count == 1, -values, values)
