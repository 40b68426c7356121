import copy
import io
import os
import pickle
import subprocess
import sys
import types
from contextlib import redirect_stdout
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from numba import njit

from fastabs import CompiledEnv, CompiledVectorEnv, FourierBasis, InputError, SarsaLambda, rollouts
from fastabs.kernels import uniform
from fastabs.rl.core.compiled_env import get_simulator


@njit
def reset(state, random):
    state[0] = uniform(random, 0, 0.5)


@njit
def step(state, action, random):
    state[0] = min(max(state[0] + state[1] * (2 * action - 1) + uniform(random, -0.02, 0.02), 0), 1)
    return -1, state[0] > 0.9


def make_corridor(step=step):
    return CompiledEnv(reset, step, 0, 1, 2, hidden=[0.1], max_episode_steps=100)


def test_compiled_env_passes_gymnasium_checker():
    check_env(make_corridor(), skip_render_check=True)


def test_learn_matches_between_compiled_and_python_loops():
    envs = make_corridor(), gym.Wrapper(make_corridor()), pickle.loads(pickle.dumps(make_corridor()))
    steps = [SarsaLambda(FourierBasis(0, 1), 2, seed=0).learn(env, 200).steps for env in envs]
    assert steps[0].tolist() == steps[1].tolist() == steps[2].tolist()
    assert np.median(steps[0][-50:]) < 10


def test_vector_env_matches_sync_vector_env():
    compiled, sync = CompiledVectorEnv(make_corridor(), 3), gym.vector.SyncVectorEnv([make_corridor] * 3)
    np.testing.assert_array_equal(compiled.reset(seed=0)[0], sync.reset(seed=0)[0])
    for _ in range(30):
        np.testing.assert_equal(compiled.step([1, 1, 0])[:4], sync.step([1, 1, 0])[:4])


def step_out_of_bounds(state, action, random):
    state[100 * action] = 0.0
    return 0.0, False


def test_out_of_bounds_index_raises_index_error():
    with pytest.raises(IndexError):
        rollouts(make_corridor(step_out_of_bounds), seed=0)


def step_unseeded(state, action, random):
    return np.random.random(), False  # noqa: NPY002


def step_without_terminated(state, action, random):
    return -1.0


@pytest.mark.parametrize(
    ("function", "message"),
    [(step_unseeded, "not from np.random"), (step_without_terminated, "cannot compile step"), (3, "Numba function")],
)
def test_constructor_rejects_invalid_step_function(function, message):
    with pytest.raises(InputError, match=message):
        make_corridor(function)


STRIDE, TABLE = 0.1, np.zeros(2)


@njit(cache=True)
def get_stride():
    return STRIDE + TABLE[0]


helpers = types.ModuleType("helpers")
helpers.get_stride = get_stride


def step_with_global(state, action, random):
    return STRIDE + TABLE[0], False


def step_with_cached_helper(state, action, random):
    return get_stride(), False


def step_with_module(state, action, random):
    return helpers.get_stride(), False


def get_first_reward(env):
    env.reset(seed=0)
    return env.step(0)[1]


@pytest.mark.parametrize(
    "function", [step_with_global, njit(step_with_global), step_with_cached_helper, step_with_module]
)
def test_constructor_snapshots_globals(function, monkeypatch):
    get_stride()
    monkeypatch.setitem(globals(), "TABLE", np.zeros(2))
    first = make_corridor(function)
    monkeypatch.setitem(globals(), "STRIDE", 0.25)
    second = make_corridor(function)
    TABLE[0] = 1
    envs = first, copy.deepcopy(first), pickle.loads(pickle.dumps(first)), second, make_corridor(function)
    assert [get_first_reward(env) for env in envs] == [0.1, 0.1, 0.1, 0.25, 1.25]


def test_unchanged_functions_are_compiled_once():
    first, second = (get_simulator(make_corridor(step_with_module))[0] for _ in range(2))
    assert first.get_addresses() == second.get_addresses()


def test_helpers_keep_signatures_and_check_bounds():
    @njit("int64(int64)")
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    @njit
    def get_element(state, index):
        return state[index]

    def step(state, action, random):
        return factorial(3.7) + 0 * get_element(state, 100 * action), False

    env = make_corridor(step)
    assert get_first_reward(env) == 6
    with pytest.raises(IndexError):
        env.step(1)


def test_state_includes_hidden_values():
    env = make_corridor()
    env.state[1] = 0.5
    assert len(rollouts(env, policy=lambda state: 1, seed=0)[0]) <= 2


def test_mismatched_action_space_bypasses_compiled_loop():
    env = make_corridor()
    env.action_space = gym.spaces.Discrete(10**6)
    with pytest.raises(InputError, match="action must be"):
        rollouts(env, seed=0)


def test_envs_match_with_jit_disabled():
    program = """if True:
        import gymnasium as gym
        from fastabs import envs, rollouts
        from tests.rl.core.test_compiled_env import make_corridor
        for name in envs.__all__:
            vector_env = gym.make_vec(f"fastabs/{name}-v0", 2, max_episode_steps=3)
            vector_env.reset(seed=0)
            print([vector_env.step([0, 1]) for _ in range(5)][-1][0].round(5).tolist())
        print(rollouts(make_corridor(), seed=0)[0].states.round(9).tolist())
    """
    interpreted = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", program],
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, cwd=Path(__file__).parents[3],
        capture_output=True, text=True,
    )  # fmt: skip
    with redirect_stdout(io.StringIO()) as compiled:
        exec(program, {})
    assert interpreted.stdout == compiled.getvalue(), interpreted.stderr


@pytest.mark.parametrize("buffer_values", [1, 7, 150, 2**17])
def test_recorder_is_independent_of_buffer_size(buffer_values, monkeypatch):
    monkeypatch.setattr("fastabs.rl.core.recorder._BUFFER_VALUES", buffer_values)
    compiled, in_python = (rollouts(env, steps=1000, seed=0) for env in (make_corridor(), gym.Wrapper(make_corridor())))
    assert len(compiled) > 10
    np.testing.assert_equal(
        [vars(trajectory) for trajectory in compiled], [vars(trajectory) for trajectory in in_python]
    )


def test_recorder_keeps_episodes_before_error():
    def step_with_nan_reward(state, action, random):
        state[1] += 1
        return (np.nan if state[1] == 12 else -1.0), state[1] % 5 == 0

    env, record = CompiledEnv(reset, step_with_nan_reward, 0, 1, 2, hidden=[0]), []
    with pytest.raises(InputError, match="reward"):
        SarsaLambda(FourierBasis(0, 1), 2).learn(env, 5, record=record)
    assert [trajectory.rewards.tolist() for trajectory in record] == [[-1] * 5] * 2


def test_lookahead_is_independent_of_block_size(monkeypatch):
    env, states = make_corridor(), np.linspace(0, 1, 50)[:, None]
    expected = env.lookahead(states, 1)
    monkeypatch.setattr("fastabs.rl.core.compiled_env._BLOCK_VALUES", 14)
    np.testing.assert_equal(env.lookahead(states, 1), expected)
    assert len(np.unique((expected[1] - states)[:40].round(9))) == 40


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports need Python 3.15")
def test_functions_may_use_lazy_imports():
    source = """
lazy import math
lazy from fastabs.kernels import uniform
def reset(state, random):
    state[0] = uniform(random, 4.0, 4.0)
def step(state, action, random):
    return math.sqrt(state[0]), True
"""
    exec(source, namespace := {"__name__": "user_module"})
    assert rollouts(CompiledEnv(namespace["reset"], namespace["step"], 0, 9, 2))[0].rewards.tolist() == [2]
