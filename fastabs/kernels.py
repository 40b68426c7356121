"""Compiled functions that you can call from your own `@njit` code. Only the bases' validate their arguments."""

from fastabs._numba.random import integer, normal, uniform
from fastabs.envs.acrobot import reset_acrobot, step_acrobot
from fastabs.envs.cart_pole import reset_cart_pole, step_cart_pole
from fastabs.envs.mountain_car import (
    reset_continuous_mountain_car,
    reset_mountain_car,
    step_continuous_mountain_car,
    step_mountain_car,
)
from fastabs.envs.pendulum import reset_continuous_pendulum, reset_pendulum, step_continuous_pendulum, step_pendulum
from fastabs.envs.pinball import reset_pinball, step_pinball
from fastabs.envs.playroom import reset_playroom, step_playroom
from fastabs.envs.puddle_world import reset_puddle_world, step_puddle_world
from fastabs.rl.features.kernels.compiled import compute_active_indices, compute_features
from fastabs.rl.features.kernels.fourier import fourier_features
from fastabs.rl.selection.kernels.samples import update_fit_sums

__all__ = [
    "compute_active_indices",
    "compute_features",
    "fourier_features",
    "integer",
    "normal",
    "reset_acrobot",
    "reset_cart_pole",
    "reset_continuous_mountain_car",
    "reset_continuous_pendulum",
    "reset_mountain_car",
    "reset_pendulum",
    "reset_pinball",
    "reset_playroom",
    "reset_puddle_world",
    "step_acrobot",
    "step_cart_pole",
    "step_continuous_mountain_car",
    "step_continuous_pendulum",
    "step_mountain_car",
    "step_pendulum",
    "step_pinball",
    "step_playroom",
    "step_puddle_world",
    "uniform",
    "update_fit_sums",
]
