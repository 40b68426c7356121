"""Benchmarks of the table readers against pandas and polars."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from bench.peers import pandas_tables
from bench.scale_goals import run_command
from fastabs import LGA, read_clicks

CATEGORIES = np.array(["Oslo", "Lima", "Paris", "mobile", "tablet", "desktop", "new", "returning"])
CONTEXT = [f"{prefix}{index}" for prefix in ("number", "text") for index in range(3)]
COLUMNS = {"action": "item", "reward": "click", "context": CONTEXT, "time": "when"}


def make_table(rows, seed=0):
    """Generate unsorted dates, 80 items, three numeric columns and three categorical columns."""
    rng = np.random.default_rng(seed)
    timestamps = pd.to_datetime(1_700_000_000 + rng.integers(30 * 86_400, size=rows), unit="s")
    columns = {"when": timestamps, "item": rng.integers(80, size=rows), "click": rng.integers(2, size=rows)}
    columns |= {name: rng.normal(size=rows).round(4) for name in CONTEXT[:3]}
    return pd.DataFrame(columns | {name: rng.choice(CATEGORIES, rows) for name in CONTEXT[3:]})


def assert_same_log(log, peer_arrays):
    for actual, expected in zip((log.actions, log.rewards, log.contexts(), log.timestamps), peer_arrays, strict=True):
        assert expected is None or np.allclose(actual, expected, rtol=1e-14, atol=0)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory, frame = tmp_path_factory.mktemp("tables"), make_table(1_000_000)
    frame.to_csv(directory / "1000000.csv", index=False)
    frame[:10_000].to_csv(directory / "10000.csv", index=False)
    frame.to_parquet(directory / "log.parquet")
    return directory


def benchmark_reading(compare_with_peer, label, paths, goal, columns=COLUMNS):
    compare_with_peer(
        label,
        ours=lambda: read_clicks(paths, workers=1, **columns),
        peer=lambda: pandas_tables.read_log(paths, **columns),
        peer_name="pandas doing the same, unchecked",
        goal=goal,
        check_equal=assert_same_log,
        rounds=3,
    )


@pytest.mark.parametrize("rows", [10_000, 1_000_000])
def test_read_csv(compare_with_peer, files, rows):
    benchmark_reading(compare_with_peer, f"Read a CSV of {rows:,} rows", [files / f"{rows}.csv"], 1)


@pytest.mark.parametrize("source_type", ["Parquet file", "frame"])
def test_read_parquet_and_dataframe(compare_with_peer, files, source_type):
    path = files / "log.parquet"
    source = pd.read_parquet(path) if source_type == "frame" else path
    compare_with_peer(
        f"Read a {source_type} of 1,000,000 rows",
        ours=lambda: read_clicks(source, workers=1, **COLUMNS),
        peer=lambda: pd.read_parquet(path, use_threads=False),
        peer_name="pandas, only loading the Parquet file",
        goal=0.5,
        check_equal=lambda log, frame: np.array_equal(log.actions, frame["item"]),
    )


def test_read_and_fit(compare_with_peer, files):
    paths = [files / "1000000.csv"]
    compare_with_peer(
        "Read and fit a CSV of 1,000,000 rows",
        ours=lambda: LGA().fit(read_clicks(paths, workers=1, **COLUMNS), workers=1).outcomes,
        peer=lambda: pandas_tables.fit_ridge(paths, **COLUMNS),
        peer_name="pandas, and scikit-learn's ridge for each action",
        goal=3,
        check_equal=None,
        rounds=3,
    )


def test_read_beside_polars(record_metric):
    """polars needs a process of its own to be limited to one thread."""
    output = subprocess.run([sys.executable, "-m", "bench.table_shapes"], capture_output=True, text=True, check=True)
    for line in output.stdout.splitlines():
        label, ratio = " ".join(line.partition("fastabs")[0].split()), float(line.split()[-1])
        record_metric(f"CPU time relative to polars: {label}", 1 / ratio, "×", upper_limit=1 / 0.8)


def test_read_wide_table(compare_with_peer, tmp_path):
    numbers = pd.DataFrame(np.random.default_rng(0).normal(size=(2000, 1000)).round(5)).add_prefix("x")
    make_table(2000)[["item", "click"]].join(numbers).to_csv(path := tmp_path / "wide.csv", index=False)
    columns = {"action": "item", "reward": "click", "context": list(numbers)}
    benchmark_reading(compare_with_peer, "Read 2,000 rows of 1,000 columns", [path], 0.5, columns)


def test_read_many_small_files(compare_with_peer, tmp_path):
    paths, frame = [tmp_path / f"{index}.csv" for index in range(300)], make_table(15_000)
    for index, path in enumerate(paths):
        frame[50 * index : 50 * index + 50].to_csv(path, index=False)
    benchmark_reading(compare_with_peer, "Read 300 files of 50 rows", paths, 0.5)


def test_evaluate_twenty_million_rows(record_metric, files, tmp_path):
    header, rows = (files / "1000000.csv").read_bytes().split(b"\n", 1)
    with open(path := tmp_path / "large.csv", "wb") as file:
        file.writelines([header + b"\n", *[rows] * 20])
    flags = ["--action", "item", "--reward", "click", "--time", "when", "--context", "*"]
    run_command("evaluate", files / "1000000.csv", *flags)  # Compiles.
    _, seconds, megabytes = run_command("evaluate", path, *flags)
    path.unlink()
    record_metric("`clicks evaluate`, a CSV of 20 million rows out of time order", seconds, "s", upper_limit=16)
    record_metric("Its peak memory", megabytes, "MB", upper_limit=600)
