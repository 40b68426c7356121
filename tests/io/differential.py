"""Comparison of the compiled tokenizers with the `csv` and `json` modules, on any bytes."""

import csv
import io
import json

import numpy as np

from fastabs_ext.csv_tokens import split_records
from fastabs_ext.json_tokens import Kind, Status, Tokenizer
from fastabs_ext.strings import StringEncoder, gather_spans, parse_decimals

MAX_DEPTH = 8


def to_lines(data):
    """Return what the tokenizers are given: UTF-8 with LF newlines, and a final newline."""
    return data.decode(errors="replace").replace("\r", "\n").replace("\ufeff", "") + "\n"


def read_spans(text, spans):
    """Return the text of `spans`, after checking the string kernels on it."""
    offsets, data, _ = gather_spans(text, np.ascontiguousarray(spans))
    cells = [bytes(text[start:end]) for start, end, *_ in spans.tolist()]
    assert data[: offsets[-1]].tobytes() == b"".join(cells)
    codes, distinct = StringEncoder().encode(offsets, data)
    assert distinct == list(dict.fromkeys(cells)) and [distinct[code] for code in codes] == cells
    for index, cell in enumerate(cells):
        if cell and (values := parse_decimals(offsets[index : index + 2], data, ord("."))) is not None:
            assert values[0].hex() == float(cell).hex()
    return [cell.decode() for cell in cells]


def check_csv(data):
    text = to_lines(data)
    slots = np.array([0, -1, 1], np.int32)
    split_records(text.encode(), text.count("\n"), ord(","), slots, True)
    buffer, spans, records, size, _ = split_records(text.encode(), text.count("\n"), ord(","), slots, False)
    # The csv module keeps blanks after a closing quote, and drops spaces before an unquoted cell.
    rows = csv.reader(io.StringIO(text.encode()[:size].decode(), newline="\n"), skipinitialspace=True)
    rows = [row for row in rows if any(cell.strip(" \t") for cell in row)]
    assert records[records[:, 2] > 0, 2].tolist() == [len(row) for row in rows]
    for column, index in zip(spans, (0, 2), strict=True):
        expected = [row[index].strip(" \t") for row in rows if len(row) == 3]
        assert [cell.strip(" \t") for cell in read_spans(buffer, column)] == expected


def get_depth(value):
    if isinstance(value, tuple):
        return 1 + max((get_depth(member) for _, member in value), default=0)
    return 1 + max(map(get_depth, value), default=0) if isinstance(value, list) else 0


def load_json(text):
    """An object is a tuple of pairs, and a number is its text."""
    return json.loads(text, strict=False, object_pairs_hook=tuple, parse_int=str, parse_float=str, parse_constant=str)


def check_json_lines(data):
    text = to_lines(data)
    Tokenizer(text.encode(), lambda parent, key: (0, True), MAX_DEPTH).read_records()
    for line in text.split("\n"):
        tokenizer = Tokenizer(f"{line}\n".encode(), lambda parent, key: (0, False), MAX_DEPTH)
        tokens, records = tokenizer.read_records()
        try:
            expected = load_json(line)
        except ValueError, RecursionError:
            expected = None
        is_valid = isinstance(expected, tuple) and get_depth(expected) <= MAX_DEPTH
        assert is_valid == (records[:, 1].tolist() == [Status.VALID])
        if is_valid:
            check_tokens(tokenizer, tokens, [value for _, value in expected])


def check_tokens(tokenizer, tokens, values):
    for token, cell, value in zip(tokens, read_spans(tokenizer.text, tokens), values, strict=True):
        if token[2] == Kind.EMPTY:
            assert value in (None, "NaN")
        else:
            assert load_json(f'"{cell}"' if token[2] in (Kind.STRING, Kind.ESCAPED) else cell) == value
        if token[2] == Kind.ARRAY:
            check_tokens(tokenizer, tokenizer.split_arrays(token[None])[1], value)
