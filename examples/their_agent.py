"""A custom agent in a fastabs environment: only the id differs from Gymnasium's Mountain Car."""

import gymnasium as gym
import numpy as np

import fastabs.envs  # noqa: F401  (registers the ids)


def choose_actions(observations):
    return np.where(observations[..., 1] > 0, 2, 0)


env = gym.wrappers.RecordEpisodeStatistics(gym.make("fastabs/MountainCar-v0"))
observation, info = env.reset(seed=0)
while "episode" not in info:
    observation, reward, terminated, truncated, info = env.step(choose_actions(observation))
print(f"One car reached the flag in {info['episode']['l']} steps")

envs = gym.make_vec("fastabs/MountainCar-v0", num_envs=4096)
observations, _ = envs.reset(seed=0)
arrivals = 0
for _ in range(200):
    observations, rewards, terminated, truncated, _ = envs.step(choose_actions(observations))
    arrivals += terminated.sum()
print(f"{arrivals} arrivals among {envs.num_envs} cars")
