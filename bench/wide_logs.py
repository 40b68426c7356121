"""`LGA()` on logs that need the factorization solver: `python -m bench.wide_logs [SHAPE...]`.

Rewards have rank 5, and the noise has the variance of the interaction. Each shape runs in a separate process,
which reports its peak memory minus the size of the log.
"""

import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from scipy.sparse import csr_array

from fastabs import LGA, ClickLog

RANK, HELD_OUT_COUNT = 5, 2000
SHAPES = {
    "embeddings": {"events": 300_000, "actions": 2000, "features": 768, "is_dense": True},
    "categories": {"events": 2_000_000, "actions": 10_000, "features": 250, "is_dense": False},
    "users": {"events": 5_000_000, "actions": 500, "features": 100_000, "is_dense": False},
}


def make_wide_log(events, actions, features, is_dense, seed=0):
    """Return a log, held-out contexts, and every action's expected reward in those contexts."""
    rng, count = np.random.default_rng(seed), events + HELD_OUT_COUNT
    if is_dense:
        # Correlated columns with a decaying spectrum, as in embeddings.
        mixing = np.linalg.qr(rng.normal(size=(features, features)))[0] / np.sqrt(10 + np.arange(features))[:, None]
        contexts = np.empty((count, features))
        for block in np.array_split(contexts, count // 5000 + 1):
            block[:] = rng.standard_normal(block.shape, np.float32) @ mixing.astype(np.float32)
    else:
        contexts = csr_array((np.ones(count), rng.integers(features, size=count), np.arange(count + 1)))
    goals = contexts @ rng.normal(size=(features, RANK))
    goals /= goals.std(axis=0) * RANK**0.5
    outcomes, biases = rng.normal(size=(actions, RANK)), 0.3 * rng.normal(size=actions)
    logged_actions = rng.integers(actions, size=events)
    rewards = (
        np.einsum("ek,ek->e", goals[:events], outcomes[logged_actions])
        + biases[logged_actions]
        + rng.normal(size=events)
    )
    log = ClickLog.from_arrays(contexts[:events], logged_actions, rewards)
    return log, contexts[events:], goals[events:] @ outcomes.T + biases


def compute_normalized_value(model, contexts, expected):
    """Return the policy value, scaled so that the best single action is 0 and the optimal policy is 1."""
    best_single_value = expected.mean(axis=0).max()
    value = expected[np.arange(len(expected)), model.choose(contexts)].mean()
    return (value - best_single_value) / (expected.max(axis=1).mean() - best_single_value)


def measure_fit(name):
    LGA().fit(make_wide_log(20_000, 300, 400, SHAPES[name]["is_dense"])[0])  # Loads the kernels.
    log, contexts, expected = make_wide_log(**SHAPES[name])
    start = time.perf_counter()
    model = LGA().fit(log)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3 - log.nbytes / 1e6
    with tempfile.NamedTemporaryFile() as file:
        model.save(file.name)
        size = os.path.getsize(file.name) / 1e6
    score = compute_normalized_value(model, contexts, expected)
    return f"| {name} | {seconds:.0f} s | {peak:.0f} MB | {size:.0f} MB | {model.n_components} | {score:.0%} |"


if __name__ == "__main__":
    print("| Shape | Fit | Peak memory beside the log | File | Components | Of the way to the best |")
    for shape in sys.argv[1:] or SHAPES:
        with ProcessPoolExecutor(1) as executor:
            print(executor.submit(measure_fit, shape).result(), flush=True)
