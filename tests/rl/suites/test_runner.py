import multiprocessing
import os
import sqlite3
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from fastabs import Abstraction, CompiledEnv, FourierBasis, InputError, QLambda, SarsaLambda, run_suite, summarize_suite
from fastabs.envs import Acrobot, MountainCar
from fastabs.rl.suites.processes import IsolatedProcessExecutor
from fastabs.rl.suites.statistics import bootstrap_mean_interval

MOUNTAIN_CAR_ID = "fastabs/MountainCar-v0"
GRID = {"order": [2, 5], "alpha": [0.005, 5]}


@pytest.fixture(scope="module")
def table():
    return pd.DataFrame(run_suite(MOUNTAIN_CAR_ID, GRID, seeds=3, episodes=20, workers=1))


def test_run_suite_rows_match_direct_training(table):
    env = MountainCar()
    history = SarsaLambda(FourierBasis.from_space(env.observation_space, 5), 3, alpha=0.005, seed=2).learn(env, 20)
    run = table.query("order == 5 and alpha == 0.005 and seed == 2")
    assert run["episode"].tolist() == list(range(1, 21))
    np.testing.assert_array_equal(run["return"], history.returns)
    assert run["return"].nunique() > 1


def test_run_suite_marks_diverged_runs(table):
    assert table.groupby("alpha")["diverged"].mean().to_dict() == {0.005: 0, 5: 1}
    assert table["return"].isna().sum() == 6


def test_run_suite_is_independent_of_executor(table):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        for options in ({"workers": 3}, {"executor": processes}):
            pd.testing.assert_frame_equal(
                pd.DataFrame(run_suite(MOUNTAIN_CAR_ID, GRID, seeds=3, episodes=20, **options)), table
            )


def test_run_suite_labels_envs_and_abstractions():
    rows = run_suite(
        {"fastabs": Acrobot, "gymnasium": "Acrobot-v1"}, {"abstraction": Acrobot.angles()}, seeds=[4], episodes=1
    )
    assert [(row["env"], row["abstraction"], row["seed"]) for row in rows] == [
        ("fastabs", "angles", 4),
        ("gymnasium", "angles", 4),
    ]


@pytest.mark.parametrize(
    ("env", "grid", "message"),
    [
        (MOUNTAIN_CAR_ID, {"alhpa": [0.1]}, "a setting must be one of .* not 'alhpa'"),
        (MOUNTAIN_CAR_ID, {"gamma": [1, 7]}, "gamma"),
        (MOUNTAIN_CAR_ID, {"seed": [1]}, "column"),
        ("Nowhere-v0", {}, "cannot be created"),
        (3, {}, "env must be"),
        ([MOUNTAIN_CAR_ID, "Pendulum-v1"], {"learner": "q"}, "Discrete actions"),
        (MOUNTAIN_CAR_ID, {"learner": "dqn"}, "learner must be one of"),
        (MOUNTAIN_CAR_ID, {"basis": "tiles", "order": [1, 2]}, "not a setting of basis='tiles'"),
        (
            MOUNTAIN_CAR_ID,
            {"abstraction": [Abstraction("x", [0], -2, 2), Abstraction("x", [1], -2, 2)]},
            "same label 'x'",
        ),
    ],
)
def test_run_suite_rejects_invalid_arguments(env, grid, message):
    with pytest.raises(InputError, match=message):
        run_suite(env, grid)


def test_run_suite_applies_settings_per_basis():
    grid = {"learner": ["sarsa", "q"], "basis": ["fourier", "tiles"], "order": [2, 3], "tilings": 4}
    rows = run_suite(MOUNTAIN_CAR_ID, grid, seeds=[1], episodes=30)
    settings = [(row["basis"], row["order"], row["tilings"]) for row in rows[::30]]
    assert settings == [("fourier", 2, None), ("fourier", 3, None), ("tiles", None, 4)] * 2
    history = QLambda.for_env(MountainCar(), seed=1, basis="tiles", tilings=4).learn(MountainCar(), 30)
    assert [row["return"] for row in rows[-30:]] == history.returns.tolist()


def test_run_suite_learns_cartpole_with_defaults():
    (summary,) = summarize_suite(run_suite("CartPole-v1", seeds=2, steps=4000))
    assert summary["final"] > 100  # A random policy scores 22.


@pytest.mark.parametrize("env", ["fastabs/CartPole-v0", "fastabs/PuddleWorld-v0", "FrozenLake-v1"])
@pytest.mark.parametrize("budget", [{"steps": 3000}, {"episodes": 21}, {"episodes": 21, "steps": 3000}])
def test_evaluations_do_not_affect_training(env, budget):
    baseline = pd.DataFrame(run_suite(env, seeds=1, **budget))
    evaluated = pd.DataFrame(run_suite(env, seeds=1, evaluations=3, greedy_episodes=2, **budget))
    greedy = evaluated.pop("greedy_return")
    pd.testing.assert_frame_equal(evaluated, baseline)
    assert greedy.count() in (2, 3) and not np.isnan(greedy.iloc[-1])
    assert baseline["steps"].sum() == budget.get("steps") or len(baseline) == budget["episodes"]


def test_evaluations_stay_on_schedule_when_episode_length_jumps():
    def reset(state, random):
        state[1] += 1

    def step(state, action, random):
        return 1.0, state[1] < 900

    env = CompiledEnv(reset, step, 0, 1, 2, hidden=[0], max_episode_steps=100)
    rows = run_suite(env, {"order": 1}, seeds=1, steps=10_000, evaluations=5, greedy_episodes=1)
    evaluation_steps = np.array([row["total_steps"] for row in rows if not np.isnan(row["greedy_return"])])
    assert len(evaluation_steps) == 5 and set((evaluation_steps - 2000 * np.arange(1, 6)) // 1001) == {0}


def test_greedy_return_matches_agent_evaluate():
    rows = run_suite(
        MOUNTAIN_CAR_ID, {"alpha": 0.004, "order": 3, "epsilon": 0.3}, seeds=[2], episodes=60, evaluations=2
    )
    agent = SarsaLambda.for_env(MountainCar(), seed=2, alpha=0.004, order=3, epsilon=0.3)
    for row in (rows[29], rows[59]):
        agent.learn(MountainCar(), 30)
        assert row["greedy_return"] == agent.evaluate(MountainCar(), seed=np.random.default_rng([2, 1])).returns.mean()
    assert rows[59]["greedy_return"] > -200


def test_evaluation_truncates_non_terminating_policy():
    (row,) = run_suite("CliffWalking-v1", {"alpha": 0, "lam": 0}, seeds=1, steps=1, evaluations=1, greedy_episodes=1)
    assert row["greedy_return"] < -100


class FlakyEnv(gym.Wrapper):
    def __init__(self):
        super().__init__(MountainCar())

    def reset(self, **arguments):
        if arguments["seed"] % 4 == 0:
            raise OSError("the simulator\nis down")
        return super().reset(**arguments)


def test_run_suite_continues_after_failed_run():
    with pytest.warns(RuntimeWarning, match="runs failed; the first with OSError: the simulator is down"):
        rows = run_suite({"flaky": FlakyEnv, "reliable": MOUNTAIN_CAR_ID}, {"basis": ["fourier"]}, seeds=8, episodes=2)
    flaky, reliable = summarize_suite(rows)
    assert 0 < flaky["failed"] < 8 and (reliable["failed"], flaky["average"]) == (0, -200)
    assert sum(bool(row["error"]) for row in rows) == flaky["failed"]


def test_run_suite_fails_only_incompatible_cases():
    with pytest.warns(RuntimeWarning, match="1 of the suite's runs failed"):
        rows = run_suite([MOUNTAIN_CAR_ID, "FrozenLake-v1"], {"basis": ["table", "tiles"]}, seeds=1, episodes=1)
    assert [bool(row["error"]) for row in rows] == [True, False, False, False]


def test_isolated_executor_survives_worker_crash():
    with IsolatedProcessExecutor(1) as processes:
        crash, next_task = processes.submit(os._exit, 1), processes.submit(abs, -2)
        assert next_task.result() == 2 and "terminated abruptly" in str(crash.exception())


def test_run_suite_records_executor_errors_as_failures():
    with ProcessPoolExecutor(1) as processes, pytest.warns(RuntimeWarning, match="2 of the suite's runs"):
        rows = run_suite({"a": lambda: MountainCar()}, seeds=2, episodes=1, executor=processes)
    assert all("pickle" in row["error"] for row in rows)


def make_run_rows(returns, steps=None, *, seed=0, name="a", cut_short=False):
    rows = [
        {"name": name, "seed": seed, "episode": n, "return": value, "diverged": False}
        for n, value in enumerate(returns, 1)
    ]
    for row, length, total in zip(rows, steps or (), np.cumsum(steps or ()), strict=False):
        row |= {"steps": length, "total_steps": total, "cut_short": cut_short and row is rows[-1]}
    return rows


@pytest.mark.parametrize(
    ("rows", "average", "final"),
    [
        (make_run_rows(range(20)), 9.5, 18.5),
        (make_run_rows([10, 90], [10, 90]), 82, 90),
        (make_run_rows([-20, -60, -20], [20, 60, 20], cut_short=True), -52, -60),
        (make_run_rows([-10, -90], [10, 90], cut_short=True), -82, -90),
    ],
)
def test_summarize_suite_computes_scores(rows, average, final):
    (row,) = summarize_suite(rows)
    assert (row["average"], row["final"]) == pytest.approx((average, final))
    assert np.isnan(row["average_low"])


def test_summarize_suite_prefers_lower_failure_rate():
    rows = (
        make_run_rows([1])
        + make_run_rows([2], seed=1)
        + make_run_rows([9], name="b")
        + make_run_rows([np.nan], seed=1, name="b")
    )
    assert [(row["average"], row["failed"], row["best"]) for row in summarize_suite(rows)] == [
        (1.5, 0, True),
        (9, 1, False),
    ]


@pytest.mark.parametrize("runs", [3, 10])
def test_bootstrap_interval_has_nominal_coverage(runs):
    intervals = np.array([bootstrap_mean_interval(x) for x in np.random.default_rng(1).normal(size=(600, runs))])
    assert 0.925 < np.mean((intervals[:, 1] < 0) & (intervals[:, 2] > 0)) < 0.975


def test_run_suite_reruns_best_setting_on_fresh_seeds():
    rows = run_suite(MOUNTAIN_CAR_ID, {"order": 3, "alpha": [1e-6, 0.004]}, seeds=[3, 1], episodes=40, fresh_seeds=2)
    fresh = [row for row in rows if row["fresh"]]
    expected = run_suite(MOUNTAIN_CAR_ID, {"order": 3, "alpha": 0.004}, seeds=[4, 5], episodes=40)
    assert fresh == [row | {"fresh": True} for row in expected]
    summary = summarize_suite(pd.DataFrame(rows).sample(frac=1, random_state=0))
    assert sorted((row["alpha"], row["fresh"], row["best"]) for row in summary) == [
        (1e-6, False, False),
        (0.004, False, True),
        (0.004, True, True),
    ]


def test_checkpoint_resumes_and_detects_changes(tmp_path):
    started_seeds = []

    def run_resumable_suite(env=MOUNTAIN_CAR_ID, lam=0.9, stop_at=None, **budget):
        def make_agent(env, seed, order):
            if seed == stop_at:
                raise KeyboardInterrupt
            started_seeds.append(seed)
            return SarsaLambda.for_env(env, seed=seed, order=order, alpha=0.004, lam=lam)

        started_seeds.clear()
        budget = {"episodes": 20, "resume": tmp_path / "runs"} | budget
        rows = run_suite(env, {"order": 3}, seeds=[1, 2, 3], agent=make_agent, evaluations=1, workers=1, **budget)
        return repr(rows), [seed for seed in started_seeds if seed]

    with pytest.raises(KeyboardInterrupt):
        run_resumable_suite(stop_at=3)
    expected, _ = run_resumable_suite(resume=None)
    assert [run_resumable_suite(), run_resumable_suite()] == [(expected, [3]), (expected, [])]
    for change in ({"lam": 0.8}, {"episodes": 21}, {"env": lambda: gym.make(MOUNTAIN_CAR_ID, goal_position=0.55)}):
        assert run_resumable_suite(**change)[1] == [1, 2, 3]


def test_checkpoint_key_includes_unvisited_env_state(tmp_path):
    for last_row in ("HHHG", "HHGH", "HHHG"):
        lake = gym.make("FrozenLake-v1", desc=["SHHH", "HHHH", "HHHH", last_row])
        run_suite(lake, seeds=1, episodes=1, resume=tmp_path / "runs")
    with closing(sqlite3.connect(tmp_path / "runs")) as checkpoint:
        assert checkpoint.execute("SELECT count(*) FROM fastabs_runs").fetchone() == (2,)


def test_checkpoint_rejects_unrelated_file(tmp_path):
    (text := tmp_path / "notes.csv").write_text("a,b\n1,2\n")
    sqlite3.connect(tmp_path / "other.db").execute("CREATE TABLE other (a)").connection.close()
    for path in (text, tmp_path / "other.db"):
        before = path.read_bytes()
        with pytest.raises(InputError, match="suite checkpoint"):
            run_suite(MOUNTAIN_CAR_ID, resume=path)
        assert path.read_bytes() == before
