"""User-defined features. The function's output is validated before another kernel reads it."""

import math
from typing import NamedTuple

from fastabs._numba.addresses import Matrix, call_dense, call_sparse, make_struct_loader
from fastabs._numba.decorators import no_nrt_kernel
from fastabs._numba.simd import LANES
from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats, Ints
from fastabs.rl.features.kernels.bounds import check_value


class CustomFeatures(NamedTuple):
    function: int
    bounds: Matrix
    low: Floats
    high: Floats
    size: int
    active: int  # 0 for dense features
    x: Floats  # scratch: a copy of the state, which the function may modify


_load_custom = make_struct_loader(CustomFeatures)


@no_nrt_kernel
def write_custom(handle: int, x: Floats, values: Floats, active: Ints) -> int:
    custom = _load_custom(handle)
    for i in range(len(custom.x)):
        custom.x[i] = min(max(check_value(custom.bounds, i, x[i]), custom.low[i]), custom.high[i])
    valid = True
    if custom.active:
        for i in range(custom.active):
            active[i] = -1
        call_sparse(custom.function, (custom.x, active[: custom.active]))
        for i in range(custom.active):
            valid &= 0 <= active[i] < custom.size
        if not valid:
            for i in range(custom.active):
                active[i] = 0
            raise InputError("CustomBasis function must fill `out` with indices from 0 to size - 1")
    else:
        for i in range(custom.size + LANES):
            values[i] = 0.0
        call_dense(custom.function, (custom.x, values[: custom.size]))
        for i in range(custom.size):
            valid &= abs(values[i]) < math.inf
        if not valid:
            raise InputError("CustomBasis function wrote a NaN or infinite feature to `out`")
    return 0
