import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image


def test_learn_reproduces_figure_4_for_any_worker_count(cli, tmp_path):
    command = "playroom", "learn", "--runs", 8, "--episodes", 40, "--json"
    steps = cli(*command, "--workers", 1).json["steps"]
    assert cli(*command, "--workers", 3, "--plot", tmp_path / "figure.png").json["steps"] == steps
    early_medians = {curve: np.median(np.array(runs)[:, :10]) for curve, runs in steps.items()}
    assert early_medians["No abstraction"] > 3 * early_medians["Abstraction"] > 3 * early_medians["Fit from optimal"]
    assert early_medians["Abstraction"] > early_medians["Fit from random"]
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


def test_solve_converges_and_writes_gif(cli, tmp_path):
    result = cli("playroom", "solve", "--runs", 2, "--json", "--gif", tmp_path / "episode.gif").json
    steps = np.array(result["steps"])
    assert steps.shape == (2, 500) and (np.median(steps[:, -50:], axis=1) < 150).all()
    assert all(len(names) == 15 and list(names) == list(names.values()) for names in result["selected"])
    with Image.open(tmp_path / "episode.gif") as animation:
        assert animation.n_frames > 20


def test_solve_reports_unsolved_runs(cli, tmp_path):
    result = cli("playroom", "solve", "--runs", 1, "--episodes", 3, "--plot", tmp_path / "task.svg")
    assert result.status == 0 and "0 of 1 runs" in result.out and "Flat Sarsa(λ)" in result.out
    assert "Hand-coded" in (tmp_path / "task.svg").read_text(encoding="utf-8")


def test_demo_writes_plots(cli, tmp_path):
    result = cli("demo", "--folder", tmp_path, "--events", 50_000)
    assert result.status == 0 and "hand-ball" in result.out and "synthetic" in result.out.lower()
    assert {plot.name for plot in tmp_path.iterdir()} == {"learning.png", "policy.png", "latent-goals.png"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["learn", "--runs", 0], "--runs"),
        (["learn", "--plot", "no/such/figure.png"], "the directory no/such does not exist"),
        (["learn", "--plot", "figure.docx"], "file extension"),
        (["solve", "--sead", 1], "--sead"),
    ],
)
def test_invalid_flag_fails_before_running(cli, arguments, message):
    result = cli("playroom", *arguments)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


def test_learn_shows_progress_and_exits_on_sigint():
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, "-m", "fastabs", "playroom", "learn", "--episodes", "10000000", "--workers", "2"]
    with subprocess.Popen(command, stderr=slave_fd, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(slave_fd)
        try:
            output = b""
            while output.count(b"Learning options") < 10:
                output += os.read(master_fd, 4096)
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 130  # The runs would take days.
        finally:
            process.kill()
            os.close(master_fd)
