"""Bandits as served: `python -m bench.bandit_service [SEED]` prints their gain when rewards are delayed.

The gain is 0 for uniform choice and 1 for the best action. Rows with overrides test the two constants.
"""

import sys
from collections import deque
from unittest.mock import patch

import numpy as np

from fastabs import LinUCB, Thompson
from fastabs.bandits import base, pending

EVENT_COUNT, RUN_COUNT = 3000, 4
# The pool size, the feature count, the events between new actions, the delay, and the batch size.
TASKS = {
    "batches": (10, 0, EVENT_COUNT, 0, 500),
    "context, batches": (5, 4, EVENT_COUNT, 0, 300),
    "turnover, delay": (8, 0, 200, 300, 1),
    "context, delay": (12, 2, EVENT_COUNT, 300, 1),
}


def measure_gain(bandit, seed, pool_size, feature_count, lifetime, delay, batch_size):
    rng = np.random.default_rng(seed)
    action_count, contexts = pool_size + EVENT_COUNT // lifetime, rng.normal(size=(EVENT_COUNT, feature_count))
    logits = rng.normal(-1.5, 1, action_count) + contexts @ rng.normal(0, 0.5, (feature_count, action_count))
    queue, totals = deque(), np.zeros(2)
    for index, (context, rates) in enumerate(zip(contexts, 1 / (1 + np.exp(-logits)), strict=True)):
        pool, context = list(range(index // lifetime, index // lifetime + pool_size)), np.append(context, 1.0)
        action = bandit.choose(context, pool)
        queue.append((context, action, float(rng.random() < rates[action])))
        totals += np.array([rates[action], rates[pool].max()]) - rates[pool].mean()
        while (index + 1) % batch_size == 0 and len(queue) > delay:
            bandit.update(*queue.popleft())
    return totals[0] / totals[1]


def print_row(name, make_bandit, first_seed, **constants):
    with patch.dict(vars(base), constants), patch.dict(vars(pending), constants):
        seeds = range(first_seed, first_seed + RUN_COUNT)
        gains = [np.mean([measure_gain(make_bandit(), seed, *task) for seed in seeds]) for task in TASKS.values()]
    print(*(f"{gain:.2f}" for gain in gains), f"{np.mean(gains):.3f}", name, constants or "", flush=True)


if __name__ == "__main__":
    first_seed = int(sys.argv[1]) if sys.argv[1:] else 0
    print(*TASKS, "mean", sep=" | ")
    print_row("Thompson", lambda: Thompson(seed=0), first_seed)
    with patch.object(pending.PendingChoices, "has_overdue_action", lambda *_: False):
        print_row("LinUCB, never sampling", LinUCB, first_seed)
    for ratio in (0.25, 1.0):
        for scale in (0.25, 0.5, 1.0):
            print_row("LinUCB", LinUCB, first_seed, MAX_PENDING_RATIO=ratio, DELAYED_SAMPLING_SCALE=scale)
