"""Copies of agents and environments, on which an evaluation runs without changing what training will do."""

import copy
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import EzPickle

from fastabs.rl.core.object_graph import DEFINITION_TYPES, SCALAR_TYPES, Variable, iterate_parts, iterate_variables

_GENERATOR_TYPES = (np.random.BitGenerator, np.random.RandomState, random.Random)


def list_layers(env: Any) -> list[gym.Env]:
    """List the wrappers of `env` from the outermost, and then the base environment."""
    return [env, *list_layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def map_layers(source: gym.Env, target: gym.Env) -> dict[int, Any]:
    """Return a `deepcopy` memo that replaces each layer of `source` with that of `target`."""
    return dict(zip(map(id, list_layers(source)), list_layers(target), strict=False))


@contextmanager
def preserve_generators(generators: Iterable[Any] = ()) -> Iterator[None]:
    """On exit, restore `generators` and the global generators of Python, NumPy and PyTorch."""
    with ExitStack() as stack:
        for generator in (random, np.random, *generators):
            if isinstance(generator, np.random.BitGenerator):
                stack.callback(setattr, generator, "state", generator.state)
            elif hasattr(generator, "get_state"):
                stack.callback(generator.set_state, generator.get_state(legacy=False))
            else:
                stack.callback(generator.setstate, generator.getstate())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


@contextmanager
def isolate_agent(agent: Any, memo: dict[int, Any], rng: np.random.Generator) -> Iterator[Any]:
    """Yield a deep copy of `agent`, with every generator that it can reach reseeded from `rng`.

    `memo` is a `deepcopy` memo of environments. Generators that the copy shares are restored on exit.
    """
    shared = [type(agent), *(env.action_space for env in memo.values())]
    shared += [part.np_random for part, _ in iterate_parts(shared) if isinstance(part, gym.Space)]  # They are lazy.
    shared += [value for value in getattr(agent, "__dict__", {}).values() if isinstance(value, FunctionType)]
    try:
        clone = copy.deepcopy(agent, copies := dict(memo))
    except Exception:  # Share what cannot be copied, such as an open file or a lock.
        copies = memo | {id(part): part for part, _ in iterate_parts(agent) if not _is_copyable(part)}
        clone = copy.deepcopy(agent, copies)
    shared_parts = [part for _, parts in iterate_variables([Variable("", shared)]) for part in parts]
    shared_generators = _select_generators(shared_parts)
    with preserve_generators(shared_generators):
        for generator in (random, np.random, *shared_generators, *_select_generators(copies.values())):
            if isinstance(generator, np.random.BitGenerator):
                with suppress(TypeError):  # A subclass may have another constructor.
                    generator.state = type(generator)(rng.integers(2**32)).state
            else:
                generator.seed(int(rng.integers(2**32)))
        yield clone


def _select_generators(objects: Iterable[Any]) -> list[Any]:
    return [
        each for each in objects if isinstance(each, _GENERATOR_TYPES) and not isinstance(each, random.SystemRandom)
    ]


def _is_copyable(part: Any) -> bool:
    """Return whether `deepcopy` accepts `part` itself, whatever it contains."""
    if isinstance(part, SCALAR_TYPES + DEFINITION_TYPES):
        return isinstance(part, SCALAR_TYPES)
    try:
        part.__deepcopy__({}) if hasattr(part, "__deepcopy__") else part.__reduce_ex__(4)
    except Exception:
        return False
    return True


def _get_copyable_attributes(instance: Any, memo: dict[int, Any]) -> dict[str, Any]:
    """Return the attributes of `instance` that `deepcopy` accepts."""
    attributes = {}
    for name, value in vars(instance).items():
        with suppress(Exception):
            if not _is_swig_object(value):
                copy.deepcopy(value, dict(memo))
                attributes[name] = value
    return attributes


@contextmanager
def borrow_state(target: gym.Env, source: gym.Env) -> Iterator[None]:
    """Give each layer of `target` a copy of the state of `source`'s, until exit.

    `target` keeps its own functions, which may be closures over it, and whatever cannot be copied.
    """
    memo = map_layers(source, target)
    with ExitStack() as stack:
        for source_layer, layer in zip(list_layers(source), list_layers(target), strict=False):
            for name, value in list(vars(source_layer).items()):
                if _is_swig_object(value) or (isinstance(value, FunctionType) and name in vars(layer)):
                    continue
                with suppress(Exception):
                    value = copy.deepcopy(value, attempt_memo := dict(memo))
                    memo = attempt_memo  # A failed attempt leaves incomplete copies in its memo.
                    if name in vars(layer):
                        stack.callback(vars(layer).__setitem__, name, vars(layer)[name])
                    vars(layer)[name] = value
            _set_native_properties(layer, _get_native_properties(source_layer))
        yield


class EnvTemplate:
    """A picklable factory of copies of `env`.

    An `EzPickle` layer is copied by calling its constructor again, so later changes are applied to the copy.
    """

    def __init__(self, env: gym.Env) -> None:
        self._env, memo = env, map_layers(env, env)
        self._changes = [
            (layer, _get_copyable_attributes(layer, memo), _get_native_properties(layer))
            for layer in list_layers(env)
            if isinstance(layer, EzPickle)
        ]

    def __call__(self) -> gym.Env:
        env, changes = copy.deepcopy((self._env, self._changes))
        for layer, attributes, properties in changes:
            vars(layer).update(attributes)
            _set_native_properties(layer, properties)
        return env


def _is_swig_object(value: Any) -> bool:
    """Box2D's objects cannot be copied, and an attempt leaves an incomplete object whose destructor fails."""
    return hasattr(type(value), "thisown")


def _get_native_properties(layer: gym.Env) -> dict[tuple[str, str], Any]:
    """Read the numeric properties of the SWIG objects of `layer`, such as a Box2D world's gravity."""
    values = {}
    for name, value in vars(layer).items():
        for key in dir(type(value)) if _is_swig_object(value) else ():
            if getattr(getattr(type(value), key), "fset", None) and key != "thisown":
                with suppress(Exception):
                    values[name, key] = np.asarray(getattr(value, key)).astype(float, casting="safe").tolist()
    return values


def _set_native_properties(layer: gym.Env, values: dict[tuple[str, str], Any]) -> None:
    current = _get_native_properties(layer)
    for (name, key), value in values.items():
        if current.get((name, key), value) != value:
            setattr(vars(layer)[name], key, value)
