"""Users, positions and weights stay aligned with their events."""

import dataclasses
import io
import pickle

import numpy as np
import pytest

from fastabs import LGA, ClickLog, InputError, read_clicks, scan_clicks, summarize, write_parquet
from fastabs.clicklog.log import concatenate_logs
from fastabs.clicklog.scanning import chunk_store, external_sort

COLUMNS = ("users", "positions", "weights")


def make_log(event_count=300, **overrides):
    """Return a log in which every optional column is a function of the context, the event's row index."""
    rows, times = np.arange(event_count), np.random.default_rng(0).permutation(event_count)
    columns = {"users": 2**62 + rows // 3, "positions": rows % 3, "weights": rows / 4} | overrides
    return ClickLog.from_arrays(rows[:, None], rows % 5, rows % 2, timestamps=times, **columns)


def assert_aligned(log):
    rows = log.contexts()[:, 0].astype(np.int64)
    for name, expected in zip(COLUMNS, (2**62 + rows // 3, rows % 3, rows / 4), strict=True):
        np.testing.assert_array_equal(getattr(log, name), expected)
        assert not getattr(log, name).flags.writeable


def test_columns_follow_their_events():
    log = make_log()
    derived_logs = [log[5:50:2], log[log.rewards > 0], log[[7, 3]], log.in_time_order(), *log.split(0.3)]
    derived_logs += [concatenate_logs([log[200:], log[:9]]), pickle.loads(pickle.dumps(log)), dataclasses.replace(log)]
    for derived_log in derived_logs:
        assert_aligned(derived_log)


def test_columns_survive_conversion_spilling_and_external_sort(tmp_path, monkeypatch):
    monkeypatch.setattr(chunk_store, "MEMORY_BYTES", 0)
    monkeypatch.setattr(external_sort, "BUCKET_BYTES", 2000)
    write_parquet(log := make_log(), tmp_path / "log.parquet")
    assert read_clicks(tmp_path / "log.parquet") == log
    for scan, expected in zip(scan_clicks(tmp_path / "log.parquet").split(0.4), log.split(0.4), strict=True):
        assert_aligned(scan.collect())
        assert pickle.loads(pickle.dumps(scan)).collect() == expected


@pytest.mark.parametrize("name", COLUMNS)
def test_log_without_column_is_unequal_and_cannot_be_concatenated(name):
    logs = [make_log(), make_log(**{name: None})]
    assert logs[0] != logs[1]
    with pytest.raises(InputError, match=f"logs with {name} cannot be joined"):
        concatenate_logs(logs)


def test_user_key_depends_only_on_id():
    keys = make_log(5, users=["7", "alice", " alice", "007", 2**64]).users.tolist()
    assert keys[0] == make_log(1, users=[7.0]).users[0] == 7
    assert keys[1] == keys[2] == 5614559425216174729  # Converted logs store this hash, so it must never change.
    assert len(set(keys)) == 4


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ({"users": ["a", None]}, "users must hold integers or strings, not None"),
        ({"users": [1]}, r"users must have shape \(2,\)"),
        ({"positions": [1, 1.5]}, r"positions\[1\] is 1.5"),
        ({"positions": [-1, 1]}, r"positions\[0\] is -1"),
        ({"weights": [1, -2]}, r"weights\[1\] is -2"),
        ({"weights": [1, np.nan]}, "weights"),
    ],
)
def test_from_arrays_rejects_invalid_column(column, message):
    with pytest.raises(InputError, match=message):
        make_log(2, **column)


def test_saved_model_contains_no_user_key(tmp_path):
    LGA(1).fit(log := make_log()).save(tmp_path / "model.npz")
    data = (tmp_path / "model.npz").read_bytes()
    assert not any(key.tobytes() in data or str(key).encode() in data for key in log.users)


def test_format_overrides_detection():
    text = "item,click,note\n1,0,x\n2,1,y\n"
    assert len(read_clicks(io.StringIO(text), action="item", reward="click", format="csv")) == 2
    with pytest.raises(InputError, match="line 1"):
        read_clicks(io.StringIO(text), format="webscope")


def test_summary_weighs_mean_reward():
    summary = summarize(make_log(2, weights=[9, 1]))
    assert (summary.mean_reward, summary.total_weight, summary.clicks) == (0.1, 10, 1)
    assert summarize(make_log(2, weights=None)).total_weight is None
