"""Package-level tests: start-up imports, public names and examples."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import fastabs

ROOT = Path(__file__).parents[1]


def test_help_imports_no_large_library():
    program = "import sys, fastabs.cli.main as cli; cli.run(['--help']); print(*sys.modules, file=sys.stderr)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "playroom" in result.stdout
    assert not {"numpy", "numba", "scipy", "gymnasium", "pyarrow", "matplotlib"} & set(result.stderr.split())


@pytest.mark.parametrize("package", ["fastabs", "fastabs.plots", "fastabs.kernels"])
def test_star_import_matches_all(package):
    namespace = {}
    exec(f"from {package} import *", namespace)
    assert set(sys.modules[package].__all__) == set(namespace) - {"__builtins__"} != set()
    with pytest.raises(AttributeError, match="nothing"):
        _ = fastabs.nothing


@pytest.mark.parametrize(
    ("script", "expected_pattern"),
    [
        ("their_agent", r"flag in \d+ steps\n4\d{3} arrivals"),
        ("their_environment", r"episodes: -(9\d|1[0-5]\d)\b"),
        ("compiled_environment", r"Selected x, y; the last 100 episodes took 1?\d steps"),
        ("sklearn_pipeline", r"Order 7 is best, with R² 0\.9|Order 7 is best, with R² 1\.0"),
        ("suite", r"^40 of 120 runs diverged"),
    ],
)
def test_example_prints_expected_output(script, expected_pattern, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"{script}.py"))
    assert re.search(expected_pattern, capsys.readouterr().out)


def test_selection_and_learning_end_to_end():
    from fastabs import AbstractionSelector, SarsaLambda, rollouts
    from fastabs.envs import Playroom

    env = Playroom(goal=("hand", "ball"))
    selector = AbstractionSelector(Playroom.abstractions(), order=2)
    for trajectory in rollouts(env, episodes=12, seed=0):
        selector.add_trajectory(trajectory.states, trajectory.rewards, terminated=trajectory.terminated)
    selection = selector.select()
    agent = SarsaLambda(selection.best.basis(order=7), 13, abstraction=selection.best, seed=0)
    agent.start_from(selection.fit, lookahead=env.lookahead)
    history = agent.learn(env, episodes=200)
    assert selection.best.name == "hand-ball"
    assert sorted(history.steps)[100] < 20


def test_fit_and_evaluation_end_to_end(tmp_path):
    from fastabs import LGA, SyntheticClicks, evaluate, read_clicks

    SyntheticClicks(100_000, seed=0).write(path := tmp_path / "day.gz")
    train, test = read_clicks([path]).split(0.7)
    report = evaluate(LGA(n_components=5).fit(train), test)
    assert report.estimator == "snips"
    assert 1 < report.nctr_interval[0] < report.nctr < report.nctr_interval[1]
