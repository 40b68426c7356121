"""Argument validation. Kernels do not check their input, so all of it is validated here first."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastabs._utils.errors import InputError

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
_FLOAT = np.dtype(np.float64)


def as_float_array(name: str, value: ArrayLike, shape: tuple[int | None, ...] | None = None) -> Floats:
    """`value` as a writable C-ordered float64 array, the one layout that kernels are compiled for.

    None in `shape` matches any length. The array is copied only if necessary.
    """
    has_layout = type(value) is np.ndarray and value.dtype is _FLOAT and value.flags.carray
    array: Any = value if has_layout else _convert_to_float(name, value)
    if shape is not None and array.shape != shape:
        _check_shape(name, array.shape, shape)
    return array


def _convert_to_float(name: str, value: ArrayLike) -> Floats:
    try:
        array = np.asarray(value)
        if array.dtype.kind in "cmM":
            raise TypeError(f"its type is {array.dtype}")
        array = np.asarray(array, _FLOAT, "C")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of real numbers: {error}") from None
    return array if array.flags.carray else array.copy()


def _check_shape(name: str, actual: tuple[int, ...], expected: tuple[int | None, ...]) -> None:
    if len(actual) != len(expected) or any(
        size not in (None, length) for length, size in zip(actual, expected, strict=True)
    ):
        raise InputError(f"{name} must have shape {str(expected).replace('None', 'any')}, not {actual}")


def as_finite_array(name: str, value: ArrayLike, shape: tuple[int | None, ...] | None = None) -> Floats:
    """`as_float_array`, rejecting NaN and infinities."""
    array = as_float_array(name, value, shape)
    finite = np.isfinite(array)
    if not finite.all():
        index = tuple(np.argwhere(~finite)[0].tolist())
        location = f"{name}{list(index)}" if index else name
        raise InputError(f"{name} must be finite, but {location} is {array[index]}")
    return array


def check_integer(name: str, value: Any, low: int = 0, high: int | None = None) -> int:
    """`value` as an int from `low` to `high`, inclusive."""
    is_integer = type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))
    if not is_integer or value < low or (high is not None and value > high):
        bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise InputError(f"{name} must be an integer {bounds}, not {_format_value(value)}")
    return int(value)


def check_real(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a finite float from `low` to `high`, inclusive."""
    is_real = isinstance(value, (float, int, numbers.Real))
    if not (is_real and low <= value <= high and math.isfinite(value)):
        bounds = "" if (low, high) == (-math.inf, math.inf) else f" from {low:g} to {high:g}"
        raise InputError(f"{name} must be a finite number{bounds}, not {_format_value(value)}")
    return float(value)


def _format_value(value: Any) -> str:
    return repr(value.item() if isinstance(value, np.generic) else value)


def check_choice[T](name: str, value: T, allowed: Collection[T]) -> T:
    if value not in tuple(allowed):
        raise InputError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return value
