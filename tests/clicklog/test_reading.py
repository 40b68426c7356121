import bz2
import gzip
import io
import lzma
import os
import subprocess
import sys
import tarfile
import threading
import zipfile
import zlib
from compression import zstd

import pytest

from fastabs import InputError, SkippedLinesWarning, read_clicks, scan_clicks
from fastabs.clicklog.formats.webscope import line_blocks


def make_tar(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def make_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def split_in_half(text):
    middle = text.index(b"\n", len(text) // 2) + 1
    return text[:middle], text[middle:]


COMPRESSORS = {
    "xz padded": lambda text: bytes(8).join(map(lzma.compress, split_in_half(text))),
    "bzip2 streams": lambda text: b"".join(map(bz2.compress, split_in_half(text))),
    "two tgz": lambda text: b"".join(make_tar({"day": half}, "w:gz") for half in split_in_half(text)),
    "checkpoints": lambda text: make_tar({"./day": text, "./.ipynb_checkpoints/day-checkpoint": text}),
    "zip": lambda text: make_zip({"day": text, "__MACOSX/._day": b"x", "LICENSE": b"x"}),
    "gzip": gzip.compress,
    "gzip members": lambda text: gzip.compress(text[:1001]) + gzip.compress(b"") + gzip.compress(text[1001:]),
    "gzip padded": lambda text: gzip.compress(text) + bytes(100_000),
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": zstd.compress,
    "zstd frames": lambda text: b"".join(map(zstd.compress, split_in_half(text))),
    "tar": lambda text: make_tar({"day": text}),
    "tgz": lambda text: make_tar({"R6/README.txt": text[:99], "R6/day.gz": gzip.compress(text)}, "w:gz"),
    "plain": bytes,
}


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_compression_is_detected_from_content(compression, days, tmp_path, monkeypatch):
    monkeypatch.setattr(line_blocks, "BLOCK_BYTES", 3000)
    path = tmp_path / "misnamed.xz"
    path.write_bytes(COMPRESSORS[compression](days[0].read_bytes()))
    assert read_clicks(path) == read_clicks(io.BytesIO(path.read_bytes())) == read_clicks(days[0])


def test_named_pipe_can_be_scanned_twice(days, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[gzip.compress(days[0].read_bytes())])
    writer.start()
    scan = scan_clicks(pipe)
    assert scan.collect() == scan.collect() == read_clicks(days[0])
    writer.join()


def test_directory_is_read_in_name_order(days, tmp_path):
    for path in days:
        (tmp_path / path.name).write_bytes(path.read_bytes())
    for name in ("README", ".DS_Store", "_SUCCESS"):
        (tmp_path / name).write_text("not a log")
    assert read_clicks(tmp_path) == read_clicks(io.BytesIO(b"".join(path.read_bytes() for path in days)))
    (tmp_path / "stray.txt").write_text("not a log")
    with pytest.raises(InputError, match=r"stray\.txt, line 1"):
        read_clicks(tmp_path)


def test_truncated_gzip_reports_line_and_keeps_earlier_lines(days, tmp_path):
    path = tmp_path / "short.gz"
    path.write_bytes(gzip.compress(days[0].read_bytes())[:4000])
    line_count = zlib.decompressobj(31).decompress(path.read_bytes()).count(b"\n")
    with pytest.raises(InputError, match=rf"short\.gz, line {line_count + 1}: .*truncated"):
        read_clicks(path)
    with pytest.warns(SkippedLinesWarning):
        assert len(read_clicks(path, on_error="skip")) == line_count


@pytest.mark.parametrize("compression", ["gzip", "bzip2", "xz", "zstd", "tar", "tgz", "zip"])
def test_truncation_at_any_offset_raises(compression, days, tmp_path):
    data, path = COMPRESSORS[compression](days[0].read_bytes()), tmp_path / "short"
    end = len(data.rstrip(b"\0")) if compression == "tar" else len(data)
    for size in (5, 30, 512, 700, end // 2, end - 9, end - 1):
        path.write_bytes(data[:size])
        with pytest.raises(InputError, match="short"):
            read_clicks(path)


def test_tar_truncated_between_members_raises(days):
    text = days[0].read_bytes()
    first = 512 + -(-len(text) // 512) * 512
    with pytest.raises(InputError, match="truncated"):
        read_clicks(io.BytesIO(make_tar({"a": text, "b": text})[:first]))


@pytest.mark.parametrize("compression", ["gzip", "tgz"])
def test_checksum_mismatch_is_never_skipped(compression, days):
    data = bytearray(COMPRESSORS[compression](days[0].read_bytes()))
    data[-6] ^= 1
    with pytest.raises(InputError, match="corrupt"):
        read_clicks(io.BytesIO(data), on_error="skip")


def test_corrupt_later_stream_or_header_raises(days):
    first, second = split_in_half(days[0].read_bytes())
    archive = bytearray(make_tar({"a": first, "b": second}))
    archive[512 + -(-len(first) // 512) * 512 + 150] ^= 1
    compressors = (bz2.compress, lzma.compress, gzip.compress, zstd.compress)
    corrupt_streams = [compress(first) + b"?" + compress(second)[1:] for compress in compressors]
    for data in (archive, *corrupt_streams):
        with pytest.raises(InputError, match="corrupt"):
            read_clicks(io.BytesIO(data), on_error="skip")


@pytest.mark.parametrize("name", ["license_page.csv", "_day.csv", "readme_clicks.csv"])
def test_data_file_with_auxiliary_prefix_is_read(name, tmp_path):
    (tmp_path / "day.csv").write_text("a,r\n1,0\n")
    (tmp_path / name).write_text("a,r\n2,1\n")
    assert read_clicks(tmp_path, action="a", reward="r").action_ids.tolist() == [1, 2]


@pytest.mark.parametrize("copy_name", ["day.txt.gz", "day (1).txt", "old/day.txt"])
def test_duplicate_file_is_rejected(copy_name, days, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "other").write_bytes(days[1].read_bytes())
    (tmp_path / "day.txt").write_bytes(text := days[0].read_bytes())
    (tmp_path / copy_name).write_bytes(gzip.compress(text) if copy_name.endswith("gz") else text)
    with pytest.raises(InputError, match="would count twice"):
        read_clicks(tmp_path)


def test_tar_parse_error_reports_member_name(days):
    with pytest.raises(InputError, match="second, line 301"):
        read_clicks(io.BytesIO(make_tar({"first": days[0].read_bytes(), "second": days[1].read_bytes() + b"x\n"})))


def test_unreadable_sources_are_rejected(days, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "nothing").touch()
    cases = [
        (tmp_path / "absent", "no such file"),
        (tmp_path / "empty", "contains no data files"),
        ([days[0], tmp_path / "nothing"], "nothing holds no events"),
        (io.BytesIO(days[0].read_text().encode("utf-16")), "not UTF-8"),
        ([], "is empty"),
        (3, "not int"),
    ]
    for source, message in cases:
        with pytest.raises(InputError, match=message):
            read_clicks(source)


def test_failed_pipe_cannot_be_reread(days):
    scan = scan_clicks(io.BytesIO(b"x\n" + days[0].read_bytes() * 20))
    with pytest.raises(InputError, match="line 1"):
        scan.collect()
    with pytest.raises(InputError, match="only once"):
        scan.collect()


def test_closing_scan_stops_prefetch_thread(days, tmp_path, small_pieces):
    (path := tmp_path / "day.gz").write_bytes(gzip.compress(days[0].read_bytes() * 100, 1))
    thread_count = threading.active_count()
    chunks = iter(scan_clicks(path))
    next(chunks)
    assert threading.active_count() == thread_count + 1
    chunks.close()
    assert threading.active_count() == thread_count


def test_webscope_text_imports_neither_arrow_nor_numba(days):
    script = "import sys, fastabs; fastabs.read_clicks('-'); print({'pyarrow', 'numba'} & set(sys.modules))"
    process = subprocess.run([sys.executable, "-c", script], input=days[0].read_bytes(), capture_output=True)
    assert process.stdout == b"set()\n", process.stderr
