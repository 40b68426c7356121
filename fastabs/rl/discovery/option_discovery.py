"""Option discovery: one option for each subgoal, with an abstraction selected from its trajectories."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from fastabs._utils.errors import InputError
from fastabs._utils.readonly import ReadOnlyAttributes
from fastabs._utils.seeds import Seed, make_generator
from fastabs._utils.validation import check_integer
from fastabs.rl.agents.td import SarsaLambda
from fastabs.rl.agents.warm_start import Lookahead
from fastabs.rl.core.trajectories import Trajectory
from fastabs.rl.discovery.result import Discovery
from fastabs.rl.discovery.search import discover_abstraction
from fastabs.rl.features.abstraction import Abstraction
from fastabs.rl.options.option import Condition, Option
from fastabs.rl.selection.result import Selection
from fastabs.rl.selection.selector import AbstractionSelector


class OptionDiscovery(ReadOnlyAttributes):
    """Detects subgoals in episodes, and creates an option with its own state abstraction for each.

    The steps up to a subgoal's first visit in an episode are one trajectory of its option.

    Parameters
    ----------
    subgoals : dict of Condition
        The termination condition of each option, by name.
    library : list of Abstraction, optional
        The candidate abstractions. If None, `discover_abstraction` finds each abstraction.
    trajectories : int
        The minimum number of trajectories before selection. More are used while it is undecided.

    Examples
    --------
    >>> from fastabs import OptionDiscovery, rollouts
    >>> from fastabs.envs import Playroom
    >>> discovery = OptionDiscovery({"reach": Playroom.subgoals()["hand-ball"]}, Playroom.abstractions())
    >>> env = Playroom(goal=("hand", "ball"))
    >>> for episode in rollouts(env, 25, policy=env.optimal_policy, seed=0):
    ...     discovery.add_episode(episode)
    >>> [option.abstraction.name for option in discovery.options(13)]
    ['hand-ball']
    """

    def __init__(
        self, subgoals: Mapping[str, Condition], library: Sequence[Abstraction] | None = None, *, trajectories: int = 20
    ) -> None:
        if not isinstance(subgoals, Mapping) or not all(
            isinstance(condition, Condition) for condition in subgoals.values()
        ):
            raise InputError(f"subgoals must map names to Conditions, not {subgoals!r}")
        self._subgoals, self._library = dict(subgoals), None if library is None else list(library)
        self._min_trajectories = check_integer("trajectories", trajectories, 1)
        self._selectors: dict[str, AbstractionSelector] = {}
        self._choices: dict[str, Selection | Discovery] = {}
        self._subgoal_trajectories: dict[str, list[Trajectory]] = {name: [] for name in subgoals}
        self._visit_counts = dict.fromkeys(subgoals, 0)

    @property
    def subgoals(self) -> Mapping[str, Condition]:
        """The termination condition of each option, by name."""
        return MappingProxyType(self._subgoals)

    @property
    def choices(self) -> Mapping[str, Selection | Discovery]:
        """The selection or discovery of each subgoal that is decided."""
        return MappingProxyType(self._choices)

    @property
    def selectors(self) -> Mapping[str, AbstractionSelector]:
        """The selector of each subgoal reached so far, if there is a library."""
        return MappingProxyType(self._selectors)

    @property
    def complete(self) -> bool:
        """Whether every subgoal has its abstraction."""
        return len(self._choices) == len(self._subgoals)

    def add_episode(self, episode: Trajectory) -> None:
        """Extract a trajectory for each undecided subgoal that `episode` reaches.

        Parameters
        ----------
        episode : Trajectory
            One episode of any policy.
        """
        states = np.vstack([episode.states, episode.final_state])
        for name in [name for name in self._subgoals if name not in self._choices]:
            step_count = int(np.argmax(self._subgoals[name](states) == 1))
            if step_count:  # Zero if the subgoal is never reached, or holds in the initial state.
                rewards = np.full(step_count, -1.0)
                self._add_trajectory(
                    name,
                    Trajectory(states[:step_count], episode.actions[:step_count], rewards, states[step_count], True),
                )

    def options(
        self,
        n_actions: int,
        *,
        order: int = 7,
        lookahead: Lookahead | None = None,
        max_steps: int = 100,
        seed: Seed = None,
        **settings: Any,
    ) -> list[Option]:
        """Create an option for each decided subgoal. Its `SarsaLambda` is warm-started from the value fit.

        Parameters
        ----------
        n_actions : int
            The number of actions in the environment.
        order : int
            The order of each option's Fourier basis.
        lookahead : function (states, action) -> (rewards, next states), optional
            As for `SarsaLambda.start_from`.
        max_steps : int
            The maximum number of steps in one execution of an option.
        seed : int, numpy.random.Generator or None
            Seeds the options' agents.
        **settings
            Other arguments of `SarsaLambda`.

        Returns
        -------
        list of Option
        """
        rng, options = make_generator(seed), []

        def predict_with_unit_cost(states: Any, action: int) -> tuple[float, Any]:
            return -1.0, lookahead(states, action)[1]  # type: ignore[misc]

        for name in [name for name in self._subgoals if name in self._choices]:
            fit: Any = self._choices[name].fit
            basis = fit.abstraction.basis(order)
            policy = SarsaLambda(basis, n_actions, abstraction=fit.abstraction, seed=rng, **settings)
            policy.start_from(fit, lookahead=lookahead and predict_with_unit_cost)
            options.append(Option(name, policy, termination=self._subgoals[name], max_steps=max_steps))
        return options

    def _add_trajectory(self, name: str, trajectory: Trajectory) -> None:
        select_abstraction: Callable[[], Selection | Discovery]
        if self._library is None:
            self._subgoal_trajectories[name].append(trajectory)
            select_abstraction = partial(discover_abstraction, self._subgoal_trajectories[name])
        else:
            if name not in self._selectors:
                self._selectors[name] = AbstractionSelector(self._library)
            self._selectors[name].add_trajectory(trajectory)
            select_abstraction = self._selectors[name].select
        self._visit_counts[name] += 1
        if self._visit_counts[name] >= self._min_trajectories and (choice := select_abstraction()).best:
            self._choices[name], self._subgoal_trajectories[name] = choice, []
