import csv
import io

import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.sparse

from fastabs import ClickLog, InputError, SyntheticClicks, read_clicks, scan_clicks, write_parquet
from fastabs.clicklog.feature_names import Feature
from fastabs.clicklog.users import scan_users
from fastabs.io.csv_output import write_csv

TABLE = {"a": ["007", "it's", "007"], "r": [0.1, -2, 0], "pool": ["x", "", "x"], 'a "b"': [1e-300, 2, 3]}
ALL_COLUMN_TYPES = {
    "a": [1, 2] * 150,
    "r": [0, 1] * 150,
    "id": range(300),
    "age": [1.5, None, 4] * 100,
    "tags": [["x", "y"], [], ["y"]] * 100,
    "vector": [[0.5, 1], None, [2, 3]] * 100,
}
LOGS = {
    "r6b": lambda: SyntheticClicks(200, features=70, seed=0).log(),
    "r6a": lambda: SyntheticClicks(200, format="r6a", pools="random", seed=0).log(),
    "table": lambda: read_clicks(TABLE, action="a", reward="r", context="*"),
    "arrays": lambda: ClickLog.from_arrays(
        np.eye(2), ["1", "b c"], [0, 1], [0.5, 1], [["1"], ["b c", "1"]], [0.25, 0.125], ["time", "Action"]
    ),
    "every kind": lambda: read_clicks(ALL_COLUMN_TYPES, action="a", reward="r", context="*", categories="id"),
    "sparse": lambda: ClickLog.from_arrays(scipy.sparse.eye(5000), np.arange(5000) % 300, np.ones(5000)),
    "a slice": lambda: ClickLog.from_arrays(np.ones((2, 0)), ["1", "b"], [0, 1], pools=[["1"], ["b"]])[:1],
}


@pytest.mark.parametrize("name", LOGS)
def test_write_parquet_round_trips(name, tmp_path):
    log, path = LOGS[name](), tmp_path / "log.parquet"
    assert write_parquet(log, path) == len(log)
    reloaded = read_clicks(path)
    assert reloaded == log and reloaded.features == log.features
    assert read_clicks(io.BytesIO(path.read_bytes())) == log


def test_write_parquet_converts_scan_to_ordinary_columns(small_pieces, tmp_path):
    lines = [f"{n} id-{n // 40} {n % 2} |user 1 {n + 2} |id-{n // 40} |id-9\n" for n in range(120)]
    (text := tmp_path / "day").write_text("".join(lines))
    write_parquet(scan_clicks(text), path := tmp_path / "log.parquet")
    assert read_clicks(path) == read_clicks(text)
    row = pq.read_table(path).to_pylist()[81]
    assert {name: value for name, value in row.items() if value} == {
        "time": 81, "action": 2, "reward": 1, "pool": [2, 9], "feature_1": True, "feature_83": True,
    }  # fmt: skip


def test_read_clicks_rejects_newer_or_corrupt_metadata(tmp_path):
    write_parquet(LOGS["table"](), path := tmp_path / "log.parquet")
    for metadata, message in [('{"format": 4}', "newer fastabs"), ("{", "damaged"), ("[" * 10**6, "damaged")]:
        pq.write_table(pq.read_table(path).replace_schema_metadata({"fastabs": metadata}), path)
        with pytest.raises(InputError, match=message):
            read_clicks(path)


def test_write_csv_escapes_spreadsheet_formulas(tmp_path):
    texts = ["=1+1", "@x", "+1", "-x", " =2", "-3", "007", 'a,"b"\nc']
    assert write_csv(tmp_path / "out.csv", ["=name", "n"], [[np.array(texts), np.arange(-4, 4)]] * 2) == 16
    with open(tmp_path / "out.csv", newline="") as file:
        header, *rows = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert header == ["'=name", "n"]
    assert [row[0] for row in rows[:8]] == ["'=1+1", "'@x", "'+1", "'-x", "' =2", *texts[5:]]
    assert [row[1] for row in rows[:8]] == list(range(-4, 4))


FEATURES = (Feature("age"), Feature("zone", "category", "7"), Feature("zone", "category", "x"))


def test_scan_users_needs_no_action_or_reward():
    text = "id;Zone;age;offers\n007;7;1,5;a b\n008;8;2;b\n"
    (users,) = scan_users(io.StringIO(text), FEATURES, pool="offers", keep=["id"])
    assert users.context_matrix.to_dense().tolist() == [[1.5, 1, 0], [2, 0, 0]]
    assert users.labels["id"].tolist() == ["007", "008"]
    assert users.action_ids.tolist() == ["a", "b"]
    assert users.pools.sizes[users.pool_index].tolist() == [2, 1]
    for text, message in [("zone\n7\n", "no column 'age'"), ("zone,age\n7,old\n", "line 2: the column 'age'")]:
        with pytest.raises(InputError, match=message):
            list(scan_users(io.StringIO(text), FEATURES))


def test_scan_users_reads_webscope_text_and_feature_tables(days):
    log = read_clicks(days[0])
    (users,) = scan_users(days[0], log.features)
    assert np.array_equal(users.context_matrix.to_dense(), log.contexts())
    (users,) = scan_users(io.StringIO("feature_1,feature_3\n1,1\n"), log.features)
    assert np.flatnonzero(users.context_matrix.to_dense()).tolist() == [0, 2]


def test_write_csv_preserves_numeric_values_and_types(tmp_path):
    floats = np.array([1.0, -3.0, 0.1 + 0.2, 1e-7, 1e22, 123456789012.0])
    mixed = np.array([None, 2, 2.5, True, 'a"b', "-1"], object)
    write_csv(tmp_path / "out.csv", ["real", "whole", "mixed"], [[floats, np.arange(6), mixed], [[], [], []]])
    cells = [line.split(",") for line in (tmp_path / "out.csv").read_text().splitlines()[1:]]
    real, integers, other = zip(*cells, strict=True)
    assert ([*map(float, real)], real[:2], integers) == (floats.tolist(), ("1.0", "-3.0"), (*"012345",))
    assert other == ("", "2", "2.5", "True", '"a""b"', '"-1"')
