"""Polynomial features, with which a quadratic form approximates any continuous reward."""

import math
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import ArrayLike

from fastabs._utils.errors import InputError
from fastabs._utils.readonly import ReadOnlyAttributes
from fastabs._utils.validation import Floats, check_integer
from fastabs.recommender.forms.latent import as_feature_rows

MAX_TERMS = 100_000


class PolynomialFeatures(ReadOnlyAttributes):
    """A callable that returns every monomial of its input: 1, then the variables, then higher degrees.

    Parameters
    ----------
    n_variables : int
        The length of an input.
    degree : int
        The highest degree.

    Examples
    --------
    >>> from fastabs import PolynomialFeatures
    >>> PolynomialFeatures(2, degree=2)([3, 5])
    array([ 1.,  3.,  5.,  9., 15., 25.])
    """

    def __init__(self, n_variables: int, degree: int) -> None:
        self._n_variables = check_integer("n_variables", n_variables, 1)
        self._degree = check_integer("degree", degree, 1, 100)
        if self.size > MAX_TERMS:
            raise InputError(
                f"degree={degree} with n_variables={n_variables} gives {self.size:,} terms; the limit is {MAX_TERMS:,}"
            )
        # Each term is a product of `degree` factors from (1, x₁, …, x_d).
        self._factors = np.array(list(combinations_with_replacement(range(n_variables + 1), degree))).T

    @property
    def n_variables(self) -> int:
        """The length of an input."""
        return self._n_variables

    @property
    def degree(self) -> int:
        """The highest degree."""
        return self._degree

    @property
    def size(self) -> int:
        """The number of monomials."""
        return math.comb(self._n_variables + self._degree, self._degree)

    def __call__(self, x: ArrayLike) -> Floats:
        """(d,) -> (size,), or (n, d) -> (n, size)."""
        variables = as_feature_rows("x", x, self.n_variables)
        factors = np.concatenate([np.ones((*variables.shape[:-1], 1)), variables], axis=-1)
        terms = factors[..., self._factors[0]]
        for factor in self._factors[1:]:
            terms *= factors[..., factor]
        return terms

    def __repr__(self) -> str:
        return f"PolynomialFeatures({self.n_variables}, {self.degree})"
