"""The candidate bases and penalties of fitted Q-iteration."""

import math

import numpy as np

from fastabs._utils.validation import Floats
from fastabs.rl.features.abstraction import Abstraction
from fastabs.rl.features.feature_map import Basis
from fastabs.rl.features.fourier_basis import FourierBasis, count_fourier_features
from fastabs.rl.features.local_bases import TableBasis, TileCoding

# The penalties are log-uniform from the first value to the second times the number of transitions.
# bench/bench_fitted_q.py --ridges prints the return of each.
_MIN_RIDGE, _MAX_RIDGE_PER_TRANSITION, _RIDGE_COUNT = 0.1, 0.005, 6
_STATES_PER_CELL, _MIN_CELLS_PER_VARIABLE = 20, 8
# These limit time and memory.
_MAX_FOURIER_FEATURES, _MAX_TABLE_SIZE = 400, 2**20


def list_ridges(basis: Basis, transition_count: int) -> list[float]:
    """A table or a grid gets one small penalty: its fit is a mean of targets, which amplifies no error."""
    if basis.sparse and basis.active_count == 1:
        return [_MIN_RIDGE]
    return np.geomspace(_MIN_RIDGE, max(1.0, _MAX_RIDGE_PER_TRANSITION * transition_count), _RIDGE_COUNT).tolist()


def make_table(box: Floats, abstraction: Abstraction | None) -> Basis | None:
    """Return a table if the variables are integers of the observation with few enough combinations."""
    if abstraction is not None and np.ndim(abstraction.project) != 1:
        return None
    low, high, is_integer = box if abstraction is None else box[:, abstraction.project]
    is_table = is_integer.all() and math.prod((high - low + 1).tolist()) <= _MAX_TABLE_SIZE
    return TableBasis(low, np.maximum(high, low + 1)) if is_table else None


def make_fourier_basis(states: Floats, abstraction: Abstraction | None) -> Basis:
    """Return the most coupled basis of order 2 or more, and then the highest order, within the size limit."""
    couplings = (1,) if abstraction is not None and abstraction.independent else (None, 2, 1)
    shapes = ((order, coupling) for coupling in couplings for order in range(math.isqrt(_MAX_FOURIER_FEATURES), 1, -1))
    shape = next((s for s in shapes if count_fourier_features(states.shape[1], *s) <= _MAX_FOURIER_FEATURES), (1, 1))
    return FourierBasis(*_compute_range(states), *shape, out_of_bounds="clip")


def make_grid(states: Floats) -> Basis | None:
    """Return a state aggregation, or None if it would be too coarse.

    Fitted value iteration converges on it (Gordon, 1995). On a Fourier basis, the ripples beside a sharp feature of
    the rewards can sustain themselves through the maximum.
    """
    cells = int((len(states) / _STATES_PER_CELL) ** (1 / states.shape[1]))
    if cells < _MIN_CELLS_PER_VARIABLE:
        return None
    return TileCoding(*_compute_range(states), 1, cells, out_of_bounds="clip")


def _compute_range(states: Floats) -> tuple[Floats, Floats]:
    low, high = states.min(axis=0), states.max(axis=0)
    return low, np.where(high > low, high, low + np.maximum(np.abs(low), 1))
