"""Times are int64 or float64, as in the input. Dates become Unix seconds, in UTC unless they have a zone."""

import datetime
import numbers
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastabs._utils.errors import InputError
from fastabs._utils.validation import as_finite_array, check_real

Times = NDArray[Any]
Time = float | str | datetime.date | np.datetime64


def as_time(name: str, value: Time) -> float:
    """Convert a number, a date, or a string with a number or an ISO 8601 date to a time."""
    if isinstance(value, str):
        for parse in (int, float, datetime.datetime.fromisoformat):
            try:
                parsed = parse(value)
            except ValueError:
                continue
            return as_time(name, parsed)
        raise InputError(f"{name} must be a number or a date such as 2011-10-02T12:00, not {value!r}")
    if isinstance(value, np.datetime64):
        return check_real(name, _to_unix_seconds(np.array(value)).item())
    if isinstance(value, datetime.datetime):
        return (value if value.tzinfo else value.replace(tzinfo=datetime.UTC)).timestamp()
    if isinstance(value, datetime.date):
        return as_time(name, np.datetime64(value))
    return int(value) if isinstance(value, numbers.Integral) else check_real(name, value)


def as_times(name: str, values: ArrayLike, count: int) -> Times:
    array = np.asarray(values)
    if array.dtype.kind in "OU" and array.ndim == 1:
        array = np.array([as_time(name, value) for value in array.tolist()])
    checked = as_finite_array(name, _to_unix_seconds(array) if array.dtype.kind == "M" else array, (count,))
    return array.astype(np.int64) if array.dtype.kind in "iu" else checked


def stable_argsort(times: Times) -> NDArray[np.intp]:
    """`times.argsort(kind="stable")`, but several times faster if a time and an index fit in 64 bits."""
    shift = len(times).bit_length()
    # Non-negative floats sort in the order of their bit patterns.
    keys = (times + 0.0).view(np.int64) if times.dtype.kind == "f" else times
    low, high = int(keys.min()), int(keys.max())
    if times.dtype.kind == "f" and low >= 0 and (high - low).bit_length() + shift > 63:
        used_bits = int(np.bitwise_or.reduce(keys))
        trailing_zeros = max(0, (used_bits & -used_bits).bit_length() - 1)
        keys, low, high = keys >> trailing_zeros, low >> trailing_zeros, high >> trailing_zeros
    if (high - low).bit_length() + shift > 63 or (times.dtype.kind == "f" and low < 0):
        return times.argsort(kind="stable")
    packed = (keys - low) << shift | np.arange(len(times))
    packed.sort()
    return packed & ((1 << shift) - 1)


def guess_time_unit(first: float, last: float) -> str | None:
    """Describe the likely unit of times from `first` to `last`, or return None if they may be seconds."""
    unit_ranges = (
        ("spreadsheet days", 25_569, 73_051),  # The years 1970 to 2099, as are the next three.
        ("dates such as 20240301", 19_700_101, 21_000_000),
        ("dates such as 2024030112", 1_970_010_100, 2_100_000_000),
        ("milliseconds or a finer unit", 1e11, np.inf),  # As seconds, these are after the year 5000.
    )
    return next((name for name, low, high in unit_ranges if low <= first and last < high), None)


def _to_unix_seconds(dates: Times) -> Times:
    return (dates.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")
