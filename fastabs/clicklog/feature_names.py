"""Descriptions of context and action features, and matching between two feature lists."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache, wraps
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from fastabs._utils.errors import InputError
from fastabs._utils.readonly import as_readonly
from fastabs._utils.validation import Ints, check_choice, check_real
from fastabs.io.cells import get_fuzzy_key, normalize_column_name

FeatureKind = Literal["number", "sparse", "entry", "missing", "category", "tag"]
_FEATURE_KINDS = get_args(FeatureKind)
# Prefix of the key of a sparse feature that differs from another only in letter case, and so matches only exactly.
_EXACT = "\0"


class Feature(NamedTuple):
    """One feature, derived from `column`.

    | `kind` | The feature is |
    |---|---|
    | "number" | The column's number |
    | "sparse" | The same, but 0 if the column is absent |
    | "entry" | Entry number `value` of the column's vector |
    | "missing" | 1 if the column's number or vector is missing |
    | "category" | 1 if the column holds `value` |
    | "tag" | 1 if the column's list holds `value` |

    `fill` is the mean that is imputed for a missing number, if the feature came from a table.
    """

    column: str
    kind: FeatureKind = "number"
    value: str | None = None
    fill: float | None = None

    @property
    def name(self) -> str:
        if self.kind == "missing":
            return f"{self.column} is missing"
        if self.kind == "entry":
            return f"{self.column}[{self.value}]"
        return self.column if self.value is None else f"{self.column}={self.value}"

    @property
    def key(self) -> tuple[str, str | None, bool]:
        """A key that is unique within a feature list. To match two lists, use `match_features`."""
        return normalize_column_name(self.column), self.value, self.kind == "missing"


Features = tuple[Feature, ...]


class _IdentityKey:
    """A cache key that compares by identity, and keeps its object alive."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: Any) -> bool:
        return self.target is other.target


def cache_by_identity[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Cache by argument identity. A log's chunks share one feature list, which is too slow to hash."""
    cached = lru_cache(16)(lambda *keys: function(*(key.target for key in keys)))
    return wraps(function)(lambda *feature_lists: cached(*map(_IdentityKey, feature_lists)))


class Column:
    """The features derived from one column. `positions` maps each value (None for a number) to an index."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.kind: FeatureKind = "missing"
        self.positions: dict[str | None, int] = {}
        self.missing_position = -1
        self.fill_values: list[float] | None = None

    @property
    def is_text(self) -> bool:
        return self.kind in ("category", "tag")

    @cached_property
    def _positions_by_match_key(self) -> dict[str, int]:
        return {get_fuzzy_key(value or ""): position for value, position in reversed(self.positions.items())}

    def find_position(self, value: str | None) -> int:
        """Return the position of the feature for `value`, or -1. An exact match precedes a fuzzy one."""
        position = self.positions.get(value, -1)
        if position < 0 and value is not None and self.is_text:
            return self._positions_by_match_key.get(get_fuzzy_key(value), -1)
        return position


@cache_by_identity
def group_by_column(features: Features) -> dict[str, Column]:
    """Group `features` by their normalized column names. `find_column_key` gives the key of a name."""
    columns: dict[str, Column] = {}
    sparse_counts = Counter(normalize_column_name(feature.column) for feature in features if feature.kind == "sparse")
    name = None
    for position, feature in enumerate(features):
        if feature.column != name:
            name = feature.column
            key = normalize_column_name(name)
            column = columns.setdefault(_EXACT + name if sparse_counts.get(key, 0) > 1 else key, Column(name))
        if feature.kind == "missing":
            column.missing_position = position
        else:
            column.kind, column.positions[feature.value] = feature.kind, position
            if feature.fill is not None:
                column.fill_values = column.fill_values or []
                column.fill_values.append(feature.fill)
    return columns


def find_column_key(columns: Mapping[str, Column], name: str) -> str:
    """Return the key that `name` has, or would have, in the result of `group_by_column`."""
    return _EXACT + name if _EXACT + name in columns else normalize_column_name(name)


@cache_by_identity
def match_features(features: Features, reference: Features) -> Ints:
    """Return the position in `reference` of each of `features`, or -1 where there is no match."""
    if features == reference[: len(features)]:
        return as_readonly(np.arange(len(features)))
    matches, reference_columns = np.full(len(features) + 1, -1), group_by_column(reference)
    for key, column in group_by_column(features).items():
        other = reference_columns.get(find_column_key(reference_columns, column.name))
        if other is not None and (other.name == column.name or not key.startswith(_EXACT)):
            matches[column.missing_position] = other.missing_position
            if column.kind == other.kind or None in column.positions:
                matches[list(column.positions.values())] = list(map(other.find_position, column.positions))
    return as_readonly(matches[:-1])


@cache_by_identity
def find_changed_fills(features: Features, reference: Features) -> list[tuple[int, list[int], list[float]]]:
    """List (missing indicator, positions, fill values) per column that `reference` imputes differently."""
    reference_columns = group_by_column(reference)
    pairs = (
        (column, reference_columns.get(key))
        for key, column in group_by_column(features).items()
        if column.missing_position >= 0
    )
    return [
        (column.missing_position, list(column.positions.values()), other.fill_values)
        for column, other in pairs
        if other
        and other.fill_values
        and other.fill_values != column.fill_values
        and len(other.fill_values) == len(column.positions)
    ]


def merge_features(feature_lists: Iterable[Features]) -> Features:
    """Return the union in order of first appearance: the first list itself, if it has every feature."""
    merged: Features = ()
    for features in feature_lists:
        merged = _append_new_features(merged, features) if merged and merged is not features else features
    return merged


@cache_by_identity
def _append_new_features(first: Features, second: Features) -> Features:
    new_indices = np.flatnonzero(match_features(second, first) < 0).tolist()
    return first + tuple(map(second.__getitem__, new_indices)) if new_indices else first


@lru_cache(64)
def make_numbered_features(count: int, kind: Literal["number", "sparse"]) -> Features:
    return tuple(Feature(f"feature_{number}", kind) for number in range(1, count + 1))


def parse_features(entries: Any) -> Features:
    """Validate and rebuild features from their JSON lists, in any version of the file format."""
    features = tuple(Feature(*entry) for entry in entries)
    for feature in features:
        has_value = check_choice("a feature's kind", feature.kind, _FEATURE_KINDS) in ("category", "tag", "entry")
        if not isinstance(feature.column, str) or not isinstance(feature.value, str if has_value else type(None)):
            raise InputError(f"the feature {feature.column!r} has a column or a value of the wrong type")
        if feature.fill is not None:
            check_real(f"the mean of {feature.column!r}", feature.fill)
    return features
