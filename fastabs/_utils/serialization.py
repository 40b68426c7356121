"""Archives: `.npz` files without pickle, with named arrays and a JSON header that has the format version."""

import io
import json
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastabs._utils.atomic_files import FilePath, open_atomic
from fastabs._utils.errors import InputError

FORMAT_VERSION = 3
# `write_archive` does not compress, so these limit only a file that another tool has rewritten.
MAX_COMPRESSION_RATIO, MAX_EXTRA_BYTES = 10, 64 << 20
MAX_EMPTY_AXIS_LENGTH = 1 << 24  # The data of an empty array does not bound its other axes.


@dataclass(frozen=True)
class Archive:
    kind: str
    settings: dict[str, Any]
    arrays: dict[str, np.ndarray]
    version: int = FORMAT_VERSION


def write_archive(path: FilePath, kind: str, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    header = json.dumps({"format": FORMAT_VERSION, "kind": kind, "settings": dict(settings)})
    members = {"header": np.frombuffer(header.encode(), np.uint8), **arrays}
    with open_atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in members.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read_archive(path: FilePath) -> Archive:
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                _check_entries(entries := archive.infolist(), os.fstat(file.fileno()).st_size)
                arrays = {entry.filename.removesuffix(".npy"): _read_array(archive, entry) for entry in entries}
            header = json.loads(arrays.pop("header").tobytes())
            version = int(header["format"])
            if version <= FORMAT_VERSION:
                return Archive(header["kind"], header["settings"], arrays, version)
        except _CORRUPTION_ERRORS as error:
            raise InputError(f"{path} is damaged, or is not a file saved by fastabs ({error})") from None
    raise InputError(
        f"{path} has format version {version}, from a newer fastabs; "
        f"this one reads up to version {FORMAT_VERSION}. Upgrade fastabs."
    )


_CORRUPTION_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError, SyntaxError, EOFError, OSError),
    *(KeyError, OverflowError, RuntimeError, TypeError, ValueError),
)


def _check_entries(entries: list[zipfile.ZipInfo], file_size: int) -> None:
    # zipfile cannot bound the output of the other methods.
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        raise ValueError("an array uses a compression method other than deflate")
    limit = MAX_COMPRESSION_RATIO * file_size + MAX_EXTRA_BYTES
    if (size := sum(entry.file_size for entry in entries)) > limit:
        raise ValueError(f"its arrays declare {size:,} bytes, over the limit of {limit:,} for a file of its size")


def _read_array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(entry) as member:  # Reading the full member verifies its CRC before NumPy parses it.
        stream = io.BytesIO(data := member.read(entry.file_size))
    is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0)(
        stream
    )
    size = len(data) - stream.tell()
    if math.prod(shape) * dtype.itemsize != size or max(shape, default=0) > max(size, MAX_EMPTY_AXIS_LENGTH):
        raise ValueError(f"{entry.filename} declares the shape {shape} of {dtype}, but has {size:,} bytes")
    return np.load(io.BytesIO(data), allow_pickle=False)
