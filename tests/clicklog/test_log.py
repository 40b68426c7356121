import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastabs import ClickLog, InputError, read_clicks
from fastabs.clicklog.encoding import Encoder
from fastabs.clicklog.feature_names import Feature, make_numbered_features
from fastabs.clicklog.ids import as_ids, find_ids
from fastabs.clicklog.log import concatenate_logs
from fastabs.io.times import stable_argsort

ARRAYS = {"contexts": [[1.5, 0], [0, 2], [3, 1]], "actions": [7, 5, 7], "rewards": [0, 1, -0.5]}


def test_from_arrays_builds_ids_pools_and_features():
    log = ClickLog.from_arrays(**ARRAYS, pools=[[7, 5], [5], [5, 7]], action_features={9: [1], 5: [2], 7: [3]})
    assert (log.actions.tolist(), log.action_ids.tolist()) == ([7, 5, 7], [5, 7, 9])
    assert log.contexts().tolist() == ARRAYS["contexts"]
    assert [log.pool(i).tolist() for i in (0, 1, -1)] == [[5, 7], [5], [5, 7]]
    assert len(log.pools.sizes) == 2
    assert log.action_features.to_dense().tolist() == [[2], [3], [1]]
    assert pickle.loads(pickle.dumps(log)) == log != log[::-1]
    assert ClickLog.from_arrays(**ARRAYS).pool(1).tolist() == [5, 7]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"contexts": [1, 2, 3]}, "contexts must have shape"),
        ({"contexts": [[1], [np.nan], [3]]}, r"contexts\[1, 0\] is nan"),
        ({"contexts": np.empty((0, 2))}, "no events"),
        ({"actions": [1, 2]}, "actions must have shape"),
        ({"actions": [1, np.nan, 2]}, "actions must hold"),
        ({"actions": ["a", None, "b"]}, "actions must hold"),
        ({"actions": ["a", np.nan, "b"]}, "actions must hold"),
        ({"rewards": [0, np.inf, 0]}, r"rewards\[1\] is inf"),
        ({"propensities": [0.5, 0, 1]}, r"propensities\[1\] is 0"),
        ({"pools": [[7], [7], [7]]}, r"actions\[1\] is 5, which is not in pools\[1\]"),
        ({"pools": [[7], [], [7]]}, r"not in pools\[1\]"),
        ({"pools": [[7], [5, 5], [7]]}, r"pools\[1\] lists 5 twice"),
        ({"pools": [5, 7, 9]}, "a list of ids for each"),
        ({"timestamps": [1, 2]}, "timestamps must have shape"),
        ({"timestamps": np.array(["2020", "NaT", "2021"], "datetime64[s]")}, "timestamps must be finite"),
        ({"feature_names": ["a", "A"]}, "2 distinct names"),
        ({"action_features": {5: [1]}}, "lacks the action 7"),
        ({"action_features": {5: [1], 7: [1, 2]}}, "action_features must"),
    ],
)
def test_from_arrays_rejects_invalid_input(change, message):
    with pytest.raises(InputError, match=message):
        ClickLog.from_arrays(**ARRAYS | change)


@pytest.mark.parametrize(
    ("input_ids", "expected"),
    [(["7", "-3"], [7, -3]), (["007", "7"], ["007", "7"]), ([7.0, 8.0], [7, 8]), ([2**63, 1], [str(2**63), "1"])],
)
def test_as_ids_returns_integers_only_if_all_are_canonical(input_ids, expected):
    assert as_ids("ids", input_ids).tolist() == expected


IDS = st.integers(-3, 6) | st.sampled_from([-(2**63), 2**63 - 1])


@given(st.lists(IDS), st.lists(IDS, unique=True), st.sampled_from([np.int64, str]))
def test_find_ids_compares_as_text(ids, reference, dtype):
    indices = find_ids(np.array(ids * 5, np.int64), np.array(reference, dtype))
    assert indices.tolist() == [reference.index(id) if id in reference else -1 for id in ids * 5]


@pytest.mark.parametrize("rows", [slice(2000, 2100), slice(None, None, 50), slice(5, 5), np.array([2999, 0, 0])])
def test_getitem_drops_unused_pools(rows):
    pools = np.arange(3000)[:, None] + [0, 1]
    part = ClickLog.from_arrays(np.ones((3000, 1)), pools[:, 0], np.zeros(3000), pools=pools)[rows]
    assert [part.pool(i).tolist() for i in range(len(part))] == pools[rows].tolist()
    assert len(part.pools.sizes) <= 2 * len(part)


def test_concatenate_aligns_ids_and_features():
    first = ClickLog.from_arrays([[1, 0], [0, 1]], [10, 9], [1, 0], feature_names=["a", "b"])
    second = ClickLog.from_arrays([[2.5, 3]], ["x"], [2], pools=[["x", "9"]], feature_names=["c", "A"])
    log = concatenate_logs([first, second])
    assert log.contexts().tolist() == [[1, 0, 0], [0, 1, 0], [3, 0, 2.5]]
    assert log.actions.tolist() == ["10", "9", "x"]
    assert [log.pool(0).tolist(), log.pool(2).tolist()] == [["10", "9"], ["9", "x"]]


@pytest.mark.parametrize(
    "at", ["2024-01-02", "2024-01-02T01:00+01:00", datetime.date(2024, 1, 2), pd.Timestamp(2024, 1, 2), 1704153600]
)
def test_split_accepts_time_formats(at):
    times = np.array(["2024-01-03", "2024-01-01", "2024-01-02"], "datetime64[D]")
    earlier, later = ClickLog.from_arrays(**ARRAYS, timestamps=times).split(at=at)
    assert (earlier.rewards.tolist(), later.rewards.tolist()) == ([1], [-0.5, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either"),
        ({"share": 70}, "share must"),
        ({"share": 0.01}, "no earlier events"),
        ({"at": 5}, "no times"),
        ({"at": "soon"}, "at must"),
    ],
)
def test_split_rejects_invalid_arguments(options, message):
    with pytest.raises(InputError, match=message):
        ClickLog.from_arrays(**ARRAYS).split(**options)


@given(st.lists(st.floats(allow_nan=False), min_size=1) | st.lists(IDS, min_size=1), st.sampled_from([0, 1.7e9]))
def test_time_sort_is_stable(times, offset):
    times = np.array(times * 3) + offset if offset else np.array(times * 3)
    assert stable_argsort(times).tolist() == times.argsort(kind="stable").tolist()


def test_r6b_log_uses_under_42_bytes_per_event(days, tmp_path):
    (tmp_path / "day").write_bytes(days[0].read_bytes() * 20)
    log = read_clicks(tmp_path / "day")
    assert log.nbytes < 42 * len(log)


FEATURES = (Feature("Age"), Feature("zone", "category", "7"), Feature("zone", "category", "north"))
USERS = {"ZONE": ["north", "7", "unseen"], "age": [30, 40, 50], "other": [1, 2, 3]}


@pytest.mark.parametrize(
    "convert",
    [
        dict,
        pd.DataFrame,
        pl.DataFrame,
        pa.table,
        lambda users: pd.DataFrame(users).to_dict("records"),
        lambda users: read_clicks(users, action="other", reward="other", context=["zone", "age"]),
    ],
)
def test_encoder_matches_columns_by_name(convert):
    assert Encoder(FEATURES)(convert(USERS)).to_dense().tolist() == [[30, 0, 1], [40, 1, 0], [50, 0, 0]]


@pytest.mark.parametrize(
    "context",
    [
        {"age": 4, "zone": 7},
        pd.Series({"age": 4, "zone": 7.0}),
        [4, 1, 0],
        ClickLog.from_arrays([[7, 4]], [1], [1], feature_names=["zone", "age"]),
    ],
)
def test_encoder_accepts_single_context(context):
    assert Encoder(FEATURES)(context).to_dense().tolist() == [[4, 1, 0]]


def test_encoder_defaults_missing_sparse_features_to_zero():
    encode = Encoder(make_numbered_features(3, "sparse"))
    assert encode({"feature_2": 1}).to_dense().tolist() == [[0, 1, 0]]
    with pytest.raises(InputError, match="lack the column 'feature_1'"):
        encode({"age": 1})


@pytest.mark.parametrize(
    ("contexts", "message"),
    [
        ({"age": 1}, "lack the column 'zone'"),
        ({"age": np.nan, "zone": "7"}, "'Age' is empty, and the model has no mean"),
        ({"age": "old", "zone": "7"}, "'Age' holds 'old'"),
        ({"age": [1, 2], "zone": ["7"]}, "one length"),
        ([1, 2], "must have shape"),
    ],
)
def test_encoder_rejects_invalid_contexts(contexts, message):
    with pytest.raises(InputError, match=message):
        Encoder(FEATURES)(contexts)
