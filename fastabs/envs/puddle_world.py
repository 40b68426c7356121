"""Puddle World."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastabs._numba.decorators import helper, no_nrt_kernel
from fastabs._numba.random import RandomState, normal, uniform
from fastabs._utils.errors import InputError
from fastabs._utils.readonly import as_readonly
from fastabs._utils.validation import Floats, as_finite_array
from fastabs.envs.docstrings import document_kernel
from fastabs.envs.physics import Dynamics, Parameter, PhysicsEnv, PositiveParameter, VectorParameter
from fastabs.envs.segments import compute_segment_offset

OBSERVATION_SIZE = 2
# Indices into the full state. The puddle segments come last.
X, Y, STEP_SIZE, NOISE, GOAL_SIZE, RADIUS, COST = range(7)
START_LOW, START_HIGH, PUDDLES = range(7, 13, 2)

_PUDDLES = (((0.1, 0.75), (0.45, 0.75)), ((0.45, 0.4), (0.45, 0.8)))


@helper
def _is_at_goal(state: Floats) -> bool:
    return state[X] + state[Y] >= 2 - state[GOAL_SIZE]


@no_nrt_kernel
@document_kernel("PuddleWorld")
def reset_puddle_world(state: Floats, random: RandomState) -> None:
    while True:
        for axis in (X, Y):
            state[axis] = uniform(random, state[START_LOW + axis], state[START_HIGH + axis])
        if not _is_at_goal(state):
            return


@no_nrt_kernel
@document_kernel("PuddleWorld")
def step_puddle_world(state: Floats, action: int, random: RandomState) -> tuple[float, bool]:
    state[action >> 1] += state[STEP_SIZE] * (2 * (action & 1) - 1)
    for axis in (X, Y):
        state[axis] = min(max(normal(random, state[axis], state[NOISE]), 0.0), 1.0)
    min_squared_distance = math.inf
    for puddle in range(PUDDLES, len(state), 4):
        dx, dy = compute_segment_offset(state, puddle, state[X], state[Y])
        min_squared_distance = min(min_squared_distance, dx * dx + dy * dy)
    return -1.0 - state[COST] * max(state[RADIUS] - math.sqrt(min_squared_distance), 0.0), _is_at_goal(state)


class PuddleWorld(PhysicsEnv):
    """Move from a random position in the unit square to its top right corner, and avoid the puddles.

    It observes x and y, and moves left, right, down or up. The reward is −1, minus `puddle_cost` times the
    largest distance from the new position to the edge of a puddle that contains it.

    Parameters
    ----------
    puddles : array_like
        (n, 2, 2): the two endpoints of each puddle's centre line.
    max_episode_steps : int or None
        An episode is truncated after this many steps.
    render_mode : str or None
        "rgb_array" makes `render` return an image.
    **physics
        Any of `stride`, `noise`, `goal_size`, `puddle_radius`, `puddle_cost`, `start_low` and `start_high`.
        Each is also an attribute that may be assigned.

    Examples
    --------
    >>> from fastabs.envs import PuddleWorld
    >>> world = PuddleWorld(noise=0)
    >>> observation, info = world.reset(seed=0)
    >>> world.state = [0.2, 0.7]
    >>> round(world.step(3)[1])  # Up, into the middle of a puddle.
    -41
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 12}  # noqa: RUF012
    _dynamics = Dynamics(reset_puddle_world, step_puddle_world, OBSERVATION_SIZE)
    _state_slice = slice(OBSERVATION_SIZE)

    stride = PositiveParameter(STEP_SIZE, 0.05, "The length of a move.")
    noise = Parameter(NOISE, 0.01, "The standard deviation of the Gaussian noise that a step adds to x and to y.", 0)
    goal_size = PositiveParameter(GOAL_SIZE, 0.1, "An episode ends where x + y ≥ 2 − `goal_size`.", 1)
    puddle_radius = Parameter(RADIUS, 0.1, "A puddle's radius around its centre line.", 0, 1)
    puddle_cost = Parameter(COST, 400.0, "The cost of a step for each unit of depth in a puddle.")
    start_low = VectorParameter(START_LOW, (0, 0), "One corner of the box of initial positions.", 0, 1)
    start_high = VectorParameter(START_HIGH, (1, 1), "The opposite corner, which may be the same point.", 0, 1)

    def __init__(
        self,
        *,
        puddles: ArrayLike = _PUDDLES,
        max_episode_steps: int | None = 1000,
        render_mode: str | None = None,
        **physics: Any,
    ) -> None:
        endpoints = as_finite_array("puddles", puddles)
        endpoints = as_finite_array("puddles", endpoints, (None, 2, 2)) if endpoints.size else endpoints
        super().__init__(4, np.append(np.zeros(PUDDLES), endpoints), physics, max_episode_steps, render_mode)

    @property
    def puddles(self) -> Floats:
        """The two endpoints of each puddle's centre line, (n, 2, 2)."""
        return as_readonly(self._simulator.full_state[PUDDLES:].reshape(-1, 2, 2).copy())

    def draw(self, observation: Floats) -> np.ndarray:
        from fastabs.envs.rendering import draw_puddle_world

        return draw_puddle_world(observation, self.puddles, self.puddle_radius, self.goal_size)

    def _apply_constraints(self, changed: dict[str, Any]) -> None:
        # `reset` resamples positions inside the goal, and that loop must terminate.
        if (self.start_low + self.start_high).sum() / 2 >= 2 - self.goal_size - 1e-9:
            raise InputError(
                f"the midpoint of start_low={self.start_low} and start_high={self.start_high} must be outside the goal"
            )

    def _get_bounds(self) -> tuple[list[float], list[float]]:
        return [0, 0], [1, 1]
