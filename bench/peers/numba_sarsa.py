"""Sarsa(λ) on a Playroom option in plain Numba: a cosine for each feature, and dense traces.

It uses fastabs's random generator and Playroom dynamics, so that both run identical episodes.
"""

import numpy as np
from numba import njit

from fastabs._numba.random import draw_unit_uniform, integer
from fastabs.envs import playroom


@njit(fastmath=True, inline="always")
def evaluate_state(state, frequencies, weights, features, values):
    x = (state[playroom.BALL] - state[playroom.HAND] + 1) / 2
    y = (state[playroom.BALL + 1] - state[playroom.HAND + 1] + 1) / 2
    for i in range(len(features)):
        features[i] = np.cos(frequencies[i, 0] * x + frequencies[i, 1] * y)
    for action in range(len(values)):
        value = 0.0
        for i in range(len(features)):
            value += weights[action, i] * features[i]
        values[action] = value


@njit(inline="always")
def select_action(values, epsilon, random):
    if epsilon > 0 and draw_unit_uniform(random) < epsilon:
        return integer(random, len(values))
    best, ties = values.max(), 0
    for value in values:
        ties += value == best
    skip = integer(random, ties) if ties > 1 else 0
    for action in range(len(values)):
        skip -= values[action] == best
        if skip < 0:
            break
    return action


@njit(fastmath=True)
def learn(frequencies, episodes, alpha, lam, epsilon, random):
    size = len(frequencies)
    weights, traces = np.zeros((4, size)), np.zeros((4, size))
    features, next_features, values = np.zeros(size), np.zeros(size), np.zeros(4)
    state, env_random = np.zeros(20), np.zeros(1, np.uint64)
    state[playroom.GOAL_EFFECTOR], state[playroom.GOAL_OBJECT] = playroom.HAND, playroom.BALL
    steps = np.zeros(episodes, np.int64)
    for episode in range(episodes):
        env_random[0] = integer(random, 2**31)
        playroom.reset_playroom(state, env_random)
        traces[:] = 0
        evaluate_state(state, frequencies, weights, features, values)
        action, terminated = select_action(values, epsilon, random), False
        while not terminated and steps[episode] < 5000:
            delta, terminated = playroom.step_playroom(state, 8 + action, env_random)
            steps[episode] += 1
            for i in range(size):
                delta -= weights[action, i] * features[i]
                traces[action, i] += features[i]
            if not terminated:
                evaluate_state(state, frequencies, weights, next_features, values)
                action = select_action(values, epsilon, random)
                delta += values[action]
            for row in range(4):
                for i in range(size):
                    weights[row, i] += alpha * delta * traces[row, i]
                    traces[row, i] *= lam
            features, next_features = next_features, features
    return steps, weights
