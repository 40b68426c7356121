"""A feature matrix that stores each feature in a bit-packed, a dense or a sparse block."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastabs._utils.arrays import pad_to_length
from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats, Ints, as_finite_array
from fastabs.clicklog.feature_names import (
    Feature,
    Features,
    find_changed_fills,
    make_numbered_features,
    match_features,
    merge_features,
)
from fastabs.clicklog.ragged import as_readonly_contiguous, compute_offsets, gather_rows

RowSelector = slice | NDArray[Any]
Mask = NDArray[np.bool_]

# A column with more categories than this is stored sparse. Above 32 bytes per row, bits take more memory.
MAX_BITS_PER_COLUMN = 256


class CsrArrays(NamedTuple):
    """CSR arrays: row r has `values[starts[r]:starts[r + 1]]` at the same slice of `columns`, ascending.

    A matrix without sparse features has three empty arrays.
    """

    starts: Ints
    columns: NDArray[np.int32]
    values: Floats

    @classmethod
    def from_coo(cls, row_count: int, rows: NDArray[Any], columns: NDArray[Any], values: Floats) -> CsrArrays:
        """Build from coordinates (COO) in any order. Duplicate coordinates are summed."""
        keys = (rows.astype(np.int64) << 32) + columns
        if (keys[1:] <= keys[:-1]).any():
            order = keys.argsort(kind="stable")
            run_starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
            keys, values = keys[order[run_starts]], np.add.reduceat(values[order], run_starts)
        return cls(compute_offsets(np.bincount(keys >> 32, minlength=row_count)), keys.astype(np.int32), values)

    def get_row_indices(self) -> Ints:
        """Return the row index of each value."""
        return np.repeat(np.arange(len(self.starts[1:])), np.diff(self.starts))


_EMPTY_CSR = CsrArrays(
    as_readonly_contiguous(np.empty(0, np.int64)),
    as_readonly_contiguous(np.empty(0, np.int32)),
    as_readonly_contiguous(np.empty(0)),
)


def pack_bits(flags: NDArray[Any]) -> NDArray[np.uint64]:
    """Column j of `flags` becomes bit j % 64 of word j // 64."""
    rows, column_count = flags.shape
    packed_bytes = np.zeros((rows, -(-column_count // 64) * 8), np.uint8)
    packed_bytes[:, : -(-column_count // 8)] = np.packbits(flags, axis=1, bitorder="little")
    return packed_bytes.view("<u8")


def is_sparse(values: Any) -> bool:
    """Return whether `values` is a SciPy sparse matrix, without importing SciPy."""
    return hasattr(values, "tocsr")


@dataclass(frozen=True, eq=False, init=False)
class FeatureMatrix:
    """Rows of features, in three blocks of read-only arrays.

    The features in `binary_mask` are stored in `bits`, those in `sparse_mask` in `csr`, and the others, which
    are in `dense_mask`, in `numbers`. The columns of `bits` and `numbers` are in the order of `features`.
    """

    features: Features
    binary_mask: Mask
    bits: NDArray[np.uint64]
    numbers: Floats
    sparse_mask: Mask
    csr: CsrArrays

    def __init__(
        self,
        features: Features,
        binary_mask: Mask,
        bits: NDArray[np.uint64],
        numbers: Floats,
        sparse_mask: Mask | None = None,
        csr: CsrArrays = _EMPTY_CSR,
    ) -> None:
        has_sparse_block = sparse_mask is not None and len(csr.starts) and sparse_mask.any()
        vars(self).update(
            features=features,
            binary_mask=as_readonly_contiguous(binary_mask),
            bits=as_readonly_contiguous(bits),
            numbers=as_readonly_contiguous(numbers),
            sparse_mask=as_readonly_contiguous(np.zeros(len(features), bool) if sparse_mask is None else sparse_mask),
            csr=CsrArrays(*map(as_readonly_contiguous, csr)) if has_sparse_block else _EMPTY_CSR,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return FeatureMatrix, tuple(vars(self).values())

    @classmethod
    def from_bits(cls, features: Features, bits: NDArray[np.uint64]) -> FeatureMatrix:
        return cls(features, np.ones(len(features), bool), bits, np.empty((len(bits), 0)))

    @classmethod
    def from_numbers(cls, features: Features, numbers: Floats) -> FeatureMatrix:
        return cls(features, np.zeros(len(features), bool), np.empty((len(numbers), 0), np.uint64), numbers)

    @classmethod
    def from_csr(cls, features: Features, csr: CsrArrays) -> FeatureMatrix:
        all_false, row_count = np.zeros(len(features), bool), len(csr.starts) - 1
        return cls(features, all_false, np.empty((row_count, 0), np.uint64), np.empty((row_count, 0)), ~all_false, csr)

    @classmethod
    def from_sparse(cls, name: str, features: Features, matrix: Any) -> FeatureMatrix:
        """Validate and copy a SciPy sparse matrix that has one column per feature."""
        if matrix.shape[1:] != (len(features),):
            raise InputError(f"{name} must have shape (any, {len(features)}), not {matrix.shape}")
        rows = matrix.tocsr(copy=True)
        try:
            rows.check_format()
        except ValueError as error:
            raise InputError(f"{name} is not a valid sparse matrix: {error}") from None
        rows.sum_duplicates()
        starts, columns = rows.indptr.astype(np.int64), rows.indices.astype(np.int32, copy=False)
        return cls.from_csr(features, CsrArrays(starts, columns, as_finite_array(f"{name}.data", rows.data)))

    @classmethod
    def from_array(
        cls, name: str, values: Any, names: Sequence[str] | None = None, row_count: int | None = None
    ) -> FeatureMatrix:
        """Validate a (row_count, p) array or sparse matrix. An array of only 0 and 1 is bit-packed."""
        is_boolean = isinstance(values, np.ndarray) and values.dtype == bool and values.ndim == 2
        skip_conversion = is_sparse(values) or (is_boolean and row_count is None)
        array: Any = values if skip_conversion else as_finite_array(name, values, (row_count, None))
        width = array.shape[-1]
        kind: Any = "sparse" if is_sparse(array) else "number"
        if names is None:
            features = make_numbered_features(width, kind)
        else:
            features = tuple(Feature(str(feature_name), kind) for feature_name in names)
            if len(features) != width or len({feature.key for feature in features}) != width:
                raise InputError(
                    f"{name} has {width} columns, so it needs {width} distinct names, not {str(names)[:400]}"
                )
        if is_sparse(array):
            return cls.from_sparse(name, features, array)
        if all((part == part.astype(bool)).all() for part in (array[:16], array)):
            return cls.from_bits(features, pack_bits(array.astype(bool, copy=False)))
        return cls.from_numbers(features, array)

    @property
    def dense_mask(self) -> Mask:
        """The mask of the features that are stored in `numbers`."""
        return as_readonly_contiguous(~(self.binary_mask | self.sparse_mask))

    @property
    def has_sparse_block(self) -> bool:
        return len(self.csr.starts) > 0

    @property
    def values_per_row(self) -> int:
        """The mean number of values stored per row, rounded up."""
        non_sparse_count = len(self.features) - int(np.count_nonzero(self.sparse_mask))
        return non_sparse_count + -(-len(self.csr.values) // max(1, len(self)))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.bits, self.numbers, *self.csr))

    def __len__(self) -> int:
        return len(self.bits)

    def __getitem__(self, rows: RowSelector) -> FeatureMatrix:
        csr = self.csr
        if self.has_sparse_block:
            starts, cells = gather_rows(csr.starts, rows)
            csr = CsrArrays(starts, csr.columns[cells], csr.values[cells])
        bits, numbers = take_rows(self.bits, rows), take_rows(self.numbers, rows)
        return FeatureMatrix(self.features, self.binary_mask, bits, numbers, self.sparse_mask, csr)

    def __eq__(self, other: object) -> bool:
        """Compare values and feature names, regardless of the storage layout."""
        if not isinstance(other, FeatureMatrix):
            return NotImplemented
        names = ([feature.name for feature in matrix.features] for matrix in (self, other))
        if len(self) != len(other) or (self.features != other.features and next(names) != next(names)):
            return False
        chunk_size = max(1, (1 << 22) // max(1, self.values_per_row, other.values_per_row))
        pairs = (
            (self[start : start + chunk_size], other[start : start + chunk_size])
            for start in range(0, len(self), chunk_size)
        )
        if self.has_sparse_block or other.has_sparse_block:
            return not any((left.to_sparse() != right.to_sparse()).nnz for left, right in pairs)
        return all(np.array_equal(left.to_dense(), right.to_dense()) for left, right in pairs)

    def unpack_bits(self) -> NDArray[np.uint8]:
        """Unpack the binary features to one byte each."""
        bit_count = np.count_nonzero(self.binary_mask)
        if not self.bits.size:  # unpackbits leaves its result unset when the input is empty.
            return np.zeros((len(self), bit_count), np.uint8)
        return np.unpackbits(self.bits.view(np.uint8), axis=1, count=bit_count, bitorder="little")

    def to_dense(self) -> Floats:
        """Return a read-only float64 array: `numbers` itself if every feature is dense."""
        if self.numbers.shape[1] == len(self.features):
            return self.numbers
        if self.binary_mask.all():
            return as_readonly_contiguous(self.unpack_bits().astype(np.float64))
        dense = np.zeros((len(self), len(self.features)))
        dense[:, self.binary_mask] = self.unpack_bits()
        dense[:, self.dense_mask] = self.numbers
        dense[self.csr.get_row_indices(), self.csr.columns] = self.csr.values
        return as_readonly_contiguous(dense)

    def to_sparse(self) -> Any:
        """Return a `scipy.sparse.csr_array` with sorted indices, which may share memory with this matrix."""
        from scipy.sparse import csr_array

        shape, blocks = (len(self), len(self.features)), []
        if self.has_sparse_block:
            blocks.append(self.csr)
        for mask, block in ((self.binary_mask, self.unpack_bits().view(bool)), (self.dense_mask, self.numbers)):
            if block.shape[1]:
                rows, columns = np.divmod(np.flatnonzero(block), block.shape[1])
                starts = compute_offsets(np.bincount(rows, minlength=len(self)))
                blocks.append(CsrArrays(starts, np.flatnonzero(mask)[columns].astype(np.int32), block[rows, columns]))
        parts = [csr_array((values, columns, starts), shape, np.float64) for starts, columns, values in blocks]
        return sum(parts[1:], parts[0]) if parts else csr_array(shape)

    def select(self, features: Features) -> FeatureMatrix:
        """Return the same rows with exactly `features`. A feature that this matrix lacks is 0.

        Missing numbers are imputed with the fill values of `features`.
        """
        if features is self.features:
            return self
        matrix = self
        for missing, fill_positions, fills in find_changed_fills(self.features, features):
            matrix = matrix._replace_fills(np.flatnonzero(self.get_column(missing)), fill_positions, fills)
        return matrix._select_features(features)

    @classmethod
    def concatenate_rows(cls, parts: Sequence[FeatureMatrix]) -> FeatureMatrix:
        """Concatenate matrices that have the same features."""
        first, features = parts[0], parts[0].features
        if any(
            (part.binary_mask != first.binary_mask).any() or (part.sparse_mask != first.sparse_mask).any()
            for part in parts
        ):
            if any(part.has_sparse_block for part in parts):
                return stack_matrices(
                    [FeatureMatrix.from_sparse("contexts", features, part.to_sparse()) for part in parts]
                )
            return FeatureMatrix.from_numbers(features, np.concatenate([part.to_dense() for part in parts]))
        bits, numbers = np.concatenate([p.bits for p in parts]), np.concatenate([p.numbers for p in parts])
        csr = CsrArrays(
            compute_offsets(np.concatenate([np.diff(part.csr.starts) for part in parts])),
            np.concatenate([part.csr.columns for part in parts]),
            np.concatenate([part.csr.values for part in parts]),
        )
        return FeatureMatrix(features, first.binary_mask, bits, numbers, first.sparse_mask, csr)

    def get_column(self, position: int) -> NDArray[Any]:
        """Return one feature: as booleans if it is bit-packed, otherwise as float64."""
        if self.binary_mask[position]:
            word, bit = divmod(np.count_nonzero(self.binary_mask[:position]), 64)
            return self.bits[:, word] & np.uint64(1 << int(bit)) > 0
        if self.sparse_mask[position]:
            return self.to_sparse()[:, [position]].toarray()[:, 0]
        return self.numbers[:, np.count_nonzero(self.dense_mask[:position])]

    def _replace_fills(self, rows: Ints, fill_positions: list[int], fills: list[float]) -> FeatureMatrix:
        if not self.dense_mask[fill_positions].all():
            cells = self.to_sparse().tolil()
            cells[np.ix_(rows, np.array(fill_positions))] = fills
            return FeatureMatrix.from_sparse("contexts", self.features, cells)
        numbers = self.numbers.copy()
        numbers[np.ix_(rows, self.dense_mask.cumsum()[fill_positions] - 1)] = fills
        return FeatureMatrix(self.features, self.binary_mask, self.bits, numbers, self.sparse_mask, self.csr)

    def _select_features(self, features: Features) -> FeatureMatrix:
        target = match_features(self.features, features)
        retained = np.flatnonzero(target >= 0)
        source = np.full(len(features), -1)
        source[target[retained]] = retained
        if np.count_nonzero(source >= 0) < len(retained):  # Several categories map to the same target.
            cells = self.to_sparse()
            csr = _remap_columns(CsrArrays(cells.indptr, cells.indices, cells.data), target)
            return FeatureMatrix.from_csr(features, csr)
        return self._reorder_features(features, source, target)

    def _reorder_features(self, features: Features, source: Ints, target: Ints) -> FeatureMatrix:
        """Keep each feature in its block, and add the missing ones to the block that uses least memory."""
        missing_count = len(features) - np.count_nonzero(source >= 0)
        is_all_binary = self.binary_mask.all()
        pad_sparse = self.has_sparse_block or missing_count > MAX_BITS_PER_COLUMN * (16 if is_all_binary else 1)
        pad_binary = not pad_sparse and not self.numbers.shape[1]
        binary_mask, sparse_mask = (
            np.append(self.binary_mask, pad_binary)[source],
            np.append(self.sparse_mask, pad_sparse)[source],
        )
        dense_mask, csr = ~(binary_mask | sparse_mask), self.csr
        if sparse_mask.any() and not self.has_sparse_block:
            csr = csr._replace(starts=np.zeros(len(self) + 1, np.int64))
        if np.array_equal(target, np.arange(len(target))):  # Features were only added at the end.
            bits = pad_to_length(self.bits, -(-int(binary_mask.sum()) // 64), axis=1)
            return FeatureMatrix(
                features,
                binary_mask,
                bits,
                pad_to_length(self.numbers, int(dense_mask.sum()), axis=1),
                sparse_mask,
                csr,
            )
        # Position -1 is a column of zeros, appended for the features that are absent.
        block_indices = np.append(
            np.where(self.binary_mask, self.binary_mask.cumsum(), self.dense_mask.cumsum()) - 1, -1
        )
        flags, numbers = (
            pad_to_length(block, block.shape[1] + 1, axis=1).take(block_indices[source[block_mask]], axis=1)
            for block, block_mask in ((self.unpack_bits(), binary_mask), (self.numbers, dense_mask))
        )
        csr = _remap_columns(csr, target) if self.has_sparse_block else csr
        return FeatureMatrix(features, binary_mask, pack_bits(flags), numbers, sparse_mask, csr)

    def validate(self, name: str, row_count: int) -> FeatureMatrix:
        """Return a validated matrix of `row_count` rows, which kernels can index without bounds checks."""
        width = len(self.features)
        if any(mask.shape != (width,) or mask.dtype != bool for mask in (self.binary_mask, self.sparse_mask)):
            raise InputError(f"{name} must have boolean block masks of shape ({width},)")
        bit_count = int(np.count_nonzero(self.binary_mask))
        if (self.binary_mask & self.sparse_mask).any() or self.sparse_mask.any() != self.has_sparse_block:
            raise InputError(f"{name} must store each feature in exactly one block")
        if self.bits.shape != (row_count, -(-bit_count // 64)) or self.bits.dtype != np.uint64:
            raise InputError(f"{name} must have {row_count} rows of {bit_count} bits, not {self.bits.shape} words")
        if self.numbers.shape != (row_count, self.dense_mask.sum()) or self.numbers.dtype != np.float64:
            raise InputError(f"{name} must have {row_count} rows of {self.dense_mask.sum()} numbers")
        if not np.isfinite(self.numbers).all():
            raise InputError(f"{name} must be finite")
        bits, csr = self.bits.copy(), self.csr
        if bit_count % 64:
            bits[:, -1] &= np.uint64((1 << bit_count % 64) - 1)
        if self.has_sparse_block:
            starts, columns, values = csr
            has_valid_offsets = starts.shape == (row_count + 1,) and starts[0] == 0 and (np.diff(starts) >= 0).all()
            if not (has_valid_offsets and columns.shape == values.shape == (starts[-1],)):
                raise InputError(f"{name} must have valid CSR offsets for {row_count} rows")
            if ((columns < 0) | (columns >= width)).any() or not self.sparse_mask[columns].all():
                raise InputError(f"{name} has a CSR column index that is not a sparse feature")
            csr = CsrArrays.from_coo(row_count, csr.get_row_indices(), columns, as_finite_array(name, values))
        return FeatureMatrix(self.features, self.binary_mask.copy(), bits, self.numbers, self.sparse_mask.copy(), csr)


def _remap_columns(csr: CsrArrays, target: Ints) -> CsrArrays:
    columns = target[csr.columns]
    retained = columns >= 0
    return CsrArrays.from_coo(
        len(csr.starts) - 1, csr.get_row_indices()[retained], columns[retained], csr.values[retained]
    )


def take_rows(array: NDArray[Any], rows: RowSelector) -> NDArray[Any]:
    """Select rows in the C-contiguous layout that kernels need. A slice with step 1 is not copied."""
    if isinstance(rows, np.ndarray) and rows.dtype.kind == "i":
        return array.take(rows, axis=0)
    return np.ascontiguousarray(array[rows])


def stack_matrices(matrices: Sequence[FeatureMatrix]) -> FeatureMatrix:
    """Concatenate the rows of `matrices`, over the union of their features."""
    features = merge_features(matrix.features for matrix in matrices)
    parts = [matrix.select(features) for matrix in matrices]
    # As in NumPy's protocols, a subclass takes precedence, so that it can keep its additional data.
    matrix_type = next((type(part) for part in parts if type(part) is not FeatureMatrix), FeatureMatrix)
    return matrix_type.concatenate_rows(parts)
