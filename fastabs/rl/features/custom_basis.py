"""A basis of user-defined features."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastabs._numba.addresses import DENSE_FEATURES, SPARSE_FEATURES
from fastabs._utils.validation import check_integer
from fastabs.rl.core.user_functions import CompiledFunction
from fastabs.rl.features.feature_map import MAX_FEATURES, Basis
from fastabs.rl.features.kernels.custom import CustomFeatures, write_custom


class CustomBasis(Basis):
    """User-defined features, computed by a Numba function inside the compiled loop.

    The function is not saved with an agent, so pass it again: `load(path, features=function)`.

    Parameters
    ----------
    function : function (x, out)
        Writes the features of the unscaled state `x` to `out`. Its array accesses are bounds-checked.
    low, high : array of shape (d,), or a number
        The bounds of each variable. The function must accept any point between them.
    size : int
        The number of features. `out` has this length and is zero-initialized.
    active : int, optional
        Makes the basis sparse: `out` then receives the indices of this many active binary features.
    out_of_bounds : "raise" or "clip"
        How a state outside the bounds is handled.

    Examples
    --------
    >>> from fastabs import CustomBasis
    >>> def powers(x, out):
    ...     for k in range(3):
    ...         out[k] = x[0] ** k
    >>> CustomBasis(powers, low=[0], high=[5], size=3)([2])
    array([1., 2., 4.])
    """

    type_name = "custom"

    def __init__(
        self,
        function: Callable[..., None],
        low: ArrayLike,
        high: ArrayLike,
        size: int,
        *,
        active: int | None = None,
        out_of_bounds: str = "raise",
    ) -> None:
        super().__init__(low, high, out_of_bounds)
        self._size, self._sparse = check_integer("size", size, 1, MAX_FEATURES), active is not None
        self._active_count = check_integer("active", active, 1, self._size) if self._sparse else self._size
        signature = SPARSE_FEATURES if self._sparse else DENSE_FEATURES
        self._function = CompiledFunction("the basis's function", function, signature)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"size": self._size, "active": self._active_count if self._sparse else None}

    def _make_kernel(self) -> tuple[Callable[..., int], Any]:
        box = self._bounds, self._low.copy(), self._high.copy()
        sizes = self._size, self._active_count * self._sparse
        return write_custom, CustomFeatures(self._function.address, *box, *sizes, np.empty(len(self._low)))
