"""Each basis, target and trace type: reference equivalence, serialization, and use as an option policy."""

import copy
from itertools import product

import gymnasium as gym
import numpy as np
import pytest

import fastabs
from fastabs import (
    Abstraction,
    CustomBasis,
    FourierBasis,
    InputError,
    Option,
    OptionAgent,
    QLambda,
    RadialBasis,
    SarsaLambda,
    TableBasis,
    TileCoding,
)
from fastabs._utils.errors import DivergenceError
from fastabs.envs import CartPole, MountainCar
from fastabs.kernels import integer
from fastabs.rl.agents.td import LEARNERS
from tests.naive import rl as naive


def reset_torus(state, random):
    state[0], state[1], state[2] = integer(random, 4), integer(random, 4), 0


def step_torus(state, action, random):
    """A 4 × 4 torus that terminates after 120 steps, long enough to renormalize sparse traces."""
    state[action % 2] = (state[action % 2] + 1 + action // 2) % 4
    state[2] += 1
    return -state[0] * state[1] - action, state[2] == 120


def write_monomials(x, out):
    out[0], out[1], out[2] = 1.0, x[0] / 3, x[0] * x[1] / 9


def write_row_and_column(x, out):
    out[0], out[1] = x[0], 4 + x[1]


LOW, HIGH = np.zeros(2), np.full(2, 3)
BASES = {
    "coupled": FourierBasis(LOW, HIGH, 2, coupling=1),
    "radial": RadialBasis(LOW, HIGH, 3),
    "custom dense": CustomBasis(write_monomials, LOW, HIGH, 3),
    "tiles": TileCoding(LOW, HIGH, 3, 2),
    "table": TableBasis(LOW, HIGH),
    "custom sparse": CustomBasis(write_row_and_column, LOW, HIGH, 8, active=2),
}
RULES = [
    (name, learner, traces)
    for name, learner in product(BASES, LEARNERS)
    for traces in ("accumulating", "dutch", *["replacing", "clearing"] * BASES[name].sparse)
]
PAIRS = list(zip(BASES, [*LEARNERS] * 2, strict=True))


@pytest.fixture(scope="module")
def torus():
    return fastabs.CompiledEnv(reset_torus, step_torus, LOW, HIGH, 3, hidden=[0])


@pytest.mark.parametrize(("name", "learner", "traces"), RULES)
def test_update_rule_matches_reference(torus, name, learner, traces):
    basis, settings, episodes = BASES[name], {"gamma": 0.97, "lam": 0.8, "epsilon": 0.3}, []
    compiled, stepwise = (LEARNERS[learner](basis, 3, alpha=0.02, traces=traces, seed=0, **settings) for _ in "ab")
    compiled.weights = stepwise.weights = initial_weights = np.random.default_rng(0).normal(size=compiled.weights.shape)
    compiled.learn(torus, 3, record=episodes)
    for episode in episodes:
        states, actions = [*episode.states, episode.final_state], [*episode.actions, None]
        for t, reward in enumerate(episode.rewards):
            stepwise.update(states[t], actions[t], reward, states[t + 1], actions[t + 1], t == 119)
    step_sizes = 0.02 / np.maximum(np.linalg.norm(basis.coefficients, axis=1), 1) if name == "coupled" else 0.02
    expected = naive.replay_episodes(basis, initial_weights, episodes, learner, traces, step_sizes, **settings)
    np.testing.assert_allclose(compiled.weights, expected, atol=1e-9)
    np.testing.assert_allclose(stepwise.weights, expected, atol=1e-9)
    np.testing.assert_allclose(compiled.q_values(states), basis(states) @ expected.T, atol=1e-8)


@pytest.mark.parametrize("alpha", [None, 0.02])
@pytest.mark.parametrize(("name", "learner"), PAIRS)
def test_saved_agent_resumes_exactly_mid_episode(torus, name, learner, alpha, tmp_path):
    agent = LEARNERS[learner](BASES[name], 3, alpha=alpha, seed=0)
    agent.learn(torus, steps=300)
    agent.update([0, 1], 2, -1, [1, 1], 0, False)
    agent.save(tmp_path / "agent")
    function = {"custom dense": write_monomials, "custom sparse": write_row_and_column}.get(name)
    if function:
        with pytest.raises(InputError, match="features="):
            fastabs.load(tmp_path / "agent")
    loaded = fastabs.load(tmp_path / "agent", features=function)
    for each in (agent, loaded):
        each.update([1, 1], 0, -2, [2, 1], 1, False)
        each.learn(torus, 3)
    assert type(loaded) is type(agent)
    np.testing.assert_array_equal(loaded.weights, agent.weights)


@pytest.mark.parametrize("alpha", [None, 0.02])
@pytest.mark.parametrize(("name", "learner"), PAIRS)
def test_option_policy_matches_standalone_agent(torus, name, learner, alpha):
    policy, standalone = (LEARNERS[learner](BASES[name], 3, alpha=alpha, epsilon=0.2, seed=0) for _ in "ab")
    option, episodes = Option("all", policy, max_steps=1000, step_reward=None), []
    policy.weights = standalone.weights = np.random.default_rng(0).normal(size=standalone.weights.shape)
    OptionAgent(BASES[name], [option], learner=learner, seed=0).learn(torus, steps=100, record=episodes)
    (episode,) = episodes
    for t in range(99):
        step = episode.states[t], episode.actions[t], episode.rewards[t], episode.states[t + 1]
        standalone.update(*step, episode.actions[t + 1], False)
    # The action selected after the truncation is not recorded, so try each.
    last = episode.states[-1], episode.actions[-1], episode.rewards[-1], episode.final_state
    candidates = [copy.deepcopy(standalone) for _ in range(3)]
    for action, candidate in enumerate(candidates):
        candidate.update(*last, action, False)
    assert min(np.abs(candidate.weights - policy.weights).max() for candidate in candidates) < 1e-9


@pytest.mark.parametrize("basis", [None, TileCoding([-1.2, -0.07], [0.6, 0.07], 16, 16)], ids=["fourier", "tiles"])
def test_with_abstraction_transfers_values(basis):
    full_abstraction, returns = Abstraction("both", [0, 1], [-1.2, -0.07], [0.6, 0.07]), []
    for seed in range(5):
        env, episodes = MountainCar(), []
        agent = SarsaLambda.for_env(env, Abstraction("speed", [1], -0.07, 0.07), seed=seed)
        agent.learn(env, 20, record=episodes)
        states = np.vstack([episode.states for episode in episodes])[::3]  # Few enough that all are fitted.
        transferred = agent.with_abstraction(full_abstraction, states, basis)
        errors = transferred.q_values(states) - agent.q_values(states)
        assert errors.std() < 0.1 * agent.q_values(states).std()
        returns.append(transferred.learn(env, 150).returns[-30:].mean())
    assert np.median(returns) > -160


def test_sparse_weights_are_current_after_divergence():
    agent = QLambda(TileCoding([-1.2, -0.07], [0.6, 0.07]), 3, alpha=5, seed=0)
    with pytest.raises(DivergenceError):
        agent.learn(MountainCar(), 100)
    np.testing.assert_allclose(agent.q_values([-0.5, 0]), agent.weights @ agent.basis([-0.5, 0]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"traces": "replacing"}, "0 or 1"), ({"traces": "dutch", "true_online": False}, "contradicts")],
)
def test_agent_rejects_invalid_traces(settings, message):
    with pytest.raises(InputError, match=message):
        SarsaLambda(BASES["radial"], 3, **settings)


def test_save_during_learn_includes_pending_updates(tmp_path):
    """Positive rewards increase the pending value offset, which is applied to the weights lazily."""
    env, agent = CartPole(), SarsaLambda(TileCoding([-3, -4, -0.3, -4], [3, 4, 0.3, 4], 2, 3), 2, seed=0)
    states, differences = np.random.default_rng(0).uniform(-0.2, 0.2, (5, 4)), []

    class SaveEachStep(gym.Wrapper):
        def step(self, action):
            agent.save(tmp_path / "agent")
            differences.append(fastabs.load(tmp_path / "agent").q_values(states) - agent.q_values(states))
            return super().step(action)

    agent.learn(SaveEachStep(env), steps=8)
    np.testing.assert_allclose(differences, 0, atol=1e-12)
    np.testing.assert_allclose(agent.basis(states) @ agent.weights.T, agent.q_values(states))
    assert agent.weights[0, 0] == pytest.approx(sum(0.99**t for t in range(8)) / 2)  # An unvisited tile.


@pytest.mark.parametrize("alpha", [None, 0.02])
@pytest.mark.parametrize("name", ["coupled", "tiles", "table"])
@pytest.mark.parametrize("access", ["read", "copy", "assign", "write"])
def test_weights_are_current_inside_wrapper_step(torus, name, alpha, access):
    agent, states = SarsaLambda(BASES[name], 3, alpha=alpha, seed=0), np.indices((4, 4)).reshape(2, -1).T
    features, steps = agent.basis(states), []

    def check_weights(reward):
        steps.append(reward)
        if len(steps) % 7 == 0:
            expected = np.zeros((16, 3)) if access in ("assign", "write") else agent.q_values(states)
            if access == "assign":
                agent.weights = np.zeros((3, agent.basis.size))
            elif access == "write":
                agent.weights[...] = 0
            inspected = copy.deepcopy(agent) if access == "copy" else agent
            np.testing.assert_allclose(features @ inspected.weights.T, expected, atol=1e-8)
            np.testing.assert_allclose(inspected.q_values(states), expected, atol=1e-8)
        return reward + 10  # Rewards above zero raise the values of an agent without alpha.

    agent.learn(gym.wrappers.TransformReward(torus, check_weights), steps=50)
    assert len(steps) == 50
