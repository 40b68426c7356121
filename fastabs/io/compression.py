"""Binary streams with a buffered prefix, decompressed according to their magic number."""

import bz2
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from functools import partial
from typing import Any

from isal import igzip_lib

from fastabs._utils.errors import InputError

HEAD_BYTES = 1 << 16
_INPUT_BYTES = 1 << 18
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b": partial(igzip_lib.IgzipDecompressor, flag=igzip_lib.DECOMP_GZIP),
    rb"BZh[1-9]": bz2.BZ2Decompressor,
    rb"\xfd7zXZ": lzma.LZMADecompressor,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.ZstdDecompressor,  # A data frame or a skippable frame.
}
_CORRUPTION_ERRORS: Any = (  # The stub of isal declares IsalError as an instance.
    EOFError,
    OSError,
    igzip_lib.IsalError,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    tarfile.TarError,
    zipfile.BadZipFile,
)


class CorruptStreamError(Exception):
    """Compressed or archived data is corrupt. The caller adds the file name and line number."""

    def __init__(self, error: Exception) -> None:
        # Corrupt tar headers are reported as HeaderError, so a ReadError is a premature end of data.
        self.truncated = isinstance(error, EOFError | tarfile.ReadError)
        reason = "is truncated" if self.truncated else f"is corrupt ({error})"
        super().__init__(f"the compressed or archived data {reason}")


class Stream(io.RawIOBase):
    """A binary stream whose first `HEAD_BYTES` bytes are available as `head`."""

    def __init__(self, inner: Any, advance: Callable[[float], None] | None = None) -> None:
        self._advance = advance
        # At most one system call per read, since a pipe may block on the next.
        self._read = getattr(inner, "read1", None) or inner.read
        self._read_into = getattr(inner, "readinto1", None) or inner.readinto
        self._unread, self._deferred_error = b"", None
        head, size = bytearray(HEAD_BYTES), 0
        try:
            while size < HEAD_BYTES and (count := self.readinto(memoryview(head)[size:])):
                size += count
        except CorruptStreamError as error:
            if size < tarfile.BLOCKSIZE:
                raise
            self._deferred_error = error  # Raised after the preceding lines have been read.
        self._unread = self.head = bytes(head[:size])

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._unread:
            count = min(len(buffer), len(self._unread))
            buffer[:count], self._unread = self._unread[:count], self._unread[count:]
            return count
        return self._read_checked(self._read_into, buffer)

    def read1(self, size: int) -> bytes:
        """Read up to `size` bytes. Decompressed data is returned without a copy."""
        if self._unread:
            data, self._unread = self._unread[:size], self._unread[size:]
            return data
        return self._read_checked(self._read, size)

    def _read_checked(self, read: Callable[[Any], Any], argument: Any) -> Any:
        if self._deferred_error is not None:
            raise self._deferred_error
        with translate_corruption_errors():
            result = read(argument)
        if self._advance is not None:
            self._advance(len(result) if isinstance(result, bytes) else result)
        return result

    def peek(self, size: int) -> bytes:
        return self._unread


class _DecompressingReader(io.RawIOBase):
    """A reader of concatenated compressed streams.

    The standard file objects drop the data before a truncation, and treat a corrupt later stream as EOF.
    """

    def __init__(self, raw: Stream, make_decompressor: Callable[[], Any]) -> None:
        self._raw, self._input, self._make_decompressor = raw, b"", make_decompressor
        self._decompressor = make_decompressor()

    def readinto(self, buffer: Any) -> int:
        data = self.read1(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read1(self, size: int) -> bytes:
        while True:
            exhausted = False
            if not self._input and (self._decompressor.eof or self._decompressor.needs_input):
                self._input = self._raw.read1(_INPUT_BYTES)
                exhausted = not self._input
            if self._decompressor.eof:
                if exhausted:
                    return b""
                self._input = self._input.lstrip(b"\0")  # Zeros may pad a stream.
                if not self._input:
                    continue
                self._decompressor = self._make_decompressor()
            data = self._decompressor.decompress(self._input, size)
            self._input = self._decompressor.unused_data if self._decompressor.eof else b""
            if data:
                return data
            if exhausted and not self._decompressor.eof:
                raise EOFError


def open_decompressed(raw: Stream) -> Stream:
    """Return a decompressing stream, or `raw` if it is not compressed."""
    for magic, make_decompressor in _DECOMPRESSORS.items():
        if re.match(magic, raw.head):
            return Stream(_DecompressingReader(raw, make_decompressor))
    return raw


@contextmanager
def translate_corruption_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _CORRUPTION_ERRORS as error:
        if getattr(error, "errno", None):
            raise
        raise CorruptStreamError(error) from None
