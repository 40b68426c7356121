"""Validation of an input trajectory."""

import numpy as np
from numpy.typing import ArrayLike

from fastabs._utils.errors import InputError
from fastabs._utils.validation import as_finite_array, as_float_array, check_real
from fastabs.rl.selection.step_sample import StepBlock

MAX_ABS_REWARD = 1e100  # Squared returns must not overflow.


def make_validated_block(
    states: ArrayLike,
    rewards: ArrayLike,
    state_dimension: int | None,
    actions: ArrayLike | None = None,
    final_state: ArrayLike | None = None,
) -> StepBlock:
    """Validate a trajectory and return it as one block. The caller checks that `states` is finite."""
    states, rewards = (as_float_array("states", states, (None, state_dimension)), as_float_array("rewards", rewards))
    if rewards.shape != states.shape[:1] or not states.size:
        raise InputError(
            f"a trajectory needs one or more states and a reward after each, but states has shape "
            f"{states.shape} and rewards {rewards.shape}. Omit the final state from states"
        )
    if not -MAX_ABS_REWARD <= rewards.min() <= rewards.max() <= MAX_ABS_REWARD:
        extreme_index = np.abs(as_finite_array("rewards", rewards)).argmax()
        check_real(f"rewards[{extreme_index}]", float(rewards[extreme_index]), -MAX_ABS_REWARD, MAX_ABS_REWARD)
    actions = np.empty((len(rewards), 0)) if actions is None else as_finite_array("actions", actions)
    if actions.shape[:1] != rewards.shape:
        raise InputError(f"actions must have one entry for each of the {len(rewards)} steps, not shape {actions.shape}")
    if final_state is not None:
        states = np.vstack([states, as_finite_array("final_state", final_state, states.shape[1:])])
    return StepBlock(states, actions.reshape(len(rewards), actions.size // len(rewards)), rewards)
