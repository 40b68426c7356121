"""Sarsa(λ) with tile coding and replacing traces on Mountain Car, in plain Numba.

Traces are sparse: a list holds the indices of those above a cutoff. It uses fastabs's random generator, so
that both run identical episodes.
"""

import numpy as np
from numba import njit

from bench.peers.numba_sarsa import select_action
from fastabs._numba.random import integer, uniform

TILINGS = TILES = 8
CELLS = (TILES + 1) ** 2
# A conventional cutoff, which shortens the index list.
TRACE_CUTOFF = 0.01


@njit(inline="always")
def evaluate_state(position, velocity, weights, active, values):
    x, y = (position + 1.2) / 1.8 * TILES, (velocity + 0.07) / 0.14 * TILES
    for t in range(TILINGS):
        active[t] = t * CELLS + int(x + t / TILINGS) + (TILES + 1) * int(y + 3 * t % TILINGS / TILINGS)
    for action in range(3):
        values[action] = 0.0
        for t in range(TILINGS):
            values[action] += weights[action * TILINGS * CELLS + active[t]]


@njit(fastmath=True)
def learn(episodes, max_steps, alpha, lam, trace_cutoff, random):
    weights, traces = np.zeros(3 * TILINGS * CELLS), np.zeros(3 * TILINGS * CELLS)
    nonzero_indices, active, values = (np.zeros(len(traces), np.uint64), np.zeros(TILINGS, np.int64), np.zeros(3))
    steps, env_random = np.zeros(episodes, np.int64), np.zeros(1, np.uint64)
    for episode in range(episodes):
        env_random[0] = integer(random, 2**31)
        position, velocity, count, terminated = uniform(env_random, -0.6, -0.4), 0.0, 0, False
        evaluate_state(position, velocity, weights, active, values)
        action = select_action(values, 0.0, random)
        while not terminated and steps[episode] < max_steps:
            steps[episode] += 1
            velocity = min(max(velocity + 0.001 * (action - 1) - 0.0025 * np.cos(3 * position), -0.07), 0.07)
            position = min(max(position + velocity, -1.2), 0.6)
            velocity = max(velocity, 0.0) if position == -1.2 else velocity
            delta, terminated = -1.0, position >= 0.5 and velocity >= 0
            for t in range(TILINGS):
                index = action * TILINGS * CELLS + active[t]
                delta -= weights[index]
                if traces[index] == 0:
                    nonzero_indices[count] = index
                    count += 1
                traces[index] = 1.0
            if not terminated:
                evaluate_state(position, velocity, weights, active, values)
                action = select_action(values, 0.0, random)
                delta += values[action]
            new_count = 0
            for entry in range(count):
                index = nonzero_indices[entry]
                weights[index] += alpha * delta * traces[index]
                traces[index] *= lam
                if traces[index] < trace_cutoff:
                    traces[index] = 0.0
                else:
                    nonzero_indices[new_count] = index
                    new_count += 1
            count = new_count
        for entry in range(count):
            traces[nonzero_indices[entry]] = 0.0
    return steps, weights.reshape(3, -1)
