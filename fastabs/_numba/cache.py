"""Compiled kernels on disk. A build that is stale, corrupt or unreadable is compiled again.

Numba's cache watches one source file, so it misses an edit to a callee in another, and it does not verify
what it reads. Here each build starts with a digest of itself and of the modules that its kernel depends on.
"""

import hashlib
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import serialize
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from fastabs._utils.atomic_files import open_atomic

_DIGEST_BYTES = hashlib.sha256().digest_size
# Parsing each module with `ast` would take longer than loading the kernels.
_FROM_IMPORT = re.compile(r"^from ([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)


def enable_cache(dispatcher: Any) -> Any:
    if not numba.config.DISABLE_JIT:
        # Without a writable directory, or a Numba internal that we need, each process compiles.
        with suppress(RuntimeError, AttributeError):
            dispatcher._cache = _VerifiedCache(dispatcher.py_func)
    return dispatcher


class _VerifiedCache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        source_digest = _hash_dependencies(function.__module__)
        self._cache_file = _BuildFiles(Path(self._cache_path), self._impl.filename_base, source_digest)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba would first import its compiler, SciPy included. A build needs only the runtime.
        with suppress(Exception):
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # A full disk only slows the next start.
            super().save_overload(sig, data)


class _BuildFiles:
    """One file for each build. Numba's shared index has a race between processes that compile at once."""

    def __init__(self, directory: Path, name: str, source_digest: bytes) -> None:
        self._directory, self._name, self._source_digest = directory, name, source_digest

    def load(self, key: Any) -> Any:
        content = self._get_path(key).read_bytes()
        digest, build = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        return pickle.loads(build) if digest == self._hash_build(build) else None

    def save(self, key: Any, data: Any) -> None:
        build = serialize.dumps(data)
        with open_atomic(self._get_path(key)) as file:
            file.write(self._hash_build(build) + build)

    def flush(self) -> None:
        for path in self._directory.glob(f"{self._name}.*.nbc"):
            path.unlink()

    def _hash_build(self, build: bytes) -> bytes:
        return hashlib.sha256(self._source_digest + build).digest()

    def _get_path(self, key: Any) -> Path:
        variant = hashlib.sha256(f"{key} {numba.config.BOUNDSCHECK}".encode()).hexdigest()[:16]
        return self._directory / f"{self._name}.{variant}.nbc"


@cache
def _hash_dependencies(module_name: str) -> bytes:
    """Hash Numba's version, the module's source, and its transitive imports from the same source tree."""
    digests: dict[str, bytes] = {}
    pending = [module_name]
    while pending:
        if (name := pending.pop()) not in digests:
            digests[name], imports = _scan_module(name)
            pending += imports
    return hashlib.sha256(b"".join([numba.__version__.encode(), *sorted(digests.values())])).digest()


@cache
def _scan_module(module_name: str) -> tuple[bytes, list[str]]:
    """Return the digest of a module's source, and the loaded modules that it imports from our package."""
    source = Path(str(sys.modules[module_name].__file__)).read_text(encoding="utf-8")
    imports = [
        candidate
        for parent, names in _FROM_IMPORT.findall(source)
        if parent.partition(".")[0] in ("fastabs", module_name.partition(".")[0])
        for candidate in (parent, *(f"{parent}.{name}" for name in re.findall(r"\w+", names)))
        if candidate in sys.modules
    ]
    return hashlib.sha256(source.encode()).digest(), imports
