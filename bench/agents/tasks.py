"""Small exploration tasks, and a rotated CartPole, on which the default agent is measured."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from fastabs import rollouts
from fastabs.envs import CartPole


class Chain(gym.Env):
    """A corridor whose start is next to a small reward. The other end pays 1, and both ends terminate."""

    def __init__(self, length=10, small_reward=0.05):
        self.observation_space, self.action_space = spaces.Discrete(length + 1), spaces.Discrete(2)
        self.length, self.small_reward = length, small_reward

    def reset(self, *, seed=None, options=None):
        self.position = 1
        return self.position, {}

    def step(self, action):
        self.position += 2 * action - 1
        reward = {0: self.small_reward, self.length: 1.0}.get(self.position, 0.0)
        return self.position, reward, reward > 0, False, {}


class DeepSea(gym.Env):
    """Osband et al. (2020): only `size` moves right in a row pay 1, and each costs 0.01 / size. It is one-hot."""

    def __init__(self, size=10, seed=0):
        self.observation_space, self.action_space = spaces.Box(0, 1, (size, size)), spaces.Discrete(2)
        self.size, self.right_actions = size, np.random.default_rng(seed).integers(2, size=(size, size))

    def reset(self, *, seed=None, options=None):
        self.row = self.column = 0
        return self.make_observation(), {}

    def step(self, action):
        is_right = action == self.right_actions[self.row, self.column]
        reward = is_right * ((self.column == self.size - 1) - 0.01 / self.size)
        self.row, self.column = self.row + 1, min(max(self.column + 2 * int(is_right) - 1, 0), self.size - 1)
        return self.make_observation(), float(reward), self.row == self.size, False, {}

    def make_observation(self):
        grid = np.zeros((self.size + 1, self.size), np.float32)
        grid[self.row, self.column] = 1
        return grid[:-1]


class Catch(gym.Env):
    """Osband et al. (2020): a paddle under a falling ball, seen as 10 × 5 pixels. A catch pays 1 and a miss −1."""

    def __init__(self):
        self.observation_space, self.action_space = spaces.Box(0, 1, (10, 5)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, int(self.np_random.integers(5)), 2
        return self.make_observation(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action - 1, 0), 4)
        reward = 0.0 if self.row < 9 else 2.0 * (self.paddle == self.column) - 1
        return self.make_observation(), reward, self.row == 9, False, {}

    def make_observation(self):
        grid = np.zeros((10, 5), np.float32)
        grid[self.row, self.column] = grid[-1, self.paddle] = 1
        return grid


def make_rotated_cart_pole(seed):
    """CartPole with its standardised observation multiplied by a random orthogonal matrix."""
    std = np.vstack([episode.states for episode in rollouts(CartPole(), steps=2000, seed=0)]).std(axis=0)
    matrix = np.linalg.qr(np.random.default_rng(seed).normal(size=(4, 4)))[0] / std
    return gym.wrappers.TransformObservation(
        CartPole(), lambda state: matrix @ state, spaces.Box(-np.inf, np.inf, (4,))
    )


def make_minigrid(name):
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make(f"minigrid:MiniGrid-{name}-v0"))


def make_four_room():
    """The four-room task of Barreto et al. (2017), with its three objectives summed."""
    import mo_gymnasium

    return mo_gymnasium.wrappers.LinearReward(mo_gymnasium.make("four-room-v0"), np.ones(3))
