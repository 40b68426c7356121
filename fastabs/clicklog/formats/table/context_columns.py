"""Context columns. Each is parsed into compact arrays, and encoded once all its categories are known."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats, Ints
from fastabs.clicklog import limits
from fastabs.clicklog.case_variants import CaseVariantMatrix
from fastabs.clicklog.feature_builder import MatrixBuilder, get_default_layout
from fastabs.clicklog.feature_matrix import CsrArrays, FeatureMatrix
from fastabs.clicklog.feature_names import Column, Feature, Features, find_column_key, group_by_column
from fastabs.io.arrow_arrays import (
    FlatLists,
    Vocabulary,
    contains_character,
    is_list,
    is_text,
    split_lists,
    to_plain_array,
)
from fastabs.io.batches import RowErrors, TableBatch
from fastabs.io.cells import normalize_column_name
from fastabs.io.column_types import (
    LOW_CARDINALITY,
    are_measurements,
    are_padded_codes,
    infer_column_type,
    is_mostly_unique,
)
from fastabs.io.numbers import DecimalMark, cast_numeric_columns, parse_numbers

_ONE_HOT_HINT = "categories= (--categories) would one-hot encode it"
_MAX_BULK_CAST_ROWS = 4096  # Up to this count, concatenation is faster than one call per column.


class ContextColumn:
    """One context column. `read` returns its cells as numbers, vectors, codes, or lists of codes."""

    def __init__(self, name: str, column_type: str | None = None, model_column: Column | None = None) -> None:
        """`model_column` is a fitted model's encoding of the column, if that is to be applied."""
        self.name, self._model_column = name, model_column
        self.column_type = model_column.kind if model_column else column_type
        self._is_type_declared, self._is_categorical = self.column_type is not None, False
        # If pipes separate the tags, a comma is part of a tag, as in Rock, Pop|Jazz.
        tags = model_column.positions if model_column and model_column.kind == "tag" else ()
        self._has_pipes = any("," in str(tag) or ";" in str(tag) for tag in tags)
        self.case_variants: list[Feature] = []
        self._vocabulary = Vocabulary(name, limits.MAX_CATEGORIES, "categories")
        self._feature_indices = np.empty(0, np.int64)
        self._width = len(model_column.positions) if model_column else 0
        self._row_count = self._present_count = 0
        self._total: Any = 0.0
        self._max_abs, self.is_binary = 0.0, True

    @property
    def is_numeric(self) -> bool:
        return self.column_type in ("number", "sparse")

    def infer_type(self, batch: TableBatch) -> None:
        if self.column_type is None:
            self._is_categorical = batch.is_categorical(self.name)
            self.column_type = infer_column_type(batch[self.name], self._is_categorical)
        elif self._may_be_codes() and are_padded_codes(batch[self.name]):
            raise InputError(
                f"{batch.locate_row(0)} onwards: the column {self.name!r} has codes with leading zeros, "
                f"but the earlier rows were numeric; {_ONE_HOT_HINT}"
            )
        if self.column_type == "date":
            raise InputError(
                f"{batch.locate_row(0)}: the context column {self.name!r} holds dates or times, which "
                f"do not recur in later events. Pass it as time= (--time), or omit it; {_ONE_HOT_HINT}"
            )
        if self.column_type == "other":
            raise InputError(
                f"{batch.locate_row(0)}: the column {self.name!r} has type {batch[self.name].type}, "
                "which is not a feature type"
            )

    def _may_be_codes(self) -> bool:
        return self.is_numeric and not self._is_type_declared and self._max_abs >= 100 and self._max_abs.is_integer()

    def read(self, errors: RowErrors, decimal: DecimalMark) -> Any:
        cells = errors.batch[self.name]
        if self.is_numeric:
            return self._check_numbers(parse_numbers(cells, decimal, column=self.name), errors, decimal)
        if self.column_type == "entry":
            return self._check_numbers(self._read_vectors(cells, errors), errors, decimal)
        if self.column_type == "tag":
            text = to_plain_array(cells)
            self._has_pipes = self._has_pipes or (is_text(text.type) and contains_character(text, "|"))
            lists = split_lists(text, split_on_spaces=False, pipes_only=self._has_pipes)
            return lists._replace(elements=self._vocabulary.encode(lists.elements))
        is_blank = self.column_type is None and is_list(cells.type)
        return np.zeros(len(cells), np.uint8) if is_blank else self._vocabulary.encode(cells)

    def _read_vectors(self, cells: Any, errors: RowErrors) -> Floats:
        lists = split_lists(cells, split_on_spaces=True)
        values = parse_numbers(lists.elements, DecimalMark("."))
        self._width = self._width or int(np.bincount(lists.sizes[lists.sizes > 0], minlength=2).argmax())
        is_complete = lists.sizes == self._width
        nan_counts = (
            np.bincount(lists.get_row_indices()[np.isnan(values)], minlength=len(cells))
            if np.isnan(values).any()
            else 0
        )
        errors.add(
            (nan_counts < lists.sizes) & (~is_complete | (nan_counts > 0)),
            self.name,
            f"but must contain {self._width} numbers",
        )
        if is_complete.all():
            return values.reshape(len(cells), self._width)
        vectors = np.full((len(cells), self._width), np.nan)
        vectors[is_complete] = values[np.repeat(is_complete, lists.sizes)].reshape(-1, self._width)
        return vectors

    def _check_numbers(self, values: Floats, errors: RowErrors, decimal: DecimalMark) -> Floats:
        if np.isfinite(values).all():
            return values
        rows = values.reshape(len(values), -1)
        is_invalid: Any = np.isinf(rows).any(axis=1)
        hint = " like the others; " + _ONE_HOT_HINT if self._model_column is None and self.is_numeric else ""
        errors.add(
            is_invalid,
            self.name,
            f"but must be a finite number{hint}{decimal.format_hint(errors.batch[self.name], is_invalid)}",
        )
        if is_invalid.sum() > max(len(is_invalid) / 2, LOW_CARDINALITY):
            raise errors.to_exception()  # The column is not numeric, so on_error="skip" does not apply.
        if self._model_column is not None and self._model_column.fill_values is None and self.column_type != "sparse":
            errors.add(np.isnan(rows[:, 0]), self.name, "and the model has no mean to impute")
        return values

    def count_codes(self, cells: Any) -> None:
        """Count the valid rows of a column of categories or tags."""
        self._row_count += len(cells.sizes if isinstance(cells, FlatLists) else cells)
        self._vocabulary.update_counts(cells.elements if isinstance(cells, FlatLists) else cells)

    def count_numbers(self, row_count: int, present_count: int, total: Any, max_abs: float, is_binary: bool) -> None:
        """Count the valid rows of a column of numbers or vectors. `total` has the sum of each component."""
        self._row_count, self._present_count, self._total = (
            self._row_count + row_count,
            self._present_count + present_count,
            self._total + total,
        )
        self._max_abs, self.is_binary = max(self._max_abs, max_abs), self.is_binary and is_binary

    def build_features(self, hint: str) -> list[Feature]:
        """Call this after every row has been counted."""
        self.is_binary &= self.is_numeric and self._present_count == self._row_count
        if self.column_type in (None, "category", "tag"):
            return self._build_categories(hint)
        means = np.atleast_1d(self._total / max(1, self._present_count)).tolist()
        # Rounding makes the mean independent of the batch boundaries.
        digits = 10 - math.floor(math.log10(self._max_abs or 1))
        fills = [round(mean, digits) + 0.0 if math.isfinite(mean) else 0.0 for mean in means]
        if self.is_numeric:
            features = [Feature(self.name, "number", None, fills[0])]
        else:
            features = [Feature(self.name, "entry", str(index), fill) for index, fill in enumerate(fills)]
        return features + [Feature(self.name, "missing")] * (self._present_count < self._row_count)

    def _build_categories(self, hint: str) -> list[Feature]:
        column_type: Any = self.column_type or "category"
        # Values that differ only in case are one category, named after the first in sort order.
        used_values = sorted(self._vocabulary.get_used_values(), reverse=True)
        values = sorted({text.casefold(): text for text in used_values}.values())
        if column_type == "category" and len(values) < len(used_values):
            self.case_variants = [Feature(self.name, column_type, text) for text in sorted({*used_values} - {*values})]
        nonempty_count = int(self._vocabulary.counts[1:].sum())
        if not self._is_type_declared and is_mostly_unique(len(values), nonempty_count):
            raise InputError(
                f"almost every value of the column {self.name!r} is unique ({len(values):,} in "
                f"{nonempty_count:,} rows), so it cannot generalize. {hint}; {_ONE_HOT_HINT} anyway"
            )
        is_inferred = column_type == "category" and not (self._is_type_declared or self._is_categorical)
        if is_inferred and are_measurements(pa.array(values)):
            raise InputError(
                f"the column {self.name!r} has {len(values):,} values, most of them amounts or times such as "
                f"{values[len(values) // 2][:80]!r}. Convert them to numbers. {hint}; {_ONE_HOT_HINT}"
            )
        return [Feature(self.name, column_type, value) for value in values if value or column_type == "category"]

    def get_feature_indices(self, column: Column) -> Ints:
        """Return the feature index of each code."""
        if new_values := self._vocabulary.texts[len(self._feature_indices) :]:
            self._feature_indices = np.append(self._feature_indices, list(map(column.find_position, new_values)))
        return self._feature_indices

    def get_variant_indices(self, offset: int) -> Ints:
        """Return `offset` plus each code's index in `case_variants`, or -1."""
        indices = np.full(len(self._vocabulary.texts), -1)
        codes = self._vocabulary.find_codes(*(feature.value or "" for feature in self.case_variants))
        indices[codes] = offset + np.arange(len(codes))
        return indices

    def write(self, builder: MatrixBuilder, column: Column, cells: Any) -> None:
        if isinstance(cells, FlatLists):
            builder.set_one_hot(self.get_feature_indices(column), cells.elements, cells.get_row_indices())
        elif column.kind == "category":
            builder.set_one_hot(self.get_feature_indices(column), cells)
        elif cells.dtype.kind == "f":
            builder.set_numbers(column, cells)
        elif not column.is_text:  # These rows were all empty, and precede the inference of the column's type.
            builder.set_numbers(column, np.full((len(cells), len(column.positions)), np.nan))


def _summarize_rows(rows: Floats) -> tuple[list[Any], ...]:
    """Return each row's non-NaN count, sum, maximum absolute value, and whether it is binary."""
    with np.errstate(over="ignore", invalid="ignore"):
        totals, present_counts = rows.sum(axis=1), np.full(len(rows), rows.shape[1])
        if np.isnan(totals).any():
            is_nan = np.isnan(rows)
            rows = np.where(is_nan, 0.0, rows)
            totals, present_counts = rows.sum(axis=1), present_counts - is_nan.sum(axis=1)
    low, high = rows.min(axis=1, initial=0), rows.max(axis=1, initial=0)
    is_binary = (low == 0) & (high <= 1)
    candidates = rows[is_binary]
    is_binary[is_binary] = ((candidates == 0) | (candidates == 1)).all(axis=1)
    return tuple(statistic.tolist() for statistic in (present_counts, totals, np.maximum(-low, high), is_binary))


class ContextColumns:
    """The context columns of tables."""

    def __init__(self, columns: Sequence[ContextColumn], features: Features = ()) -> None:
        self.columns, self.features, self._placement = columns, features, get_default_layout(features)
        self._case_variants: Features = ()
        self._variant_indices: dict[int, Ints] = {}

    @classmethod
    def from_names(cls, names: Sequence[str], column_types: Mapping[str, str]) -> ContextColumns:
        return cls([ContextColumn(name, column_types.get(normalize_column_name(name))) for name in names])

    @classmethod
    def from_features(cls, features: Features, keys: Sequence[str]) -> ContextColumns:
        """Select the columns of `features` whose normalized names are in `keys`."""
        model_columns = group_by_column(features)
        return cls([ContextColumn(model_columns[key].name, model_column=model_columns[key]) for key in keys], features)

    def read(self, errors: RowErrors, decimal: DecimalMark, other_numeric_names: Sequence[str] = ()) -> list[Any]:
        """The columns `other_numeric_names` are also used to infer the decimal mark."""
        batch = errors.batch
        for column in self.columns:
            column.infer_type(batch)
        numeric = {column: batch[column.name] for column in self.columns if column.is_numeric}
        decimal.infer_from([*map(batch.__getitem__, other_numeric_names), *numeric.values()], batch)
        rows = cast_numeric_columns([*numeric.values()], decimal) if len(batch) <= _MAX_BULK_CAST_ROWS else None
        parsed = {} if rows is None else dict(zip(numeric, rows, strict=True))
        return [parsed[column] if column in parsed else column.read(errors, decimal) for column in self.columns]

    def count_rows(self, cells: Sequence[Any]) -> None:
        """Count valid rows. Numeric columns are vectorized together, since a table may have thousands."""
        numeric = {}
        for column, column_cells in zip(self.columns, cells, strict=True):
            if isinstance(column_cells, FlatLists) or column_cells.dtype.kind != "f":
                column.count_codes(column_cells)
            elif column_cells.ndim == 1:
                numeric[column] = column_cells
            else:
                present_counts, totals, max_abs, _ = _summarize_rows(column_cells.T)
                column.count_numbers(len(column_cells), present_counts[0], np.array(totals), max(max_abs), False)
        if numeric:
            rows = np.array([*numeric.values()])
            for column, *statistics in zip(numeric, *_summarize_rows(rows), strict=True):
                column.count_numbers(rows.shape[1], *statistics)

    def finalize_features(self, hint: str) -> None:
        """Determine the features, after every row has been counted."""
        self.features = tuple(feature for column in self.columns for feature in column.build_features(hint))
        if len(self.features) > limits.MAX_TABLE_FEATURES:
            raise InputError(f"{len(self.features):,} features exceed the limit of {limits.MAX_TABLE_FEATURES:,}")
        model_columns = group_by_column(self.features)
        binary_indices = [
            model_columns[normalize_column_name(column.name)].positions[None]
            for column in self.columns
            if column.is_binary
        ]
        self._placement = get_default_layout(self.features).with_binary_features(binary_indices)
        for index, column in enumerate(self.columns):  # Fill the caches before threads share them.
            if (model_column := model_columns.get(normalize_column_name(column.name))) and model_column.is_text:
                column.get_feature_indices(model_column)
            if column.case_variants:
                self._variant_indices[index] = column.get_variant_indices(len(self._case_variants))
                self._case_variants += tuple(column.case_variants)

    @property
    def dense_feature_count(self) -> int:
        return len(self.features) - int(self._placement.sparse_mask.sum())

    def build_matrix(self, cells: Sequence[Any], row_count: int) -> FeatureMatrix:
        builder, model_columns = (
            MatrixBuilder(self.features, row_count, self._placement),
            group_by_column(self.features),
        )
        for column, column_cells in zip(self.columns, cells, strict=True):
            if (target := model_columns.get(find_column_key(model_columns, column.name))) is not None:
                column.write(builder, target, column_cells)
        if not self._case_variants:
            return builder.build_matrix()
        indices = np.stack(
            [indices_by_code.take(cells[index]) for index, indices_by_code in self._variant_indices.items()], axis=1
        )
        rows, _ = np.nonzero(is_variant := indices >= 0)
        entries = CsrArrays.from_coo(row_count, rows, indices[is_variant], np.ones(len(rows)))
        return CaseVariantMatrix.from_matrix(
            builder.build_matrix(), FeatureMatrix.from_csr(self._case_variants, entries)
        )
