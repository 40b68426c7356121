"""Acrobot."""

import math
from typing import Any

import numpy as np

from fastabs._numba.decorators import helper, no_nrt_kernel
from fastabs._numba.random import RandomState, uniform
from fastabs._utils.validation import Floats
from fastabs.envs.docstrings import document_kernel
from fastabs.envs.physics import (
    ChoiceParameter,
    ClassicEnv,
    Dynamics,
    Parameter,
    PositiveParameter,
    VectorParameter,
    make_symmetric_bounds,
)
from fastabs.rl.features.abstraction import Abstraction, Angles

OBSERVATION_SIZE = 6
# Indices into the full state.
UPPER_ANGLE, LOWER_ANGLE, UPPER_SPEED, LOWER_SPEED = range(6, 10)
TIME_STEP, LENGTH_1, LENGTH_2, MASS_1, MASS_2, MASS_CENTRE_1, MASS_CENTRE_2, INERTIA = range(10, 18)
MAX_SPEED_1, MAX_SPEED_2, NOISE, IS_NIPS, START_LOW, START_HIGH, TORQUES = range(18, 25)
STATE_SIZE = TORQUES + 3
_GRAVITY = 9.8

type JointState = tuple[float, float, float, float]


@helper
def write_state(state: Floats, upper_angle: float, lower_angle: float, upper_speed: float, lower_speed: float) -> None:
    state[0], state[1] = np.float32(math.cos(upper_angle)), np.float32(math.sin(upper_angle))
    state[2], state[3] = np.float32(math.cos(lower_angle)), np.float32(math.sin(lower_angle))
    state[4], state[5] = np.float32(upper_speed), np.float32(lower_speed)
    state[UPPER_ANGLE], state[LOWER_ANGLE] = upper_angle, lower_angle
    state[UPPER_SPEED], state[LOWER_SPEED] = upper_speed, lower_speed


@no_nrt_kernel
@document_kernel("Acrobot")
def reset_acrobot(state: Floats, random: RandomState) -> None:
    for i in range(UPPER_ANGLE, TIME_STEP):
        state[i] = uniform(random, state[START_LOW], state[START_HIGH])
    write_state(state, state[UPPER_ANGLE], state[LOWER_ANGLE], state[UPPER_SPEED], state[LOWER_SPEED])


@helper
def _compute_derivatives(state: Floats, joints: JointState, torque: float) -> JointState:
    """Evaluate Sutton and Barto's equations of motion.

    The system is chaotic, so terms are summed in Gymnasium's order: different rounding would diverge.
    """
    upper_angle, lower_angle, upper_speed, lower_speed = joints
    m1, m2, l1 = state[MASS_1], state[MASS_2], state[LENGTH_1]
    c1, c2 = state[MASS_CENTRE_1], state[MASS_CENTRE_2]
    link_inertia, coupling_coefficient = state[INERTIA], m2 * l1 * c2
    cos, sin = math.cos(lower_angle), math.sin(lower_angle)
    inertia = m1 * c1**2 + m2 * (l1**2 + c2**2 + 2 * l1 * c2 * cos) + link_inertia + link_inertia
    coupling = m2 * (c2**2 + l1 * c2 * cos) + link_inertia
    lower_gravity_torque = m2 * c2 * _GRAVITY * math.cos(upper_angle + lower_angle - math.pi / 2)
    coriolis = -coupling_coefficient * lower_speed**2 * sin - 2 * coupling_coefficient * lower_speed * upper_speed * sin
    upper_bias_torque = (
        coriolis + (m1 * c1 + m2 * l1) * _GRAVITY * math.cos(upper_angle - math.pi / 2) + lower_gravity_torque
    )
    centrifugal = 0.0 if state[IS_NIPS] else coupling_coefficient * upper_speed**2 * sin
    net_torque = torque + coupling / inertia * upper_bias_torque - centrifugal - lower_gravity_torque
    lower_acceleration = net_torque / (m2 * c2**2 + link_inertia - coupling**2 / inertia)
    upper_acceleration = -(coupling * lower_acceleration + upper_bias_torque) / inertia
    return upper_speed, lower_speed, upper_acceleration, lower_acceleration


@helper
def _add_scaled(base: JointState, factor: float, other: JointState) -> JointState:
    return (
        base[0] + factor * other[0],
        base[1] + factor * other[1],
        base[2] + factor * other[2],
        base[3] + factor * other[3],
    )


@helper
def _wrap_angle(angle: float) -> float:
    if abs(angle) > 1000:  # Repeated subtraction matches Gymnasium's rounding, but might not terminate.
        angle %= 2 * math.pi
    while abs(angle) > math.pi:
        angle -= math.copysign(2 * math.pi, angle)
    return angle


@no_nrt_kernel
@document_kernel("Acrobot")
def step_acrobot(state: Floats, action: int, random: RandomState) -> tuple[float, bool]:
    start = state[UPPER_ANGLE], state[LOWER_ANGLE], state[UPPER_SPEED], state[LOWER_SPEED]
    torque = state[TORQUES + action]
    if state[NOISE]:
        torque += uniform(random, -state[NOISE], state[NOISE])
    slope = slope_sum = _compute_derivatives(state, start, torque)
    for fraction, weight in ((0.5, 2.0), (0.5, 2.0), (1.0, 1.0)):  # Fourth-order Runge-Kutta.
        slope = _compute_derivatives(state, _add_scaled(start, fraction * state[TIME_STEP], slope), torque)
        slope_sum = _add_scaled(slope_sum, weight, slope)
    upper_angle, lower_angle, upper_speed, lower_speed = _add_scaled(start, state[TIME_STEP] / 6, slope_sum)
    upper_angle, lower_angle = _wrap_angle(upper_angle), _wrap_angle(lower_angle)
    upper_speed = min(max(upper_speed, -state[MAX_SPEED_1]), state[MAX_SPEED_1])
    lower_speed = min(max(lower_speed, -state[MAX_SPEED_2]), state[MAX_SPEED_2])
    write_state(state, upper_angle, lower_angle, upper_speed, lower_speed)
    terminated = -math.cos(upper_angle) - math.cos(upper_angle + lower_angle) > 1.0
    return 0.0 if terminated else -1.0, terminated


class Acrobot(ClassicEnv):
    """A double pendulum must swing up from its elbow. It matches Gymnasium's `Acrobot-v1` step for step.

    It observes the cosine and sine of each joint's angle, and both speeds. The reward is −1 until the goal.

    Parameters
    ----------
    max_episode_steps : int or None
        An episode is truncated after this many steps.
    render_mode : str or None
        "rgb_array" makes `render` return an image.
    **physics
        Any of `dt`, `LINK_LENGTH_1`, `LINK_LENGTH_2`, `LINK_MASS_1`, `LINK_MASS_2`, `LINK_COM_POS_1`,
        `LINK_COM_POS_2`, `LINK_MOI`, `MAX_VEL_1`, `MAX_VEL_2`, `AVAIL_TORQUE`, `torque_noise_max` and
        `book_or_nips`. Each is also an attribute that may be assigned.

    Examples
    --------
    >>> from fastabs.envs import Acrobot
    >>> arm = Acrobot(LINK_MASS_2=2)
    >>> observation, info = arm.reset(seed=0)
    >>> observation.shape, Acrobot.angles()(observation).shape
    ((6,), (4,))
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012
    _dynamics = Dynamics(reset_acrobot, step_acrobot, OBSERVATION_SIZE)
    _write_state = staticmethod(write_state)
    _start_range_index = START_LOW
    _state_slice = slice(UPPER_ANGLE, TIME_STEP)
    _start_range = (-0.1, 0.1)

    dt = PositiveParameter(TIME_STEP, 0.2, "The time step, in seconds.")
    LINK_LENGTH_1 = PositiveParameter(LENGTH_1, 1.0, "The upper link's length.")
    LINK_LENGTH_2 = PositiveParameter(LENGTH_2, 1.0, "The lower link's length. As in Gymnasium, it is only rendered.")
    LINK_MASS_1 = PositiveParameter(MASS_1, 1.0, "The upper link's mass.")
    LINK_MASS_2 = PositiveParameter(MASS_2, 1.0, "The lower link's mass.")
    LINK_COM_POS_1 = Parameter(MASS_CENTRE_1, 0.5, "The position of the upper link's centre of mass.")
    LINK_COM_POS_2 = Parameter(MASS_CENTRE_2, 0.5, "The position of the lower link's centre of mass.")
    LINK_MOI = PositiveParameter(INERTIA, 1.0, "Each link's moment of inertia.")
    MAX_VEL_1 = PositiveParameter(MAX_SPEED_1, 4 * math.pi, "The limit on the upper joint's speed.")
    MAX_VEL_2 = PositiveParameter(MAX_SPEED_2, 9 * math.pi, "The limit on the lower joint's speed.")
    AVAIL_TORQUE = VectorParameter(TORQUES, (-1.0, 0.0, 1.0), "The torque of each of the three actions.")
    torque_noise_max = Parameter(NOISE, 0.0, "The amplitude of the uniform noise added to the torque.", 0)
    book_or_nips = ChoiceParameter(IS_NIPS, ("book", "nips"), 'With "nips", the centrifugal term is omitted.')

    def __init__(self, *, max_episode_steps: int | None = 500, render_mode: str | None = None, **physics: Any) -> None:
        super().__init__(3, np.zeros(STATE_SIZE), physics, max_episode_steps, render_mode)

    @staticmethod
    def angles() -> Abstraction:
        """Return the map from the six observed values to the four state variables.

        Returns
        -------
        Abstraction
            Both angles and both speeds, within the default limits. It also applies to Gymnasium's Acrobot.
        """
        bounds = make_symmetric_bounds(math.pi, math.pi, Acrobot.MAX_VEL_1.default, Acrobot.MAX_VEL_2.default)
        return Abstraction("angles", Angles([(0, 1), (2, 3)], others=[4, 5]), *bounds)

    def infer_states(self, observations: Floats, full_states: Floats) -> None:
        super().infer_states(self.angles()(observations), full_states)

    def draw(self, observation: Floats) -> np.ndarray:
        from fastabs.envs.rendering import draw_acrobot

        return draw_acrobot(observation, self.LINK_LENGTH_1, self.LINK_LENGTH_2)

    def _get_bounds(self) -> tuple[list[float], list[float]]:
        return make_symmetric_bounds(1, 1, 1, 1, self.MAX_VEL_1, self.MAX_VEL_2)
