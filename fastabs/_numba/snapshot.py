"""Users' Numba functions, rebuilt from their Python source with index checks and without any cache.

Numba treats a global as a constant, and keeps a helper's first build. So we compile a snapshot: a copy of the
function with the current values of its globals and closure, and a snapshot of each `@njit` helper it calls.
"""

import types
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakKeyDictionary

import numba
import numpy as np
from numba.extending import is_jitted

_snapshots: WeakKeyDictionary[Any, tuple[list[Hashable], Any]] = WeakKeyDictionary()
_builds: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


def get_python_function(function: Any) -> Any:
    """Return the Python function of a Numba dispatcher, or any other argument unchanged."""
    return function.py_func if is_jitted(function) else function


def resolve_lazy_import(value: Any) -> Any:
    """A namespace holds a proxy for a `lazy import` (Python 3.15) until Python code reads the name."""
    return value.resolve() if type(value) is getattr(types, "LazyImportType", None) else value


def is_builtin_kernel(function: Any) -> bool:
    return str(get_python_function(function).__module__).startswith("fastabs.")


def snapshot_globals(function: Callable[..., Any]) -> Any:
    """Return a snapshot of `function`, which is the same object until a value that it reads changes."""
    if numba.config.DISABLE_JIT:
        return function
    builder = _SnapshotBuilder()
    copy = builder.copy_function(function)
    if function not in _snapshots or _snapshots[function][0] != builder.values_read:
        builder.declare_signatures()
        _snapshots[function] = builder.values_read, copy
    return _snapshots[function][1]


def compile_snapshot(function: Any, signature: Any) -> Any:
    """Compile the snapshot `function` for `signature` only."""
    if numba.config.DISABLE_JIT:
        return function
    builds = _builds.setdefault(function, {})
    if signature not in builds:
        compiler = numba.jit(signature, locals=function.locals, **function.targetoptions)
        builds[signature] = compiler(function.py_func)
    return builds[signature]


class _SnapshotBuilder:
    def __init__(self) -> None:
        self.values_read: list[Hashable] = []
        self._copies: dict[Any, Any] = {}

    def copy_function(self, original: Any) -> Any:
        if original in self._copies:
            return self._copies[original]
        source = get_python_function(original)
        names, namespace = _list_code_names(source.__code__), {"__name__": source.__module__}
        cells = tuple(types.CellType() for _ in source.__closure__ or ())
        copy = types.FunctionType(source.__code__, namespace, source.__name__, source.__defaults__, cells)
        flags = {**getattr(original, "targetoptions", {}), "nopython": True, "nogil": True, "boundscheck": True}
        # Registered before its globals are copied, since it may be recursive.
        self._copies[original] = numba.jit(locals=getattr(original, "locals", {}), **flags)(copy)
        self.values_read.append(source.__code__)
        namespace |= self._copy_members(source.__globals__, names, ())
        for cell, original_cell in zip(cells, source.__closure__ or (), strict=True):
            cell.cell_contents = self._copy_value(original_cell.cell_contents, names, ())
        return self._copies[original]

    def declare_signatures(self) -> None:
        """A helper with declared signatures converts its arguments to them, so its copy must too."""
        for original, copy in reversed(list(self._copies.items())[1:]):
            if is_jitted(original) and not original._can_compile:
                for signature in original.nopython_signatures:
                    copy.compile(signature)
                copy.disable_compile()

    def _copy_members(self, owner: dict[str, Any], names: list[str], path: tuple[Any, ...]) -> dict[str, Any]:
        return {name: self._copy_value(owner[name], names, path) for name in names if name in owner}

    def _copy_value(self, value: Any, names: list[str], path: tuple[Any, ...]) -> Any:
        value = resolve_lazy_import(value)
        if is_jitted(value) and not is_builtin_kernel(value):
            return self.copy_function(value)
        if isinstance(value, types.ModuleType) and value not in path and not _is_library(value):
            # Under a name that cannot be imported, it is pickled with its contents.
            module = types.ModuleType(f"{value.__name__} (snapshot)")
            vars(module).update(self._copy_members(vars(value), names, (*path, value)))
            return module
        if isinstance(value, tuple):
            items = [self._copy_value(item, names, path) for item in value]
            return getattr(value, "_make", tuple)(items)
        if isinstance(value, np.ndarray):
            self.values_read.append((value.dtype, value.shape, value.tobytes()))
            return value.copy("K")
        # The copy keeps `value` alive, so no other object can take its id.
        is_scalar = isinstance(value, (int, float, complex, str, np.generic))
        self.values_read.append(repr(value) if is_scalar else id(value))
        return value


def _is_library(module: types.ModuleType) -> bool:
    """Numba identifies some functions of these libraries by their module object."""
    return module.__name__.partition(".")[0] in ("numpy", "numba", "math", "cmath", "fastabs")


def _list_code_names(code: types.CodeType) -> list[str]:
    inner = [name for part in code.co_consts if isinstance(part, types.CodeType) for name in _list_code_names(part)]
    return list(dict.fromkeys([*code.co_names, *inner]))
