"""The base class of agents: training and evaluation in an environment."""

import sys
from typing import Any, ClassVar

import gymnasium as gym

from fastabs._numba.random import RandomState
from fastabs._utils.seeds import Seed
from fastabs._utils.subclassing import SubclassAttributes, has_overrides
from fastabs._utils.validation import check_integer
from fastabs.rl.core.episodes import AgentCallback, run_episodes
from fastabs.rl.core.protocol import run_agent
from fastabs.rl.core.rollouts import run_policy
from fastabs.rl.core.spaces import Spaces
from fastabs.rl.core.trajectories import History, Trajectory

_DEFAULT_EVALUATION_STEPS = 10_000


class BaseAgent(SubclassAttributes):
    """Subclasses implement `make_callback` and set `_random`, the random state used in training."""

    _random: RandomState
    # False if the agent emits vector actions, and so accepts a `Box`.
    _needs_action_index: ClassVar[bool] = True

    def learn(
        self,
        env: gym.Env,
        episodes: int | None = None,
        steps: int | None = None,
        *,
        record: list[Trajectory] | None = None,
    ) -> History:
        """Train online until the limit of `episodes` or `steps` is reached.

        If a subclass overrides `act`, `update` or `end_episode`, a Python loop calls those methods.

        Parameters
        ----------
        env : gymnasium.Env
            The environment. The agent respects `info["action_mask"]`, bootstraps on truncation, and samples
            each reset seed from its random state.
        episodes : int, optional
            The number of episodes to run.
        steps : int, optional
            The total number of steps. The last episode is truncated at this limit.
        record : list, optional
            A `Trajectory` is appended to it for each episode.

        Returns
        -------
        History
            The steps and the return of each episode.
        """
        return self._run_training(env, self._random, episodes, steps, record)

    def evaluate(self, env: gym.Env, episodes: int = 10, *, max_steps: int | None = None, seed: Seed = None) -> History:
        """Run the greedy policy without learning. The agent is not modified.

        Parameters
        ----------
        env : gymnasium.Env
            The environment.
        episodes : int
            The number of episodes to run.
        max_steps : int, optional
            The step limit of an episode, since a greedy policy may never terminate. By default 10,000,
            unless the environment has a time limit.
        seed : int, numpy.random.Generator or None
            Seeds the environment's resets and the tie-breaking.

        Returns
        -------
        History
            The steps and the return of each episode.
        """
        Spaces.from_env(env, needs_index=self._needs_action_index)
        return evaluate_agent(self, env, episodes, max_steps, seed)

    def make_callback(
        self, spaces: Spaces, random: RandomState | None = None, *, greedy: bool = False
    ) -> AgentCallback:
        """Create the callback that the episode loop calls at each step.

        Parameters
        ----------
        spaces : Spaces
            The environment's observations and actions.
        random : ndarray, optional
            A random state. If it is passed, the agent acts without learning and is not modified.
        greedy : bool
            Whether to disable exploration.

        Returns
        -------
        AgentCallback
        """
        raise NotImplementedError

    def _has_overrides(self) -> bool:
        return has_overrides(self, "act", "update", "end_episode")

    def _run_training(self, env: gym.Env, seeds: RandomState, *limits: Any) -> History:
        Spaces.from_env(env, needs_index=self._needs_action_index)
        if self._has_overrides():
            return run_agent(env, self, seeds, *limits)
        return run_episodes(env, self.make_callback, seeds, *limits)

    def _learn_with_seeds(self, env: gym.Env, seeds: RandomState, episodes: int | None, steps: int | None) -> History:
        if type(self).learn is BaseAgent.learn:
            return self._run_training(env, seeds, episodes, steps)
        if hasattr(self, "_random"):  # Another `learn` draws its reset seeds from this state.
            self._random[...] = seeds
        return self.learn(env, episodes, steps)


def evaluate_agent(
    agent: Any, env: gym.Env, episodes: int, max_steps: int | None, seed: Seed, training_env: gym.Env | None = None
) -> History:
    if max_steps is None:
        names = [name for name in ("max_episode_steps", "_max_episode_steps") if env.has_wrapper_attr(name)]
        max_steps = sys.maxsize if any(map(env.get_wrapper_attr, names)) else _DEFAULT_EVALUATION_STEPS
    max_steps = check_integer("max_steps", max_steps, 1, sys.maxsize)
    return run_policy(env, agent, seed, True, episodes, None, None, max_steps, training_env=training_env)
