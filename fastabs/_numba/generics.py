"""Kernels that take a struct of any class by value."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from fastabs._numba.intrinsics import Generated


def overload_for(fallback: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Decorate a function that takes the Numba types of `fallback`'s arguments, and returns its implementation."""
    return overload(fallback, strict=False)


@intrinsic
def store_on_stack(typing: Any, value: Any) -> Generated:
    """Copy a tuple to the calling function's frame, and return its address. It does not keep the arrays alive."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = builder.ptrtoint(cgutils.alloca_once_value(builder, arguments[0]), ir.IntType(64))
        # A struct's fields are loaded as invariants. The empty assembly stops LLVM from moving them above the store.
        barrier_type = ir.FunctionType(address.type, [address.type])
        return builder.asm(barrier_type, "", "=r,0,~{memory}", [address], side_effect=True)

    return types.int64(value), generate_code
