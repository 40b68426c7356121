"""Worker processes for environments written in Python, which threads cannot speed up."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any


class IsolatedProcessExecutor(ThreadPoolExecutor):
    """An executor with one process per thread. In a shared pool, one crash would fail every pending task."""

    def __init__(self, workers: int) -> None:
        super().__init__(workers)
        self._thread_local = threading.local()
        self._context = multiprocessing.get_context("spawn")
        # Workers exit when the write end closes, which also happens if the parent is killed.
        self._pipe_reader, self._pipe_writer = self._context.Pipe(duplex=False)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        return super().submit(self._run_in_process, function, arguments, keywords)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        super().shutdown(wait=False, cancel_futures=cancel_futures)
        self._pipe_writer.close()
        super().shutdown(wait=wait)

    def _run_in_process(self, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        if not hasattr(self._thread_local, "pool"):
            self._thread_local.pool = ProcessPoolExecutor(1, self._context, _initialize_worker, (self._pipe_reader,))
        try:
            return self._thread_local.pool.submit(function, *arguments, **keywords).result()
        except BrokenProcessPool:
            del self._thread_local.pool
            raise


def _initialize_worker(pipe: Any) -> None:
    def exit_on_pipe_close() -> None:
        multiprocessing.connection.wait([pipe])
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_on_pipe_close, daemon=True).start()
