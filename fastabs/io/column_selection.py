"""Selection of a table's columns by name and by wildcard."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from fastabs._utils.errors import InputError
from fastabs.io.cells import format_list, normalize_column_name

# The column names that pandas gives a saved index.
_PANDAS_INDEX = re.compile(r"|unnamed: \d+|__index_level_\d+__")


@dataclass(frozen=True)
class ColumnSelection:
    """The `required` column names, and `patterns` that must each match other columns.

    `partition_columns` come from directory names, unless the table has them too. `is_optional(name)` selects further
    columns, and the objects that may contain them.
    """

    required: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    partition_columns: tuple[str, ...] = ()
    is_optional: Callable[[str], bool] = lambda name: False

    @cached_property
    def _normalized_names(self) -> set[str]:
        return {*map(normalize_column_name, self.required + self.patterns)}

    @cached_property
    def _split_patterns(self) -> set[str]:
        return {normalize_column_name(part) for pattern in self.patterns for part in pattern.split(",")}

    @cached_property
    def _wildcards(self) -> dict[str, str]:
        """The literal prefix of each pattern that has a wildcard."""
        return {pattern: match[0][:-1] for pattern in self._split_patterns if (match := re.match(r".*?[*?[]", pattern))}

    @cached_property
    def _object_names(self) -> set[str]:
        names = self._normalized_names | self._split_patterns
        return names | {name[: dot.start()] for name in names for dot in re.finditer(r"\.", name)}

    def matches(self, name: str) -> bool:
        key = normalize_column_name(name)
        is_named = key in self._normalized_names or key in self._split_patterns
        return is_named or any(fnmatchcase(key, pattern) for pattern in self._wildcards) or self.is_optional(name)

    def may_match_inside(self, name: str) -> bool:
        """Whether `name`, or a field such as `name.age`, may be selected. Other objects are never expanded."""
        key = normalize_column_name(name)
        is_prefix = any(f"{key}.".startswith(prefix) for prefix in self._wildcards.values())
        return is_prefix or key in self._object_names or self.matches(name)

    def count_matches(self, header: Sequence[str]) -> int:
        """Count the selected names in `header`, which distinguishes the header from a title line."""
        return len(self._normalized_names.intersection(map(normalize_column_name, header)))

    def is_satisfied_by(self, header: Sequence[str]) -> bool:
        return bool(self.required) and {*map(normalize_column_name, self.required)} <= {
            *map(normalize_column_name, [*header, *self.partition_columns])
        }

    def get_indices(self, table_name: str, header: Sequence[str], include_first: bool = False) -> list[int]:
        """`include_first` adds the first column, where a report labels its total rows."""
        keys = [*map(normalize_column_name, header)]
        all_names = [*header, *(name for name in self.partition_columns if normalize_column_name(name) not in keys)]
        counts = Counter(map(normalize_column_name, all_names))
        for name in self.required:
            if normalize_column_name(name) not in counts:
                raise make_column_error(table_name, f"there is no column {name!r}", all_names)
        selected = {
            normalize_column_name(name): name
            for name in (*self.required, *match_columns(table_name, self.patterns, all_names, self.required))
        }
        for key, name in selected.items():
            if counts[key] > 1:
                raise InputError(f"{table_name} has more than one column called {name!r}")
        indices = [index for index, key in enumerate(keys) if key in selected or self.is_optional(header[index])]
        return sorted({0, *indices}) if keys and (not indices or (include_first and counts[keys[0]] == 1)) else indices


def match_columns(
    table_name: str, patterns: Sequence[str], header: Sequence[str], excluded: Sequence[str] = ()
) -> list[str]:
    """Expand names, comma-separated lists and wildcards into column names. Wildcards skip `excluded`."""
    names, excluded_keys = (
        {normalize_column_name(name): name.strip() for name in header},
        {*map(normalize_column_name, excluded)},
    )
    candidates = [key for key in names if key not in excluded_keys and not _PANDAS_INDEX.fullmatch(key)]
    matched_keys = []
    for pattern_list in patterns:
        for pattern in [pattern_list] if normalize_column_name(pattern_list) in names else pattern_list.split(","):
            key = normalize_column_name(pattern)
            keys = [key] if key in names else [other for other in candidates if fnmatchcase(other, key)]
            if not keys and pattern != "*":
                raise make_column_error(table_name, f"no column matches {pattern!r}", header)
            matched_keys += keys
    return [names[key] for key in dict.fromkeys(matched_keys)]


def make_column_error(table_name: str, message: str, header: Sequence[str]) -> InputError:
    return InputError(f"{table_name}: {message}. Its columns are {format_list([name[:80] for name in header])}")
