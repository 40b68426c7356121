"""`make_agent`, which selects an agent by the action space."""

from typing import Any

import gymnasium as gym

from fastabs._utils.seeds import Seed
from fastabs.rl.agents.policy_search.agents import PolicySearchRace
from fastabs.rl.agents.td import SarsaLambda
from fastabs.rl.core.spaces import Spaces

# A TD agent learns the value of each combination separately, whereas a policy's size is the sum over components.
_MAX_TD_COMBINATIONS = 64


def make_agent(env: gym.Env, seed: Seed = None, **settings: Any) -> SarsaLambda | PolicySearchRace:
    """Create an agent that needs no settings, for any action space.

    Parameters
    ----------
    env : gymnasium.Env
        `Discrete` actions, and integer vectors with at most 64 combinations, get `SarsaLambda`. Other `Box`,
        `MultiDiscrete` and `MultiBinary` actions get `PolicySearchRace`.
    seed : int, numpy.random.Generator or None
        Seeds the agent.
    **settings
        Other arguments of that class's `for_env`, such as `abstraction`.

    Returns
    -------
    SarsaLambda or PolicySearchRace
        Both have `learn`, `evaluate`, `act` and `save`.

    Examples
    --------
    >>> from fastabs import make_agent
    >>> from fastabs.envs import ContinuousMountainCar
    >>> env = ContinuousMountainCar()
    >>> agent = make_agent(env, seed=0)
    >>> history = agent.learn(env, steps=50_000)
    >>> bool(agent.evaluate(env, seed=0).terminated.all())
    True
    """
    spaces = Spaces.from_env(env, needs_index=False)
    if spaces.vector_space is None or 0 < spaces.n_actions <= _MAX_TD_COMBINATIONS:
        return SarsaLambda.for_env(env, seed=seed, **settings)
    return PolicySearchRace.for_env(env, seed=seed, **settings)
