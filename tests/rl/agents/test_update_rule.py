import pickle

import numpy as np
import pytest

from bench.agents.tasks import Chain
from examples.update_rule import tree_backup
from fastabs import DivergenceError, FourierBasis, InputError, SarsaLambda, TileCoding, load, rollouts
from fastabs.envs import MountainCar


def update_true_online(step, reward, discount, next_action):
    value, next_value = step.compute_value(), step.get_next_values()[next_action]
    change = value - step.memory[0]
    step.add_to_traces(1 - step.compute_trace_product())
    step.add_to_weights(-change)
    step.update_weights(reward + discount * next_value - value + change)
    step.decay_traces(discount * step.scalars.lam)
    step.memory[0] = next_value


def update_greedy_gq(step, reward, discount, next_action):
    best = np.argmax(step.get_next_values())
    delta = reward + discount * step.get_next_values()[best] - step.compute_value()
    correction = step.compute_auxiliary_value()
    step.add_to_weights(delta)
    step.add_next_to_weights(best, -discount * correction)
    step.add_to_auxiliary(delta - correction)


@pytest.mark.parametrize("settings", [{"order": 3, "alpha": 0.005}, {"basis": "tiles", "alpha": 0.05}])
def test_update_rule_reproduces_the_builtin_update(settings):
    builtin, custom = (
        SarsaLambda.for_env(MountainCar(), seed=0, epsilon=0.1, **settings, **rule)
        for rule in ({"true_online": True}, {"update_rule": update_true_online})
    )
    for agent in (builtin, custom):
        agent.weights = np.random.default_rng(0).normal(size=agent.weights.shape)
        agent.learn(MountainCar(), 3)
    np.testing.assert_allclose(custom.weights, builtin.weights, atol=1e-8)


@pytest.mark.parametrize("basis", [FourierBasis(0, 6, 3), TileCoding(0, 6, 2, 3)], ids=["dense", "sparse"])
def test_gradient_td_rule_matches_naive(basis):
    agent = SarsaLambda(basis, 2, alpha=0.1, gamma=0.9, scale_alpha=False, update_rule=update_greedy_gq)
    agent.weights = weights = np.random.default_rng(0).normal(size=agent.weights.shape)
    auxiliary = np.zeros_like(weights)
    for episode in rollouts(Chain(6), 8, seed=0):
        next_states = [*episode.states[1:], episode.final_state]
        for t, (state, action, reward) in enumerate(zip(episode.states, episode.actions, episode.rewards, strict=True)):
            is_last, phi, next_phi = t + 1 == len(episode), basis(state), basis(next_states[t])
            agent.update(state, action, reward, next_states[t], 0, is_last)
            discount, best = 0.9 * (not is_last), np.argmax(weights @ next_phi)
            delta = reward + discount * weights[best] @ next_phi - weights[action] @ phi
            correction = auxiliary[action] @ phi
            weights[action] += 0.1 * delta * phi
            weights[best] -= 0.1 * discount * correction * next_phi
            auxiliary[action] += 0.1 * (delta - correction) * phi
    np.testing.assert_allclose(agent.weights, weights, atol=1e-10)


def test_update_rule_learns_without_settings_and_resumes(tmp_path):
    agent = SarsaLambda.for_env(MountainCar(), update_rule=tree_backup, seed=0)
    agent.learn(MountainCar(), 400)
    agent.save(tmp_path / "agent.npz")
    with pytest.raises(InputError, match="update_rule="):
        load(tmp_path / "agent.npz")
    copies = agent, load(tmp_path / "agent.npz", update_rule=tree_backup), pickle.loads(pickle.dumps(agent))
    returns = [each.learn(MountainCar(), 20).returns.tolist() for each in copies]
    assert returns[0] == returns[1] == returns[2]
    assert np.mean(returns[0]) > -160


def read_past_the_values(step, reward, discount, next_action):
    step.update_weights(step.get_next_values()[3])


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"update_rule": "sarsa"}, InputError, "must be a Numba function"),
        ({"update_rule": lambda step: None}, InputError, "cannot compile update_rule"),
        ({"update_rule": tree_backup, "traces": "dutch"}, InputError, "maintains the traces"),
        ({"update_rule": read_past_the_values}, IndexError, "out of bounds"),
        ({"update_rule": tree_backup, "alpha": 50}, DivergenceError, "diverged"),
    ],
)
def test_update_rule_reports_misuse(settings, error, message):
    with pytest.raises(error, match=message):
        SarsaLambda.for_env(MountainCar(), order=2, seed=0, **settings).learn(MountainCar(), 5)
