"""Read-only attributes and arrays, so that an assignment either takes effect or raises."""

from typing import Any

import numpy as np


class ReadOnlyAttributes:
    """Rejects assigning or deleting a public attribute, unless it is a property with a setter."""

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and getattr(getattr(type(self), name, None), "fset", None) is None:
            raise self._make_error(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if not name.startswith("_"):
            raise self._make_error(name)
        super().__delattr__(name)

    def _make_error(self, name: str) -> AttributeError:
        class_name = type(self).__name__
        if hasattr(type(self), name) or name in vars(self):
            return AttributeError(f"{class_name}.{name} cannot be changed: make a new {class_name}")
        return AttributeError(f"{class_name} has no attribute {name!r}", name=name, obj=self)


def as_readonly[Array: np.ndarray](array: Array) -> Array:
    """Return a read-only view. A copy would accept writes that have no effect."""
    view = array.view()
    view.flags.writeable = False
    return view
