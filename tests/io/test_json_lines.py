import io
import json

import pytest

from fastabs import InputError, SkippedLinesWarning, read_clicks
from fastabs.io import json_lines, sizes, text_blocks

ROLES = {"action": "a", "reward": "r"}


def read_rows(rows, indent=None, **options):
    text = "".join(json.dumps({"a": 1, "r": 0} | row, indent=indent) + "\n" for row in rows)
    return read_clicks(io.StringIO(text), **ROLES | options)


@pytest.mark.parametrize(
    ("values", "options", "names"),
    [
        ([[2**63 + 1], [2**63 + 2, 1.5]], {"lists": "x"}, ["x=1.5", f"x={2**63 + 1}", f"x={2**63 + 2}"]),
        ([[None, "a"], ["b"]], {}, ["x=a", "x=b"]),
        ([[None, None], [1.5, 2]], {}, ["x[0]", "x[1]", "x is missing"]),
        ([["a, b"], "c|d"], {"lists": "x"}, ["x=a, b", "x=c", "x=d"]),
        (["cut \ud83d", "cut \ud83e", "\U0001f600"], {}, ["x=cut \\ud83d", "x=cut \\ud83e", "x=\U0001f600"]),
        ([1.0, "1", 2**53 + 1, True, ""], {"categories": "x"}, ["x=", "x=1", f"x={2**53 + 1}", "x=true"]),
        ([float("nan"), 1], {}, ["x", "x is missing"]),
    ],
)
def test_json_values_give_features_of_python_values(values, options, names):
    log = read_rows([{"x": value} for value in values], context="x", **options)
    columns = {"a": [1] * len(values), "r": [0] * len(values), "x": values}
    assert log.feature_names == names and log == read_clicks(columns, **ROLES, context="x", **options)


def test_json_number_ignores_decimal_comma():
    for values, expected in [([1.234, "2,5", 3], [1.234, 2.5, 3]), ([1.234, 3], [1.234, 3])]:
        assert read_rows([{"x": x} for x in values], context="x", decimal=",").contexts().ravel().tolist() == expected


@pytest.mark.parametrize("indent", [None, 2])
def test_json_rows_are_independent_of_block_and_batch_boundaries(indent, monkeypatch):
    monkeypatch.setattr(text_blocks, "TEXT_BYTES", 700)
    monkeypatch.setattr(sizes, "MAX_BATCH_ROWS", 7)
    rows = [{"a": index, "r": "?" if index % 9 == 0 else 1, "u": {"x": index}} for index in range(100)]
    with pytest.warns(SkippedLinesWarning, match="12 bad"):
        log = read_rows(rows, indent, context="u.x", on_error="skip")
    expected = [index for index in range(100) if index % 9]
    assert log.actions.tolist() == log.source_rows.tolist() == log.contexts().ravel().tolist() == expected


def test_json_reads_concatenated_files_and_escaped_keys():
    text = '\ufeff{"a": 1, "r": 0}{"\\u0061": 2, "r": 0}\n\ufeff{"a": 9, "r": 0, "a": 3}'
    assert read_clicks(io.StringIO(text), **ROLES).actions.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 2, "r": 0, "new":', "not a valid JSON object"),
        ('{"a": 2, "r": 0}, "new": 1}', "not a valid JSON object"),
        ('{"a": 2, "r": 0, "new": ' + "[" * 64 + "]" * 64 + "}", "limit of 64 levels"),
        ('{"k":' * 100_000, "limit of 64 levels"),
    ],
    ids=range(4),
)
def test_json_bad_line_adds_no_event_and_no_column(line, message):
    text = f'{{"a": 1, "r": 0}}\n{line}\n{{"a": 3, "r": 0}}\n'
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read_clicks(io.StringIO(text), **ROLES)
    with pytest.warns(SkippedLinesWarning, match="1 bad line"):
        log = read_clicks(io.StringIO(text), **ROLES, context="*", on_error="skip")
    assert (log.actions.tolist(), log.feature_names) == ([1, 3], [])


def test_json_field_limit_counts_selected_fields_only(monkeypatch):
    monkeypatch.setattr(json_lines, "MAX_FIELDS", 20)
    rows = [{"x": 1, "scores": {f"request{index}": 0.5}} for index in range(50)]
    assert read_rows(rows, context="x").feature_names == ["x"]
    with pytest.raises(InputError, match="limit of 20 selected fields"):
        read_rows(rows, context="*")


def test_format_overrides_detection():
    text = '{"a",r\n1,0\n'
    assert len(read_clicks(io.StringIO(text), action='{"a"', reward="r", format="csv")) == 1
    with pytest.raises(InputError, match="line 1: the line is not a valid JSON object"):
        read_clicks(io.StringIO("a,r\n1,0\n"), **ROLES, format="jsonl")
