"""Render the physics environments as RGB images."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw

from fastabs._utils.validation import Floats

_LINE_COLOUR = "#202020"
_BODY_COLOUR = "#2a7ab9"
_GOAL_COLOUR = "#edc246"
_PUDDLE_COLOUR = "#a8cdec"
_OBSTACLE_COLOUR = "#8a8f99"
_IMAGE_SIZE = 400

type Point = tuple[float, float]


def draw_mountain_car(position: float, left: float, right: float, goal: float) -> np.ndarray:
    def get_track_pixel(x: float) -> Point:
        return 20 + 560 * (x - left) / (right - left), 220 - 140 * math.sin(3 * x)

    image, draw = _create_canvas(600)
    draw.line([get_track_pixel(x) for x in np.linspace(left, right, 100)], _LINE_COLOUR, 2)
    x, y = get_track_pixel(goal)
    draw.polygon([(x, y), (x, y - 50), (x + 25, y - 42), (x, y - 34)], _GOAL_COLOUR, _LINE_COLOUR)
    draw.circle(get_track_pixel(position), 12, _BODY_COLOUR, _LINE_COLOUR)
    return np.array(image)


def draw_acrobot(observation: Floats, upper_length: float, lower_length: float) -> np.ndarray:
    # A rotation is a complex multiplication. Angles are measured from straight down.
    upper, relative_rotation = complex(*observation[:2]), complex(*observation[2:4])
    tips = 0j, upper_length * upper, upper_length * upper + lower_length * upper * relative_rotation
    scale = 180 / (upper_length + lower_length)
    image, draw = _create_canvas()
    draw.line([(0, 200 - scale), (_IMAGE_SIZE, 200 - scale)], _GOAL_COLOUR, 2)
    _draw_links(draw, [(200 + scale * tip.imag, 200 + scale * tip.real) for tip in tips])
    return np.array(image)


def draw_cart_pole(position: float, angle: float, half_track: float, length: float) -> np.ndarray:
    scale = 280 / half_track
    x, y = 300 + scale * position, 300
    image, draw = _create_canvas(600)
    draw.line([(20, y + 20), (580, y + 20)], _LINE_COLOUR, 2)
    draw.rectangle([x - 28, y - 8, x + 28, y + 20], _OBSTACLE_COLOUR, _LINE_COLOUR)
    _draw_links(draw, [(x, y), (x + scale * length * math.sin(angle), y - scale * length * math.cos(angle))])
    return np.array(image)


def draw_pendulum(observation: Floats) -> np.ndarray:
    image, draw = _create_canvas()
    draw.line([(200, 200), (200, 20)], _GOAL_COLOUR, 2)
    _draw_links(draw, [(200, 200), (200 - 160 * observation[1], 200 - 160 * observation[0])])
    return np.array(image)


def draw_puddle_world(position: Floats, puddles: Floats, radius: float, goal_size: float) -> np.ndarray:
    image, draw = _create_canvas()
    for endpoints in map(_convert_to_pixels, puddles):
        draw.line(endpoints, _PUDDLE_COLOUR, round(2 * radius * _IMAGE_SIZE))
        for end in endpoints:
            draw.circle(end, radius * _IMAGE_SIZE, _PUDDLE_COLOUR)
    draw.polygon(_convert_to_pixels([(1 - goal_size, 1), (1, 1), (1, 1 - goal_size)]), _GOAL_COLOUR)
    draw.circle(_convert_to_pixels([position])[0], 7, _BODY_COLOUR, _LINE_COLOUR)
    return _add_border(image, draw)


def draw_pinball(
    ball: Floats, ball_radius: float, obstacles: Iterable[Floats], target: Floats, target_radius: float
) -> np.ndarray:
    image, draw = _create_canvas()
    for vertices in obstacles:
        draw.polygon(_convert_to_pixels(vertices), _OBSTACLE_COLOUR, _LINE_COLOUR)
    for centre, radius, colour in ((target, target_radius, _GOAL_COLOUR), (ball, ball_radius, _BODY_COLOUR)):
        draw.circle(_convert_to_pixels([centre])[0], radius * _IMAGE_SIZE, colour, _LINE_COLOUR)
    return _add_border(image, draw)


def _create_canvas(width: int = _IMAGE_SIZE) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (width, _IMAGE_SIZE), "white")
    return image, ImageDraw.Draw(image)


def _draw_links(draw: ImageDraw.ImageDraw, joints: Sequence[Point]) -> None:
    draw.line(joints, _BODY_COLOUR, 12)
    for joint in joints:
        draw.circle(joint, 8, _LINE_COLOUR)


def _convert_to_pixels(points: Iterable[Point | Floats]) -> list[Point]:
    """Convert `points` in the unit square, with y upwards, to pixel coordinates."""
    return [(_IMAGE_SIZE * x, _IMAGE_SIZE * (1 - y)) for x, y in points]


def _add_border(image: Image.Image, draw: ImageDraw.ImageDraw) -> np.ndarray:
    draw.rectangle([0, 0, _IMAGE_SIZE - 1, _IMAGE_SIZE - 1], outline=_LINE_COLOUR)
    return np.array(image)
