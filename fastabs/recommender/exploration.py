"""Exploration by inverse gap weighting of upper confidence bounds, mixed with a uniform policy.

An action's upper confidence bound is its expected reward plus a bonus that decreases with its impression
count. Of K actions, one whose bound is `gap` below the maximum has probability 1 / (K + γ gap), and the
greedy action has the remainder. γ grows with the square root of the event count. A fraction UNIFORM_FRACTION
of the choices is uniform, which bounds each propensity from below.

A ranking starts from the order of the bounds. One position is drawn uniformly, and its action is swapped with
one that is drawn by the same rule from the gaps to it, so each (action, position) has an exact probability.
"""

import random
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastabs._utils.seeds import Seed
from fastabs._utils.validation import Floats, Ints, check_integer
from fastabs.clicklog.ids import Indices
from fastabs.clicklog.pools import Pools

UNIFORM_FRACTION = 0.05
# The bonus in standard errors of an action's mean, and γ in units of √(events) / noise. Both are fitted by
# bench/exploration_defaults.py.
BONUS_COEFFICIENT, GAP_COEFFICIENT = 3.0, 5.0
_SYSTEM_RANDOM = random.SystemRandom()  # Forked processes must not share a random sequence.


class Explorer:
    """`exposure` is each action's impression count, and `noise` the residual standard deviation."""

    def __init__(self, exposure: Floats, noise: float) -> None:
        from fastabs.recommender import exploration_kernels

        self._sample_action = exploration_kernels.sample_action
        self._sample_rankings = exploration_kernels.sample_rankings
        noise = noise or 1.0  # Constant rewards give equal scores, so the scale is arbitrary.
        self._bonuses = BONUS_COEFFICIENT * noise / np.sqrt(np.append(exposure, 0) + 1.0)
        self._gamma = float(GAP_COEFFICIENT * np.sqrt(exposure.sum()) / noise)

    def sample_action(self, scores: Floats, rows: Ints, bits: int) -> tuple[int, float]:
        """Return an index into `scores`, and its probability. `scores` is overwritten.

        `rows` has each action's index in `exposure`, or `len(exposure)` for an unseen action.
        """
        return self._sample_action(scores, rows, self._bonuses, self._gamma, UNIFORM_FRACTION, bits)

    def sample_rankings(
        self, scores: Floats, rows: Any, pools: Pools, pool_index: Indices, k: int, rng: np.random.Generator
    ) -> tuple[Ints, Floats]:
        """Return (contexts, positions) indices into the pools, or −1 past a pool's end, and their probabilities.

        `scores` is in pool order. `rows` has each action's index in `exposure`, or −1 for an unseen action.
        """
        shape = len(scores), min(k, scores.shape[1])
        chosen, propensities = np.full(shape, -1, np.int64), np.empty(shape)
        bonuses, uniforms = self._bonuses[rows], rng.random(len(scores))
        self._sample_rankings(
            scores, bonuses, *pools, pool_index, self._gamma, UNIFORM_FRACTION, uniforms, chosen, propensities
        )
        return chosen, propensities


def draw_seed_bits(seed: Seed, context: Any) -> int:
    """Return 63 random bits. An integer seed is combined with the context, so that contexts draw independently."""
    if seed is None:
        return _SYSTEM_RANDOM.getrandbits(63)
    if type(seed) is np.random.Generator:
        return int(seed.random() * 2**53)
    if hasattr(context, "tocsr"):
        context = dict(context.todok().items())
    values = sorted(map(str, context.items())) if isinstance(context, Mapping) else np.ravel(context).tolist()
    return (check_integer("seed", seed) * 0x9E3779B97F4A7C15 + zlib.crc32(repr(values).encode())) % 2**63
