"""LinUCB in replay, in plain Numba."""

import numba
import numpy as np


def replay_log(log, alpha, ridge):
    """Score every action of each pool over the nonzero features. Return the match and click counts."""
    action_count, size = len(log.action_ids), len(log.features)
    inverses, weights = np.tile(np.eye(size) / ridge, (action_count, 1, 1)), np.zeros((action_count, size))
    counts = np.zeros(2)
    for chunk in log:
        events = chunk.context_matrix.unpack_bits(), chunk.pool_index, chunk.action_index, chunk.rewards
        _replay_chunk(*events, *chunk.pools, inverses, weights, alpha, counts)
    return counts


@numba.njit(cache=True, fastmath={"contract"})
def _replay_chunk(flags, pool_index, logged_actions, rewards, starts, pool_actions, inverses, weights, alpha, counts):
    size = flags.shape[1]
    active_columns, gain = np.empty(size, np.uint32), np.empty(size)
    for event in range(len(flags)):
        count = 0
        for j in range(size):
            active_columns[count] = j
            count += flags[event, j]
        best, best_score = -1, -np.inf
        for action in pool_actions[starts[pool_index[event]] : starts[pool_index[event] + 1]]:
            inverse, mean, variance = inverses[action], 0.0, 0.0
            for i in range(count):
                row = 0.0
                for j in range(i):
                    row += inverse[active_columns[i], active_columns[j]]
                mean += weights[action, active_columns[i]]
                variance += 2 * row + inverse[active_columns[i], active_columns[i]]
            score = mean + alpha * np.sqrt(variance)
            if score > best_score:
                best, best_score = action, score + 1e-11 * abs(score)
        if best == logged_actions[event]:
            inverse, residual, variance = inverses[best], rewards[event], 1.0
            gain[:] = 0
            for i in range(count):
                gain += inverse[active_columns[i]]
                residual -= weights[best, active_columns[i]]
            for i in range(count):
                variance += gain[active_columns[i]]
            for i in range(size):
                scale = gain[i] / variance
                weights[best, i] += scale * residual
                for j in range(size):
                    inverse[i, j] -= scale * gain[j]
            counts[0] += 1
            counts[1] += rewards[event]
