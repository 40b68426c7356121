"""Export of frames as an animated GIF."""

from collections.abc import Iterable

import numpy as np
from PIL import Image

from fastabs._utils.atomic_files import FilePath, open_atomic
from fastabs._utils.errors import InputError
from fastabs._utils.validation import check_real

_LAST_FRAME_MS = 1500


def save_gif(frames: Iterable[np.ndarray], path: FilePath, *, fps: float = 12) -> None:
    """Write an animated GIF that pauses on its last frame.

    Parameters
    ----------
    frames : iterable of ndarray
        RGB images, such as those of `env.render()` or `env.picture(state)`.
    path : path
        The GIF file.
    fps : float
        Frames per second, from 0.1 to 50.

    Examples
    --------
    >>> from fastabs import plots, rollouts
    >>> from fastabs.envs import CartPole
    >>> env = CartPole(max_episode_steps=5)
    >>> plots.save_gif(map(env.picture, rollouts(env, seed=0)[0].states), "pole.gif", fps=25)
    """
    images = [Image.fromarray(frame) for frame in frames]
    if not images:
        raise InputError("frames must contain at least one image")
    durations = [1000 / check_real("fps", fps, 0.1, 50)] * (len(images) - 1) + [_LAST_FRAME_MS]
    with open_atomic(path) as file:
        images[0].save(file, "GIF", save_all=True, append_images=images[1:], duration=durations, loop=0)
