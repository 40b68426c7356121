import threading

import numpy  # noqa: F401
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from fastabs._utils import progress
from fastabs._utils.blas import limit_blas_threads
from fastabs._utils.executors import has_spare_core, map_in_order, run_jobs


def test_results_keep_their_order_when_jobs_end_in_another():
    second_is_done = threading.Event()

    def run_job(item):
        second_is_done.set() if item else second_is_done.wait()
        return item

    assert list(map_in_order(run_job, [0, 1], workers=2)) == [0, 1]


def test_buffersize_bounds_the_submitted_items():
    items = iter(range(100))
    results = map_in_order(abs, items, workers=2, buffersize=3)
    assert (next(results), next(items)) == (0, 4)
    results.close()


def test_an_error_stops_the_other_jobs():
    both_run = threading.Barrier(2)

    def run_job(item):
        both_run.wait()
        with progress.track_task("Endless") as advance:
            while item:
                advance(1)
        raise ArithmeticError

    with pytest.raises(ArithmeticError):
        run_jobs(run_job, [0, 1], "Jobs", workers=2)


def test_the_blas_limit_ends_with_its_last_caller():
    def get_blas_threads():
        return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

    with threadpool_limits(2):
        first, second = limit_blas_threads(), limit_blas_threads()
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None)
        assert get_blas_threads() == {1}
        second.__exit__(None, None, None)
        assert get_blas_threads() == {2}


@pytest.mark.parametrize(("cores", "workers", "is_spare"), [(1, 1, False), (2, 1, True), (3, 2, False), (4, 2, True)])
def test_a_core_is_spare_only_if_each_worker_can_have_one(cores, workers, is_spare, monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: cores)
    assert list(map_in_order(lambda _: has_spare_core(), [0, 1], workers=workers)) == [is_spare] * 2
