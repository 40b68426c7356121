"""Replay by Vowpal Wabbit's `--explore_eval`."""

import os


def write_with_pools(log, path):
    """In the format of `--cb_adf`: a line for the user, and one for each action of the pool."""
    with open(path, "w") as file:
        for event, flags in enumerate(log.context_matrix.unpack_bits().view(bool)):
            pool, logged_action = log.pool(event).tolist(), log.action_ids[log.action_index[event]]
            label = f"0:{-log.rewards[event]:g}:{1 / len(pool):.6f} "
            lines = "".join(f"{label * (action == int(logged_action))}|a {action}\n" for action in pool)
            file.write(f"shared |u{''.join(f' {column + 1}' for column in flags.nonzero()[0])}\n{lines}\n")


def explore_eval(path):
    """An ε-greedy policy with a weight for each feature and action, as disjoint LinUCB has."""
    from vowpalwabbit import Workspace

    if hasattr(os, "sched_setaffinity"):  # It parses on a second thread, and the benchmark uses one core.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    Workspace(f"--cb_explore_adf --explore_eval -q ua --epsilon 0.1 --quiet -d {path}").finish()
