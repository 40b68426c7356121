"""Policies that are linear in a standardised state and its random Fourier features, and their compiled form."""

from dataclasses import dataclass
from functools import cached_property

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from fastabs._numba.addresses import StructBuffer
from fastabs._numba.random import RandomState
from fastabs._numba.simd import interleave_rows, pad_to_lanes
from fastabs._utils.validation import Floats
from fastabs.rl.agents.policy_search.kernels import MAX_Z_SCORE, STATE, Actor
from fastabs.rl.core.spaces import Spaces
from fastabs.rl.features.kernels.projection import Projection

# Environments use the largest float32, or a similar number, to mean that there is no bound.
_MAX_FINITE_BOUND = 1e30
# A variable whose standard deviation is below this fraction of its mean varies only by rounding error.
_MIN_RELATIVE_DEVIATION = 1e-10


class ActionMap:
    """Maps a policy's outputs to actions.

    A `Box` component is `center + radius × output`, so that outputs of ±1 reach its bounds, whatever their unit.
    Any other space has an output for each value of each component, and the largest output selects the value.
    """

    def __init__(self, spaces: Spaces) -> None:
        self.is_categorical = not isinstance(spaces.vector_space, gym.spaces.Box)
        low, high = spaces.action_low, spaces.action_high
        if spaces.vector_space is None:
            low, high = spaces.first_action + np.array([[0.0], [spaces.n_actions - 1.0]])
        self.low, self.high = low, high
        is_bounded = (low > -_MAX_FINITE_BOUND) & (high < _MAX_FINITE_BOUND)
        finite_low, finite_high = np.clip([low, high], -_MAX_FINITE_BOUND, _MAX_FINITE_BOUND)
        self.center = np.where(is_bounded, (finite_low + finite_high) / 2, np.clip(0.0, low + 1, high - 1))
        # Rounding gives each integer an interval of width 1.
        width = finite_high - finite_low + (not spaces.is_continuous)
        self.radius = np.where(is_bounded & (width > 0), width / 2, 1.0)
        self.output_count = int((high - low + 1).sum()) if self.is_categorical else len(low)
        # The outputs that are clipped to ±1, and those without a unit.
        self.is_clipped = np.zeros(self.output_count, bool) if self.is_categorical else is_bounded
        self.is_unbounded = np.zeros(self.output_count, bool) if self.is_categorical else ~is_bounded

    def compute_noise_scale(self, output_magnitudes: Floats) -> Floats:
        """Exploration on an unbounded component grows with its output, so that it can reach any magnitude."""
        return np.where(self.is_unbounded, np.maximum(output_magnitudes, 1.0), 1.0)


class RunningMoments:
    """The mean and variance of all states so far, by the pairwise update of Chan, Golub and LeVeque (1979)."""

    def __init__(self, variable_count: int) -> None:
        self.count, self.mean, self.variance = 0, np.zeros(variable_count), np.zeros(variable_count)

    def add_states(self, states: Floats) -> None:
        self.count += len(states)
        weight, shift = len(states) / self.count, states.mean(axis=0) - self.mean
        self.variance = (1 - weight) * (self.variance + weight * shift**2) + weight * states.var(axis=0)
        self.mean = self.mean + weight * shift

    def compute_inverse_scale(self) -> Floats:
        deviation = np.sqrt(self.variance)
        return 1 / np.where(deviation > _MIN_RELATIVE_DEVIATION * np.abs(self.mean), deviation, np.inf)


@dataclass(frozen=True, eq=False)
class LinearModel:
    """A policy or a critic: `weights` times [z, 1, amplitude × cos(π `frequencies` [z, 1])] of the z-scores."""

    mean: Floats
    inverse_scale: Floats
    frequencies: Floats  # (cosines, variables + 1)
    weights: Floats  # (outputs, variables + 1 + cosines)

    @cached_property
    def amplitude(self) -> float:
        """The cosines together have the same variance as the z-scores."""
        return (2 * len(self.mean) / max(len(self.frequencies), 1)) ** 0.5

    def compute_features(self, states: Floats) -> NDArray[np.float32]:
        """Single precision halves the time of the cosines and of the Gram matrices."""
        inputs = np.ones((len(states), len(self.mean) + 1), np.float32)
        inputs[:, :-1] = np.clip((states - self.mean) * self.inverse_scale, -MAX_Z_SCORE, MAX_Z_SCORE)
        cosines = inputs @ (np.pi * self.frequencies.T).astype(np.float32)
        np.cos(cosines, out=cosines)
        cosines *= self.amplitude
        return np.hstack([inputs, cosines])


def make_zero_model(variable_count: int, output_count: int, cosine_count: int, rng: np.random.Generator) -> LinearModel:
    """The random Fourier features (Rahimi and Recht, 2007) are of a Gaussian kernel of bandwidth √variable_count."""
    frequencies = rng.normal(0, 1 / (np.pi * variable_count**0.5), (cosine_count, variable_count + 1))
    frequencies[:, -1] = rng.uniform(0, 2, cosine_count)
    weights = np.zeros((output_count, variable_count + 1 + cosine_count))
    return LinearModel(np.zeros(variable_count), np.zeros(variable_count), frequencies, weights)


class CompiledPolicy:
    """The `Actor` struct at `address`, into which any policy of up to `cosine_count` cosines can be loaded."""

    def __init__(
        self,
        spaces: Spaces,
        projection: Projection | None,
        variable_count: int,
        cosine_count: int,
        row_count: int,
        random: RandomState,
    ) -> None:
        actions, padded_count, input_count = ActionMap(spaces), pad_to_lanes(cosine_count), variable_count + 1
        output_count, is_scalar = actions.output_count, spaces.vector_space is None
        self.actor = Actor(
            # The struct's arrays must be writable.
            projection=Projection(np.zeros((0, 1), np.int64), np.zeros((0, 1)), 0)
            if projection is None
            else Projection(projection.columns.copy(), projection.factors.copy(), projection.angles),
            mean=np.zeros(variable_count),
            inverse_scale=np.zeros(variable_count),
            frequencies=np.zeros(padded_count * input_count),
            linear_weights=np.zeros((output_count, input_count)),
            cosine_weights=np.zeros(output_count * padded_count),
            noise=np.zeros(output_count),
            random=random,
            low=actions.low.copy(),
            high=actions.high.copy(),
            center=actions.center,
            radius=actions.radius,
            is_categorical=actions.is_categorical,
            is_integer=not spaces.is_continuous,
            is_scalar=is_scalar,
            action_mask=spaces.action_mask,
            action=np.zeros(1) if is_scalar else spaces.action_vector,
            inputs=np.ones(input_count),
            cosines=np.zeros(padded_count),
            outputs=np.zeros(output_count),
            rows=np.zeros((row_count, STATE + variable_count + output_count)),
            row_count=np.zeros(1, np.int64),
        )
        self._buffer = StructBuffer(self.actor)
        self._policy: LinearModel | None = None
        self.address = self._buffer.address

    def load_policy(self, policy: LinearModel, noise: Floats | float) -> None:
        actor, input_count, cosine_count = self.actor, len(self.actor.inputs), len(policy.frequencies)
        actor.noise[:] = noise
        if policy is self._policy:
            return
        actor.mean[:], actor.inverse_scale[:] = policy.mean, policy.inverse_scale
        actor.linear_weights[:], actor.cosine_weights[:] = policy.weights[:, :input_count], 0.0
        if cosine_count:
            actor.frequencies[: pad_to_lanes(cosine_count) * input_count] = interleave_rows(policy.frequencies)
            cosine_weights = actor.cosine_weights.reshape(len(actor.outputs), -1)
            cosine_weights[:, :cosine_count] = policy.amplitude * policy.weights[:, input_count:]
        self._policy = policy

    def copy_episode(self) -> Floats:
        return self.actor.rows[: self.actor.row_count[0]].copy()
