"""Population count of a 64-bit word."""

from typing import Any

import numpy as np

from fastabs._numba.intrinsics import Generated, intrinsic_for


@intrinsic_for(lambda word: np.uint64(np.bitwise_count(word)))
def popcount(typing: Any, word: Any) -> Generated:
    return word(word), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])
