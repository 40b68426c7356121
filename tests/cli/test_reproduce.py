import re

from fastabs.cli.reproduce import app
from fastabs.experiments import textbook


def test_traces_ranks_dutch_first_at_small_step_size(capsys, tmp_path):
    app(["traces", "--runs", "2", "--plot", str(tmp_path / "traces.png")], standalone_mode=False)
    line = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("0.4"))
    dutch, replacing, clearing, _ = map(int, re.findall(r"(-\d+) ±", line))
    assert dutch > replacing > clearing
    assert (tmp_path / "traces.png").exists()


def test_bases_learns_both_tasks(capsys, monkeypatch):
    monkeypatch.setattr(textbook, "_ALPHAS", [0.001, 0.03])
    monkeypatch.setattr(textbook, "_TUNING_RUNS", 1)
    app(["bases", "--runs", "2"], standalone_mode=False)
    rewards = [int(match) for match in re.findall(r"(-\d+) ±", capsys.readouterr().out)]
    assert len(rewards) == 8
    assert min(rewards) > -500
