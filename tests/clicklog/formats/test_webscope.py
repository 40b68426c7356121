import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastabs import InputError, SkippedLinesWarning, read_clicks
from fastabs.clicklog.formats.webscope import line_blocks
from fastabs_ext.webscope import PADDING, LineError, Parser
from tests.clicklog.formats.differential import R6A, R6B, assert_matches_reference
from tests.naive import webscope as naive

VALID_LINE = b"1317513300 id-560001 0 |user 1 9 |id-560001 |id-560002 |id-560003\n"
LIMITS = {"max_features": 4096, "max_pool_size": 10, "max_actions": 10, "max_events": 10, "max_cells": 5000}


class SplitStream(io.RawIOBase):
    """A stream whose reads never cross `offset`."""

    def __init__(self, text, offset):
        self.segments = [segment for segment in (text[:offset], text[offset:]) if segment]

    def readinto(self, buffer):
        segment = self.segments.pop(0) if self.segments else b""
        count = min(len(segment), len(buffer))
        buffer[:count] = segment[:count]
        if segment[count:]:
            self.segments.insert(0, segment[count:])
        return count


def read_bytes(text, **options):
    return read_clicks(io.BytesIO(text), **options)


def test_read_clicks_parses_r6b():
    log = read_bytes(R6B)
    assert log.actions.tolist() == [560001, 560003, 560004, 560002]
    assert log.rewards.tolist() == [0, 1, 0, 0]
    assert log.timestamps.tolist() == [1317513300, 1317513300, 1317513301, 1317513302]
    assert np.flatnonzero(log.contexts()[0]).tolist() == [0, 8, 10, 12, 135]
    assert log.contexts().shape == (4, 1000)
    assert log.pool(2).tolist() == [560002, 560004]
    assert log.pool_index.tolist() == [0, 0, 1, 0]


def test_read_clicks_keeps_r6a_article_with_nonstandard_features():
    log = read_bytes(R6A)
    assert log.contexts()[1].tolist() == [1, 0.25, 0.75, 0]
    assert log.action_ids.tolist() == [109001, 109002, 109003]
    assert log.action_features.to_dense()[:2].tolist() == [[1, 0.3, 0.7, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 1]]


@pytest.mark.parametrize("clean", [R6B, R6A])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_read_clicks_handles_read_boundary_at_every_byte(clean, line_end, monkeypatch):
    monkeypatch.setattr(line_blocks, "BLOCK_BYTES", 2048)
    # The spaces fill the prefix that format detection reads.
    text = b" " * 512 + line_end + clean.replace(b"\n", line_end).rstrip()
    expected = naive.get_event_rows(naive.parse_text(clean)[0])
    for offset in range(512, len(text)):
        assert naive.get_log_rows(read_clicks(SplitStream(text, offset))) == expected
        with pytest.raises(InputError, match=f"line {len(expected) + 2}:"):
            read_clicks(SplitStream(text + line_end + b"x", offset))


WHITESPACE_VARIANTS = {
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "cr": lambda text: text.replace(b"\n", b"\r"),
    "byte order mark": lambda text: b"\xef\xbb\xbf" + text,
    "doubled spaces": lambda text: text.replace(b" ", b"  "),
    "tabs": lambda text: text.replace(b" ", b"\t"),
    "trailing spaces": lambda text: text.replace(b"\n", b" \t\n"),
    "indented": lambda text: b" " + text.replace(b"\n", b"\n "),
    "blank lines": lambda text: b"\n" + text.replace(b"\n", b"\n\n  \n"),
    "no final newline": bytes.rstrip,
}


@pytest.mark.parametrize("clean", [R6B, R6A])
@pytest.mark.parametrize("change", WHITESPACE_VARIANTS)
def test_read_clicks_ignores_whitespace_variants(clean, change):
    assert read_bytes(WHITESPACE_VARIANTS[change](clean)) == read_bytes(clean)


BAD_LINES = [
    (b"1317513300 id-560001", "truncated"),
    (b"1317513300 id-560001 0 |us", "truncated"),
    (b"1317513300 id-560001 0 |user 1 9", "truncated"),
    (b"1317513300 id-560001 0 |user 1 |id-560001 |id-", "truncated"),
    (b"1317513300 id-560001 0 |user 1 |id-560001 |id-5600", "truncated"),
    (VALID_LINE.replace(b" 0 ", b" 2 "), "must be 0 or 1, not '2'"),
    (VALID_LINE.replace(b" 0 ", b" 0.5 "), "must be 0 or 1"),
    (VALID_LINE.replace(b"1317513300", b"9223372036854775808"), "too large"),
    (VALID_LINE.replace(b"560003", b"18446744073710111619"), "too large"),  # 2⁶⁴ + 560003
    (VALID_LINE.replace(b" 9 ", b" 4097 "), "limit is 4,096"),
    (VALID_LINE.replace(b" 9 ", b" 0 "), "is 0 or too large"),
    (VALID_LINE.replace(b" 9 ", b" 9x "), "found '9x'"),
    (VALID_LINE.replace(b" 9 ", b" 9:0.5 "), "expected a feature's number"),
    (VALID_LINE.replace(b" id-560001", b" id-560009"), "'id-560009', is missing from its pool"),
    (VALID_LINE.replace(b"560003", b"560002"), "listed twice"),
    (VALID_LINE[:50] + VALID_LINE, "expected '|'"),
    (b"time,item,click", "action="),
]


@pytest.mark.parametrize(("line", "message"), BAD_LINES)
def test_read_clicks_reports_or_skips_invalid_line(line, message, tmp_path):
    path = tmp_path / "day.txt"
    path.write_bytes(VALID_LINE + b"\n" + line.rstrip() + b"\n" + VALID_LINE)
    with pytest.raises(InputError, match=r"day\.txt, line 3: ") as error_info:
        read_clicks(path)
    assert message in str(error_info.value)
    with pytest.warns(SkippedLinesWarning, match="skipped 1 bad line of"):
        log = read_clicks(path, on_error="skip")
    assert log == read_bytes(VALID_LINE * 2) and log.skipped == 1


@pytest.mark.parametrize("clean", [VALID_LINE, R6A.splitlines(keepends=True)[0]])
def test_read_clicks_rejects_truncation_that_loses_data(clean):
    expected = read_bytes(clean * 2)
    for offset in range(1, len(clean)):
        try:
            log = read_bytes(clean + clean[:offset])
        except InputError as error:
            assert "line 2" in str(error)
        else:
            assert log == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"2:2.5e-1", b"2:nan", "number:value"),
        (b"2:2.5e-1", b"2:1e999", "too large"),
        (b"2:2.5e-1", b"3:0.1", "listed twice"),
        (b"1:1 |109002 7:1.000000", b"1:1 |109002 7:0.5", "differ from those on earlier lines"),
    ],
)
def test_read_clicks_rejects_invalid_feature_values(old, new, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read_bytes(R6A.replace(old, new))


@pytest.mark.parametrize("text", [b"", b"\n \n", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_read_clicks_rejects_empty_input(text, on_error):
    with pytest.raises(InputError, match="no events"):
        read_bytes(text, on_error=on_error)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_read_clicks_rejects_unbounded_line_early(on_error):
    class InfiniteStream(io.RawIOBase):
        bytes_read = 0

        def readinto(self, buffer):
            buffer[:] = b"1" * len(buffer)
            self.bytes_read += len(buffer)
            return len(buffer)

    stream = InfiniteStream()
    with pytest.raises(InputError, match="line 1: the line exceeds the limit of 1,048,576 bytes"):
        read_clicks(stream, on_error=on_error)
    assert stream.bytes_read < 3 << 20


def test_read_clicks_enforces_pool_size_limit():
    def make_line(size):
        return b"1 id-0 0 |user 1" + b"".join(b" |id-%d" % id for id in range(size))

    assert len(read_bytes(make_line(10_000)).pool(0)) == 10_000
    with pytest.raises(InputError, match="limit of 10,000 articles"):
        read_bytes(make_line(10_001))


def test_parser_enforces_action_limit():
    text = b"".join(b"1 %d 0 |user |%d\n" % (id, id) for id in range(11))
    with pytest.raises(LineError, match="actions"):
        Parser(skip=False, **LIMITS).feed(text + bytes(PADDING), 0, len(text))


def test_parser_rejects_out_of_bounds_access():
    padded = VALID_LINE + bytes(PADDING)
    for data, start, stop in [
        (VALID_LINE, 0, len(VALID_LINE)),
        (padded, 0, len(VALID_LINE) - 1),
        (padded, -1, len(VALID_LINE)),
    ]:
        with pytest.raises(ValueError, match="line end and padding"):
            Parser(skip=False, **LIMITS).feed(data, start, stop)
    with pytest.raises(IndexError):
        Parser(skip=False, **LIMITS).get_articles(np.array([-1], np.int32))


@st.composite
def draw_r6b_line(draw):
    pool = draw(st.lists(st.integers(560001, 560006), min_size=1, unique=True))
    user = draw(st.lists(st.integers(1, 140) | st.integers(1, 4096), max_size=60))
    prefix = f"{draw(st.integers(0, 2**63 - 1))} id-{draw(st.sampled_from(pool))} {draw(st.integers(0, 1))} |user"
    return " ".join([prefix, *map(str, user), *(f"|id-{id}" for id in pool)]).encode()


@given(st.lists(draw_r6b_line(), min_size=1, max_size=12), st.integers(1, 5))
def test_parser_matches_reference_on_random_r6b_lines(lines, max_events):
    text = b"\n".join(lines) + b"\n"
    assert not naive.parse_text(text)[1]
    assert_matches_reference(text, skip=False, max_events=max_events)


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(["{!r}", "{:.6f}", "{:.14f}", "{:E}"]))
def test_parser_rounds_floats_like_python(value, template):
    text = template.format(value / 2)
    assert read_bytes(f"1 2 0 |user 1:{text} |2 1:1\n".encode()).contexts()[0, 0] == float(text)


FRAGMENTS = [
    b"",
    b" ",
    b"\t",
    b"\n",
    b"\r",
    b"|",
    b":",
    b".",
    b"-",
    b"e",
    b"0",
    b"7",
    b"id-",
    b"\0",
    b"\xff",
    b"9" * 19,
]
EDITS = st.lists(st.tuples(st.integers(0, 600), st.integers(0, 12), st.sampled_from(FRAGMENTS)), max_size=4)


@settings(max_examples=600)
@given(st.sampled_from([R6B, R6A]), EDITS, st.booleans(), st.sampled_from([1, 100]))
def test_parser_matches_reference_on_corrupt_text(clean, edits, skip, lines_per_block):
    text = bytearray(clean * 2)
    for start, size, segment in edits:
        text[start : start + size] = segment
    assert_matches_reference(bytes(text), skip, lines_per_block)


@pytest.mark.parametrize("seed", range(20))
def test_parser_matches_reference_on_shuffled_pools(seed):
    """The fast path looks known articles up by text, and must still reject duplicates and oversized pools."""
    rng, lines = np.random.default_rng(seed), []
    ids = [*range(560_001, 560_009), 7, 70, 1_234_567, 123_456_789]
    for _ in range(150):
        pool = rng.choice(ids[: rng.choice([8, 12])], rng.integers(1, 9), replace=rng.random() < 0.1)
        templates = rng.choice(["|id-%d ", "|%d ", "|id-%d  ", "|id-0%d ", "|id-%d\t"], len(pool), p=[0.8, *[0.05] * 4])
        entries = "".join(template % id for template, id in zip(templates, pool, strict=True))
        lines.append(f"1317513300 id-{rng.choice(pool)} 0 |user 1 {entries}".strip().replace("|id-", "|", seed % 2 * 9))
    assert_matches_reference(
        "\n".join([*lines, ""]).encode(), skip=True, lines_per_block=7, max_events=40, max_pool_size=7
    )
