"""Adapters for estimators with scikit-learn's interface. scikit-learn is imported lazily."""

from typing import Any

import numpy as np

from fastabs._utils.errors import InputError
from fastabs.clicklog.feature_matrix import FeatureMatrix
from fastabs.clicklog.feature_names import group_by_column
from fastabs.clicklog.ids import parse_ids
from fastabs.io.cells import format_list, normalize_column_name


def is_fitted(estimator: Any) -> bool:
    if not hasattr(estimator, "get_params"):
        return True
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    try:
        check_is_fitted(estimator)
    except NotFittedError:
        return False
    return True


def fit_clone(estimator: Any, inputs: np.ndarray, targets: np.ndarray) -> Any:
    from sklearn.base import clone

    return clone(estimator).fit(inputs, targets)


def make_inputs(name: str, estimator: Any, matrix: FeatureMatrix) -> Any:
    """Return contexts in the estimator's training format: an array, or a frame with named columns."""
    dense, expected_columns = np.array(matrix.to_dense()), getattr(estimator, "feature_names_in_", None)
    if expected_columns is None:
        if (feature_count := getattr(estimator, "n_features_in_", dense.shape[1])) != dense.shape[1]:
            raise InputError(f"{name} was fitted on {feature_count} features, but the log has {dense.shape[1]}")
        return dense
    import pandas as pd  # type: ignore[import-untyped, unused-ignore]

    return pd.DataFrame({column: _reconstruct_column(name, str(column), matrix, dense) for column in expected_columns})


def _reconstruct_column(name: str, column: str, matrix: FeatureMatrix, dense: np.ndarray) -> np.ndarray:
    """Reconstruct a source column from its encoded features, or return the feature named `column`."""
    columns, features = group_by_column(matrix.features), matrix.features
    source = columns.get(normalize_column_name(column))
    if source is not None and source.kind == "category":
        values = parse_ids([value or "" for value in source.positions])
        return values[dense[:, list(source.positions.values())].argmax(axis=1)]
    if source is not None and None in source.positions:
        is_missing = source.missing_position >= 0 and dense[:, source.missing_position] > 0
        return np.where(is_missing, np.nan, dense[:, source.positions[None]])
    for index, feature in enumerate(features):
        if feature.name == column:
            return dense[:, index]
    names = format_list([source_column.name for source_column in columns.values()])
    raise InputError(f"{name} was fitted on the column {column!r}, but the log's contexts are {names}")
