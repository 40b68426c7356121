"""Saving, pickling and multiprocessing of agents."""

import copy
import multiprocessing
import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import fastabs
from fastabs import Abstraction, InputError, Option, OptionAgent, SarsaLambda, rollouts
from fastabs.envs import Acrobot, Playroom

FORMAT_1_AGENT = Path(__file__).parents[2] / "data" / "format-1" / "agent.npz"


def make_agents():
    basis, variables = Playroom.task_features()
    angles = Acrobot.angles()
    return [
        (SarsaLambda(basis, 13, abstraction=variables, epsilon=0.1, seed=0), Playroom(max_episode_steps=50)),
        (SarsaLambda(angles.basis(2), 3, abstraction=angles, true_online=True, lam=0.7, seed=0), Acrobot()),
    ]


def replay_steps(agent, episode, steps):
    for t in steps:
        agent.update(episode.states[t], episode.actions[t], -1, episode.states[t + 1], episode.actions[t + 1], 0)


def save_and_load(agent, directory):
    agent.save(directory / "agent")
    return fastabs.load(directory / "agent")


@pytest.mark.parametrize("agent_index", [0, 1])
@pytest.mark.parametrize(
    "round_trip", [save_and_load, lambda a, _: pickle.loads(pickle.dumps(a)), lambda a, _: copy.deepcopy(a)]
)
def test_round_trip_resumes_exactly_mid_episode(agent_index, round_trip, tmp_path):
    agent, env = make_agents()[agent_index]
    (episode,) = rollouts(env, seed=0)
    agent.learn(env, 3)
    replay_steps(agent, episode, range(10))
    restored = round_trip(agent, tmp_path)
    for learner in (agent, restored):
        replay_steps(learner, episode, range(10, 20))
        learner.learn(env, 3)
    np.testing.assert_array_equal(restored.weights, agent.weights)
    assert not np.shares_memory(restored.weights, agent.weights)


def test_load_requires_python_projection(tmp_path):
    abstraction = Abstraction("mine", lambda states: states[:, :1], 0, 1)
    agent = SarsaLambda(abstraction.basis(1), 1, abstraction=abstraction)
    agent.weights = [[2, 1]]
    agent.save(tmp_path / "agent.npz")
    with pytest.raises(InputError, match="pass it again as project="):
        fastabs.load(tmp_path / "agent.npz")
    assert fastabs.load(tmp_path / "agent.npz", project=abstraction.project).q_values([0, 9]) == [3]


def test_load_restores_format_1_agent():
    agent = fastabs.load(FORMAT_1_AGENT)
    settings = agent.alpha, agent.gamma, agent.lam, agent.epsilon, agent.true_online, agent.scale_alpha
    assert settings == (0.01, 0.99, 0.8, 0.25, True, True)
    assert agent.abstraction == Playroom.abstractions()[-1]
    # The file was saved after the first ten of these steps.
    expected = make_format_1_agent(steps=20)
    replay_steps(agent, make_format_1_episode(), range(10, 20))
    np.testing.assert_allclose(agent.weights, expected.weights, atol=1e-12)
    state = np.full(18, 0.5)
    assert [agent.act(state) for _ in range(50)] == [expected.act(state) for _ in range(50)]


def make_format_1_episode():
    states = (np.arange(21 * 18).reshape(21, 18) * 0.618) % 1
    return fastabs.Trajectory(states, 8 + np.arange(21) % 4, -np.ones(21), states[-1], False)


def make_format_1_agent(steps):
    hand_ball = Playroom.abstractions()[-1]
    settings = {"alpha": 0.01, "gamma": 0.99, "lam": 0.8, "epsilon": 0.25, "true_online": True}
    agent = SarsaLambda(hand_ball.basis(2), 13, abstraction=hand_ball, seed=0, **settings)
    replay_steps(agent, make_format_1_episode(), range(steps))
    return agent


def train_weights(agent, env):
    agent.learn(env, 3)
    return agent.weights.tolist()


def step_once(env):
    return env.step([1, 2])[0].tolist()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_pickled_objects_work_in_subprocess(method):
    basis, variables = Playroom.task_features()
    options = [Option("left", 0), Option("right", 1), Playroom.interaction()]
    jobs = [*make_agents(), (OptionAgent(basis, options, abstraction=variables, seed=0), make_agents()[0][1])]
    jobs.append((make_agents()[1][0], gym.make("fastabs/Acrobot-v0")))
    vector_env = gym.make_vec("fastabs/Playroom-v0", 2)
    vector_env.reset(seed=0)
    for job in jobs:
        train_weights(*job)  # Caches process-local addresses, which must not be pickled.
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.starmap(train_weights, jobs) == [train_weights(*job) for job in jobs]
        assert pool.apply(step_once, [vector_env]) == step_once(vector_env)
        np.testing.assert_array_equal(pool.apply(basis, [basis.low]), basis(basis.low))
