"""Users' subclasses of built-in classes."""

from typing import Any

from fastabs._utils.readonly import ReadOnlyAttributes


def find_builtin_class(cls: type) -> type | None:
    """Return the most derived class of this package in the MRO of `cls`. A protocol does not count."""
    builtin_classes = (base for base in cls.__mro__ if str(base.__module__).startswith("fastabs."))
    return next((base for base in builtin_classes if not getattr(base, "_is_protocol", False)), None)


def has_overrides(instance: Any, *names: str) -> bool:
    """Return whether the user's subclass of `instance` overrides any of the built-in methods `names`."""
    cls, builtin_class = type(instance), find_builtin_class(type(instance))
    return builtin_class not in (cls, None) and any(
        hasattr(builtin_class, name) and getattr(cls, name) is not getattr(builtin_class, name) for name in names
    )


class SubclassAttributes(ReadOnlyAttributes):
    """A user's subclass may add attributes. On a built-in class, an unknown name is a typo."""

    def __setattr__(self, name: str, value: Any) -> None:
        (object.__setattr__ if self._is_user_attribute(name) else ReadOnlyAttributes.__setattr__)(self, name, value)

    def __delattr__(self, name: str) -> None:
        (object.__delattr__ if self._is_user_attribute(name) else ReadOnlyAttributes.__delattr__)(self, name)

    def _is_user_attribute(self, name: str) -> bool:
        builtin_class = None if name.startswith("_") else find_builtin_class(type(self))
        return builtin_class not in (type(self), None) and not hasattr(builtin_class, name)
