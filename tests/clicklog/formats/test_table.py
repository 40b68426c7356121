import gzip
import io
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from fastabs import InputError, SkippedLinesWarning, read_clicks, scan_clicks
from fastabs.clicklog import limits
from fastabs.clicklog.encoding import Encoder
from fastabs.io import sizes, text_blocks

CLEAN = """when,item,click,p,price,country
2024-03-01 10:00:00,007,0,0.25,1234.5,España
2024-03-13 11:30:00,7,1,0.5,19.99,France
2024-03-02 12:00:00,007,-2.5,1,-3.25,United Kingdom
"""
COLUMNS = {"action": "item", "reward": "click", "context": ["price", "c*y"], "time": "when", "propensity": "p"}
OPEN_BANDIT = Path(__file__).parents[4] / "shared" / "data" / "open-bandit"


def read_csv(text, **options):
    return read_clicks(io.BytesIO(text.encode() if isinstance(text, str) else text), **COLUMNS | options)


def read_column(cells, delimiter=",", **options):
    """Read a log whose context is the single column `cells`."""
    text = "".join(f"{cell}{delimiter}1{delimiter}0\n" for cell in cells)
    header = delimiter.join("xar")
    return read_clicks(io.StringIO(f"{header}\n{text}"), action="a", reward="r", **{"context": "x"} | options)


@pytest.fixture(scope="module")
def clean_log():
    return read_csv(CLEAN)


def test_read_csv_parses_every_role(clean_log):
    assert clean_log.actions.tolist() == ["007", "7", "007"]
    assert clean_log.rewards.tolist() == [0, 1, -2.5]
    assert clean_log.propensities.tolist() == [0.25, 0.5, 1]
    assert clean_log.timestamps.tolist() == [1709287200, 1710329400, 1709380800]
    assert clean_log.feature_names == ["price", "country=España", "country=France", "country=United Kingdom"]
    assert clean_log.contexts().tolist() == [[1234.5, 1, 0, 0], [19.99, 0, 1, 0], [-3.25, 0, 0, 1]]
    assert clean_log.pool(1).tolist() == ["007", "7"]
    assert clean_log.split(0.7)[1].actions.tolist() == ["7"]


def format_dates(format):
    frame = pd.read_csv(io.StringIO(CLEAN), dtype=str)
    return frame.assign(when=pd.to_datetime(frame.when).dt.strftime(format)).to_csv(index=False)


CSV_VARIANTS = {
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "grouped": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "quoted thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "titles": 'sep=,\nClicks of "March", by item\n\n' + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,\n  \n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 1).replace("España\n", "España\r"),
    "BOM and upper case": "\ufeff" + CLEAN.replace("when,item", "WHEN, Item "),
    "padded": CLEAN.replace(",", " , "),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters except in header": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "no final newline": CLEAN.rstrip(),
    "gzip": gzip.compress(CLEAN.encode()),
    "a repeated header": CLEAN.replace("France\n", "France\n\ufeff" + CLEAN.splitlines(True)[0]),
    "non-breaking space": CLEAN.replace("d K", "d\xa0K"),
    "padded quotes": CLEAN.replace(",France", ', "France" '),
    "currency and percent": CLEAN.replace("19.99", "$19.99").replace("-3.25", "($3.25)").replace("0.25", "25%"),
    "yes and no": CLEAN.replace("007,0,", "007,No,").replace("7,1,", "7,Y,"),
    "zones": CLEAN.replace("10:00:00", "11:00 +01:00").replace("11:30:00", "12:30:00 Europe/Oslo"),
    "day first": format_dates("%d/%m/%Y %H:%M"),
    "month first": format_dates("%m/%d/%y %I:%M:%S %p"),
    "dots": format_dates("%d.%m.%Y %H:%M:%S.%f"),
    "month names": format_dates("%b %d, %Y %H:%M:%S +0000"),
}


@pytest.mark.parametrize("name", CSV_VARIANTS)
def test_read_csv_variants_give_equal_logs(name, clean_log):
    assert read_csv(CSV_VARIANTS[name]) == clean_log


@pytest.mark.parametrize("source_type", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas, "parquet", "dict"])
def test_read_dataframe_and_parquet_match_csv(source_type, clean_log, tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN), dtype={"item": str}, parse_dates=["when"])
    frame.to_parquet(path := tmp_path / "it's [a] log*.bin")
    source = (
        path if source_type == "parquet" else frame.to_dict("list") if source_type == "dict" else source_type(frame)
    )
    assert read_clicks(source, **COLUMNS) == clean_log


INVALID_ROWS = [
    ("2024-03-04,9,0,1,31 yrs,Peru", "'price' holds '31 yrs'"),
    ('2024-03-04,9,0,1,"0,5",Peru', "'price' holds '0,5'"),
    ("2024-03-04,9,0,1,1_0,Peru", "'price' holds '1_0'"),
    ("2024-03-04,9,0,,1,Peru", "'p' is empty"),
    ("2024-03-04,Total,9,1,1,Peru", "seems to be a total"),
    ("2024-03-04 12:00 BST,9,0,1,1,Peru", "not a time"),
    ("2024-02-30,9,0,1,1,Peru", "not a time"),
    ("2024-03-04,9,0,1,0,5,Peru", "more cells"),
    ("2024-03-04,9,0", "is truncated"),
    ("2024-03-04,9,nan,1,1,Peru", "'click' holds 'nan'"),
    ("2024-03-04,,0,1,1,Peru", "'item' is empty"),
    ("2024-03-04,NULL,0,1,1,Peru", "'item' holds 'NULL'"),
    ("2024-03-04,NA,0,1,1,Peru", "'item' holds 'NA'"),
    ("2024-03-04,9,0,0,1,Peru", "must be above 0"),
    ("04-03-24,9,0,1,1,Peru", "not a time"),
    (b"2024-03-04,9,0,1,1,Per\xfa", "not UTF-8"),
]


@pytest.mark.parametrize(("row", "message"), INVALID_ROWS)
def test_read_csv_reports_or_skips_invalid_row(row, message, clean_log):
    text = CLEAN.encode() + (row if isinstance(row, bytes) else row.encode())
    with pytest.raises(InputError, match=f"line 5: .*{message}"):
        read_csv(text)
    with pytest.warns(SkippedLinesWarning, match="1 bad line"):
        assert read_csv(text, on_error="skip") == clean_log


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_read_csv_rejects_unclosed_quote(on_error):
    with pytest.raises(InputError, match=r"line 3: .*quotation mark"):
        read_csv(CLEAN.replace("France", '"France'), on_error=on_error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action": "article"}, "no column 'article'. Its columns are 'when', 'item', 'click', 'p'"),
        ({"context": "user_*"}, r"no column matches 'user_\*'. Its columns are 'when'"),
        ({"reward": None}, "action= and reward=.*Its columns are 'when'"),
        ({"context": "Click"}, "must not include the reward"),
        ({"categories": "size"}, "categories names 'size'"),
        ({"context": [3]}, "context must"),
        ({"on_error": "ignore"}, "on_error must"),
        ({"time_format": "%Q"}, "%Q"),
    ],
)
def test_read_clicks_rejects_invalid_arguments(options, message):
    with pytest.raises(InputError, match=message):
        read_csv(CLEAN, **options)


def test_column_names_differing_in_case_are_rejected(tmp_path):
    frame = pd.DataFrame({"a": [1], "r": [1], "R": [0]})
    frame.to_parquet(tmp_path / "log")
    for source in (frame, tmp_path / "log", io.StringIO(frame.to_csv())):
        with pytest.raises(InputError, match="more than one column called 'r'"):
            read_clicks(source, action="a", reward="r")


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1e9", "2", "0"], {}, ["x"]),
        (["TRUE", "false"], {}, ["x"]),
        (["07", "2.5"], {}, ["x"]),
        ([*map(str, range(10, 90)), "07"], {}, ["x"]),
        (["Oslo", "oslo", "1", "1.0", "True", "true", "b", "b", "b"], {}, ["x=1", "x=Oslo", "x=b", "x=true"]),
        (["1", "", "NA", "NULL", "nan"], {}, ["x", "x is missing"]),
        (["A|B", "B", ""], {"lists": "x"}, ["x=A", "x=B"]),
        (["[0.5 1]", "[2 3]"], {}, ["x[0]", "x[1]"]),
        (["2024-03-01"], {"categories": "x"}, ["x=2024-03-01"]),
        (["007", "12"], {}, ["x=007", "x=12"]),
        (["1", "2"], {"categories": "X"}, ["x=1", "x=2"]),
        (["NA", "", "US", "GB", "5"], {}, ["x=", "x=5", "x=GB", "x=NA", "x=US"]),
        (["'); DROP TABLE t0; --"], {}, ["x='); DROP TABLE t0; --"]),
    ],
)
def test_column_type_inference_gives_feature_names(cells, options, expected):
    assert read_column(cells, **options).feature_names == expected


@pytest.mark.parametrize("cells", [["1", "2", "31 yrs"], ["$5", "$6", "€7"], ['"1,234"', "5"], ["1"] * 30_000 + ["x"]])
def test_numeric_column_rejects_non_numeric_cell(cells):
    with pytest.raises(InputError, match="must be a finite number"):
        read_column(cells)


def test_dataframe_dtypes_determine_column_types():
    frame = pd.DataFrame({"a": 1.0, "r": True, "text": ["1", "2"], "kind": pd.Categorical([3, 4]), "on": False})
    log = read_clicks(frame, action="a", reward="r", context="*")
    assert log.feature_names == ["text", "kind=3", "kind=4", "on"]
    assert (log.action_ids.tolist(), log.rewards.tolist()) == ([1], [1, 1])
    for invalid_value in ("old", np.inf):
        with pytest.raises(InputError, match="data row 2: the column 'x'"):
            read_clicks(frame.assign(x=[1.5, invalid_value]), action="a", reward="r", context="x")


def test_ambiguous_number_requires_decimal():
    with pytest.raises(InputError, match="decimal="):
        read_column(["1.234", "5"], ";")
    assert [read_column(["1.234"], ";", decimal=decimal).contexts().item() for decimal in ".,"] == [1.234, 1234]


def test_ambiguous_date_requires_time_format():
    with pytest.raises(InputError, match=r"line 2: the date '01/02/2024'.*time_format="):
        read_column(["01/02/2024"], context=None, time="x")
    assert read_column(["01/02/2024"], context=None, time="x", time_format="%d/%m/%Y").timestamps == [1706745600]
    resolved_late = read_column(["01/02/2024"] * 300 + ["01/13/2024"], context=None, time="x")
    assert resolved_late.timestamps[0] == 1704153600


def test_numeric_times_keep_full_precision():
    assert read_column([2**60 + 1], context=None, time="x").timestamps.tolist() == [2**60 + 1]
    assert read_column([1] * 300 + [1.5], context=None, time="x").timestamps[-1] == 1.5


@pytest.mark.parametrize("cell", ["5 3", "3|5", "5; 3", "3,5", "[3, 5]", "['5', '3']", "[3 5]", [5, 3], ["3", "5"]])
def test_pool_column_accepts_list_syntaxes(cell):
    log = read_clicks(pd.DataFrame({"a": [3, 5], "r": 0, "pool": [cell] * 2}), action="a", reward="r", pool="pool")
    assert log.pool(0).tolist() == log.action_ids.tolist() == [3, 5]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1 2", "2 3"], "missing from its pool"),
        (["1 2", "1 1"], "twice"),
        (["1 2", None], "must list"),
        ([[1, 2], [1, None]], "must list"),
    ],
)
def test_pool_column_rejects_invalid_pools(cells, message):
    table, options = (
        pa.table({"a": [1, 1], "r": [0, 0], "pool": cells}),
        {"action": "a", "reward": "r", "pool": "pool"},
    )
    with pytest.raises(InputError, match=f"data row 2: .*{message}"):
        read_clicks(table, **options)
    with pytest.warns(SkippedLinesWarning):
        assert read_clicks(table, **options, on_error="skip") == read_clicks(table[:1], **options)


def test_action_features_are_joined_by_id():
    items = pd.DataFrame({"ITEM": ["new", "7", "007"], "size": [1, 2, 3], "colour": ["red", "red", "blue"]})
    log = read_csv(CLEAN, action_features=io.StringIO(items.to_csv()))
    assert (log.action_ids.tolist(), log.pool(0).tolist()) == (["007", "7", "new"], ["007", "7"])
    assert log.action_features.to_dense().tolist() == [[3, 1, 0], [2, 0, 1], [1, 0, 1]]
    for invalid_items, message in [
        (items[:2], "no row for the action 007"),
        (items.iloc[[1, 1, 2]], "more than one row"),
    ]:
        with pytest.raises(InputError, match=message):
            read_csv(CLEAN, action_features=invalid_items)


def test_read_directory_across_block_and_chunk_boundaries(small_pieces, monkeypatch, tmp_path):
    monkeypatch.setattr(text_blocks, "TEXT_BYTES", 999)
    monkeypatch.setattr(sizes, "MAX_BATCH_ROWS", 50)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"t": rng.integers(50, size=300), "a": np.arange(300) // 40, "r": rng.random(300)})
    frame["c"] = rng.choice(["two\nlines", 'a "b", c', "d"], 300)
    frame[:200].to_csv(tmp_path / "1.csv")
    frame[200:][["c", "r", "a", "t"]].to_parquet(tmp_path / "2.parquet")
    options = {"action": "a", "reward": "r", "time": "t", "context": "c"}
    assert read_clicks(tmp_path, **options) == read_clicks(frame, **options)
    later = scan_clicks(tmp_path, **options).split(0.7)[1].collect()
    assert later.rewards.tolist() == frame.sort_values("t", kind="stable").r[210:].tolist()


@pytest.mark.parametrize(
    ("cells", "message"),
    [([f"u{n}" for n in range(500)], "almost every value"), (["2024-03-01 10:00", "1/2/2024"], "holds dates")],
)
def test_context_rejects_unique_ids_and_dates(cells, message):
    with pytest.raises(InputError, match=message):
        read_column(cells)


def test_category_limit_stops_reading_early(monkeypatch):
    monkeypatch.setattr(text_blocks, "TEXT_BYTES", 50_000)
    monkeypatch.setattr(limits, "MAX_CATEGORIES", 2000)
    stream = io.BytesIO(b"a,r,user\n" + b"".join(b"1,0,u%d\n" % user for user in range(300_000)))
    with pytest.raises(InputError, match="'user' exceeds the limit of 2,000 categories"):
        read_clicks(stream, action="a", reward="r", context="user")
    assert stream.tell() < 1_000_000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (CLEAN.splitlines()[0], "no events"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (gzip.compress(CLEAN.encode() * 9)[:-9], "truncated"),
        (b"PAR1 and no more", "the stream"),
        ("1 id-1 0 |user 1 |id-1\n", "Webscope text"),
        (CLEAN + "x" * (3 << 20), "line 5: the line exceeds the limit"),
    ],
    ids=range(7),
)
def test_read_clicks_rejects_unreadable_files(text, message):
    with pytest.raises(InputError, match=message):
        read_csv(text)


@pytest.mark.skipif(not OPEN_BANDIT.exists(), reason="the Open Bandit sample is not beside the checkout")
def test_read_open_bandit_sample():
    log = read_clicks(
        OPEN_BANDIT / "bts-men.csv",
        action="item_id",
        reward="click",
        context=["user_feature_*"],
        propensity="propensity_score",
        time="timestamp",
        action_features=OPEN_BANDIT / "items-men.csv",
    )
    assert (len(log), log.rewards.sum(), len(log.action_features)) == (10_000, 69, 34)
    assert (log.contexts().sum(axis=1) == 4).all()


def test_categories_are_unicode_normalized():
    composed, decomposed = "Z\u00fcrich", "Zu\u0308rich"
    log = read_column([composed, decomposed, "Bern"])
    assert log.feature_names == ["x=Bern", f"x={composed}"]
    assert log.contexts()[:, 1].tolist() == [1, 1, 0]
    assert Encoder(log.features)({"x": decomposed}).to_dense().tolist() == [[0, 1]]


@pytest.mark.parametrize(("cell", "value"), [("4", 4), ("", 2), ("n/a", 2), ("$4", 4)])
def test_bulk_numeric_cast_matches_per_column_parsing(cell, value):
    names = [f"x{index}" for index in range(20)]
    rows = [["1"] * 19 + ["0"], ["3"] * 19 + ["1"], [cell] + ["0.5"] * 18 + ["1"]]
    text = "".join(",".join(row) + "\n" for row in [["a", "r", *names], *(["1", "0", *row] for row in rows)])
    log = read_clicks(io.StringIO(text), action="a", reward="r", context="*")
    indices = [log.feature_names.index(name) for name in names]
    assert log.contexts()[:, indices].tolist() == [[1] * 19 + [0], [3] * 19 + [1], [value] + [0.5] * 18 + [1]]
    assert log.context_matrix.binary_mask[indices].tolist() == [False] * 19 + [True]
    with pytest.raises(InputError, match="line 4: the column 'x1' holds 'inf'"):
        read_clicks(io.StringIO(text.replace("0.5", "inf", 1)), action="a", reward="r", context="*")
