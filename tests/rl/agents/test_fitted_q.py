import pickle
from dataclasses import replace
from functools import cache

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from fastabs import Abstraction, FittedQIteration, FourierBasis, InputError, TileCoding, Trajectory, load, rollouts
from fastabs.envs import CartPole, MountainCar, Pendulum, PuddleWorld
from fastabs.rl.agents.fitted_q.selection import sample_transitions
from fastabs.rl.agents.fitted_q.transitions import TERMINAL, Transitions


def make_episode(states, actions, rewards, terminated):
    states = np.reshape(states, (len(rewards) + 1, -1)).astype(float)
    return Trajectory(states[:-1], np.array(actions), np.array(rewards, float), states[-1], terminated)


@cache
def record_cart_pole():
    return rollouts(CartPole(), steps=600, seed=0)


def fit_cart_pole(data, **settings):
    defaults = {"basis": FourierBasis([-3] * 4, [3] * 4, 1, out_of_bounds="clip"), "iterations": 12, "seed": 0}
    return FittedQIteration.for_env(CartPole(), **defaults | settings).fit(data)


def test_table_matches_value_iteration_on_empirical_model():
    rng = np.random.default_rng(0)
    states, actions, rewards = rng.integers(5, size=401), rng.integers(3, size=400), rng.normal(size=400)
    expected = np.zeros((5, 3))
    for _ in range(200):
        targets = rewards + 0.8 * expected.max(axis=1)[states[1:]]
        expected = np.array([[targets[(states[:-1] == s) & (actions == a)].mean() for a in range(3)] for s in range(5)])
    agent = FittedQIteration(Discrete(5), Discrete(3, start=-1), gamma=0.8, ridge=1e-9, iterations=200)
    agent.fit(make_episode(states, actions - 1, rewards, False))
    np.testing.assert_allclose(agent.q_values(np.arange(5)[:, None]), expected, atol=1e-6)
    assert [agent.act(state) for state in range(5)] == list(expected.argmax(axis=1) - 1)


def test_dense_basis_matches_naive_iteration():
    data, gamma, ridge = record_cart_pole(), 0.99, 2.0
    agent = fit_cart_pole(data, iterations=3, ridge=ridge)
    states, actions = np.vstack([e.states for e in data]), np.concatenate([e.actions for e in data])
    successors = np.vstack([np.vstack([e.states[1:], e.final_state]) for e in data])
    continues = np.concatenate([np.append(np.ones(len(e) - 1), not e.terminated) for e in data])
    scales = 1 / (1 + np.sum(agent.basis.coefficients**2, axis=1))
    scales /= np.sqrt(np.mean(agent.basis(states) ** 2 @ scales**2))
    features, weights = agent.basis(states) * scales, np.zeros((2, 16))

    def solve_ridge(x, y, penalty):
        return np.linalg.solve(x.T @ x + penalty * np.eye(16), x.T @ y)

    for k in range(1, 4):
        values = (agent.basis(successors) * scales @ weights.T).max(axis=1)
        targets = (1 + gamma * continues * values).clip(0, (1 - gamma**k) / (1 - gamma))
        shared = solve_ridge(features, targets, 0.01)
        residuals = targets - features @ shared
        weights = shared + [solve_ridge(features[actions == a], residuals[actions == a], ridge) for a in range(2)]
    np.testing.assert_allclose(agent.q_values(states), features @ weights.T, atol=1e-3)


@pytest.mark.parametrize("space", [Discrete(1), Box(0, 1)], ids=["table", "fourier"])
@pytest.mark.parametrize(("terminated", "expected"), [(True, 1), (False, 2)])
def test_only_truncation_bootstraps(space, terminated, expected):
    data = [make_episode([0, 0], [0], [1], terminated)] * 50
    agent = FittedQIteration(space, Discrete(1), gamma=0.5, iterations=40).fit(data)
    assert agent.q_values([0]) == pytest.approx([expected], abs=1e-3)


def test_unknown_final_state_drops_last_transition():
    episode = replace(make_episode([0, 0, 0], [0, 0], [1, 1000], False), final_state=None)
    agent = FittedQIteration(Discrete(1), Discrete(1), gamma=0.5, iterations=40).fit(episode)
    assert agent.q_values(0) == pytest.approx([2])


def test_terminal_state_may_be_outside_basis():
    assert FittedQIteration(Discrete(2), Discrete(1)).fit(make_episode([1, 99], [0], [3], True)).q_values(1) == [3]


def test_table_avoids_states_and_actions_without_data():
    data = [make_episode([0, 1], [0], [-1], False), make_episode([0, 2, 2], [1, 1], [-1, -5], True)]
    agent = FittedQIteration(Discrete(3), Discrete(3)).fit(data)
    assert agent.act(0) == 1
    assert np.all(agent.weights[2] < agent.weights[:2].max(axis=0))
    assert agent.act(0, mask=[0, 0, 1]) == 2


@pytest.mark.parametrize(
    ("env", "steps", "minimum"),
    [(CartPole(), 5000, 425), (Pendulum(), 10_000, -200), (PuddleWorld(), 20_000, -40)],
    ids=["cart_pole", "pendulum", "puddle_world"],
)
def test_default_learns_from_random_actions(env, steps, minimum):
    agent = FittedQIteration.for_env(env, seed=0).fit(rollouts(env, steps=steps, seed=0))
    assert agent.evaluate(env, 30, seed=0).returns.mean() > minimum


@pytest.mark.parametrize(("terminal_count", "expected_frequency"), [(9, 1), (10, 0.5), (100, 0.5)])
def test_models_keep_all_terminal_transitions_only_if_rare(terminal_count, expected_frequency):
    rng = np.random.default_rng(0)
    is_terminal = rng.permutation(100) < terminal_count
    successors, action_slices = np.where(is_terminal, TERMINAL, 0), {0: slice(0, 40), 1: slice(40, 100)}
    transitions = Transitions(np.zeros((100, 1)), np.ones(100), successors, action_slices, np.array([0]))
    samples = [sample_transitions(transitions, rng) for _ in range(400)]
    assert all(first.max() < 40 <= second.min() for first, second in samples)
    frequencies = np.bincount(np.concatenate([np.concatenate(sample) for sample in samples])) / len(samples)
    np.testing.assert_allclose(frequencies, np.where(is_terminal, expected_frequency, 0.5), atol=0.1)


def test_table_learns_stochastic_task():
    env = gym.make("FrozenLake-v1")
    agent = FittedQIteration.for_env(env, seed=0).fit(rollouts(env, steps=10_000, seed=0))
    assert agent.evaluate(env, 100, seed=0).returns.mean() > 0.55


def test_tile_coding_learns_contextual_choice():
    rng = np.random.default_rng(0)
    states, actions = rng.random(2001), rng.integers(2, size=2000)
    data = make_episode(states, actions, actions == (states[:-1] > 0.5), False)
    agent = FittedQIteration(Box(0, 1), Discrete(2), basis=TileCoding(0, 1), gamma=0.5, iterations=40, ridge=1).fit(
        data
    )
    np.testing.assert_allclose(agent.q_values([[0.2], [0.8]]), [[2, 1], [1, 2]], atol=0.05)


def test_data_layouts_give_same_weights(tmp_path):
    data = record_cart_pole()
    minari = [
        {
            "observations": np.vstack([e.states, e.final_state]),
            "actions": e.actions,
            "rewards": e.rewards,
            "terminations": (np.arange(len(e)) == len(e) - 1) & e.terminated,
        }
        for e in data
    ]
    frame = pd.concat(
        pd.DataFrame(
            {f"x{i}": e["observations"][:-1, i] for i in range(4)}
            | {f"next_x{i}": e["observations"][1:, i] for i in range(4)}
            | {"episode": index, "push": e["actions"], "reward": e["rewards"], "terminated": e["terminations"]}
        )
        for index, e in enumerate(minari)
    )
    frame.to_csv(tmp_path / "steps.csv", index=False)
    agent = fit_cart_pole(data)
    expected = agent.weights.copy()
    np.testing.assert_array_equal(agent.fit(minari).weights, expected)
    for table in (frame, tmp_path / "steps.csv"):
        np.testing.assert_allclose(agent.fit(table, action="push").weights, expected, atol=1e-4)


def test_fit_is_equivariant_to_units():
    data = record_cart_pole()
    scaled = [
        replace(e, states=e.states * 8, final_state=e.final_state * 8, rewards=e.rewards * 2.0**200) for e in data
    ]
    agent, scaled_agent = (fit_cart_pole(episodes, basis=None) for episodes in (data, scaled))
    np.testing.assert_allclose(scaled_agent.q_values(scaled[0].states) / 2.0**200, agent.q_values(data[0].states))


@pytest.mark.parametrize("project", [[1], [[0, 1]], lambda states: states[:, 1:]], ids=["index", "matrix", "function"])
def test_abstraction_restricts_variables_and_actions(project, tmp_path):
    rng = np.random.default_rng(0)
    states, actions = rng.random((601, 2)), rng.integers(3, size=600)
    data = make_episode(states, actions, np.where(actions == 1, 100, (actions == 2) == (states[:-1, 1] > 0.5)), False)
    abstraction = Abstraction("second", project, 0, 1, actions=[2, 0])
    agent = FittedQIteration(Box(0, 1, (2,)), Discrete(3), abstraction=abstraction, gamma=0.5, seed=0).fit(data)
    agent.save(tmp_path / "agent.npz")
    for policy in (agent, load(tmp_path / "agent.npz", project=project)):
        assert (policy.actions, policy.act([9, 0.2]), policy.act([-9, 0.8])) == ((2, 0), 0, 2)
        assert policy.q_values([0, 0.2]).max() < 3


def test_multi_discrete_actions_survive_saving(tmp_path):
    actions = np.random.default_rng(0).integers([1, 0], [3, 3], (100, 2))
    data = make_episode(np.zeros(101), actions, (actions == [2, 1]).all(axis=1), False)
    FittedQIteration(Discrete(1), MultiDiscrete([2, 3], start=[1, 0])).fit(data).save(tmp_path / "agent.npz")
    assert load(tmp_path / "agent.npz").act(0).tolist() == [2, 1]


def test_copies_act_and_refit_like_original(tmp_path):
    data, env = record_cart_pole(), CartPole()
    agent = fit_cart_pole(data, basis=None)
    agent.save(tmp_path / "agent.npz")
    copies = load(tmp_path / "agent.npz"), pickle.loads(pickle.dumps(agent))
    (episode,) = rollouts(env, policy=agent, seed=0)
    for restored in copies:
        assert repr(restored) == repr(agent)
        assert [restored.act(state) for state in episode.states] == episode.actions.tolist()
    np.testing.assert_array_equal(copies[0].fit(data[:9]).weights, agent.fit(data[:9]).weights)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "at least one transition"),
        (make_episode([0, 1], [2], [1], True), r"trajectory 0: actions\[0\] must be an integer from 0 to 1, not 2"),
        (make_episode([0, 1], [0.5], [1], True), "not 0.5"),
        (make_episode([0, 0, 1, 1], [0], [1], True), "states must have shape"),
        (make_episode([0, 1], [0], [np.nan], True), "rewards"),
        (make_episode([0, 1], [0], [0], True), "rewards in data are 0"),
        (make_episode([5, 1], [0], [1], True), "TableBasis requires an integer"),
        ({"state": [0, 1], "reward": [1, 1]}, "actions must have one value"),
    ],
)
def test_fit_rejects_invalid_data(data, message):
    with pytest.raises(InputError, match=message):
        FittedQIteration(Discrete(2), Discrete(2)).fit(data)


@pytest.mark.parametrize(
    "settings", [{"gamma": 2}, {"ridge": 0}, {"iterations": 0}, {"basis": "tiles"}, {"basis": FourierBasis(0, 1)}]
)
def test_constructor_rejects_invalid_settings(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        FittedQIteration.for_env(CartPole(), **settings)


def test_unfitted_agent_and_continuous_actions_raise():
    with pytest.raises(InputError, match="not fitted"):
        FittedQIteration.for_env(CartPole()).act(np.zeros(4))
    with pytest.raises(InputError, match="Discrete actions"):
        FittedQIteration(Box(0, 1), Box(0, 1))


def test_fit_rejects_text_actions():
    table = {"x": [0.0, 0.1], "v": [0.0, 0.0], "action": ["left", "right"], "reward": [-1, -1], "episode": [0, 0]}
    with pytest.raises(InputError, match="must hold the environment's action ids"):
        FittedQIteration.for_env(MountainCar()).fit(table)


def test_evaluate_calls_an_overridden_act():
    class Pumping(FittedQIteration):
        def act(self, state):
            return 2 if state[1] > 0 else 0

    assert Pumping.for_env(MountainCar()).evaluate(MountainCar(), 3, seed=0).terminated.all()
