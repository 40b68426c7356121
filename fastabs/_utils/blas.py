"""Limits BLAS to one thread, to avoid oversubscription and the threading overhead on small matrices."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

# The limit is process-wide, so it is reference-counted.
_lock, _limit, _caller_count = threading.Lock(), ExitStack(), 0


@lru_cache(1)
def _get_controller(module_count: int) -> Any:
    """Discovering the libraries takes milliseconds, and only an import can load another."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    global _caller_count
    with _lock:
        if not _caller_count:
            _limit.enter_context(_get_controller(len(sys.modules)).limit(limits=1))
        _caller_count += 1
    try:
        yield
    finally:
        with _lock:
            _caller_count -= 1
            if not _caller_count:
                _limit.close()
