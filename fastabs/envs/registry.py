"""Gymnasium's entry points. `gym.make` adds the time limit as a wrapper, which its callers can change.

The names `single`, `vector` and `kind` are stored in serialised `EnvSpec`s, so they must not change.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import gymnasium as gym

from fastabs.envs.acrobot import Acrobot
from fastabs.envs.cart_pole import CartPole
from fastabs.envs.mountain_car import ContinuousMountainCar, MountainCar
from fastabs.envs.pendulum import ContinuousPendulum, Pendulum
from fastabs.envs.pinball import Pinball
from fastabs.envs.playroom import OPTION_STEP_LIMIT, TASK_STEP_LIMIT, Playroom
from fastabs.envs.puddle_world import PuddleWorld
from fastabs.rl.core.compiled_env import CompiledEnv
from fastabs.rl.core.vector_env import CompiledVectorEnv


class _Entry(NamedTuple):
    env_class: Any
    step_limit: int
    reward_threshold: float | None = None  # The value that Gymnasium registers, if any.


_ENTRIES = {
    "Playroom": _Entry(Playroom, TASK_STEP_LIMIT),
    "MountainCar": _Entry(MountainCar, 200, -110.0),
    "Acrobot": _Entry(Acrobot, 500, -100.0),
    "CartPole": _Entry(CartPole, 500, 475.0),
    "Pendulum": _Entry(Pendulum, 200),
    "ContinuousMountainCar": _Entry(ContinuousMountainCar, 999, 90.0),
    "ContinuousPendulum": _Entry(ContinuousPendulum, 200),
    "PuddleWorld": _Entry(PuddleWorld, 1000),
    "Pinball": _Entry(Pinball, 1000),
}


def single(kind: str, **settings: Any) -> CompiledEnv:
    # An id has one registered limit, so the environment itself enforces an option's shorter limit.
    return _ENTRIES[kind].env_class(max_episode_steps=OPTION_STEP_LIMIT if settings.get("goal") else None, **settings)


# From this, `gym.make` adds the modes "human" and "rgb_array_list".
single.metadata = {"render_modes": ["rgb_array"]}  # type: ignore[attr-defined]


def vector(
    num_envs: int,
    kind: str,
    max_episode_steps: int | None = None,
    wrappers: Sequence[Any] = (),
    vector_kwargs: dict[str, Any] | None = None,
    disable_env_checker: bool | None = None,
    **settings: Any,
) -> gym.vector.VectorEnv:
    """Return a `CompiledVectorEnv`, or a `SyncVectorEnv` if the arguments require Python code per step."""
    name, keywords = f"fastabs/{kind}-v0", dict(vector_kwargs or {})
    if "autoreset_mode" in settings:
        keywords["autoreset_mode"] = settings.pop("autoreset_mode")
    if wrappers or keywords.keys() - {"autoreset_mode"} or settings.get("render_mode") not in (None, "rgb_array"):
        settings |= {"max_episode_steps": max_episode_steps, "disable_env_checker": disable_env_checker}
        return gym.make_vec(name, num_envs, "sync", keywords, wrappers, **settings)
    env: Any = gym.make(name, max_episode_steps=-1, **settings).unwrapped
    if max_episode_steps is None:
        max_episode_steps = _ENTRIES[kind].step_limit
    return CompiledVectorEnv(env, num_envs, max_episode_steps=max_episode_steps, **keywords)


class _SpecKwargs(dict[str, Any]):
    """`EnvSpec.kwargs` that forward `make_vec`'s `wrappers` and `vector_kwargs` to `vector`.

    Gymnasium rejects both arguments for an id with a vector entry point. Before that check it passes each
    as the default of `kwargs.pop`, where this class captures it.
    """

    _uses_vector_entry_point = False

    def pop(self, key: str, default: Any = None) -> Any:
        value = super().pop(key, default)
        if key == "vectorization_mode":
            self._uses_vector_entry_point = getattr(value, "value", value) in (None, "vector_entry_point")
        elif key in ("wrappers", "vector_kwargs") and value and self._uses_vector_entry_point:
            self[key] = value
            return {}
        return value

    def copy(self) -> Self:
        return type(self)(self)


def register_envs() -> None:
    for kind, entry in _ENTRIES.items():
        gym.register(
            f"fastabs/{kind}-v0",
            entry_point=f"{__name__}:single",
            vector_entry_point=f"{__name__}:vector",
            max_episode_steps=entry.step_limit,
            reward_threshold=entry.reward_threshold,
            kwargs=_SpecKwargs(kind=kind),
        )
