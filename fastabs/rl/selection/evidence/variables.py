"""A registry of the state variables and of variables that are derived from them on demand."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from fastabs._utils.validation import Floats
from fastabs.rl.features.abstraction import Abstraction


class Variables:
    """Assigns an ID to each distinct variable. IDs below `state_dimension` are state variables."""

    def __init__(self, state_dimension: int) -> None:
        self.state_dimension = state_dimension
        self.pairs: dict[int, tuple[int, int]] = {}  # the operands of each difference
        self._ids: dict[Hashable, int] = {}
        self._functions: list[Callable[[Floats], Floats]] = []

    def get_values(self, variable: int, states: Floats) -> Floats:
        return (
            states[:, variable]
            if variable < self.state_dimension
            else self._functions[variable - self.state_dimension](states)
        )

    def register_difference(self, first: int, second: int) -> int:
        first, second = max(first, second), min(first, second)
        variable_id = self._register_variable(
            ("-", first, second), lambda s: self.get_values(first, s) - self.get_values(second, s)
        )
        self.pairs[variable_id] = first, second
        return variable_id

    def get_operands(self, variable: int) -> tuple[int, ...]:
        return self.pairs.get(variable, (variable,))

    def register_abstraction(self, abstraction: Abstraction) -> tuple[int, ...]:
        """Return the IDs of an abstraction's variables. Equal linear variables share an ID."""
        projection, variable_ids = abstraction.compiled, []
        for row in range(len(abstraction.low)):
            if projection is None or row < projection.angles:
                variable_ids.append(
                    self._register_variable((id(abstraction), row), _make_row_function(abstraction, row))
                )
            else:
                variable_ids.append(
                    self._register_linear(projection.columns[row].tolist(), projection.factors[row].tolist())
                )
        return tuple(variable_ids)

    def _register_linear(self, columns: Sequence[int], factors: Sequence[float]) -> int:
        terms = tuple(term for term in zip(columns, factors, strict=True) if term[1])
        if len(terms) == 1 and terms[0][1] == 1:
            return terms[0][0]
        return self._register_variable(terms, lambda states: states[:, columns] @ np.array(factors))

    def _register_variable(self, key: Hashable, function: Callable[[Floats], Floats]) -> int:
        if key not in self._ids:
            self._ids[key] = self.state_dimension + len(self._functions)
            self._functions.append(function)
        return self._ids[key]


def _make_row_function(abstraction: Abstraction, row: int) -> Callable[[Floats], Floats]:
    return lambda states: abstraction(states)[:, row]
