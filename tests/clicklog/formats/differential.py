"""Differential test of the compiled parser against the reference, for the property tests and the fuzzer."""

import re

from fastabs.clicklog.formats.webscope.reader import drain_chunk
from fastabs_ext.webscope import PADDING, LineError, Parser
from tests.naive import webscope as naive

R6B = b"""1317513300 id-560001 0 |user 1 9 11 136 13 |id-560001 |id-560002 |id-560003
1317513300 id-560003 1 |user 1 |id-560001 |id-560002 |id-560003
1317513301 id-560004 0 |user 1 64 65 1000 |id-560004 |id-560002
1317513302 id-560002 0 |user 1 7 |id-560003 |id-560002 |id-560001
"""
R6A = b"""1241160900 109001 0 |user 2:0.1 3:0.900000 1:1.000000 |109001 2:0.3 3:0.7 1:1.0 |109002 7:1.000000
1241160900 109002 1 |user 2:2.5e-1 3:0.75 1:1 |109002 7:1.000000 |109001 2:0.3 3:0.7 1:1.0
1241160901 109003 0 |user 4:0.12345678901234567 1:1.0 |109003 2:-1 1:1 |109001 3:0.70 2:0.3 1:1
"""


def assert_matches_reference(text, skip, lines_per_block=1, max_events=1000, max_features=4096, max_pool_size=10_000):
    """Each block is a separate allocation, so that AddressSanitizer detects any read past the padding."""
    events, bad_lines = naive.parse_text(text, max_features, max_pool_size)
    limits = {"max_events": max_events, "max_features": max_features, "max_pool_size": max_pool_size}
    parser = Parser(skip=skip, max_actions=10**6, max_cells=10**7, **limits)
    *lines, tail = re.split(rb"(?<=[\r\n])", text)
    blocks = [
        (b"".join(lines[start : start + lines_per_block]), False) for start in range(0, len(lines), lines_per_block)
    ]
    chunks = []
    try:
        for block, unterminated in [*blocks, (tail + b"\n", True)]:
            start = 0
            while (start := parser.feed(block + b"7" * PADDING, start, len(block), unterminated)) < len(block):
                chunks.append(drain_chunk(parser))
    except LineError as error:
        _, line, offset = error.args
        assert not skip and bad_lines[:1] == [parser.line_count + 1] and 0 <= offset <= len(line)
        return
    chunks.append(drain_chunk(parser))
    assert sum(chunk.skipped for chunk in chunks) == len(bad_lines)
    assert [row for chunk in chunks for row in naive.get_log_rows(chunk)] == naive.get_event_rows(events)
    assert {id for chunk in chunks for id in chunk.action_ids} == {id for event in events for id in event.pool}
