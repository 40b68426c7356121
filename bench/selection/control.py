"""Gymnasium tasks under a random policy, and the relevant variables of each."""

import importlib
import sys
from functools import cache
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TransformAction, TransformReward

from fastabs import Trajectory


class Task(NamedTuple):
    name: str
    relevant: tuple[int, ...]
    episodes: int
    max_episode_steps: int
    action_repeat: int = 1  # the mean number of steps before an action is resampled
    slip_probability: float = 0.0  # the probability that a random action replaces the recorded one
    reward_noise: float = 0.0  # standard deviation


LUNAR_LANDER = "LunarLander"  # the name of the only case that needs Box2D
POOL_SIZE = 120  # episodes that are collected once, and subsampled by each run
DEVELOPMENT = {
    "Pendulum": Task("Pendulum-v1", (0, 1, 2), 12, 200),
    "CartPole": Task("CartPole-v1", (2, 3), 40, 500),
    "Mountain Car": Task("MountainCar-v0", (0, 1), 20, 1000, action_repeat=20),
    "Acrobot": Task("Acrobot-v1", (0, 1, 2, 3, 4, 5), 40, 1000),
    "Mountain Car, continuous": Task("MountainCarContinuous-v0", (0, 1), 20, 999, action_repeat=20),
    "Acrobot, held actions": Task("Acrobot-v1", (0, 1, 2, 3, 4, 5), 20, 500, action_repeat=5),
}
# Held out for the final evaluation. Do not tune on these.
HELD_OUT = {
    "Pendulum, noisy": Task("Pendulum-v1", (0, 1, 2), 12, 200, action_repeat=5, slip_probability=0.2, reward_noise=2.0),
    "CartPole, slippery": Task("CartPole-v1", (2, 3), 40, 500, action_repeat=2, slip_probability=0.3),
    "Mountain Car, slippery": Task("MountainCar-v0", (0, 1), 30, 1000, action_repeat=30, slip_probability=0.2),
    "Acrobot, slippery": Task("Acrobot-v1", (0, 1, 2, 3, 4, 5), 40, 1000, action_repeat=4, slip_probability=0.2),
}


def collect_trajectories(env, policy, episodes, seed):
    """Run `policy(state, previous_action)`. Unlike `rollouts`, this supports continuous actions."""
    trajectories = []
    env.action_space.seed(seed)
    for episode in range(episodes):
        states, actions, rewards = [env.reset(seed=seed + episode)[0]], [], []
        terminated = truncated = False
        while not (terminated or truncated):
            actions.append(policy(states[-1], actions[-1] if actions else None))
            state, reward, terminated, truncated, _ = env.step(actions[-1])
            states.append(state)
            rewards.append(reward)
        states = np.array(states, float)
        trajectories.append(
            Trajectory(states[:-1], np.array(actions), np.array(rewards, float), states[-1], terminated)
        )
    return trajectories


@cache
def collect_random_trajectories(task, episodes=POOL_SIZE, seed=0):
    env, rng = gym.make(task.name, max_episode_steps=task.max_episode_steps), np.random.default_rng(seed)

    def choose_action(state, previous_action):
        return (
            env.action_space.sample()
            if previous_action is None or rng.random() < 1 / task.action_repeat
            else previous_action
        )

    if task.slip_probability:
        space = env.action_space
        env = TransformAction(
            env, lambda action: space.sample() if rng.random() < task.slip_probability else action, space
        )
    if task.reward_noise:
        env = TransformReward(env, lambda reward: reward + rng.normal(0, task.reward_noise))
    return collect_trajectories(env, choose_action, episodes, seed)


def filter_runnable_cases(cases):
    """Return the dict `cases`, without LunarLander if Box2D cannot be imported."""
    if LUNAR_LANDER in cases:
        try:
            importlib.import_module("Box2D")
        except ImportError as error:
            message = f"Skipping {LUNAR_LANDER}: cannot import Box2D ({error}). `make bench-box2d` runs it."
            print(message, file=sys.stderr)
            return {name: case for name, case in cases.items() if name != LUNAR_LANDER}
    return cases


@cache
def collect_lunar_lander_trajectories(seed=0):
    """Run Gymnasium's heuristic policy, which requires Box2D. Variable 4 is the angle."""
    from gymnasium.envs.box2d.lunar_lander import heuristic

    env = gym.make("LunarLander-v3")
    return collect_trajectories(env, lambda state, previous_action: heuristic(env, state), 2 * POOL_SIZE, seed)


def sample_trajectories(trajectories, count, rng):
    return [trajectories[i] for i in rng.choice(len(trajectories), count, replace=False)]
