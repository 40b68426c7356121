"""Slow reference implementations of the bases, the linear agents, options and the Playroom."""

import itertools
import math

import numpy as np


class SplitMix:
    def __init__(self, state):
        self.state = int(state)

    @classmethod
    def from_seed(cls, seed):
        return cls(np.random.default_rng(seed).integers(2**64, dtype=np.uint64))

    def next_bits(self):
        bits = self.state = (self.state + 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    def uniform(self):
        return (self.next_bits() >> 11) / 2**53

    def integer(self, count):
        return int(self.uniform() * count)

    def choice(self, items):
        return items[self.integer(len(items)) if len(items) > 1 else 0]


def make_coefficients(variables, order, independent=False):
    if independent:
        return np.array([[k * (i == v) for i in range(variables)] for v in range(variables) for k in range(order + 1)])
    return np.array([c[::-1] for c in itertools.product(range(order + 1), repeat=variables)])


def compute_fourier_features(x, low, high, order, independent=False):
    scaled = (np.asarray(x, float) - low) / (np.asarray(high) - low)
    return np.cos(np.pi * scaled @ make_coefficients(len(low), order, independent).T)


def compute_tile_features(x, low, high, tilings, count):
    scaled = (np.asarray(x, float) - low) / (np.asarray(high) - low)
    grids = np.zeros((tilings, *[count + 1] * len(low)))
    for t in range(tilings):
        cell = [math.floor(u * count + t * (2 * v + 1) % tilings / tilings) for v, u in enumerate(scaled)]
        grids[(t, *cell[::-1])] = 1
    return grids.ravel()


def compute_radial_features(x, low, high, centers, width, normalized):
    scaled = (np.asarray(x, float) - low) / (np.asarray(high) - low)
    distances = np.linalg.norm(scaled - make_coefficients(len(low), centers - 1) / (centers - 1), axis=1)
    features = np.exp(-0.5 * (distances * (centers - 1) / width) ** 2)
    return features / features.sum() if normalized else features


def replay_episodes(features, weights, episodes, target, traces, step_sizes, gamma, lam, epsilon):
    """Return the weights after terminated `episodes`, as in chapter 12 of Sutton and Barto (2018)."""
    weights = weights.copy()
    for episode in episodes:
        trace, old_value = np.zeros_like(weights), 0.0
        for t, (state, action) in enumerate(zip(episode.states, episode.actions, strict=True)):
            phi = np.zeros_like(weights)
            phi[action] = features(state)
            is_last = t + 1 == len(episode)
            next_values = np.zeros(len(weights)) if is_last else weights @ features(episode.states[t + 1])
            next_value, best = next_values[0 if is_last else episode.actions[t + 1]], next_values.max()
            expected = (1 - epsilon) * best + epsilon * next_values.mean()
            value = np.sum(weights * phi)
            delta = episode.rewards[t] + gamma * {"sarsa": next_value, "q": best}.get(target, expected) - value
            if traces == "dutch":
                trace += (1 - np.sum(step_sizes * trace * phi)) * phi
                weights += step_sizes * ((delta + value - old_value) * trace - (value - old_value) * phi)
            else:
                if traces == "clearing":
                    trace[:, phi[action] == 1] = 0
                trace = trace + phi if traces == "accumulating" else np.maximum(trace, phi)
                weights += step_sizes * delta * trace
            trace *= 0 if target == "q" and next_value < best else gamma * lam
            old_value = next_value
    return weights


class Sarsa:
    """`features(state)` is any function; `step_sizes` is α, or α for each feature."""

    def __init__(self, features, size, actions, step_sizes, seed, gamma=1.0, lam=0.9, epsilon=0.0, true_online=False):
        self.features, self.actions, self.step_sizes = features, list(actions), step_sizes
        self.gamma, self.lam, self.epsilon, self.true_online = gamma, lam, epsilon, true_online
        self.weights = np.zeros((len(self.actions), size))
        self.random = SplitMix.from_seed(seed)
        self.end_episode()

    def end_episode(self):
        self.traces, self.old_value = np.zeros_like(self.weights), 0.0

    def compute_phi(self, state, action):
        phi = np.zeros_like(self.weights)
        phi[self.actions.index(action)] = self.features(state)
        return phi

    def act(self, state, allowed=None):
        allowed = self.actions if allowed is None else allowed
        if self.epsilon > 0 and self.random.uniform() < self.epsilon:
            return self.random.choice(allowed)
        features = self.features(state)
        values = [math.fsum(self.weights[self.actions.index(action)] * features) for action in allowed]
        return self.random.choice([a for a, value in zip(allowed, values, strict=True) if value == max(values)])

    def update(self, state, action, reward, next_state, next_action, terminated, steps=1):
        phi, discount = self.compute_phi(state, action), self.gamma**steps
        value = np.sum(self.weights * phi)
        next_value = 0.0 if terminated else np.sum(self.weights * self.compute_phi(next_state, next_action))
        delta = reward + discount * next_value - value
        if self.true_online:  # van Seijen and others (2016), with a diagonal step size.
            self.traces += (1 - np.sum(self.step_sizes * self.traces * phi)) * phi
            value_change, self.old_value = value - self.old_value, next_value
            self.weights += self.step_sizes * ((delta + value_change) * self.traces - value_change * phi)
        else:
            self.traces += phi
            self.weights += self.step_sizes * delta * self.traces
        self.traces *= discount * self.lam

    def learn(self, env, episodes):
        steps = []
        for _ in range(episodes):
            state, _ = env.reset(seed=self.random.integer(2**31))
            action, done = self.act(state), False
            steps.append(0)
            while not done:
                next_state, reward, terminated, truncated, _ = env.step(action)
                next_action = None if terminated else self.act(next_state)
                self.update(state, action, reward, next_state, next_action, terminated)
                state, action, done = next_state, next_action, terminated or truncated
                steps[-1] += 1
            self.end_episode()
        return steps


def learn_over_options(env, episodes, option_policy, options, random):
    """Each option is (policy, initiation, termination, max_steps); a policy is a `Sarsa` or an action."""

    def select_option(state):
        return option_policy.act(state, [i for i, option in enumerate(options) if option[1](state)])

    def run_option(state, policy, _, termination, max_steps):
        learns = isinstance(policy, Sarsa)
        action, rewards = policy.act(state) if learns else policy, []
        while True:
            next_state, reward, terminated, truncated, _ = env.step(action)
            rewards.append(reward)
            beta = termination(next_state)
            stops = beta == 1 or (beta > 0 and random.uniform() < beta)
            if learns:
                next_action = None if stops else policy.act(next_state)
                policy.update(state, action, -1.0, next_state, next_action, stops)
                action = next_action
            state = next_state
            if stops or terminated or truncated or len(rewards) == max_steps:
                if learns:
                    policy.end_episode()
                return state, rewards, terminated, truncated

    steps = []
    for _ in range(episodes):
        state, _ = env.reset(seed=random.integer(2**31))
        option, done = select_option(state), False
        steps.append(0)
        while not done:
            next_state, rewards, terminated, truncated = run_option(state, *options[option])
            discounted_return = sum(reward * option_policy.gamma**k for k, reward in enumerate(rewards))
            next_option = None if terminated else select_option(next_state)
            option_policy.update(state, option, discounted_return, next_state, next_option, terminated, len(rewards))
            state, option, done = next_state, next_option, terminated or truncated
            steps[-1] += len(rewards)
        option_policy.end_episode()
    return steps


ENTITIES = ("eye", "marker", "hand", "red", "green", "switch", "bell", "ball")


def step_playroom(state, action, goal=None):
    positions = dict(zip(ENTITIES, np.array(state[:16]).reshape(8, 2), strict=True))
    light, music, is_solved = bool(state[16]), bool(state[17]), False

    def overlaps(effector, entity):
        return math.dist(positions[effector], positions[entity]) <= 0.09

    def is_held(entity):
        return overlaps("eye", entity) and overlaps("hand", entity)

    if action < 12:
        move = [(-0.05, 0), (0.05, 0), (0, -0.05), (0, 0.05)][action % 4]
        positions[ENTITIES[action // 4]] = np.clip(positions[ENTITIES[action // 4]] + move, 0, 1)
    elif is_held("switch"):
        light = not light
    elif light:
        music = (music or is_held("green")) and not is_held("red")
        is_solved = is_held("ball") and overlaps("marker", "bell") and music
    next_state = np.concatenate([*positions.values(), [light, music]])
    if goal is not None:
        return next_state, -1.0, overlaps(*goal)
    return next_state, 100_000.0 if is_solved else -1.0, is_solved


def replay_adaptive_episodes(basis, weights, episodes, lam):
    """Return the weights of the default true online update: Watkins's Q(λ) if sparse, and else Sarsa(λ)."""
    is_table = basis.sparse and basis.active_count == 1
    weights, visits, step_count, gamma = weights.copy(), np.zeros_like(weights), 0, 0.97 if is_table else 0.99
    mean_length = 0
    for episode in episodes:
        trace, old_value = np.zeros_like(weights), 0.0
        for t, (state, action) in enumerate(zip(episode.states, episode.actions, strict=True)):
            phi, step_count = np.zeros_like(weights), step_count + 1
            phi[action] = basis(state)
            if is_table:
                alpha = 1 / (1 + visits / min(100, 4 * mean_length or 100 / 3))
            elif basis.sparse:
                alpha = 0.9 / basis.active_count / np.sqrt(1 + visits / 100)
            else:
                alpha = np.maximum(np.linalg.norm(basis.coefficients, axis=1), 1) ** -1.15
                alpha *= 0.5 / np.sum(alpha * phi**2) / np.sqrt((1 + step_count / 2e4) / (1 - gamma * lam))
            visits += phi
            is_last = t + 1 == len(episode)
            next_values = np.zeros(len(weights)) if is_last else weights @ basis(episode.states[t + 1])
            next_value, value = next_values[0 if is_last else episode.actions[t + 1]], np.sum(weights * phi)
            target = next_values.max() if basis.sparse else next_value
            delta = episode.rewards[t] + gamma * target - value
            trace += (1 - np.sum(trace * phi)) * alpha * phi
            weights += (delta + value - old_value) * trace - (value - old_value) * alpha * phi
            trace *= gamma * lam * (next_value == target)
            old_value = next_value
        mean_length = (mean_length or len(episode)) ** 0.9 * len(episode) ** 0.1
    return weights


def compute_random_tiles(x, mean, std, is_discrete, grids):
    """Return the active features of random tilings. Each axis of a grid is an offset, a direction and a multiplier."""
    z = np.where(is_discrete, x, 1.5 * np.arcsinh((x - mean) / std / 1.5))
    hashes = [sum(math.floor(axis[0] + axis[1:-1] @ z) * int(axis[-1]) for axis in grid) for grid in grids]
    return [1024 * tiling + value % 1024 for tiling, value in enumerate(hashes)]
