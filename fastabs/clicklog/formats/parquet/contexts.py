"""Context columns of a converted log. Features are written as the columns that they were derived from."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastabs._utils.errors import InputError
from fastabs.clicklog.feature_builder import MatrixBuilder, get_default_layout
from fastabs.clicklog.feature_matrix import CsrArrays, FeatureMatrix
from fastabs.clicklog.feature_names import Column, Features, cache_by_identity, group_by_column
from fastabs.clicklog.ragged import compute_offsets
from fastabs.io.arrow_arrays import as_numpy, split_lists, to_plain_array

# The two list columns that store a sparse matrix, which is too wide for one Parquet column per feature.
SPARSE_COLUMNS = ("feature_positions", "feature_values")


def needs_sparse_columns(matrix: FeatureMatrix) -> bool:
    columns = group_by_column(matrix.features).values()
    return any(column.kind == "sparse" and matrix.sparse_mask[column.positions[None]] for column in columns)


@cache_by_identity
def _get_text_features(features: Features) -> Features:
    return tuple(feature for feature in features if feature.kind in ("category", "tag"))


def encode_columns(chunk: FeatureMatrix, template: FeatureMatrix, names: Mapping[str, str]) -> dict[str, Any]:
    """Convert `chunk` to Arrow columns. `template` has the full log's features and their block layout."""
    matrix = chunk.select(template.features)
    if SPARSE_COLUMNS[0] in names:
        cells = matrix.to_sparse()
        lists = (
            pa.ListArray.from_arrays(cells.indptr, array) for array in (cells.indices.astype(np.int32), cells.data)
        )
        return dict(zip(map(names.__getitem__, SPARSE_COLUMNS), lists, strict=True))
    text_features = _get_text_features(matrix.features)
    one_hot = matrix.select(text_features).to_sparse() if text_features else None
    columns = {}
    for key, column in group_by_column(matrix.features).items():
        is_missing = None if column.missing_position < 0 else matrix.get_column(column.missing_position) != 0
        if column.is_text:
            columns[column.name] = _encode_text_column(group_by_column(text_features)[key], one_hot)
        elif column.kind == "entry":
            vectors = np.column_stack([matrix.get_column(position) for position in column.positions.values()])
            sizes = np.full(len(matrix), len(column.positions)) * (True if is_missing is None else ~is_missing)
            mask = None if is_missing is None else pa.array(is_missing)
            columns[column.name] = pa.ListArray.from_arrays(
                compute_offsets(sizes), vectors[sizes > 0].ravel(), mask=mask
            )
        else:
            position = column.positions[None]
            values = matrix.get_column(position).astype(bool if template.binary_mask[position] else np.float64)
            columns[column.name] = pa.array(values, mask=is_missing)
    return columns


@lru_cache(256)
def _get_categories(column: Column) -> tuple[np.ndarray, Any]:
    return np.array(list(column.positions.values())), pa.array(list(column.positions), pa.string())


def _encode_text_column(column: Column, one_hot: Any) -> Any:
    positions, values = _get_categories(column)
    cells = one_hot[:, positions]
    if column.kind == "tag":
        return pa.ListArray.from_arrays(cells.indptr, values.take(cells.indices))
    codes = np.append(cells.indices, 0)[cells.indptr[:-1]]
    return values.take(pa.array(codes, mask=np.diff(cells.indptr) == 0))


def decode_columns(table: Any, features: Features, names: Mapping[str, str]) -> FeatureMatrix:
    if SPARSE_COLUMNS[0] in names:
        position_lists, values = (split_lists(table[names[role]], False) for role in SPARSE_COLUMNS)
        entries = CsrArrays(
            compute_offsets(position_lists.sizes), as_numpy(position_lists.elements), as_numpy(values.elements)
        )
        return FeatureMatrix.from_csr(features, entries).validate("contexts", len(table))
    columns = group_by_column(features).values()
    cells = [table[column.name].combine_chunks() for column in columns]
    pairs = list(zip(columns, cells, strict=True))
    binary_positions = [
        column.positions[None] for column, array in pairs if array.type == pa.bool_() and not array.null_count
    ]
    builder = MatrixBuilder(features, len(table), get_default_layout(features).with_binary_features(binary_positions))
    for column, array in pairs:
        if column.is_text:
            lists = split_lists(array, False) if column.kind == "tag" else None
            positions, values = _get_categories(column)
            codes = as_numpy(pc.index_in(to_plain_array(array if lists is None else lists.elements), values), -1)
            builder.set_one_hot(np.append(positions, -1), codes, None if lists is None else lists.get_row_indices())
        elif array.type == pa.bool_() and not array.null_count:
            builder.set_feature(column.positions[None], as_numpy(array))
        else:
            builder.set_numbers(column, _decode_numbers(column, array))
    return builder.build_matrix()


def _decode_numbers(column: Column, cells: Any) -> np.ndarray:
    non_null = cells.drop_null()
    values = as_numpy((non_null.flatten() if column.kind == "entry" else non_null).cast(pa.float64()))
    if not np.isfinite(values).all() or (cells.null_count and column.missing_position < 0):
        raise InputError(f"the column {column.name!r} has a number that is missing or not finite")
    if not cells.null_count:
        return values
    numbers = np.full((len(cells), len(column.positions)), np.nan)
    numbers[as_numpy(cells.is_valid())] = values.reshape(len(non_null), len(column.positions))
    return numbers
