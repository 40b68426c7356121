import pickle

import gymnasium as gym
import numpy as np
import pytest

from fastabs import InputError, QLambda, rollouts, run_suite, summarize_suite
from fastabs.envs import CartPole, ContinuousPendulum
from fastabs.rl.agents.factory import make_agent
from fastabs.rl.core.isolation import EnvTemplate
from fastabs.rl.suites.checkpoint import Checkpoint


class ConstantAgent:
    def __init__(self, env, action=0):
        self.action = action

    def act(self, state):
        return self.action

    def update(self, *transition):
        pass


class RandomAgent(ConstantAgent):
    def __init__(self, env):
        self.act = lambda state: env.action_space.sample()


def test_agent_classes_are_a_grid_axis():
    grids = [{"agent": [ConstantAgent, QLambda]}, {"agent": ConstantAgent, "action": [0, 1]}]
    rows = run_suite("fastabs/CartPole-v0", grids, seeds=[1], episodes=1)
    labels = [(row["agent"], row["action"]) for row in rows]
    assert labels == [("ConstantAgent", None), ("QLambda", None), ("ConstantAgent", 0), ("ConstantAgent", 1)]
    assert rows[0]["return"] == rows[2]["return"] != rows[3]["return"]


@pytest.mark.parametrize("source", ["fastabs/CartPole-v0", "CartPole-v1", CartPole, CartPole(), lambda: CartPole()])
def test_env_parameters_are_grid_axes(source):
    grid = {"env.force_mag": [None, 1000.0], "env.max_episode_steps": 4, "action": [0, 1]}
    rows = run_suite(source, grid, agent=ConstantAgent, seeds=1, episodes=1)
    assert [(row["env.force_mag"], row["steps"]) for row in rows] == [(None, 4), (None, 4), (1000, 2), (1000, 2)]
    assert [row["env.force_mag"] for row in summarize_suite(rows) if row["best"]] == [None, 1000]


@pytest.mark.parametrize("source", ["fastabs/CartPole-v0", "CartPole-v1", CartPole()])
def test_unknown_env_parameter_is_rejected(source):
    with pytest.raises(InputError, match="gravty"):
        run_suite(source, {"env.gravty": 1})


def test_unknown_agent_setting_is_rejected():
    with pytest.raises(InputError, match="unexpected keyword argument 'alpha'"):
        run_suite(CartPole(), {"alpha": 1}, agent=ConstantAgent)


def test_box_actions_use_policy_search(tmp_path):
    def run_pendulum_suite(**options):
        rows = run_suite(ContinuousPendulum, {"learner": [None, "ars", "npg"]}, seeds=[1], steps=8000, **options)
        return np.reshape([row["return"] for row in rows], (3, -1))

    returns, checkpoint = run_pendulum_suite(evaluations=3, resume=tmp_path / "runs"), Checkpoint(tmp_path / "runs")
    np.testing.assert_array_equal(returns, run_pendulum_suite())
    np.testing.assert_array_equal(returns, run_pendulum_suite(evaluations=3, resume=checkpoint))
    expected = make_agent(ContinuousPendulum(), seed=1).learn(ContinuousPendulum(), steps=8000)
    np.testing.assert_array_equal(returns[0], expected.returns)
    assert checkpoint.reused_count == 3 and not np.array_equal(returns[1], returns[2])


def change_pendulum(env):
    env.model.opt.gravity[2], env.frame_skip = -1.0, 3


@pytest.mark.parametrize(
    ("module", "env_id", "change_env"),
    [
        ("mujoco", "InvertedPendulum-v5", change_pendulum),
        ("Box2D", "LunarLander-v3", lambda env: setattr(env, "gravity", -2.0)),
        ("Box2D", "BipedalWalker-v3", lambda env: setattr(env.world, "gravity", (0, -2))),
    ],
)
def test_ezpickle_env_keeps_later_changes(module, env_id, change_env):
    def make_env():
        env = gym.make(env_id, max_episode_steps=15)
        change_env(env.unwrapped)
        return env

    def get_returns(source, **options):
        return [row["return"] for row in run_suite(source, agent=RandomAgent, seeds=1, episodes=3, **options)]

    pytest.importorskip(module)
    expected = get_returns(make_env)
    assert expected != get_returns(gym.make(env_id, max_episode_steps=15))
    assert expected == get_returns(make_env()) == get_returns(make_env(), evaluations=2, greedy_episodes=1)
    envs = make_env(), pickle.loads(pickle.dumps(EnvTemplate(make_env())))()
    np.testing.assert_array_equal(*(rollouts(env, seed=0)[0].states for env in envs))
