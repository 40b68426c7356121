"""The per-step callback of a policy over options, which delegates to each option's callback."""

import math
from typing import NamedTuple

from fastabs._numba.addresses import IntMatrix, Matrix, call_agent_step, call_condition, make_struct_loader
from fastabs._numba.decorators import helper, no_nrt_kernel, step_kernel
from fastabs._numba.random import RandomState, draw_unit_uniform
from fastabs._utils.validation import Floats
from fastabs.rl.agents.kernels.learner import Scalars
from fastabs.rl.core.episode_kernels import CONTINUED, START, TERMINATED, TRUNCATED, KernelError, check_finite

# The columns of `Hierarchy.options`. A condition has three: its address, and its range in `parameters`.
STEP_ADDRESS, HANDLE, MAX_STEPS, INITIATION, TERMINATION = 0, 1, 2, 3, 6
# Indices of `Hierarchy.option_state`, which describes the active option.
OPTION, STEPS, DISCOUNTED_RETURN, DISCOUNT = range(4)
# Without an initiation set, an option is available wherever its termination probability is below 1.
NO_CONDITION = 0


class NoAvailableOptionError(KernelError):
    """No option is available in the current state."""


class Hierarchy(NamedTuple):
    options: IntMatrix
    parameters: Floats
    step_rewards: Floats  # each option's pseudo-reward per step; NaN for the environment's reward
    random: RandomState
    option_state: Floats
    option_actions: Matrix  # (options, actions): 1 where the option's policy may take the action
    action_mask: Floats  # for each environment action: 1 if allowed, 0 if masked
    # The policy over options, and its fields that are written before each selection.
    step_address: int
    handle: int
    option_mask: Floats
    scalars: Scalars


_load_hierarchy = make_struct_loader(Hierarchy)


@helper
def _call_condition(address: int, state: Floats, parameters: Floats) -> float:
    probability = call_condition(address, (state, parameters))
    if not 0 <= probability <= 1:
        raise ValueError("a Condition function must return a boolean, or a probability from 0 to 1")
    return probability


@helper
def _evaluate_condition(hierarchy: Hierarchy, option: int, column: int, state: Floats) -> float:
    row = hierarchy.options[option]
    if row[column] == NO_CONDITION:
        return 0.0
    return _call_condition(row[column], state, hierarchy.parameters[row[column + 1] : row[column + 2]])


@helper
def _has_allowed_action(hierarchy: Hierarchy, option: int) -> bool:
    """Return whether the environment's action mask allows any of the option's actions."""
    for action in range(len(hierarchy.action_mask)):
        if hierarchy.option_actions[option, action] and hierarchy.action_mask[action]:
            return True
    return False


@helper
def _mask_options(hierarchy: Hierarchy, state: Floats) -> int:
    """Mask the options that cannot start in `state`, and return the number of available options."""
    count = 0
    for option in range(len(hierarchy.options)):
        has_no_initiation = hierarchy.options[option, INITIATION] == NO_CONDITION
        column = TERMINATION if has_no_initiation else INITIATION
        probability = _evaluate_condition(hierarchy, option, column, state)
        is_available = probability < 1 if has_no_initiation else probability > 0
        is_available = is_available and _has_allowed_action(hierarchy, option)
        hierarchy.option_mask[option] = is_available
        count += is_available
    return count


@step_kernel
def agent_step(handle: int, observation: Floats, reward: float, event: int) -> int:
    """Run the active option until it terminates. Its k steps are one SMDP transition, discounted by γᵏ."""
    hierarchy = _load_hierarchy(handle)
    option_state = hierarchy.option_state
    check_finite(observation, reward)
    if event != START:
        option = int(option_state[OPTION])
        row = hierarchy.options[option]
        option_state[DISCOUNT] *= hierarchy.scalars.gamma if option_state[STEPS] else 1.0
        option_state[STEPS] += 1
        option_state[DISCOUNTED_RETURN] += option_state[DISCOUNT] * reward
        beta = _evaluate_condition(hierarchy, option, TERMINATION, observation)
        if not math.isnan(hierarchy.step_rewards[option]):
            reward = hierarchy.step_rewards[option]
        if (
            beta == 1
            or (beta > 0 and draw_unit_uniform(hierarchy.random) < beta)
            or not _has_allowed_action(hierarchy, option)
        ):
            option_event = TERMINATED
        else:
            option_event = CONTINUED if event == CONTINUED and option_state[STEPS] < row[MAX_STEPS] else TRUNCATED
        action = call_agent_step(row[STEP_ADDRESS], (row[HANDLE], observation, reward, option_event))
        if option_event == CONTINUED:
            return action

    if event != TERMINATED and not _mask_options(hierarchy, observation):
        raise NoAvailableOptionError("no option may start")
    hierarchy.scalars.option_discount = option_state[DISCOUNT]
    option = call_agent_step(
        hierarchy.step_address, (hierarchy.handle, observation, option_state[DISCOUNTED_RETURN], event)
    )
    if event >= TERMINATED:
        return 0
    option_state[OPTION], option_state[STEPS], option_state[DISCOUNTED_RETURN], option_state[DISCOUNT] = (
        option,
        0.0,
        0.0,
        1.0,
    )
    row = hierarchy.options[option]
    return call_agent_step(row[STEP_ADDRESS], (row[HANDLE], observation, 0.0, START))


@no_nrt_kernel
def evaluate_condition_batch(address: int, parameters: Floats, states: Floats, out: Floats) -> None:
    for n in range(len(states)):
        out[n] = _call_condition(address, states[n], parameters)
