"""Support for models of format 1, which may have categories that differ only in letter case.

The table reader merges such categories before the model is known, so it records each cell's original case.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastabs.clicklog.feature_matrix import CsrArrays, FeatureMatrix, RowSelector, stack_matrices
from fastabs.clicklog.feature_names import Features, cache_by_identity, group_by_column
from fastabs.io.cells import normalize_column_name


class CaseVariantMatrix(FeatureMatrix):
    """A matrix whose sparse `variants` marks the cells that differ in letter case from their category."""

    base: FeatureMatrix
    variants: FeatureMatrix

    @classmethod
    def from_matrix(cls, base: FeatureMatrix, variants: FeatureMatrix) -> CaseVariantMatrix:
        matrix = cls.__new__(cls)
        vars(matrix).update(vars(base), base=base, variants=variants)
        return matrix

    def __reduce__(self) -> tuple[Any, ...]:
        return CaseVariantMatrix.from_matrix, (self.base, self.variants)

    @property
    def nbytes(self) -> int:
        return self.base.nbytes + self.variants.nbytes

    def __getitem__(self, rows: RowSelector) -> FeatureMatrix:
        return self.from_matrix(self.base[rows], self.variants[rows])

    def select(self, features: Features) -> FeatureMatrix:
        if features is self.features:
            return self
        if _is_case_sensitive(features):
            return self._expand_variants().select(features)
        return self.from_matrix(self.base.select(features), self.variants)

    @classmethod
    def concatenate_rows(cls, parts: Sequence[FeatureMatrix]) -> FeatureMatrix:
        features = next(part.variants.features for part in parts if isinstance(part, cls))
        pairs = [
            (part.base, part.variants) if isinstance(part, cls) else (part, _make_zeros(features, len(part)))
            for part in parts
        ]
        return cls.from_matrix(*map(stack_matrices, zip(*pairs, strict=True)))

    def _expand_variants(self) -> FeatureMatrix:
        """Add a feature per variant. In its rows, a variant replaces the merged category of its column."""
        features, base, variants = (self.features + self.variants.features, self.to_sparse().tocoo(), self.variants.csr)
        source = np.unique([normalize_column_name(feature.column) for feature in features], return_inverse=True)[1]
        rows, columns = variants.get_row_indices(), variants.columns + len(self.features)
        retained = ~np.isin((base.row.astype(np.int64) << 32) + source[base.col], (rows << 32) + source[columns])
        rows, columns = np.append(base.row[retained], rows), np.append(base.col[retained], columns)
        entries = CsrArrays.from_coo(len(self), rows, columns, np.append(base.data[retained], variants.values))
        return FeatureMatrix.from_csr(features, entries)


@cache_by_identity
def _is_case_sensitive(features: Features) -> bool:
    """Return whether two categories of a column differ only in letter case."""
    categories = (column.positions for column in group_by_column(features).values())
    return any(len({str(text).casefold() for text in texts}) < len(texts) for texts in categories)


def _make_zeros(features: Features, row_count: int) -> FeatureMatrix:
    entries = CsrArrays(np.zeros(row_count + 1, np.int64), np.empty(0, np.int32), np.empty(0))
    return FeatureMatrix.from_csr(features, entries)
