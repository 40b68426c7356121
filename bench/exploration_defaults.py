"""Tunes the constants of `LGA.explore` by online learning: `python -m bench.exploration_defaults DIRECTORY`.

DIRECTORY has the files of bench/real_logs.py. Each row has one candidate's mean reward on each task.
"""

import sys
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np

from bench.real_logs import read_dataset
from examples.closed_loop import learn_online
from fastabs import SyntheticClicks
from fastabs.recommender import exploration


def load_tasks(directory):
    """Map each task's name to its contexts, its rewards, and the options for `learn_online`."""
    simulator = SyntheticClicks(100_000, features=24, articles=20, pool_size=20, seed=1)
    log = simulator.log()
    clicks = np.random.default_rng(1).random((len(log), 20)) < simulator.click_probabilities(log)
    return {
        "letter": (*read_dataset(directory / "letter.npz"), {}),
        "pendigits": (*read_dataset(directory / "pendigits.npz"), {"events": 3000}),
        "jester": (*read_dataset(directory / "jester.npz"), {"events": 5000}),
        "clicks": (log.contexts(), 1.0 * clicks, {"events": 30_000, "batch": 1000}),
    }


if __name__ == "__main__":
    tasks = load_tasks(Path(sys.argv[1]))
    print("BONUS_COEFFICIENT GAP_COEFFICIENT", *tasks)
    for bonus_coefficient, gap_coefficient in product((1.0, 3.0, 6.0), (2.0, 5.0, 12.0)):
        with patch.dict(vars(exploration), BONUS_COEFFICIENT=bonus_coefficient, GAP_COEFFICIENT=gap_coefficient):
            mean_rewards = [
                learn_online(*data, np.random.default_rng(0), **options)[1] for *data, options in tasks.values()
            ]
        print(bonus_coefficient, gap_coefficient, *(f"{value:.4f}" for value in mean_rewards), flush=True)
