"""The agent without settings, and the environments that `for_env` supports."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from bench.agents.defaults import DEVELOPMENT, FOURIER, HELD_OUT, make_task, measure_scores, measure_warm_start_steps
from bench.agents.tasks import Chain, DeepSea, make_rotated_cart_pole
from fastabs import (
    Abstraction,
    CompiledEnv,
    FourierBasis,
    HashedTable,
    InputError,
    Option,
    OptionAgent,
    QLambda,
    RandomTilings,
    SarsaLambda,
    TableBasis,
    TileCoding,
    load,
    rollouts,
)
from fastabs.envs import CartPole, MountainCar, Pendulum, PuddleWorld
from fastabs.kernels import uniform
from tests.naive.rl import replay_adaptive_episodes


@pytest.mark.parametrize(("name", "goal"), list(zip(FOURIER, [-14, -135, -95, 490, -40, -180], strict=True)))
def test_default_reaches_target_return_on_fourier_bases(name, goal):
    assert np.median(measure_scores(FOURIER[name], range(9))) >= goal


@pytest.mark.parametrize(
    ("task", "goal"),
    [
        (DEVELOPMENT["Mountain Car"], -125),
        (DEVELOPMENT["Acrobot"], -95),
        (make_task(Chain, 1000), 0.99),
        (make_task(DeepSea, 400), 0.98),
        (HELD_OUT["Catch"]._replace(budget={"episodes": 1500}), 0.95),
    ],
    ids=["mountain car", "acrobot", "chain", "deep sea", "catch"],
)
def test_default_reaches_target_return(task, goal):
    assert np.median(measure_scores(task, range(3))) >= goal


def make_mostly_resting_env():
    """Four observations in five are the same, and the others never recur."""
    rng, space = np.random.default_rng(0), spaces.Box(0, 1)
    return gym.wrappers.TransformObservation(MountainCar(), lambda _: rng.random(1) * (rng.random() < 0.2), space)


def test_default_solves_rotated_cart_pole():
    env = make_rotated_cart_pole(0)
    agent = SarsaLambda.for_env(env, seed=0)
    agent.learn(env, steps=80_000)
    assert agent.evaluate(env, 5, seed=0).returns.mean() > 450


def test_default_does_not_decay_with_more_training():
    agent = SarsaLambda.for_env(MountainCar(), seed=0)
    early, _, late = (agent.learn(MountainCar(), steps=n).returns[-200:].mean() for n in (10**5, 10**6, 10**5))
    assert late >= max(early - 3, -110)


@pytest.mark.parametrize(
    ("env", "settings", "basis_class"),
    [
        (Chain(), {}, TableBasis),
        (DeepSea(), {}, HashedTable),
        (CartPole(), {}, RandomTilings),
        (make_mostly_resting_env(), {}, RandomTilings),
        (CartPole(), {"alpha": 0.01}, FourierBasis),
    ],
)
def test_for_env_selects_basis(env, settings, basis_class):
    assert type(SarsaLambda.for_env(env, seed=0, **settings).basis) is basis_class


@pytest.mark.parametrize(
    "basis", [FourierBasis(0, 6, 3), TileCoding(0, 6, 2, 3), TableBasis(0, 6)], ids=["dense", "tiles", "table"]
)
def test_default_update_matches_naive(basis):
    episodes = rollouts(Chain(6), 6, seed=0)
    agent = SarsaLambda(basis, 2, lam=0.9)
    agent.weights = initial = np.random.default_rng(0).normal(size=agent.weights.shape)
    for episode in episodes:
        states, actions = [*episode.states, episode.final_state], [*episode.actions, None]
        for t, reward in enumerate(episode.rewards):
            agent.update(states[t], actions[t], reward, states[t + 1], actions[t + 1], t + 1 == len(episode))
    np.testing.assert_allclose(agent.weights, replay_adaptive_episodes(basis, initial, episodes, 0.9), atol=1e-9)


@pytest.mark.parametrize("make_env", [CartPole, DeepSea])
def test_default_agent_resumes_exactly_from_a_small_file(make_env, tmp_path):
    agent = SarsaLambda.for_env(make_env(), seed=0)
    agent.learn(make_env(), steps=500)
    agent.save(tmp_path / "agent.npz")
    loaded = load(tmp_path / "agent.npz")
    assert (tmp_path / "agent.npz").stat().st_size < 500_000
    for each in (agent, loaded):
        each.learn(make_env(), steps=1500)
    np.testing.assert_array_equal(loaded.weights, agent.weights)


def test_default_agent_takes_multi_discrete_actions(tmp_path):
    env = ContextualBanditEnv(spaces.Discrete(2), None)
    env.action_space = spaces.MultiDiscrete([2, 3], start=[0, -1])
    env.step = lambda action: (0, float(action.tolist() == [1, -1]), True, False, {})
    agent = SarsaLambda.for_env(env, seed=0)
    agent.learn(env, 100)
    agent.save(tmp_path / "agent.npz")
    for each in (agent, load(tmp_path / "agent.npz")):
        action = each.act(1, greedy=True)
        assert action.tolist() == [1, -1]
        each.update(1, action, 1.0, 0, None, True)


def test_warm_started_option_does_not_stall():
    steps = measure_warm_start_steps(15)
    assert steps.mean() < 15
    assert steps.max() < 1000


@pytest.mark.parametrize(
    ("name", "episodes", "goal"),
    [("CartPole-v1", 80, 300), ("FrozenLake-v1", 1200, 0.6), ("CliffWalking-v1", 300, -14)],
)
def test_for_env_solves_gymnasium_tasks(name, episodes, goal):
    env = gym.make(name)
    assert SarsaLambda.for_env(env, seed=0).learn(env, episodes).returns[-episodes // 4 :].mean() > goal


@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40])
@pytest.mark.parametrize(
    "make_env", [CartPole, Pendulum, PuddleWorld, lambda: gym.make("FrozenLake-v1", is_slippery=False)]
)
def test_default_is_invariant_to_reward_scale(make_env, scale):
    unscaled, scaled = (SarsaLambda.for_env(make_env(), seed=0) for _ in range(2))
    steps = scaled.learn(gym.wrappers.TransformReward(make_env(), lambda r: scale * r), steps=1500).steps
    np.testing.assert_array_equal(steps, unscaled.learn(make_env(), steps=1500).steps)
    np.testing.assert_allclose(scaled.weights / scale, unscaled.weights, atol=1e-9)


@pytest.mark.parametrize(
    ("env", "gamma"),
    [(MountainCar(), 1), (CartPole(), 0.99), (Pendulum(), 0.99), (Pendulum(max_episode_steps=None), 0.99)],
)
def test_default_discounts_all_but_shortest_path_tasks(env, gamma):
    agent = SarsaLambda.for_env(env, order=3, seed=0)
    agent.learn(env, steps=6000)
    assert agent.gamma == gamma


def test_default_keeps_explicit_hyperparameters():
    agent = SarsaLambda.for_env(Pendulum(), gamma=0.9, lam=0.5, epsilon=0, seed=0)
    agent.learn(Pendulum(), 5)
    assert (agent.gamma, agent.lam, agent.epsilon) == (0.9, 0.5, 0)
    assert len({agent.act([1, 0, 0]) for _ in range(200)}) == 1


def test_default_keeps_initial_weights():
    agent = SarsaLambda(FourierBasis(0, 1, 0), 2)
    agent.weights[1] = 7
    agent.update([0], 0, 0, [0], 0, False)
    agent.update([0], 0, -1, [0], 0, False)
    assert agent.weights[1] == 7


@pytest.mark.parametrize(
    "settings", [{"order": 30}, {"order": 9, "traces": "accumulating", "lam": 1}, {"basis": "radial"}]
)
def test_default_does_not_diverge(settings):
    agent = QLambda.for_env(MountainCar(), epsilon=0.2, seed=0, **settings)
    agent.learn(MountainCar(), steps=30_000)
    assert np.abs(agent.q_values([-0.5, 0])).max() < 30_000


class ContextualBanditEnv(gym.Env):
    """A one-step episode with reward 1 if the action is `correct_action(observation)`."""

    def __init__(self, observation_space, correct_action, start=0):
        self.observation_space, self.action_space = observation_space, spaces.Discrete(2, start=start)
        self.correct_action = correct_action
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        return self.observation, float(action == self.correct_action(self.observation)), True, False, {}


@pytest.mark.parametrize(
    ("space", "correct_action"),
    [
        (spaces.Discrete(5, start=-2), lambda observation: observation % 2),
        (
            spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]),
            lambda observation: (observation[0] + observation[1][1]) % 2,
        ),
        (spaces.MultiDiscrete([[2, 3], [1, 2]]), lambda observation: observation[0, 1] == 1),
        (spaces.Box(-np.inf, np.inf, (2, 1)), lambda observation: observation[1, 0] > 0),
        (
            spaces.Dict(z=spaces.Box(-1, 1), a=spaces.Discrete(9)),
            lambda observation: (observation["z"][0] > 0) == observation["a"] % 2,
        ),
    ],
)
def test_for_env_supports_observation_space(space, correct_action):
    env = ContextualBanditEnv(space, correct_action)
    agent = SarsaLambda.for_env(env, seed=0)
    agent.learn(env, 1000)
    assert (
        np.mean(
            [
                agent.act(observation, greedy=True) == correct_action(observation)
                for observation in (space.sample() for _ in range(200))
            ]
        )
        > 0.85
    )
    assert agent.q_values(space.sample()).shape == (2,)


def test_agent_uses_environment_action_ids():
    env = ContextualBanditEnv(spaces.Box(0, 1), lambda observation: -1, start=-1)
    agent = SarsaLambda(FourierBasis(0, 1), 2, seed=0)
    agent.learn(env, 50)
    assert (agent.actions, agent.act([0.5], greedy=True)) == ((-1, 0), -1)
    for policy in (agent, lambda state: -1):
        assert rollouts(env, policy=policy, seed=0)[0].actions.tolist() == [-1]
    assert {episode.actions[0] for episode in rollouts(env, 20, seed=0)} == {-1, 0}
    only_zero = Abstraction("zero", [0], 0, 1, actions=[0])
    assert not SarsaLambda.for_env(env, only_zero).learn(env, 5).returns.any()


class RotatingMask(gym.Wrapper):
    """Masks each action in turn, and fails if the masked action is taken."""

    def advance_mask(self):
        self.masked_action = (getattr(self, "barred", 0) + 1) % 3
        return {"action_mask": np.int8(np.arange(3) != self.masked_action)}

    def reset(self, **arguments):
        return super().reset(**arguments)[0], self.advance_mask()

    def step(self, action):
        assert action != self.masked_action
        return *super().step(action)[:4], self.advance_mask()


def test_agent_never_selects_masked_action():
    env = RotatingMask(MountainCar())
    agent = QLambda.for_env(env, epsilon=0.3, seed=0)
    options = [Option("left", 0, max_steps=5), Option("right", 2), Option("own", agent, max_steps=3)]
    for learner in (agent, SarsaLambda.for_env(env, seed=0), OptionAgent(agent.basis, options, seed=0)):
        assert learner.learn(env, steps=600).steps.sum() == 600
        learner.evaluate(env, 1, seed=0)
    assert {agent.act([0, 0], mask=[1, 0, 1]) for _ in range(100)} == {0, 2}
    assert {agent.act([0, 0]) for _ in range(100)} == {0, 1, 2}
    for mask, message in (([0, 0, 0], "allows no action"), ([1, 1], "each of 3 actions")):
        with pytest.raises(InputError, match=message):
            agent.act([0, 0], mask)


def test_update_excludes_masked_action_from_target():
    agent = QLambda(FourierBasis(0, 1, 0), 2, alpha=1)
    agent.weights = [[0], [5]]
    agent.update([0], 0, -1, [0], 0, False, next_mask=[1, 0])
    assert agent.weights[0] == -1


@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper])
def test_learn_stops_at_step_limit(wrap):
    agent = SarsaLambda.for_env(MountainCar(), seed=0)
    for episodes, steps, lengths, is_truncated in (
        (None, 7, [3, 3, 1], True),
        (None, 6, [3, 3], False),
        (1, 7, [3], False),
    ):
        history = agent.learn(wrap(MountainCar(max_episode_steps=3)), episodes, steps)
        assert (history.steps.tolist(), history.cut_short) == (lengths, is_truncated)
    assert len(agent.learn(wrap(MountainCar(max_episode_steps=1)), steps=3000)) == 3000


def test_evaluate_is_greedy_bounded_and_read_only():
    env = MountainCar(max_episode_steps=None)
    evaluated, control = (SarsaLambda.for_env(env, order=3, epsilon=1, seed=0) for _ in range(2))
    evaluated.weights[1, 0] = control.weights[1, 0] = 1  # The greedy action is never to accelerate.
    assert evaluated.evaluate(env, 2, seed=0).steps.tolist() == [10_000, 10_000]
    assert set(rollouts(env, steps=50, policy=evaluated, greedy=True)[0].actions) == {1}
    for agent in (evaluated, control):
        agent.learn(env, steps=500)
    np.testing.assert_array_equal(evaluated.weights, control.weights)


def reset_to_corner(state, random):
    state[:] = 0


def step_gridworld(state, action, random):
    """Four of seven actions are no-ops. The reward at the opposite corner decreases with time."""
    state[3] += 1
    if action < 2:
        state[2] = (state[2] + 2 * action + 3) % 4
    elif action == 2:
        axis = int(state[2]) % 2
        state[axis] = min(max(state[axis] + (1 if state[2] < 2 else -1), 0), 3)
    arrived = state[0] == state[1] == 3
    return (1 - state[3] / 160) * arrived, arrived


def test_default_exploits_known_goal():
    env = CompiledEnv(reset_to_corner, step_gridworld, [0, 0, 0], 3, 7, hidden=[0], max_episode_steps=144)
    assert SarsaLambda.for_env(env, basis="table", seed=0).learn(env, steps=40_000).returns[-100:].mean() > 0.8


def test_values_survive_assigning_alpha_and_loading(tmp_path):
    agent = SarsaLambda.for_env(CartPole(), seed=0)
    agent.learn(CartPole(), steps=2000)
    agent.alpha = 0.001
    agent.save(tmp_path / "agent.npz")
    loaded, state = load(tmp_path / "agent.npz"), np.zeros(4)
    np.testing.assert_allclose(loaded.weights @ loaded.basis(state), agent.q_values(state))


def reset_to_wall(state, random):
    state[0] = 0


def push_from_wall(state, action, random):
    """One action in four moves away from the wall, so a random policy sees only a twentieth of the best reward."""
    state[0] = min(max(state[0] + (uniform(random, 0.02, 0.08) if action == 2 else -0.1), 0.0), 1.0)
    return state[0], False


def test_default_keeps_exploring_when_it_earns_more_than_its_initial_value():
    env = CompiledEnv(reset_to_wall, push_from_wall, [0], [1], 4, max_episode_steps=100)
    assert SarsaLambda.for_env(env, seed=0).learn(env, steps=40_000).returns[-20:].mean() > 70
