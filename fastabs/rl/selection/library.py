"""A library of abstractions, projected in a single pass."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats, as_finite_array
from fastabs.rl.features.abstraction import Abstraction
from fastabs.rl.features.bounds import check_within_bounds
from fastabs.rl.features.fourier_basis import FourierBasis
from fastabs.rl.features.kernels.bounds import OutOfBoundsError
from fastabs.rl.selection.kernels.samples import project_and_scale


class Library:
    """A point holds each distinct variable once, scaled to [0, 1]. Candidate i uses `columns[i]`."""

    def __init__(self, abstractions: Iterable[Abstraction], order: int, max_features: int) -> None:
        self.abstractions = tuple(abstractions) if isinstance(abstractions, Iterable) else ()
        if not self.abstractions or not all(isinstance(abstraction, Abstraction) for abstraction in self.abstractions):
            raise InputError(f"library must be a list of one or more Abstractions, not {abstractions!r}")
        self.bases = [_make_basis(abstraction, order, max_features) for abstraction in self.abstractions]
        column_by_key: dict[Hashable, int] = {}
        abstraction_keys = [
            [_make_variable_key(abstraction, row) for row in range(len(abstraction.low))]
            for abstraction in self.abstractions
        ]
        linear_keys = [key for keys in abstraction_keys for key in keys if key.terms is not None]
        for key in (*linear_keys, *(key for keys in abstraction_keys for key in keys)):
            column_by_key.setdefault(key, len(column_by_key))
        self.width = len(column_by_key)
        self.columns = [np.array([column_by_key[key] for key in keys]) for keys in abstraction_keys]
        self._nonlinear_indices = [i for i, keys in enumerate(abstraction_keys) if keys[0].terms is None]
        self._bounds = np.empty((self.width, self.bases[0].compiled.bounds.shape[1]))
        for columns, basis in zip(self.columns, self.bases, strict=True):
            self._bounds[columns] = basis.compiled.bounds

        # The linear projections, as one sparse matrix.
        shape = len(set(linear_keys)), max((len(key.terms or ()) for key in linear_keys), default=1)
        self._source_columns, self._factors = np.zeros(shape, np.int64), np.zeros(shape)
        for key in set(linear_keys):
            for term_index, term in enumerate(key.terms or ()):
                (
                    self._source_columns[column_by_key[key], term_index],
                    self._factors[column_by_key[key], term_index],
                ) = term
        self._checked_width: int | None = None

    def compute_points(self, states: Floats, first_step: int = 0) -> Floats:
        """Project and scale `states`. `first_step` is the index of `states[0]`, for error messages."""
        if states.shape[1] != self._checked_width:
            for abstraction in self.abstractions:
                abstraction.check_dimension(states.shape[1])
            self._checked_width = states.shape[1]
        points = np.empty((len(states), self.width))
        for i in self._nonlinear_indices:
            points[:, self.columns[i]] = self.abstractions[i](states)
        try:
            project_and_scale(self._source_columns, self._factors, self._bounds, states, points)
        except OutOfBoundsError:
            for t, state in enumerate(states, first_step):
                as_finite_array(f"states[{t}]", state)
                for abstraction in self.abstractions:
                    check_within_bounds(
                        f"at sample {t}, {abstraction.name}", abstraction(state), abstraction.low, abstraction.high
                    )
            raise
        return points

    def make_unit_basis(self, index: int) -> FourierBasis:
        """Return the basis of candidate `index` on the unit cube, for its columns of a point."""
        basis = self.bases[index]
        return FourierBasis(np.zeros(len(basis.low)), 1, basis.order, independent=basis.independent)


class _VariableKey(NamedTuple):
    """Equal for two variables that are the same linear combination of the state and have the same bounds."""

    terms: tuple[tuple[int, float], ...] | None
    identity: Hashable


def _make_variable_key(abstraction: Abstraction, row: int) -> _VariableKey:
    projection = abstraction.compiled
    if projection is None or projection.angles:
        return _VariableKey(None, (id(abstraction), row))
    terms = tuple(zip(projection.columns[row].tolist(), projection.factors[row].tolist(), strict=True))
    return _VariableKey(terms, (abstraction.low[row], abstraction.high[row]))


def _make_basis(abstraction: Abstraction, order: int, max_features: int) -> FourierBasis:
    basis = abstraction.basis(order)
    if basis.size > max_features:
        raise InputError(
            f"abstraction {abstraction.name!r} has {basis.size:,} features at order={order}, above this "
            f"criterion's limit of {max_features:,}. Lower order, or create it with independent=True"
        )
    return basis
