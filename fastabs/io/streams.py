"""Files, pipes and archives as streams of uncompressed bytes."""

import hashlib
import io
import os
import shutil
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from fastabs._utils.errors import InputError
from fastabs.io.compression import (
    CorruptStreamError,
    Stream,
    open_decompressed,
    translate_corruption_errors,
)
from fastabs.io.paths import Partition, is_ignored_path, parse_partition
from fastabs.io.provenance import Provenance

ZIP_MAGIC = b"PK\x03\x04"
_MAX_ARCHIVE_DEPTH = 3
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}


class MissingFileError(InputError, FileNotFoundError):
    pass


@dataclass(eq=False)
class Source:
    """A file, or a pipe, which can be read only once."""

    name: str
    path: Path | None = None
    size: int | None = None  # None for a pipe.
    stream: Any = None
    partition: Partition = ()
    was_opened: bool = False

    def open(self) -> Any:
        if self.size is None and self.was_opened:
            raise InputError(f"{self.name} can be read only once, and has been read before")
        self.was_opened = True
        return nullcontext(self.stream) if self.path is None else open(self.path, "rb", buffering=0)


def find_sources(source: Any, partition: Partition = ()) -> list[Source]:
    """Resolve a path, "-" or an open file. The files of a directory are sorted by name."""
    if hasattr(source, "read"):
        stream = getattr(source, "buffer", source)
        if isinstance(stream, io.StringIO):
            stream = io.BytesIO(stream.read().encode())
        return [Source(str(getattr(source, "name", "the stream")), stream=stream)]
    name = os.fspath(source)
    if name == "-":
        return [Source("standard input", stream=sys.stdin.buffer)]
    path = Path(name).absolute()
    if not name or not path.exists():
        raise MissingFileError(f"{name}: there is no such file or directory")
    if not path.is_dir():
        return [Source(name, path, path.stat().st_size if path.is_file() else None, partition=partition)]
    sources = []
    for entry in sorted(os.scandir(name), key=lambda entry: entry.name):
        if not is_ignored_path(entry.name, entry.is_dir()):
            sources += find_sources(entry.path, partition + parse_partition(entry.name if entry.is_dir() else ""))
    if not sources and not partition:
        raise InputError(f"the directory {name} contains no data files")
    return sources


@dataclass
class Member:
    name: str
    stream: Stream
    path: Path | None = None  # The file on disk, if it has exactly these bytes.
    partition: Partition = ()
    seekable_file: Any = None  # Set inside `open_seekable`.

    @cached_property
    def provenance(self) -> Provenance:
        """The file is identified by a digest of its first bytes, which appending to it does not change."""
        digest = hashlib.sha256(self.stream.head + repr(self.partition).encode()).hexdigest()[:20]
        return Provenance(files=(digest,), names=(self.name,))

    @contextmanager
    def open_seekable(self) -> Iterator[Any]:
        """Yield a seekable file. Compressed, archived or piped data is copied to a temporary file."""
        if self.seekable_file is not None:
            self.seekable_file.seek(0)
            yield self.seekable_file
            return
        with tempfile.TemporaryFile() if self.path is None else open(self.path, "rb") as file:
            if self.path is None:
                try:
                    shutil.copyfileobj(self.stream, file, 1 << 20)
                except CorruptStreamError as error:
                    raise InputError(f"{self.name}: {error}") from None
                file.seek(0)
            self.seekable_file = file
            try:
                yield file
            finally:
                self.seekable_file = None


def iter_members(source: Source, advance: Callable[[float], None] | None = None) -> Generator[Member]:
    """Yield the file, or the data files of an archive. Consume each before requesting the next."""
    with source.open() as file:
        path = None if source.size is None else source.path
        yield from _iter_unpacked(source.name, file, source.partition, 0, advance, path)


def _iter_unpacked(
    name: str,
    file: Any,
    partition: Partition,
    depth: int,
    advance: Callable[[float], None] | None = None,
    path: Path | None = None,
) -> Iterator[Member]:
    try:
        raw = Stream(file, advance)
        stream = open_decompressed(raw)
        member = Member(name, stream, path if stream is raw else None, partition)
        if stream.head.startswith(ZIP_MAGIC):
            yield from _iter_zip_members(member, depth)
        elif stream.head[257:263] in (b"ustar\0", b"ustar "):
            yield from _iter_archive_members(member, _iter_tar_files(member), depth)
        else:
            yield member
    except CorruptStreamError as error:
        raise InputError(f"{name}: {error}") from None


def _iter_archive_members(archive: Member, files: Iterator[tuple[str, Any]], depth: int) -> Iterator[Member]:
    if depth == _MAX_ARCHIVE_DEPTH:
        raise InputError(f"{archive.name}: archives are nested more than {_MAX_ARCHIVE_DEPTH} deep")
    has_members = False
    for name, file in files:
        has_members, partition = True, archive.partition + parse_partition(*PurePath(name).parent.parts)
        yield from _iter_unpacked(f"{archive.name}: {name}", file, partition, depth + 1)
    if not has_members:
        raise InputError(f"{archive.name} contains no data files")


def _iter_zip_members(member: Member, depth: int) -> Iterator[Member]:
    with member.open_seekable() as file:
        with translate_corruption_errors():
            archive = zipfile.ZipFile(file)
        if min((entry.header_offset for entry in archive.infolist()), default=0):
            raise InputError(f"{member.name} is a concatenation of several zip archives: pass each separately")
        if _WORKBOOK_PARTS.intersection(archive.namelist()):
            yield member
        else:
            yield from _iter_archive_members(member, _iter_zip_files(member.name, archive), depth)


def _iter_zip_files(name: str, archive: zipfile.ZipFile) -> Iterator[tuple[str, Any]]:
    for entry in sorted(archive.infolist(), key=lambda entry: entry.filename):
        if not entry.is_dir() and not is_ignored_path(entry.filename):
            try:
                with translate_corruption_errors():
                    file = archive.open(entry)
            except RuntimeError as error:  # Encryption, or an unsupported compression method.
                raise InputError(f"{name}: {entry.filename} cannot be extracted: {error}") from None
            yield entry.filename, file


def _iter_tar_files(member: Member) -> Iterator[tuple[str, Any]]:
    """Unlike tarfile, raise on truncation or a corrupt header, and continue after an end-of-archive block."""
    has_end_marker = False

    class Header(tarfile.TarInfo):
        @classmethod
        def fromtarfile(cls, archive: Any) -> Any:
            nonlocal has_end_marker
            start = archive.fileobj.tell()
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                if type(error).__name__ == "EOFHeaderError":  # A block of zeros.
                    has_end_marker = True
                elif archive.fileobj.tell() >= start + tarfile.BLOCKSIZE:
                    raise CorruptStreamError(error) from None
                elif not has_end_marker or type(error).__name__ != "EmptyHeaderError":
                    raise EOFError from None
                raise
            has_end_marker = False
            return header

    tar_options: dict[str, Any] = {"bufsize": 1 << 16, "ignore_zeros": True, "tarinfo": Header}
    with translate_corruption_errors(), tarfile.open(fileobj=member.stream, mode="r|", **tar_options) as archive:
        for entry in archive:
            if not entry.isdir() and not is_ignored_path(entry.name):
                if not entry.isfile():
                    raise InputError(f"{member.name}: {entry.name} is a link or a device, not a file")
                yield entry.name, archive.extractfile(entry)
