"""Any basis inside a user's `@njit` function.

A compiled basis is a tuple of arrays and numbers, so it outlives its basis. Its type selects the feature kernel, and
each call allocates its own scratch buffer, so threads may share it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastabs._numba.addresses import StructBuffer
from fastabs._numba.decorators import helper, kernel
from fastabs._numba.generics import overload_for, store_on_stack
from fastabs._numba.simd import LANES
from fastabs._utils.readonly import as_readonly
from fastabs._utils.validation import Floats, Ints
from fastabs.rl.features.kernels.custom import CustomFeatures, write_custom
from fastabs.rl.features.kernels.fourier import Fourier, fourier_features
from fastabs.rl.features.kernels.hashed import HashedCells, Projections, write_hashed_cell, write_random_tiles
from fastabs.rl.features.kernels.local import Cells, Gaussians, Tilings, write_cell, write_gaussians, write_tiles

_DENSE_MESSAGE = "compute_active_indices requires a sparse basis; use compute_features"
_WRITE_KERNELS: dict[type, Callable[..., int]] = {
    Tilings: write_tiles,
    Cells: write_cell,
    Projections: write_random_tiles,
    HashedCells: write_hashed_cell,
    Gaussians: write_gaussians,
    CustomFeatures: write_custom,
}


class CompiledBasis(NamedTuple):
    parameters: Any  # a struct in `_WRITE_KERNELS`
    variables: int
    size: int
    active_count: int
    sparse: bool

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.parameters, CustomFeatures):
            raise TypeError("`compiled` of a CustomBasis holds an address in this process: pickle the basis instead")
        return make_compiled_basis, tuple(self)


def make_compiled_basis(parameters: Any, variables: int, size: int, active_count: int, sparse: bool) -> CompiledBasis:
    fields = (as_readonly(field) if isinstance(field, np.ndarray) else field for field in parameters)
    return CompiledBasis(parameters._make(fields), variables, size, active_count, sparse)


@kernel
def compute_features(basis: Any, states: Floats, out: Floats) -> None:
    """Compute the features of any basis inside your own `@njit` function.

    Parameters
    ----------
    basis : tuple
        The `compiled` attribute of a basis.
    states : vector
        One state, or a flattened batch.
    out : vector
        Receives `basis.size` features for each state. It may be a strided view, such as a column.

    Examples
    --------
    >>> import numpy as np
    >>> from fastabs import TableBasis
    >>> from fastabs.kernels import compute_features
    >>> out = np.empty(3)
    >>> compute_features(TableBasis(0, 2).compiled, np.array([1.0]), out)
    >>> out
    array([0., 1., 0.])
    """
    _dispatch_basis(basis, states, out, False)


@kernel
def compute_active_indices(basis: Any, states: Floats, out: Ints) -> None:
    """Compute the indices of a sparse basis's active features inside your own `@njit` function.

    Parameters
    ----------
    basis : tuple
        The `compiled` attribute of a sparse basis, such as `TileCoding`.
    states : vector
        One state, or a flattened batch.
    out : vector of int64
        Receives `basis.active_count` indices for each state.

    Examples
    --------
    >>> import numpy as np
    >>> from fastabs import TileCoding
    >>> from fastabs.kernels import compute_active_indices
    >>> out = np.empty(2, np.int64)
    >>> compute_active_indices(TileCoding(0, 1, tilings=2, tiles=4).compiled, np.array([0.4]), out)
    >>> out
    array([1, 7])
    """
    _dispatch_basis(basis, states, out, True)


@helper
def _write_rows(basis: CompiledBasis, states: Floats, out: Any, as_indices: bool) -> None:
    if as_indices and not basis.sparse:
        raise ValueError(_DENSE_MESSAGE)
    count, width = len(states) // basis.variables, basis.active_count if as_indices else basis.size
    if len(states) != count * basis.variables or len(out) != count * width:
        raise ValueError("states or out has the wrong length for this basis")
    # One allocation holds a contiguous state, the kernel's padded output, and its scratch.
    scratch_start = basis.variables + basis.active_count + LANES
    buffer = np.empty(scratch_start + len(basis.parameters[-1]))
    x, values = buffer[: basis.variables], buffer[basis.variables : scratch_start]
    active = values.view(np.int64)
    for n in range(count):
        for i in range(basis.variables):
            x[i] = states[n * basis.variables + i]
        _call_write(basis.parameters, buffer[scratch_start:], x, values, active)
        for i in range(width):
            out[n * width + i] = active[i] if as_indices else 0.0 if basis.sparse else values[i]
        for i in range(basis.active_count if basis.sparse and not as_indices else 0):
            out[n * width + active[i]] += 1


@helper
def _write_fourier_rows(basis: Fourier, states: Floats, out: Any, as_indices: bool) -> None:
    if as_indices:
        raise ValueError(_DENSE_MESSAGE)
    fourier_features(basis, states, out)


def _get_scratch_replacer(struct: type) -> Callable[[Any, Floats], Any]:
    """Return a function that copies a struct with another scratch buffer, which is usually its last field."""
    if struct is Cells:
        return lambda parameters, scratch: parameters
    return lambda parameters, scratch: struct(*parameters[:-1], scratch)


# These two bodies run without the JIT. With it, their overloads make the same choice from the argument's type.
def _dispatch_basis(basis: Any, states: Floats, out: Any, as_indices: bool) -> None:
    (_write_fourier_rows if isinstance(basis, Fourier) else _write_rows)(basis, states, out, as_indices)


def _call_write(parameters: Any, scratch: Floats, x: Floats, values: Floats, active: Ints) -> None:
    buffer = StructBuffer(_get_scratch_replacer(type(parameters))(parameters, scratch))
    _WRITE_KERNELS[type(parameters)](buffer.address, x, values, active)


@overload_for(_dispatch_basis)
def _specialize_dispatch_basis(basis: Any, states: Any, out: Any, as_indices: Any) -> Any:
    write_rows = _write_fourier_rows if getattr(basis, "instance_class", None) is Fourier else _write_rows
    return lambda basis, states, out, as_indices: write_rows(basis, states, out, as_indices)


@overload_for(_call_write)
def _specialize_call_write(parameters: Any, scratch: Any, x: Any, values: Any, active: Any) -> Any:
    write = _WRITE_KERNELS[parameters.instance_class]
    replace_scratch = helper(_get_scratch_replacer(parameters.instance_class))

    def call_write(parameters: Any, scratch: Floats, x: Floats, values: Floats, active: Ints) -> None:
        write(store_on_stack(replace_scratch(parameters, scratch)), x, values, active)

    return call_write
