"""Normalization of ids, categories and column names, independent of the source format."""

import datetime
import re
import string
import unicodedata
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np

from fastabs._utils.errors import InputError

# Common representations of a missing number, in lower case.
_MISSING = r"|na|n/a|#n/a|n.a.|<na>|nan|-nan|nat|null|none|nil|\n|missing|unknown|-|--|–|—|?|."
# A workbook reader returns null for these errors, so a CSV export of the workbook must do the same.
_FORMULA_ERRORS = "#div/0!|#value!|#ref!|#name?|#num!|#null!"
MISSING_WORDS = frozenset(f"{_MISSING}|{_FORMULA_ERRORS}".split("|"))
# These are never ids: the null literals of SQL, pandas and spreadsheets.
NULL_LITERALS = ("NULL", "null", "NaN", "nan", "\\N", "#N/A", "<NA>")
_BOOLEAN_DIGITS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_PADDING = string.whitespace + "\0"
_BOOLEAN_LITERALS = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
_INTEGRAL_FLOAT = re.compile(r"(0|-?[1-9][0-9]*)\.0+")
_NUMBER = re.compile(r"[-+]?[0-9]{1,40}([.,][0-9]{1,40})?(e[-+]?[0-9]{1,2})?")


def normalize_value(name: str, cell: Any) -> str:
    """Return the canonical string of a cell of `name`. 7.0 is "7", True is "true", and an empty cell is "".

    Surrounding whitespace is stripped, and Unicode is normalized to NFC.
    """
    if isinstance(cell, str):
        text = cell.strip(_PADDING) if cell.isascii() else _normalize_unicode(cell)
        integer_match = text[-1:] == "0" and _INTEGRAL_FLOAT.fullmatch(text)
        return integer_match[1] if integer_match else _BOOLEAN_LITERALS.get(text, text)
    if isinstance(cell, (bool, np.bool_)):
        return str(cell).lower()
    if isinstance(cell, (int, np.integer)):
        return str(cell)
    if is_empty(cell):
        return ""
    if isinstance(cell, (float, np.floating, Decimal)) and np.isfinite(float(cell)):
        return str(int(cell)) if cell == int(cell) else str(cell)
    if isinstance(cell, bytes):
        text = cell.decode(errors="surrogateescape")
        return normalize_value(name, text) if text.strip().isprintable() else f"0x{cell.hex()}"
    if isinstance(cell, np.datetime64):
        return normalize_value(name, cell.astype("datetime64[us]").item())
    if isinstance(cell, (datetime.date, datetime.time)):
        return str(cell).removesuffix(" 00:00:00")
    if isinstance(cell, float) or np.iterable(cell):
        raise InputError(f"{name} must contain integers or text, not {cell!r}")
    return str(cell)


def _normalize_unicode(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\xa0", " ").strip().strip(_PADDING + "\ufeff\u200b"))


def is_empty(cell: Any) -> bool:
    """Whether `cell` is None, or a missing value of NumPy or pandas."""
    if isinstance(cell, (float, np.floating, Decimal, np.datetime64)):
        return bool(cell != cell)
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def get_fuzzy_key(category: str) -> str:
    """Return a key that survives type coercion by other tools: 0150 matches 150, and NA matches "".

    A category with no exact match in a model is matched by this key.
    """
    text = _normalize_unicode(category).casefold()
    if _NUMBER.fullmatch(text):
        digits = format(Decimal(text.replace(",", ".")), "f")
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return "" if text in MISSING_WORDS else _BOOLEAN_DIGITS.get(text, text)


@lru_cache(1 << 15)
def normalize_column_name(column: str) -> str:
    """Return the case-insensitive key by which column names are matched."""
    return _normalize_unicode(column).casefold()


def format_list(names: list[Any], max_count: int = 60) -> str:
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(map(repr, names[:max_count])) + suffix if names else "none"
