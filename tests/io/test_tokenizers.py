import json
import random

import numpy as np
import pyarrow as pa
import pytest

from fastabs.io.arrow_arrays import get_string_buffers
from fastabs_ext.strings import parse_decimals
from tests.io.differential import check_csv, check_json_lines

CSV_FRAGMENTS = [*',,,,""\n\n \t.-', "a", "é", "12", "0.25", "-987654.321", "x" * 15, "y" * 70, '"a,b"', '""', "\0"]
JSON_FRAGMENTS = [*'{}[]",: \t\\-.e0', "\\u12", "\\n", "true", "nul", "NaN", "-Infinity", "1e+5", "\n", "\0"]
JSON_SCALARS = [None, True, False, 0, -7, 2**70, 1.5, -1e-9, float("nan"), "", "a", 'q"\\', "é\ud83d", "x" * 40]


def make_json_value(rng, depth):
    if rng.random() < 0.1 + 0.1 * depth:
        return rng.choice(JSON_SCALARS)
    members = [make_json_value(rng, depth + 1) for _ in range(rng.choice([0, 1, 1, 2, 3]))]
    return members if rng.random() < 0.5 and depth else {rng.choice("abcé\n"): member for member in members}


@pytest.mark.parametrize("seed", range(2))
def test_split_records_matches_csv_module(seed):
    rng = random.Random(seed)
    for _ in range(500):
        check_csv("".join(rng.choices(CSV_FRAGMENTS, k=rng.randrange(80))).encode())


@pytest.mark.parametrize("seed", range(2))
def test_json_tokenizer_matches_json_module(seed):
    rng = random.Random(seed)
    for _ in range(500):
        check_json_lines((line := json.dumps(make_json_value(rng, 0))).encode())
        index = rng.randrange(len(line))
        check_json_lines((line[:index] + rng.choice(JSON_FRAGMENTS) + line[index + rng.randrange(3) :]).encode())


@pytest.mark.parametrize("mark", ".,")
def test_parse_decimals_rounds_like_float(mark):
    rng, texts = random.Random(0), ["9007199254740993", "-0", "5.", ".5"]
    for _ in range(5000):
        digits = "".join(rng.choices("0123456789", k=rng.randint(1, 15)))
        index = rng.randint(0, len(digits))
        texts.append(rng.choice(["", "-"]) + digits[:index] + rng.choice(["", "."]) + digits[index:])
    cells = pa.array([text.replace(".", mark) for text in texts])
    assert parse_decimals(*get_string_buffers(cells), ord(mark)).tobytes() == np.array(texts, float).tobytes()


@pytest.mark.parametrize("text", ["-", ".", "-.", "1.2.3", "1,5", "1e5", "1:", "/1", "é", "12345678x", "1" * 17])
def test_parse_decimals_rejects_other_text(text):
    assert parse_decimals(*get_string_buffers(pa.array(["1", text])), ord(".")) is None
