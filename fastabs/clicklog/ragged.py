"""Ragged arrays: variable-length rows in one flat array, with offsets in `starts`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastabs._utils.readonly import as_readonly
from fastabs._utils.validation import Ints


def as_readonly_contiguous(array: Any) -> NDArray[Any]:
    """Return a C-contiguous, read-only array, the only array type that a log passes to kernels."""
    flags = array.flags
    if not flags.c_contiguous:
        return as_readonly(np.ascontiguousarray(array))
    return as_readonly(array) if flags.writeable else array


def compute_offsets(sizes: NDArray[Any]) -> Ints:
    starts = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=starts[1:])
    return starts


def gather_rows(starts: Ints, selection: slice | NDArray[Any]) -> tuple[Ints, slice | Ints]:
    """Return the offsets of the rows in `selection` once concatenated, and their elements' source indices."""
    if isinstance(selection, slice) and (span := range(len(starts) - 1)[selection]).step == 1:
        offsets = starts[span.start : span.start + len(span) + 1]
        return offsets - offsets[0], slice(offsets[0], offsets[-1])
    row_starts = starts[:-1][selection]
    sizes = starts[1:][selection] - row_starts
    new_starts = compute_offsets(sizes)
    return new_starts, np.repeat(row_starts - new_starts[:-1], sizes) + np.arange(new_starts[-1])


def find_unique_codes(codes: NDArray[Any]) -> Ints:
    """Return the sorted unique values of small non-negative integers. Counting is faster than sorting."""
    return np.flatnonzero(np.bincount(codes))
