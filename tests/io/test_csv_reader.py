import csv
import gzip
import io
import struct
from compression import zstd

import pytest

from fastabs import InputError, read_clicks
from fastabs.clicklog.feature_names import Feature
from fastabs.clicklog.users import scan_users
from fastabs.io import csv_reader, text_blocks

ROLES = {"action": "a", "reward": "r"}


def test_long_and_multiline_cells_span_blocks(monkeypatch):
    monkeypatch.setattr(text_blocks, "TEXT_BYTES", 5000)
    notes = ["ok", "line\n" * 3000, "x" * 200_000, 'a 5" disk', "ok"]
    csv.writer(file := io.StringIO()).writerows(
        [["a", "r", "note"], *([index, 0, note] for index, note in enumerate(notes))]
    )
    assert read_clicks(io.StringIO(file.getvalue()), **ROLES).actions.tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(InputError, match="line 3007: the column 'r'"):
        read_clicks(io.StringIO(file.getvalue() + "5,?,ok\n"), **ROLES)


def test_unclosed_quote_stops_at_record_limit(monkeypatch):
    monkeypatch.setattr(text_blocks, "TEXT_BYTES", 1000)
    monkeypatch.setattr(csv_reader, "MAX_RECORD_BYTES", 5000)
    stream = io.BytesIO(b'a,r\n1,"0\n' + b"1,0\n" * 500_000)
    with pytest.raises(InputError, match="line 2: a quotation mark is not closed within the limit of 5,000 bytes"):
        read_clicks(stream, **ROLES)
    assert stream.tell() < 500_000


@pytest.mark.parametrize("line", [b"\n", b" \n", b",\n"])
def test_millions_of_empty_lines_are_dropped(line):
    data = gzip.compress(b"a,r\n" + line * 2_000_000 + b"7,1\n", 1)
    assert read_clicks(io.BytesIO(data), **ROLES).actions.tolist() == [7]


def test_zstd_skippable_frames_are_ignored():
    frame = struct.pack("<II", 0x184D2A5A, 3) + b"abc"
    data = frame + zstd.compress(b"a,r\n1,0\n") + frame + zstd.compress(b"2,1\n")
    assert read_clicks(io.BytesIO(data), **ROLES).actions.tolist() == [1, 2]


@pytest.mark.parametrize("text", ["2,0,2,20\n3,1,3,21\n", "tea;1;0.5\nmilk;0;0.25\n"])
def test_table_without_header_is_reported(text):
    with pytest.raises(InputError, match="needs a header row"):
        read_clicks(io.StringIO(text))


def test_only_quoted_cells_lose_formula_escape():
    text = 'a,r\n"\'=1",0\n"\'\'-2",0\n\'+3,0\n"\'tis",0\n'
    assert read_clicks(io.StringIO(text), **ROLES).actions.tolist() == ["=1", "'-2", "'+3", "'tis"]


def test_users_table_distinguishes_sparse_features_by_case():
    features = (Feature("id=aB", "sparse"), Feature("id=Ab", "sparse"))
    for text, expected in [("id=Ab,id=aB\n1,2\n", [[2, 1]]), ("id=Ab\n3\n", [[0, 3]])]:
        (users,) = scan_users(io.StringIO(text), features)
        assert users.context_matrix.to_dense().tolist() == expected


def test_total_row_is_not_a_user():
    with pytest.raises(InputError, match=r"line 4: .*seems to be a total"):
        list(scan_users(io.StringIO("name,age\nAda,30\nBo,40\nTotal,70\n"), (Feature("age"),)))
    (users,) = scan_users(io.StringIO("brand\nShell\nTotal\n"), (Feature("brand", "category", "Total"),))
    assert users.context_matrix.to_dense().tolist() == [[0], [1]]
