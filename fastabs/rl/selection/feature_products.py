"""Weighted sums of features and their products, for a group of candidates whose bases have the same shape.

An accumulator returns an array (candidates, parts, rows, columns) that is linear in the weights. Its rows are
those of A, then `width` rows for each further weighting (b, then z). A's first `width` rows are Σ w φ.
`build_systems` converts this array to the input of `PivotedCholeskySolver`, for each candidate.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastabs._numba.simd import aligned_zeros
from fastabs._utils.validation import Floats, Ints
from fastabs.rl.features.fourier_basis import FourierBasis
from fastabs.rl.selection.kernels.moments import ROW_STRIDE, accumulate_moments, build_system_from_moments


class ProductAccumulator:
    """Accumulates the feature products directly, for independent Fourier bases."""

    def __init__(self, basis: FourierBasis, columns: Ints) -> None:
        self._basis, self._columns = basis, columns
        self.b, self.z = slice(basis.size, basis.size + 1), slice(basis.size + 1, None)
        self.width = 1

    def sum_products(self, points: Floats, weights: Floats) -> Floats:
        feature_count = self._basis.size
        sums = np.empty((len(self._columns), 1, feature_count + len(weights) - 1, feature_count))
        sqrt_weights = np.sqrt(weights[0])[:, None]
        for columns, (out,) in zip(self._columns, sums, strict=True):
            features = self._basis(points.take(columns, axis=1))
            np.dot(weights[1:], features, out=out[feature_count:])
            features *= sqrt_weights
            np.dot(features.T, features, out=out[:feature_count])
        return sums

    def build_systems(self, sums: Floats) -> Floats:
        feature_count = self._basis.size
        systems = np.zeros((len(sums), feature_count + 1, feature_count + 1))
        systems[:, :feature_count] = sums[:, 0].transpose(0, 2, 1)
        return systems


class MomentAccumulator:
    """Accumulates the trigonometric moments of a full Fourier basis, far fewer than its products."""

    def __init__(self, basis: FourierBasis, columns: Ints) -> None:
        self._columns, self._feature_count = columns, basis.size
        half = columns.shape[1] // 2
        left = _build_frequency_tables(half, basis.order)
        right = _build_frequency_tables(columns.shape[1] - half, basis.order)
        self._pairs = left.pairs, right.pairs
        self.width, row_count = len(left.pairs), len(left.recurrence)
        self.b, self.z = slice(row_count, row_count + self.width), slice(row_count + self.width, None)
        self._right = right.recurrence + np.array([0, half, 0])
        self._right[0] = -1
        self._left = np.vstack([left.recurrence, left.recurrence[: self.width], left.recurrence[: self.width]])
        for weighting, rows in enumerate((self.b, self.z), 1):
            self._left[rows, 0] += rows.start
            self._left[rows.start] = -1, weighting, 0

    def sum_products(self, points: Floats, weights: Floats) -> Floats:
        left = self._left[: self.b.start + (len(weights) - 1) * self.width]
        sums = np.zeros((len(self._columns), 2, len(left), len(self._right)))
        workspace = aligned_zeros(ROW_STRIDE * (self._columns.shape[1] + len(left) + len(self._right)))
        accumulate_moments(points, self._columns, weights, left, self._right, workspace, sums)
        return sums

    def build_systems(self, sums: Floats) -> Floats:
        systems = np.zeros((len(sums), self._feature_count + 1, self._feature_count + 1))
        build_system_from_moments(sums, self.b.start, *self._pairs, systems)
        return systems


class _FrequencyTables(NamedTuple):
    recurrence: Ints
    pairs: Ints


@lru_cache(8)
def _build_frequency_tables(variable_count: int, order: int) -> _FrequencyTables:
    """Build the index tables of the moment kernels. The basis frequencies come first, in basis order."""
    # Frequency vectors are encoded as signed-digit integers, so that codes add. Only one of ±k is stored.
    base, exponents = 4 * order + 3, np.arange(variable_count)
    basis_codes = (
        np.arange((order + 1) ** variable_count)[:, None] // (order + 1) ** exponents % (order + 1) @ base**exponents
    )
    sums, differences = basis_codes[:, None] + basis_codes, basis_codes[:, None] - basis_codes
    codes = np.concatenate([basis_codes, np.setdiff1d(np.union1d(sums, np.abs(differences)), basis_codes)])

    def decode_digits(codes: Ints) -> Ints:
        return (codes[:, None] + base**variable_count // 2) // base**exponents % base - base // 2

    extra_codes = codes[len(basis_codes) :]
    extra_codes[:] = extra_codes[
        np.argsort(np.abs(decode_digits(extra_codes)).sum(axis=1), kind="stable")
    ]  # Parents come first.
    row_by_code = np.zeros(codes.max() + 1, np.int64)
    row_by_code[codes] = np.arange(len(codes))
    recurrence = [(-1, 0, 0)]
    for code, vector in zip(codes[1:], decode_digits(codes[1:]), strict=True):
        variable = np.flatnonzero(vector)[0]
        sign = np.sign(vector[variable])
        recurrence.append((row_by_code[code - sign * base**variable], variable, sign))
    return _FrequencyTables(
        np.array(recurrence),
        np.stack([row_by_code[sums], row_by_code[np.abs(differences)], np.sign(differences)], axis=-1),
    )
