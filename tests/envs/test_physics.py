import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest

from fastabs import InputError, rollouts
from fastabs.envs import Acrobot, CartPole, MountainCar, Pendulum, Pinball, Playroom, PuddleWorld
from tests.naive.envs import step_pinball, step_puddle_world

# Gymnasium's id, the index of the velocity that the test policy follows, and non-default parameters.
CLASSIC_ENVS = {
    "MountainCar": ("MountainCar-v0", 1, {
        "force": 0.0015, "gravity": 0.002, "min_position": -1.0, "max_position": 0.55, "max_speed": 0.04,
        "goal_position": 0.4, "goal_velocity": 0.03,
    }),
    "Acrobot": ("Acrobot-v1", 5, {
        "dt": 0.1, "LINK_LENGTH_1": 1.2, "LINK_MASS_1": 0.8, "LINK_MASS_2": 1.3, "LINK_COM_POS_1": 0.4,
        "LINK_COM_POS_2": 0.6, "LINK_MOI": 0.7, "MAX_VEL_1": 5.0, "MAX_VEL_2": 9.0,
        "AVAIL_TORQUE": [-3.0, 0.1, 2.5], "book_or_nips": "nips",
    }),
    "CartPole": ("CartPole-v1", 3, {
        "gravity": 5.0, "masscart": 2.0, "masspole": 0.3, "total_mass": 2.3, "length": 0.8, "force_mag": 7.0,
        "tau": 0.03, "kinematics_integrator": "semi-implicit euler", "theta_threshold_radians": 0.3,
        "x_threshold": 1.0, "polemass_length": 0.24,
    }),
    "Pendulum": ("Pendulum-v1", 2, {
        "g": 8.0, "m": 0.7, "l": 1.3, "dt": 0.04, "max_speed": 5.0, "max_torque": 3.0,
    }),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:.*not within the observation space")
@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize("name", CLASSIC_ENVS)
def test_classic_env_matches_gymnasium(name, changed):
    reference_id, speed_index, physics = CLASSIC_ENVS[name]
    env, reference, rng = gym.make(f"fastabs/{name}-v0"), gym.make(reference_id), np.random.default_rng(0)
    assert env.observation_space == reference.observation_space
    assert env.action_space == reference.action_space or name == "Pendulum"
    for field in ("max_episode_steps", "reward_threshold"):
        assert getattr(env.spec, field) == getattr(reference.spec, field)
    for attribute in physics:
        np.testing.assert_equal(getattr(env.unwrapped, attribute), getattr(reference.unwrapped, attribute))
    for attribute, value in physics.items() if changed else ():
        env.set_wrapper_attr(attribute, value), reference.set_wrapper_attr(attribute, value)
    last_action, terminated_values = int(env.action_space.n) - 1, set()
    for seed in range(8):
        env.reset(seed=seed)
        observation, _ = reference.reset(seed=seed)
        env.unwrapped.state = reference.unwrapped.state = np.array(reference.unwrapped.state, float)
        done = False
        while not done:
            control_signal = observation[speed_index] + (
                observation[2] + 0.1 * observation[1] if name == "CartPole" else 0
            )
            action = (
                last_action * int(control_signal > 0) if rng.random() < seed / 7 else int(rng.integers(last_action + 1))
            )
            reference_action = env.unwrapped.torques[[action]] if name == "Pendulum" else action
            (actual_observation, actual_reward, *outcome) = env.step(action)
            (observation, reward, *expected) = reference.step(reference_action)
            np.testing.assert_allclose(actual_observation, observation, rtol=0, atol=1e-6)
            assert (actual_observation.shape, actual_observation.dtype) == (observation.shape, observation.dtype)
            assert outcome == expected and actual_reward == pytest.approx(reward, abs=1e-9)
            assert actual_observation in env.observation_space
            done = any(outcome[:2])
        terminated_values.add(outcome[0])
    assert terminated_values == {False, name != "Pendulum"}


@pytest.mark.filterwarnings("ignore:.*not within the observation space")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "reference_id", "physics"),
    [
        ("ContinuousPendulum", "Pendulum-v1", CLASSIC_ENVS["Pendulum"][2]),
        (
            "ContinuousMountainCar",
            "MountainCarContinuous-v0",
            {"power": 0.002, "max_speed": 0.05, "goal_position": 0.3},
        ),
    ],
)
def test_continuous_env_matches_gymnasium(name, reference_id, physics, dtype):
    env, reference, rng = gym.make(f"fastabs/{name}-v0"), gym.make(reference_id), np.random.default_rng(0)
    assert (env.observation_space, env.action_space) == (reference.observation_space, reference.action_space)
    for field in ("max_episode_steps", "reward_threshold"):
        assert getattr(env.spec, field) == getattr(reference.spec, field)
    terminated_values = set()
    for seed in range(6):
        for attribute, value in physics.items() if seed == 3 else ():
            env.set_wrapper_attr(attribute, value), reference.set_wrapper_attr(attribute, value)
        env.reset(seed=seed)
        observation, _ = reference.reset(seed=seed)
        env.unwrapped.state, expected = reference.unwrapped.state, [False]
        while not any(expected):
            action = (
                rng.uniform(-1.3, 1.3) + seed % 3 / 3 * np.sign(float(observation[-1]))
            ) * env.action_space.high.astype(float)
            actual_observation, actual_reward, *outcome = env.step(action.astype(dtype))
            observation, reward, *expected = reference.step(action.astype(dtype))
            np.testing.assert_allclose(actual_observation, observation, rtol=0, atol=1e-6)
            assert outcome == expected and actual_reward == pytest.approx(reward, abs=1e-8)
        terminated_values.add(outcome[0])
    assert terminated_values == {False, name != "ContinuousPendulum"}


def test_action_space_follows_max_torque():
    envs = gym.make_vec("fastabs/ContinuousPendulum-v0", 2, max_torque=0.5)
    assert envs.single_action_space.high == 0.5
    envs.set_attr("max_torque", [1, 3])
    assert envs.single_action_space.high == 3 and [box.high for box in envs.get_attr("action_space")] == [1, 3]


@pytest.mark.filterwarnings("ignore:.*already returned terminated")
@pytest.mark.parametrize("sparse", [False, True])
def test_cartpole_reward_matches_gymnasium_after_termination(sparse):
    envs = [gym.make(name, sutton_barto_reward=sparse) for name in ("fastabs/CartPole-v0", "CartPole-v1")]
    for env in envs * 2:
        env.reset(options={"low": 0, "high": 0})
        rewards = [env.step(1)[1] for _ in range(12)]
        assert rewards == ([0] * 8 + [-1] * 4 if sparse else [1] * 9 + [0] * 3)


def test_cartpole_computes_derived_parameters():
    pole = CartPole(masspole=0.5, length=2)
    assert (pole.total_mass, pole.polemass_length) == (1.5, 1.0)
    pole.masscart = 3
    assert pole.total_mass == 3.5


def test_subclass_overrides_parameters_and_adds_attributes():
    class Heavy(Acrobot):
        LINK_MASS_2 = 3.0

    heavy = Heavy()
    heavy.note = "mine"
    state = [1, 0, 0, 1, 0, 0]
    np.testing.assert_equal(heavy.lookahead(state, 0), Acrobot(LINK_MASS_2=3).lookahead(state, 0))
    assert Acrobot().LINK_MASS_2 == 1


def test_acrobot_torque_noise_is_uniform():
    states = np.tile([1.0, 0, 1, 0, 0, 0], (2000, 1))
    speeds = Acrobot(torque_noise_max=0.5).lookahead(states, 1)[1][:, 5]
    max_speed = Acrobot(AVAIL_TORQUE=[0, 0.5, 0]).lookahead(states[0], 1)[1][5]
    np.testing.assert_allclose(np.quantile(speeds / max_speed, [0, 0.25, 1]), [-1, -0.5, 1], atol=0.05)


@pytest.mark.parametrize("env_class", [MountainCar, Acrobot, CartPole, Pendulum, PuddleWorld, Pinball, Playroom])
def test_state_supports_in_place_writes_and_snapshots(env_class):
    written, assigned = env_class(), env_class()
    for env in (written, assigned):
        env.reset(seed=0)
    start = written.state
    start[0] = 0.15
    assigned.state = [0.15, *assigned.state[1:]]
    np.testing.assert_array_equal(written.step(1)[0], assigned.step(1)[0])
    assert start[0] == 0.15 and not np.array_equal(start, written.state)
    written.state[1] = np.nan
    with pytest.raises(InputError, match=r"state\[1\] is nan"):
        written.step(1)
    np.testing.assert_array_equal(written.step(1)[0], assigned.step(1)[0])


@pytest.mark.parametrize("env_class", [MountainCar, Acrobot, CartPole, Pendulum, Pinball])
def test_lookahead_matches_rollout(env_class):
    (episode,) = rollouts(env_class(max_episode_steps=30), policy=lambda state: 1, seed=0)
    rewards, next_state = env_class().lookahead(episode.states, 1)
    np.testing.assert_allclose(next_state, [*episode.states[1:], episode.final_state], atol=1e-5)
    np.testing.assert_allclose(rewards, episode.rewards, atol=1e-5)


def test_parameter_changes_apply_to_compiled_loop_and_copies():
    car = MountainCar()
    car.max_episode_steps = 7
    assert len(rollouts(car, seed=0)[0]) == 7
    car.max_episode_steps, car.force = None, 0.01
    for env in (car, copy.deepcopy(car), pickle.loads(pickle.dumps(car))):
        assert 7 < len(rollouts(env, policy=lambda state: 2, seed=0)[0]) < 25


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: MountainCar(gravty=1), "not 'gravty'"),
        (lambda: MountainCar(min_position=1), "below max_position"),
        (lambda: CartPole(masspole=0), "masspole"),
        (lambda: Pendulum(n_actions=1), "n_actions"),
        (lambda: PuddleWorld(puddles=[[0, 1, 2]]), "shape"),
        (lambda: PuddleWorld(start_low=(1, 1)), "outside the goal"),
        (lambda: Pinball(start=(0.5, 0.5)), r"inside obstacles\[2\]"),
        (lambda: Pinball(target=(1, 0.5)), "inside the unit square"),
    ],
)
def test_constructor_rejects_invalid_parameters(make_env, message):
    with pytest.raises(InputError, match=message):
        make_env()


def test_invalid_assignment_leaves_parameters_unchanged():
    car = MountainCar()
    with pytest.raises(AttributeError, match="gravty"):
        car.gravty = 0
    with pytest.raises(InputError):
        car.max_position = -2
    assert car.max_position == 0.6


def test_puddle_world_matches_reference():
    env, rng, covered_cases = PuddleWorld(noise=0), np.random.default_rng(0), set()
    for seed in range(2000):
        (state, _), action = env.reset(seed=seed), int(rng.integers(4))
        assert state.sum() < 1.9
        next_state, reward, terminated = env.step(action)[:3]
        np.testing.assert_allclose(
            np.hstack([next_state, reward, terminated]), np.hstack(step_puddle_world(state, action)), atol=1e-9
        )
        covered_cases.add((reward < -1, terminated))
    assert len(covered_cases) == 3
    displacements = PuddleWorld(puddles=[]).lookahead(np.full((4000, 2), 0.5), 1)[1] - 0.5
    np.testing.assert_allclose(
        [displacements.mean(axis=0), displacements.std(axis=0)], [[0.05, 0], [0.01, 0.01]], atol=6e-4
    )


def test_pinball_matches_reference():
    env, collision_count = Pinball(start=(0.8, 0.3), max_episode_steps=400), 0
    episodes = rollouts(env, 6, seed=0)
    for episode in episodes:
        next_states = [*episode.states[1:], episode.final_state]
        for state, action, reward, next_state in zip(
            episode.states, episode.actions, episode.rewards, next_states, strict=True
        ):
            expected = step_pinball(state, action, env.obstacles, env.target)
            np.testing.assert_allclose([*next_state, reward], [*expected[0], expected[1]], atol=1e-9)
            collision_count += np.abs(next_state - state).max() > 0.3
    assert collision_count > 20 and any(episode.terminated for episode in episodes)


@pytest.mark.parametrize("physics", [{}, {"max_speed": 10, "impulse": 5, "drag": 1}])
def test_pinball_never_enters_obstacle(physics):
    from matplotlib.path import Path

    env = Pinball(**physics)
    states = np.concatenate([episode.states for episode in rollouts(env, 100, seed=0)])
    assert 0.019 < states[:, :2].min() < 0.021 and 0.979 < states[:, :2].max() < 0.981
    assert (np.abs(states) <= env.observation_space.high).all()
    assert not any(Path(vertices).contains_points(states[:, :2]).any() for vertices in env.obstacles)
