import io
import multiprocessing
import pickle
import random
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from fastabs import InputError, SkippedLinesWarning, read_clicks, scan_clicks, summarize
from fastabs.clicklog.formats.webscope import reader as webscope
from fastabs.clicklog.log import concatenate_logs
from tests.naive.webscope import get_log_rows

pytestmark = pytest.mark.usefixtures("small_pieces")


def collect_rows(chunks):
    return [row for chunk in chunks for row in get_log_rows(chunk)]


def test_scan_is_independent_of_chunks_parts_and_threads(days):
    scan, full_log = scan_clicks(days), read_clicks(io.BytesIO(b"".join(path.read_bytes() for path in days)))
    assert len(scan.get_parts()) > len(days)
    assert all(0 < len(chunk) <= 50 for chunk in scan)
    assert concatenate_logs(list(scan)) == full_log == read_clicks(days, workers=1) == read_clicks(days, workers=3)
    assert (
        concatenate_logs([chunk for part in scan.get_parts() for chunk in pickle.loads(pickle.dumps(part))]) == full_log
    )
    assert summarize(scan) == summarize(full_log)


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_scan_reports_absolute_line_number_in_byte_range(days, tmp_path, line_end):
    lines = days[0].read_bytes().splitlines()
    lines[249] = lines[279] = b"bad"
    (path := tmp_path / "day").write_bytes(line_end.join(lines))
    with pytest.raises(InputError, match="line 250:"):
        read_clicks(path)
    scan = scan_clicks(path, on_error="skip")
    with pytest.warns(SkippedLinesWarning, match="skipped 2 bad lines"):
        assert (summarize(scan).events, scan.skipped) == (298, 2)


def arrange_source(days, order, directory):
    if order in ("sorted", "files reversed"):
        return days if order == "sorted" else days[::-1]
    if order == "overlapping":
        return [days[0], days[1], days[0]]
    lines = [line for path in days for line in path.read_bytes().splitlines(keepends=True)]
    random.Random(0).shuffle(lines)
    if order == "ties":
        lines = [line[:5] + b"00000" + line[10:] for line in lines]
    (directory / "day").write_bytes(b"".join(lines))
    return directory / "day"


@pytest.mark.parametrize("order", ["sorted", "files reversed", "overlapping", "shuffled", "ties"])
def test_scan_split_matches_log_split(days, order, tmp_path):
    source = arrange_source(days, order, tmp_path)
    log, scan = read_clicks(source), scan_clicks(source)
    expected = sorted(get_log_rows(log), key=lambda row: row[0])
    time = expected[500][0]
    for options, split_index in [({"share": 0.7}, 630), ({"at": time}, sum(row[0] < time for row in expected))]:
        for events in (log, scan):
            earlier, later = events.split(**options)
            assert (collect_rows(earlier), collect_rows(later)) == (expected[:split_index], expected[split_index:])
    inner = scan.split(0.7)[0].split(0.5)[1]
    assert collect_rows(inner) == collect_rows(pickle.loads(pickle.dumps(inner))) == expected[315:630]


def test_scan_split_parses_once(days, monkeypatch):
    parsed = []
    drain_chunk = webscope.drain_chunk
    monkeypatch.setattr(
        webscope, "drain_chunk", lambda parser, *rest: parsed.append(parser.events) or drain_chunk(parser, *rest)
    )
    earlier, later = scan_clicks(days).split(0.7)
    assert [summarize(part).events for part in (earlier, later, earlier)] == [630, 270, 630]
    assert sum(parsed) == 900


def test_file_scan_pickles_without_events(days):
    assert len(pickle.dumps(scan_clicks(days).split(0.7)[0])) < 3000


def test_stream_scan_pickles_with_events(days):
    scan = scan_clicks(io.BytesIO(days[0].read_bytes()))
    assert pickle.loads(pickle.dumps(scan)).collect() == read_clicks(days[0])


def test_scan_rejects_file_truncated_after_split(days, tmp_path):
    (path := tmp_path / "day").write_bytes(b"".join(lines := days[0].read_bytes().splitlines(True)[:60]))
    later = scan_clicks(path).split(0.5)[1]
    path.write_bytes(b"".join(lines[:40]))
    with ThreadPoolExecutor(1) as executor, pytest.raises(InputError, match="lost events"):
        list(later.map_parts(list, "", executor=executor))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_logs_and_scans_run_in_process_pool(days, method, tmp_path):
    (path := tmp_path / "log.csv").write_text("a,r,c\n" + "x,1,u\ny,0,v\n" * 60)
    table = scan_clicks(path, action="a", reward="r", context="c")
    logs = [read_clicks(days), scan_clicks(days), scan_clicks(days).split(0.5)[1], table]
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as executor:
        for log in logs:
            assert executor.submit(summarize, log).result() == summarize(log)
            chunks = [chunk for part in log.map_parts(list, "", executor=executor) for chunk in part]
            assert concatenate_logs(chunks).actions.tolist() == log.collect().actions.tolist()
