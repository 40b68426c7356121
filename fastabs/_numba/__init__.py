"""Decorators, the disk cache, structs, SIMD and random numbers: every use of Numba's internals."""
