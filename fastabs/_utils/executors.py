"""Independent jobs on threads or on any `concurrent.futures.Executor`, with results in order."""

import os
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from contextvars import ContextVar

from fastabs._utils import progress
from fastabs._utils.blas import limit_blas_threads
from fastabs._utils.validation import check_integer

# The size of the thread pool that runs the current thread.
_pool_size: ContextVar[int] = ContextVar("pool_size", default=1)


def get_worker_count(workers: int | None) -> int:
    """`workers`, or every core that this process may use."""
    if workers is not None:
        return check_integer("workers", workers, 1)
    return os.process_cpu_count() or 1


def has_spare_core() -> bool:
    """Whether there are enough cores for each thread of the current pool to start a second thread."""
    return 2 * _pool_size.get() <= get_worker_count(None)


def map_in_order[Item, Result](
    job: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    workers: int | None = None,
    executor: Executor | None = None,
    buffersize: int | None = None,
) -> Generator[Result]:
    """Yield `job(item)` for each item. `buffersize` bounds the results that wait to be consumed.

    After an error or Ctrl-C, pending jobs are cancelled, and workers stop at their next progress report.
    """
    if executor is not None:
        # Unbound, because Dask overrides `map` without `buffersize`.
        yield from Executor.map(executor, job, items, buffersize=buffersize)
        return
    thread_count = get_worker_count(workers)
    if thread_count == 1:
        yield from map(job, items)
        return
    stop = threading.Event()

    def initialize_worker() -> None:
        progress.stop_request.set(stop)
        _pool_size.set(thread_count)

    with ThreadPoolExecutor(thread_count, initializer=initialize_worker) as pool:
        try:
            yield from pool.map(job, items, buffersize=buffersize)
        finally:
            stop.set()


def run_jobs[Item, Result](
    job: Callable[[Item], Result],
    items: Sequence[Item],
    label: str,
    *,
    workers: int | None = None,
    executor: Executor | None = None,
) -> list[Result]:
    """`map_in_order` under a progress bar, with BLAS on one thread to avoid oversubscription."""
    results = []
    with (
        limit_blas_threads(),
        progress.track_task(label, len(items), "runs") as advance,
        closing(map_in_order(job, items, workers=workers, executor=executor)) as finished,
    ):
        for result in finished:
            results.append(result)
            advance(1)
    return results
