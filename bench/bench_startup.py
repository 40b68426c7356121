"""Wall time of processes: imports, first results with a warm and a cold cache, and the Playroom commands."""

import compileall
import os
import statistics
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import pytest

import fastabs

PROGRAMS = {
    "Fourier features": "from fastabs import FourierBasis; FourierBasis([0, 0], [1, 1])([0.2, 0.3])",
    "an episode of Sarsa(λ)": """
from fastabs import FourierBasis, SarsaLambda
from fastabs.envs import MountainCar
SarsaLambda(FourierBasis([-1.2, -0.07], [0.6, 0.07]), 3).learn(MountainCar(), 1)
""",
    "for_env and an episode of Gymnasium's CartPole": """
import gymnasium
from fastabs import SarsaLambda
env = gymnasium.make("CartPole-v1")
SarsaLambda.for_env(env).learn(env, 1)
""",
    "a discovery": """
from fastabs import discover_abstraction, rollouts
from fastabs.envs import Playroom
discover_abstraction(rollouts(Playroom(("hand", "ball")), 4, seed=0))
""",
    "a selection": """
from fastabs import AbstractionSelector, rollouts
from fastabs.envs import Playroom
selector = AbstractionSelector(Playroom.abstractions())
for trajectory in rollouts(Playroom(("hand", "ball")), 4, seed=0):
    selector.add_trajectory(trajectory.states, trajectory.rewards, terminated=trajectory.terminated)
selector.select()
""",
    "a log read, fitted and scored": """
from fastabs import LGA, evaluate, read_clicks
train, test = read_clicks("log.txt").split(0.7)
evaluate(LGA(n_components=3).fit(train), test)
""",
}


@pytest.fixture(scope="module")
def time_process(tmp_path_factory):
    directory = tmp_path_factory.mktemp("startup")

    def run(*arguments, **environment):
        start = perf_counter()
        subprocess.run(
            [sys.executable, *arguments], check=True, capture_output=True, cwd=directory, env=os.environ | environment
        )
        return perf_counter() - start

    compileall.compile_dir(Path(fastabs.__file__).parent, quiet=1)  # As an installer does.
    run("-m", "fastabs", "clicks", "synth", "-o", "log.txt", "--events", "5000")
    return run


def measure_relative_to_numba_import(time_process, *arguments):
    time_process(*arguments)
    return statistics.median(time_process(*arguments) / time_process("-c", "import numba") for _ in range(5))


def test_import_time(record_metric, time_process):
    record_metric("import numba", min(time_process("-c", "import numba") for _ in range(3)), "s")
    for name, arguments in {
        "import fastabs": ["-c", "import fastabs"],
        "fastabs --help": ["-m", "fastabs", "--help"],
    }.items():
        record_metric(
            name, measure_relative_to_numba_import(time_process, *arguments), "× import numba", upper_limit=0.5
        )


@pytest.mark.parametrize("name", PROGRAMS)
def test_time_to_first_result(record_metric, time_process, tmp_path, name):
    program, empty_cache = ("-c", PROGRAMS[name]), {"NUMBA_CACHE_DIR": str(tmp_path)}
    record_metric(
        f"Warm cache: {name}", measure_relative_to_numba_import(time_process, *program), "× import numba", upper_limit=3
    )
    record_metric(f"Warm cache: {name}", min(time_process(*program) for _ in range(3)), "s")
    record_metric(f"Cold cache: {name}", time_process(*program, **empty_cache), "s", upper_limit=4)


@pytest.mark.parametrize(
    ("command", "limit"), [("playroom select", 30), ("playroom learn", 30), ("playroom solve", 30), ("demo", 60)]
)
def test_command_wall_time(record_metric, time_process, command, limit):
    warmup_flags = ["--events", "10000"] if command == "demo" else ["--runs", "1"]
    time_process("-m", "fastabs", *command.split(), *warmup_flags)
    record_metric(f"fastabs {command}", time_process("-m", "fastabs", *command.split()), "s", upper_limit=limit)
