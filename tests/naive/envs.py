"""Reference Puddle World and Pinball: positions are complex numbers, and every substep tests every edge."""

import numpy as np


def project_onto_segment(start, end, point):
    return start + np.clip(((point - start) / (end - start)).real, 0, 1) * (end - start)


def step_puddle_world(state, action):
    """Take one step without noise."""
    x, y = np.clip(state + 0.05 * np.array([(-1, 0), (1, 0), (0, -1), (0, 1)][action]), 0, 1)
    lines = (0.1 + 0.75j, 0.45 + 0.75j), (0.45 + 0.4j, 0.45 + 0.8j)
    depth = max(0, *(0.1 - abs(complex(x, y) - project_onto_segment(*line, complex(x, y))) for line in lines))
    return [x, y], -1 - 400 * depth, x + y >= 1.9


def step_pinball(state, action, obstacles, target):
    polygons = [np.array([0, 1, 1 + 1j, 1j]), *(vertices @ [1, 1j] for vertices in obstacles)]
    starts, ends = np.concatenate(polygons), np.concatenate([np.roll(vertices, -1) for vertices in polygons])
    ball, velocity = complex(*state[:2]), complex(*state[2:]) + 0.2 * [1, 1j, -1, -1j, 0][action]
    velocity = complex(*np.clip([velocity.real, velocity.imag], -1, 1))
    for _ in range(20):
        next_position = ball + velocity * 0.02 / 20
        offsets = next_position - project_onto_segment(starts, ends, next_position)
        normals = offsets[(abs(offsets) < 0.02) & ((velocity / offsets).real < 0)]
        if len(normals):
            velocity = -np.conj(velocity / normals[0]) * normals[0]
        elif abs((ball := next_position) - complex(*target)) < 0.04:
            return [ball.real, ball.imag, velocity.real, velocity.imag], 10_000, True
    return ([ball.real, ball.imag, 0.995 * velocity.real, 0.995 * velocity.imag], -1 if action == 4 else -5, False)
