"""Fourier bases: features cos(π c·x) of a state x scaled to [0, 1]ᵈ, for integer vectors c."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastabs._numba.addresses import StructBuffer
from fastabs._numba.simd import LANES, aligned_zeros, interleave_rows
from fastabs._utils.errors import InputError
from fastabs._utils.readonly import as_readonly
from fastabs._utils.validation import Floats, Ints, check_integer
from fastabs.rl.features.bounds import get_space_bounds
from fastabs.rl.features.feature_map import Basis, check_feature_count
from fastabs.rl.features.kernels.fourier import (
    Evaluator,
    Fourier,
    compute_fourier_batch,
    compute_workspace_size,
    get_write_kernel,
)
from fastabs.rl.features.transformer import TransformerBasis

_SIZE_HINT = "Lower the order, use fewer variables, or pass coupling=2 or independent=True"
# The batch size from which allocating a separate workspace is amortized.
_MIN_BATCH_ROWS = 2000
# Up to this size, direct cosines are faster than complex products, unless order + 1 is a multiple of LANES.
# bench/bench_fourier.py times both methods around this threshold.
_MAX_DIRECT_SIZE = 96


class FourierBasis(TransformerBasis):
    """A feature cos(π c·x) for each integer vector c with entries from 0 to `order`.

    x is the state, scaled to [0, 1]ᵈ. Call the basis on one state or a batch to compute the features.
    It is also a scikit-learn transformer.

    Parameters
    ----------
    low, high : array of shape (d,), or a number
        The bounds of each variable.
    order : int
        The highest frequency. The full basis has (order + 1)ᵈ features.
    coupling : int, optional
        Keep only the terms that involve at most this many variables. With 2, the size grows as d².
    independent : bool
        Use an uncoupled basis: order + 1 separate terms for each variable, including a constant.
    focus : (low, high), optional
        A region that gets three quarters of the resolution, plus its proportional part of the remainder.
    out_of_bounds : "raise" or "clip"
        How a state outside the bounds is handled. NaN always raises an error.

    Examples
    --------
    >>> from fastabs import FourierBasis
    >>> basis = FourierBasis([0, 0], [1, 1], order=1)
    >>> basis([1, 0]).round(6)
    array([ 1., -1.,  1., -1.])
    >>> FourierBasis([0] * 8, [1] * 8, order=3, coupling=2).size
    277
    """

    type_name = "fourier"

    def __init__(
        self,
        low: ArrayLike,
        high: ArrayLike,
        order: int = 7,
        coupling: int | None = None,
        *,
        independent: bool = False,
        focus: ArrayLike | None = None,
        out_of_bounds: str = "raise",
    ) -> None:
        super().__init__(low, high, out_of_bounds, focus)
        self._arguments = {
            "low": low, "high": high, "order": order, "coupling": coupling,
            "independent": independent, "focus": focus, "out_of_bounds": out_of_bounds,
        }  # fmt: skip
        self._order, self._independent = check_integer("order", order), bool(independent)
        self._coupling = None if coupling is None else check_integer("coupling", coupling, 1)
        if self._independent and self._coupling not in (None, 1):
            raise InputError(f"independent=True requires coupling=None or 1, not coupling={coupling}")
        variables, terms = len(self._low), self._order + 1
        max_coupling = 0 if self._independent or (self._coupling or variables) >= variables else self._coupling or 0
        size = (
            terms * variables if self._independent else count_fourier_features(variables, self._order, self._coupling)
        )
        self._size = self._active_count = check_feature_count(size, _SIZE_HINT)
        self._compiled = Fourier(
            self._bounds, terms, self._independent or variables == 1, max_coupling, size, 1, np.empty(0)
        )
        if size <= _MAX_DIRECT_SIZE and (max_coupling or terms % LANES) and not self._compiled.independent:
            self._compiled = self._compiled._replace(coefficients=interleave_rows(self.coefficients))

    @classmethod
    def from_space(cls, space: Any, order: int = 7, **settings: Any) -> Self:
        """Create the basis from the bounds of a Gymnasium space.

        Parameters
        ----------
        space : gymnasium.spaces.Box
            Vectors with finite bounds.
        order : int
            The highest frequency.
        **settings
            `coupling`, `independent`, `focus` and `out_of_bounds`.

        Returns
        -------
        FourierBasis
        """
        return cls(*get_space_bounds(space), order, **settings)

    @property
    def order(self) -> int:
        """The highest frequency."""
        return self._order

    @property
    def coupling(self) -> int | None:
        """The maximum number of variables in one term, or None for no limit."""
        return self._coupling

    @property
    def independent(self) -> bool:
        """Whether the basis is uncoupled, with separate terms for each variable."""
        return self._independent

    @property
    def compiled(self) -> Fourier:
        """The struct that `fastabs.kernels.fourier_features` takes."""
        return self._compiled._replace(
            bounds=as_readonly(self._bounds), coefficients=as_readonly(self._compiled.coefficients)
        )

    @property
    def coefficients(self) -> Ints:
        """The vectors c, (size, d). In a full basis the first variable changes fastest."""
        terms, variables = self._order + 1, len(self._low)
        if self._independent:
            return as_readonly(np.kron(np.eye(variables, dtype=np.int64), np.arange(terms)[:, None]))
        if self._compiled.coupling:
            constant = np.zeros((1, variables), np.int64)
            return as_readonly(
                _enumerate_coupled_terms(constant, variables, self._order, self._compiled.coupling, _set_frequency)
            )
        return as_readonly(np.arange(self._size)[:, None] // terms ** np.arange(variables) % terms)

    def compute_frequencies(self) -> Floats:
        # Avoid `coefficients`, which needs d times the memory.
        squares, variables = np.arange(self._order + 1.0) ** 2, len(self._low)
        if self._independent:
            return np.sqrt(np.tile(squares, variables))
        if coupling := self._compiled.coupling:
            norms = _enumerate_coupled_terms(
                np.zeros(1), variables, self._order, coupling, lambda terms, last, k: terms + k * k
            )
            return np.sqrt(norms)
        return np.sqrt(reduce(lambda sums, addends: np.add.outer(addends, sums).ravel(), [squares] * variables))

    def compute_constant_weights(self) -> Floats:
        is_constant = self.compute_frequencies() == 0
        return is_constant / is_constant.sum()

    def settings(self) -> dict[str, Any]:
        fourier_settings = {"order": self._order, "coupling": self._coupling, "independent": self._independent}
        return super().settings() | fourier_settings

    def _make_kernel(self) -> tuple[Callable[..., int], Any]:
        return _make_fourier_kernel(self._compiled)

    def _fill_features(self, states: Floats, out: Floats) -> None:
        if states.ndim == 2 and len(states) >= _MIN_BATCH_ROWS:
            # SIMD stores overrun each row, so the last rows use the buffered path of the base class.
            rows, evaluator = (len(states) - math.ceil(LANES / self._size), StructBuffer(self._make_kernel()[1]))
            compute_fourier_batch(evaluator.address, states[:rows].ravel(), out.ravel())
            states, out = states[rows:], out[rows:]
        super()._fill_features(states, out)


class SwitchedBasis(Basis):
    """Blocks of Fourier features, of which one is active in each state.

    An extra, last state variable is the index of the active block. The other blocks' features are zero.

    Parameters
    ----------
    basis : FourierBasis
        The features of one block.
    blocks : int
        The number of blocks. The last variable is an integer from 0 to blocks − 1.

    Examples
    --------
    >>> from fastabs import FourierBasis, SwitchedBasis
    >>> SwitchedBasis(FourierBasis(0, 1, order=1), blocks=2)([0, 1]).round(6)
    array([0., 0., 1., 1.])
    """

    type_name = "switched"

    def __init__(self, basis: FourierBasis, blocks: int) -> None:
        if not isinstance(basis, FourierBasis):
            raise InputError(f"basis must be a FourierBasis, not {basis!r}")
        self._basis, self._blocks = basis.freeze(), check_integer("blocks", blocks, 2)
        self._size, self._active_count = (check_feature_count(basis.size * self._blocks, _SIZE_HINT), basis.size)
        super().__init__(np.append(basis.low, 0), np.append(basis.high, self._blocks - 1), basis.out_of_bounds)

    @property
    def basis(self) -> FourierBasis:
        """The features of one block."""
        return self._basis

    @property
    def blocks(self) -> int:
        """The number of blocks."""
        return self._blocks

    @property
    def compiled(self) -> Fourier:
        """The struct that `fastabs.kernels.fourier_features` takes."""
        return self._basis.compiled._replace(blocks=self._blocks)

    @property
    def coefficients(self) -> Ints:
        """The vectors c of all blocks, concatenated, with a zero column for the block index."""
        return as_readonly(np.pad(np.tile(self._basis.coefficients, (self._blocks, 1)), ((0, 0), (0, 1))))

    def compute_frequencies(self) -> Floats:
        return np.tile(self._basis.compute_frequencies(), self._blocks)

    def compute_constant_weights(self) -> Floats:
        return np.tile(self._basis.compute_constant_weights(), self._blocks)

    def check_states(self, name: str, states: Floats) -> None:
        self._basis.check_states(name, states[..., :-1])
        for switch in np.setdiff1d(states[..., -1], range(self._blocks))[:1]:
            raise InputError(f"the last variable of {name} must be a block from 0 to {self._blocks - 1}, not {switch}")

    def settings(self) -> dict[str, Any]:
        return {"basis": self._basis.settings(), "blocks": self._blocks}

    def __repr__(self) -> str:
        return f"SwitchedBasis({self._basis!r}, blocks={self._blocks})"

    def _make_kernel(self) -> tuple[Callable[..., int], Any]:
        return _make_fourier_kernel(self._basis._compiled._replace(blocks=self._blocks))


def count_fourier_features(variables: int, order: int, coupling: int | None) -> int:
    if coupling is None or coupling >= variables:
        return (order + 1) ** variables
    return sum(math.comb(variables, count) * order**count for count in range(coupling + 1))


def _make_fourier_kernel(fourier: Fourier) -> tuple[Callable[..., int], Evaluator]:
    return get_write_kernel(fourier), Evaluator(fourier, aligned_zeros(compute_workspace_size(fourier)))


def _enumerate_coupled_terms(
    constant: Any, variables: int, order: int, coupling: int, extend_terms: Callable[..., Any]
) -> Any:
    """Return a row for each term, in the kernel's order: by variable count, last variable and frequency.

    `extend_terms(rows, variable, frequencies)` returns the rows of those terms with `variable` added.
    """
    levels, frequencies = [constant], np.arange(1, order + 1)
    for degree in range(coupling):
        segments = []
        for last in range(degree, variables):
            prefix = levels[-1][: math.comb(last, degree) * order**degree]
            repeated = np.concatenate([prefix[:0], *[prefix] * order])
            segments.append(extend_terms(repeated, last, frequencies.repeat(len(prefix))))
        levels.append(np.concatenate(segments))
    return np.concatenate(levels)


def _set_frequency(coefficients: Ints, variable: int, frequencies: Ints) -> Ints:
    coefficients[:, variable] = frequencies
    return coefficients
