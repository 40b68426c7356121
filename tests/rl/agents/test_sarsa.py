from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from fastabs import (
    Abstraction,
    AbstractionSelector,
    CompiledEnv,
    DivergenceError,
    FourierBasis,
    InputError,
    SarsaLambda,
    rollouts,
)
from fastabs.envs import Acrobot, MountainCar, Playroom
from fastabs.rl.core.compiled_env import get_simulator
from tests.naive import rl as naive

HAND_BALL = Playroom.abstractions()[-1]


def make_option_env(max_steps=60):
    return Playroom(("hand", "ball"), max_episode_steps=max_steps)


def make_option_agent(abstraction=HAND_BALL, **settings):
    return SarsaLambda(abstraction.basis(3), 13, abstraction=abstraction, seed=1, **{"alpha": 0.001} | settings)


def make_car_agent(order=3, **settings):
    return SarsaLambda(FourierBasis([-1.2, -0.07], [0.6, 0.07], order), 3, seed=0, **{"alpha": 0.001} | settings)


def make_reference_agent(agent, features):
    norms = np.maximum(np.linalg.norm(agent.basis.coefficients, axis=1), 1) if agent.scale_alpha else 1
    settings = {name: getattr(agent, name) for name in ("gamma", "lam", "epsilon", "true_online")}
    return naive.Sarsa(features, agent.basis.size, agent.actions, agent.alpha / norms, 1, **settings)


@pytest.mark.parametrize("true_online", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"alpha": 0.01, "epsilon": 0.2, "gamma": 0.95, "scale_alpha": False},
        {"lam": 0.0},
        {"lam": 1.0},
        {"lam": 0.001},  # The traces' shared factor underflows within an episode.
        {"gamma": 0.0},
    ],
)
def test_learn_matches_reference(settings, true_online):
    agent = make_option_agent(true_online=true_online, **settings)
    reference = make_reference_agent(
        agent, lambda s: naive.compute_fourier_features(s[14:16] - s[4:6], [-1, -1], [1, 1], 3)
    )
    for _ in range(12):
        assert agent.learn(make_option_env(), 1).steps.tolist() == reference.learn(make_option_env(), 1)
        np.testing.assert_allclose(agent.weights, reference.weights, atol=1e-11)


def test_update_with_switched_basis_matches_reference():
    def features(state):
        blocks = np.zeros((4, 120))
        differences = Playroom.differences()(state)
        blocks[int(state[16] + 2 * state[17])] = naive.compute_fourier_features(
            differences, [-1] * 30, [1] * 30, 3, True
        )
        return blocks.ravel()

    basis, variables = Playroom.task_features()
    agent, env = SarsaLambda(basis, 13, alpha=0.001, abstraction=variables, seed=1), Playroom()
    reference, (episode,) = (make_reference_agent(agent, features), rollouts(env, policy=env.optimal_policy, seed=0))
    states, actions = [*episode.states, episode.final_state], [*episode.actions, None]
    for t, reward in enumerate(episode.rewards):
        for learner in (agent, reference):
            learner.update(states[t], actions[t], reward, states[t + 1], actions[t + 1], reward > 0)
    assert basis.size == 480
    np.testing.assert_allclose(agent.weights, reference.weights, atol=1e-9)


@pytest.mark.parametrize("true_online", [False, True])
def test_compiled_wrapped_and_stepwise_training_agree(true_online):
    as_function = Abstraction("same", lambda s: s[:, 14:16] - s[:, 4:6], [-1, -1], 1, actions=range(8, 12))
    compiled, wrapped, stepwise = (make_option_agent(true_online=true_online, epsilon=0.1) for _ in range(3))
    projecting = make_option_agent(as_function, true_online=true_online, epsilon=0.1)
    history = compiled.learn(make_option_env(), 30)
    assert 0 < history.terminated.sum() < 30
    np.testing.assert_array_equal(history.returns, -history.steps)
    for agent, env in ((wrapped, gym.Wrapper(make_option_env())), (projecting, make_option_env())):
        np.testing.assert_array_equal(agent.learn(env, 30).steps, history.steps)
        np.testing.assert_array_equal(agent.weights, compiled.weights)

    methods = {name: getattr(stepwise, name) for name in ("act", "update", "end_episode")}
    driver = SimpleNamespace(random=naive.SplitMix.from_seed(1), **methods)
    stepwise.epsilon, greedy = 0.0, make_option_agent(true_online=true_online)
    stepwise.weights = greedy.weights = compiled.weights  # No ties, so `act` consumes no random numbers.
    steps = naive.Sarsa.learn(driver, make_option_env(), 30)
    assert steps == greedy.learn(make_option_env(), 30).steps.tolist()
    np.testing.assert_array_equal(stepwise.weights, greedy.weights)


def test_learn_in_several_calls_matches_one_call():
    single_call, multiple_calls = make_car_agent(), make_car_agent()
    steps = [multiple_calls.learn(MountainCar(), count).steps for count in (3, 0, 7)]
    np.testing.assert_array_equal(np.concatenate(steps), single_call.learn(MountainCar(), 10).steps)
    np.testing.assert_array_equal(multiple_calls.weights, single_call.weights)


class ConstantRewardCar(MountainCar):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 2.0, *rest


class ConstantRewardTimeLimit(gym.wrappers.TimeLimit):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 2.0, *rest


def make_patched_env():
    env = MountainCar(max_episode_steps=9)
    env.step = lambda action: (*MountainCar.step(env, action)[:1], 2.0, False, env.steps_taken == 9, {})
    return env


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: gym.wrappers.TransformReward(gym.make("fastabs/MountainCar-v0", 9), lambda reward: 2.0),
        lambda: ConstantRewardCar(max_episode_steps=9),
        lambda: ConstantRewardTimeLimit(MountainCar(), 9),
        make_patched_env,
    ],
)
def test_learn_respects_overridden_step(make_env):
    assert make_car_agent().learn(make_env(), 2).returns.tolist() == [18, 18]


def test_gym_make_stays_compiled_and_keeps_time_limit():
    env = gym.make("fastabs/MountainCar-v0", max_episode_steps=7)
    assert get_simulator(env)[1] == 7
    history = make_car_agent().learn(env, 2)
    assert (history.steps.tolist(), history.terminated.tolist()) == ([7, 7], [False, False])


def test_learn_supports_nonzero_action_start():
    space = gym.spaces.Discrete(3, start=5)
    shifted = gym.wrappers.TransformAction(MountainCar(), lambda action: action - 5, space)
    np.testing.assert_array_equal(
        make_car_agent().learn(shifted, 9).steps, make_car_agent().learn(MountainCar(), 9).steps
    )


@pytest.mark.parametrize("true_online", [False, True])
def test_learn_solves_mountain_car(true_online):
    assert make_car_agent(5, true_online=true_online).learn(MountainCar(), 220).returns[-40:].mean() > -150


@pytest.mark.parametrize("make_env", [Acrobot, lambda: gym.make("Acrobot-v1")])
def test_learn_solves_acrobot(make_env):
    angles = Acrobot.angles()
    agents = [SarsaLambda(angles.basis(3), 3, alpha=0.001, abstraction=angles, seed=seed) for seed in range(5)]
    assert np.median([agent.learn(make_env(), 110).returns[-20:] for agent in agents]) > -100


def test_q_values_batch_matches_single_states():
    agent, (episode,) = make_option_agent(), rollouts(make_option_env(), seed=0)
    agent.learn(make_option_env(), 5)
    values = agent.q_values(episode.states)
    np.testing.assert_allclose([agent.q_values(state) for state in episode.states], values)
    agent.epsilon = 1.0
    assert [agent.act(state, greedy=True) for state in episode.states] == list(8 + values.argmax(axis=1))
    assert {agent.act(episode.states[0]) for _ in range(100)} == {8, 9, 10, 11}


def test_rollouts_do_not_modify_agent():
    used, control = make_option_agent(), make_option_agent()
    rollouts(make_option_env(), 3, policy=used, seed=0)
    np.testing.assert_array_equal(used.learn(make_option_env(), 5).steps, control.learn(make_option_env(), 5).steps)


@pytest.fixture(scope="module")
def fit():
    env, selector = make_option_env(None), AbstractionSelector(Playroom.abstractions())
    for trajectory in rollouts(env, 40, policy=env.optimal_policy, seed=0):
        selector.add_trajectory(trajectory.states, trajectory.rewards)
    return selector.select().fit


def test_start_from_without_lookahead_sets_q_to_v(fit):
    agent = make_option_agent()
    agent.start_from(fit)
    np.testing.assert_allclose(agent.q_values(fit.states), np.tile(fit(fit.states)[:, None], 4), atol=1e-8)


def test_start_from_with_lookahead_gives_short_episodes(fit):
    agent, env = SarsaLambda(HAND_BALL.basis(7), 13, abstraction=HAND_BALL), make_option_env()
    agent.start_from(fit, lookahead=env.lookahead)
    assert np.median([len(episode) for episode in rollouts(env, 50, policy=agent, seed=1)]) < 20


@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper])
def test_divergence_error_includes_history(wrap):
    agent = make_car_agent(7, alpha=0.02, scale_alpha=False)
    with pytest.raises(DivergenceError, match="Lower alpha") as error_info:
        agent.learn(wrap(MountainCar(max_episode_steps=20)), 1000)
    assert set(error_info.value.history.steps) == {20}


@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper])
@pytest.mark.parametrize(
    ("value", "reward", "message"),
    [(np.nan, 0, r"state\[0\] is nan"), (2, 0, "is 2, outside its bounds"), (0, np.inf, "the reward .* inf")],
)
def test_learn_reports_invalid_observation_or_reward(wrap, value, reward, message):
    env = CompiledEnv(reset_to_zero, copy_hidden, 0, 1, 1, hidden=[0, 0], max_episode_steps=5)
    env.state[1:] = value, reward
    with pytest.raises(InputError, match=message):
        SarsaLambda(FourierBasis(0, 1), 1).learn(wrap(env), 1)


def reset_to_zero(state, random):
    state[0] = 0


def copy_hidden(state, action, random):
    state[0] = state[1]
    return state[2], False


STATE = np.full(18, 0.5)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: make_car_agent().act([0.0]), r"shape \(2,\)"),
        (lambda: make_car_agent().act([np.nan, 0]), r"state\[0\] is nan"),
        (lambda: make_car_agent().q_values([5, 0]), "outside its bounds"),
        (lambda: make_car_agent().update([0, 0], 3, 0, [0, 0], 0, False), "action must be .* 0 to 2, not 3"),
        (lambda: make_car_agent().update([0, 0], 0, np.nan, [0, 0], 0, False), "reward"),
        (lambda: make_car_agent().update([0, 0], 0, 0, [0, 9], 0, False), r"next_state\[1\] is 9"),
        (lambda: make_option_agent().update(STATE, 0, 0, STATE, 8, False), r"\[8, 9, 10, 11\], not 0"),
        (lambda: make_option_agent().act(STATE[:5]), "18 variables, not 5"),
        (lambda: make_car_agent().learn(Acrobot(), 1), r"shape \(2,\)"),
        (lambda: make_car_agent().learn(Playroom(), 1), "n_actions=3, but the environment has 13"),
        (lambda: make_car_agent().learn(gym.make("Pendulum-v1"), 1), "Discrete actions"),
        (lambda: make_car_agent().learn(MountainCar(), -1), "episodes"),
        (lambda: make_car_agent().start_from(None), "chose no abstraction"),
        (lambda: make_car_agent(gamma=1.5), "gamma"),
        (lambda: SarsaLambda(HAND_BALL.basis(), 4, abstraction=HAND_BALL), "counts all"),
        (lambda: SarsaLambda(FourierBasis(np.zeros(8), 1), 100), "limit"),
        (lambda: rollouts(MountainCar(), policy=lambda state: 7), "the policy's action"),
    ],
)
def test_agent_rejects_invalid_input(invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call()


def test_weights_are_current_between_python_steps():
    agent, stepwise, snapshots = make_option_agent(), make_option_agent(), []

    class WeightRecorder(gym.Wrapper):
        def step(self, action):
            snapshots.append(agent.weights.copy())
            return super().step(action)

    agent.learn(WeightRecorder(make_option_env()), steps=5, record=(episodes := []))
    states, actions = episodes[0].states, episodes[0].actions
    for t in range(4):
        stepwise.update(states[t], actions[t], -1.0, states[t + 1], actions[t + 1], False)
        np.testing.assert_array_equal(snapshots[t + 1], stepwise.weights)


def test_learn_rejects_nan_written_through_weight_view():
    agent = make_option_agent()
    weights = agent.weights
    agent.learn(make_option_env(), 1)
    weights[2, 5] = np.nan
    with pytest.raises(InputError, match=r"weights\[2, 5\] is nan"):
        agent.learn(make_option_env(), 1)
