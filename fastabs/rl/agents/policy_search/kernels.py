"""The step of a Gaussian policy, and generalised advantage estimation."""

import math
from typing import NamedTuple

import numpy as np

from fastabs._numba.addresses import Matrix, make_struct_loader
from fastabs._numba.cosine import cos_pi
from fastabs._numba.decorators import helper, kernel, step_kernel
from fastabs._numba.random import RandomState, normal
from fastabs._numba.simd import LANES, broadcast, fma, load_vector, reduce_add, store_vector
from fastabs._utils.validation import Floats, Ints
from fastabs.rl.core.episode_kernels import START, TERMINATED, check_finite
from fastabs.rl.features.kernels.projection import Projection, project_state

# Standardised variables are clipped, because one that has barely varied so far can take any value.
MAX_Z_SCORE = 10.0
# The columns of an episode's rows: the reward of the step, the event that led to the state, and then the state
# and the standard normal action noise. The last row holds the final state, with zero reward and noise.
REWARD, EVENT, STATE = range(3)


class Actor(NamedTuple):
    projection: Projection  # without rows if the policy takes the observation as it is
    mean: Floats
    inverse_scale: Floats
    frequencies: Floats  # `interleave_rows` of one row for each cosine: its frequencies and its phase, over π
    linear_weights: Matrix  # (outputs, variables + 1)
    cosine_weights: Floats  # (outputs, cosines), flattened
    noise: Floats  # the standard deviation of each output
    random: RandomState
    low: Floats  # of each action component
    high: Floats
    center: Floats
    radius: Floats
    is_categorical: bool  # whether each value of each component has an output
    is_integer: bool
    is_scalar: bool  # whether the space is `Discrete`
    action_mask: Floats  # over the flat index of an integer space, or empty
    action: Floats  # the result
    inputs: Floats  # scratch: the standardised state and 1
    cosines: Floats  # scratch
    outputs: Floats  # scratch
    rows: Matrix  # the current episode. With one row, each step overwrites it
    row_count: Ints  # one element


_load_actor = make_struct_loader(Actor)


@helper
def _compute_outputs(actor: Actor, row: Floats) -> None:
    inputs, cosines, variable_count = actor.inputs, actor.cosines, len(actor.mean)
    for i in range(variable_count):
        inputs[i] = min(max((row[STATE + i] - actor.mean[i]) * actor.inverse_scale[i], -MAX_Z_SCORE), MAX_Z_SCORE)
    for start in range(0, len(cosines), LANES):
        angles = broadcast(0.0)
        for i in range(len(inputs)):
            angles = fma(load_vector(actor.frequencies, start * len(inputs) + i * LANES), broadcast(inputs[i]), angles)
        store_vector(cosines, start, cos_pi(angles))
    for output in range(len(actor.outputs)):
        sums = broadcast(0.0)
        for start in range(0, len(cosines), LANES):
            weights = load_vector(actor.cosine_weights, output * len(cosines) + start)
            sums = fma(weights, load_vector(cosines, start), sums)
        value = reduce_add(sums)
        for i in range(len(inputs)):
            value += actor.linear_weights[output, i] * inputs[i]
        noise = normal(actor.random, 0.0, 1.0) if actor.noise[output] > 0.0 else 0.0
        row[STATE + variable_count + output] = noise
        actor.outputs[output] = value + actor.noise[output] * noise


@helper
def _decode_index(actor: Actor, index: int) -> float:
    """Write the action with the flat `index`, and return the sum of its outputs."""
    start, output_sum = len(actor.outputs), 0.0
    for component in range(len(actor.action) - 1, -1, -1):
        count = int(actor.high[component] - actor.low[component]) + 1
        start, value, index = start - count, index % count, index // count
        actor.action[component] = actor.low[component] + value
        output_sum += actor.outputs[start + value]
    return output_sum


@helper
def _select_categories(actor: Actor) -> None:
    """Select the allowed combination of values whose outputs have the largest sum."""
    start, index = 0, 0
    for component in range(len(actor.action)):
        count, best = int(actor.high[component] - actor.low[component]) + 1, 0
        for value in range(1, count):
            if actor.outputs[start + value] > actor.outputs[start + best]:
                best = value
        actor.action[component] = actor.low[component] + best
        start += count
        if len(actor.action_mask):
            index = index * count + best
    if len(actor.action_mask) and actor.action_mask[index] == 0.0:
        best_sum = -math.inf
        for candidate in range(len(actor.action_mask)):
            output_sum = _decode_index(actor, candidate)
            if actor.action_mask[candidate] != 0.0 and output_sum > best_sum:
                index, best_sum = candidate, output_sum
        _decode_index(actor, index)


@step_kernel
def step_actor(handle: int, observation: Floats, reward: float, event: int) -> int:
    """Record the step, and write the next action. The result is that action if the space is `Discrete`."""
    check_finite(observation, reward)
    actor = _load_actor(handle)
    index = 0 if event == START else min(actor.row_count[0], len(actor.rows) - 1)
    actor.row_count[0] = index + 1
    if index:
        actor.rows[index - 1, REWARD] = reward
    row = actor.rows[index]
    row[REWARD], row[EVENT] = 0.0, event
    if len(actor.projection.columns):
        project_state(actor.projection, observation, row[STATE:])
    else:
        for i in range(len(actor.mean)):
            row[STATE + i] = observation[i]
    if event >= TERMINATED:
        for i in range(STATE + len(actor.mean), len(row)):
            row[i] = 0.0
        return 0
    _compute_outputs(actor, row)
    if actor.is_categorical:
        _select_categories(actor)
        return int(actor.action[0]) if actor.is_scalar else 0
    for i in range(len(actor.action)):
        value = actor.center[i] + actor.radius[i] * actor.outputs[i]
        actor.action[i] = min(max(np.rint(value) if actor.is_integer else value, actor.low[i]), actor.high[i])
    return 0


@kernel
def compute_advantages(rows: Matrix, values: Floats, gamma: float, lam: float) -> Floats:
    """Compute the GAE(γ, λ) of each row, which is zero at final states. A truncated episode bootstraps."""
    advantages = np.zeros(len(rows))
    for t in range(len(rows) - 2, -1, -1):
        if rows[t, EVENT] < TERMINATED:
            next_value = 0.0 if rows[t + 1, EVENT] == TERMINATED else values[t + 1]
            advantages[t] = rows[t, REWARD] + gamma * next_value - values[t] + gamma * lam * advantages[t + 1]
    return advantages
