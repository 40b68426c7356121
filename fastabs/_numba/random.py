"""A small generator that inlines into kernels: SplitMix64, whose entire state is one uint64 in an array."""

import math

import numpy as np
from numpy.typing import NDArray

from fastabs._numba.decorators import helper

RandomState = NDArray[np.uint64]


def make_random_state(generator: np.random.Generator) -> RandomState:
    return generator.integers(2**64, size=1, dtype=np.uint64)


@helper
def draw_bits(random: RandomState) -> np.uint64:
    """Return 64 random bits. Without the JIT, NumPy's operators would warn on overflow; its ufuncs do not."""
    bits = random[0] = np.add(random[0], np.uint64(0x9E3779B97F4A7C15))
    return mix_bits(bits)


@helper
def mix_bits(bits: np.uint64) -> np.uint64:
    """SplitMix64's finaliser, a bijection in which each input bit affects each output bit."""
    bits = np.multiply(bits ^ (bits >> np.uint64(30)), np.uint64(0xBF58476D1CE4E5B9))
    bits = np.multiply(bits ^ (bits >> np.uint64(27)), np.uint64(0x94D049BB133111EB))
    return bits ^ (bits >> np.uint64(31))


@helper
def draw_unit_uniform(random: RandomState) -> float:
    """Uniform on [0, 1)."""
    return np.int64(draw_bits(random) >> np.uint64(11)) * 2.0**-53


@helper
def uniform(random: RandomState, low: float, high: float) -> float:
    """Draw a real number, uniformly.

    Parameters
    ----------
    random : ndarray
        The generator's state, one uint64, as passed to a compiled environment's functions.
    low, high : float
        The range, which includes `low` and not `high`.

    Returns
    -------
    float

    Examples
    --------
    >>> import numpy as np
    >>> from fastabs.kernels import uniform
    >>> round(float(uniform(np.array([0], np.uint64), 0.0, 10.0)), 2)
    8.83
    """
    return low + (high - low) * draw_unit_uniform(random)


@helper
def integer(random: RandomState, count: int) -> int:
    """Draw an integer, uniformly.

    Parameters
    ----------
    random : ndarray
        The generator's state, one uint64, as passed to a compiled environment's functions.
    count : int
        The result is one of 0, 1, …, count − 1.

    Returns
    -------
    int

    Examples
    --------
    >>> import numpy as np
    >>> from fastabs.kernels import integer
    >>> integer(np.array([0], np.uint64), 10)
    8
    """
    return int(draw_unit_uniform(random) * count)


@helper
def normal(random: RandomState, mean: float, deviation: float) -> float:
    """Draw from a Gaussian, by Box and Muller's transform.

    Parameters
    ----------
    random : ndarray
        The generator's state, one uint64, as passed to a compiled environment's functions.
    mean, deviation : float
        Its mean and standard deviation.

    Returns
    -------
    float

    Examples
    --------
    >>> import numpy as np
    >>> from fastabs.kernels import normal
    >>> round(normal(np.array([0], np.uint64), 0.0, 1.0), 2)
    -1.88
    """
    radius = math.sqrt(-2.0 * math.log(1.0 - draw_unit_uniform(random)))
    return mean + deviation * radius * math.cos(2.0 * math.pi * draw_unit_uniform(random))
