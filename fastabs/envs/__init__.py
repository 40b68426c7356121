"""Gymnasium environments with compiled dynamics. Importing this registers them under `fastabs/`."""

from fastabs.envs.acrobot import Acrobot
from fastabs.envs.cart_pole import CartPole
from fastabs.envs.mountain_car import ContinuousMountainCar, MountainCar
from fastabs.envs.pendulum import ContinuousPendulum, Pendulum
from fastabs.envs.pinball import Pinball
from fastabs.envs.playroom import Playroom
from fastabs.envs.puddle_world import PuddleWorld
from fastabs.envs.registry import register_envs

__all__ = [
    "Acrobot",
    "CartPole",
    "ContinuousMountainCar",
    "ContinuousPendulum",
    "MountainCar",
    "Pendulum",
    "Pinball",
    "Playroom",
    "PuddleWorld",
]

register_envs()
