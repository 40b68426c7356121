"""Compare `LGA()` with its peers on real data: `python -m bench.real_logs FILE.npz...`.

Each file contains `contexts` (rows, features) and every action's `rewards` (rows, actions). A log is sampled
from 70% of the rows, and a policy's true value is its mean reward on the held-out rows.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_limits

from bench.peers.reward_learners import PEERS
from fastabs import LGA, ClickLog

RATING_EVENT_COUNT = 20_000
GREEDY_PROBABILITY = 0.7
LOGGING_POLICY_ROW_COUNT = 100


def make_log(contexts, rewards, personalised, seed):
    """Return a log's contexts, actions, rewards and propensities, and the held-out row indices.

    Classification data yield one event per row. Ratings yield RATING_EVENT_COUNT, sampled with replacement.
    """
    rng, n_actions = np.random.default_rng(seed), rewards.shape[1]
    rows, held_out = np.split(rng.permutation(len(contexts)), [round(0.7 * len(contexts))])
    logging_model = Ridge().fit(contexts[rows[:LOGGING_POLICY_ROW_COUNT]], rewards[rows[:LOGGING_POLICY_ROW_COUNT]])
    if not np.isin(rewards, (0, 1)).all():
        rows = rng.choice(rows, RATING_EVENT_COUNT)
    greedy_actions, greedy_probability = (
        logging_model.predict(contexts[rows]).argmax(axis=1),
        GREEDY_PROBABILITY * personalised,
    )
    actions = np.where(
        rng.random(len(rows)) < greedy_probability, greedy_actions, rng.integers(n_actions, size=len(rows))
    )
    propensities = greedy_probability * (actions == greedy_actions) + (1 - greedy_probability) / n_actions
    return (contexts[rows], actions, rewards[rows, actions], propensities), held_out


def fit_lga(*arrays):
    return LGA().fit(ClickLog.from_arrays(*arrays), workers=1).choose


def fit_best_single(contexts, actions, rewards, propensities):
    means = np.bincount(actions, rewards / propensities) / np.bincount(actions, 1 / propensities)
    return lambda users: np.full(len(users), means.argmax())


def measure_learner(learner, contexts, rewards, personalised, seed):
    """Return the true policy value and the fit time in seconds, or None if `learner` does not apply."""
    log, held_out = make_log(contexts, rewards, personalised, seed)
    start = time.process_time()
    choose = learner(*log)
    seconds = time.process_time() - start
    return choose and (rewards[held_out, choose(contexts[held_out])].mean(), seconds)


def read_dataset(path):
    with np.load(path) as arrays:
        return arrays["contexts"].astype(float), arrays["rewards"].astype(float)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    learners, margins = {"LGA()": fit_lga, **PEERS, "best single action": fit_best_single}, defaultdict(list)
    measure_learner(fit_lga, *read_dataset(arguments.files[0]), True, 0)  # Loads the kernels.
    print("| Set | Logging |", " | ".join(learners), "|\n" + "|---" * (len(learners) + 2) + "|")
    for path in arguments.files:
        for personalised, logging in enumerate(["uniform", "personalised"]):
            means = {}
            for name, learner in learners.items():
                runs = [
                    measure_learner(learner, *read_dataset(path), personalised, seed) for seed in range(arguments.seeds)
                ]
                means[name] = np.mean(runs, axis=0) if all(runs) else None
            cells = ["" if mean is None else f"{mean[0]:.3f} ({mean[1]:.2f} s)" for mean in means.values()]
            print(f"| {path.stem} | {logging} |", " | ".join(cells), "|", flush=True)
            margins[logging].append(means["LGA()"][0] - max(means[n][0] for n in PEERS if means[n] is not None))
    for logging, values in margins.items():
        print(f"\nLead over the best peer, {logging}: mean {np.mean(values):+.3f}, least {min(values):+.3f}")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
