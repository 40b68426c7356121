"""Every Arrow type gives the log of its plain Python values, in a frame and in a Parquet file."""

import datetime
import io
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from fastabs import InputError, read_clicks

ROLES = {"action": "a", "reward": "r"}
NUMBERS, WORDS = [3, None, 1, 3], ["b", None, "a", "b"]
VECTORS, TAGS = [[0.5, 1], None, [2, 3], [0.5, 1]], [["a"], None, [], ["b", "a"]]
DAYS = [datetime.date(2026, 3, day) if day else None for day in NUMBERS]
LIST_TYPES = (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)
INTEGER_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DECIMALS = [Decimal("1.5"), None, Decimal("-2.0"), Decimal("1.5")]
ARRAYS = [
    *((NUMBERS, pa.array(NUMBERS).cast(dtype)) for dtype in (*INTEGER_TYPES, "float16", "float32", "float64")),
    *(
        ([1.5, None, -2, 1.5], pa.array(DECIMALS, decimal(5, 1)))
        for decimal in (pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256)
    ),
    *(
        (WORDS, pa.array(WORDS, dtype))
        for dtype in ("string", "large_string", "string_view", "binary", "large_binary", "binary_view", pa.binary(1))
    ),
    *((WORDS, pa.array(WORDS, dtype).dictionary_encode()) for dtype in ("string", "large_string", "binary")),
    (WORDS, pa.DictionaryArray.from_arrays([1, 2, 0, 1], pa.array(["a", "b", None], pa.string_view()))),
    (WORDS, pa.DictionaryArray.from_arrays(pa.array([1, None, 0, 1], pa.uint8()), ["a", "b"])),
    (WORDS, pc.run_end_encode(pa.array(["b", *WORDS]))[1:]),
    (WORDS, pa.array(WORDS).cast(pa.json_())),
    (NUMBERS, pa.ExtensionArray.from_storage(pa.opaque(pa.int64(), "number", "vendor"), pa.array(NUMBERS))),
    ([True, None, False, True], pa.array([1, None, 0, 7], pa.int8()).cast(pa.bool8())),
    ([None] * 4, pa.nulls(4)),
    (
        ["a", "b", 3, "d"],
        pa.UnionArray.from_sparse(pa.array([1, 1, 0, 1], pa.int8()), [pa.array([1, 2, 3, 4]), pa.array([*"abcd"])]),
    ),
    *((VECTORS, pa.array(VECTORS, list_type(pa.float32()))) for list_type in LIST_TYPES),
    (VECTORS, pa.array(VECTORS, pa.list_(pa.float64(), 2))),
    (VECTORS, pa.DictionaryArray.from_arrays([0, None, 1, 0], pa.array([[0.5, 1], [2, 3]]))),
    ([[0.5, 1]] * 4, pa.FixedShapeTensorArray.from_numpy_ndarray(np.tile([0.5, 1], (4, 1)))),
    *(
        (TAGS, pa.array(TAGS, list_type(dtype)))
        for list_type in LIST_TYPES
        for dtype in (pa.string_view(), pa.binary())
    ),
    *((DAYS, pa.array(DAYS).cast(dtype)) for dtype in ("date32", "date64", "timestamp[s]", "timestamp[ns]")),
]


def make_sources(cells):
    table = pa.table({"a": [1] * len(cells), "r": [0] * len(cells), "x": cells})
    yield table
    yield pa.concat_tables([table[:1], table[1:]])
    with suppress(pa.ArrowNotImplementedError):
        pq.write_table(table, file := io.BytesIO())
        yield io.BytesIO(file.getvalue())


@pytest.mark.parametrize(("values", "cells"), ARRAYS, ids=[str(cells.type) for _, cells in ARRAYS])
def test_arrow_type_gives_log_of_python_values(values, cells):
    declared = (
        [{"lists": "x"}]
        if values is TAGS
        else []
        if values is VECTORS or "tensor" in str(cells.type)
        else [{"categories": "x"}]
    )
    for options in [{}] * (values is not DAYS) + declared:
        expected = read_clicks({"a": [1] * 4, "r": [0] * 4, "x": values}, **ROLES, context="x", **options)
        for source in make_sources(cells):
            log = read_clicks(source, **ROLES, context="x", **options)
            assert log == expected and log.features == expected.features


@pytest.mark.parametrize(
    "cells",
    [
        pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
        pa.array([[{"k": 1}]]),
        pa.array([[[1, 2]]]),
        pa.array([pa.MonthDayNano([1, 2, 3])]),
        pa.array([-(2**50)], pa.timestamp("ms")),
    ],
    ids=lambda cells: str(cells.type),
)
@pytest.mark.parametrize("role", ["context", "action", "reward", "pool", "user", "time"])
def test_unusable_arrow_type_raises_input_error(cells, role):
    with pytest.raises(InputError):
        read_clicks(next(make_sources(cells)), **ROLES | {role: "x"})


@pytest.mark.parametrize("values", [[10, 20, None, 10], [1.5, 2.0, 1.5, None], [True, False, True, True], WORDS])
def test_categorical_column_survives_parquet(values):
    frame = pd.DataFrame({"a": 1, "r": 0, "x": pd.Categorical(values)})
    expected = read_clicks(frame.assign(x=values), **ROLES, context="x", categories="x")
    for source in (frame, io.BytesIO(frame.to_parquet())):
        assert read_clicks(source, **ROLES, context="x").features == expected.features


@pytest.mark.parametrize("context", ["*", ["user.age", "USER.home.*"], ["*.age", "*y"]])
def test_structs_become_columns_in_every_source(context):
    users = [{"age": 30, "home": {"city": "Oslo"}}, None, {"age": 50, "home": None}]
    table = pa.table(columns := {"a": [1, 2, 1], "user": users, "r": [0, 1, 1]})
    frame = pl.DataFrame(table)
    frames = [table.to_pandas(), table.to_pandas(types_mapper=pd.ArrowDtype), frame, frame.lazy()]
    for source in (columns, table, *frames, io.BytesIO(frames[0].to_parquet()), io.StringIO(frame.write_ndjson())):
        log = read_clicks(source, **ROLES, context=context)
        assert log.feature_names == ["user.age", "user.age is missing", "user.home.city=", "user.home.city=Oslo"]
        assert log.contexts().tolist() == [[30, 0, 0, 1], [40, 1, 1, 0], [50, 0, 1, 0]]


@pytest.mark.parametrize("wrap", [lambda value: [value], lambda value: {"k": value}])
def test_nesting_limit_applies_to_selected_columns_only(wrap):
    value = 1
    for _ in range(5000):
        value = wrap(value)
    columns = {"a": [1], "r": [0], "x": [value]}
    assert len(read_clicks(columns, **ROLES)) == 1
    with pytest.raises(InputError, match="exceeds the limit of 64 levels"):
        read_clicks(columns, **ROLES, context="*")
