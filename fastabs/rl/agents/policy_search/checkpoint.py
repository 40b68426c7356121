"""Converts a scheduler to named arrays and back. Its public attributes are its state, and their names the keys."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from fastabs._utils.errors import InputError


def flatten_state(value: Any, key: str = "state") -> dict[str, np.ndarray]:
    """A list holds blocks of rows, and is stored as their concatenation."""
    if isinstance(value, list):
        return {key: np.concatenate(value) if value else np.zeros(0)}
    if isinstance(value, np.ndarray | int | float):
        return {key: np.asarray(value)}
    children = (flatten_state(child, f"{key}.{name}") for name, child in _get_children(value).items())
    return {name: array for arrays in children for name, array in arrays.items()}


def restore_state(template: Any, arrays: dict[str, np.ndarray], key: str = "state") -> Any:
    """Return the state in `arrays`. `template` is a new object with the same settings, and may be modified."""
    if isinstance(template, list):
        return [arrays[key]] if arrays[key].size else []
    if isinstance(template, np.ndarray | int | float):
        array = arrays[key].astype(np.asarray(template).dtype)
        if array.shape != np.shape(template) or not np.isfinite(array).all():
            raise InputError(f"{key} must be finite and have shape {np.shape(template)}, but has shape {array.shape}")
        return array if isinstance(template, np.ndarray) else array.item()
    children = {name: restore_state(child, arrays, f"{key}.{name}") for name, child in _get_children(template).items()}
    if isinstance(template, tuple):
        return tuple(children.values())
    if is_dataclass(template) and not isinstance(template, type):
        return replace(template, **children)
    vars(template).update(children)
    return template


def _get_children(value: Any) -> dict[Any, Any]:
    if isinstance(value, tuple):
        return dict(enumerate(value))
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return {name: child for name, child in vars(value).items() if not name.startswith("_")}
