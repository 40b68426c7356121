"""Local bases: tile coding, a lookup table, and Gaussian radial basis functions."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastabs._numba.simd import interleave_rows
from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats, check_integer, check_real
from fastabs.rl.features.feature_map import Basis, check_feature_count
from fastabs.rl.features.kernels.bounds import MAX_ALLOWED, MIN_ALLOWED
from fastabs.rl.features.kernels.local import Cells, Gaussians, Tilings, write_cell, write_gaussians, write_tiles

# The hash table size of a tiling that has more tiles than this. A run visits few of them.
_MAX_TILES = 2**17
# 2³² over the golden ratio, Knuth's multiplier for hashing.
_HASH_MULTIPLIER = 0x9E3779B1


class TileCoding(Basis):
    """Tile coding: several offset grids (tilings), each with one active binary feature per state.

    Tiling t is offset along variable v by t (2v + 1) / tilings of a tile, so that the offsets are not aligned
    on the diagonal. The cost of an agent's step is independent of the number of tiles. A tiling with more
    than 131,072 tiles is hashed to that size.

    Parameters
    ----------
    low, high : array of shape (d,), or a number
        The bounds of each variable.
    tilings : int
        The number of grids, and so of active features. A typical learning rate is a fraction of 1 / tilings.
    tiles : int
        The number of tiles across each variable's range. A grid has one more, to cover its offset.
    focus : (low, high), optional
        A region that gets three quarters of the resolution, plus its proportional part of the remainder.
    out_of_bounds : "raise" or "clip"
        How a state outside the bounds is handled.

    Examples
    --------
    >>> from fastabs import TileCoding
    >>> basis = TileCoding([0], [1], tilings=2, tiles=4)
    >>> basis.size, basis.active([0.4])
    (10, array([1, 7]))
    """

    type_name = "tiles"
    _sparse = True

    def __init__(
        self,
        low: ArrayLike,
        high: ArrayLike,
        tilings: int = 8,
        tiles: int = 8,
        *,
        focus: ArrayLike | None = None,
        out_of_bounds: str = "raise",
    ) -> None:
        super().__init__(low, high, out_of_bounds, focus)
        self._active_count = check_integer("tilings", tilings, 1)
        self._tiles = check_integer("tiles", tiles, 1, 2**30)
        variables = len(self._low)
        is_hashed = (self._tiles + 1) ** variables > _MAX_TILES
        cells = _MAX_TILES if is_hashed else (self._tiles + 1) ** variables
        self._size = check_feature_count(self._active_count * cells, "Use fewer tilings")
        base = _HASH_MULTIPLIER if is_hashed else self._tiles + 1
        strides = np.array([pow(base, variable, cells) for variable in range(variables)], float)
        shifts = np.outer(np.arange(self._active_count), 2 * np.arange(variables) + 1) % self._active_count
        offsets = interleave_rows(shifts / self._active_count)
        self._tilings = Tilings(
            self._bounds, float(self._tiles), self._active_count, offsets, strides, is_hashed, float(cells), np.empty(0)
        )

    @property
    def tilings(self) -> int:
        """The number of grids."""
        return self._active_count

    @property
    def tiles(self) -> int:
        """The number of tiles across each variable's range."""
        return self._tiles

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"tilings": self._active_count, "tiles": self._tiles}

    def _make_kernel(self) -> tuple[Callable[..., int], Any]:
        return write_tiles, self._tilings._replace(coordinates=np.empty(len(self._low)))


class TableBasis(Basis):
    """One-hot features of integer states, which make a linear agent tabular.

    Parameters
    ----------
    low, high : array of shape (d,), or a number
        The minimum and maximum of each variable. The first variable changes fastest.

    Examples
    --------
    >>> from fastabs import TableBasis
    >>> TableBasis([0, 0], [2, 1])([1, 1])
    array([0., 0., 0., 0., 1., 0.])
    """

    type_name = "table"
    _sparse = True
    _active_count = 1

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        super().__init__(low, high, "raise")
        if np.any([self._low % 1, self._high % 1]):
            raise InputError(f"low and high of a TableBasis must be integers, not {self._low} and {self._high}")
        counts = [int(span) + 1 for span in self._high - self._low]
        self._size = check_feature_count(math.prod(counts), "Use fewer variables, or TileCoding")
        self._bounds[:, MIN_ALLOWED], self._bounds[:, MAX_ALLOWED] = self._low, self._high
        self._cells = Cells(self._bounds, np.cumprod([1, *counts[:-1]], dtype=np.int64))

    def check_states(self, name: str, states: Floats) -> None:
        is_cell = (states == np.round(states)) & (self._low <= states) & (states <= self._high)
        for index in np.argwhere(~is_cell)[:1].tolist():
            raise InputError(
                f"{name}{index} is {states[tuple(index)]:.9g}, but TableBasis requires an integer "
                f"from {self._low[index[-1]]:g} to {self._high[index[-1]]:g}"
            )

    def settings(self) -> dict[str, Any]:
        return {"low": self._low.tolist(), "high": self._high.tolist()}

    def _make_kernel(self) -> tuple[Callable[..., int], Any]:
        return write_cell, self._cells


class RadialBasis(Basis):
    """Radial basis functions exp(−‖x − c‖² / 2σ²) on a uniform grid of centres c, with x in [0, 1]ᵈ.

    Parameters
    ----------
    low, high : array of shape (d,), or a number
        The bounds of each variable.
    centers : int
        The number of centres along each variable, from bound to bound. There are centersᵈ features, with the
        first variable changing fastest.
    width : float
        σ, as a multiple of the distance between neighbouring centres.
    normalized : bool
        Divide the features by their sum.
    focus : (low, high), optional
        A region that gets three quarters of the resolution, plus its proportional part of the remainder.
    out_of_bounds : "raise" or "clip"
        How a state outside the bounds is handled.

    Examples
    --------
    >>> from fastabs import RadialBasis
    >>> RadialBasis(0, 1, centers=3, width=1, normalized=False)([0.5]).round(2)
    array([0.61, 1.  , 0.61])
    """

    type_name = "radial"

    def __init__(
        self,
        low: ArrayLike,
        high: ArrayLike,
        centers: int = 8,
        *,
        width: float = 1.0,
        normalized: bool = True,
        focus: ArrayLike | None = None,
        out_of_bounds: str = "raise",
    ) -> None:
        super().__init__(low, high, out_of_bounds, focus)
        self._centers, self._normalized = check_integer("centers", centers, 2), bool(normalized)
        self._width = check_real("width", width, 1e-6, 1e6)
        self._size = self._active_count = check_feature_count(
            self._centers ** len(self._low), "Use fewer centers or variables"
        )

    @property
    def centers(self) -> int:
        """The number of centres along each variable."""
        return self._centers

    @property
    def width(self) -> float:
        """σ, as a multiple of the distance between neighbouring centres."""
        return self._width

    @property
    def normalized(self) -> bool:
        """Whether the features sum to 1."""
        return self._normalized

    def compute_constant_weights(self) -> Floats:
        if self._normalized:
            return np.ones(self._size)
        # Each Gaussian is a product of one factor for each variable, and so are the weights.
        univariate = RadialBasis(0, 1, self._centers, width=self._width, normalized=False)
        return reduce(np.multiply.outer, [Basis.compute_constant_weights(univariate)] * len(self._low)).ravel()

    def settings(self) -> dict[str, Any]:
        radial_settings = {"centers": self._centers, "width": self._width, "normalized": self._normalized}
        return super().settings() | radial_settings

    def _make_kernel(self) -> tuple[Callable[..., int], Any]:
        half_precision = ((self._centers - 1) / self._width) ** 2 / 2
        return write_gaussians, Gaussians(self._bounds, half_precision, self._normalized, np.empty(self._centers))
