"""The `np_random` of a compiled environment, whose state includes that of the kernels' generator."""

from typing import Any

import numpy as np

from fastabs._numba.random import RandomState


class PCG64(np.random.PCG64):
    """Gymnasium's bit generator. Restoring its `state` also restores `kernel_state`, in place.

    NumPy writes the class name into `state`, so this name keeps states interchangeable with NumPy's.
    """

    def __init__(self, seed: Any, kernel_state: RandomState) -> None:
        super().__init__(seed)
        self.kernel_state = kernel_state

    @property
    def state(self) -> Any:
        return {**super().state, "kernel_state": self.kernel_state.tolist()}

    @state.setter
    def state(self, value: Any) -> None:
        np.random.PCG64.state.__set__(self, value)  # type: ignore[attr-defined]
        self.kernel_state[...] = value.get("kernel_state") or self.random_raw(self.kernel_state.shape)

    def __reduce__(self) -> Any:
        return type(self), (self.seed_seq, self.kernel_state), self.__getstate__()


def make_env_generator(seed: int, kernel_state: RandomState) -> np.random.Generator:
    """Return the generator that Gymnasium makes for `seed`, and seed `kernel_state` too."""
    kernel_state[...] = seed % 2**64
    return np.random.Generator(PCG64(seed, kernel_state))


def sync_kernel_state(generator: np.random.Generator, kernel_state: RandomState) -> RandomState:
    """Return the kernels' state for an unseeded reset. A generator that a user assigned reseeds it."""
    bits = generator.bit_generator
    if isinstance(bits, PCG64) and bits.kernel_state.shape == kernel_state.shape:
        return bits.kernel_state
    return generator.integers(2**64, size=kernel_state.shape, dtype=np.uint64)
