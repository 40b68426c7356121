"""Tunes the bandits' constants: `python -m bench.bandit_defaults DIRECTORY` prints each candidate's reward.

DIRECTORY has the files of bench/real_logs.py. Each row overrides some constants, and shows its gain over the
uniform policy on each task as a fraction of the best row's, and then the mean.
"""

import sys
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np

from bench.real_logs import read_dataset
from fastabs import LGA, ClickLog, SyntheticClicks, replay
from fastabs.bandits import algorithms, priors
from tests.recommender.simulations import simulate_log

STEPS = {"letter": 10_000, "pendigits": 3000, "satimage": 3000, "jester": 5000}
PRIOR_OVERRIDES = [
    {"LEVEL_VARIANCE": 1.0},
    {"EFFECT_VARIANCE": 1.0},
    {"HYPERPRIOR_WEIGHT": 8.0},
    {"POOLING_WEIGHT": 100.0},
]
CANDIDATES = {
    "LinUCB": [{"UCB_WIDTH": a, "BONUS_COEFFICIENT": b} for a, b in product((0.7, 1, 1.5), (0.0, 1.0, 3.0))]
    + PRIOR_OVERRIDES,
    "Thompson": [{"THOMPSON_SCALE": a, "BONUS_COEFFICIENT": b} for a, b in product((0.25, 0.4, 0.6), (0.0, 1.0, 3.0))],
}


def make_uniform_log(path, steps, seed):
    """Sample enough events for about `steps` matches."""
    (contexts, rewards), rng = read_dataset(path), np.random.default_rng(seed)
    rows, actions = rng.integers(rewards.shape, size=(steps * rewards.shape[1], 2)).T
    return ClickLog.from_arrays(contexts[rows], actions, rewards[rows, actions])


def make_tasks(directory):
    """Return (log, bandit settings) pairs by task name."""
    real_tasks = {
        name: [(make_uniform_log(directory / f"{name}.npz", n, seed), {}) for seed in range(2)]
        for name, n in STEPS.items()
    }
    days = [SyntheticClicks(1_000_000, features=24, seed=seed).log().split(0.3) for seed in range(1, 7)]
    return real_tasks | {
        "linear": [(simulate_log(30_000, seed=seed).log, {}) for seed in range(1, 7)],
        "R6B": [(later, {}) for _, later in days],
        "goals": [(later, {"goals": LGA().fit(earlier)}) for earlier, later in days],
        "none": [(later, {"context": False}) for _, later in days],
        "R6A": [(SyntheticClicks(500_000, format="r6a", seed=seed).log(), {}) for seed in range(1, 4)],
    }


def measure_gain(class_name, constants, logs):
    with patch.dict(vars(algorithms), constants), patch.dict(vars(priors), constants):
        reports = [replay(getattr(algorithms, class_name)(**settings), log, seed=0).report for log, settings in logs]
    return np.mean([report.value - report.uniform_value for report in reports])


if __name__ == "__main__":
    tasks = make_tasks(Path(sys.argv[1]))
    for class_name, candidates in CANDIDATES.items():
        gains = np.array(
            [[measure_gain(class_name, overrides, logs) for logs in tasks.values()] for overrides in candidates]
        )
        print(class_name, *tasks, "mean")
        for overrides, fractions in zip(candidates, gains / gains.max(axis=0), strict=True):
            print(*(f"{fraction:.2f}" for fraction in fractions), f"{fractions.mean():.3f}", overrides, flush=True)
