"""Matching input column names to the columns of a model."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

from fastabs._utils.errors import InputError
from fastabs.clicklog.feature_names import Column, Features, cache_by_identity, find_column_key, group_by_column
from fastabs.io.cells import format_list, normalize_column_name

_NUMBERED_FEATURE = re.compile(r"feature_[1-9][0-9]*")
# Above this, the optional features are a vocabulary, in which a similar name is not evidence of a typo.
_MAX_COLUMNS_FOR_TYPO_CHECK = 1000


@cache_by_identity
def get_required_columns(features: Features) -> list[str]:
    return [key for key, column in group_by_column(features).items() if column.kind != "sparse"]


def match_model_columns(features: Features, names: Collection[Any]) -> dict[str, Any]:
    """Map the normalized name of each column of `features` to its match in `names`."""
    columns, matched, unmatched = group_by_column(features), {}, []
    for name in names:
        key = find_column_key(columns, str(name))
        if key not in columns:
            unmatched.append(name)
        elif key in matched:
            raise InputError(f"the contexts have more than one column called {columns[key].name!r}")
        else:
            matched[key] = name
    check_required_columns(features, matched, list(names))
    if len(get_required_columns(features)) < len(columns):
        for name in unmatched:
            if suggestion := _suggest_column(normalize_column_name(str(name)), columns, matched):
                raise InputError(f"the contexts have {name!r}, which is no feature; did you mean {suggestion!r}?")
    return matched


def check_required_columns(features: Features, present: Collection[str], names: list[Any]) -> None:
    columns = group_by_column(features)
    missing = [key for key in get_required_columns(features) if key not in present]
    if missing or (names and columns and not present):
        expected = columns[missing[0] if missing else next(iter(columns))].name
        raise InputError(f"the contexts lack the column {expected!r}; they have {format_list(names)}")


def _suggest_column(key: str, columns: Mapping[str, Column], present: Collection[str]) -> str | None:
    """Return the optional column that `key` misspells, which would otherwise default to 0."""
    if "feature_1" in columns:
        number, letters = re.search("[0-9]+", key), re.sub("[^a-z]", "", key)
        is_similar = "feature".startswith(letters) or difflib.get_close_matches(letters, ["feature"], cutoff=0.7)
        return (
            f"feature_{int(number[0]) or 1}" if number and is_similar and not _NUMBERED_FEATURE.fullmatch(key) else None
        )
    if len(columns) > _MAX_COLUMNS_FOR_TYPO_CHECK or "=" in key:
        return None
    close_matches = difflib.get_close_matches(key, [other for other in columns if other not in present], 1, 0.85)
    return (
        columns[close_matches[0]].name
        if close_matches and re.findall("[0-9]+", key) == re.findall("[0-9]+", close_matches[0])
        else None
    )
