"""Value function fitting from a subsample of each trajectory that is densest near termination.

The last steps identify the goal. Far from it, consecutive samples are redundant.
"""

from typing import NamedTuple

import numpy as np

from fastabs._utils.validation import Floats, Ints
from fastabs.rl.features.abstraction import Abstraction
from fastabs.rl.features.fourier_basis import FourierBasis
from fastabs.rl.selection.kernels.samples import compute_discounted_sums
from fastabs.rl.selection.step_sample import StepBlock

RHO, ETA = 0.99, 0.01
SKETCH_SIZE, MAX_TRAJECTORIES = 32, 256
_DENSE_TAIL_LENGTH = 4  # These last steps are always retained. Earlier gaps are proportional to age + this.


class Sketch(NamedTuple):
    """A subsample of one trajectory, sorted by time. It includes the first and the last step."""

    times: Ints
    states: Floats
    rewards: Floats
    returns: Floats  # so far, and without the terminal reward


class ValueFit:
    """Retains every `_stride`-th trajectory, which covers a long run evenly in bounded memory."""

    def __init__(self, gamma: float) -> None:
        self.gamma = gamma
        self.sketches: list[Sketch] = []
        self._stride, self._trajectory_count = 1, 0

    def extend_sketch(self, sketch: Sketch | None, block: StepBlock, *, terminated: bool = False) -> Sketch:
        start, previous_count = (0, 0) if sketch is None else (sketch.times[-1] + 1, len(sketch.times))
        returns = compute_returns(block.rewards, 0.0 if terminated else block.rewards[-1], self.gamma)
        times = np.arange(start, start + len(returns))
        selected = _select_log_spaced(times if sketch is None else np.concatenate([sketch.times, times]))
        new_indices = selected[selected >= previous_count] - previous_count
        old_indices = selected[selected < previous_count]
        block_sketch = Sketch(
            times[new_indices], block.states[new_indices], block.rewards[new_indices], returns[new_indices]
        )
        if sketch is None:
            return block_sketch
        sketch = sketch._replace(returns=sketch.returns + self.gamma ** (start - sketch.times) * returns[0])
        return Sketch._make(
            np.concatenate([old_values[old_indices], new_values])
            for old_values, new_values in zip(sketch, block_sketch, strict=True)
        )

    def finish_trajectory(self, sketch: Sketch | None, block: StepBlock) -> None:
        """Add a terminated trajectory, given its last block."""
        if self._trajectory_count % self._stride == 0:
            self.sketches.append(self.extend_sketch(sketch, block, terminated=True))
            self._subsample_sketches()
        self._trajectory_count += 1

    def merge(self, other: ValueFit) -> None:
        stride = max(self._stride, other._stride)
        sketches, other_sketches = (fit.sketches[:: stride // fit._stride] for fit in (self, other))
        self.sketches, self._stride, self._trajectory_count = (
            sketches + other_sketches,
            stride,
            self._trajectory_count + other._trajectory_count,
        )
        self._subsample_sketches()

    def compute_weights(self, abstraction: Abstraction, basis: FourierBasis, rho: float, eta: float) -> Floats:
        """Fit by ridge regression, with weight ρᵃ at a steps before the end and no intercept penalty."""
        ages = np.concatenate([sketch.times[-1] - sketch.times for sketch in self.sketches])
        spans = np.concatenate([np.diff(sketch.times, append=sketch.times[-1] + 1) for sketch in self.sketches])
        terminal_rewards = np.concatenate([np.full(len(sketch.times), sketch.rewards[-1]) for sketch in self.sketches])
        # Avoids cancellation with a large terminal bonus.
        offset = terminal_rewards.min() if self.gamma == 1 else 0.0
        returns = np.concatenate([sketch.returns for sketch in self.sketches])
        returns += self.gamma**ages * (terminal_rewards - offset)
        features = basis(abstraction(np.concatenate([sketch.states for sketch in self.sketches])))

        weights = spans * rho**ages
        mean_features, mean_return = (np.average(x, axis=0, weights=weights) for x in (features, returns))
        sqrt_weights = np.sqrt(weights)
        coefficients = _solve_ridge(
            (features - mean_features) * sqrt_weights[:, None], (returns - mean_return) * sqrt_weights, eta
        )
        coefficients[0] += mean_return + offset - mean_features @ coefficients
        return coefficients

    def _subsample_sketches(self) -> None:
        while len(self.sketches) > MAX_TRAJECTORIES:
            self.sketches, self._stride = self.sketches[::2], 2 * self._stride


def _solve_ridge(features: Floats, targets: Floats, eta: float) -> Floats:
    # The normal equations would lose this eta to rounding, so use the SVD.
    if eta <= 1e-12 * np.vdot(features, features):
        left, singular_values, right = np.linalg.svd(features, full_matrices=False)
        filter_factors = np.divide(
            singular_values,
            singular_values**2 + eta,
            out=np.zeros_like(singular_values),
            where=singular_values > 1e-7 * singular_values[0],
        )
        return targets @ left * filter_factors @ right
    is_wide = len(features) < features.shape[1]
    gram = features @ features.T if is_wide else features.T @ features
    gram[np.diag_indices_from(gram)] += eta
    solution = np.asarray(np.linalg.solve(gram, targets if is_wide else targets @ features), float)
    return solution @ features if is_wide else solution


def compute_returns(rewards: Floats, last_reward: float, gamma: float) -> Floats:
    """Return the discounted return from each sample of a block, with `last_reward` as its last reward."""
    returns = np.empty(len(rewards))
    compute_discounted_sums(rewards, last_reward, gamma, returns)
    return returns


def _select_log_spaced(times: Ints) -> Ints:
    """Return the indices to retain. Multiples of high powers of two have priority, for regular spacing."""
    if len(times) <= SKETCH_SIZE:
        return np.arange(len(times))
    priority = (times & -times) / (times[-1] - times + _DENSE_TAIL_LENGTH)
    priority[0] = priority[-_DENSE_TAIL_LENGTH:] = np.inf
    return np.sort(np.argpartition(priority, -SKETCH_SIZE)[-SKETCH_SIZE:])
