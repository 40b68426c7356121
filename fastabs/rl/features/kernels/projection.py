"""The projection of states to an abstraction's variables."""

import math
from typing import NamedTuple

import numpy as np

from fastabs._numba.addresses import IntMatrix, Matrix, make_struct_loader
from fastabs._numba.decorators import helper, step_kernel
from fastabs._numba.simd import all_finite
from fastabs._numba.structs import slice_from
from fastabs._utils.validation import Floats


class Projection(NamedTuple):
    """A sparse matrix in ELLPACK format: rows are zero-padded to equal length."""

    columns: IntMatrix  # (k, entries)
    factors: Matrix  # (k, entries)
    angles: int  # the number of leading rows that instead compute atan2 of a (cosine, sine) column pair


@helper
def project_state(projection: Projection, state: Floats, out: Floats) -> None:
    columns, factors = projection.columns, projection.factors
    for row in range(projection.angles):
        out[row] = math.atan2(state[columns[row, 1]], state[columns[row, 0]])
    for row in range(np.uintp(projection.angles), np.uintp(len(columns))):
        value = 0.0
        for entry in range(columns.shape[1]):
            value += factors[row, entry] * state[np.uintp(columns[row, entry])]
        out[row] = value


_load_projection = make_struct_loader(Projection)


@step_kernel
def project_states(handle: int, states: Floats, width: int, out: Floats) -> bool:
    """Project flattened `states`, and return whether they are all finite."""
    projection = _load_projection(handle)
    for n in range(len(states) // width):
        project_state(projection, slice_from(states, n * width), slice_from(out, n * len(projection.columns)))
    return all_finite(states)
