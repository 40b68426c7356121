"""The `swiftsarsa` package on precomputed tiles and actions, so that only its calls are timed."""

from swiftsarsa import SwiftSarsaBinaryFeatures

_episodes = []


def store_episodes(episodes):
    """Each episode is a list of (active tiles, action)."""
    _episodes[:] = episodes


def learn(size):
    # λ, α, the meta step size, the bound on a step, its decay, the smallest trace, and the smallest α.
    learner = SwiftSarsaBinaryFeatures(size, 3, 0.9, 0.05, 1e-3, 0.5, 0.999, 0.01, 1e-10)
    for episode in _episodes:
        for t, (active, action) in enumerate(episode):
            learner.get_action_values(active)
            learner.learn(active, -1.0, 1.0 if t else 0.0, action)
