"""On every public class, a mutation either takes effect or raises, and never crashes the interpreter."""

import contextlib
import inspect
import numbers
import warnings
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from tests.public import get_public_objects

EXAMPLES = {
    f"{path.stem.removeprefix('examples_')}-{index}": example
    for path in sorted(Path(__file__).parent.glob("examples_*.py"))
    for index, example in enumerate(import_module(f"tests.contract.{path.stem}").EXAMPLES)
}
parametrize_examples = pytest.mark.parametrize("example", EXAMPLES.values(), ids=list(EXAMPLES))
REJECTION_ERRORS = (AttributeError, TypeError, ValueError)
INVALID_VALUES = (None, -1, 10**6, np.nan, "text", np.zeros(0), np.full((3, 1001), 10**9))


def get_data_attributes(instance):
    """Return the public attributes that are not methods."""
    attributes = {}
    for name in dir(instance):
        if not name.startswith("_") and not inspect.isroutine(getattr(type(instance), name, None)):
            with contextlib.suppress(*REJECTION_ERRORS):
                attributes[name] = getattr(instance, name)
    return attributes


def find_arrays(value, path="", depth=0):
    """Return every array that is reachable through public names, keyed by attribute path."""
    if isinstance(value, np.ndarray):
        return {path: value} if value.size and value.dtype.kind in "biufU" else {}
    if depth == 3:
        return {}
    if isinstance(value, list | tuple):
        children = dict(enumerate(value[:12]))
    elif isinstance(value, dict):
        children = value
    else:
        children = get_data_attributes(value) if not depth or type(value).__module__.startswith("fastabs") else {}
    nested_arrays = (find_arrays(child, f"{path}.{name}", depth + 1) for name, child in children.items())
    return {name: array for child_arrays in nested_arrays for name, array in child_arrays.items()}


def perturb_value(value):
    if isinstance(value, bool | np.bool_):
        return not value
    if isinstance(value, numbers.Integral):
        return value // 2 if value > 1 else value + 1
    if isinstance(value, numbers.Real):
        return value / 2 if value and np.isfinite(value) else 0.5
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufU":
        if value.dtype.kind == "f":
            return value / 2 + np.linspace(0.01, 0.02, value.size).reshape(value.shape)
        return np.full_like(value, "?") if value.dtype.kind == "U" else (value ^ True).astype(value.dtype)
    return object()


def are_equal(first, second):
    try:
        np.testing.assert_equal(first, second)
    except AssertionError:
        return False
    return True


def is_ignored(example, instance, baseline):
    """Return whether an accepted mutation had no effect. A later ValueError counts as an effect."""
    try:
        return are_equal(example.use(instance), baseline)
    except ValueError:
        return False


@parametrize_examples
def test_assignment_takes_effect_or_raises(example):
    baseline, ignored = example.use(example.make()), []
    assert are_equal(example.use(example.make()), baseline), "the example is not deterministic"
    instance = example.make()
    for name, value in get_data_attributes(example.make()).items():
        new_value = example.changes[name] if name in example.changes else perturb_value(value)
        try:
            setattr(instance, name, new_value)
        except REJECTION_ERRORS:
            assert name not in example.changes
            continue
        if is_ignored(example, instance, baseline):
            ignored.append(name)
        instance = example.make()
    assert not ignored, f"{type(instance).__name__} accepts and ignores these"
    assert are_equal(example.use(instance), baseline), "a rejected assignment changed the state"


@parametrize_examples
def test_array_write_takes_effect_or_raises(example):
    baseline, ignored = example.use(example.make()), []
    for path, array in find_arrays(example.make()).items():
        if array.flags.writeable:
            instance = example.make()
            find_arrays(instance)[path][...] = perturb_value(array)
            if is_ignored(example, instance, baseline):
                ignored.append(path)
    assert not ignored, f"{type(instance).__name__} accepts and ignores writes to these"


@parametrize_examples
def test_invalid_mutation_does_not_crash(example):
    def use_ignoring_errors(instance):
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
            example.use(instance)

    baseline, instance = example.use(example.make()), example.make()
    for name in get_data_attributes(instance):
        for value in INVALID_VALUES:
            with contextlib.suppress(*REJECTION_ERRORS):
                setattr(instance, name, value)
                use_ignoring_errors(instance)
                instance = example.make()
    for path, array in find_arrays(instance).items():
        if array.flags.writeable and array.dtype.kind in "if":
            for value in (10**9, -(10**9), *([np.nan] if array.dtype.kind == "f" else [])):
                instance = example.make()
                find_arrays(instance)[path][...] = np.array(value).astype(array.dtype)
                use_ignoring_errors(instance)
    assert are_equal(example.use(example.make()), baseline), "instances share mutable state"


def test_examples_cover_public_classes():
    instances = [example.make() for example in EXAMPLES.values()]
    classes = {
        name: cls
        for name, cls in get_public_objects().items()
        if inspect.isclass(cls) and not issubclass(cls, BaseException)
    }
    assert not [name for name, cls in classes.items() if not any(isinstance(instance, cls) for instance in instances)]
