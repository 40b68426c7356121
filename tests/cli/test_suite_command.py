import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress

import pandas as pd
import pytest

from fastabs import run_suite, summarize_suite
from fastabs.rl.suites.runner import FailedRunsWarning

MOUNTAIN_CAR_ID = "fastabs/MountainCar-v0"
FAST_OPTIONS = "--seeds", 2, "--episodes", 30, "--workers", 1


def test_suite_output_matches_run_suite(cli, tmp_path):
    result = cli(
        "suite",
        MOUNTAIN_CAR_ID,
        "--set",
        "alpha=default,0.004,9",
        "--set",
        "order=3",
        *FAST_OPTIONS,
        "-o",
        tmp_path,
        "--json",
    ).json
    rows = run_suite(
        [MOUNTAIN_CAR_ID], {"alpha": [None, 0.004, 9], "order": 3}, seeds=2, episodes=30, evaluations=5, fresh_seeds=2
    )
    expected = pd.DataFrame(summarize_suite(rows))
    saved = pd.read_csv(tmp_path / "summary.csv"), summarize_suite(pd.read_csv(tmp_path / "episodes.csv"))
    for summary in (result["summary"], *saved):
        pd.testing.assert_frame_equal(pd.DataFrame(summary), expected)
    assert list(result["errors"].values()) == [2]
    assert {path.name for path in tmp_path.glob("*.png")} == {"learning.png", "greedy.png", "sensitivity-alpha.png"}

    assert cli("suite", MOUNTAIN_CAR_ID, *FAST_OPTIONS, "--evaluations", 0, "-o", tmp_path).status == 0
    assert [path.name for path in tmp_path.glob("*.png")] == ["learning.png"]


def count_checkpointed_runs(directory):
    with (
        suppress(sqlite3.Error),
        closing(sqlite3.connect(f"file:{directory}/runs.sqlite?mode=ro", uri=True)) as checkpoint,
    ):
        return checkpoint.execute("SELECT count(*) FROM fastabs_runs").fetchone()[0]
    return 0


def test_suite_resumes_after_kill(cli, tmp_path):
    arguments = ["suite", "MountainCar-v0", "--seeds", "8", "--steps", "4000", "--evaluations", "0"]
    command = [sys.executable, "-m", "fastabs", *arguments, "--workers", "2", "-o", tmp_path / "killed"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while not count_checkpointed_runs(tmp_path / "killed") and process.poll() is None:
            time.sleep(0.005)
        process.kill()
        process.stdout.read()  # Returns only after every worker has exited.
    assert not (tmp_path / "killed" / "episodes.csv").exists() and count_checkpointed_runs(tmp_path / "killed")
    for name in ("killed", "uninterrupted"):
        assert cli(*arguments, "--workers", 1, "-o", tmp_path / name).status == 0
    assert (tmp_path / "killed" / "episodes.csv").read_bytes() == (
        tmp_path / "uninterrupted" / "episodes.csv"
    ).read_bytes()
    assert count_checkpointed_runs(tmp_path / "killed") == 8


def test_suite_exits_with_1_if_all_runs_fail(cli, tmp_path):
    result = cli("suite", MOUNTAIN_CAR_ID, "--set", "alpha=9,99", *FAST_OPTIONS, "--score", "greedy", "-o", tmp_path)
    assert result.status == 1 and "4 runs failed with DivergenceError" in result.out


def test_suite_prints_failed_runs_without_warning(cli, tmp_path, recwarn):
    arguments = MOUNTAIN_CAR_ID, "FrozenLake-v1", "--set", "basis=table,tiles", "--evaluations", 0
    result = cli("suite", *arguments, *FAST_OPTIONS, "-o", tmp_path)
    assert result.status == 0 and "2 runs failed with InputError" in result.out
    assert not any(warning.category is FailedRunsWarning for warning in recwarn)


def test_suite_does_not_overwrite_unrelated_file(cli, tmp_path):
    (tmp_path / "summary.csv").write_text("user data")
    result = cli("suite", MOUNTAIN_CAR_ID, "-o", tmp_path)
    assert result.status == 2 and "would be overwritten" in result.err
    assert (tmp_path / "summary.csv").read_text() == "user data"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "alpha"], "NAME=VALUE"),
        (["--set", "alpha=x"], "alpha must be"),
        (["Pendulum-v1", "--set", "learner=q"], "Pendulum-v1: "),
    ],
)
def test_suite_writes_nothing_on_invalid_arguments(cli, tmp_path, arguments, message):
    result = cli("suite", MOUNTAIN_CAR_ID, *arguments, "--workers", 1, "-o", tmp_path / "out")
    assert result.status == 2 and message in result.err and not (tmp_path / "out").exists()


def test_suite_reports_reused_runs(cli, tmp_path):
    arguments = "suite", MOUNTAIN_CAR_ID, "--set", "env.force=0.001,0.002", "--episodes", 1, "-o", tmp_path
    assert "Reused 0 of 2 runs" in cli(*arguments, "--seeds", 1, "--evaluations", 0).out
    assert "Reused 2 of 4 runs" in cli(*arguments, "--seeds", 2, "--evaluations", 0).out
