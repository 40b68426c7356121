"""Small simulated logs whose expected rewards are known."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from fastabs import ClickLog

OPEN_BANDIT = Path(__file__).parents[3] / "shared" / "data" / "open-bandit"
OPEN_BANDIT_COLUMNS = {
    "action": "item_id",
    "reward": "click",
    "context": ["user_feature_*"],
    "propensity": "propensity_score",
    "time": "timestamp",
}
needs_open_bandit = pytest.mark.skipif(not OPEN_BANDIT.exists(), reason="the Open Bandit sample is absent")


@dataclass
class SimulatedLog:
    log: ClickLog
    expected: np.ndarray  # (events, actions)
    pool_mask: np.ndarray

    def compute_policy_value(self, ids, rows=slice(None)):
        expected = self.expected[rows]
        return expected[np.arange(len(expected)), np.searchsorted(self.log.action_ids, ids)].mean()

    def compute_optimal_value(self, rows=slice(None)):
        return np.where(self.pool_mask, self.expected, -np.inf)[rows].max(axis=1).mean()


def simulate_log(events=4000, features=10, actions=6, rank=2, *, binary=True, noise=None, pools=False, seed=0):
    """Simulate clicks, or real-valued rewards with standard deviation `noise`. The ids are 10, 20, …"""
    rng = np.random.default_rng(seed)
    contexts = 1.0 * (rng.random((events, features)) < 0.3) if binary else rng.normal(size=(events, features))
    goals = (contexts - contexts.mean(axis=0)) @ rng.normal(size=(features, rank))
    interaction = goals @ rng.normal(size=(rank, actions))
    expected = 0.4 + 0.03 * rng.normal(size=actions) + 0.12 * interaction / interaction.std()
    offered = rng.random((events, actions)) < (0.6 if pools else 2)
    offered[np.arange(events), rng.integers(actions, size=events)] = True
    logged_actions = (rng.random((events, actions)) * offered).argmax(axis=1)
    means = expected[np.arange(events), logged_actions]
    rewards = rng.random(events) < means if noise is None else means + noise * rng.normal(size=events)
    ids = 10 * np.arange(1, actions + 1)
    pool_ids = [ids[row] for row in offered] if pools else None
    log = ClickLog.from_arrays(contexts, ids[logged_actions], rewards, pools=pool_ids, timestamps=np.arange(events))
    return SimulatedLog(log, expected, offered)


def replace_contexts(log, contexts):
    return ClickLog.from_arrays(contexts, log.actions, log.rewards, timestamps=log.timestamps)


def simulate_nonlinear_log(events=3000, *, personalised=False, seed=0):
    """Action 0 is rewarded near the origin of two features, and actions 1 and 2 in alternate quadrants."""
    rng = np.random.default_rng(seed)
    contexts = rng.normal(size=(events, 4))
    best = np.where(np.hypot(*contexts.T[:2]) < 0.9, 0, 1 + (contexts[:, 0] * contexts[:, 1] > 0))
    expected, favoured, greedy_fraction = np.eye(3)[best], 1 + (contexts[:, 0] > 0), 0.8 * personalised
    logged_actions = np.where(rng.random(events) < greedy_fraction, favoured, rng.integers(3, size=events))
    propensities = greedy_fraction * (logged_actions == favoured) + (1 - greedy_fraction) / 3
    log = ClickLog.from_arrays(
        contexts, logged_actions, logged_actions == best, propensities, timestamps=np.arange(events)
    )
    return SimulatedLog(log, expected, np.ones((events, 3), bool))
