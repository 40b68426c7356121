"""The result of `AbstractionSelector.select`."""

from dataclasses import dataclass

import numpy as np

from fastabs._utils.validation import Floats
from fastabs.rl.features.abstraction import Abstraction
from fastabs.rl.features.value_function import ValueFunction

_MAX_TABLE_ROWS = 10


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """The abstraction that `AbstractionSelector.select` chose, with each candidate's score and probability.

    Parameters
    ----------
    best : Abstraction or None
        The most probable candidate, or None if the data are inconclusive.
    fit : ValueFunction or None
        The value function that was fitted on `best`, for an agent's `start_from`. It is None if every
        trajectory was truncated, since no return is then known.
    reason : str or None
        Why `best` is None.
    names : tuple of str
        The candidates' names, in library order.
    scores, probabilities : arrays
        In library order; higher is better. Only the probabilities use the prior.
    criterion : str
        The criterion that computed the scores.
    trajectories, samples : int
        The number of terminated trajectories, and their total number of steps.
    truncated : int
        The number of truncated trajectories.

    Examples
    --------
    >>> from fastabs import AbstractionSelector
    >>> from fastabs.envs import Playroom
    >>> choice = AbstractionSelector(Playroom.abstractions()).select()
    >>> choice.best, choice.reason
    (None, 'no trajectory has finished')
    """

    best: Abstraction | None
    fit: ValueFunction | None
    reason: str | None
    names: tuple[str, ...]
    scores: Floats
    probabilities: Floats
    criterion: str
    trajectories: int
    samples: int
    truncated: int

    def __post_init__(self) -> None:
        self.scores.flags.writeable = self.probabilities.flags.writeable = False

    def __repr__(self) -> str:
        outcome = f"undecided, since {self.reason}" if self.best is None else self.best.name
        lines = [
            f"Selection: {outcome}",
            f"  {self.criterion} criterion; trajectories: {self.trajectories:,} ended "
            f"({self.samples:,} samples), {self.truncated:,} truncated",
        ]
        ranked = np.lexsort((-self.scores, -self.probabilities))[:_MAX_TABLE_ROWS]
        width = max(len("abstraction"), *(len(self.names[i]) for i in ranked))
        lines.append(f"  {'abstraction':{width}}  probability       score")
        lines += [f"  {self.names[i]:{width}}  {self.probabilities[i]:11.3f}  {self.scores[i]:10.1f}" for i in ranked]
        if len(self.names) > _MAX_TABLE_ROWS:
            lines.append(f"  and {len(self.names) - _MAX_TABLE_ROWS} more")
        return "\n".join(lines)
