from itertools import combinations

import gymnasium as gym
import numpy as np
import pytest

from fastabs import InputError, rollouts
from fastabs.envs import Playroom
from tests.naive.rl import step_playroom


@pytest.mark.parametrize("goal", [None, ("eye", "red"), ("marker", "bell")])
def test_step_matches_reference(goal):
    env, rng, covered_cases = Playroom(goal), np.random.default_rng(0), set()
    for seed in range(1500):
        state, _ = env.reset(seed=seed)
        # Put the effectors near the relevant objects, which a random policy rarely does.
        objects = state[6:16].reshape(5, 2)
        target = objects[rng.integers(5)]
        state[:6] = (np.concatenate([target, objects[3], target]) + rng.normal(0, 0.05, 6)).clip(0, 1)
        state[16:] = rng.integers(2, size=2)
        env.state, action = state, min(int(rng.integers(24)), 12)
        next_state, reward, terminated, _, _ = env.step(action)
        expected = step_playroom(state, action, goal)
        np.testing.assert_allclose(next_state, expected[0], atol=1e-15)
        assert (reward, terminated) == expected[1:]
        covered_cases |= {tuple((next_state - state)[16:]), terminated}
    assert {(1, 0), (-1, 0), (0, 1), (0, -1), True} <= covered_cases


def test_reset_turns_light_off_and_separates_objects():
    env = Playroom(("hand", "ball"))
    for seed in range(300):
        state, _ = env.reset(seed=seed)
        objects = state[6:16].reshape(5, 2)
        assert np.abs(objects - 0.5).max() <= 0.45 and not state[16:].any()
        assert min(np.linalg.norm(a - b) for a, b in combinations(objects, 2)) >= 0.18
        assert np.linalg.norm(state[4:6] - state[14:16]) > 0.09


@pytest.mark.parametrize(
    ("goal", "hand_coded", "low", "high"),
    [(("hand", "ball"), True, 10.5, 11.7), (("eye", "red"), False, 1950, 2450), (None, True, 75, 81)],
)
def test_episode_lengths_match_paper(goal, hand_coded, low, high):
    env = Playroom(goal, max_episode_steps=None)
    episodes = rollouts(env, 1000, policy=env.optimal_policy if hand_coded else None, seed=0)
    assert low < np.mean([len(episode) for episode in episodes]) < high


def test_optimal_policy_takes_shortest_path():
    env = Playroom(("hand", "ball"))
    for episode in rollouts(env, 40, policy=env.optimal_policy, seed=0):
        reachable, ball = {tuple(episode.states[0, 4:6])}, episode.states[0, 14:16]
        for _ in range(len(episode) - 1):
            moved = np.array([*reachable])[:, None] + [(-0.05, 0), (0.05, 0), (0, -0.05), (0, 0.05)]
            reachable = set(map(tuple, moved.reshape(-1, 2).clip(0, 1).round(12)))
            assert np.linalg.norm(np.array([*reachable]) - ball, axis=1).min() > 0.09


def test_rollouts_match_between_compiled_and_python_loops():
    env = Playroom(max_episode_steps=9000)  # Longer than the recording buffer.
    for policy in (None, env.optimal_policy):
        compiled, wrapped = (rollouts(e, 2, policy=policy, seed=3) for e in (env, gym.Wrapper(env)))
        for actual, expected in zip(compiled, wrapped, strict=True):
            np.testing.assert_equal(vars(actual), vars(expected))
            assert actual.terminated == (policy is not None)
            np.testing.assert_allclose(step_playroom(actual.states[-1], actual.actions[-1])[0], actual.final_state)


def test_lookahead_does_not_change_state():
    env = Playroom(("hand", "ball"))
    state, _ = env.reset(seed=0)
    states = rollouts(Playroom(max_episode_steps=20), seed=0)[0].states
    rewards, next_states = env.lookahead(states, 9)
    np.testing.assert_allclose(next_states, [step_playroom(s, 9)[0] for s in states])
    assert set(rewards) == {-1}
    np.testing.assert_array_equal(env.state, state)


def test_default_step_limits_and_abstractions():
    assert (Playroom().max_episode_steps, Playroom(("eye", "red")).max_episode_steps) == (20_000, 5_000)
    option = gym.make("fastabs/Playroom-v0", goal=("hand", "ball"))
    assert len(rollouts(option, policy=lambda state: 0, seed=0)[0]) == 5_000
    assert len({abstraction.name for abstraction in Playroom.abstractions()}) == 15
    assert Playroom.differences().basis(7).size == 240


def test_render_reflects_light():
    env = Playroom(render_mode="rgb_array")
    state, _ = env.reset(seed=0)
    dark = env.render()
    env.state = [*state[:16], 1, 0]
    assert dark.dtype == np.uint8 and dark.shape[2] == 3
    assert dark.mean() < 128 < env.render().mean()


@pytest.mark.parametrize("action", [13, -1, 1.5, None, [1, 2]])
def test_step_rejects_invalid_action(action):
    env = Playroom()
    env.reset()
    with pytest.raises(InputError, match="action must be an integer from 0 to 12"):
        env.step(action)


@pytest.mark.parametrize("goal", ["hand", ("foot", "ball"), ("hand", "monkey")])
def test_constructor_rejects_invalid_goal(goal):
    with pytest.raises(InputError, match="goal"):
        Playroom(goal)
