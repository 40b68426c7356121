"""Online winsorising of rewards and contexts. One sentinel such as 99999 would dominate the sums of squares.

A column's range runs from its third lowest value to its third highest. As in the recommender's rule for batches,
a value is an outlier if it is over OUTLIER_FACTOR half-ranges from the centre. Column 0 is the reward, and the
others are the entries of x.
"""

from typing import NamedTuple

import numpy as np

from fastabs._numba.decorators import no_nrt_helper
from fastabs._utils.arrays import pad_to_length
from fastabs._utils.validation import Floats
from fastabs.recommender.solvers.outliers import MIN_TAIL_COUNT, MIN_VALUE_COUNT, OUTLIER_FACTOR

# Large rewards that recur are signal, so every reward counts towards the range. A context's outliers count only
# once they exceed this fraction of the values by this many, as after a change of units (Page's CUSUM test).
_MAX_OUTLIER_FRACTION, _MAX_OUTLIER_EXCESS = 0.05, 10.0
_NO_VALUE = -1e300  # Below every value, and finite so that it can be saved.


class Ranges(NamedTuple):
    """A row for each column. `extremes` has the highest values of −v and of v, in descending order.

    `limits` is the largest deviation from `centres` that is no outlier, and 0 until the column has a range.
    `fills` is NaN, unless an outlier entered the sums before then: it is then the column's typical value.
    """

    extremes: Floats
    centres: Floats
    limits: Floats
    excess_counts: Floats
    fills: Floats
    event_count: Floats  # One element.

    @classmethod
    def make_empty(cls) -> Ranges:
        extremes, vectors = np.zeros((0, 2, MIN_TAIL_COUNT)), np.zeros((4, 0))
        return cls._make([extremes, *vectors, np.zeros(1)]).pad_columns(1)

    @classmethod
    def from_moments(cls, moments: Floats) -> Ranges:
        """Estimate each range as the mean ± 2 standard deviations, from the unpacked sums of all actions."""
        means, squares = (np.delete(sums, 1) / moments[1, 1] for sums in (moments[1], np.diag(moments)))
        stds = np.sqrt(np.maximum(squares - means**2, 0))
        extremes = np.repeat(np.column_stack([2 * stds - means, 2 * stds + means])[:, :, None], MIN_TAIL_COUNT, 2)
        limits, fills = 2 * OUTLIER_FACTOR * stds, np.full(len(means), np.nan)
        return cls(extremes, means, limits, np.zeros(len(means)), fills, np.array([moments[1, 1]]))

    def pad_columns(self, size: int) -> Ranges:
        """Add columns, whose value in all earlier events is 0."""
        padded = Ranges._make([*(pad_to_length(array, size) for array in self[:-1]), self.event_count])
        padded.fills[len(self.fills) :] = np.nan
        padded.extremes[len(self.fills) :, :, int(self.event_count[0]) :] = _NO_VALUE
        return padded

    def shift_column(self, column: int, offset: float) -> None:
        """Subtract `offset` from the column's values."""
        self.extremes[column] += [[offset], [-offset]]
        self.centres[column] -= offset


@no_nrt_helper
def clip_value(ranges: Ranges, column: int, value: float) -> float:
    """Clip an outlying reward to the limit, and an outlying context, whose leverage is its square, to the range."""
    centre, limit = ranges.centres[column], ranges.limits[column]
    if not 0 < limit < abs(value - centre):
        return value
    return centre + np.sign(value - centre) * (limit / OUTLIER_FACTOR if column else limit)


@no_nrt_helper
def _insert_extreme(extremes: Floats, value: float) -> None:
    for index in range(len(extremes)):
        if value > extremes[index]:
            value, extremes[index] = extremes[index], value


@no_nrt_helper
def update_ranges(ranges: Ranges, values: Floats) -> bool:
    """Count one event's `values`. Return whether this set one of the `fills`."""
    ranges.event_count[0] += 1
    extremes, has_new_fill = ranges.extremes, False
    for column in range(len(values)):
        value, limit = values[column], ranges.limits[column]
        low, high = -extremes[column, 0, -1], extremes[column, 1, -1]
        is_outlier = 0 < limit < abs(value - ranges.centres[column])
        if column and (value != 0 or is_outlier):
            excess_count = max(ranges.excess_counts[column] + is_outlier - _MAX_OUTLIER_FRACTION, 0.0)
            ranges.excess_counts[column] = excess_count
            if is_outlier and excess_count < _MAX_OUTLIER_EXCESS:
                continue
        if limit > 0 and low <= value <= high:
            continue
        _insert_extreme(extremes[column, 0], -value)
        _insert_extreme(extremes[column, 1], value)
        width = extremes[column, 0, -1] + extremes[column, 1, -1]
        if width > 0 and ranges.event_count[0] >= MIN_VALUE_COUNT:
            centre = ranges.centres[column] = extremes[column, 1, -1] - width / 2
            ranges.limits[column] = OUTLIER_FACTOR * width / 2
            # The first range rests on few values, so an earlier outlier must exceed a wider limit.
            max_deviation = max(extremes[column, 0, 0] + centre, extremes[column, 1, 0] - centre)
            if limit == 0 and max_deviation > OUTLIER_FACTOR * ranges.limits[column]:
                ranges.fills[column], has_new_fill = (low + high) / 2, True
    return has_new_fill
