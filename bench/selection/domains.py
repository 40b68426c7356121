"""Small tasks whose minimal sufficient abstraction is known: all of their variables, and no distractor.

Every variable lies in [0, 1]. The functions act on a batch of states, with one row per episode.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fastabs._utils.validation import Floats, Ints

type Lengths = float | list[float]  # a scalar, or one value per variable


def _compute_unit_cost(states: Floats, terminated: NDArray[np.bool_]) -> Floats:
    return np.full(len(states), -1.0)


@dataclass(frozen=True)
class Domain:
    variables: tuple[str, ...]
    actions: int
    transition: Callable[[Floats, Ints], Floats]
    is_goal: Callable[[Floats], NDArray[np.bool_]]
    optimal_policy: Callable[[Floats], Ints]
    reward: Callable[[Floats, NDArray[np.bool_]], Floats] = _compute_unit_cost
    start: Callable[[Floats], Floats] = np.asarray  # maps uniform samples to initial states
    slip_probability: float = 0.0  # the probability that a random action replaces the chosen one
    transition_noise: float = 0.0  # standard deviation
    termination_probability: float = 1.0  # for a step into the goal region
    reward_noise: float = 0.0


def _step_along_axis(states: Floats, actions: Ints, step_size: Lengths | Floats) -> Floats:
    """Action 2i lowers variable i and action 2i + 1 raises it."""
    direction = np.zeros_like(states)
    direction[np.arange(len(states)), actions // 2] = 2.0 * (actions % 2) - 1
    return np.clip(states + direction * step_size, 0, 1)


def _reduce_largest_gap(gaps: Floats) -> Ints:
    """Return the action that reduces the largest absolute gap."""
    axis = np.abs(gaps).argmax(axis=1)
    return 2 * axis + (gaps[np.arange(len(gaps)), axis] > 0)


def _reduce_gaps_in_order(gaps: Floats, tolerance: Lengths) -> Ints:
    """Return the action that reduces the first gap above `tolerance`."""
    return _reduce_largest_gap(np.sign(gaps) * (np.abs(gaps) > tolerance))


def _is_within(states: Floats, center: Lengths, tolerance: Lengths) -> NDArray[np.bool_]:
    return np.asarray((np.abs(states - center) <= tolerance).all(axis=1))


def _make_box_domain(center: list[float], tolerance: Lengths, step_size: Lengths) -> Domain:
    return Domain(
        tuple("xyzw"[: len(center)]),
        2 * len(center),
        lambda s, a: _step_along_axis(s, a, step_size),
        lambda s: _is_within(s, center, tolerance),
        lambda s: _reduce_gaps_in_order(center - s, tolerance),
    )


def _step_rooms(states: Floats, actions: Ints) -> Floats:
    next_states = _step_along_axis(states, actions, 0.07)
    blocked = ((states[:, 0] < 0.5) != (next_states[:, 0] < 0.5)) & (states[:, 1] < 0.75)
    return np.where(blocked[:, None], states, next_states)


def _choose_rooms_action(states: Floats) -> Ints:
    door_action = np.where(states[:, 1] < 0.75, 3, 1)
    return np.where(states[:, 0] < 0.5, door_action, _reduce_largest_gap([0.85, 0.15] - states))


def _step_puck(states: Floats, actions: Ints) -> Floats:
    velocity = np.clip(0.95 * (2 * states[:, 1] - 1) + 0.2 * (actions - 1), -1, 1)
    position = states[:, 0] + 0.08 * velocity
    velocity[(position < 0) | (position > 1)] = 0
    return np.column_stack([np.clip(position, 0, 1), (velocity + 1) / 2])


def _step_key(states: Floats, actions: Ints) -> Floats:
    next_states = _step_along_axis(states, actions, 0.1)
    next_states[_is_within(next_states[:, :2], [0.2, 0.8], 0.15), 2] = 1
    return next_states


def _compute_exit_reward(states: Floats, terminated: NDArray[np.bool_]) -> Floats:
    return np.where(terminated, np.where(states[:, 1] > 0.5, 20.0, -20.0), -1.0)


def _step_car(states: Floats, actions: Ints) -> Floats:
    """Three steps of Mountain Car."""
    low, span = np.array([-1.2, -0.07]), np.array([1.8, 0.14])
    x, velocity = (low + span * states).T
    for _ in range(3):
        velocity = np.clip(velocity + 0.001 * (actions - 1) - 0.0025 * np.cos(3 * x), -0.07, 0.07)
        x = np.clip(x + velocity, -1.2, 0.6)
        velocity[x == -1.2] = 0
    return np.clip((np.column_stack([x, velocity]) - low) / span, 0, 1)


def _get_nearest_goal(states: Floats) -> Floats:
    return np.where(states.sum(axis=1, keepdims=True) < 0.97, [0.2, 0.2], [0.8, 0.75])


def _compute_hand_distance(joints: Floats) -> Floats:
    shoulder, elbow = np.pi * joints.T
    hand = np.exp(1j * shoulder) + 0.8 * np.exp(1j * (shoulder + elbow))
    return np.abs(hand - (-0.6 + 1.1j))


def _step_chase(states: Floats, actions: Ints) -> Floats:
    next_states = _step_along_axis(states, actions, 0.06)
    next_states[:, 2] = (next_states[:, 2] + 0.017) % 1
    return next_states


def _compute_prey_position(states: Floats) -> Floats:
    return 0.5 + 0.3 * np.column_stack([np.cos(2 * np.pi * states[:, 2]), np.sin(2 * np.pi * states[:, 2])])


def _step_river(states: Floats, actions: Ints) -> Floats:
    next_states = _step_along_axis(states, actions, 0.07)
    next_states[:, 1] = np.clip(next_states[:, 1] - 0.012 * np.sin(np.pi * states[:, 0]), 0, 1)
    return next_states


def _step_lander(states: Floats, actions: Ints) -> Floats:
    """A speed of 0.5 is rest."""
    speed = np.clip(states[:, 1] + np.where(actions == 1, 0.05, -0.07), 0, 1)
    return np.column_stack([np.clip(states[:, 0] + 0.1 * (speed - 0.5), 0, 1), speed])


def _compute_tilt(states: Floats) -> Floats:
    return 1.5 * states[:, 0] - states[:, 1] - 0.3


def _step_shower(states: Floats, actions: Ints) -> Floats:
    next_states = _step_along_axis(states, actions, 0.1)
    hot, cold, temperature = next_states.T
    temperature += 0.3 * (hot / (hot + cold + 0.01) - temperature)
    return next_states


def _is_in_enclosure(states: Floats) -> NDArray[np.bool_]:
    return _is_within(states, 0.5, 0.25)


def _step_maze(states: Floats, actions: Ints) -> Floats:
    """A walled enclosure in the center, open at the top."""
    next_states = _step_along_axis(states, actions, 0.07)
    through_gate = np.maximum(states[:, 1], next_states[:, 1]) > 0.75
    return np.where(
        ((_is_in_enclosure(states) != _is_in_enclosure(next_states)) & ~through_gate)[:, None], states, next_states
    )


def _choose_maze_action(states: Floats) -> Ints:
    x, y = states.T
    detour_action = np.where(np.abs(x - 0.5) > 0.25, 3, x > 0.5)
    return np.where(_is_in_enclosure(states) | (y > 0.75), _reduce_gaps_in_order(0.5 - states, 0.1), detour_action)


# The evidence model was designed, and its constants were fitted, on these.
DEVELOPMENT = {
    "line": _make_box_domain([0.7], 0.05, 0.04),
    "corner": _make_box_domain([0.95, 0.95], 0.07, 0.05),
    "cube": _make_box_domain([0.3, 0.7, 0.5], 0.13, 0.1),
    "unequal": _make_box_domain([0.9, 0.4], [0.06, 0.15], [0.04, 0.12]),
    "disc": Domain(
        ("x", "y"),
        4,
        lambda s, a: _step_along_axis(s, a, 0.05),
        lambda s: np.linalg.norm(s - [0.4, 0.65], axis=1) < 0.1,
        lambda s: _reduce_largest_gap([0.4, 0.65] - s),
    ),
    "rooms": Domain(("x", "y"), 4, _step_rooms, lambda s: _is_within(s, [0.85, 0.15], 0.1), _choose_rooms_action),
    "puck": Domain(
        ("x", "velocity"),
        3,
        _step_puck,
        lambda s: _is_within(s[:, :1], 0.75, 0.05),
        lambda s: np.where(s[:, 0] < 0.75, 2, 0),
    ),
    "key": Domain(
        ("x", "y", "key"),
        4,
        _step_key,
        lambda s: _is_within(s, [0.8, 0.3, 1], 0.15),
        lambda s: _reduce_largest_gap(np.where(s[:, 2:] == 1, [0.8, 0.3], [0.2, 0.8]) - s[:, :2]),
        start=lambda s: np.column_stack([s[:, :2], s[:, 2] > 0.7]),
    ),
    "toll": Domain(
        ("x", "load"),
        2,
        lambda s, a: _step_along_axis(s, a, 0.06),
        lambda s: s[:, 0] > 0.9,
        lambda s: np.ones(len(s), np.int64),
        reward=lambda s, terminated: -1 - 2 * s[:, 1],
    ),
    "puddle": Domain(
        ("x", "y"),
        4,
        lambda s, a: _step_along_axis(s, a, 0.07),
        lambda s: s.sum(axis=1) > 1.75,
        lambda s: _reduce_largest_gap(1 - s),
        reward=lambda s, terminated: -1 - 10 * np.exp(-((s - [0.4, 0.6]) ** 2).sum(axis=1) / 0.04),
    ),
    "exits": Domain(
        ("x", "y"),
        4,
        lambda s, a: _step_along_axis(s, a, 0.08),
        lambda s: s[:, 0] > 0.9,
        lambda s: np.where((s[:, 1] <= 0.5) & (s[:, 1] > 0.3), 3, 1),
        reward=_compute_exit_reward,
    ),
    "summit": Domain(
        ("x", "y", "z"),
        6,
        lambda s, a: _step_along_axis(s, a, 0.1),
        lambda s: s.min(axis=1) > 0.75,
        lambda s: _reduce_largest_gap(1 - s),
    ),
    "twins": Domain(
        ("x", "y"),
        4,
        lambda s, a: _step_along_axis(s, a, 0.06),
        lambda s: _is_within(s - _get_nearest_goal(s), 0, 0.08),
        lambda s: _reduce_largest_gap(_get_nearest_goal(s) - s),
    ),
    "gear": Domain(
        ("x", "gear"),
        2,
        lambda s, a: _step_along_axis(s, a, 0.03 + 0.09 * s[:, 1:]),
        lambda s: s[:, 0] > 0.9,
        lambda s: np.ones(len(s), np.int64),
        start=lambda s: s * [0.7, 1],
    ),
    "car": Domain(
        ("x", "velocity"),
        3,
        _step_car,
        lambda s: s[:, 0] > 0.944,
        lambda s: np.where(s[:, 1] >= 0.5, 2, 0),
        start=lambda s: [0.2, 0.3] + 0.4 * s,
    ),
    "river": Domain(
        ("x", "y"),
        4,
        _step_river,
        lambda s: _is_within(s, [1, 0.55], [0.1, 0.12]),
        lambda s: _reduce_largest_gap([1, 0.55] - s),
        reward=lambda s, terminated: np.where(terminated, 100.0, -1 - np.sin(np.pi * s[:, 0])),
    ),
    "arm": Domain(
        ("shoulder", "elbow"),
        4,
        lambda s, a: _step_along_axis(s, a, 0.05),
        lambda s: _compute_hand_distance(s) < 0.3,
        lambda s: _reduce_largest_gap([0.45, 0.52] - s),
    ),
    "crane": _make_box_domain([0.15, 0.6, 1.0], [0.1, 0.15, 0.2], [0.07, 0.1, 0.2]),
    "chase": Domain(
        ("x", "y", "phase"),
        4,
        _step_chase,
        lambda s: np.linalg.norm(s[:, :2] - _compute_prey_position(s), axis=1) < 0.12,
        lambda s: _reduce_largest_gap(_compute_prey_position(s) - s[:, :2]),
    ),
    "hypercube": _make_box_domain([0.3, 0.7, 0.5, 0.8], 0.2, 0.15),
    "ring": Domain(
        ("x", "y"),
        4,
        lambda s, a: _step_along_axis(s, a, 0.03),
        lambda s: np.linalg.norm(s - 0.5, axis=1) > 0.45,
        lambda s: _reduce_largest_gap(s - 0.5),
        start=lambda s: 0.3 + 0.4 * s,
    ),
    "mark": Domain(
        ("x", "mark"),
        2,
        lambda s, a: _step_along_axis(s, a, 0.04),
        lambda s: _is_within(s[:, :1] - s[:, 1:], 0, 0.04),
        lambda s: _reduce_largest_gap(s[:, 1:] - s[:, :1]),
    ),
    "target": Domain(
        ("x", "y", "target x", "target y"),
        4,
        lambda s, a: _step_along_axis(s, a, 0.07),
        lambda s: _is_within(s[:, :2] - s[:, 2:], 0, 0.1),
        lambda s: _reduce_largest_gap(s[:, 2:] - s[:, :2]),
    ),
    "lander": Domain(
        ("height", "speed"),
        2,
        _step_lander,
        lambda s: s[:, 0] < 0.03,
        lambda s: (s[:, 1] < 0.35 - 0.2 * s[:, 0]).astype(np.int64),
        reward=lambda s, terminated: np.where(terminated, 60 * s[:, 1] - 20, -0.5),
    ),
    "seesaw": Domain(
        ("left", "right"),
        4,
        lambda s, a: _step_along_axis(s, a, 0.04),
        lambda s: np.abs(_compute_tilt(s)) < 0.05,
        lambda s: _reduce_largest_gap(-np.outer(_compute_tilt(s), [1.5, -1])),
    ),
    "shower": Domain(
        ("hot", "cold", "warmth"),
        4,
        _step_shower,
        lambda s: (np.abs(s[:, 2] - 0.65) < 0.06) & (s[:, 0] + s[:, 1] > 1.3),
        lambda s: _reduce_largest_gap([0.95, 0.5] - s[:, :2]),
    ),
    "maze": Domain(("x", "y"), 4, _step_maze, lambda s: _is_within(s, [0.5, 0.5], 0.1), _choose_maze_action),
}
DEVELOPMENT |= {
    "slippery disc": replace(DEVELOPMENT["disc"], slip_probability=0.3),
    "shaky puck": replace(DEVELOPMENT["puck"], transition_noise=0.01),
    "noisy toll": replace(DEVELOPMENT["toll"], reward_noise=1.0),
    "elusive corner": replace(DEVELOPMENT["corner"], termination_probability=0.3, transition_noise=0.01),
}


def _step_wind(states: Floats, actions: Ints) -> Floats:
    return np.column_stack(
        [_step_along_axis(states[:, :1], actions, 0.06)[:, 0] + 0.08 * (states[:, 1] - 0.4), states[:, 1]]
    )


def _step_tank(states: Floats, actions: Ints) -> Floats:
    next_states = _step_along_axis(states, actions, 0.1)
    next_states[:, 1] += 0.12 * (states[:, 0] - 0.3) - 0.04 * states[:, 1]
    return next_states


def _is_in_diamond(states: Floats) -> NDArray[np.bool_]:
    return np.abs(states - [0.65, 0.3]).sum(axis=1) < 0.16


DEVELOPMENT |= {
    "wind": Domain(
        ("x", "wind"),
        2,
        _step_wind,
        lambda s: s[:, 0] > 0.92,
        lambda s: np.ones(len(s), np.int64),
        transition_noise=0.01,
    ),
    "tank": Domain(
        ("valve", "level"),
        2,
        _step_tank,
        lambda s: s[:, 1] > 0.9,
        lambda s: np.ones(len(s), np.int64),
        start=lambda s: s * [1, 0.6],
        slip_probability=0.2,
    ),
    "diamond": Domain(
        ("x", "y"),
        4,
        lambda s, a: _step_along_axis(s, a, 0.05),
        _is_in_diamond,
        lambda s: _reduce_largest_gap([0.65, 0.3] - s),
        slip_probability=0.15,
        termination_probability=0.6,
        reward_noise=0.5,
    ),
    "market": Domain(
        ("x", "y", "price"),
        4,
        lambda s, a: _step_along_axis(s, a, 0.08),
        lambda s: _is_within(s[:, :2], [0.25, 0.75], 0.12),
        lambda s: _reduce_largest_gap([0.25, 0.75] - s[:, :2]),
        reward=lambda s, terminated: np.where(terminated, 30 * s[:, 2], -1.0),
        transition_noise=0.015,
        reward_noise=1.0,
    ),
    "bubble": Domain(
        ("x", "y", "z"),
        6,
        lambda s, a: _step_along_axis(s, a, 0.08),
        lambda s: np.linalg.norm(s - [0.7, 0.35, 0.6], axis=1) < 0.17,
        lambda s: _reduce_largest_gap([0.7, 0.35, 0.6] - s),
        transition_noise=0.01,
    ),
}


def _step_sled(states: Floats, actions: Ints) -> Floats:
    """A load slows the sled, and never changes."""
    return _step_along_axis(states, actions, 0.11 - 0.07 * states[:, 2:])


def _step_oven(states: Floats, actions: Ints) -> Floats:
    next_states = _step_along_axis(states, actions, 0.12)
    next_states[:, 1] += 0.2 * (states[:, 0] - states[:, 1])
    return next_states


def _step_ferry(states: Floats, actions: Ints) -> Floats:
    next_states = _step_along_axis(states, actions, 0.06)
    next_states[:, 1] = (next_states[:, 1] + 0.023) % 1
    return next_states


def _compute_ferry_offset(states: Floats) -> Floats:
    return 0.15 + 1.4 * np.abs(states[:, 1:] - 0.5) - states[:, :1]


def _step_slope(states: Floats, actions: Ints) -> Floats:
    next_states = _step_along_axis(states, actions, 0.08)
    next_states[:, 0] += 0.06 * (states[:, 1] - 0.5)
    return next_states


# Held out for the final evaluation. Do not tune on these.
HELD_OUT = {
    "sled": Domain(
        ("x", "y", "load"),
        4,
        _step_sled,
        lambda s: _is_within(s[:, :2], [0.8, 0.2], 0.13),
        lambda s: _reduce_largest_gap([0.8, 0.2] - s[:, :2]),
        slip_probability=0.1,
    ),
    "oven": Domain(
        ("dial", "heat"),
        2,
        _step_oven,
        lambda s: _is_within(s[:, 1:], 0.8, 0.04),
        lambda s: (s[:, 1] < 0.8).astype(np.int64),
        transition_noise=0.01,
        reward_noise=0.3,
    ),
    "ferry": Domain(
        ("x", "timetable"),
        2,
        _step_ferry,
        lambda s: _is_within(_compute_ferry_offset(s), 0, 0.05),
        lambda s: _reduce_largest_gap(_compute_ferry_offset(s)),
        slip_probability=0.1,
        termination_probability=0.8,
    ),
    "slope": Domain(
        ("x", "y"),
        4,
        _step_slope,
        lambda s: s[:, 0] > 0.93,
        lambda s: np.where(s[:, 1] < 0.6, 3, 1),
        start=lambda s: s * [0.6, 1],
        transition_noise=0.01,
    ),
    "tariff": Domain(
        ("x", "y", "rate"),
        4,
        lambda s, a: _step_along_axis(s, a, 0.08),
        lambda s: np.linalg.norm(s[:, :2] - [0.3, 0.3], axis=1) < 0.13,
        lambda s: _reduce_largest_gap([0.3, 0.3] - s[:, :2]),
        reward=lambda s, terminated: -1 - 3 * s[:, 2] ** 2,
        slip_probability=0.2,
        reward_noise=0.7,
    ),
    "dock": replace(
        _make_box_domain([0.75, 0.25, 0.4, 0.6], [0.15, 0.2, 0.2, 0.25], 0.13),
        slip_probability=0.1,
        transition_noise=0.01,
    ),
}
DOMAINS = DEVELOPMENT | HELD_OUT
