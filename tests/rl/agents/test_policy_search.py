import pickle
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from fastabs import Abstraction, InputError, SarsaLambda, load, rollouts, run_suite
from fastabs._utils.serialization import read_archive
from fastabs.envs import ContinuousMountainCar, ContinuousPendulum, MountainCar
from fastabs.rl.agents.factory import make_agent
from fastabs.rl.agents.policy_search.agents import ARS, NaturalPolicyGradient, PolicySearchRace
from fastabs.rl.agents.policy_search.kernels import STATE, compute_advantages, step_actor
from fastabs.rl.agents.policy_search.optimizers import RandomSearch, RandomSearchSettings, compute_clipped_scores
from fastabs.rl.agents.policy_search.policy import ActionMap, CompiledPolicy, make_zero_model
from fastabs.rl.agents.policy_search.scheduler import Scheduler
from fastabs.rl.agents.training import train_agent
from fastabs.rl.core.episode_kernels import CONTINUED, START, TERMINATED, TRUNCATED
from fastabs.rl.core.spaces import Spaces
from tests.naive import policy_search as naive

parametrize_agents = pytest.mark.parametrize("agent_class", [ARS, NaturalPolicyGradient, PolicySearchRace])
SPACES = Spaces.from_action_space(1, Box(-1, 1, (2,)))


class TargetEnv(gym.Env):
    """Rewards actions near `target`, and has no time limit unless `length` is given."""

    observation_space = Box(-1, 1, (1,), np.float64)

    def __init__(self, action_space, target, length=5, info=None):
        self.action_space, self.target, self.length, self.info = action_space, target, length, info or {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.np_random.uniform(-1, 1, 1), self.info

    def step(self, action):
        self.step_count += 1
        reward = -float(np.abs(action - self.target).sum())
        return self.np_random.uniform(-1, 1, 1), reward, self.step_count == self.length, False, self.info


def make_pendulum():
    return ContinuousPendulum(max_episode_steps=100)


def make_small_agent(agent_class, env, abstraction=None, **settings):
    sizes = {} if agent_class is ARS else {"policy_features": 11, "critic_features": 16}
    return agent_class.for_env(env, abstraction, seed=0, validation_interval=1000, **sizes, **settings)


def make_rows(rewards, terminated=False):
    rows = np.zeros((len(rewards) + 1, STATE + 3))
    rows[:-1, 0], rows[:, 1], rows[-1, 1] = rewards, CONTINUED, TERMINATED if terminated else TRUNCATED
    return rows


def make_optimizer(**settings):
    return RandomSearch(1, ActionMap(SPACES), np.random.default_rng(0), RandomSearchSettings(**settings))


@pytest.mark.parametrize("cosine_count", [0, 5, 16])
def test_step_actor_matches_reference(cosine_count):
    rng, spaces = np.random.default_rng(0), Spaces.from_action_space(3, Box(-np.inf, np.inf, (2,), np.float64))
    model = make_zero_model(3, 2, cosine_count, rng)
    model = replace(
        model, mean=rng.normal(size=3), inverse_scale=rng.random(3), weights=rng.normal(size=model.weights.shape)
    )
    compiled = CompiledPolicy(spaces, None, 3, 16, 1, np.zeros(1, np.uint64))
    compiled.load_policy(model, 0.5)
    for state in rng.normal(0, 10, (5, 3)):
        step_actor(compiled.address, state, 0.0, START)
        expected = naive.compute_outputs(model, state)
        np.testing.assert_allclose(spaces.action_vector, expected + 0.5 * compiled.actor.rows[0, -2:], atol=1e-10)
        np.testing.assert_allclose(model.weights @ model.compute_features(state[None])[0], expected, atol=1e-4)


def test_compute_advantages_matches_reference():
    rewards, values = np.random.default_rng(0).normal(size=(2, 3, 5))
    flags = [True, False, True]
    rows = np.concatenate([make_rows(each[:-1], flag) for each, flag in zip(rewards, flags, strict=True)])
    expected = [
        [*naive.compute_episode_advantages(rewards[i, :-1], values[i], flags[i], 0.9, 0.7), 0] for i in range(3)
    ]
    np.testing.assert_allclose(compute_advantages(rows, values.ravel(), 0.9, 0.7), np.ravel(expected))


def test_clipped_scores_are_conditional_means():
    noise, outputs = np.random.default_rng(0).normal(size=(100_000, 1)), np.full((100_000, 1), 0.4)
    scores = compute_clipped_scores(outputs, noise, np.ones(1), np.ones(1, bool))
    for is_clipped in (noise > 0.6, noise < -1.4):
        np.testing.assert_allclose(scores[is_clipped], noise[is_clipped].mean(), atol=0.02)
    is_inside = np.abs(outputs + noise) < 1
    np.testing.assert_array_equal(scores[is_inside], noise[is_inside])


def test_random_search_step_matches_reference():
    optimizer, returns = make_optimizer(), np.random.default_rng(1).normal(size=(4, 2))
    optimizer.add_episode(make_rows(np.ones(1000), terminated=True))
    assert optimizer.survival_bonus == 0.95
    expected, seeds = naive.compute_ars_step(optimizer.perturbations, returns - 0.95, 2, 0.7), []
    for value in returns.flat:
        seeds.append(optimizer.plan_episode().seed)
        optimizer.add_episode(make_rows([value]))
    np.testing.assert_allclose(optimizer.policy.weights, expected)
    assert seeds[::2] == seeds[1::2]
    assert len(set(seeds)) == 4


def test_scheduler_keeps_best_policy_and_favors_leader():
    optimizers = [make_optimizer(), make_optimizer()]
    scheduler, best = Scheduler(optimizers, 1000, 8000, 0), None
    while scheduler.step_count < 300_000:
        index = scheduler.active_index
        # The second optimiser leads, but its later policies are worse than its first.
        if index == 1 and optimizers[1].step_count < 10_000:
            best = optimizers[1].policy
        is_best = scheduler.plan_episode().policy is best
        scheduler.add_episode(make_rows(np.full(1000, 3.0 if is_best else float(index))), False)
    assert scheduler.best_policy is best is not optimizers[1].policy
    assert 48_000 <= optimizers[0].step_count < optimizers[1].step_count / 3


@parametrize_agents
def test_learning_resumes_exactly(agent_class, tmp_path):
    env, abstraction = make_pendulum(), Abstraction("swapped", [2, 0, 1], -8, 8)
    expected = make_small_agent(agent_class, env, abstraction).learn(env, 150).returns
    agent, returns = make_small_agent(agent_class, env, abstraction), []
    for piece, episodes in enumerate([1, 12, 3, 17, 7, 33, 2, 75]):
        returns += agent.learn(env, episodes).returns.tolist()
        agent.evaluate(env, 1)
        agent.act([1, 0, 0])
        agent.save(tmp_path / "agent.npz")
        agent = load(tmp_path / "agent.npz") if piece % 2 else pickle.loads(pickle.dumps(agent))
    np.testing.assert_array_equal(returns, expected)


@parametrize_agents
def test_python_loops_match_compiled_loop(agent_class):
    class Subclass(agent_class):
        def update(self, *transition):
            self.update_count = getattr(self, "update_count", 0) + 1
            super().update(*transition)

    env = make_pendulum()
    expected = make_small_agent(agent_class, env).learn(env, 65).returns
    function = Abstraction("all", lambda states: states, [-8] * 3, [8] * 3)
    subclass = Subclass.for_env(env, seed=0, **make_small_agent(agent_class, env)._settings, validation_interval=1000)
    for agent in (make_small_agent(agent_class, env, function), subclass):
        np.testing.assert_array_equal(agent.learn(env, 65).returns, expected)
    assert subclass.update_count == 6500


@parametrize_agents
@pytest.mark.parametrize(("reward_unit", "action_unit"), [(2.0**20, 2.0**-10), (2.0**-20, 2.0**10)])
def test_learning_is_invariant_to_units(agent_class, reward_unit, action_unit):
    def learn_in_units(reward_unit, action_unit):
        env = gym.wrappers.TransformReward(make_pendulum(), lambda reward: reward * reward_unit)
        space = Box(-2 * action_unit, 2 * action_unit, (1,))
        env = gym.wrappers.TransformAction(env, lambda action: action / action_unit, space)
        return make_small_agent(agent_class, env).learn(env, 100).returns / reward_unit

    np.testing.assert_array_equal(learn_in_units(reward_unit, action_unit), learn_in_units(1.0, 1.0))


@pytest.mark.parametrize(
    ("space", "target", "tolerance"),
    [
        (Box(10, 30, (2, 2)), np.array([[12, 28], [20, 15]]), 1.5),
        (Box(-np.inf, np.inf, (2,)), np.array([30, -1]), 3.0),
        (Box(0, np.inf, (1,)), np.array([5]), 0.5),
        (Box(0, 200, (1,), np.int64), np.array([150]), 15),
        (MultiDiscrete([10] * 7, start=[1] * 7), np.arange(2, 9), 1),
        (MultiBinary(8), np.array([0, 1] * 4), 0),
        (Discrete(3, start=-1), 1, 0),
    ],
)
def test_natural_gradient_learns_in_any_action_space(space, target, tolerance, tmp_path):
    env = TargetEnv(space, target)
    agent = make_small_agent(NaturalPolicyGradient, env, batch_steps=100, kl=0.1, gamma=0.0)
    agent.learn(env, steps=10_000)
    agent.save(tmp_path / "agent.npz")
    action = load(tmp_path / "agent.npz").act([0.0])
    assert action in space
    np.testing.assert_array_equal(action, agent.act([0.0]))
    np.testing.assert_allclose(action, target, atol=tolerance)


def test_action_mask_is_respected():
    mask = np.array([0, 1, 1]), np.array([1, 0])
    env, record = TargetEnv(MultiDiscrete([3, 2]), 0, info={"action_mask": mask}), []
    agent = NaturalPolicyGradient.for_env(env, seed=0)
    agent.learn(env, 20, record=record)
    assert {tuple(action) for episode in record for action in episode.actions} == {(1, 0), (2, 0)}
    assert agent.act([0], mask).tolist() == [1, 0]


@pytest.mark.parametrize("piece_steps", [20, 6000])
def test_ars_learns_without_episode_ends(piece_steps):
    env = TargetEnv(Box(-1, 1, (1,)), 0.3, length=None)
    agent = ARS.for_env(env, seed=0, horizon=25, validation_interval=10**6)
    for _ in range(6000 // piece_steps):
        assert agent.learn(env, steps=piece_steps).steps.max() <= 25
    assert agent.act([0.0]) == pytest.approx(0.3, abs=0.1)


def test_make_agent_solves_pendulum_and_mountain_car():
    for env, steps, minimum in ((ContinuousPendulum(), 200_000, -250), (ContinuousMountainCar(), 60_000, 90)):
        agent = make_agent(env, seed=0)
        train_agent(agent, env, steps=steps)
        assert agent.evaluate(env, 30, seed=0).returns.mean() > minimum


def test_make_agent_selects_by_action_space():
    assert type(make_agent(MountainCar(), seed=0)) is SarsaLambda
    assert type(make_agent(TargetEnv(MultiDiscrete([10] * 7), 0))) is PolicySearchRace


def test_rollouts_and_suites_accept_policy_search():
    env = make_pendulum()
    agent = ARS.for_env(env, seed=0)
    assert rollouts(env, policy=agent, seed=0)[0].actions.std() > 0
    assert not rollouts(env, policy=agent, greedy=True, seed=0)[0].actions.any()
    returns = [[row["return"] for row in run_suite(make_pendulum, seeds=1, steps=3000, evaluations=n)] for n in (0, 7)]
    assert len(returns[0]) == 30
    assert returns[0] == returns[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kl": 0}, "kl must be positive"),
        ({"top_directions": 5}, "top_directions"),
        ({"alpha": 0.1}, "a setting must be one of"),
        ({"abstraction": Abstraction("far", [7], 0, 1)}, "at least 8 variables"),
    ],
)
def test_invalid_setting_raises(settings, message):
    with pytest.raises(InputError, match=message):
        make_agent(make_pendulum(), **settings)


def test_invalid_use_raises(tmp_path):
    agent = ARS.for_env(make_pendulum())
    with pytest.raises(InputError, match="n_variables=3"):
        agent.learn(ContinuousMountainCar(), 1)
    with pytest.raises(InputError, match="state"):
        agent.act([0, np.nan, 0])
    with pytest.raises(InputError, match="on-policy"):
        agent.update([1, 0, 0], [0], 0, [1, 0, 0], None, False)
    agent.save(tmp_path / "agent.npz")
    archive = read_archive(tmp_path / "agent.npz")
    archive.arrays["state.optimizers.0.policy.weights"] = np.zeros((9, 9))
    with pytest.raises(InputError, match=r"policy\.weights"):
        ARS.from_saved(archive)
