"""The agent without settings, on the tasks that chose its constants and on held-out tasks.

    python -m bench.agents.defaults [--seeds N] [GROUP_OR_TASK ...]

A run's score is its mean return over the last quarter of its episodes. A task whose package is missing is skipped.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from bench.agents.tasks import Catch, Chain, DeepSea, make_four_room, make_minigrid, make_rotated_cart_pole
from fastabs import AbstractionSelector, FourierBasis, SarsaLambda, rollouts
from fastabs.envs import Acrobot, CartPole, MountainCar, Pendulum, Pinball, Playroom, PuddleWorld


class Task(NamedTuple):
    make_env: Callable
    budget: dict
    settings: dict | None = None


def make_task(make_env, episodes=None, steps=None, **settings):
    make_env = partial(gym.make, make_env) if isinstance(make_env, str) else make_env
    return Task(make_env, {"episodes": episodes, "steps": steps}, settings)


def make_discrete_inverted_pendulum():
    return gym.wrappers.DiscretizeAction(gym.make("InvertedPendulum-v5"), bins=5)


POLE_BOX = np.array([2.4, 3, 0.21, 3.5])
START = 0.25, 0.6
MISSING_PACKAGE_ERRORS = ImportError, gym.error.DependencyNotInstalled
DEVELOPMENT = {
    "CartPole": make_task(CartPole, 200),
    "Mountain Car": make_task(MountainCar, 200),
    "Acrobot": make_task(Acrobot, 200),
    "Pendulum": make_task(Pendulum, 500),
    "Rotated CartPole": make_task(make_rotated_cart_pole, steps=150_000),
    "LunarLander-v3": make_task("LunarLander-v3", steps=300_000),
    "Taxi-v4": make_task("Taxi-v4", 2000),
    "FrozenLake-v1": make_task("FrozenLake-v1", 2000),
    "CliffWalking-v1": make_task("CliffWalking-v1", 300),
    "Blackjack-v1": make_task("Blackjack-v1", 20_000),
    "Chain": make_task(Chain, 1000),
    "DeepSea 20": make_task(partial(DeepSea, 20), 2000),
    "MiniGrid Empty-5x5": make_task(partial(make_minigrid, "Empty-5x5"), steps=50_000),
}
HELD_OUT = {
    "Puddle World": make_task(PuddleWorld, 500),
    "Pinball": make_task(Pinball, 500),
    "Long CartPole": make_task(partial(CartPole, length=1.5, force_mag=5.0), 300),
    "Weak Mountain Car": make_task(partial(MountainCar, force=0.0006, max_episode_steps=1000), 300),
    "InvertedPendulum-v5": make_task(make_discrete_inverted_pendulum, steps=100_000),
    "FrozenLake8x8-v1": make_task("FrozenLake8x8-v1", steps=300_000),
    "CliffWalkingSlippery-v1": make_task("CliffWalkingSlippery-v1", 500),
    "DeepSea 30": make_task(partial(DeepSea, 30, 1), 4000),
    "Catch": make_task(Catch, 3000),
    "Four-room": make_task(make_four_room, steps=200_000),
    "MiniGrid DoorKey-5x5": make_task(partial(make_minigrid, "DoorKey-5x5"), steps=150_000),
}
FOURIER = {
    "Playroom option": make_task(
        partial(Playroom, ("hand", "ball")), 200, abstraction=Playroom.abstractions()[-1], order=7
    ),
    "Fourier Mountain Car": make_task(partial(MountainCar, max_episode_steps=1000), 200, order=5),
    "Fourier Acrobot": make_task(Acrobot, 200, abstraction=Acrobot.angles(), order=3),
    "Fourier CartPole": make_task(CartPole, 200, basis=FourierBasis(-POLE_BOX, POLE_BOX, 3, out_of_bounds="clip")),
    "Fourier Puddle World": make_task(partial(PuddleWorld, start_low=START, start_high=START), 200, order=7),
    "Fourier Pendulum": make_task(Pendulum, 200, abstraction=Pendulum.angles(), order=7),
}
GROUPS = {"development": DEVELOPMENT, "held-out": HELD_OUT, "fourier": FOURIER}


def measure_scores(task, seeds, **settings):
    scores = []
    for seed in seeds:
        env = task.make_env(seed) if task.make_env is make_rotated_cart_pole else task.make_env()
        history = SarsaLambda.for_env(env, seed=seed, **task.settings | settings).learn(env, **task.budget)
        returns = history.returns[: len(history) - history.cut_short]
        scores.append(returns[-len(returns) // 4 :].mean())
    return np.array(scores)


def measure_warm_start_steps(seed_count):
    """Return the lengths of the last 20 of 200 episodes of Playroom options, each selected and started from its fit."""
    steps = []
    for seed in range(seed_count):
        env, selector = Playroom(Playroom.goals[seed % 15]), AbstractionSelector(Playroom.abstractions())
        for trajectory in rollouts(env, 12, seed=seed):
            selector.add_trajectory(trajectory)
        choice = selector.select()
        agent = SarsaLambda(choice.best.basis(7), 13, abstraction=choice.best, seed=seed)
        agent.start_from(choice.fit, lookahead=env.lookahead)
        steps.append(agent.learn(env, 200).steps[-20:])
    return np.array(steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*GROUPS, "warm-start"])
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    seeds = range(200, 200 + arguments.seeds)  # The constants were chosen on lower seeds.
    for group, tasks in GROUPS.items():
        for name, task in tasks.items():
            if {group, name} & set(arguments.names):
                try:
                    scores = measure_scores(task, seeds)
                except MISSING_PACKAGE_ERRORS as error:
                    print(f"Skipping {name}: {error}")
                    continue
                print(f"| {name} | {scores.mean():.3g} | {np.median(scores):.3g} | {scores.min():.3g} |", flush=True)
    if "warm-start" in arguments.names:
        steps = measure_warm_start_steps(15 * arguments.seeds)
        print(f"From a fit: {steps.mean():.1f} steps; the longest episode has {steps.max()}")


if __name__ == "__main__":
    main()
