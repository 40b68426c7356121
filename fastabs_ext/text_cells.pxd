# What the table tokenizers share. Their text has at least PADDING readable bytes after its last newline.

from libc.stdint cimport int32_t, uint64_t

from fastabs_ext.containers cimport Buffer, Map, extend, insert, lookup
from fastabs_ext.processor cimport trailing_zeros
from fastabs_ext.tokens cimport Text, load_word

cdef enum:
    PADDING = 64

cdef extern from *:
    """
    #if defined(__SSE2__) && defined(__GNUC__)
    #include <emmintrin.h>
    static inline unsigned long long fastabs_match_16(const unsigned char* p, char first, char second) {
        __m128i bytes = _mm_loadu_si128((const __m128i*)p);
        return _mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_set1_epi8('\\n'))
            | _mm_cmpeq_epi8(bytes, _mm_set1_epi8(first)) | _mm_cmpeq_epi8(bytes, _mm_set1_epi8(second)));
    }
    #else
    static __inline unsigned long long fastabs_match_16(const unsigned char* p, char first, char second) {
        unsigned short mask = 0;
        for (int k = 0; k < 16; k++) mask |= ((p[k] == first) | (p[k] == second) | (p[k] == '\\n')) << k;
        return mask;
    }
    #endif
    """
    # Bit k of the result is set if p[k] is `first`, `second` or a newline.
    uint64_t match_16 "fastabs_match_16"(Text p, char first, char second) nogil


cdef inline Text find_either(Text p, char first, char second) noexcept nogil:
    """Return the position of the next `first`, `second` or newline."""
    cdef uint64_t mask
    while not (mask := match_16(p, first, second)):
        p += 16
    return p + trailing_zeros(mask)


cdef inline uint64_t load_at_most(Text p, Py_ssize_t count) noexcept nogil:
    """Load a word with only its first `count` bytes. `count` may be any integer, and there is no branch."""
    count = 4 * max(0, min(8, count))
    return load_word(p) & ~(~<uint64_t>0 << count << count)


cdef struct Interner:
    Map offsets  # Maps a hash to the word offset of its entry.
    Buffer entries  # 64-bit words: the code, the size and scope, and then the zero-padded bytes.


cdef inline int32_t intern_text(Interner* table, Text p, Py_ssize_t size, uint64_t scope) except -1 nogil:
    """Return the code of `size` bytes within `scope`. Codes count from 0 in order of first occurrence."""
    # Most strings fit in two words, which need no loop.
    cdef uint64_t tag = size | scope << 32, first = load_at_most(p, size), second = load_at_most(p + 8, size - 8)
    cdef uint64_t key = (first + tag) * 0x9E3779B97F4A7C15ULL, difference
    cdef uint64_t* entry
    cdef Py_ssize_t index, word_count = max(2, (size + 7) >> 3)
    cdef int32_t offset
    key = (key ^ key >> 32 ^ second) * 0xBF58476D1CE4E5B9ULL
    for index in range(2, word_count):
        key = (key ^ key >> 32 ^ load_at_most(p + 8 * index, size - 8 * index)) * 0xBF58476D1CE4E5B9ULL
    while (offset := lookup(&table.offsets, key)) >= 0:
        entry = <uint64_t*>table.entries.data + offset
        if entry[1] == tag:
            difference = (entry[2] ^ first) | (entry[3] ^ second)
            for index in range(2, word_count):
                difference |= entry[2 + index] ^ load_at_most(p + 8 * index, size - 8 * index)
            if not difference:
                return entry[0]
        key += 1
    if table.entries.size >> 33:
        raise MemoryError("the distinct values exceed 8 GiB")
    offset = table.entries.size >> 3
    entry = <uint64_t*>extend(&table.entries, 8 * (2 + word_count))
    entry[0], entry[1] = table.offsets.count, tag
    for index in range(word_count):
        entry[2 + index] = load_at_most(p + 8 * index, size - 8 * index)
    insert(&table.offsets, key, offset)
    return entry[0]
