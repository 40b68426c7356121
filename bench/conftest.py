"""Benchmark fixtures. `compare_with_peer` times fastabs against a peer, and a table lists the speedups."""

import json
import os
import platform
import statistics
from contextlib import ExitStack, nullcontext
from pathlib import Path
from time import perf_counter

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from bench.peers.remote import RemotePeer, get_peer_python
from fastabs.clicklog.synthetic.days import SyntheticClicks

ROWS = []
METRICS = []
MIN_ROUND_SECONDS = 0.02


def pytest_addoption(parser):
    parser.addoption("--ratios", type=Path, help="write the table of ratios here, as JSON")


def pytest_configure(config):
    config.addinivalue_line("markers", "peers: needs an environment that `make bench-peers` installs")
    config.option.benchmark_columns = ["median", "min", "max", "rounds"]


def calibrate_round(function):
    """Warm up `function`. Return its result, a function that runs one round, and the calls per round."""
    result = function()
    count = 1

    def run_round():
        for _ in range(count):
            function()

    while (seconds := time_call(run_round)) < MIN_ROUND_SECONDS:
        count *= max(2, min(100, int(MIN_ROUND_SECONDS / seconds)))
    return result, run_round, count


def time_call(function):
    start = perf_counter()
    function()
    return perf_counter() - start


@pytest.fixture
def compare_with_peer(benchmark):
    """Time `ours` and `peer` in alternating rounds, after `check_equal(our_result, peer_result)` has passed.

    Pass `check_equal=None` if the results are not comparable. `peer_scale` multiplies the time of a peer that
    runs a known fraction of the workload. BLAS has one thread unless `all_cores` is true.
    """

    def run(workload, *, ours, peer, peer_name, goal, check_equal, peer_scale=1.0, rounds=5, all_cores=False):
        with nullcontext() if all_cores else threadpool_limits(1):
            our_result, our_round, our_count = calibrate_round(ours)
            peer_result, peer_round, peer_count = calibrate_round(peer)
            if check_equal is not None:
                is_equal = check_equal(our_result, peer_result)
                assert is_equal is None or is_equal, f"{workload}: the two sides disagree"
            del our_result, peer_result
            peer_seconds = []

            def time_peer():
                peer_seconds.append(time_call(peer_round) / peer_count * peer_scale)

            benchmark.pedantic(our_round, setup=time_peer, rounds=rounds)
        our_seconds = [seconds / our_count for seconds in benchmark.stats.stats.data]
        ratios = [peer_time / our_time for peer_time, our_time in zip(peer_seconds, our_seconds, strict=True)]
        row = {
            "work": workload,
            "peer": peer_name,
            "seconds": statistics.median(our_seconds),
            "peer_seconds": statistics.median(peer_seconds),
            "ratio": statistics.median(ratios),
            "spread": [min(ratios), max(ratios)],
            "goal": goal,
            "same_answer_checked": check_equal is not None,
        }
        benchmark.extra_info.update(row)
        ROWS.append(row)

    return run


@pytest.fixture
def record_metric():
    """Record a measurement without a peer, such as peak memory, and its upper limit."""

    def record(name, value, unit, *, upper_limit=None):
        METRICS.append({"name": name, "value": value, "unit": unit, "at_most": upper_limit})

    return record


@pytest.fixture
def seconds_per_call():
    """The median time of a call after warm-up, with BLAS on one thread."""

    def measure(function):
        with threadpool_limits(1):
            _, run_round, count = calibrate_round(function)
            return statistics.median(time_call(run_round) for _ in range(5)) / count

    return measure


@pytest.fixture
def peak_multiply_adds(seconds_per_call):
    """Float64 multiply-adds per second of BLAS's matrix product on one core."""
    matrix, out = np.ones((2, 768, 768))
    return len(matrix) ** 3 / seconds_per_call(lambda: np.matmul(matrix, matrix, out=out))


@pytest.fixture
def remote_peer():
    """Start `bench/peers/<module>.py` in `.peers/<environment>`, or in this environment if that is None."""
    with ExitStack() as stack:
        yield lambda environment, module: stack.enter_context(RemotePeer(get_peer_python(environment), module))


def _write_day(tmp_path_factory, name):
    SyntheticClicks(seed=0).write(path := tmp_path_factory.mktemp("day") / name)
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def day_file(tmp_path_factory):
    yield from _write_day(tmp_path_factory, "day.gz")


@pytest.fixture(scope="session")
def uncompressed_day_file(tmp_path_factory):
    yield from _write_day(tmp_path_factory, "day.txt")


def format_duration(seconds):
    scale, unit = next(pair for pair in [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (0, "")] if seconds >= pair[0])
    return f"{seconds / scale:.3g} {unit}" if scale else f"{seconds * 1e9:.0f} ns"


def format_number(ratio):
    return f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.3g}"


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    write = terminalreporter.write_line
    write("| Work | Beside | fastabs | Peer | Ratio (min–max) | Goal |\n|---|---|---|---|---|---|")
    for row in ROWS:
        ratio_range = "–".join(map(format_number, row["spread"]))
        status = "" if row["ratio"] >= row["goal"] else " missed"
        write(
            f"| {row['work']} | {row['peer']} | {format_duration(row['seconds'])} "
            f"| {format_duration(row['peer_seconds'])} "
            f"| {format_number(row['ratio'])}× ({ratio_range}) | {format_number(row['goal'])}×{status} |"
        )
    write("\n| Measure | Value | At most |\n|---|---|---|")
    for entry in METRICS:
        limit = entry["at_most"]
        status = "" if limit is None else f"{format_number(limit)}{'' if entry['value'] <= limit else ' missed'}"
        write(f"| {entry['name']} | {format_number(entry['value'])} {entry['unit']} | {status} |")
    if path := config.getoption("ratios"):
        machine = {"platform": platform.platform(), "cores": os.cpu_count(), "python": platform.python_version()}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"machine": machine, "rows": ROWS, "figures": METRICS}, indent=1))
