"""Recorded trajectories as one validated batch of transitions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats, Ints, as_finite_array
from fastabs.rl.core.spaces import Spaces
from fastabs.rl.core.trajectories import Trajectory
from fastabs.rl.features.abstraction import Abstraction

TERMINAL = -1


@dataclass(frozen=True)
class Transitions:
    """Transitions, sorted by action. Each state is stored once, so that its features are computed once.

    Transition i starts in `states[i]`. The remaining states are only successors, such as the final states of
    truncated episodes. Terminal states are not stored.
    """

    states: Floats  # the abstraction's variables, if there is an abstraction
    rewards: Floats
    successors: Ints  # an index into `states`, or TERMINAL
    action_slices: dict[int, slice]  # the transitions of each recorded action, by its row of weights
    initial_indices: Ints  # the index of each episode's first state

    def __len__(self) -> int:
        return len(self.rewards)


def collect_transitions(
    trajectories: Sequence[Trajectory], spaces: Spaces, abstraction: Abstraction | None, actions: Sequence[int]
) -> Transitions:
    """Keep the transitions that take one of `actions` and have a known outcome."""
    episodes = []
    for index, trajectory in enumerate(trajectories):
        try:
            episodes += [_unpack_trajectory(trajectory, spaces)] if len(trajectory) else []
        except InputError as error:
            raise InputError(f"trajectory {index}: {error}") from None
    if not episodes:
        raise InputError("data must contain at least one transition, but it is empty")
    states, action_ids, rewards, terminated = (np.concatenate(column) for column in zip(*episodes, strict=True))
    rows = np.full(len(states), len(actions))
    for row, action in enumerate(actions):
        rows[action_ids == action] = row
    order = np.argsort(rows, kind="stable")
    boundaries = np.searchsorted(rows[order], np.arange(len(actions) + 1)).tolist()
    if not boundaries[-1]:
        raise InputError(f"data has no transition with a known outcome that takes one of the actions {list(actions)}")
    sources, sorted_indices = order[: boundaries[-1]], np.append(np.argsort(order), TERMINAL)
    return Transitions(
        states[order] if abstraction is None else abstraction(states[order]),
        rewards[sources],
        np.where(terminated[sources], TERMINAL, sorted_indices[sources + 1]),
        {row: slice(*boundaries[row : row + 2]) for row in np.unique(rows[sources]).tolist()},
        sorted_indices[np.cumsum([0, *(len(episode[0]) for episode in episodes[:-1])])],
    )


def _unpack_trajectory(trajectory: Trajectory, spaces: Spaces) -> tuple[np.ndarray, ...]:
    """Return the nonterminal states, and the action id, reward and termination flag of each.

    The last state of a truncated episode has NaN as its action. If `final_state` is unknown, that is the
    state of the last step, whose transition cannot be used.
    """
    count = len(trajectory)
    states = as_finite_array("states", trajectory.states, (count, spaces.n_variables))
    rewards = as_finite_array("rewards", trajectory.rewards, (count,))
    action_ids = _encode_actions(as_finite_array("actions", trajectory.actions), count, spaces)
    if not trajectory.terminated:
        if trajectory.final_state is not None:
            final_state = as_finite_array("final_state", trajectory.final_state, (spaces.n_variables,))
            states, rewards = np.vstack([states, final_state]), np.append(rewards, 0.0)
        action_ids = np.append(action_ids[: len(states) - 1], np.nan)
    return states, action_ids, rewards, (np.arange(len(states)) == count - 1) & bool(trajectory.terminated)


def _encode_actions(actions: Floats, count: int, spaces: Spaces) -> np.ndarray:
    if spaces.vector_space is not None:
        return spaces.encode_actions(spaces.check_action_vector(actions, "actions", (count,)))
    if actions.size != count:
        raise InputError(f"actions must have one value for each of {count} steps, not shape {actions.shape}")
    low, high, action_ids = spaces.first_action, spaces.first_action + spaces.n_actions - 1, actions.ravel()
    for step in np.flatnonzero(action_ids.round().clip(low, high) != action_ids)[:1]:
        raise InputError(f"actions[{step}] must be an integer from {low} to {high}, not {action_ids[step]:g}")
    return action_ids
