"""Validation and estimation of state bounds."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats, as_finite_array, as_float_array

# Gymnasium represents an unbounded variable by the largest float32, or a fraction of it.
UNBOUNDED = 1e30
_MARGIN = 0.05  # the fraction of a variable's observed range that is added to each estimated bound


def validate_bounds(low: ArrayLike, high: ArrayLike, variables: int | None = None) -> tuple[Floats, Floats]:
    """Return read-only copies of `low` and `high` as vectors. A scalar is broadcast to all variables."""
    bounds = [as_float_array("low", low), as_float_array("high", high)]
    if variables is None:
        variables = next((len(bound) for bound in bounds if bound.ndim), 1)
    low, high = (
        as_float_array(name, np.full(variables, bound) if bound.ndim == 0 else bound.copy(), (variables,))
        for name, bound in zip(("low", "high"), bounds, strict=True)
    )
    if not variables:
        raise InputError("low and high must have at least one element")
    for variable in np.flatnonzero(~((low < high) & (np.maximum(-low, high) < UNBOUNDED)))[:1]:
        reason = "both must be finite" if low[variable] < high[variable] else "low must be less than high"
        raise InputError(f"variable {variable} has low={low[variable]:g} and high={high[variable]:g}: {reason}")
    low.flags.writeable = high.flags.writeable = False
    return low, high


def get_space_bounds(space: Any) -> tuple[Floats, Floats]:
    """Return the bounds of a one-dimensional Gymnasium `Box`."""
    if np.ndim(getattr(space, "low", 0)) != 1:
        raise InputError(f"space must be a one-dimensional Box, not {space}")
    return validate_bounds(space.low, space.high)


def add_float32_tolerance(low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """Widen the bounds by the maximum float32 rounding error."""
    tolerance = 2.0**-22 * np.maximum(np.abs(low), np.abs(high))
    return low - tolerance, high + tolerance


def pack_bounds(low: Floats, high: Floats, focus: Floats | None, *, clip: bool) -> Floats:
    """Return the bounds matrix in the layout of kernels/bounds.py."""
    max_float = np.full(len(low), np.finfo(float).max)
    start, end = np.zeros((2, len(low))) if focus is None else focus
    inverse_span = np.divide(1, end - start, out=np.zeros(len(low)), where=end > start)
    allowed = (-max_float, max_float) if clip else add_float32_tolerance(low, high)
    return np.column_stack([low, 1 / (high - low), *allowed, start, inverse_span])


def validate_focus(focus: ArrayLike | None, low: Floats, high: Floats) -> Floats | None:
    if focus is None:
        return None
    start, end = box = as_finite_array("focus", focus, (2, len(low))).copy()
    if not ((low <= start) & (start < end) & (end <= high)).all():
        raise InputError(f"focus must be (low, high) with low < high, within the bounds, not {box.tolist()}")
    return box


def check_within_bounds(name: str, values: Floats, low: Floats, high: Floats, hint: str = "") -> None:
    minimum, maximum = add_float32_tolerance(low, high)
    for index in np.argwhere((as_finite_array(name, values) < minimum) | (values > maximum))[:1].tolist():
        raise InputError(
            f"{name}{index} is {values[tuple(index)]:.9g}, outside its bounds "
            f"[{low[index[-1]]:g}, {high[index[-1]]:g}]{hint}"
        )


def estimate_bounds(states: Floats) -> tuple[Floats, Floats]:
    """Return each variable's range in `states`, widened by `_MARGIN`."""
    low, high = states.min(axis=0), states.max(axis=0)
    margin = _MARGIN * (high - low)
    return low - margin, high + margin
