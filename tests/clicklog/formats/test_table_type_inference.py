"""Tables whose parsing depends on a later batch, on a cell's type or on letter case."""

import datetime
import io
import json
import pickle
import uuid
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from fastabs import InputError, SkippedLinesWarning, read_clicks, scan_clicks
from fastabs.clicklog.encoding import Encoder
from fastabs.clicklog.feature_names import Feature
from fastabs.clicklog.log import concatenate_logs
from fastabs.clicklog.users import scan_users
from fastabs.io.sizes import MAX_BATCH_ROWS

ROLES = {"action": "a", "reward": "r"}


def read_column(cells, **options):
    return read_clicks({"a": [1] * len(cells), "r": [0] * len(cells), "x": cells}, **ROLES, context="x", **options)


def test_high_cardinality_batch_spans_several_chunks():
    codes = np.arange(MAX_BATCH_ROWS) % 200
    log = read_column(codes, categories="x")
    values = np.array([int(name[2:]) for name in log.feature_names])
    assert (log.contexts(sparse=True) @ values == codes).all()


@pytest.mark.parametrize("options", [{}, {"decimal": ","}])
def test_float_in_mixed_column_ignores_decimal_comma(options, tmp_path):
    cells = [1.234, "2,5", 3.0, np.float32(4.125)]
    assert read_column(cells, **options).contexts()[:, 0].tolist() == [1.234, 2.5, 3, 4.125]
    workbook = openpyxl.Workbook()
    for row in [["a", "r", "x"], [1, "0,5", 2.125], [1, "1,5", "n/a"]]:
        workbook.active.append(row)
    workbook.save(tmp_path / "log.xlsx")
    log = read_clicks(tmp_path / "log.xlsx", **ROLES, context="x", **options)
    assert (log.rewards.tolist(), log.contexts()[0, 0]) == ([0.5, 1.5], 2.125)


def test_float_and_string_give_same_category():
    assert read_column([1.5, "1.5", 2.0, "2", "b"], categories="x").feature_names == ["x=1.5", "x=2", "x=b"]


def test_scan_users_formats_mixed_type_labels():
    (users,) = scan_users({"id": [3.0, "u2", 1.5], "x": [1, 2, 3]}, (Feature("x"),), keep=["id"])
    assert users.labels["id"].tolist() == ["3", "u2", "1.5"]


UUIDS = [uuid.UUID(int=number) for number in (254, 255)]


@pytest.mark.parametrize(
    ("cells", "ids"),
    [
        (pa.array([b"\xfe", b"\xff"]), ["0xfe", "0xff"]),
        (pa.array([b"\0\1", b"\1\0"], pa.binary(2)), ["0x0001", "0x0100"]),
        (pa.array([key.bytes for key in UUIDS], pa.uuid()), list(map(str, UUIDS))),
        (pl.Series(UUIDS, dtype=pl.Object), list(map(str, UUIDS))),
        (pl.Series([2**70, 2**70 + 1], dtype=pl.Int128), [str(2**70), str(2**70 + 1)]),
    ],
)
def test_binary_uuid_and_int128_ids_stay_distinct(cells, ids):
    table = (pl.DataFrame if isinstance(cells, pl.Series) else pa.table)({"a": cells, "r": [0, 1], "x": cells})
    log = read_clicks(table, **ROLES, context="x", categories="x")
    assert (log.actions.tolist(), log.feature_names) == (ids, [f"x={value}" for value in ids])


def test_time_column_rejects_number_among_dates():
    day = datetime.datetime(2024, 1, 1)
    with pytest.raises(InputError, match=r"row 3: .*not a time"):
        read_clicks({"a": [1] * 3, "r": [0] * 3, "t": [day, day, 1700000000]}, **ROLES, time="t")


def test_concatenated_zips_are_rejected():
    def make_zip(name):
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            archive.writestr(name, f"a,r\n{name},1\n")
        return data.getvalue()

    with pytest.raises(InputError, match="several zip archives"):
        read_clicks(io.BytesIO(make_zip("x") + make_zip("y")), **ROLES)


@pytest.mark.parametrize(
    "footer", ["Итого,12\n", "All,12\nExported today,\n", "Total,12\nAverage,0.5\n", "Total,9\nSource: shop,\n"]
)
def test_summary_rows_are_rejected_or_skipped(footer):
    text = "a,r\n" + "tea,1\nmilk,0\n" * 12 + footer
    with pytest.raises(InputError, match=r"line 26: .*seems to be a total"):
        read_clicks(io.StringIO(text.replace("Source: shop,\n", "")), **ROLES)
    with pytest.warns(SkippedLinesWarning):
        log = read_clicks(io.StringIO(text), **ROLES, on_error="skip")
    assert (len(log), log.skipped) == (24, footer.count("\n"))


def test_subtotal_rows_are_skipped():
    with pytest.warns(SkippedLinesWarning):
        log = read_clicks(io.StringIO("a,r\ntea,1\nSubtotal,1\nmilk,0\n"), **ROLES, on_error="skip")
    assert log.actions.tolist() == ["tea", "milk"]


@pytest.mark.parametrize("last", ["tea,12", "Max,1", "cake,13"])
def test_last_event_is_not_flagged_as_total(last):
    assert len(read_clicks(io.StringIO("a,r\n" + "tea,1\n" * 12 + last), **ROLES)) == 13


@pytest.mark.parametrize(
    "template", ["{0} kg", "USD {0}.50", "{0},50 kr", "{1}:{2:02}", "{2:02}.{1:02}.24", "Mon Jan {2} {1}:00:00 2024"]
)
def test_measurements_are_not_one_hot_encoded(template):
    cells = [template.format(index, 1 + index % 12, 1 + index // 12) for index in range(300)] * 3
    with pytest.raises(InputError, match="300 values, most of them amounts or times"):
        read_column(cells)
    assert len(read_column(cells, categories="x").feature_names) == 300


@pytest.mark.parametrize("template", ["u{}", "{:05}", "{}b", "SKU-{}"])
def test_codes_are_one_hot_encoded(template):
    assert len(read_column([template.format(index) for index in range(300)] * 3).feature_names) == 300


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        (["not asked"], [str(index / 7) for index in range(200)], "amounts or times"),
        (["94110", "10001"], ["02134", "00501"], "codes with leading zeros"),
        (["$5"], ["€5"], "row 131073: .*€5"),
        (["30", "40"], ["31 yrs"] + ["32"] * 399, "row 131073: .*31 yrs"),
    ],
)
def test_type_change_in_later_batch_is_rejected(first, later, message):
    cells = np.append(np.resize(first, 2 * MAX_BATCH_ROWS), np.resize(later, MAX_BATCH_ROWS))
    with pytest.raises(InputError, match=message):
        read_column(cells)


def test_numeric_column_accepts_padded_number_and_formula_error():
    assert read_column(["07", "12", "13", "#DIV/0!"]).feature_names == ["x", "x is missing"]


def test_tags_parse_quotes_and_brackets():
    cells = [str(["Children's", "Drama"]), "(no genres listed)", "('Drama', 'War')"]
    names = ["x=(no genres listed)", "x=Children's", "x=Drama", "x=War"]
    assert read_column(cells, lists="x").feature_names == names


def test_pipe_separated_tags_keep_commas():
    log = read_column(["Rock, Pop|Jazz", "Rock, Pop", "[Jazz, Folk]"], lists="x")
    assert log.feature_names == ["x=Folk", "x=Jazz", "x=Rock, Pop"]
    assert Encoder(log.context_matrix.features)({"x": "Rock, Pop"}).to_dense().tolist() == [[0, 0, 1]]


def test_encoder_matches_booleans_to_yes_and_no():
    features = read_column(["yes", "no"]).context_matrix.features
    assert Encoder(features)({"x": [False, True]}).to_dense().tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("categories", "later"),
    [
        (["10%", "5%"], ["10%", "5%"]),
        (["false", "true"], [False, True]),
        (["no", "yes"], [0, 1]),
        (["0.1", "0.3"], np.float32([0.1, 0.3])),
        (["", "0150"], [None, 150]),
    ],
)
def test_encoder_matches_numeric_log_to_categories(categories, later):
    encode = Encoder(tuple(Feature("x", "category", value) for value in categories))
    assert encode(read_column(later)).to_dense().tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("categories", [["1.1", "1.10"], [str(2**60 + 1), str(2**60 + 2)]])
def test_encoder_rejects_numeric_log_with_colliding_categories(categories):
    with pytest.raises(InputError, match="like=model"):
        Encoder(tuple(Feature("x", "category", value) for value in categories))(read_column(categories))


def test_json_field_may_first_occur_in_later_block():
    text = json.dumps({"a": 1, "r": 0, "note": "x" * 1000}) + "\n"
    text = text * 3000 + json.dumps({"a": 1, "r": 0, "Coupon": 5}) + "\n"
    log = read_clicks(io.StringIO(text), **ROLES, context="coupon")
    assert log[-2:].contexts().tolist() == [[5, 1], [5, 0]]
    with pytest.raises(InputError, match="no column matches 'cupon'"):
        read_clicks(io.StringIO(text), **ROLES, context="cupon")


def test_parquet_structs_match_json_objects(tmp_path):
    users = [{"age": 30, "home": {"city": "Oslo", "floor": 2}}, None, {"age": 50, "home": None}]
    frame = pl.DataFrame({"a": [1, 2, 1], "user": users, "r": [0, 1, 1]})
    frame.write_parquet(tmp_path / "parquet")
    frame.write_ndjson(tmp_path / "json")
    first, second = (
        read_clicks(tmp_path / name, **ROLES, context=["user.age", "*.city"]) for name in ("parquet", "json")
    )
    assert first == second
    assert first.contexts()[:, 0].tolist() == [30, 40, 50]


def test_column_profile_excludes_unusable_columns():
    with pytest.raises(InputError) as error:
        read_clicks({"weight": [f"{index} kg" for index in range(200)] * 2, "city": ["Oslo"] * 400})
    assert [value.role for value in error.value.columns] == [None, "context"]


def test_encoder_prefers_exact_case_variant():
    cities = ["Lima", "Oslo", "oslo"]
    encode = Encoder((Feature("age"), *(Feature("city", "category", city) for city in cities)))
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"city": rng.choice([*cities, "OSLO", "LIMA"], 50), "age": rng.random(50)})
    frame = frame.assign(a=1, r=0, t=rng.permutation(50), os=rng.choice(["iOS", "ios"], 50))
    expected, options = encode(frame).to_dense(), ROLES | {"context": "*", "time": "t"}
    log = read_clicks(frame, **options)
    assert log.feature_names == ["city=LIMA", "city=OSLO", "age", "os=iOS"]
    for equal_log in (log, pickle.loads(pickle.dumps(log)), concatenate_logs([log[:20], log[20:]])):
        assert np.array_equal(encode(equal_log).to_dense(), expected)
    test = scan_clicks(frame, **options).split(0.5)[1].collect()
    assert np.array_equal(encode(test).to_dense(), expected[test.source_rows])
