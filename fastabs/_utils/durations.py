"""Durations: a number in the unit of a log's times, text such as "30m" or "2d", or a timedelta."""

import datetime
import re

from fastabs._utils.errors import InputError
from fastabs._utils.validation import check_real

Duration = float | str | datetime.timedelta
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}


def parse_duration(name: str, duration: Duration) -> float:
    """Return `duration` as a number, in seconds if it has a unit."""
    if isinstance(duration, datetime.timedelta):
        duration = duration.total_seconds()
    elif isinstance(duration, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]*)\s*", duration.lower())
        if match is None or match[2] not in _UNIT_SECONDS:
            raise InputError(f"{name} must be a number, or text such as 90s, 30m, 1h or 2d, not {duration!r}")
        duration = float(match[1]) * _UNIT_SECONDS[match[2]]
    if (value := check_real(name, duration)) <= 0:
        raise InputError(f"{name} must be positive, not {duration!r}")
    return value


def has_time_unit(duration: Duration) -> bool:
    return isinstance(duration, datetime.timedelta) or (isinstance(duration, str) and duration.strip()[-1:].isalpha())
