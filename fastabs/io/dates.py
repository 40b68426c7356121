"""Parsing of time columns. Dates become Unix seconds, and numbers are converted only if a unit is set."""

import datetime
import re
from functools import lru_cache
from itertools import combinations
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats
from fastabs.io.arrow_arrays import as_numpy, is_number, match_pattern, to_plain_array
from fastabs.io.batches import RowErrors
from fastabs.io.numbers import NUMBER_PATTERN, DecimalMark, cast_or_none, parse_numbers
from fastabs.io.parse_options import TIME_UNITS
from fastabs.io.times import Times, as_time

_UNAMBIGUOUS_FORMATS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d-%b-%Y", "%d-%b-%y", "%d/%b/%Y", "%d %b %Y", "%d %B %Y"),
    *("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y", "%a, %d %b %Y", "%A, %B %d, %Y", "%A, %d %B %Y"),
]
# Dot-separated dates never start with the month or a two-digit year.
_AMBIGUOUS_FORMATS = [
    *(separator.join(order) for separator in "/-" for order in (("%d", "%m", "%Y"), ("%m", "%d", "%Y"))),
    *(
        separator.join(order)
        for separator in "/-"
        for order in (("%d", "%m", "%y"), ("%m", "%d", "%y"), ("%y", "%m", "%d"))
    ),
    *("%d.%m.%Y", "%d.%m.%y"),
]
# Not abbreviations such as CET or EST: the database has a few, but people use them for other offsets too.
_IANA_ZONE = r"[A-Z]\w*/[\w/+-]+|[A-Z][a-z]\w+|[A-Z]ST\d[A-Z]DT"
_TIME_OF_DAY = (
    r"(?:[ T,:]+(?:at )?(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r"[\s\x{202f}]*(?P<meridiem>[AaPp][Mm])?\s*(?:Z|UTC|GMT)?"
    rf"(?:(?P<hours>[-+]\d\d?):?(?P<minutes>\d\d)?(?:\[[\w/+-]+\])?|\[?(?P<zone>{_IANA_ZONE})\]?)?)?"
)
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE_PATTERN = (
    rf"([a-z]+, )?(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/]\d\d(\d\d)?|\d\d?\.\d\d?\.\d{{4}}"
    rf"|\d\d?[-/ ]{_MONTH}[-/ ]\d+|{_MONTH} \d\d?,? \d+)([ T,:]+\d.*)?"
)
_ISO_TYPES = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]
_YEAR_1000 = -30_610_224_000
_DAY_SECONDS = 86_400
_YEAR_SECONDS = 366 * _DAY_SECONDS
_SAMPLE_DATES = 24


class TimeColumn:
    """A date such as 01/02/2024 is ambiguous. It is parsed in every format that later rows do not exclude."""

    def __init__(self, name: str, time_format: str | None, time_unit: str | None) -> None:
        self.name, self._format, self._unit = name, time_format, time_unit
        self.has_unitless_numbers = False
        self._formats: list[str] = []
        self._conflicts: dict[tuple[str, str], str] = {}
        self._extremes: dict[str, list[float]] = {}

    def is_numeric(self, cells: Any) -> bool:
        cells = to_plain_array(cells)
        if self._format or cells.type != pa.string():
            return not self._format and is_number(cells.type)
        sample = pc.utf8_trim_whitespace(cells.drop_null()[:200])
        for dtype in (pa.float64(), _ISO_TYPES[0], _ISO_TYPES[1]):  # Faster than compiling the patterns.
            if cast_or_none(sample[:1], dtype) is not None and cast_or_none(sample, dtype) is not None:
                return dtype == pa.float64()
        is_numeric = match_pattern(sample, NUMBER_PATTERN) & ~match_pattern(sample, r"\d+\.\d+\.\d\d(\d\d)?")
        return 2 * int(is_numeric.sum()) > len(sample)

    def read(self, errors: RowErrors, decimal: DecimalMark) -> dict[str, Times]:
        """Return the times keyed by each candidate date format, or by "" if the format is unambiguous."""
        cells = to_plain_array(errors.batch[self.name])
        if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
            times_by_format = {"": _to_unix_seconds(cells)}
        elif self.is_numeric(cells):
            times_by_format = {"": self._parse_numbers(cells, decimal)}
        elif pa.types.is_nested(cells.type):
            times_by_format = {"": np.full(len(cells), np.nan)}
        else:
            is_float = pa.types.is_floating(cells.type)  # A workbook's 20240301.
            text = (cells.cast(pa.int64(), safe=False) if is_float else cells).cast(pa.string())
            times_by_format = self._parse_dates(text, errors)
        is_invalid = np.logical_or.reduce([~np.isfinite(times) for times in times_by_format.values()])
        expected = f"a time in the format {self._format!r}" if self._format else "a time in the column's format"
        errors.add(
            is_invalid,
            self.name,
            f"which is not {expected}; see time_format= (--time-format), and write a UTC offset as +01:00",
        )
        return times_by_format

    def _parse_numbers(self, cells: Any, decimal: DecimalMark) -> Times:
        integers = None if pa.types.is_floating(cells.type) or cells.null_count else cast_or_none(cells, pa.int64())
        times = parse_numbers(cells, decimal, {}) if integers is None else as_numpy(integers)
        self.has_unitless_numbers |= self._unit is None
        if self._unit in (None, "s"):
            return times
        epoch, ticks_per_second = TIME_UNITS[self._unit]
        return times / ticks_per_second if ticks_per_second > 1 else np.round(times / ticks_per_second + epoch, 3)

    def _parse_dates(self, text: Any, errors: RowErrors) -> dict[str, Floats]:
        day_format = self._format and re.sub(r"[ T,:]+%[HI]:%M.*", "", self._format)
        for dtype in _ISO_TYPES if day_format in (None, "%Y-%m-%d") else ():
            if cast_or_none(text[:1], dtype) is not None and (timestamps := cast_or_none(text, dtype)) is not None:
                return {"": _to_unix_seconds(timestamps)}
        text = pc.utf8_trim_whitespace(text)
        if day_format and day_format not in _UNAMBIGUOUS_FORMATS + _AMBIGUOUS_FORMATS:
            return {"": _parse_dictionary(text.dictionary_encode(), self._format or "")}
        text = pc.replace_substring_regex(text, r"^(\d{8})T(\d\d)(\d\d)(\d\d)", r"\1T\2:\3:\4")
        parts = pc.extract_regex(text, f"^(?P<day>.*?){_TIME_OF_DAY}$")
        dates, time_of_day = parts.field("day").dictionary_encode(), _parse_time_of_day(parts)
        times_by_format = {
            date_format: _localize_times(
                np.round(_parse_dictionary(dates, date_format) * 1e6 + time_of_day * 1e6) / 1e6, parts.field("zone")
            )
            for date_format in ([day_format] if day_format else self._select_formats(dates))
        }
        if day_format or next(iter(times_by_format)) in _UNAMBIGUOUS_FORMATS:
            return {"": next(iter(times_by_format.values()))}
        self._formats = list(times_by_format)
        for date_format, times in times_by_format.items():
            self._extremes.setdefault(date_format, []).extend([np.fmin.reduce(times), np.fmax.reduce(times)])
        for first, second in combinations(times_by_format, 2):
            if (is_different := np.abs(times_by_format[first] - times_by_format[second]) > 0).any():
                row = int(is_different.argmax())
                self._conflicts.setdefault(
                    (first, second), f"{errors.batch.locate_row(row)}: the date {text[row].as_py()!r}"
                )
        return times_by_format

    def _select_formats(self, dates: Any) -> list[str]:
        """Return the formats that parse the most rows."""
        frequent_dates = dates.dictionary.take(
            np.argsort(-np.bincount(as_numpy(dates.indices, 0)))[:_SAMPLE_DATES]
        ).tolist()
        candidates = _UNAMBIGUOUS_FORMATS + (self._formats or _AMBIGUOUS_FORMATS)
        matching_formats = [
            date_format
            for date_format in candidates
            if any(np.isfinite(_parse_datetime(day, date_format)) for day in frequent_dates)
        ] or candidates[:1]
        counts = [np.isfinite(_parse_dictionary(dates, date_format)).sum() for date_format in matching_formats]
        return [
            date_format for date_format, count in zip(matching_formats, counts, strict=True) if count == max(counts)
        ]

    def resolve_format(self) -> str:
        """Return the key of the correct result of `read`. Call this after the last batch."""
        spans = {
            date_format: np.nanmax(self._extremes[date_format]) - np.nanmin(self._extremes[date_format])
            for date_format in self._formats
        }
        # Parsed year first, a few weeks of dates such as 13/03/24 would span decades.
        formats = [
            date_format
            for date_format in spans
            if date_format[:2] != "%y" or spans[date_format] <= min(spans.values()) * 2 + _YEAR_SECONDS
        ]
        for pair in combinations(formats, 2):
            if pair in self._conflicts:
                raise InputError(
                    f"{self._conflicts[pair]} in {self.name!r} could be {pair[0]} or {pair[1]}; "
                    "specify the format with time_format= (--time-format)"
                )
        return formats[0] if formats else ""


def _to_unix_seconds(timestamps: Any) -> Floats:
    microseconds = timestamps.cast(pa.timestamp("us", getattr(timestamps.type, "tz", None)), safe=False).cast(
        pa.int64()
    )
    seconds = as_numpy(microseconds) / 1e6
    seconds[seconds < _YEAR_1000] = np.nan  # A two-digit year was parsed as a four-digit one.
    return seconds


@lru_cache(1 << 14)
def _parse_datetime(text: str, format: str) -> float:
    try:
        parsed = datetime.datetime.strptime(text, format)
    except ValueError, re.error:
        _check_time_format(format)
        return np.nan
    return as_time("time", parsed) if parsed.year >= 1000 else np.nan


@lru_cache
def _check_time_format(format: str) -> None:
    """A valid format parses its own output."""
    try:
        datetime.datetime.strptime(datetime.datetime(2001, 2, 3, tzinfo=datetime.UTC).strftime(format), format)
    except (ValueError, re.error) as error:
        raise InputError(f"time_format={format!r} is not a valid strptime format: {error}") from None


def _parse_dictionary(encoded: Any, format: str) -> Floats:
    timestamps = [_parse_datetime(text, format) for text in encoded.dictionary.tolist()]
    return np.array([*timestamps, np.nan])[as_numpy(encoded.indices, -1)]


def _parse_time_of_day(parts: Any) -> Floats:
    """Return the seconds since midnight UTC, or NaN for an invalid time."""

    def parse_field(name: str) -> Floats:
        text = pc.replace_substring(parts.field(name), ",", ".")
        return as_numpy(pc.if_else(pc.equal(text, ""), "0", text).cast(pa.float64()))

    hour, minute, second, hours = map(parse_field, ("hour", "minute", "second", "hours"))
    meridiem = pc.ascii_lower(parts.field("meridiem"))
    has_meridiem, is_pm = as_numpy(pc.not_equal(meridiem, "")), as_numpy(pc.equal(meridiem, "pm"))
    is_valid = (hour <= np.where(has_meridiem, 12, 23)) & (minute < 60) & (second < 61) & (np.abs(hours) < 15)
    hour = np.where(has_meridiem, hour % 12 + 12 * is_pm, hour)
    return np.where(
        is_valid, 3600 * (hour - hours) + 60 * (minute - np.copysign(parse_field("minutes"), hours)) + second, np.nan
    )


def _localize_times(seconds: Floats, zones: Any) -> Floats:
    """Convert `seconds` from local time to UTC in the rows that name an IANA zone, such as Europe/Oslo."""
    for key in filter(None, zones.unique().tolist()):
        rows = np.flatnonzero(as_numpy(pc.equal(zones, key)) & np.isfinite(seconds))
        try:
            zone = ZoneInfo(key)
        except ZoneInfoNotFoundError, ValueError, OSError:
            seconds[rows] = np.nan
            continue
        # One lookup per day suffices, except on a day with a transition.
        days, day_index = np.unique(seconds[rows] // _DAY_SECONDS * _DAY_SECONDS, return_inverse=True)
        offsets = _get_utc_offsets(zone, days)[day_index]
        has_transition = offsets != _get_utc_offsets(zone, days + _DAY_SECONDS - 1)[day_index]
        offsets[has_transition] = _get_utc_offsets(zone, seconds[rows[has_transition]])
        seconds[rows] = np.round(seconds[rows] * 1e6 - offsets * 1e6) / 1e6
    return seconds


def _get_utc_offsets(zone: ZoneInfo, local_seconds: Floats) -> Floats:
    """An ambiguous or nonexistent local time gets the offset from before the transition."""
    local_times = local_seconds.astype("datetime64[s]").clip(max=np.datetime64(datetime.datetime.max, "s"))
    return np.array([zone.utcoffset(local_time) for local_time in local_times.tolist()], "timedelta64[s]").astype(float)
