"""Null models: trajectories whose termination and rewards are independent of every state variable."""

import numpy as np

from bench.selection.distractors import add_distractors
from fastabs import Trajectory

# Samplers of a trajectory's length and of its rewards.
NULL_MODELS = {
    "random endings": (lambda r: r.geometric(1 / 60), lambda r, n: -np.ones(n)),
    "similar lengths": (lambda r: r.integers(80, 120), lambda r, n: r.normal(size=n)),
    "short": (lambda r: r.integers(2, 12), lambda r, n: r.normal(size=n)),
    "random-walk rewards": (lambda r: r.integers(20, 200), lambda r, n: np.cumsum(r.normal(size=n))),
    "a reward for each episode": (lambda r: r.integers(20, 200), lambda r, n: np.full(n, r.normal())),
    "rare rewards": (lambda r: 100, lambda r, n: 1.0 * (r.random(n) < 0.03)),
}


def make_null_trajectories(null_model, count, rng, family="basic"):
    sample_length, sample_rewards = NULL_MODELS[null_model]
    trajectories = []
    for _ in range(count):
        step_count = int(sample_length(rng))
        states = rng.random(2) + np.cumsum(rng.normal(0, 0.05, (step_count + 1, 2)), axis=0)
        trajectories.append(
            Trajectory(states[:-1], rng.integers(3, size=step_count), sample_rewards(rng, step_count), states[-1], True)
        )
    return add_distractors(trajectories, 24, rng, family)[0]
