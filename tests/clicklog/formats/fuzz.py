"""Coverage-guided fuzzing of the readers. `make fuzz` builds it, and runs it as `fuzz.py TARGET CORPUS [FLAGS]`.

The first byte of an input chooses the reader's settings.
"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["fastabs.io", "fastabs.clicklog.formats"]):
    import fastabs.clicklog.formats.table.events
    import fastabs.clicklog.formats.vowpal_wabbit.reader
    import fastabs.io.csv_reader
    import fastabs.io.json_lines  # noqa: F401

import fastabs_ext.webscope
from tests.clicklog.formats import reader_properties as properties
from tests.clicklog.formats.differential import R6A, R6B, assert_matches_reference
from tests.io.differential import check_csv, check_json_lines


def check_webscope(data, settings):
    skip, large_blocks, small_chunks, low_limits = (bool(settings >> bit & 1) for bit in range(4))
    limits = {"max_features": 70, "max_pool_size": 3} if low_limits else {}
    assert_matches_reference(data, skip, 1000 if large_blocks else 1, 2 if small_chunks else 1000, **limits)


def check_tokenizer(data, settings):
    (check_json_lines if settings & 1 else check_csv)(data)


# For each target: its check, its samples, and its number of settings.
TARGETS = {
    "webscope": (check_webscope, [R6A, R6B, b"\xef\xbb\xbf" + R6B.replace(b"\n", b" \r\n")], 16),
    "tokenizers": (check_tokenizer, properties.TABLE_SAMPLES, 2),
    "tables": (properties.check_table, properties.TABLE_SAMPLES, 8),
    "vowpal_wabbit": (properties.check_vowpal_wabbit, properties.VOWPAL_WABBIT_SAMPLES, 4),
}

if __name__ == "__main__":
    check, samples, settings_count = TARGETS[sys.argv.pop(1)]
    if check in (check_webscope, check_tokenizer):
        assert ".fuzz" in Path(fastabs_ext.webscope.__file__).parts, "this is not the instrumented parser"
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for index, sample in enumerate(samples):
        for settings in range(settings_count):
            (corpus / f"sample-{index}-{settings}").write_bytes(bytes([settings]) + sample)
    atheris.Setup(sys.argv, lambda data: check(data[1:], data[0]) if data else None)
    atheris.Fuzz()
