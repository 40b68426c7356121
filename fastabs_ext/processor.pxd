# Compiler-specific code: intrinsics, and function multiversioning for several instruction sets.

from libc.stdint cimport uint64_t

cdef extern from *:
    """
    #ifdef _MSC_VER
    #include <intrin.h>
    static __inline int fastabs_trailing_zeros(unsigned long long word) {
        unsigned long index;
        _BitScanForward64(&index, word);
        return (int)index;
    }
    #define fastabs_popcount __popcnt64
    #define fastabs_prefetch(address) ((void)0)
    #else
    #define fastabs_trailing_zeros __builtin_ctzll
    #define fastabs_popcount __builtin_popcountll
    #define fastabs_prefetch __builtin_prefetch
    #endif

    static __inline void fastabs_add_scaled_simd(
        double* __restrict target, double scale, const double* __restrict source
    ) {
    #if __GNUC__ >= 8 && !defined(__clang__)
    #pragma GCC ivdep
    #pragma GCC unroll 2
    #endif
        for (int lane = 0; lane < 8; lane++) target[lane] += scale * source[lane];
    }

    #if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 8 && !defined(__clang__)
    #define FASTABS_VECTORISED __attribute__((target_clones("avx512f", "avx2", "default"), flatten)) void
    #define FASTABS_VECTOR_POPCOUNT __attribute__((target("avx512vpopcntdq"), flatten)) void
    #define fastabs_has_vector_popcount() __builtin_cpu_supports("avx512vpopcntdq")
    #else
    #define FASTABS_VECTORISED void
    #define FASTABS_VECTOR_POPCOUNT void
    #define fastabs_has_vector_popcount() 0
    #endif
    """
    int trailing_zeros "fastabs_trailing_zeros"(uint64_t) nogil
    int popcount "fastabs_popcount"(uint64_t) nogil
    void prefetch "fastabs_prefetch"(const void*) nogil
    # `add_scaled` for SIMD_WIDTH values. GCC would otherwise unroll so short a loop into scalar code.
    void add_scaled_simd "fastabs_add_scaled_simd"(double* target, double scale, const double* source) nogil
    bint has_vector_popcount "fastabs_has_vector_popcount"() nogil

    # Replaces `void`. The function is compiled for each SIMD width, and dispatched at load time.
    ctypedef void Vectorised "FASTABS_VECTORISED"
    # Replaces `void` for a function that is called only if `has_vector_popcount()`.
    ctypedef void VectorPopcount "FASTABS_VECTOR_POPCOUNT"

cdef enum:
    SIMD_WIDTH = 8  # Doubles in an AVX-512 register.
    PREFETCH_DISTANCE = 8  # In events. Processing this many takes about one memory latency.


cdef inline double* align_pointer(double* buffer) noexcept nogil:
    """Round `buffer` up to a cache-line boundary, which skips fewer than SIMD_WIDTH elements."""
    return buffer + (-<size_t>buffer // 8) % SIMD_WIDTH


cdef inline double dot(const double* a, const double* b, Py_ssize_t size) noexcept nogil:
    """Dot product with SIMD_WIDTH partial sums, since the compiler may not reassociate a single sum."""
    cdef double sums[SIMD_WIDTH]
    cdef double total = 0
    cdef Py_ssize_t i, lane, simd_size = size & -SIMD_WIDTH
    if simd_size:
        for lane in range(SIMD_WIDTH):
            sums[lane] = 0
        for i in range(simd_size // SIMD_WIDTH):
            for lane in range(SIMD_WIDTH):
                sums[lane] += a[SIMD_WIDTH * i + lane] * b[SIMD_WIDTH * i + lane]
        total = ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]))
    for i in range(simd_size, size):
        total += a[i] * b[i]
    return total


cdef inline void add_scaled(double* target, double scale, const double* source, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(size):
        target[i] += scale * source[i]
