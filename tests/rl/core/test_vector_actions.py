"""Box and MultiDiscrete actions in `Spaces`, both episode loops, and compiled and vector environments."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete

from fastabs import CompiledEnv, CompiledVectorEnv, InputError, rollouts
from fastabs.kernels import uniform
from fastabs.rl.core.spaces import Spaces

BOX = Box(np.float32([-1, 2]), np.float32([1, 5]))
MULTI_DISCRETE = MultiDiscrete([3, 4], start=[-1, 2])
each_space = pytest.mark.parametrize("space", [BOX, MULTI_DISCRETE], ids=["box", "multi_discrete"])


def reset(state, random):
    state[0], state[1] = uniform(random, 0.0, 1.0), 0.0


def step(state, action, random):
    state[0] += action[0]
    state[1] += action[1]
    return action[0] * uniform(random, 0.0, 1.0), state[1] > 30


def make_env(space):
    return CompiledEnv(reset, step, [-np.inf] * 2, np.inf, action_space=space, max_episode_steps=9)


class ActionChecker(gym.Wrapper):
    """Forces the Python loop, and reports `info` at each step."""

    def __init__(self, env, **info):
        super().__init__(env)
        self.info = info

    def reset(self, **keywords):
        return self.env.reset(**keywords)[0], self.info

    def step(self, action):
        assert action in self.action_space and action.dtype == self.action_space.dtype
        return *self.env.step(action)[:4], self.info


def test_flat_index_is_row_major_and_invertible():
    spaces = Spaces.from_action_space(2, MULTI_DISCRETE)
    expected = np.array(list(itertools.product([-1, 0, 1], [2, 3, 4, 5])))
    assert spaces.n_actions == 12
    np.testing.assert_array_equal([spaces.decode_action(index) for index in range(12)], expected)
    assert [spaces.check_action(action, "action") for action in expected] == list(range(12))
    np.testing.assert_array_equal(spaces.encode_actions(expected), range(12))


@each_space
def test_compiled_loop_matches_python_loop(space):
    compiled, interpreted = (rollouts(env, 20, seed=0) for env in (make_env(space), ActionChecker(make_env(space))))
    for actual, expected in zip(compiled, interpreted, strict=True):
        np.testing.assert_equal(vars(actual), vars(expected))
        assert actual.actions.dtype == expected.actions.dtype == (np.float64 if space is BOX else np.int64)
        np.testing.assert_allclose(actual.states[0] + actual.actions.sum(axis=0), actual.final_state)


def test_random_policy_matches_box_sample():
    space = Box(np.float32([-1, 2, -np.inf, -np.inf]), np.float32([3, np.inf, -1, np.inf]))
    actions = np.vstack([each.actions for each in rollouts(make_env(space), steps=20_000, seed=0)])
    np.testing.assert_allclose(actions.mean(axis=0), [1, 3, -2, 0], atol=0.05)
    np.testing.assert_allclose(actions.std(axis=0), [4 / 12**0.5, 1, 1, 1], atol=0.05)


@pytest.mark.parametrize("space", [MultiDiscrete([3] * 50), MultiBinary([2, 3])])
def test_random_policy_covers_each_component(space):
    actions = np.vstack([each.actions for each in rollouts(ActionChecker(make_env(space)), steps=200, seed=0)])
    assert {tuple(np.unique(column)) for column in actions.T} == {(0, 1) if space.shape == (2, 3) else (0, 1, 2)}


@pytest.mark.parametrize(
    "mask", [(np.int8([1, 0, 1]), np.int8([0, 0, 1, 0])), [1, 0, 1, 0, 0, 1, 0], np.isin(range(12), [2, 10])]
)
def test_random_policy_respects_multi_discrete_mask(mask):
    trajectories = rollouts(ActionChecker(make_env(MULTI_DISCRETE), action_mask=mask), 5, seed=0)
    assert {tuple(action) for each in trajectories for action in each.actions} == {(-1, 4), (1, 4)}


@each_space
def test_function_policy_returns_vector(space):
    (trajectory,) = rollouts(make_env(space), policy=lambda state: [1, 3], seed=0)
    np.testing.assert_array_equal(trajectory.actions, [[1, 3]] * 9)


@pytest.mark.parametrize(
    ("space", "action", "message"),
    [
        (BOX, 1, r"action must have shape \(2,\)"),
        (BOX, [0, np.nan], "action must be finite"),
        (MULTI_DISCRETE, [0, 6], "action must be in MultiDiscrete"),
        (MULTI_DISCRETE, [0.5, 2], "action must be in MultiDiscrete"),
    ],
)
def test_invalid_action_is_rejected(space, action, message):
    env = make_env(space)
    env.reset()
    with pytest.raises(InputError, match=message):
        env.step(action)
    with pytest.raises(InputError, match=message):
        rollouts(env, policy=lambda state: action)


@each_space
def test_lookahead_takes_vector_action(space):
    np.testing.assert_array_equal(make_env(space).lookahead([[0, 0], [5, 5]], [1, 2])[1], [[1, 2], [6, 7]])


@each_space
def test_vector_env_matches_sync_vector_env(space):
    envs = CompiledVectorEnv(make_env(space), 3), gym.vector.SyncVectorEnv([lambda: make_env(space)] * 3)
    assert envs[0].action_space == envs[1].action_space
    np.testing.assert_equal(*(env.reset(seed=4) for env in envs))
    envs[0].action_space.seed(0)
    for _ in range(40):
        actions = envs[0].action_space.sample()
        np.testing.assert_equal(*(env.step(actions) for env in envs))
