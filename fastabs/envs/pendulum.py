"""Pendulum, with discretised or continuous torques."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from fastabs._numba.decorators import helper, no_nrt_kernel
from fastabs._numba.random import RandomState, uniform
from fastabs._utils.readonly import as_readonly
from fastabs._utils.validation import Floats, check_integer
from fastabs.envs.docstrings import document_kernel
from fastabs.envs.physics import (
    ClassicEnv,
    Dynamics,
    Parameter,
    PositiveParameter,
    get_start_option,
    make_symmetric_bounds,
    round_to_float32,
)
from fastabs.rl.features.abstraction import Abstraction, Angles

OBSERVATION_SIZE = 3
# Indices into the full state.
ANGLE, SPEED = range(3, 5)
GRAVITY, MASS, LENGTH, TIME_STEP, MAX_SPEED, MAX_TORQUE, ACTION_COUNT = range(5, 12)
START_ANGLE, START_SPEED, STATE_SIZE = range(12, 15)


@helper
def write_state(state: Floats, angle: float, speed: float) -> None:
    state[0], state[1], state[2] = np.float32(math.cos(angle)), np.float32(math.sin(angle)), np.float32(speed)
    state[ANGLE], state[SPEED] = angle, speed


@helper
def get_torque(state: Floats, action: int) -> float:
    return state[MAX_TORQUE] * (2 * action / (state[ACTION_COUNT] - 1) - 1)


@helper
def sample_start(state: Floats, random: RandomState) -> None:
    angle = uniform(random, -state[START_ANGLE], state[START_ANGLE])
    write_state(state, angle, uniform(random, -state[START_SPEED], state[START_SPEED]))


@helper
def apply_torque(state: Floats, torque: float, is_float32: bool) -> tuple[float, bool]:
    angle, speed, length = state[ANGLE], state[SPEED], state[LENGTH]
    wrapped_angle = angle - 2 * math.pi * np.rint(angle / (2 * math.pi))
    cost = wrapped_angle**2 + 0.1 * speed**2 + 0.001 * torque**2
    # Gymnasium multiplies a float32 torque in float32, and the unstable equilibrium amplifies the difference.
    drive = round_to_float32(round_to_float32(3 / (state[MASS] * length**2), is_float32) * torque, is_float32)
    acceleration = 3 * state[GRAVITY] / (2 * length) * math.sin(angle) + drive
    speed = min(max(speed + acceleration * state[TIME_STEP], -state[MAX_SPEED]), state[MAX_SPEED])
    write_state(state, angle + speed * state[TIME_STEP], speed)
    return -cost, bool(0)  # Numba would infer a literal type for False.


@no_nrt_kernel
@document_kernel("Pendulum")
def reset_pendulum(state: Floats, random: RandomState) -> None:
    sample_start(state, random)


@no_nrt_kernel
@document_kernel("Pendulum")
def step_pendulum(state: Floats, action: int, random: RandomState) -> tuple[float, bool]:
    return apply_torque(state, get_torque(state, action), False)


@no_nrt_kernel
@document_kernel("ContinuousPendulum", is_box=True)
def reset_continuous_pendulum(state: Floats, random: RandomState) -> None:
    sample_start(state, random)


@no_nrt_kernel
@document_kernel("ContinuousPendulum", is_box=True)
def step_continuous_pendulum(state: Floats, action: Floats, random: RandomState) -> tuple[float, bool]:
    torque = min(max(action[0], -state[MAX_TORQUE]), state[MAX_TORQUE])
    return apply_torque(state, torque, round_to_float32(action[0], True) == action[0])


class _PendulumBase(ClassicEnv):
    metadata: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012
    _write_state = staticmethod(write_state)
    _state_slice = slice(ANGLE, GRAVITY)

    g = Parameter(GRAVITY, 10.0, "The acceleration of gravity.")
    m = PositiveParameter(MASS, 1.0, "The rod's mass.")
    l = PositiveParameter(LENGTH, 1.0, "The rod's length.")  # noqa: E741
    dt = PositiveParameter(TIME_STEP, 0.05, "The time step, in seconds.")
    max_speed = PositiveParameter(MAX_SPEED, 8.0, "The limit on the speed.")
    max_torque = Parameter(MAX_TORQUE, 2.0, "The limit on the torque.", 0)

    @staticmethod
    def angles() -> Abstraction:
        """Return the map from the three observed values to the two state variables.

        Returns
        -------
        Abstraction
            The angle and the speed, within the default limit. It also applies to Gymnasium's Pendulum.
        """
        bounds = make_symmetric_bounds(math.pi, Pendulum.max_speed.default)
        return Abstraction("angles", Angles([(0, 1)], others=[2]), *bounds)

    def apply_options(self, full_states: Floats, options: dict[str, Any]) -> None:
        half_widths = (get_start_option(options, "x_init", math.pi, 0), get_start_option(options, "y_init", 1.0, 0))
        full_states[..., START_ANGLE : START_SPEED + 1] = half_widths

    def infer_states(self, observations: Floats, full_states: Floats) -> None:
        super().infer_states(self.angles()(observations), full_states)

    def draw(self, observation: Floats) -> np.ndarray:
        from fastabs.envs.rendering import draw_pendulum

        return draw_pendulum(observation)

    def _get_bounds(self) -> tuple[list[float], list[float]]:
        return make_symmetric_bounds(1, 1, self.max_speed)


class Pendulum(_PendulumBase):
    """A weak motor must swing a rod up and hold it there. It matches Gymnasium's `Pendulum-v1` step for step.

    It observes the cosine and sine of the angle from upright, and the speed. Action a applies `torques[a]`.
    The reward is −(angle² + 0.1 speed² + 0.001 torque²), and only the step limit ends an episode.

    Parameters
    ----------
    n_actions : int
        The number of torques, which are evenly spaced from −`max_torque` to `max_torque`.
    max_episode_steps : int or None
        An episode is truncated after this many steps.
    render_mode : str or None
        "rgb_array" makes `render` return an image.
    **physics
        Any of `g`, `m`, `l`, `dt`, `max_speed` and `max_torque`. Each is also an attribute that may be
        assigned.

    Examples
    --------
    >>> from fastabs.envs import Pendulum
    >>> Pendulum(n_actions=5, g=9.81).torques
    array([-2., -1.,  0.,  1.,  2.])
    """

    _dynamics = Dynamics(reset_pendulum, step_pendulum, OBSERVATION_SIZE)

    def __init__(
        self, *, n_actions: int = 3, max_episode_steps: int | None = 200, render_mode: str | None = None, **physics: Any
    ) -> None:
        full_state = np.zeros(STATE_SIZE)
        full_state[ACTION_COUNT] = check_integer("n_actions", n_actions, 2)
        super().__init__(n_actions, full_state, physics, max_episode_steps, render_mode)

    @property
    def torques(self) -> Floats:
        """The torque of each action."""
        return as_readonly(np.array([get_torque(self._simulator.full_state, a) for a in range(self.n_actions)]))


class ContinuousPendulum(_PendulumBase):
    """`Pendulum` with a continuous torque. It matches Gymnasium's `Pendulum-v1` step for step.

    The action is a vector of one torque, which is clipped to ±`max_torque`.

    Parameters
    ----------
    max_episode_steps : int or None
        An episode is truncated after this many steps.
    render_mode : str or None
        "rgb_array" makes `render` return an image.
    **physics
        Any of `g`, `m`, `l`, `dt`, `max_speed` and `max_torque`. Each is also an attribute that may be
        assigned.

    Examples
    --------
    >>> from fastabs.envs import ContinuousPendulum
    >>> ContinuousPendulum(max_torque=3).action_space
    Box(-3.0, 3.0, (1,), float32)
    """

    _dynamics = Dynamics(reset_continuous_pendulum, step_continuous_pendulum, OBSERVATION_SIZE)

    def __init__(self, *, max_episode_steps: int | None = 200, render_mode: str | None = None, **physics: Any) -> None:
        super().__init__(gym.spaces.Box(-1, 1), np.zeros(STATE_SIZE), physics, max_episode_steps, render_mode)

    def _apply_constraints(self, changed: dict[str, Any]) -> None:
        self._set_action_bounds(-self.max_torque, self.max_torque)
