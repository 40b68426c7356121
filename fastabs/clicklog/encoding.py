"""Encoding of input contexts as the features that a model was trained on."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fastabs._utils.errors import InputError
from fastabs._utils.validation import as_finite_array, as_float_array
from fastabs.clicklog.column_matching import check_required_columns, match_model_columns
from fastabs.clicklog.feature_builder import MatrixBuilder
from fastabs.clicklog.feature_matrix import FeatureMatrix, is_sparse, stack_matrices
from fastabs.clicklog.feature_names import (
    Column,
    Features,
    cache_by_identity,
    find_column_key,
    group_by_column,
    merge_features,
)
from fastabs.clicklog.log import ClickLog
from fastabs.io.cells import normalize_value

_SCALAR_TYPES = (int, float, np.number, np.bool_)


class Encoder:
    """Matches contexts to `features` by name. A category unseen in training encodes as all zeros."""

    def __init__(self, features: Features) -> None:
        self.features = features
        self._columns: dict[str, Column] = group_by_column(features)

    def __call__(self, contexts: Any) -> FeatureMatrix:
        """Encode a log, a dataframe, a dict of values or of columns, a list of dicts, or an array.

        One context gives one row.
        """
        if type(contexts) is np.ndarray:
            return self._encode_array(contexts)
        if isinstance(contexts, ClickLog):
            contexts = contexts.context_matrix
        if isinstance(contexts, FeatureMatrix):
            return self._encode_matrix(contexts)
        if is_sparse(contexts):
            rows = contexts.reshape(1, -1) if contexts.ndim == 1 else contexts
            return FeatureMatrix.from_sparse("contexts", self.features, rows)
        if isinstance(contexts, list) and contexts and isinstance(contexts[0], Mapping):
            return self._encode_records(contexts)
        if isinstance(contexts, Mapping):
            return self._encode_columns(contexts, contexts, allow_single_row=True)
        # The names of an Arrow table, a pandas or polars frame, or one row of a pandas frame.
        for attribute in ("column_names", "columns", "index"):
            names = getattr(contexts, attribute, None)
            if np.iterable(names) and any(isinstance(name, str) for name in names):
                return self._encode_columns(list(names), contexts, allow_single_row=attribute == "index")
        return self._encode_array(contexts)

    def _encode_array(self, contexts: Any) -> FeatureMatrix:
        array = as_float_array("contexts", contexts)
        rows = array[None] if array.ndim == 1 else array
        return FeatureMatrix.from_numbers(self.features, as_finite_array("contexts", rows, (None, len(self.features))))

    def encode_with_new_features(self, matrix: FeatureMatrix) -> FeatureMatrix:
        """Encode as `features`, followed by any new features of `matrix`. The columns must be the same."""
        if matrix.features is self.features:
            return matrix
        _find_changed_kinds(self.features, matrix.features)
        return Encoder(_extend_features(self.features, matrix.features))(matrix)

    def _encode_matrix(self, matrix: FeatureMatrix) -> FeatureMatrix:
        if matrix.features is self.features:
            return matrix
        changed = _find_changed_kinds(matrix.features, self.features)
        selected = matrix.select(self.features)
        if not changed:
            return selected
        columns = {key: _decode_column(matrix, input_column) for key, input_column in changed.items()}
        for key, input_column in changed.items():
            if None in input_column.positions and self._columns[key].kind == "category":
                columns[key] = _convert_to_categories(columns[key], self._columns[key])
        cells = selected.to_sparse() + self._encode_with_arrow(columns).to_sparse()
        combined = FeatureMatrix.from_sparse("contexts", self.features, cells)
        return combined if selected.has_sparse_block else FeatureMatrix.from_numbers(self.features, combined.to_dense())

    def _encode_records(self, records: list[Mapping[Any, Any]]) -> FeatureMatrix:
        names = records[0].keys()
        if names and all(isinstance(record, Mapping) and record.keys() == names for record in records):
            return self._encode_columns(names, {name: [record[name] for record in records] for name in names})
        return stack_matrices([self(record) for record in records])

    def _encode_columns(self, names: Collection[Any], table: Any, allow_single_row: bool = False) -> FeatureMatrix:
        matched = {key: table[name] for key, name in match_model_columns(self.features, names).items()}
        if not matched:  # The model has no features, but the row count is still needed.
            lengths = [len(table[name]) for name in names if _is_sequence(table[name])]
            return MatrixBuilder(self.features, max(lengths, default=1)).build_matrix()
        if allow_single_row and (row := self._encode_scalar_row(matched)) is not None:
            return row
        column_lengths = {key: len(values) for key, values in matched.items() if _is_sequence(values)}
        for key in self._find_single_row_lists(matched, column_lengths) if allow_single_row else ():
            del column_lengths[key]
        if len(lengths := sorted({*column_lengths.values()})) > 1:
            raise InputError(f"the contexts' columns must be of one length, not {lengths}")
        row_count = lengths[0] if lengths else 1
        return self._encode_with_arrow(
            {key: values if key in column_lengths else [values] * row_count for key, values in matched.items()}
        )

    def _find_single_row_lists(self, matched: Mapping[str, Any], column_lengths: Mapping[str, int]) -> list[str]:
        """Return the columns whose flat list is one context's vector or tags, not one value per row."""
        kinds = {key: self._columns[key].kind for key in column_lengths}
        other_lengths = {column_lengths[key] for key, kind in kinds.items() if kind not in ("tag", "entry")}
        return [
            key
            for key, kind in kinds.items()
            if ((kind == "tag" and not other_lengths) or (kind == "entry" and column_lengths[key] not in other_lengths))
            and not any(_is_sequence(cell) or "|" in str(cell) for cell in matched[key])
        ]

    def _encode_scalar_row(self, cells: Mapping[str, Any]) -> FeatureMatrix | None:
        """Fast path for one context of scalar numbers and categories. Returns None for other input."""
        builder = MatrixBuilder(self.features, 1)
        for key, cell in cells.items():
            column = self._columns[key]
            if column.kind == "category" and not _is_sequence(cell):
                if (position := column.find_position(normalize_value(f"the column {column.name!r}", cell))) >= 0:
                    builder.set_feature(position, 1.0)
            elif None in column.positions and isinstance(cell, _SCALAR_TYPES) and abs(cell) < np.inf:  # type: ignore[operator]
                builder.set_feature(column.positions[None], cell)
            else:
                return None
        return builder.build_matrix()

    def _encode_with_arrow(self, columns: Mapping[str, Any]) -> FeatureMatrix:
        """Encode with the table reader. Only this path imports Arrow."""
        from fastabs.clicklog.formats.table.users import encode_columns
        from fastabs.io.arrow_arrays import as_arrow

        cells = {key: as_arrow(f"the column {self._columns[key].name!r}", values) for key, values in columns.items()}
        return encode_columns(self.features, cells)


def _is_sequence(values: Any) -> bool:
    return hasattr(values, "__len__") and not isinstance(values, str | bytes) and getattr(values, "ndim", 1) > 0


def _decode_column(matrix: FeatureMatrix, column: Column) -> Any:
    """Recover the values of `column` from its encoded features."""
    if None in column.positions:
        values = matrix.get_column(column.positions[None]).astype(np.float64)
        return (
            values
            if column.missing_position < 0
            else np.where(matrix.get_column(column.missing_position), np.nan, values)
        )
    cells = matrix.to_sparse()[:, list(column.positions.values())]
    if column.kind == "entry":
        return cells.toarray()
    values = np.array([*column.positions, None], object)
    if column.kind == "tag":
        return [list(tags) for tags in np.split(values[cells.indices], cells.indptr[1:-1])]
    return values[(cells @ np.arange(1, len(values))).astype(np.int64) - 1]


def _convert_to_categories(numbers: Any, column: Column) -> Any:
    """Map each number to the model's category of equal value, since its original text is lost."""
    from fastabs.io.arrow_arrays import as_arrow
    from fastabs.io.numbers import BOOLEAN_WORDS, DecimalMark, parse_numbers

    values = parse_numbers(as_arrow(column.name, list(column.positions)), DecimalMark("."), BOOLEAN_WORDS)
    texts_by_value: dict[float, list[Any]] = {}
    for text, value in zip(column.positions, values.tolist(), strict=True):
        texts_by_value.setdefault(value, []).append(text)
    unique_values, codes = np.unique(numbers, return_inverse=True)
    texts = []
    for value in unique_values.tolist():
        is_float32 = abs(value) < 2**24 and float(np.float32(value)) == value  # It may have been a float32.
        candidates = texts_by_value.get(value) or (is_float32 and texts_by_value.get(float(str(np.float32(value)))))
        if candidates and len(candidates) > 1:
            raise InputError(
                f"the column {column.name!r} was read as numbers, which cannot distinguish the model's "
                f"categories {candidates[0]!r} and {candidates[1]!r}. "
                "Read the log with like=model, or with categories="
            )
        texts.append(candidates[0] if candidates else normalize_value(column.name, value))
    return as_arrow(column.name, texts).take(codes)


@cache_by_identity
def _extend_features(features: Features, input_features: Features) -> Features:
    recoded = {column.name for column in _find_changed_kinds(input_features, features).values()}
    return merge_features(
        [
            features,
            tuple(feature for feature in input_features if feature.column not in recoded)
            if recoded
            else input_features,
        ]
    )


@cache_by_identity
def _find_changed_kinds(input_features: Features, features: Features) -> dict[str, Column]:
    """Return the input columns whose kind differs in `features`. Raises if a required one is missing."""
    input_columns, model_columns = group_by_column(input_features), group_by_column(features)
    names = [column.name for column in input_columns.values()]
    check_required_columns(
        features, {find_column_key(model_columns, name) for name in names} & model_columns.keys(), names
    )
    changed = {}
    for key in (key for key in model_columns if key in input_columns):
        column, other = model_columns[key], input_columns[key]
        if column.kind == other.kind == "entry" and len(column.positions) != len(other.positions):
            raise InputError(
                f"the column {other.name!r} held {len(column.positions)} numbers in training, "
                f"but holds {len(other.positions)} here"
            )
        if column.kind != other.kind and not (None in column.positions and None in other.positions):
            changed[key] = other
    return changed
