"""Built-in and user-defined functions that kernels call by address."""

from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from types import FunctionType
from typing import Any, Self

import numba

from fastabs._numba.addresses import get_function_address
from fastabs._numba.snapshot import compile_snapshot, get_python_function, is_builtin_kernel, snapshot_globals
from fastabs._utils.errors import InputError


class CompiledFunction:
    """`function` with a snapshot of its globals, compiled for `signature` on first use."""

    def __init__(self, name: str, function: Callable[..., Any], signature: Any) -> None:
        if not isinstance(get_python_function(function), FunctionType):
            raise InputError(f"{name} must be a Numba function, not {function!r}")
        self.is_builtin = is_builtin_kernel(function)
        self._name, self._signature = name, signature
        self._function = function if self.is_builtin else self._call_compiler(snapshot_globals, function)

    @cached_property
    def dispatcher(self) -> Any:
        return (
            self._function
            if self.is_builtin
            else self._call_compiler(compile_snapshot, self._function, self._signature)
        )

    @cached_property
    def address(self) -> int:
        return get_function_address(self.dispatcher, self._signature)

    def _call_compiler(self, compiler: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return compiler(*arguments)
        except (numba.NumbaError, TypeError) as error:
            raise InputError(f"Numba cannot compile {self._name} as {self._signature}: {error}") from None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Numba pickles a function by value, which would bypass a built-in kernel's disk cache.
        python_function = get_python_function(self._function)
        function = (python_function.__module__, python_function.__name__) if self.is_builtin else self._function
        return _unpickle_function, (self._name, function, self._signature)


def _unpickle_function(name: str, function: Any, signature: Any) -> CompiledFunction:
    if isinstance(function, tuple):
        function = getattr(import_module(function[0]), function[1])
    return CompiledFunction(name, function, signature)
