import datetime
from zoneinfo import ZoneInfo, available_timezones

import pyarrow as pa
import pytest

from fastabs.io.batches import RowErrors, TableBatch
from fastabs.io.dates import TimeColumn
from fastabs.io.numbers import DecimalMark


def parse_times(cells):
    errors = RowErrors(TableBatch.from_table(pa.table({"t": cells}), "table", 0))
    return TimeColumn("t", None, None).read(errors, DecimalMark())[""].tolist(), errors.mask.tolist()


@pytest.mark.parametrize("zone", ["Europe/Oslo", "America/St_Johns", "Australia/Lord_Howe"])
@pytest.mark.parametrize("year", [1965, 2010, 2050])
def test_time_column_matches_zoneinfo_across_transitions(zone, year):
    start = datetime.datetime(year, 1, 1, tzinfo=ZoneInfo(zone))
    local_times = [start + datetime.timedelta(seconds=second) for second in range(0, 365 * 86_400, 3001)]
    times, _ = parse_times([f"{local_time:%Y-%m-%d %H:%M:%S} {zone}" for local_time in local_times])
    assert times == [local_time.timestamp() for local_time in local_times]


def test_time_column_reads_every_zone_with_a_region():
    zones = [
        *sorted(zone for zone in available_timezones() if "/" in zone and zone[0].isupper()),
        "Japan",
        "EST5EDT",
        "UTC",
    ]
    times, _ = parse_times([f"2040-07-01 12:00 {zone}" for zone in zones])
    assert times == [datetime.datetime(2040, 7, 1, 12, tzinfo=ZoneInfo(zone)).timestamp() for zone in zones]


def test_time_column_reads_bracketed_zone():
    assert parse_times(["1970-01-01T02:00+01:00[Europe/Oslo]", "1970-01-01T02:00[Europe/Oslo]"])[0] == [3600, 3600]


@pytest.mark.parametrize("zone", ["EST", "Europe/Atlantis", "America/Argentina", "Europe//Oslo"])
def test_time_column_flags_unknown_zone(zone):
    assert parse_times([f"2024-03-01 12:00 {zone}", "9999-12-31 23:59:60 Europe/Oslo"])[1] == [True, False]
