"""Helpers are compiled into their callers, each with that caller's flags."""

import numba
import numpy as np
import pytest

from fastabs._numba.decorators import OPTIONS, helper
from fastabs.kernels import uniform


@pytest.mark.parametrize("order", [(False, True), (True, False)])
def test_helper_result_is_independent_of_compilation_order(order):
    @helper
    def cancel_large(large, small):
        return (large + small) - large

    def call_helper(large, small):
        return cancel_large(large, small)

    callers = {fastmath: numba.njit(fastmath=fastmath)(call_helper) for fastmath in order}
    for _ in range(2):
        assert {fastmath: caller(1e20, 1.0) for fastmath, caller in callers.items()} == {False: 0.0, True: 1.0}


def test_a_helper_takes_keywords_and_defaults():
    @helper
    def draw_shifted(random, offset=10.0):
        return uniform(random, high=2.0, low=1.0) + offset

    draw_pair = numba.njit(lambda random: (draw_shifted(random), draw_shifted(offset=20.0, random=random)))
    assert np.floor(draw_pair(np.zeros(1, np.uint64))).tolist() == [11, 21]


def test_a_kernel_does_not_take_the_fast_math_of_its_first_caller():
    cancel_large = numba.njit(**OPTIONS)(lambda large, small: (large + small) - large)
    numba.njit(fastmath=True)(lambda large, small: cancel_large(large, small))(1e20, 1.0)
    assert cancel_large(1e20, 1.0) == 0
