"""Sparse bases that need no bounds, because they hash a state: random tilings, and a hashed table."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastabs._numba.simd import interleave_rows
from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats, as_finite_array, check_integer
from fastabs.rl.features.feature_map import Basis, check_feature_count
from fastabs.rl.features.kernels.hashed import (
    AXIS_COUNT,
    CELL_COUNT,
    HashedCells,
    Projections,
    write_hashed_cell,
    write_random_tiles,
)

# `python -m bench.agents.sensitivity` measures these against their neighbours.
# In standard deviations. The minimum is multiplied by the root of the number of variables, as distances are.
_MIN_WIDTH, _MAX_WIDTH = 0.25, 2.2
_MIN_AXIS_COUNT = 3
_OBLIQUE_FRACTION = 0.25


class _UnboundedBasis(Basis):
    """A sparse basis that accepts any finite state. Its `low` and `high` only give the typical range."""

    _sparse = True

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        super().__init__(low, high, "clip")

    @property
    def out_of_bounds(self) -> str:
        """Always "extend": a state outside the bounds has features of its own."""
        return "extend"

    def settings(self) -> dict[str, Any]:
        return {"low": self._low.tolist(), "high": self._high.tolist()}


class RandomTilings(_UnboundedBasis):
    """Tile coding with a random grid for each tiling, in the manner of random binning (Rahimi and Recht, 2007).

    A tiling cuts three or four standardised variables or, in a quarter of the tilings, random directions. Its tiles
    are from √d / 4 to 2.2 standard deviations wide near the mean, and widen further out, by the asinh transform. Each
    tiling is hashed to 1,024 features. So the size does not depend on d, and any state is accepted.

    Parameters
    ----------
    low, high : array of shape (d,), or a number
        The typical range of each variable, which plots cover.
    tilings : int
        The number of grids, and so of active features.
    mean, std : array of shape (d,), optional
        They standardise the state. By default they are those of a uniform distribution over the range.
    discrete : array of bool, of shape (d,), optional
        Marks the integer variables of which each value gets a tile of its own.
    grid_seed : int
        Determines the grids.

    Examples
    --------
    >>> from fastabs import RandomTilings
    >>> basis = RandomTilings([0, 0], [1, 1])
    >>> basis.active([0.5, 1000.0]).shape
    (64,)
    """

    type_name = "random-tiles"

    def __init__(
        self,
        low: ArrayLike,
        high: ArrayLike,
        tilings: int = 64,
        *,
        mean: ArrayLike | None = None,
        std: ArrayLike | None = None,
        discrete: ArrayLike | None = None,
        grid_seed: int = 0,
    ) -> None:
        super().__init__(low, high)
        shape = self._low.shape
        self._active_count = check_integer("tilings", tilings, 1)
        self._size = check_feature_count(self._active_count * CELL_COUNT, "Use fewer tilings")
        self._mean = as_finite_array("mean", (self._low + self._high) / 2 if mean is None else mean, shape).copy()
        self._std = as_finite_array("std", (self._high - self._low) / 12**0.5 if std is None else std, shape).copy()
        if self._std.min() < np.finfo(float).tiny:
            raise InputError(f"std must be positive, not {self._std}")
        self._discrete = as_finite_array("discrete", np.zeros(shape) if discrete is None else discrete, shape) != 0
        self._grid_seed = check_integer("grid_seed", grid_seed, 0, 2**32 - 1)
        self._coefficients = interleave_rows(_draw_grids(self._active_count, self._discrete, self._grid_seed))

    @property
    def tilings(self) -> int:
        """The number of grids."""
        return self._active_count

    def settings(self) -> dict[str, Any]:
        arrays = {"mean": self._mean.tolist(), "std": self._std.tolist(), "discrete": self._discrete.tolist()}
        return super().settings() | {"tilings": self._active_count, "grid_seed": self._grid_seed} | arrays

    def _make_kernel(self) -> tuple[Callable[..., int], Any]:
        scratch = np.empty(len(self._low))
        parameters = self._mean, 1 / self._std, self._discrete, self._active_count, self._coefficients, scratch
        return write_random_tiles, Projections(*parameters)


def _draw_grids(tiling_count: int, is_discrete: np.ndarray, seed: int) -> Floats:
    """Return a row for each tiling. For each axis it has an offset, a direction over the width, and a multiplier."""
    # Saved agents store only the seed, and NumPy guarantees the stream of RandomState alone.
    rng, shape = np.random.RandomState(seed), (tiling_count, AXIS_COUNT)
    variable_count = len(is_discrete)
    variables = np.argsort(rng.random_sample((tiling_count, max(variable_count, AXIS_COUNT))))
    variables = np.array([row[row < variable_count][np.arange(AXIS_COUNT) % variable_count] for row in variables])
    directions = (variables[..., None] == np.arange(variable_count)).astype(float)
    oblique = rng.standard_normal(directions.shape) * ~is_discrete
    is_continuous = ~is_discrete[variables]
    is_oblique = (rng.random_sample((tiling_count, 1)) < _OBLIQUE_FRACTION) & is_continuous
    directions[is_oblique] = oblique[is_oblique] / np.linalg.norm(oblique[is_oblique], axis=1, keepdims=True)
    min_width = min(_MIN_WIDTH * variable_count**0.5, _MAX_WIDTH / 2)
    widths = np.where(is_continuous, min_width * (_MAX_WIDTH / min_width) ** rng.random_sample(shape), 1.0)
    axis_counts = rng.randint(_MIN_AXIS_COUNT, AXIS_COUNT + 1, (tiling_count, 1)).clip(max=variable_count)
    multipliers = (2 * rng.randint(CELL_COUNT // 2, size=shape) + 1) * (range(AXIS_COUNT) < axis_counts)
    offsets = np.where(is_continuous, rng.random_sample(shape), 0.5)
    return np.dstack([offsets, directions / widths[..., None], multipliers]).reshape(tiling_count, -1)


class HashedTable(_UnboundedBasis):
    """A table keyed by a hash of the state, for states that recur exactly but cannot be enumerated, such as grids.

    Two of the n states that an agent visits share a feature with probability 1 / `size`.

    Parameters
    ----------
    low, high : array of shape (d,), or a number
        The typical range of each variable, which plots cover.
    size : int
        The number of features. Memory is used only for those that are visited.

    Examples
    --------
    >>> from fastabs import HashedTable
    >>> basis = HashedTable([0, 0], [1, 1])
    >>> [basis.active(state).tolist() == basis.active([0, 0.5]).tolist() for state in ([0, 0.5], [0.5, 0])]
    [True, False]
    """

    type_name = "hashed-table"
    _active_count = 1

    def __init__(self, low: ArrayLike, high: ArrayLike, size: int = 2**20) -> None:
        super().__init__(low, high)
        self._size = check_feature_count(check_integer("size", size, 1), "Use a smaller size")

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"size": self._size}

    def _make_kernel(self) -> tuple[Callable[..., int], Any]:
        return write_hashed_cell, HashedCells(self._size, self._low)
