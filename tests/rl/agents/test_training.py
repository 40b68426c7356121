"""Users' agents and subclasses in `train_agent`, `evaluate`, `rollouts` and suites."""

import random
import threading

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from fastabs import DiscoveringAgent, FittedQIteration, InputError, SarsaLambda, rollouts, run_suite, train_agent
from fastabs.envs import CartPole, ContinuousPendulum, MountainCar

MODULE_RNG = np.random.default_rng()


class TextEnv(gym.Env):
    """Its spaces cannot be flattened. Each observation is the same dict, modified in place."""

    observation_space = spaces.Dict({"text": spaces.Text(9)})
    action_space = spaces.Dict({"letter": spaces.Text(1)})

    def reset(self, *, seed=None, options=None):
        self.observation = {"text": ""}
        return self.observation, {}

    def step(self, action):
        self.observation["text"] += action["letter"]
        return self.observation, 1, self.observation["text"] == "ab", len(self.observation["text"]) == 3, {}


class ScriptedAgent:
    def __init__(self, letters):
        self.letters, self.calls = iter(letters), []

    def act(self, state):
        return {"letter": next(self.letters)}

    def update(self, state, action, reward, next_state, next_action, terminated):
        self.calls.append((state["text"], next_state["text"], next_action and next_action["letter"], terminated))

    def end_episode(self):
        self.calls.append("end")


def test_train_agent_passes_raw_transitions():
    agent = ScriptedAgent("abcdefgh")
    history = train_agent(agent, TextEnv(), steps=6)
    assert agent.calls == [
        *[("", "a", "b", False), ("a", "ab", None, True), "end"],
        *[("", "c", "d", False), ("c", "cd", "e", False), ("cd", "cde", "f", False), "end"],
        *[("", "g", "h", False), "end"],
    ]
    np.testing.assert_equal(list(vars(history).values()), [[2, 3, 1], [2, 3, 1], [True, False, False], True])


def test_train_agent_passes_masks():
    class MaskChecker:
        def act(self, state, mask):
            np.testing.assert_array_equal(mask, env.unwrapped.action_mask(state))
            return env.action_space.sample(mask)

        def update(self, state, action, reward, next_state, next_action, terminated, next_mask=None):
            np.testing.assert_array_equal(next_mask, env.unwrapped.action_mask(next_state))

    env = gym.make("Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3")
    assert train_agent(MaskChecker(), env, steps=100, seed=0).returns.tolist() == [-100]  # No illegal action.


def test_train_agent_rejects_object_without_update():
    with pytest.raises(InputError, match="has no update"):
        train_agent(type("Policy", (), {"act": len})(), CartPole(), 1)


class Delegating(SarsaLambda):
    def update(self, *arguments, **keywords):
        self.update_count = getattr(self, "update_count", 0) + 1
        super().update(*arguments, **keywords)


class AlwaysRight(SarsaLambda):
    def act(self, state):
        return 2


def test_overridden_update_learns_as_compiled_loop_does():
    agents = [cls.for_env(CartPole(), seed=0, order=2, alpha=0.01, epsilon=0.1) for cls in (SarsaLambda, Delegating)]
    histories = [train_agent(agent, CartPole(), steps=500, seed=1) for agent in agents]
    np.testing.assert_equal(*map(vars, histories))
    np.testing.assert_allclose(agents[0].weights, agents[1].weights, atol=1e-9)
    assert agents[1].update_count == 500
    with pytest.raises(AttributeError, match="no attribute 'update_count'"):
        agents[0].update_count = 0


def test_overridden_act_takes_effect_everywhere():
    env = gym.wrappers.TransformReward(gym.make("fastabs/MountainCar-v0", max_episode_steps=5), abs)
    agent, record = AlwaysRight.for_env(env, seed=0, order=1), []
    agent.learn(MountainCar(), steps=5, record=record)
    for trajectory in (*record, *rollouts(env, policy=agent), *rollouts(env, policy=agent, greedy=True)):
        assert trajectory.actions.tolist() == [2] * 5
    car = MountainCar(force=0.01)  # Pushing right is enough.
    assert agent.evaluate(car, 3).terminated.all()
    rows = run_suite(car, {"agent": AlwaysRight, "order": 1, "alpha": 0.0}, seeds=1, episodes=2, evaluations=1)
    assert min(rows[0]["return"], rows[1]["greedy_return"]) > -30


class NoisyAgent:
    """It draws from every kind of generator, counts its actions, holds a lock, and has no `greedy`."""

    def __init__(self, env, seed):
        random.seed(seed), np.random.seed(seed)  # noqa: NPY002
        MODULE_RNG.bit_generator.state = np.random.PCG64(seed).state
        closure_rng = np.random.default_rng(seed + 1)
        self.draw = lambda: closure_rng.normal()
        self.env, self.rng, self.lock, self.count = env, np.random.default_rng(seed + 2), threading.Lock(), 0

    def act(self, state):
        self.count += 1
        noise = random.random() + np.random.rand() + MODULE_RNG.normal() + self.rng.normal() + self.draw()  # noqa: NPY002
        return np.float32(np.sin(self.env.action_space.sample() + noise + self.count + state[0]))

    def update(self, *transition):
        self.learn()

    def learn(self):
        self.count += 1


def make_normalized_pendulum():
    return gym.wrappers.NormalizeObservation(ContinuousPendulum(max_episode_steps=20))


@pytest.mark.parametrize("make_env", [lambda: ContinuousPendulum(max_episode_steps=20), make_normalized_pendulum])
def test_evaluations_do_not_affect_protocol_agent(make_env):
    rows = pd.DataFrame(run_suite(make_env, agent=NoisyAgent, seeds=[3], steps=110, evaluations=3, greedy_episodes=2))
    expected = train_agent(NoisyAgent(env := make_env(), 3), env, steps=110, seed=3)
    np.testing.assert_array_equal(rows["return"], expected.returns)
    assert rows["greedy_return"].count() == 3 and rows["cut_short"].iloc[-1]


def test_rollouts_seed_protocol_agent_without_modifying_it():
    agent = NoisyAgent(env := ContinuousPendulum(max_episode_steps=5), 0)
    first, second, third = (rollouts(env, policy=agent, seed=seed)[0].actions for seed in (1, 1, 2))
    assert first.shape == (5, 1) and np.array_equal(first, second) and not np.array_equal(first, third)
    assert agent.count == 0 and MODULE_RNG.random() == np.random.default_rng(0).random()


def test_evaluation_is_greedy_and_uses_training_statistics():
    class Counter(gym.RewardWrapper):
        count = 0

        def reward(self, reward):
            self.count += 1
            return self.count * self.unwrapped.state[0]

    class Agent:
        def act(self, state, greedy=False):
            return 2 * greedy

        def update(self, *transition):
            pass

    def make_env():
        return Counter(MountainCar(max_episode_steps=1, force=1, max_speed=9))

    rows = run_suite(make_env, agent=Agent, seeds=1, episodes=4, evaluations=2, greedy_episodes=1)
    np.testing.assert_allclose([row["return"] for row in rows], [-1.2, -2.4, -3.6, -4.8])
    np.testing.assert_allclose([row["greedy_return"] for row in rows], [np.nan, 3 * 0.5, np.nan, 5 * 0.5], rtol=0.2)


def test_train_agent_rejects_class():
    with pytest.raises(InputError, match="not the class SarsaLambda"):
        train_agent(SarsaLambda, CartPole(), episodes=1)


@pytest.mark.parametrize("method", ["act", "update", "end_episode"])
def test_discovering_agent_rejects_methods_that_it_cannot_call(method):
    agent = type("Custom", (DiscoveringAgent,), {method: lambda self: None})()
    with pytest.raises(InputError, match=f"cannot call Custom.{method}"):
        train_agent(agent, CartPole(), episodes=1, seed=0)


def test_discovering_agent_trains_subclass_without_overrides():
    assert type("Custom", (DiscoveringAgent,), {})(seed=0).learn(CartPole(), steps=5).steps.sum() == 5


def test_rollouts_call_overridden_act_of_fitted_q_iteration():
    class PushRight(FittedQIteration):
        def act(self, state):
            return 2

    env = MountainCar()
    assert rollouts(env, steps=3, policy=PushRight.for_env(env))[0].actions.tolist() == [2, 2, 2]
