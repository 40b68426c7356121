"""Traverse the data and the user-defined code that an object refers to."""

import dis
import hashlib
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from gymnasium.utils import EzPickle

from fastabs._numba.snapshot import get_python_function, resolve_lazy_import
from fastabs._utils.subclassing import find_builtin_class

DEFINITION_TYPES = (FunctionType, type, ModuleType)
SCALAR_TYPES = (type(None), int, float, complex, str, bytes, np.generic)
# This package and its dependencies. Their code is identified by name, so that an upgrade keeps checkpoints valid.
_LIBRARIES = sys.stdlib_module_names | {"fastabs", "fastabs_ext", "gymnasium", "llvmlite", "numba", "numpy", "scipy"}


class Variable(NamedTuple):
    """A named value. Unless `is_data`, only the code that it refers to identifies it, and not its numbers."""

    name: str
    value: Any
    is_data: bool = True


def iterate_parts(value: Any, is_data: bool = True) -> Iterator[tuple[Any, bool]]:
    """Yield `value` and its contents in preorder, each with its `is_data`. Definitions are leaves."""
    stack, visited = [(value, is_data)], {}
    while stack:
        part, is_data = stack.pop()
        part = get_python_function(resolve_lazy_import(part))
        if isinstance(part, SCALAR_TYPES + DEFINITION_TYPES):
            yield part, is_data
        elif id(part) not in visited:
            visited[id(part)] = part  # The reference keeps the id of a temporary object from being reused.
            yield part, is_data
            if find_builtin_class(type(part)) and hasattr(part, "__dict__"):
                stack += [(each.value, each.is_data) for each in reversed(list_attributes(part))]
            else:
                is_data = is_data or is_user_module(type(part).__module__)
                stack += [(child, is_data) for child in reversed(_list_children(part))]


def iterate_variables(roots: list[Variable]) -> Iterator[tuple[str, list[Any]]]:
    """Yield the name and the parts of each root, and of each variable of the code that is reachable from it."""
    queue, visited = deque(roots), set()
    while queue:
        variable, parts = queue.popleft(), []
        for part, is_data in iterate_parts(variable.value, variable.is_data):
            if isinstance(part, DEFINITION_TYPES) and (part, is_data) not in visited:
                visited.add((part, is_data))
                queue += _list_definition_variables(part, is_data)
            if is_data:
                parts.append(part)
        yield variable.name, parts


def list_attributes(instance: Any) -> list[Variable]:
    """List the class and the attributes of `instance`. This package's own attributes may hold addresses."""
    cls, builtin_class = type(instance), find_builtin_class(type(instance))
    attributes = vars(instance) if hasattr(instance, "__dict__") else {"state": instance}
    return [Variable("__class__", cls)] + [
        Variable(name, value, builtin_class is None or (builtin_class is not cls and not name.startswith("_")))
        for name, value in attributes.items()
    ]


def is_user_module(module_name: str | None) -> bool:
    package = str(module_name).partition(".")[0]
    return package not in _LIBRARIES and not package.startswith("_cython_")  # The module of Cython's own types.


def _list_children(value: Any) -> list[Any]:
    match value:
        case np.ndarray():
            return value.ravel().tolist() if value.dtype.hasobject else []
        case dict():
            return [type(value), len(value), *value, *value.values()]
        case list() | tuple():
            return [type(value), len(value), *value]
        case set() | frozenset():
            return sorted(value, key=repr)
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable]
        case MethodType():
            return [value.__func__, value.__self__]
        case property():
            return [value.fget, value.fset]
        case cached_property():
            return [value.func]
        case BuiltinFunctionType() if isinstance(value.__self__, ModuleType):
            return [value.__name__, value.__self__]
    if callable(value) or isinstance(value, classmethod):
        with suppress(AttributeError):
            return [value.__wrapped__]
    if not isinstance(value, EzPickle):  # It is pickled as its constructor's arguments.
        with suppress(Exception):
            reduction = value.__reduce_ex__(4)
            if isinstance(reduction, str):  # The name of a global, such as a function of an extension module.
                return [reduction, sys.modules.get(getattr(value, "__module__", ""))]
            return [type(value), *(list(each) if isinstance(each, Iterator) else each for each in reduction)]
    return [type(value), getattr(value, "__dict__", None)]


def _list_definition_variables(definition: Any, is_data: bool) -> list[Variable]:
    """List what the behaviour of a function, class or module depends on."""
    variables = []
    if isinstance(definition, FunctionType):
        module_name = definition.__globals__.get("__name__")
        for name, cell in zip(definition.__code__.co_freevars, definition.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                variables.append(Variable(name, cell.cell_contents, is_data))
    else:
        module_name = definition.__module__ if isinstance(definition, type) else definition.__name__
    if not is_user_module(module_name):
        return variables
    if (digest := _hash_installed_code(str(module_name))) is not None:
        return [*variables, Variable(f"{module_name}:", digest)]
    if isinstance(definition, FunctionType):
        members = {"": [definition.__code__, definition.__defaults__, definition.__kwdefaults__]}
        members |= _get_referenced_globals(definition.__code__, definition.__globals__)
    else:
        members = {"": getattr(definition, "__bases__", [])} | {
            name: value
            for name, value in vars(definition).items()
            if not name.startswith("__") or isinstance(value, FunctionType)
        }
    return variables + [Variable(f"{module_name}:{name}", value) for name, value in members.items()]


def _get_referenced_globals(code: CodeType, namespace: dict[str, Any]) -> dict[str, Any]:
    """Return the globals that `code` reads, and the modules that it imports, by name."""
    values: dict[str, Any] = {}
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in namespace:
            values[name] = namespace[name]
        elif instruction.opname == "IMPORT_NAME":
            for module_name in (name, f".{name}", f"..{name}"):  # The level is an earlier instruction's operand.
                with suppress(Exception):
                    values[f"import {module_name}"] = import_module(module_name, namespace.get("__package__"))
                    break
        elif isinstance(name, CodeType):
            values |= _get_referenced_globals(name, namespace)
    return values


def _hash_installed_code(module_name: str) -> bytes | None:
    """Hash an extension module, or the package of an installed module. Return None for other modules."""
    file_name = getattr(sys.modules.get(module_name), "__file__", None) or ""
    parts = Path(file_name).parts
    for directory in {"site-packages", "dist-packages"}.intersection(parts):
        return _hash_files(Path(*parts[: parts.index(directory) + 2]))
    return _hash_files(Path(file_name)) if file_name.endswith(tuple(EXTENSION_SUFFIXES)) else None


@cache
def _hash_files(path: Path) -> bytes:
    files = sorted(path.rglob("*.py")) if path.is_dir() else [path]
    return hashlib.sha256(b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files)).digest()
