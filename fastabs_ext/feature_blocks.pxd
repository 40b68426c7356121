# Access to one row of a feature matrix as (index, value) entries, across its binary, dense and sparse blocks.

from libc.stdint cimport int32_t, int64_t, uint64_t

from fastabs_ext.processor cimport trailing_zeros


cdef struct Blocks:
    const uint64_t* bits
    const int64_t* bit_columns
    const double* numbers
    const int64_t* number_columns
    const int64_t* starts  # NULL if there is no sparse block.
    const int32_t* columns
    const double* values
    Py_ssize_t events, words, width


cdef inline Blocks get_block_pointers(arrays) except *:
    """Return pointers into the arrays of a `FeatureBlocks`, which the caller keeps alive."""
    cdef const uint64_t[:, ::1] bits = arrays.bits
    cdef const double[:, ::1] numbers = arrays.numbers
    cdef const int64_t[::1] bit_columns = arrays.bit_columns, number_columns = arrays.number_columns
    cdef const int64_t[::1] starts = arrays.starts
    cdef const int32_t[::1] columns = arrays.columns
    cdef const double[::1] values = arrays.values
    cdef Blocks blocks
    blocks.bits, blocks.bit_columns = &bits[0, 0], &bit_columns[0]
    blocks.numbers, blocks.number_columns = &numbers[0, 0], &number_columns[0]
    blocks.starts, blocks.columns, blocks.values = NULL, &columns[0], &values[0]
    if starts.shape[0]:
        blocks.starts = &starts[0]
    blocks.events, blocks.words, blocks.width = bits.shape[0], bits.shape[1], number_columns.shape[0]
    return blocks


cdef inline Py_ssize_t gather_entries(
    const Blocks* blocks, Py_ssize_t event, int64_t* indices, double* values
) noexcept nogil:
    """Write the feature index and value of each dense value, set bit and sparse entry; return their count.

    `indices` needs a capacity of the feature count + 1.
    """
    cdef Py_ssize_t i, _, count = blocks.width
    cdef uint64_t remaining_bits
    for i in range(count):
        indices[i], values[i] = blocks.number_columns[i], blocks.numbers[event * count + i]
    for i in range(blocks.words):
        remaining_bits = blocks.bits[event * blocks.words + i]
        while remaining_bits:
            # Redundant writes past the last set bit cost less than a branch misprediction.
            for _ in range(8):
                indices[count] = 64 * i + trailing_zeros(remaining_bits | <uint64_t>1 << 63)
                remaining_bits, count = remaining_bits & (remaining_bits - 1), count + (remaining_bits != 0)
    for i in range(blocks.width, count):
        indices[i], values[i] = blocks.bit_columns[indices[i]], 1
    if blocks.starts != NULL:
        for i in range(blocks.starts[event], blocks.starts[event + 1]):
            indices[count], values[count] = blocks.columns[i], blocks.values[i]
            count += 1
    return count
