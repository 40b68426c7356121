"""Kernels on the buffers of Arrow string arrays: gathering, dictionary encoding, and decimal parsing."""

from libc.math cimport NAN
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from fastabs_ext.containers cimport clear
from fastabs_ext.processor cimport trailing_zeros
from fastabs_ext.text_cells cimport PADDING, Interner, intern_text
from fastabs_ext.tokens cimport Text, is_digit, load_word

import numpy as np


cdef double[16] POWERS_OF_TEN = [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15]


cdef const uint8_t[::1] pad_data(const int32_t[::1] offsets, const uint8_t[::1] data):
    if data.shape[0] >= offsets[offsets.shape[0] - 1] + <Py_ssize_t>PADDING:
        return data
    return np.concatenate([data, np.zeros(PADDING, np.uint8)])


def gather_spans(const uint8_t[::1] text, const int32_t[:, ::1] spans):
    """Concatenate the ranges `spans[:, :2]` of a padded `text`. Return offsets, data, and the empty ranges' count."""
    cdef Py_ssize_t row, size, count = spans.shape[0], stride = spans.shape[1], total = 0, empty_count = 0
    cdef const int32_t* span = &spans[0, 0]
    cdef int32_t[::1] offsets = np.empty(count + 1, np.int32)
    offsets[0] = 0
    for row in range(count):
        size = span[row * stride + 1] - span[row * stride]
        total, empty_count = total + size, empty_count + (size == 0)
        offsets[row + 1] = total
    cdef uint8_t[::1] data = np.empty(total + PADDING, np.uint8)
    cdef uint8_t* target = &data[0]
    cdef Text source = &text[0]
    for row in range(count):
        if (size := span[1] - span[0]) <= 32:  # A fixed size needs no call and no branch.
            memcpy(target, source + span[0], 32)
        else:
            memcpy(target, source + span[0], size)
        target, span = target + size, span + stride
    return offsets.base, data.base, empty_count


cdef class StringEncoder:
    """Numbers distinct strings in order of first occurrence, across calls."""

    cdef Interner table

    def __dealloc__(self):
        clear(&self.table.offsets)
        free(self.table.entries.data)

    def encode(self, const int32_t[::1] offsets, const uint8_t[::1] data):
        """Return the code of each string, and the strings that are new, as bytes."""
        cdef Py_ssize_t row, size, count = offsets.shape[0] - 1
        cdef size_t known_count = self.table.offsets.count
        cdef int64_t[::1] codes = np.empty(count, np.int64)
        cdef list new_strings = []
        data = pad_data(offsets, data)
        for row in range(count):
            size = offsets[row + 1] - offsets[row]
            codes[row] = intern_text(&self.table, &data[offsets[row]], size, 0)
            if self.table.offsets.count > known_count:
                known_count += 1
                new_strings.append((<const char*>&data[offsets[row]])[:size])
        return codes.base, new_strings


cdef inline double parse_word(Text p, Py_ssize_t size, uint8_t mark) noexcept:
    """Parse 1 to 8 bytes of digits and at most one `mark`, all at once within a word. Return -1 for other text."""
    cdef uint64_t digits = (load_word(p) ^ 0x3030303030303030ULL) << (64 - 8 * size), before
    cdef uint64_t non_digits = (digits + 0x7676767676767676ULL | digits) & 0x8080808080808080ULL
    cdef int index = 7
    if non_digits:
        index = trailing_zeros(non_digits) >> 3
        if non_digits & (non_digits - 1) or p[index + size - 8] != mark or size == 1:
            return -1
        before = (non_digits >> 7) - 1
        digits = (digits & before) << 8 | digits & ~before << 8
    # Merge neighbouring digits, then pairs, then quadruples.
    digits = (digits * 10 + (digits >> 8)) & 0x00FF00FF00FF00FFULL
    digits = (digits * 100 + (digits >> 16)) & 0x0000FFFF0000FFFFULL
    return <uint32_t>(digits * 10000 + (digits >> 32)) / POWERS_OF_TEN[7 - index]


cdef inline double parse_bytes(Text p, Py_ssize_t size, uint8_t mark) noexcept:
    cdef int64_t digits = 0
    cdef Py_ssize_t index, mark_index = -1
    for index in range(size):
        if is_digit(p[index]):
            digits = 10 * digits + (p[index] - c'0')
        elif p[index] == mark and mark_index < 0:
            mark_index = index
        else:
            return -1
    return digits / POWERS_OF_TEN[0 if mark_index < 0 else size - 1 - mark_index]


def parse_decimals(const int32_t[::1] offsets, const uint8_t[::1] data, uint8_t mark):
    """Parse numbers such as -12.5, and an empty string as NaN. Return None for any other text, or over 16 bytes.

    With a mark, the digits and the power of ten are exact as doubles, so their quotient is correctly rounded.
    """
    cdef double[::1] values = np.empty(offsets.shape[0] - 1)
    cdef Py_ssize_t row, size
    cdef bint is_negative
    cdef double value
    data = pad_data(offsets, data)
    cdef Text p, base = &data[0]
    for row in range(values.shape[0]):
        p, size = base + offsets[row], offsets[row + 1] - offsets[row]
        if size == 0:
            values[row] = NAN
            continue
        is_negative = p[0] == c'-'
        p, size = p + is_negative, size - is_negative
        value = parse_word(p, size, mark) if 0 < size <= 8 else parse_bytes(p, size, mark) if 8 < size <= 16 else -1
        if value < 0:
            return None
        values[row] = value * (1 - 2 * is_negative)
    return values.base
