"""Regularized fitted Q-iteration (Ernst et al., 2005; Farahmand et al., 2009), for several penalties at once.

Q(s, a) = φ(s)·(v + wₐ). Each iteration fits v to the targets of all actions, and then each wₐ to the residuals of
its action. Only the advantages wₐ determine the policy, so theirs is the penalty that is selected. Features are
scaled to a mean squared norm near 1, which makes a penalty comparable to a number of transitions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from fastabs._utils import progress
from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats, Ints
from fastabs.rl.agents.fitted_q.transitions import TERMINAL, Transitions
from fastabs.rl.features.feature_map import Basis

# The penalty of v. It only conditions the fit: bench/bench_fitted_q.py --value-ridge shows its small effect.
VALUE_RIDGE = 0.01
# The result is the mean of this fraction of the last iterates, since approximate value iteration oscillates.
_AVERAGED_FRACTION = 0.25
# A dense basis needs an eigendecomposition of this size for each action.
_MAX_DENSE_FEATURES = 4096
_CHUNK_ROWS = 2048


class DenseDesign:
    """The features of a dense basis. A Fourier term's penalty grows as (1 + ‖c‖²)², a Sobolev norm."""

    def __init__(self, basis: Basis, transitions: Transitions) -> None:
        if basis.size > _MAX_DENSE_FEATURES:
            raise InputError(f"a dense basis must have at most {_MAX_DENSE_FEATURES:,} features, not {basis.size:,}")
        self._basis, states = basis, transitions.states
        scales = 1 / (1 + basis.compute_frequencies() ** 2)
        self._scales = scales / (np.sqrt(self._compute_mean_squared_norm(scales, states)) or 1.0)
        # An iteration is bound by memory bandwidth, so single precision halves its time.
        self.features: Any = np.empty((len(states), basis.size), np.float32)
        for start in range(0, len(states), _CHUNK_ROWS):
            self.features[start : start + _CHUNK_ROWS] = self.compute_features(states[start : start + _CHUNK_ROWS])
        self.blocks = [self.features[rows] for rows in transitions.action_slices.values()]
        self._grams = [sum(map(_compute_gram, np.split(b, range(0, len(b), _CHUNK_ROWS)))) for b in self.blocks]
        self._spectra = [np.linalg.eigh(gram) for gram in (*self._grams, sum(self._grams))]

    def _compute_mean_squared_norm(self, scales: Floats, states: Floats) -> float:
        return float(np.mean(self._basis(states[:: 1 + len(states) // _CHUNK_ROWS]) ** 2 @ scales**2))

    def compute_features(self, states: Floats) -> Any:
        return self._basis(states) * self._scales

    def multiply_gram(self, block: int, weights: Floats) -> Floats:
        return self._grams[block] @ weights

    def solve_ridge(self, block: int, moments: Floats, ridges: Floats | float, previous: Floats) -> Floats:
        """Solve (ΦᵀΦ + ridge) w = `moments` for each column. Block −1 has the transitions of all actions."""
        values, vectors = self._spectra[block]
        return vectors @ (vectors.T @ moments / (values.clip(0)[:, None] + ridges))

    def expand_weights(self, weights: Floats) -> Floats:
        """Convert rows of weights on these features to weights on the basis."""
        return weights * self._scales


class SparseDesign:
    """The features of a sparse basis that are active in some recorded state."""

    def __init__(self, basis: Basis, transitions: Transitions) -> None:
        self._basis, self._scale = basis, basis.active_count**-0.5
        self._columns = np.unique(basis.active(transitions.states))
        self.features = self.compute_features(transitions.states)
        self.blocks = [self.features[rows] for rows in transitions.action_slices.values()]
        # The row sums of ΦᵀΦ. As a diagonal matrix they bound it from above, and equal it for a table.
        row_sums = [block.T @ block.sum(axis=1) for block in self.blocks]
        self._row_sums: list[Any] = [*row_sums, sum(row_sums)]

    def compute_features(self, states: Floats) -> Any:
        from scipy.sparse import csr_array

        active = self._basis.active(states).ravel()
        columns = np.searchsorted(self._columns, active).clip(max=len(self._columns) - 1)
        values = (self._columns[columns] == active) * self._scale
        row_starts = np.arange(len(states) + 1) * self._basis.active_count
        return csr_array((values, columns, row_starts), (len(states), len(self._columns)))

    def multiply_gram(self, block: int, weights: Floats) -> Floats:
        blocks = self.blocks if block == -1 else [self.blocks[block]]
        return reduce(np.add, (features.T @ (features @ weights) for features in blocks))

    def solve_ridge(self, block: int, moments: Floats, ridges: Floats | float, previous: Floats) -> Floats:
        """Take one Jacobi step from `previous`, because a factorization would be dense. It is exact for a table."""
        gradient = moments - self.multiply_gram(block, previous) - ridges * previous
        return previous + gradient / (self._row_sums[block][:, None] + ridges)

    def expand_weights(self, weights: Floats) -> Floats:
        expanded = np.zeros((len(weights), self._basis.size))
        expanded[:, self._columns] = weights * self._scale
        return expanded


@dataclass(frozen=True)
class Candidates:
    """The action values on one basis, for each of `ridges`."""

    basis: Basis
    design: DenseDesign | SparseDesign
    ridges: Sequence[float]
    weights: Floats  # (features of the design, recorded actions, ridges)
    offsets: Floats  # a constant in the values of each ridge

    def select_actions(self, states: Floats) -> Ints:
        """Return the greedy index among the recorded actions, (states, ridges)."""
        q_values = self.design.compute_features(states) @ self.weights.reshape(len(self.weights), -1)
        return q_values.reshape(len(states), -1, len(self.ridges)).argmax(axis=1)

    def expand_weights(self, index: int) -> Floats:
        """Return a row of weights on the basis for each recorded action, at `ridges[index]`."""
        weights = self.design.expand_weights(self.weights[:, :, index].T)
        return weights + self.offsets[index] * self.basis.compute_constant_weights()


def iterate_q_values(
    basis: Basis, transitions: Transitions, ridges: Sequence[float], gamma: float, iterations: int
) -> Candidates:
    """With a sparse basis the prior value is the lowest target, so that the policy avoids states without data."""
    design = (SparseDesign if basis.sparse else DenseDesign)(basis, transitions)
    dtype, penalties = design.features.dtype, np.array(ridges)
    reward_scale = np.abs(transitions.rewards).max() or 1.0
    rewards = (transitions.rewards / reward_scale).astype(dtype)[:, None]
    discounts = (gamma * (transitions.successors != TERMINAL)).astype(dtype)[:, None]
    reward_range, value_range = np.array([min(rewards.min(), 0), max(rewards.max(), 0)], dtype), np.zeros(2, dtype)
    shared = np.zeros((design.features.shape[1], len(ridges)))
    advantages = np.zeros((len(shared), len(design.blocks), len(ridges)))
    weights, offsets = advantages, np.zeros(len(ridges), dtype)
    averaged_count, mean_weights, mean_offsets = max(1, int(_AVERAGED_FRACTION * iterations)), 0 * weights, 0 * offsets
    with progress.track_task("Fitted Q-iteration", iterations, "iterations") as advance:
        for remaining in range(iterations, 0, -1):
            q_values = design.features @ weights.reshape(len(weights), -1).astype(dtype)
            values = reduce(np.maximum, np.split(q_values, len(design.blocks), axis=1)) + offsets
            # Targets are clipped to the range of k-step returns, so extrapolation cannot make them diverge.
            value_range = reward_range + gamma * value_range
            targets = (rewards + discounts * values.take(transitions.successors, axis=0)).clip(*value_range)
            if basis.sparse:
                offsets = targets.min(axis=0)
                targets -= offsets
            moments = [
                (targets[rows].T @ block).T.astype(float)
                for block, rows in zip(design.blocks, transitions.action_slices.values(), strict=True)
            ]
            shared = design.solve_ridge(-1, reduce(np.add, moments), VALUE_RIDGE, shared)
            for block, moment in enumerate(moments):
                residual_moment = moment - design.multiply_gram(block, shared)
                advantages[:, block] = design.solve_ridge(block, residual_moment, penalties, advantages[:, block])
            weights = shared[:, None] + advantages
            if remaining <= averaged_count:
                mean_weights, mean_offsets = mean_weights + weights, mean_offsets + offsets
            advance(1)
    factor = reward_scale / averaged_count
    return Candidates(basis, design, ridges, factor * mean_weights, factor * mean_offsets)


def _compute_gram(features: np.ndarray) -> Floats:
    features = features.astype(float)
    return features.T @ features
