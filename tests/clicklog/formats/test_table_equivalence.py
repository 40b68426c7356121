"""A table gives the same log in every format, and no row is dropped silently."""

import datetime
import io
import json

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastabs import LGA, ClickLog, InputError, SkippedLinesWarning, read_clicks, scan_clicks, write_parquet
from fastabs.clicklog.encoding import Encoder
from fastabs.clicklog.ids import find_ids, union_ids
from fastabs.clicklog.log import concatenate_logs
from fastabs.clicklog.users import read_items, scan_users
from fastabs.io import sizes, text_blocks

ROLES = {"action": "a", "reward": "r"}
OPTIONS = ROLES | {"context": "*", "time": "when", "categories": ["size", "member", "day"], "lists": "genres,seen"}
ACTION_IDS = [
    [1, 2, 30],
    ["007", "rye bread", "Zürich"],
    [1.0, 2.5],
    ["2026-03-02", "2026-03-02T18:00:00+01:00", "2026-03-02 00:00:00"],
    [str(2**63 + 1), str(2**63 + 2), "1"],
]


def make_random_table(seed, row_count=60):
    rng = np.random.default_rng(seed)

    def sample_cells(values, null_fraction=0.15):
        return [
            None if rng.random() < null_fraction else values[index]
            for index in rng.integers(len(values), size=row_count)
        ]

    start = datetime.datetime(2024, 3, 1)
    return {
        "when": [start + datetime.timedelta(seconds=int(second)) for second in rng.integers(10**6, size=row_count)],
        "a": sample_cells(ACTION_IDS[seed % len(ACTION_IDS)], null_fraction=0),
        "r": sample_cells([[True, False], [0, 1], [0.49, 0, -3]][seed % 3], null_fraction=0),
        "age": sample_cells(rng.normal(size=20).round(5).tolist()),
        "visits": sample_cells([0, 1, 7]),
        "mobile": sample_cells([True, False], null_fraction=0.1 * (seed % 2)),
        "city": sample_cells(["Oslo", "oslo", " Lima ", 'a "b", c', "two\nlines", "Zu\u0308rich", "Zürich"]),
        "size": sample_cells([10, 20, 1.5]),
        "member": sample_cells([True, False]),
        "genres": sample_cells(["Action|Comedy", "Drama", "Comedy"]),
        "vector": sample_cells(rng.normal(size=(5, 3)).round(3).tolist()),
        "seen": sample_cells([[2**63 + 1], [2**64 - 2, 5], [], [7, 5, 2**63 + 2]]),
        "day": sample_cells(["2026-03-02", "2026-03-02T18:00:00+01:00"]),
    }


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append([str(cell) if isinstance(cell, list) else cell for cell in row])
    workbook.save(path)


def write_all_formats(table, directory):
    frame, rows = pd.DataFrame(table), list(zip(*table.values(), strict=True))
    frame.to_csv(directory / "csv")
    arrow_types = {"seen": pa.list_(pa.uint64())}  # Arrow would infer int64.
    arrays = {name: pa.array(cells, arrow_types.get(name)) for name, cells in frame.items()}
    pq.write_table(pa.table(arrays), directory / "parquet")
    write_workbook(directory / "workbook", log=[list(table), *rows])
    lines = (json.dumps(dict(zip(table, row, strict=True)), default=str) for row in rows)
    (directory / "jsonl").write_text("\n".join(lines))
    files = [directory / name for name in ("csv", "parquet", "workbook", "jsonl")]
    polars_frame = pl.DataFrame(
        table, schema_overrides={"seen": pl.List(pl.UInt64)} if "seen" in table else {}, strict=False
    )
    return [table, frame, polars_frame, pd.read_csv(files[0], dtype={"a": str}), *files]


@pytest.mark.parametrize("seed", range(7))
def test_all_formats_give_equal_logs_and_predictions(seed, tmp_path):
    sources = write_all_formats(table := make_random_table(seed), tmp_path)
    logs = [read_clicks(source, **OPTIONS) for source in sources]
    assert all(log == logs[0] and log.features == logs[0].features for log in logs)
    ages = np.array(table["age"], float)
    assert np.allclose(logs[0].contexts()[:, 0], np.where(np.isnan(ages), np.nanmean(ages), ages))
    assert [name for name in logs[0].feature_names if name.startswith("size")][1:] == ["size=1.5", "size=10", "size=20"]
    model = LGA(2).fit(logs[seed % len(logs)])
    expected = model.predict(logs[0])
    for source in sources:
        (users,) = scan_users(source, logs[0].features)
        assert np.allclose(model.predict(users.context_matrix), expected)
        assert read_clicks(source, like=logs[0]) == logs[0]
    for contexts in (*sources[:4], sources[1].to_dict("records")):
        assert np.allclose(model.predict(contexts), expected)
    for row in range(8):
        assert np.allclose(model.predict({name: cells[row] for name, cells in table.items()}), expected[row])


@pytest.mark.parametrize("users", [[7, 8, 7], [7.0, 8.0, 7.0], ["007", "7", "Zürich"], ["u1", " u1", str(2**64)]])
def test_all_formats_read_users_positions_and_weights(users, tmp_path):
    table = {"a": [1, 2, 1], "r": [0, 1, 0], "u": users, "slot": [1, 0, 3], "w": [0, 2.5, 1], "x": [1, 2, 3]}
    expected = ClickLog.from_arrays(np.ones((3, 1)), table["a"], table["r"], users=users)
    for source in write_all_formats(table, tmp_path):
        log = read_clicks(source, **ROLES, context="*", user="u", position="slot", weight="w")
        assert (log.users.tolist(), log.feature_names) == (expected.users.tolist(), ["x"])
        assert (log.positions.tolist(), log.weights.tolist()) == (table["slot"], table["w"])


@pytest.mark.parametrize(
    ("role", "cell"),
    [("user", ""), ("user", "NULL"), ("position", "1.5"), ("position", "-1"), ("position", ""), ("weight", "-2")],
)
def test_invalid_user_position_or_weight_is_rejected(role, cell):
    text = f"a,r,x\n1,0,1\n2,1,{cell}\n"
    with pytest.raises(InputError, match="line 3: the column 'x'"):
        read_clicks(io.StringIO(text), **ROLES, **{role: "x"})
    with pytest.warns(SkippedLinesWarning):
        assert len(read_clicks(io.StringIO(text), **ROLES, **{role: "x"}, on_error="skip")) == 1


def test_log_is_independent_of_batch_and_file_boundaries(small_pieces, monkeypatch, tmp_path):
    monkeypatch.setattr(text_blocks, "TEXT_BYTES", 1500)
    monkeypatch.setattr(sizes, "MAX_BATCH_ROWS", 50)
    frame = pd.DataFrame(make_random_table(1, 400))
    frame.loc[:120, ["age", "city", "vector"]] = None
    for start in range(0, 400, 80):
        frame[start : start + 80].to_csv(tmp_path / f"{start:03}.csv", index=False)
    frame[:0].to_csv(tmp_path / "holiday.csv", index=False)
    scan = scan_clicks(tmp_path, **OPTIONS)
    assert scan.collect() == read_clicks(frame, **OPTIONS)
    assert scan.split(0.5)[1].source_rows.tolist() == frame.sort_values("when", kind="stable").index[200:].tolist()


def test_encoder_reuses_fitted_means_and_column_types():
    first = read_clicks({"a": [1, 2], "r": [0, 1], "x": [10, 20], "c": [1, 2]}, **ROLES, context="*", categories="c")
    later = read_clicks({"a": [1, 2], "r": [0, 1], "x": [None, 90], "c": [2.0, None]}, **ROLES, context="*")
    assert Encoder(first.features)(later).to_dense().tolist() == [[15, 0, 1], [90, 0, 0]]
    widened = Encoder(first.features).encode_with_new_features(later.context_matrix)
    assert widened.features[:3] == first.features and widened.to_dense()[0].tolist() == [15, 0, 1, 1]
    numbers = read_clicks({"a": [1, 2], "r": [0, 1], "x": [10, 20]}, **ROLES, context="x")
    assert concatenate_logs([numbers, later]).contexts()[:, 0].tolist() == [10, 20, 15, 90]


def test_high_cardinality_categories_are_sparse():
    users = np.random.default_rng(0).integers(5000, size=20_000)
    log = read_clicks({"a": users % 3, "r": users % 2, "user": users}, **ROLES, context="user", categories="user")
    cells = log.contexts(sparse=True)
    assert np.array(log.feature_names)[cells.indices].tolist() == [f"user={user}" for user in users]
    assert log.nbytes < 40 * len(log)


@pytest.mark.parametrize(
    ("table", "ids", "rewards"),
    [
        ({"a": [2**63 + 1, 2**63 + 2, 1], "r": [0, 1, 0]}, ["1", str(2**63 + 1), str(2**63 + 2)], 1),
        ({"a": [7, "7.0", " 7"], "r": ["t", "f", "Yes"]}, [7], 2),
        (pd.DataFrame({"a": 1, "r": np.array([0] * 5000 + [0.49] * 50, object)}), [1], 24.5),
        (pd.DataFrame({"a": 1, "r": 1, "cut": pd.cut([1, 5], 2), "month": pd.Period("2024-03")}), [1], 2),
        (io.StringIO(f'{{"a": {2**63 + 1}, "r": 1}}\n{{"r": "25%", "a": 1}}'), ["1", str(2**63 + 1)], 1.25),
    ],
)
def test_mixed_type_columns_keep_exact_values(table, ids, rewards):
    log = read_clicks(table, **ROLES)
    assert (log.action_ids.tolist(), log.rewards.sum()) == (ids, pytest.approx(rewards))


def test_pandas_categoricals_become_categories():
    frame = pd.DataFrame(
        {"a": 1, "r": 0, "x": pd.Series([10, None]).astype("category"), "cut": pd.cut([1, 5], [0, 3, 6])}
    )
    assert read_clicks(frame, **ROLES, context="*").feature_names == ["x=", "x=10", "cut=(0, 3]", "cut=(3, 6]"]


@pytest.mark.parametrize("source_type", [dict, pl.DataFrame])
def test_duplicate_column_names_are_rejected(source_type):
    with pytest.raises(InputError, match="more than one column called 'r'"):
        read_clicks(source_type({"a": [1], "R": [1], "r": [0]}), **ROLES)


def test_inconsistent_zero_padding_is_rejected():
    with pytest.raises(InputError, match=r"007.*has 7: were leading zeros lost"):
        read_clicks([io.StringIO("a,r\n007,1\n100,0\n"), io.StringIO("a,r\n7,1\n100,0\n")], **ROLES)
    with pytest.raises(InputError, match="leading zeros lost"):
        union_ids([np.array(["007", "100"]), np.array([7, 100])])


def test_find_ids_matches_unnormalized_ids():
    older = np.array(["7.0", "8.5", "True", "Zu\u0308rich"])
    assert find_ids(np.array(["7", "true", "Zürich", "9"]), older).tolist() == [0, 2, 3, -1]
    assert union_ids([older, np.array([7, 9])]).tolist() == ["7.0", "8.5", "9", "True", "Zu\u0308rich"]


def test_pool_keeps_ids_with_spaces():
    log = read_clicks({"a": ["rye bread", "milk"], "r": [0, 1], "pool": ["rye bread", "milk"]}, **ROLES, pool="pool")
    assert log.pool(0).tolist() == ["rye bread"]
    (users,) = scan_users({"pool": ["rye bread"]}, (), "pool", action_ids=log.action_ids)
    assert users.action_ids.tolist() == ["rye bread"]


def test_read_csv_rejects_quotes_that_merge_rows():
    rows = [f"{n},0,plain" for n in range(20)]
    rows[3], rows[9] = '3,0,"so good', '9,0,a 12"'
    with pytest.raises(InputError, match="line 5: a quotation mark joins 7 lines"):
        read_clicks(io.StringIO("\n".join(["a,r,text", *rows])), **ROLES, on_error="skip")


def test_read_csv_accepts_multiline_quoted_cell():
    text = 'a,r,text\n1,0,"Good,\nfast, cheap, and, above all, red"\n2,1,plain\n'
    assert read_clicks(io.StringIO(text), **ROLES).actions.tolist() == [1, 2]


def test_read_csv_rejects_reordered_header():
    with pytest.raises(InputError, match="line 3: this header has the columns in another order"):
        read_clicks(io.StringIO("a,r\n1,0\nr,a\n0,2\n"), **ROLES, on_error="skip")


@pytest.mark.parametrize("last", ["Total,,261115,1514", "Grand total,3,4,5"])
def test_total_row_is_rejected(last):
    text = f"day,a,n,r\nmon,1,2,0\n{last}\n"
    with pytest.raises(InputError, match=r"line 3: .*seems to be a total"):
        read_clicks(io.StringIO(text), **ROLES)


@pytest.mark.parametrize("action", ["1", "x"])
def test_total_rows_are_detected_in_concatenated_files(action):
    with pytest.warns(SkippedLinesWarning, match="2 bad lines"):
        log = read_clicks(io.StringIO(f"a,r\n{action},1\nTotal,1\n" * 2), **ROLES, on_error="skip")
    assert (len(log), len(log.action_ids)) == (2, 1)


def test_write_parquet_keeps_digests_of_complete_log_only(tmp_path):
    (tmp_path / "day").write_text("a,r\n1,0\n2,1\n")
    (tmp_path / "holiday").write_text("a,r\n")
    log = read_clicks(tmp_path, **ROLES)
    (digest,) = log.provenance.files
    for events, is_complete in ((log, True), (log[:1], False)):
        write_parquet(events, tmp_path / "converted")
        assert (digest in read_clicks(tmp_path / "converted").provenance.files) == is_complete


def read_times(cells, **options):
    return read_clicks({"a": [1] * len(cells), "r": [0] * len(cells), "t": cells}, **ROLES, time="t", **options)


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        ([1709294400000], {"time_unit": "ms"}),
        ([45352.5], {"time_unit": "spreadsheet"}),
        ([2024030112], {"time_format": "%Y%m%d%H"}),
        (["24/03/01 12:00"], {"time_format": "%y/%m/%d %H:%M"}),
        (["01/03/24 12:00", "28/03/24"], {}),
        (["01/Mar/2024:13:00:00 +0100"], {}),
        (["20240301T120000Z"], {}),
        (["3/1/2024 12:00 PM", "3/13/2024"], {}),
    ],
)
def test_times_convert_to_unix_seconds(cells, options):
    log = read_times(cells, **options)
    log.require_seconds()
    assert log.timestamps[0] == 1709294400


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["24/03/01", "24/04/19"], {}, "could be %d/%m/%y or %y/%m/%d"),
        (["01/07/24"], {"time_format": "%d/%m/%Y"}, "not a time in the format"),
        ([1709294400000], {}, "look like milliseconds"),
        ([20240301], {}, "look like dates such as"),
        ([45352.5], {}, "look like spreadsheet days"),
    ],
)
def test_ambiguous_times_are_rejected(cells, options, message):
    with pytest.raises(InputError, match=message):
        read_times(cells, **options).require_seconds()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_text_requires_encoding(encoding):
    data = "a,r\r\nZürich,1\r\n".encode(encoding)
    with pytest.raises(InputError, match=f"encoding=.*'{encoding}'"):
        read_clicks(io.BytesIO(data), **ROLES)
    assert read_clicks(io.BytesIO(data), **ROLES, encoding=encoding).actions.tolist() == ["Zürich"]


def test_partitioned_directory_adds_columns(tmp_path):
    frame = pd.DataFrame({"a": [1, 2, 1], "r": [0, 1, 1], "country": ["a/b", "no", "no"]})
    frame.to_parquet(directory := tmp_path / "a=7", partition_cols=["country"])
    (directory / "_SUCCESS").touch()
    assert read_clicks(directory, **ROLES, context="*") == read_clicks(frame, **ROLES, context="*")


def test_workbook_reads_every_matching_sheet(tmp_path):
    sheets = {"notes": [["Made in March"]], "one": [["Clicks"], [], ["a", "r"], [1, 0]], "two": [["r", "a"], [1, 2]]}
    write_workbook(tmp_path / "book", **sheets)
    assert read_clicks(tmp_path / "book", **ROLES).actions.tolist() == [1, 2]
    write_workbook(tmp_path / "book", **sheets, three=[["a", "r"], [3, "?"]])
    with pytest.raises(InputError, match="sheet 'three', row 2: the column 'r'"):
        read_clicks(tmp_path / "book", **ROLES)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("a,r,mine\n1,0,x\n\n2,?,y\n3\n,,\n4,1,z\n", 5),
        ('{"a":1,"r":0,"mine":"x"}\n\n{"a":2,"r":"?","mine":"y"}\n{"a":3\n[]\n{"a":4,"r":1,"mine":"z"}', 4),
    ],
)
def test_source_rows_count_skipped_rows(text, line, tmp_path):
    (path := tmp_path / "log").write_text(text)
    with pytest.raises(InputError, match=f"line {line}"):
        read_clicks(path, **ROLES)
    scan = scan_clicks(path, **ROLES, on_error="skip")
    with pytest.warns(SkippedLinesWarning):
        assert scan.source_rows.tolist() == [0, 4]
    assert scan.column("mine")[scan.source_rows].tolist() == ["x", "z"]


def test_action_columns_exclude_unique_titles():
    items = pd.DataFrame({"a": range(200), "title": [f"Film {n}" for n in range(200)], "year": range(200)})
    events = {"a": [1, 2], "r": [0, 1]}
    with pytest.raises(InputError, match=r"'title' is unique.*action_columns="):
        read_clicks(events, **ROLES, action_features=items)
    features = read_clicks(events, **ROLES, action_features=items, action_columns="year").action_features.features
    new = {"a": [9, 8], "year": [None, 5]}
    for source in (
        new,
        io.StringIO(pd.DataFrame(new).to_csv()),
        {9: [99.5], 8: [5]},
        {9: {"year": None}, 8: {"year": 5}},
    ):
        ids, matrix = read_items(source, features)
        assert (ids.tolist(), matrix.to_dense().tolist()) == ([8, 9], [[5], [99.5]])
