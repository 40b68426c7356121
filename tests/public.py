"""Enumeration of the package's public API."""

import inspect
from functools import cached_property
from importlib import import_module

PACKAGES = ("fastabs", "fastabs.envs", "fastabs.kernels", "fastabs.plots")


def get_public_objects():
    modules = map(import_module, PACKAGES)
    return {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}


def get_public_members(cls):
    """Return the public methods and properties of `cls` that are defined in this package."""
    members = {}
    for base in reversed(cls.__mro__ if inspect.isclass(cls) else ()):
        if base.__module__.startswith("fastabs"):
            members |= {
                name: getattr(cls, name)
                for name, member in vars(base).items()
                if not name.startswith("_")
                and (inspect.isroutine(member) or isinstance(member, property | cached_property))
                and type(member).__module__ != "collections"  # The fields of a NamedTuple.
            }
    return members
