"""A value function on an abstraction."""

from dataclasses import dataclass, field

from numpy.typing import ArrayLike

from fastabs._utils.readonly import as_readonly
from fastabs._utils.validation import Floats
from fastabs.rl.features.abstraction import Abstraction
from fastabs.rl.features.fourier_basis import FourierBasis


@dataclass(frozen=True, eq=False)
class ValueFunction:
    """V(s) = weights · basis(abstraction(s)), as fitted by a selector. Call it on full states.

    Parameters
    ----------
    abstraction : Abstraction
        The variables that V depends on.
    basis : FourierBasis
        The features of those variables.
    weights : ndarray of shape (basis.size,)
        One weight for each feature.
    states : ndarray of shape (n, d)
        A sample of the full training states, on which a warm-started agent is fitted to V.

    Examples
    --------
    >>> import numpy as np
    >>> from fastabs import Abstraction, ValueFunction
    >>> first = Abstraction("first", [0], 0, 1)
    >>> value = ValueFunction(first, first.basis(1), np.array([2.0, 1.0]), np.zeros((1, 2)))
    >>> value([[0, 9], [1, 9]]).round(6)
    array([3., 1.])
    """

    abstraction: Abstraction
    basis: FourierBasis
    weights: Floats = field(repr=False)
    states: Floats = field(repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "basis", self.basis.freeze())
        object.__setattr__(self, "states", as_readonly(self.states))

    def __call__(self, states: ArrayLike) -> Floats:
        """Compute the values of full states: (n, d) -> (n,), or (d,) -> a scalar."""
        return self.basis(self.abstraction(states)) @ self.weights
