"""The compiler flags of each type of kernel."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numba
from numba.core import event
from numba.core.compiler import Compiler
from numba.extending import register_jitable

from fastabs._numba.cache import enable_cache
from fastabs._utils import progress

# These two only save time, and rest on Numba's private classes, so stock Numba is the fallback.
try:
    from fastabs._numba.inlining import register_helper
    from fastabs._numba.pipeline import StepCompiler
except ImportError, AttributeError:
    StepCompiler = Compiler  # type: ignore[misc]

    def register_helper(function: Callable[..., Any], *, nrt: bool) -> None:
        register_jitable(error_model="numpy", fastmath=False, _nrt=nrt)(function)


# Without an explicit fastmath=False, a kernel inherits the flag of the first user function that calls it.
OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": False, "no_cfunc_wrapper": True}
# Lets sums vectorise and fuse. Never "nnan" or "ninf", which would drop NaN checks.
_FASTMATH_FLAGS = {"reassoc", "contract", "nsz"}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    return enable_cache(numba.njit(**OPTIONS)(function))


def no_nrt_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """A `kernel` that allocates nothing, compiled without the reference counting of Numba's runtime (NRT)."""
    return enable_cache(numba.njit(_nrt=False, **OPTIONS)(function))


def step_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """A `no_nrt_kernel` for the work of one step, whose short loops stay rolled."""
    return enable_cache(numba.njit(_nrt=False, pipeline_class=StepCompiler, **OPTIONS)(function))


def gil_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """A `no_nrt_kernel` that holds the GIL, so that threads can share its scratch buffers."""
    return enable_cache(numba.njit(_nrt=False, **OPTIONS | {"nogil": False})(function))


def fastmath_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """A `kernel` whose floating-point operations may be reordered and fused."""
    options = OPTIONS | {"fastmath": _FASTMATH_FLAGS}
    return enable_cache(numba.njit(pipeline_class=StepCompiler, **options)(function))


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Register a function that only kernels call; LLVM inlines it into them."""
    register_helper(function, nrt=True)
    return function


def no_nrt_helper[Function: Callable[..., Any]](function: Function) -> Function:
    """A `helper` that allocates nothing, and counts no references even in a kernel that does."""
    register_helper(function, nrt=False)
    return function


class _CompilationListener(event.Listener):
    """Shows a status line during compilation. Numba compiles under one lock, so events nest."""

    def __init__(self) -> None:
        self._depth = 0
        self._status = ExitStack()

    def on_start(self, event: Any) -> None:
        if self._depth == 0:
            self._status.enter_context(progress.show_status("Compiling (first use only)"))
        self._depth += 1

    def on_end(self, event: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._status.close()


event.register("numba:compile", _CompilationListener())
