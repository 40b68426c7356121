"""State abstractions: a projection of states to a few variables, and a subset of actions."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastabs._numba.addresses import StructBuffer, StructOwner
from fastabs._utils.errors import InputError
from fastabs._utils.readonly import ReadOnlyAttributes, as_readonly
from fastabs._utils.validation import Floats, as_finite_array, as_float_array, check_choice, check_integer
from fastabs.rl.features.bounds import validate_bounds
from fastabs.rl.features.fourier_basis import FourierBasis
from fastabs.rl.features.kernels.projection import Projection, project_states


@dataclass(frozen=True)
class Angles:
    """A projection that converts (cosine, sine) pairs to angles in [−π, π].

    Parameters
    ----------
    pairs : list of (int, int)
        The state indices of each angle's cosine and sine.
    others : list of int
        The indices of variables to append unchanged after the angles.

    Examples
    --------
    >>> from fastabs import Abstraction, Angles
    >>> Abstraction("pendulum", Angles([(0, 1)], others=[2]), [-3.2, -8], [3.2, 8])([0, 1, 5]).round(2)
    array([1.57, 5.  ])
    """

    pairs: Sequence[Sequence[int]]
    others: Sequence[int] = ()


type ProjectionLike = ArrayLike | Angles | Callable[[Floats], ArrayLike]


class Abstraction(ReadOnlyAttributes, StructOwner):
    """A state abstraction: a projection to a few variables, and a subset of actions. Call it on states.

    Parameters
    ----------
    name : str
        The name shown in reports.
    project : indices, a (k, d) matrix, Angles, or a function
        The projection. A function maps (n, d) states to (n, k) variables and runs in Python; the other
        three forms are compiled.
    low, high : array of shape (k,), or a number
        The bounds of the variables.
    actions : list of int, optional
        The environment's ids of the available actions. By default all are available.
    independent : bool
        Whether its Fourier basis is uncoupled, with separate terms for each variable.
    out_of_bounds : "raise" or "clip"
        How its bases handle variables outside the bounds.

    Examples
    --------
    >>> from fastabs import Abstraction
    >>> gap = Abstraction("gap", [[1, 0, -1]], low=-1, high=1)
    >>> gap([0.75, 0.1, 0.25])
    array([0.5])
    """

    def __init__(
        self,
        name: str,
        project: ProjectionLike,
        low: ArrayLike,
        high: ArrayLike,
        actions: Iterable[int] | None = None,
        independent: bool = False,
        *,
        out_of_bounds: str = "raise",
    ) -> None:
        self._name = str(name)
        self._project: Any = _validate_projection(project)
        self._compiled = None if callable(self._project) else _to_sparse_projection(self._project)
        self._low, self._high = validate_bounds(low, high, self._compiled and len(self._compiled.columns))
        self._actions = None if actions is None else tuple(map(_check_action_id, actions))
        if self._actions is not None and not 0 < len(self._actions) == len(set(self._actions)):
            raise InputError(f"actions must be non-empty and distinct, not {list(self._actions)}")
        self._independent = bool(independent)
        self._out_of_bounds = check_choice("out_of_bounds", out_of_bounds, ("raise", "clip"))
        self._state_shape: tuple[int, ...] | None = None

    @property
    def name(self) -> str:
        """The name shown in reports."""
        return self._name

    @property
    def project(self) -> Any:
        """The indices, matrix, `Angles` or function."""
        return as_readonly(self._project) if isinstance(self._project, np.ndarray) else self._project

    @property
    def low(self) -> Floats:
        """The lower bound of each variable."""
        return as_readonly(self._low)

    @property
    def high(self) -> Floats:
        """The upper bound of each variable."""
        return as_readonly(self._high)

    @property
    def actions(self) -> tuple[int, ...] | None:
        """The ids of the available actions, or None for all."""
        return self._actions

    @property
    def independent(self) -> bool:
        """Whether its Fourier basis is uncoupled."""
        return self._independent

    @property
    def out_of_bounds(self) -> str:
        """How its bases handle variables outside the bounds: "raise" or "clip"."""
        return self._out_of_bounds

    @property
    def compiled(self) -> Projection | None:
        """`project` as a sparse matrix, or None for a function."""
        if self._compiled is None:
            return None
        columns, factors, angles = self._compiled
        return Projection(as_readonly(columns), as_readonly(factors), angles)

    def basis(self, order: int = 7, *, out_of_bounds: str | None = None) -> FourierBasis:
        """Create a Fourier basis over this abstraction's variables.

        Parameters
        ----------
        order : int
            The highest frequency.
        out_of_bounds : "raise" or "clip", optional
            By default, the abstraction's `out_of_bounds`.

        Returns
        -------
        FourierBasis
        """
        out_of_bounds = self._out_of_bounds if out_of_bounds is None else out_of_bounds
        return FourierBasis(self._low, self._high, order, independent=self._independent, out_of_bounds=out_of_bounds)

    def __call__(self, states: ArrayLike) -> Floats:
        """Project one state, (d,) -> (k,), or a batch, (n, d) -> (n, k)."""
        array = as_float_array("states", states)
        if array.shape == self._state_shape:  # Fast path for one state of an already validated shape.
            result = np.empty(len(self._low))
            if project_states(self._projection_buffer.address, array, len(array), result):
                return result
        if array.ndim not in (1, 2):
            raise InputError(f"states must have shape (d,) or (n, d), not {array.shape}")
        self.check_dimension(array.shape[-1])
        shape = (*array.shape[:-1], len(self._low))
        if self._compiled is None:
            return self._call_function(np.atleast_2d(as_finite_array("states", array))).reshape(shape)
        result, self._state_shape = np.empty(shape), array.shape[-1:]
        if not project_states(self._projection_buffer.address, array.ravel(), array.shape[-1], result.ravel()):
            as_finite_array("states", array)
        return result

    def _call_function(self, rows: Floats) -> Floats:
        name, shape = f"the projection of {self._name!r}", (len(rows), len(self._low))
        result = as_float_array(name, self._project(rows))
        return as_finite_array(name, result[:, None] if result.ndim == 1 == shape[1] else result, shape)

    @cached_property
    def _projection_buffer(self) -> StructBuffer:
        return StructBuffer(self._compiled)

    def check_dimension(self, variables: int) -> None:
        """Raise InputError if `project` cannot be applied to states of this dimension.

        Parameters
        ----------
        variables : int
            The dimension of a full state.
        """
        if self._compiled is None:
            return
        if np.ndim(self._project) == 2 and variables != self._project.shape[1]:
            expected = str(self._project.shape[1])
        elif variables <= self._compiled.columns.max():
            expected = f"at least {self._compiled.columns.max() + 1}"
        else:
            return
        raise InputError(f"abstraction {self._name!r} needs states of {expected} variables, not {variables}")

    def settings(self) -> dict[str, Any]:
        """Return the configuration as JSON-serializable values.

        Returns
        -------
        dict
            The constructor's arguments, with None instead of a function.
        """
        project: Any
        if isinstance(self._project, Angles):
            project = asdict(self._project)
        else:
            project = None if self._compiled is None else self._project.tolist()
        return {
            "name": self._name,
            "project": project,
            "low": self._low.tolist(),
            "high": self._high.tolist(),
            "actions": self._actions,
            "independent": self._independent,
            "out_of_bounds": self._out_of_bounds,
        }

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_state_shape": None}  # Only a cache of the last call.

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Abstraction):
            return NotImplemented
        return self.settings() == other.settings() and (self._compiled is not None or self._project == other._project)

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        return f"<Abstraction {self._name!r} of {len(self._low)} variables>"


def deserialize_abstraction(settings: dict[str, Any], function: Callable[[Floats], ArrayLike] | None) -> Abstraction:
    project = Angles(**settings["project"]) if isinstance(settings["project"], dict) else settings["project"]
    if project is None and function is None:
        raise InputError(
            f"abstraction {settings['name']!r} uses a Python function, which is not saved: pass it again as project="
        )
    arguments: dict[str, Any] = settings | {"project": function if project is None else project}
    return Abstraction(**arguments)


def _validate_projection(project: Any) -> Any:
    if callable(project):
        return project
    if isinstance(project, Angles):
        pairs = tuple(_check_indices(pair) for pair in project.pairs)
        if {len(pair) for pair in pairs} != {2}:
            raise InputError(f"Angles.pairs must be (cosine, sine) index pairs, not {project.pairs!r}")
        return Angles(pairs, _check_indices(project.others))
    array = as_finite_array("project", project)
    if array.ndim not in (1, 2) or not array.size:
        raise InputError(f"project must be indices, a (k, d) matrix or a function, not {project!r}")
    return array.copy() if array.ndim == 2 else np.array(_check_indices(project), np.int64)


def _check_action_id(action: Any) -> int:
    # Gymnasium's action ids may be negative.
    return check_integer("an action", action, -(2**62), 2**62)


def _check_indices(values: Iterable[Any]) -> tuple[int, ...]:
    return tuple(check_integer("an index in project", value) for value in values)


def _to_sparse_projection(project: Angles | np.ndarray) -> Projection:
    if isinstance(project, Angles):
        columns = np.array([*project.pairs, *((index, index) for index in project.others)], np.int64)
        return Projection(columns, np.tile([1.0, 0.0], (len(columns), 1)), len(project.pairs))
    if project.ndim == 1:
        return Projection(project.reshape(-1, 1), np.ones((len(project), 1)), 0)
    max_nonzeros = max(1, np.count_nonzero(project, axis=1).max())
    columns = np.argsort(project == 0, axis=1, kind="stable")[:, :max_nonzeros].copy()
    return Projection(columns, np.take_along_axis(project, columns, axis=1), 0)
