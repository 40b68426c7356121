"""Render the Playroom as an RGB image."""

from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fastabs._utils.validation import Floats

_ROOM_PIXELS, _BORDER, _FOOTER = 360, 20, 24
_OBJECT_COLOURS = {"red": "#e06055", "green": "#5fb563", "switch": "#a9adb5", "bell": "#edc246", "ball": "#6aa5e8"}
# Different sizes keep effectors visible when they overlap.
_EFFECTOR_STYLES = {"hand": ("#f28c28", 12), "marker": ("#a349c9", 9), "eye": ("#00a5b5", 6)}


def draw_playroom(positions: dict[str, Floats], object_radius: float, light: bool, music: bool) -> np.ndarray:
    """Draw the objects and effectors at `positions`, which maps each name to its x and y."""
    background, foreground = ("#faf6ea", "#202020") if light else ("#30343f", "#f0f0f0")
    width = _ROOM_PIXELS + 2 * _BORDER
    image = Image.new("RGB", (width, width + _FOOTER), background)
    draw = ImageDraw.Draw(image)
    draw.rectangle([_BORDER, _BORDER, _BORDER + _ROOM_PIXELS, _BORDER + _ROOM_PIXELS], outline=foreground)
    for name, colour in _OBJECT_COLOURS.items():
        draw.circle(_get_pixel(positions[name]), object_radius * _ROOM_PIXELS, colour)
        draw.text(_get_pixel(positions[name]), name, "#202020", _load_font(), "mm")
    for column, (name, (colour, radius)) in enumerate(_EFFECTOR_STYLES.items()):
        draw.circle(_get_pixel(positions[name]), radius, colour, foreground)
        legend_xy = _BORDER + 6 + 72 * column, width + 6
        draw.circle(legend_xy, 6, colour, foreground)
        draw.text((legend_xy[0] + 11, legend_xy[1]), name, foreground, _load_font(), "lm")
    status = f"light {'on' if light else 'off'}, music {'on' if music else 'off'}"
    draw.text((_BORDER + _ROOM_PIXELS, width + 6), status, foreground, _load_font(), "rm")
    return np.array(image)


def _get_pixel(position: Floats) -> tuple[float, float]:
    return _BORDER + _ROOM_PIXELS * position[0], _BORDER + _ROOM_PIXELS * (1 - position[1])


@cache
def _load_font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(13)
