"""An immutable snapshot of a fitted model. An update replaces it in one atomic assignment."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from fastabs.io.provenance import Provenance
from fastabs.recommender.action_features import ActionFeatures
from fastabs.recommender.serving import Server
from fastabs.recommender.solution import Solution
from fastabs.recommender.solvers.fitter import Fitter
from fastabs.recommender.training_record import TrainingRecord


@dataclass(frozen=True, eq=False)
class State:
    """`partial_fit` needs `fitter`. If `precomputed_solution` is None, the solution is computed lazily."""

    fitter: Fitter | None
    n_components: int | None
    provenance: Provenance
    precomputed_solution: Solution | None = None
    training_record: TrainingRecord = field(default_factory=TrainingRecord)

    @cached_property
    def solution(self) -> Solution:
        if self.precomputed_solution is not None:
            return self.precomputed_solution
        assert self.fitter is not None
        return self.fitter.solve(self.n_components)

    @cached_property
    def server(self) -> Server:
        return Server(self.solution.predictor)

    @property
    def is_serving(self) -> bool:
        return "server" in vars(self)

    def solve(self) -> State:
        return replace(self, precomputed_solution=self.solution)

    def read_actions(self, source: Any) -> ActionFeatures:
        """Read action features from `source`, with the encoding of the fit."""
        from fastabs.clicklog.users import read_items  # Deferred, to keep the import of LGA fast.

        features = self.solution.predictor.require_action_map().features
        options = {name: self.provenance.get_option(name) for name in ("action", "decimal", "encoding")}
        return ActionFeatures(*read_items(source, features, **options))

    def add_actions(self, action_features: ActionFeatures) -> State:
        solution = replace(self.solution, predictor=self.solution.predictor.add_actions(action_features))
        return replace(
            self, fitter=self.fitter and self.fitter.add_actions(action_features), precomputed_solution=solution
        )
