"""The Continuous Playroom of Konidaris and Barto (2009): the full task, and each of its 15 options.

The state is x, y of three effectors and five objects, the light, the music, and an option's goal: the
indices of its effector and object, or −1 for the full task.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastabs._numba.addresses import Flags
from fastabs._numba.decorators import helper, no_nrt_kernel, step_kernel
from fastabs._numba.random import RandomState, draw_unit_uniform, uniform
from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats, Ints, as_finite_array, check_choice
from fastabs.envs.docstrings import document_kernel
from fastabs.rl.core.compiled_env import CompiledEnv
from fastabs.rl.core.episode_kernels import START
from fastabs.rl.core.episodes import AgentCallback
from fastabs.rl.core.spaces import Spaces
from fastabs.rl.core.vector_kernels import run_batch_step
from fastabs.rl.features.abstraction import Abstraction
from fastabs.rl.features.bounds import check_within_bounds
from fastabs.rl.features.fourier_basis import FourierBasis, SwitchedBasis
from fastabs.rl.options.option import Condition, Option

# Indices into the full state.
EYE, MARKER, HAND, RED, GREEN, SWITCH, BELL, BALL = range(0, 16, 2)
LIGHT, MUSIC, GOAL_EFFECTOR, GOAL_OBJECT = range(16, 20)
EFFECTORS = {"eye": EYE, "marker": MARKER, "hand": HAND}
OBJECTS = {"red": RED, "green": GREEN, "switch": SWITCH, "bell": BELL, "ball": BALL}

OBSERVATION_SIZE = 18
INTERACT = 12
STEP_SIZE = 0.05
OBJECT_RADIUS = 0.09
MARGIN = 0.05
GOAL_REWARD = 100_000.0

OPTION_STEP_LIMIT, TASK_STEP_LIMIT = 5_000, 20_000
_DEFAULT_LIMIT: Any = object()


@helper
def _is_within(state: Floats, first: int, second: int, distance: float) -> bool:
    dx, dy = state[first] - state[second], state[first + 1] - state[second + 1]
    return dx * dx + dy * dy <= distance * distance


@helper
def _is_over_object(state: Floats, effector: int, target: int) -> bool:
    return _is_within(state, effector, target, OBJECT_RADIUS)


@helper
def _is_at_goal(state: Floats) -> bool:
    return state[GOAL_EFFECTOR] >= 0 and _is_over_object(state, int(state[GOAL_EFFECTOR]), int(state[GOAL_OBJECT]))


@helper
def _find_held_object(state: Floats) -> int:
    """Return the index of the object under both eye and hand, or −1."""
    for target in range(RED, LIGHT, 2):
        if _is_over_object(state, EYE, target) and _is_over_object(state, HAND, target):
            return target
    return -1


@helper
def _try_place_objects(state: Floats, random: RandomState) -> bool:
    """Sample the object positions in order, and return False at the first overlap."""
    for target in range(RED, LIGHT, 2):
        state[target] = uniform(random, MARGIN, 1 - MARGIN)
        state[target + 1] = uniform(random, MARGIN, 1 - MARGIN)
        overlaps = False
        for other in range(RED, target, 2):
            overlaps |= _is_within(state, target, other, 2 * OBJECT_RADIUS)
        if overlaps:
            return False
    return True


@no_nrt_kernel
@document_kernel("Playroom")
def reset_playroom(state: Floats, random: RandomState) -> None:
    # Rejecting the full sample, not one object, gives every object the same distribution.
    while not _try_place_objects(state, random):
        pass
    state[LIGHT] = state[MUSIC] = 0.0
    while True:
        for i in range(RED):
            state[i] = draw_unit_uniform(random)
        if not _is_at_goal(state):
            return


@helper
def _apply_action(state: Floats, action: int) -> tuple[float, bool]:
    if action < INTERACT:
        variable = action >> 1
        state[variable] = min(max(state[variable] + STEP_SIZE * (2 * (action & 1) - 1), 0.0), 1.0)
        return -1.0, _is_at_goal(state)
    target = _find_held_object(state)
    if target == SWITCH:
        state[LIGHT] = 1.0 - state[LIGHT]
    elif state[LIGHT] and target in (RED, GREEN):
        state[MUSIC] = target == GREEN
    elif (
        target == BALL
        and state[LIGHT]
        and state[MUSIC]
        and _is_over_object(state, MARKER, BELL)
        and state[GOAL_EFFECTOR] < 0
    ):
        return GOAL_REWARD, True
    return -1.0, _is_at_goal(state)


@step_kernel
@document_kernel("Playroom")
def step_playroom(state: Floats, action: int, random: RandomState) -> tuple[float, bool]:
    return _apply_action(state, action)


@helper
def _call_step_inline(address: int, arguments: tuple[Floats, int, RandomState]) -> tuple[float, bool]:
    return _apply_action(arguments[0], arguments[1])


@no_nrt_kernel
def step_batch(
    reset: int, step: int, states: Floats, random_states: RandomState, steps_left: Ints, step_limits: Ints,
    actions: Ints, rewards: Floats, terminated: Flags, truncated: Flags, observations: Floats,
) -> None:  # fmt: skip
    """Run `run_batch_step` with the step inlined, because an indirect call costs more than the step."""
    run_batch_step(
        _call_step_inline, reset, step, states, random_states, steps_left, step_limits,
        actions, rewards, terminated, truncated, observations,
    )  # fmt: skip


@helper
def _choose_move(state: Floats, effector: int, target: int) -> int:
    """Return the move along the axis of larger offset, which minimises the distance at every step."""
    axis = int(abs(state[target + 1] - state[effector + 1]) > abs(state[target] - state[effector]))
    return 2 * (effector + axis) + (state[target + axis] > state[effector + axis])


@step_kernel
def step_hand_coded_policy(goal: int, state: Floats, reward: float, event: int) -> int:
    """Choose an action. `goal` is OBSERVATION_SIZE × effector + object, or −1 for the full task."""
    if goal >= 0:
        return _choose_move(state, goal // OBSERVATION_SIZE, goal % OBSERVATION_SIZE)
    target = SWITCH if not state[LIGHT] else GREEN if not state[MUSIC] else BALL
    if target == BALL and not _is_over_object(state, MARKER, BELL):
        return _choose_move(state, MARKER, BELL)
    for effector in (EYE, HAND):
        if not _is_over_object(state, effector, target):
            return _choose_move(state, effector, target)
    return INTERACT


@no_nrt_kernel
def is_over(state: Floats, pair: Floats) -> float:
    """The condition that the effector at `pair[0]` is over the object at `pair[1]`."""
    return 1.0 if _is_over_object(state, int(pair[0]), int(pair[1])) else 0.0


@no_nrt_kernel
def is_holding(state: Floats, parameters: Floats) -> float:
    """The condition that eye and hand share an object."""
    return 1.0 if _find_held_object(state) >= 0 else 0.0


class Playroom(CompiledEnv):
    """Make the monkey squeak or, with `goal=(effector, object)`, put that effector over that object.

    Action `4 * effector + direction` moves left, right, down or up; action 12 interacts. The observation is
    x and y of the eye, marker and hand, then of the five objects, then the light and the music.

    Parameters
    ----------
    goal : tuple of str, or None
        One of `Playroom.goals`, such as ("hand", "ball"), for one option; None for the full task.
    max_episode_steps : int or None
        An episode is truncated after this many steps: by default 20,000, or 5,000 with a `goal`.
    render_mode : str or None
        "rgb_array" makes `render` return an image.

    Examples
    --------
    >>> from fastabs import rollouts
    >>> from fastabs.envs import Playroom
    >>> room = Playroom(goal=("hand", "ball"))
    >>> rollouts(room, policy=room.optimal_policy, seed=0)[0].terminated
    True
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 12}  # noqa: RUF012
    goals = tuple(product(EFFECTORS, OBJECTS))
    _state_slice = slice(OBSERVATION_SIZE)
    _step_batch = staticmethod(step_batch)

    def __init__(
        self,
        goal: tuple[str, str] | None = None,
        *,
        max_episode_steps: int | None = _DEFAULT_LIMIT,
        render_mode: str | None = None,
    ) -> None:
        self._goal = None if goal is None else _check_goal(goal)
        if max_episode_steps is _DEFAULT_LIMIT:
            max_episode_steps = TASK_STEP_LIMIT if goal is None else OPTION_STEP_LIMIT
        super().__init__(
            reset_playroom,
            step_playroom,
            np.zeros(OBSERVATION_SIZE),
            np.ones(OBSERVATION_SIZE),
            INTERACT + 1,
            hidden=(-1, -1) if self._goal is None else _get_goal_indices(self._goal),
            max_episode_steps=max_episode_steps,
            render_mode=render_mode,
        )

    @property
    def goal(self) -> tuple[str, str] | None:
        """The option's effector and object, or None for the full task."""
        return self._goal

    @property
    def optimal_policy(self) -> HandCodedPolicy:
        """A function from a state to an action: optimal for an option, and hand-coded for the full task."""
        return HandCodedPolicy(self._goal)

    def infer_states(self, observations: Floats, full_states: Floats) -> None:
        super().infer_states(self._check_bounds(observations), full_states)

    def draw(self, observation: Floats) -> np.ndarray:
        from fastabs.envs.playroom_rendering import draw_playroom

        positions = {name: observation[index : index + 2] for name, index in (EFFECTORS | OBJECTS).items()}
        return draw_playroom(positions, OBJECT_RADIUS, bool(observation[LIGHT]), bool(observation[MUSIC]))

    @staticmethod
    def abstractions() -> list[Abstraction]:
        """Return the paper's library of 15 abstractions.

        Returns
        -------
        list of Abstraction
            Δx and Δy from each effector to each object, with that effector's moves, named like "hand-ball".
        """
        return [
            Abstraction("-".join(goal), _make_difference_matrix(goal), -1, 1, actions=_get_move_actions(goal[0]))
            for goal in Playroom.goals
        ]

    @staticmethod
    def differences() -> Abstraction:
        """Return the paper's baseline representation, without abstraction.

        Returns
        -------
        Abstraction
            All 30 differences, for an independent basis.
        """
        return Abstraction("differences", _make_difference_matrix(*Playroom.goals), -1, 1, independent=True)

    @staticmethod
    def task_features() -> tuple[SwitchedBasis, Abstraction]:
        """Return the features for learning the full task.

        Returns
        -------
        tuple
            A basis of 480 features, and its variables: the 30 differences, then light + 2 × music.
        """
        switch_row = np.zeros(OBSERVATION_SIZE)
        switch_row[[LIGHT, MUSIC]] = 1, 2
        differences = Playroom.differences()
        basis = SwitchedBasis(FourierBasis(differences.low, differences.high, 3, independent=True), blocks=4)
        return basis, Abstraction("task", np.vstack([differences.project, switch_row]), basis.low, basis.high)

    @staticmethod
    def subgoals() -> dict[str, Condition]:
        """Return the goal condition of each option.

        Returns
        -------
        dict of Condition
            The condition that an effector is over an object, keyed by the abstraction's name.
        """
        return {
            "-".join(goal): Condition(is_over, _get_goal_indices(goal), variables=OBSERVATION_SIZE)
            for goal in Playroom.goals
        }

    @staticmethod
    def interaction() -> Option:
        """Return the interact action as an option.

        Returns
        -------
        Option
            Its initiation set is the states in which eye and hand are over the same object.
        """
        return Option("interact", INTERACT, initiation=Condition(is_holding, variables=OBSERVATION_SIZE))

    def _set_state(self, state: Floats) -> None:
        super()._set_state(self._check_bounds(state))

    def _check_bounds(self, states: Floats) -> Floats:
        if states.size and not 0 <= states.min() <= states.max() <= 1:
            check_within_bounds("state", states, np.zeros(OBSERVATION_SIZE), np.ones(OBSERVATION_SIZE))
        return states


@dataclass(frozen=True)
class HandCodedPolicy:
    """A function from a state to an action that also runs in the compiled loop.

    It is optimal for an option. For the full task it reaches each subgoal in order by the shortest path.
    """

    goal: tuple[str, str] | None

    def __call__(self, state: ArrayLike) -> int:
        return step_hand_coded_policy(self._handle, as_finite_array("state", state, (OBSERVATION_SIZE,)), 0.0, START)

    def make_callback(self, spaces: Spaces, random: RandomState | None = None) -> AgentCallback:
        if spaces != Spaces(OBSERVATION_SIZE, INTERACT + 1):
            raise InputError(f"the Playroom's hand-coded policy does not support an environment with {spaces}")
        return AgentCallback(step_hand_coded_policy, self._handle)

    @property
    def _handle(self) -> int:
        if self.goal is None:
            return -1
        effector, target = _get_goal_indices(self.goal)
        return OBSERVATION_SIZE * effector + target


def _check_goal(goal: Any) -> tuple[str, str]:
    if not isinstance(goal, (tuple, list)) or len(goal) != 2:
        raise InputError(f'goal must be (effector, object), such as ("hand", "ball"), not {goal!r}')
    effector = check_choice("the goal's effector", goal[0], EFFECTORS)
    return effector, check_choice("the goal's object", goal[1], OBJECTS)


def _get_goal_indices(goal: tuple[str, str]) -> tuple[int, int]:
    return EFFECTORS[goal[0]], OBJECTS[goal[1]]


def _get_move_actions(effector: str) -> range:
    return range(2 * EFFECTORS[effector], 2 * EFFECTORS[effector] + 4)


def _make_difference_matrix(*goals: tuple[str, str]) -> Floats:
    identity = np.eye(OBSERVATION_SIZE)
    return np.vstack(
        [identity[end : end + 2] - identity[start : start + 2] for start, end in map(_get_goal_indices, goals)]
    )
