# A dynamic array and a hash map that need no GIL. Both are valid when zero-initialized.

from libc.stdint cimport int32_t, uint64_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy


cdef struct Buffer:
    char* data
    size_t size
    size_t capacity


cdef struct Slot:
    uint64_t key
    int32_t value_plus_one  # 0 marks a free slot.


cdef struct Map:
    Slot* slots
    size_t capacity  # 0 or a power of two.
    size_t count


cdef inline int raise_memory_error() except -1 with gil:
    raise MemoryError


cdef inline int grow_buffer(Buffer* buffer, size_t capacity) except -1 nogil:
    cdef char* reallocated = <char*>realloc(buffer.data, capacity)
    if reallocated == NULL:
        raise_memory_error()
    buffer.data, buffer.capacity = reallocated, capacity
    return 0


cdef inline char* extend(Buffer* buffer, size_t size) except NULL nogil:
    """Append `size` uninitialized bytes, and return a pointer to them."""
    if buffer.size + size >= buffer.capacity:
        grow_buffer(buffer, 2 * (buffer.size + size) + 1)
    buffer.size += size
    return buffer.data + buffer.size - size


cdef inline int append(Buffer* buffer, const void* source, size_t size) except -1 nogil:
    memcpy(extend(buffer, size), source, size)
    return 0


cdef inline bytearray drain(Buffer* buffer):
    cdef bytearray contents = <bytearray>buffer.data[:buffer.size] if buffer.size else bytearray()
    buffer.size = 0
    return contents


cdef inline uint64_t hash_integer(uint64_t x) noexcept nogil:
    """The SplitMix64 step: every bit of `x` affects every bit of the result."""
    x += 0x9E3779B97F4A7C15ULL
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL
    return x ^ (x >> 31)


cdef inline Slot* find_slot(const Map* map, uint64_t key) noexcept nogil:
    cdef size_t index = (key * 0x9E3779B97F4A7C15ULL >> 32) * map.capacity >> 32  # Fibonacci hashing.
    while True:
        index &= map.capacity - 1
        if map.slots[index].key == key or map.slots[index].value_plus_one == 0:
            return map.slots + index
        index += 1


cdef inline int32_t lookup(const Map* map, uint64_t key) noexcept nogil:
    """Return the value of `key`, or -1."""
    return find_slot(map, key).value_plus_one - 1 if map.capacity else -1


cdef inline int insert(Map* map, uint64_t key, int32_t value) except -1 nogil:
    cdef Map resized
    cdef size_t index
    if 4 * map.count >= map.capacity:
        resized = Map(NULL, max(<size_t>16, 2 * map.capacity), map.count)
        resized.slots = <Slot*>calloc(resized.capacity, sizeof(Slot))
        if resized.slots == NULL:
            raise_memory_error()
        for index in range(map.capacity):
            if map.slots[index].value_plus_one:
                find_slot(&resized, map.slots[index].key)[0] = map.slots[index]
        free(map.slots)
        map[0] = resized
    find_slot(map, key)[0] = Slot(key, value + 1)
    map.count += 1
    return 0


cdef inline void clear(Map* map) noexcept nogil:
    free(map.slots)
    map[0] = Map(NULL, 0, 0)
