"""The `Agent` protocol, and the Python loop that runs any object that implements it."""

import copy
import inspect
import sys
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import gymnasium as gym
import numpy as np

from fastabs._numba.random import RandomState
from fastabs._utils import progress
from fastabs._utils.errors import DivergenceError, InputError
from fastabs._utils.validation import check_real
from fastabs.rl.core.episode_kernels import sample_reset_seed
from fastabs.rl.core.episodes import check_limits
from fastabs.rl.core.spaces import Spaces, as_vector, check_env
from fastabs.rl.core.trajectories import History, Trajectory


@runtime_checkable
class Agent(Protocol):
    """What `train_agent` and `run_suite` need of your own agent. It does not have to inherit from this class.

    Observations and actions are those of the environment, in any space. Four additions are optional:
    a method `end_episode()`, which is called after every episode; a parameter `greedy` of `act`, which is
    true in evaluations; and parameters `mask` of `act` and `next_mask` of `update`, for `info["action_mask"]`.

    Examples
    --------
    >>> from fastabs import Agent
    >>> class PushRight:
    ...     def act(self, state):
    ...         return 2
    ...
    ...     def update(self, state, action, reward, next_state, next_action, terminated):
    ...         pass
    >>> isinstance(PushRight(), Agent)
    True
    """

    def __init__(self) -> None:
        """Without this, a subclass with no constructor would appear to accept any arguments."""

    def act(self, state: Any) -> Any:
        """Choose an action.

        Parameters
        ----------
        state : observation
            An observation of the environment.

        Returns
        -------
        action
            An element of the environment's action space.
        """

    def update(
        self, state: Any, action: Any, reward: float, next_state: Any, next_action: Any, terminated: bool
    ) -> None:
        """Learn from one transition.

        Parameters
        ----------
        state, action, reward, next_state
            The transition.
        next_action : action or None
            The result of `act(next_state)`, which is taken next unless the episode was truncated. It is None
            if `terminated`.
        terminated : bool
            Whether `next_state` is terminal. It is false after a truncation.
        """


def run_agent(
    env: gym.Env,
    agent: Any,
    seeds: RandomState,
    episodes: int | None,
    steps: int | None = None,
    record: list[Trajectory] | None = None,
    max_episode_steps: int = sys.maxsize,
    *,
    learns: bool = True,
    greedy: bool = False,
) -> History:
    """Run as `run_episodes` does, but through the methods `act`, `update` and `end_episode` of `agent`."""
    episodes, steps = check_limits(episodes, steps, record)
    if missing := [name for name in ("act", "update")[: 1 + learns] if not callable(getattr(agent, name, None))]:
        raise InputError(f"agent must have the methods act and update, but {agent!r} has no {missing[0]}")
    spaces = None if record is None else Spaces.from_env(env, needs_index=False)
    act = _bind_options(agent.act, "mask", **{"greedy": True} if greedy else {})
    update = _bind_options(agent.update, "next_mask") if learns else None
    rows: list[tuple[int, float, bool]] = []
    steps_left, cut_short = sys.maxsize if steps is None else steps, False
    check_env(env)
    with progress.track_task(
        "Running episodes", *((episodes, "episodes") if steps is None else (steps, "steps"))
    ) as advance:
        while len(rows) != episodes and steps_left:
            transitions: list[Any] | None = None if spaces is None else []
            step_limit = min(steps_left, max_episode_steps)
            try:
                *row, truncated, state = _run_episode(
                    env, act, update, sample_reset_seed(seeds), step_limit, transitions
                )
            except DivergenceError as error:
                error.history = _make_history(rows, False)
                raise
            if hasattr(agent, "end_episode"):
                agent.end_episode()
            step_count, _, terminated = row
            rows.append(tuple(row))
            steps_left, cut_short = (
                steps_left - step_count,
                not (terminated or truncated or step_count == max_episode_steps),
            )
            if record is not None and spaces is not None and transitions:
                record.append(_make_trajectory(transitions, spaces, state, terminated))
            advance(1 if steps is None else step_count)
    return _make_history(rows, cut_short)


def _run_episode(
    env: gym.Env,
    act: Callable[..., Any],
    update: Callable[..., Any] | None,
    seed: int,
    step_limit: int,
    transitions: list[Any] | None,
) -> tuple[Any, ...]:
    """Return the step count, the return, `terminated`, `truncated` and the final observation."""
    state, info = env.reset(seed=seed)
    state = _copy_mutable(state)
    action, step_count, episode_return = _copy_mutable(act(info.get("action_mask"), state)), 0, 0.0
    while True:
        next_state, reward, terminated, truncated, info = env.step(action)
        next_state, reward, terminated = (
            _copy_mutable(next_state),
            check_real("the reward", float(reward)),
            bool(terminated),
        )
        step_count, episode_return, mask = step_count + 1, episode_return + reward, info.get("action_mask")
        is_done = terminated or truncated or step_count == step_limit
        if is_done and mask is not None and not any(map(np.any, mask)):
            mask = None  # The mask of a final state may be all zeros.
        if transitions is not None:
            transitions.append((state, action, reward))
        needs_action = not terminated and (update is not None or not is_done)
        next_action = _copy_mutable(act(mask, next_state)) if needs_action else None
        if update is not None:
            update(mask, state, action, reward, next_state, next_action, terminated)
        if is_done:
            return step_count, episode_return, terminated, truncated, next_state
        state, action = next_state, next_action


def _copy_mutable(value: Any) -> Any:
    """An environment or an agent may reuse one buffer, which would make consecutive values identical."""
    if isinstance(value, np.ndarray):
        return value.copy()
    return copy.deepcopy(value) if isinstance(value, dict | list | tuple) else value


def _bind_options(method: Callable[..., Any], mask_name: str, **options: Any) -> Callable[..., Any]:
    """Return `call(mask, *arguments)`, which passes `method` the mask and the `options` that it accepts."""
    parameters = inspect.signature(method).parameters
    accepts_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    options = {name: value for name, value in options.items() if accepts_any or name in parameters}
    has_mask = mask_name in parameters

    def call_method(mask: Any, *arguments: Any) -> Any:
        if has_mask or (accepts_any and mask is not None):
            return method(*arguments, **{mask_name: mask}, **options)
        return method(*arguments, **options)

    return call_method


def _make_history(rows: list[tuple[int, float, bool]], cut_short: bool) -> History:
    steps, returns, terminated = np.array(rows, float).reshape(-1, 3).T
    return History(steps.astype(np.int64), returns.copy(), terminated.astype(bool), cut_short)


def _make_trajectory(transitions: list[Any], spaces: Spaces, final_state: Any, terminated: bool) -> Trajectory:
    states, actions, rewards = zip(*transitions, strict=True)
    vectors = np.array([as_vector("the observation", state) for state in (*states, final_state)])
    check_action = spaces.check_action if spaces.vector_space is None else spaces.check_action_vector
    action_array = np.array([check_action(action, "the agent's action") for action in actions])
    return Trajectory(vectors[:-1], action_array, np.array(rewards), vectors[-1], terminated)
