"""The results of running episodes: per-episode statistics, and the steps of one episode."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastabs._utils.validation import Floats, Ints


@dataclass(frozen=True, eq=False)
class History:
    """The per-episode results of `learn` and `evaluate`. It can be sliced.

    Parameters
    ----------
    steps : ndarray of int
        The length of each episode.
    returns : ndarray of float
        The undiscounted return of each episode.
    terminated : ndarray of bool
        Whether each episode reached a terminal state, and was not truncated.
    cut_short : bool
        Whether the step budget was exhausted in the middle of the last episode.

    Examples
    --------
    >>> from fastabs import SarsaLambda
    >>> from fastabs.envs import MountainCar
    >>> history = SarsaLambda.for_env(MountainCar(), seed=0).learn(MountainCar(), steps=250)
    >>> history.steps, history.cut_short
    (array([200,  50]), True)
    """

    steps: Ints
    returns: Floats
    terminated: NDArray[np.bool_]
    cut_short: bool = False

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, episodes: slice) -> History:
        cut_short = self.cut_short and len(self) - 1 in np.arange(len(self))[episodes]
        return History(self.steps[episodes], self.returns[episodes], self.terminated[episodes], cut_short)

    def __repr__(self) -> str:
        return f"<History of {len(self)} episodes and {self.steps.sum():,} steps>"


@dataclass(frozen=True, eq=False)
class Trajectory:
    """The steps of one episode.

    Parameters
    ----------
    states : ndarray of shape (n, d)
        The observation before each step, as a vector.
    actions : ndarray of shape (n,) or (n, k)
        The action of each step, as numbered in the environment's action space. A `Box` or `MultiDiscrete`
        action of k components is a row.
    rewards : ndarray of shape (n,)
        The reward of each step.
    final_state : ndarray of shape (d,)
        The observation after the last step.
    terminated : bool
        Whether the episode reached a terminal state, and was not truncated.

    Examples
    --------
    >>> from fastabs import rollouts
    >>> from fastabs.envs import MountainCar
    >>> (trajectory,) = rollouts(MountainCar(), seed=0)
    >>> trajectory.states.shape, trajectory.terminated
    ((200, 2), False)
    """

    states: Floats
    actions: NDArray[Any]
    rewards: Floats
    final_state: Floats
    terminated: bool

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return f"<Trajectory of {len(self)} steps, {'terminated' if self.terminated else 'truncated'}>"
