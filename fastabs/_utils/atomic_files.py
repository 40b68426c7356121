"""Atomic file output, and a lock for read-modify-write cycles."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

FilePath = str | os.PathLike[str]
_STANDARD_OUTPUT = ("/dev/stdout", "/dev/fd/1")


def is_stream(path: FilePath) -> bool:
    """Whether `path` is a pipe, a device or standard output, which must be written to and not replaced."""
    return os.fspath(path) in _STANDARD_OUTPUT or (os.path.exists(path) and not os.path.isfile(path))


@contextmanager
def open_atomic(path: FilePath) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `path` only if the block ends without an error."""
    if is_stream(path):
        # Opening standard output by name would empty a file that the shell is appending to.
        with open(os.dup(1) if os.fspath(path) in _STANDARD_OUTPUT else path, "wb") as device:
            yield device
        return
    target = Path(path).resolve()
    temporary_path = target.with_name(f".fastabs-{os.urandom(6).hex()}.part")
    try:
        descriptor = _open_unnamed_file(target.parent)
        with open(temporary_path if descriptor is None else descriptor, "w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if descriptor is not None:
                # Any src_dir_fd makes Python call linkat, the form that follows this link.
                os.link(f"/proc/self/fd/{descriptor}", temporary_path, src_dir_fd=descriptor)
        if target.exists():
            temporary_path.chmod(target.stat().st_mode)
        os.replace(temporary_path, target)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            error.filename = os.fspath(path)
        raise
    finally:
        with suppress(OSError):
            temporary_path.unlink()


@contextmanager
def lock_file(path: FilePath, on_wait: Callable[[], None]) -> Iterator[None]:
    """Hold an exclusive advisory lock on `path`, which the holder may replace. Call `on_wait` before blocking."""
    import fcntl

    while True:
        with open(path, "r+b" if os.access(path, os.W_OK) else "rb") as file:  # NFS locks need write access.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                on_wait()
                fcntl.flock(file, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):  # Otherwise the last holder replaced it.
                yield
                return


def _open_unnamed_file(directory: Path) -> int | None:
    """Open an O_TMPFILE file, which a killed process cannot leave behind, or return None if unsupported."""
    try:
        return os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o666)
    except AttributeError, OSError:
        return None
