"""The protocol between `LGA` and a fitting method."""

from concurrent.futures import Executor
from typing import Protocol

from fastabs.clicklog.events import Events
from fastabs.recommender.action_features import ActionFeatures
from fastabs.recommender.solution import Solution


class Fitter(Protocol):
    """An immutable summary of the events so far."""

    def add_events(self, log: Events, workers: int | None = None, executor: Executor | None = None) -> Fitter:
        """Return a fitter that also includes the events of `log`."""

    def add_actions(self, action_features: ActionFeatures) -> Fitter:
        """Return a fitter whose solutions also include these actions."""

    def solve(self, n_components: int | None) -> Solution:
        """Return the model with `n_components`, which is selected automatically if None."""
