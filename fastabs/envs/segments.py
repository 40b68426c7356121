"""Line segments in the plane, each stored in a state as the x, y of its two endpoints."""

from fastabs._numba.decorators import helper
from fastabs._utils.validation import Floats


@helper
def compute_segment_offset(state: Floats, index: int, x: float, y: float) -> tuple[float, float]:
    """Return the vector to (x, y) from the nearest point of the segment at `index`."""
    dx, dy = x - state[index], y - state[index + 1]
    segment_x, segment_y = state[index + 2] - state[index], state[index + 3] - state[index + 1]
    projection = dx * segment_x + dy * segment_y
    squared_length = segment_x * segment_x + segment_y * segment_y
    fraction = 0.0 if projection <= 0 else 1.0 if projection >= squared_length else projection / squared_length
    return dx - fraction * segment_x, dy - fraction * segment_y
