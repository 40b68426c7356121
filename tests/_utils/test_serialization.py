import io
import json
import tracemalloc
import zipfile

import numpy as np
import pytest

from fastabs import InputError
from fastabs._utils.serialization import read_archive, write_archive


@pytest.fixture
def path(tmp_path):
    write_archive(tmp_path / "saved.npz", "LGA", {}, {"weights": np.arange(3.0), "empty": np.empty((0, 5000))})
    return tmp_path / "saved.npz"


def append_array(path, shape, data, dtype="<f8", compression=zipfile.ZIP_DEFLATED, declared_size=None):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(path, "a", compression, compresslevel=1) as archive:
        archive.writestr("extra.npy", header.getvalue() + data)
        if declared_size is not None:
            archive.getinfo("extra.npy").file_size = declared_size


def assert_rejected_in_bounded_memory(path, message):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read_archive(path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("shape", "size", "dtype"),
    [((10**15,), 8, "<f8"), ((10**12, 0), 0, "<f8"), ((10**12,), 0, "<U0"), ((1,), 16, "<f8")],
)
def test_read_archive_rejects_shape_without_data(path, shape, size, dtype):
    append_array(path, shape, bytes(size), dtype)
    assert_rejected_in_bounded_memory(path, "extra.npy declares the shape")


@pytest.mark.parametrize(("declared_size", "message"), [(None, "over the limit of"), (5000, "CRC")])
def test_read_archive_rejects_highly_compressed_array(path, declared_size, message):
    append_array(path, (10**7,), bytes(8 * 10**7), declared_size=declared_size)
    assert_rejected_in_bounded_memory(path, message)


def test_read_archive_rejects_unbounded_compression_method(path):
    append_array(path, (1,), bytes(8), compression=zipfile.ZIP_BZIP2)
    assert_rejected_in_bounded_memory(path, "other than deflate")


@pytest.mark.parametrize("header", ["[" * 10**6, json.dumps({"format": float("inf")}), "[]"], ids=len)
def test_read_archive_rejects_invalid_header(path, header):
    np.savez(path, header=np.frombuffer(header.encode(), np.uint8))
    with pytest.raises(InputError, match="damaged"):
        read_archive(path)


def test_read_archive_opens_recompressed_file(path):
    with np.load(path) as archive:
        arrays = dict(archive)
    np.savez_compressed(path, **arrays)
    assert read_archive(path).arrays["weights"].tolist() == [0, 1, 2]
