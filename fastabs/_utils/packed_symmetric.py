"""Symmetric matrices packed as their lower triangles in row-major order, so that growing one appends."""

from functools import lru_cache

import numpy as np

from fastabs._utils.validation import Ints

CACHE_ELEMENTS = 1 << 18  # The number of float64 values that fit in a core's cache.


@lru_cache(8)
def get_packed_indices(size: int) -> Ints:
    """Return the packed index of each entry of a symmetric matrix."""
    index = np.arange(size)
    high = np.maximum.outer(index, index)
    return high * (high + 1) // 2 + np.minimum.outer(index, index)


@lru_cache(8)
def get_lower_triangle_indices(size: int) -> Ints:
    """Return the index in the flattened matrix of each entry of a packed triangle."""
    return np.flatnonzero(np.tri(size, dtype=bool))


def get_packed_size(size: int) -> int:
    return size * (size + 1) // 2


def get_packed_submatrix_indices(columns: Ints, size: int) -> Ints:
    """Return the packed indices of the submatrix `columns` within a matrix of order `size`."""
    return get_packed_indices(size)[np.ix_(columns, columns)].take(get_lower_triangle_indices(len(columns)))
