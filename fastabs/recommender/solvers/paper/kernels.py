"""A quadratic form of binary features is a sum of table lookups, one for each pair of bytes."""

import numpy as np

from fastabs._numba.decorators import no_nrt_kernel

Array = np.ndarray


@no_nrt_kernel
def gather_from_table(table: Array, left: Array, right: Array, out: Array) -> None:
    for event in range(len(out)):
        out[event] += table[np.uint64(left[event]) << np.uint64(8) | np.uint64(right[event])]


@no_nrt_kernel
def scatter_to_table(values: Array, left: Array, right: Array, table: Array) -> None:
    """The transpose of `gather_from_table`."""
    for event in range(len(values)):
        table[np.uint64(left[event]) << np.uint64(8) | np.uint64(right[event])] += values[event]
