"""A validating tokenizer of JSON Lines (RFC 8259), which locates the selected fields and converts nothing.

As in Python's `json` with `strict=False`, NaN, Infinity and control characters in strings are accepted.
"""

from libc.stdint cimport int32_t, uint8_t
from libc.stdlib cimport free
from libc.string cimport memcmp, memcpy, strchr

from fastabs_ext.containers cimport Buffer, clear, drain, extend
from fastabs_ext.text_cells cimport PADDING, Interner, find_either, intern_text
from fastabs_ext.tokens cimport Text, is_digit, skip_blanks, skip_digits

import numpy as np


cpdef enum Kind:
    EMPTY = 1  # null or NaN.
    EXPANDED = 2  # An object whose members are fields.
    INTEGER = 4  # One that a float64 holds exactly.
    FLOAT = 8
    LITERAL = 16  # true, false, or a longer integer.
    STRING = 32
    ESCAPED = 64  # A string with an escape sequence.
    ARRAY = 128
    OBJECT = 256

cpdef enum Status:
    VALID, MALFORMED, TOO_DEEP

cdef enum:  # The first fields. The rest are the interned keys.
    SKIPPED, RECORD, SPLIT_ARRAY, ELEMENT, FIRST_KEY

cdef struct Field:
    int32_t column, is_expanded

cdef struct Token:
    int32_t start, end, kind, column


cdef inline Text skip_whitespace(Text p) noexcept:
    while p[0] <= c' ' and (p[0] == c' ' or p[0] == c'\n' or p[0] == c'\t'):
        p += 1
    return p


cdef inline Text skip_string(Text p, int* kind) noexcept:
    kind[0] = STRING
    while (p := find_either(p + 1, c'"', c'\\'))[0] == c'\\':
        kind[0], p = ESCAPED, p + 1
        if p[0] == c'u':
            for _ in range(4):
                p += 1
                if not is_digit(p[0]) and <uint8_t>((p[0] | 32) - c'a') >= 6:
                    return NULL
        elif p[0] == 0 or strchr(b'"\\/bfnrt', p[0]) == NULL:
            return NULL
    return p + 1 if p[0] == c'"' else NULL


cdef inline Text skip_literal(Text p, int* kind) noexcept:
    cdef Text digits = p + (p[0] == c'-')
    if not is_digit(digits[0]):
        kind[0] = LITERAL if p[0] == c't' or p[0] == c'f' else EMPTY if p[0] | 32 == c'n' else FLOAT
        if memcmp(p, b"true", 4) == 0 or memcmp(p, b"null", 4) == 0:
            return p + 4
        if memcmp(p, b"false", 5) == 0:
            return p + 5
        return p + 3 if memcmp(p, b"NaN", 3) == 0 else digits + 8 if memcmp(digits, b"Infinity", 8) == 0 else NULL
    p = skip_digits(digits)
    if digits[0] == c'0' and p - digits > 1:
        return NULL
    kind[0] = INTEGER if p - digits <= 15 else LITERAL
    if p[0] == c'.' and is_digit(p[1]):
        kind[0], p = FLOAT, skip_digits(p + 1)
    if p[0] | 32 == c'e' and is_digit((digits := p + 1 + (p[1] == c'-' or p[1] == c'+'))[0]):
        kind[0], p = FLOAT, skip_digits(digits)
    return p


cdef class Tokenizer:
    """Tokenizes complete lines. A token is a start, an end, a `Kind` and a column; a string's range omits its quotes.

    `resolve_key(parent, key)` is called once for each distinct key of an expanded object. `parent` is the number of
    the call for that object's own key, or negative. It returns the column, or -1, and whether to expand an object.
    """

    cdef readonly bytes text
    cdef Text base
    cdef object resolve_key
    cdef int max_depth, status
    cdef Interner keys
    cdef Buffer fields, records
    cdef Token* tokens
    cdef Py_ssize_t token_count

    def __init__(self, bytes data, resolve_key, int max_depth):
        self.text, self.resolve_key, self.max_depth = data + bytes(PADDING), resolve_key, max_depth
        self.base = <Text><const char*>self.text
        for column, is_expanded in ((-1, False), (-1, True), (-1, False), (0, False)):
            (<Field*>extend(&self.fields, sizeof(Field)))[0] = Field(column, is_expanded)

    def __dealloc__(self):
        clear(&self.keys.offsets)
        free(self.keys.entries.data)
        free(self.fields.data)
        free(self.records.data)

    cdef inline int find_field(self, int parent, Text key, Py_ssize_t size) except -1:
        cdef size_t field = FIRST_KEY + intern_text(&self.keys, key, size, parent)
        if field * sizeof(Field) == self.fields.size:
            column, is_expanded = self.resolve_key(parent - FIRST_KEY, (<const char*>key)[:size])
            (<Field*>extend(&self.fields, sizeof(Field)))[0] = Field(column, is_expanded)
        return field

    cdef Text read_members(self, Text p, int parent, int depth) except? NULL:
        """Read the object or the array at `p`."""
        cdef uint8_t closer = p[0] + 2
        cdef int kind, field = ELEMENT if parent == SPLIT_ARRAY else SKIPPED
        cdef Text key
        if depth == self.max_depth:
            self.status = TOO_DEEP
            return NULL
        if (p := skip_whitespace(p + 1))[0] == closer:
            return p + 1
        while True:
            if closer == c'}':
                key = p + 1
                if p[0] != c'"' or (p := skip_string(p, &kind)) == NULL:
                    return NULL
                if (<Field*>self.fields.data)[parent].is_expanded:
                    field = self.find_field(parent, key, p - 1 - key)
                if (p := skip_whitespace(p))[0] != c':':
                    return NULL
                p = skip_whitespace(p + 1)
            if (p := self.read_value(p, field, depth + 1)) == NULL:
                return NULL
            if (p := skip_whitespace(p))[0] != c',':
                return p + 1 if p[0] == closer else NULL
            p = skip_whitespace(p + 1)

    cdef inline Text read_value(self, Text p, int index, int depth) except? NULL:
        cdef Field field = (<Field*>self.fields.data)[index]
        cdef Py_ssize_t start = p - self.base, end, quote = p[0] == c'"'
        cdef int kind = ARRAY if p[0] == c'[' else EXPANDED if field.is_expanded else OBJECT
        if quote:
            p = skip_string(p, &kind)
        elif p[0] == c'{' or p[0] == c'[':
            p = self.read_members(p, index, depth)
        else:
            p = skip_literal(p, &kind)
        if p != NULL and field.column >= 0:
            end = start if kind <= EXPANDED else p - self.base - quote
            self.tokens[self.token_count] = Token(start + quote, end, kind, field.column)
            self.token_count += 1
        return p

    def read_records(self):
        """Return the tokens, and for each record its start, its `Status` and the token count up to its end."""
        cdef Text p = self.base, end = p + len(self.text) - PADDING, start
        cdef Py_ssize_t count
        cdef int32_t* record
        tokens = self.allocate_tokens((end - p) // 4)  # A member takes at least 4 bytes, as "":1 does.
        while (start := skip_whitespace(p)) < end:
            if memcmp(start, b"\xef\xbb\xbf", 3) == 0:  # The byte order mark of a concatenated file.
                p = start + 3
                continue
            count, self.status = self.token_count, MALFORMED
            p = self.read_members(start, RECORD, 0) if start[0] == c'{' else NULL
            if p != NULL and skip_blanks(p)[0] in (c'\n', c'{', 0xEF):
                self.status = VALID
            else:
                p, self.token_count = find_either(start, c'\n', c'\n'), count
            record = <int32_t*>extend(&self.records, 3 * sizeof(int32_t))
            record[0], record[1], record[2] = start - self.base, self.status, self.token_count
        return tokens[: self.token_count], np.frombuffer(drain(&self.records), np.int32).reshape(-1, 3)

    def split_arrays(self, const int32_t[:, :] cells):
        """Return the list offsets and the element tokens of `cells`, which are arrays or empty."""
        cdef int32_t[::1] offsets = np.zeros(cells.shape[0] + 1, np.int32)
        cdef Py_ssize_t row, size = 0
        for row in range(cells.shape[0]):
            size += cells[row, 1] - cells[row, 0]
        tokens = self.allocate_tokens(size // 2)
        for row in range(cells.shape[0]):
            if cells[row, 2] == ARRAY:
                self.read_members(self.base + cells[row, 0], SPLIT_ARRAY, 0)
            offsets[row + 1] = self.token_count
        return offsets.base, tokens[: self.token_count]

    cdef allocate_tokens(self, Py_ssize_t capacity):
        """Start writing to a new array, which the caller must keep. Its unused pages take no memory."""
        cdef int32_t[:, ::1] tokens = np.empty((capacity + 1, 4), np.int32)
        self.tokens, self.token_count = <Token*>&tokens[0, 0], 0
        return tokens.base


def merge_kinds(const int32_t[:, ::1] tokens, Py_ssize_t column_count):
    """Return the union of the kinds in each column."""
    cdef int32_t[::1] kinds = np.zeros(column_count, np.int32)
    cdef Py_ssize_t index
    for index in range(tokens.shape[0]):
        kinds[tokens[index, 3]] |= tokens[index, 2]
    return kinds.base.tolist()


def tabulate_tokens(const int32_t[:, ::1] tokens, const int32_t[:] offsets, Py_ssize_t column_count):
    """Return the start, end and kind by column and row. An absent field is zeros, and a repeated key's last wins."""
    cdef int32_t[:, :, ::1] cells = np.zeros((column_count, offsets.shape[0] - 1, 3), np.int32)
    cdef Py_ssize_t row, index
    for row in range(cells.shape[1]):
        for index in range(offsets[row], offsets[row + 1]):
            memcpy(&cells[tokens[index, 3], row, 0], &tokens[index, 0], 3 * sizeof(int32_t))
    return cells.base
