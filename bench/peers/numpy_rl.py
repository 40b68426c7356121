"""Fourier features, Sarsa(λ) and the Playroom in NumPy."""

import numpy as np

from tests.naive.rl import SplitMix


class Fourier:
    """The scaling is folded into one matrix and one offset."""

    def __init__(self, basis):
        self.matrix = np.ascontiguousarray((np.pi * basis.coefficients / (basis.high - basis.low)).T)
        self.offset = basis.low @ self.matrix

    def __call__(self, states):
        angles = np.dot(states, self.matrix)
        angles -= self.offset
        return np.cos(angles, out=angles)


class Sarsa:
    """Greedy, γ = 1, λ = 0.9, scaled α. It uses fastabs's random sequence, so the episodes are identical."""

    def __init__(self, basis, actions, alpha, seed):
        self.features = Fourier(basis)
        self.step_sizes = alpha / np.maximum(np.linalg.norm(basis.coefficients, axis=1), 1)
        self.weights, self.traces = np.zeros((2, actions, basis.size))
        self.random = SplitMix.from_seed(seed)

    def select_action(self, features):
        values = np.dot(self.weights, features).tolist()
        best = max(values)
        if values.count(best) == 1:
            return values.index(best), best
        return self.random.choice([action for action, value in enumerate(values) if value == best]), best

    def apply_td_update(self, features, action, target):
        delta = target - np.dot(self.weights[action], features)
        self.traces[action] += self.step_sizes * features
        self.weights += delta * self.traces
        self.traces *= 0.9

    def act(self, state):
        return self.select_action(self.features(state))[0]

    def update(self, state, action, reward, next_state, next_action, terminated):
        next_value = 0.0 if terminated else np.dot(self.weights[next_action], self.features(next_state))
        self.apply_td_update(self.features(state), action, reward + next_value)

    def learn(self, env, episodes):
        for _ in range(episodes):
            features = self.features(env.reset(seed=self.random.integer(2**31))[0])
            action, done = self.select_action(features)[0], False
            self.traces[:] = 0
            while not done:
                state, reward, terminated, truncated, _ = env.step(action)
                next_features = self.features(state)
                next_action, next_value = (0, 0.0) if terminated else self.select_action(next_features)
                self.apply_td_update(features, action, reward + next_value)
                features, action, done = next_features, next_action, terminated or truncated


class VectorPlayroom:
    """A vectorized Playroom. A finished environment resets to its initial state, at negligible cost."""

    def __init__(self, states):
        self.initial_states, self.states = states, states.copy()
        self.row_starts = 18 * np.arange(len(states))
        self.steps, self.done = np.zeros(len(states), np.int64), np.zeros(len(states), bool)
        self.displacements = np.array([-0.05, 0.05] * 6 + [0.0])

    def step(self, actions):
        flat, indices = self.states.reshape(-1), self.row_starts + (actions >> 1)
        flat[indices] = (flat[indices] + self.displacements[actions]).clip(0, 1)
        terminated = np.zeros(len(actions), bool)
        rows = np.flatnonzero(actions == 12)
        rooms = self.states[rows]
        x, y = rooms[:, 6:16:2], rooms[:, 7:16:2]

        def find_overlaps(effector):
            return (x - rooms[:, effector, None]) ** 2 + (y - rooms[:, effector + 1, None]) ** 2 <= 0.09**2

        red, green, switch, _, ball = (find_overlaps(0) & find_overlaps(4)).T
        light, music = rooms[:, 16] == 1, rooms[:, 17] == 1
        terminated[rows] = ball & light & music & find_overlaps(2)[:, 3]
        self.states[rows, 16] = light ^ switch
        self.states[rows, 17] = (music | (green & light)) & ~(red & light)
        rewards = np.where(terminated, 100_000.0, -1.0)
        self.steps += 1
        if self.done.any():
            self.states[self.done] = self.initial_states[self.done]
            self.steps[self.done], rewards[self.done], terminated[self.done] = 0, 0.0, False
        truncated = self.steps >= 20_000
        self.done = terminated | truncated
        return self.states.copy(), rewards, terminated, truncated, {}
