"""A tokenizer of delimited text (RFC 4180), which also allows spaces around a quoted cell."""

from libc.stdint cimport int32_t, uint8_t, uint64_t
from libc.string cimport memmove

from fastabs_ext.processor cimport trailing_zeros
from fastabs_ext.text_cells cimport PADDING, find_either, match_16
from fastabs_ext.tokens cimport Text, skip_blanks

import numpy as np


cdef inline uint8_t* move_text(uint8_t* target, Text start, Text end) noexcept:
    if target != start:
        memmove(target, start, end - start)
    return target + (end - start)


cdef inline uint64_t match_64(Text p, char c) noexcept:
    cdef uint64_t low = match_16(p, c, c) | match_16(p + 16, c, c) << 16
    return low | match_16(p + 32, c, c) << 32 | match_16(p + 48, c, c) << 48


cdef Py_ssize_t count_delimiters(Text p, uint8_t delimiter) noexcept:
    """Count the delimiters up to the end of the line, even within quotes."""
    cdef Py_ssize_t count = 0
    while p[0] != c'\n':
        count, p = count + (p[0] == delimiter), p + 1
    return count


def split_records(bytes data, Py_ssize_t line_count, uint8_t delimiter, const int32_t[::1] slots, bint has_trailer):
    """Split `line_count` complete lines. Column j is stored at index `slots[j]`, unless that is negative.

    If `has_trailer`, a delimiter at the end of a record does not start a cell. Returns:

    - A copy of `data` in which quoted cells are unescaped.
    - For each stored column and each record with `len(slots)` cells, the cell's start and end in that copy.
    - For each record but a blank line: its start, its line, its cell count (0 if all are empty), and a flag. The flag
      is 0 unless the record spans lines, and then -1 if text follows a closing quote, or the line count if the
      first and the last line each have the width of a row.
    - The size and the line count of the complete records. The rest has a quote that is not yet closed.
    """
    cdef bytearray text = bytearray().join((data, bytes(PADDING)))
    cdef Py_ssize_t width = slots.shape[0], row = 0, record = 0, line = 0, first_line = 0, count
    cdef int32_t[:, :, ::1] spans = np.empty((max(slots) + 1, min(line_count, len(data) // width) + 1, 2), np.int32)
    cdef int32_t[:, ::1] records = np.empty((line_count, 4), np.int32)
    cdef uint8_t* cell_end
    cdef Text base = <Text><char*>text, original = <Text><char*>data
    cdef Text p = base, end = base + len(data), start = p, last_line = p, window = p, cell, q
    cdef uint64_t separators = match_64(window, delimiter)  # Those from `p` on, in the 64 bytes at `window`.
    cdef int32_t* span
    cdef int32_t* first_span = &spans[0, 0, 0]
    cdef const int32_t* slot = &slots[0]
    cdef Py_ssize_t stride = 2 * spans.shape[1], flag, delimiter_count = width - 1 + has_trailer
    cdef bint is_empty, has_suffix
    while p < end:
        count, is_empty, has_suffix = 0, True, False
        while True:
            cell = q = p
            while q[0] == c' ':
                q += 1
            if q[0] == c'"':
                cell = p = q + 1
                cell_end = <uint8_t*>cell
                while (q := find_either(p, c'"', c'"'))[0] == c'\n' or q[1] == c'"':
                    if q + 1 == end:
                        return text, spans.base[:, :row], records.base[:record], start - base, first_line
                    if q[0] == c'\n':
                        line, last_line = line + 1, q + 1
                    cell_end, p = move_text(cell_end, p, q + 1), q + 1 + (q[0] == c'"')
                cell_end, window = move_text(cell_end, p, q), q + 1
                q = window if window[0] == delimiter else find_either(window, delimiter, delimiter)
                if q != window and skip_blanks(window) < q:
                    cell_end, has_suffix = move_text(cell_end, window, q), True
                window, separators = q + 1 - 64, 0
            else:
                while not separators:
                    window += 64
                    separators = match_64(window, delimiter)
                q, separators = window + trailing_zeros(separators), separators & (separators - 1)
                cell_end = <uint8_t*>q
            if count < width and slot[count] >= 0:
                span = first_span + slot[count] * stride + 2 * row
                span[0], span[1] = cell - base, cell_end - base
            count, is_empty, p = count + 1, is_empty and (cell == cell_end or skip_blanks(cell) >= cell_end), q + 1
            if q[0] == c'\n':
                break
            if has_trailer and p[0] == c'\n':
                p, window, separators = p + 1, p + 1 - 64, 0
                break
        if count > 1 or cell != start or not is_empty:
            count, flag = 0 if is_empty else count, -1 if has_suffix and line > first_line else 0
            if line > first_line and not has_suffix and delimiter_count > 0:
                if count_delimiters(original + (start - base), delimiter) == delimiter_count:
                    flag = count_delimiters(original + (last_line - base), delimiter) == delimiter_count
                    flag *= line - first_line + 1
            records[record, 0], records[record, 1] = start - base, first_line
            records[record, 2], records[record, 3] = count, flag
            record, row = record + 1, row + (count == width)
        start = p
        first_line = line = line + 1
    return text, spans.base[:, :row], records.base[:record], len(data), line_count
