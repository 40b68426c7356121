"""Sampling by inverse gap weighting, with the exact propensity of each sample."""

import numpy as np

from fastabs._numba.decorators import helper, kernel
from fastabs._numba.random import draw_unit_uniform

Array = np.ndarray


@helper
def compute_probability(gap: float, count: int, gamma: float, uniform_fraction: float) -> float:
    return uniform_fraction / count + (1 - uniform_fraction) / (count + gamma * abs(gap))


@helper
def sample_inverse_gap(
    upper_bounds: Array, best: int, gamma: float, uniform_fraction: float, uniform: float
) -> tuple[int, float]:
    """Return the index selected by `uniform` in [0, 1), and its probability. `best` has the remaining mass."""
    count, remaining_mass = len(upper_bounds), 1.0
    for index in range(count):
        if index != best:
            probability = compute_probability(upper_bounds[best] - upper_bounds[index], count, gamma, uniform_fraction)
            remaining_mass -= probability
            if uniform >= remaining_mass:
                return index, probability
    return int(best), remaining_mass


@kernel
def sample_action(
    scores: Array, rows: Array, bonuses: Array, gamma: float, uniform_fraction: float, seed: int
) -> tuple[int, float]:
    for index in range(len(scores)):
        scores[index] += bonuses[rows[index]]
    uniform = draw_unit_uniform(np.full(1, seed, np.uint64))
    return sample_inverse_gap(scores, int(np.argmax(scores)), gamma, uniform_fraction, uniform)


@kernel
def sample_rankings(
    scores: Array,
    bonuses: Array,
    starts: Array,
    pool_actions: Array,
    pool_index: Array,
    gamma: float,
    uniform_fraction: float,
    uniforms: Array,
    chosen: Array,
    propensities: Array,
) -> None:
    upper_bounds = np.empty(scores.shape[1])
    for event in range(len(scores)):
        pool = pool_actions[starts[pool_index[event]] : starts[pool_index[event] + 1]]
        bounds, k = upper_bounds[: len(pool)], min(chosen.shape[1], len(pool))
        for index in range(len(pool)):
            bounds[index] = scores[event, index] + bonuses[pool[index]]
        top, unranked = chosen[event, :k], bounds.copy()
        for rank in range(k):
            top[rank] = np.argmax(unranked)
            unranked[top[rank]] = -np.inf
        position = int(uniforms[event] * k)
        displaced = top[position]
        drawn, probability = sample_inverse_gap(
            bounds, displaced, gamma, uniform_fraction, uniforms[event] * k - position
        )
        # Two ranked actions swap if either's position is explored, so that swap is twice as likely.
        for rank in range(k):
            swap_mass = 0.0
            for index in range(len(pool)):
                if index != top[rank]:
                    mass = compute_probability(bounds[top[rank]] - bounds[index], len(pool), gamma, uniform_fraction)
                    swap_mass += 2 * mass if unranked[index] == -np.inf else mass
            propensities[event, rank] = 1 - swap_mass / k
        if drawn != displaced:
            top[position], propensities[event, position] = drawn, probability / k
            for rank in range(k):
                if rank != position and top[rank] == drawn:
                    top[rank] = displaced
                    propensities[event, rank] = propensities[event, position] = 2 * probability / k
