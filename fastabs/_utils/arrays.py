"""Zero-padding of arrays."""

import numpy as np


def pad_to_length(array: np.ndarray, length: int, axis: int = 0) -> np.ndarray:
    """Append zeros along `axis` up to `length`. An array of that length is returned without a copy."""
    if array.shape[axis] == length:
        return array
    shape = list(array.shape)
    shape[axis] = length - shape[axis]
    return np.concatenate([array, np.zeros(shape, array.dtype)], axis)
