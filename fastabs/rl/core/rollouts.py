"""Record episodes of a fixed policy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym

from fastabs._numba.addresses import StructBuffer
from fastabs._numba.random import RandomState, make_random_state
from fastabs._utils.errors import InputError
from fastabs._utils.seeds import Seed, make_generator
from fastabs._utils.subclassing import find_builtin_class, has_overrides
from fastabs._utils.validation import Floats, as_finite_array, check_real
from fastabs.rl.core import episode_kernels as loop
from fastabs.rl.core.episodes import AgentCallback, make_vector_action, run_episodes
from fastabs.rl.core.isolation import isolate_agent, map_layers
from fastabs.rl.core.protocol import run_agent
from fastabs.rl.core.spaces import Spaces, check_env
from fastabs.rl.core.trajectories import History, Trajectory


def rollouts(
    env: gym.Env,
    episodes: int | None = None,
    *,
    steps: int | None = None,
    policy: Any = None,
    greedy: bool = False,
    seed: Seed = None,
) -> list[Trajectory]:
    """Run a policy without learning, and record its trajectories.

    Parameters
    ----------
    env : gymnasium.Env
        Any environment with `Discrete`, `MultiDiscrete`, `MultiBinary` or `Box` actions. The random policy and
        agents respect `info["action_mask"]`.
    episodes : int, optional
        The number of episodes. By default one, or as many as `steps` allows.
    steps : int, optional
        Stop after this many steps in total, truncating the last episode.
    policy : None, "random", an agent, or a function
        An agent is any object with `act`, and is not modified. A function takes the state as a vector and
        returns an action.
    greedy : bool
        Whether an agent acts greedily, without exploration.
    seed : int, numpy.random.Generator or None
        Seeds the environment's resets and the policy's random numbers.

    Returns
    -------
    list of Trajectory
        One for each episode.

    Examples
    --------
    >>> from fastabs import rollouts
    >>> from fastabs.envs import MountainCar
    >>> rollouts(MountainCar(), policy=lambda state: 2 if state[1] > 0 else 0, seed=0)
    [<Trajectory of ... steps, terminated>]
    """
    if greedy and not (hasattr(policy, "evaluate") or _uses_protocol(policy)):
        raise InputError(f"greedy=True requires an agent, not policy={policy!r}")
    trajectories: list[Trajectory] = []
    run_policy(env, policy, seed, greedy, 1 if episodes is None and steps is None else episodes, steps, trajectories)
    return trajectories


def run_policy(
    env: gym.Env, policy: Any, seed: Seed, greedy: bool, *limits: Any, training_env: gym.Env | None = None
) -> History:
    """Run `policy` without modifying it. `limits` are the arguments of `run_episodes` from `episodes` on."""
    rng = make_generator(seed)
    seeds, random = make_random_state(rng), make_random_state(rng)
    if not _uses_protocol(policy):
        return run_episodes(env, partial(_make_callback, policy, random, greedy), seeds, *limits)
    with isolate_agent(policy, map_layers(training_env or check_env(env), env), rng) as clone:
        if has_overrides(clone, "act", "end_episode") and hasattr(clone, "_random"):
            clone._random[...] = random
        return run_agent(env, clone, seeds, *limits, learns=False, greedy=greedy)


def _uses_protocol(policy: Any) -> bool:
    if hasattr(policy, "make_callback") and find_builtin_class(type(policy)):
        return hasattr(policy, "act") and has_overrides(policy, "act", "end_episode")
    return hasattr(policy, "act") and (hasattr(policy, "update") or not callable(policy))


def _make_callback(policy: Any, random: RandomState, greedy: bool, spaces: Spaces) -> AgentCallback:
    if policy is None or (isinstance(policy, str) and policy == "random"):
        return make_random_callback(spaces, random)
    if hasattr(policy, "make_callback"):
        return policy.make_callback(spaces, random, greedy=True) if greedy else policy.make_callback(spaces, random)
    if callable(policy):
        return _make_python_callback(policy, spaces)
    raise InputError(f'policy must be "random", an agent or a function of the state, not {policy!r}')


def make_random_callback(spaces: Spaces, random: RandomState) -> AgentCallback:
    if spaces.n_actions:
        buffer = StructBuffer(loop.RandomPolicy(random, spaces.first_action, spaces.action_mask))
        return AgentCallback(loop.step_random_policy, buffer.address, keepalive=buffer)
    buffer = StructBuffer(loop.RandomVectorPolicy(random, make_vector_action(spaces)))
    return AgentCallback(loop.step_random_vector_policy, buffer.address, keepalive=buffer, emits_vector=True)


def _make_python_callback(policy: Callable[[Floats], Any], spaces: Spaces) -> AgentCallback:
    def agent_step(handle: int, observation: Floats, reward: float, event: int) -> int:
        check_real("the reward", reward)
        state = as_finite_array("state", observation).copy()
        if event >= loop.TERMINATED:
            return 0
        if spaces.vector_space is None:
            return spaces.check_action(policy(state), "the policy's action")
        spaces.action_vector[...] = spaces.check_action_vector(policy(state), "the policy's action")
        return 0

    return AgentCallback(agent_step, in_python=True, emits_vector=spaces.vector_space is not None)
