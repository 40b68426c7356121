"""Column-by-column construction of a `FeatureMatrix`, including all one-hot encoding."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastabs._utils.validation import Floats, Ints
from fastabs.clicklog.feature_matrix import MAX_BITS_PER_COLUMN, CsrArrays, FeatureMatrix, Mask
from fastabs.clicklog.feature_names import Column, Features, cache_by_identity, group_by_column
from fastabs.clicklog.limits import MAX_FEATURE_INDEX


class BlockLayout(NamedTuple):
    """The block that stores each feature, and the feature's index in the binary or the dense block."""

    binary_mask: Mask
    sparse_mask: Mask
    block_indices: Ints

    @classmethod
    def from_masks(cls, binary_mask: Mask, sparse_mask: Mask) -> BlockLayout:
        return cls(
            binary_mask,
            sparse_mask,
            np.where(binary_mask, binary_mask.cumsum(), (~(binary_mask | sparse_mask)).cumsum()) - 1,
        )

    def with_binary_features(self, positions: list[int]) -> BlockLayout:
        """Return a copy that stores the 0/1 features at `positions` as bits."""
        binary_mask = self.binary_mask.copy()
        binary_mask[positions] = True
        return BlockLayout.from_masks(binary_mask, self.sparse_mask & ~binary_mask)


@cache_by_identity
def get_default_layout(features: Features) -> BlockLayout:
    binary_mask, sparse_mask = np.zeros((2, len(features) + 1), bool)
    for column in group_by_column(features).values():
        binary_mask[column.missing_position], positions = True, list(column.positions.values())
        if column.is_text:
            (binary_mask if len(positions) <= MAX_BITS_PER_COLUMN else sparse_mask)[positions] = True
        elif column.kind == "sparse" and len(features) > MAX_FEATURE_INDEX:
            sparse_mask[positions] = True
    return BlockLayout.from_masks(binary_mask[:-1], sparse_mask[:-1])


class MatrixBuilder:
    """`row_count` rows of `features`, initially 0. The features set by one call must share a block."""

    def __init__(self, features: Features, row_count: int, layout: BlockLayout | None = None) -> None:
        self._features, self._row_count = features, row_count
        self._layout = binary_mask, sparse_mask, _ = layout or get_default_layout(features)
        bit_count = np.count_nonzero(binary_mask)
        self._bits = np.zeros((row_count, -(-bit_count // 64)), np.uint64)
        self._numbers = np.zeros((row_count, len(features) - bit_count - np.count_nonzero(sparse_mask)))
        self._coo_parts: list[tuple[Ints, Ints, Floats]] = []

    def set_feature(self, position: int, values: Any) -> None:
        """Set the feature at `position` in every row."""
        index = int(self._layout.block_indices[position])
        if self._layout.binary_mask[position]:
            self._bits[:, index >> 6] |= np.asarray(values, np.uint64) << np.uint64(index & 63)
        elif self._layout.sparse_mask[position]:
            values = np.broadcast_to(values, self._row_count)
            rows = np.flatnonzero(values)
            self.add_sparse_values(rows, np.full(len(rows), position), values[rows])
        else:
            self._numbers[:, index] = values

    def set_numbers(self, column: Column, values: Floats) -> None:
        """Set the number or vector of `column` in every row. NaN marks a missing value."""
        positions = list(column.positions.values())
        rows = values.reshape(self._row_count, len(positions))
        if (is_missing := np.isnan(rows[:, 0])).any():
            rows = np.where(is_missing[:, None], column.fill_values or 0.0, rows)
            if column.missing_position >= 0:
                self.set_feature(column.missing_position, is_missing)
        if len(positions) == 1:
            self.set_feature(positions[0], rows[:, 0])
            return
        indices = self._layout.block_indices[positions]
        self._numbers[:, slice(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices] = rows

    def add_sparse_values(self, rows: Ints, positions: Ints, values: Floats) -> None:
        """Add values of sparse features, in coordinate (COO) format."""
        self._coo_parts.append((rows, positions, values.astype(np.float64, copy=False)))

    def set_one_hot(self, positions: Ints, codes: NDArray[Any], rows: Ints | None = None) -> None:
        """Set feature `positions[code]` to 1 unless the position is -1. `rows` defaults to one per code."""
        is_known = positions >= 0
        if not is_known.any():
            return
        if self._layout.sparse_mask[positions[is_known.argmax()]]:
            columns = positions.take(codes)
            cells = np.flatnonzero(columns >= 0)
            row_indices, columns = cells if rows is None else rows[cells], columns[cells]
            if rows is not None:  # A list may hold a tag twice.
                row_indices, columns = np.divmod(np.unique((row_indices << 32) + columns), 1 << 32)
            self.add_sparse_values(row_indices, columns, np.ones(len(row_indices)))
            return
        indices = self._layout.block_indices[positions]
        masks = is_known.astype(np.uint64) << (indices & 63).astype(np.uint64)
        words = np.where(is_known, indices >> 6, 0)
        if rows is not None:  # A list may set several bits of one word.
            np.bitwise_or.at(self._bits, (rows, words.take(codes)), masks.take(codes))
        elif (word := words.max()) == words[is_known].min():
            self._bits[:, word] |= masks.take(codes)
        else:
            cells = np.arange(0, self._bits.size, self._bits.shape[1]) + words.take(codes)
            self._bits.reshape(-1)[cells] |= masks.take(codes)

    def build_matrix(self) -> FeatureMatrix:
        binary_mask, sparse_mask, _ = self._layout
        if not sparse_mask.any():
            return FeatureMatrix(self._features, binary_mask, self._bits, self._numbers, sparse_mask)
        empty_coo = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0)
        entries = CsrArrays.from_coo(
            self._row_count, *map(np.concatenate, zip(empty_coo, *self._coo_parts, strict=True))
        )
        return FeatureMatrix(self._features, binary_mask, self._bits, self._numbers, sparse_mask, entries)
