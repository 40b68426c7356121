"""scikit-learn's transformer protocol, for a basis. scikit-learn is imported only when it is used."""

import copy
from importlib import import_module
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastabs._utils.errors import InputError
from fastabs._utils.readonly import as_readonly
from fastabs._utils.validation import check_choice
from fastabs.rl.features.feature_map import Basis


class _ColumnMetadata:
    """The object on which scikit-learn's `validate_data` records the column count and names."""

    n_features_in_: int
    feature_names_in_: np.ndarray

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags, TransformerTags

        return Tags(None, TargetTags(required=False), TransformerTags(), requires_fit=False)

    def fit(self) -> None:
        """`validate_data` takes only objects that have this method."""


class TransformerBasis(Basis):
    """Subclass constructors store their unmodified arguments in `_arguments`."""

    _arguments: dict[str, Any]
    _columns = _ColumnMetadata()
    _output: str | None = None
    _is_frozen = False

    @property
    def n_features_in_(self) -> int:
        """The number of columns passed to `fit`."""
        return self._columns.n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The column names passed to `fit`, if its input was a data frame."""
        return as_readonly(self._columns.feature_names_in_)

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Record the columns of `X`, which `transform` validates. No parameters are learned.

        Parameters
        ----------
        X : array or frame of shape (n, d)
            States. Scalar `low` and `high` are broadcast to its d columns.
        y : object
            Not used.

        Returns
        -------
        Basis
            This basis.
        """
        self._check_not_frozen()
        columns = _ColumnMetadata()
        self._set_dimension(self._validate_data(columns, X, reset=True).shape[1])
        self._columns = columns
        return self

    def transform(self, X: ArrayLike) -> Any:
        """Compute the features of each row.

        Parameters
        ----------
        X : array or frame of shape (n, d)
            States. After `fit` on a frame, a frame must have the same columns in the same order.

        Returns
        -------
        ndarray of shape (n, size)
            Or a frame, if `set_output` or scikit-learn's configuration asks for one.
        """
        from sklearn import get_config

        # A copy, since scikit-learn requires that `transform` does not modify the estimator.
        states, basis = self._validate_data(self._columns, X, reset=False), copy.copy(self)
        if states.shape[1] != len(self._low):
            basis._set_dimension(states.shape[1])
        features = basis(states)
        output = self._output or get_config()["transform_output"]
        if output == "default":
            return features
        names = basis.get_feature_names_out()
        if output == "polars":
            return import_module("polars").DataFrame(features, schema=names.tolist(), orient="row")
        pandas = import_module("pandas")
        index = X.index if isinstance(X, pandas.DataFrame) else None
        return pandas.DataFrame(features, index=index, columns=names, copy=False)

    def fit_transform(self, X: ArrayLike, y: object = None) -> Any:
        """`fit`, then `transform`.

        Parameters
        ----------
        X : array or frame of shape (n, d)
            States.
        y : object
            Not used.

        Returns
        -------
        ndarray of shape (n, size)
            Or a data frame, as for `transform`.
        """
        return self.fit(X).transform(X)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Choose what `transform` returns.

        Parameters
        ----------
        transform : "default", "pandas", "polars" or None
            The output container. None leaves the configuration unchanged.

        Returns
        -------
        Basis
            This basis.
        """
        self._output = check_choice("transform", transform, ("default", "pandas", "polars", None)) or self._output
        return self

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Get the output feature names.

        Parameters
        ----------
        input_features : list of str, optional
            If passed, it must equal the column names passed to `fit`.

        Returns
        -------
        ndarray of str
            The basis type followed by each feature's index, such as "fourier0".
        """
        if input_features is not None:
            if not np.array_equal(input_features, getattr(self, "feature_names_in_", input_features)):
                raise InputError("input_features is not equal to feature_names_in_")
            if np.shape(input_features) != self._low.shape:
                raise InputError(f"input_features should have length equal to {len(self._low)}")
        return np.array([f"{self.type_name}{index}" for index in range(self._size)], dtype=object)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the constructor's arguments.

        Parameters
        ----------
        deep : bool
            Not used, since a basis holds no other estimator.

        Returns
        -------
        dict
            The unmodified value of each argument.
        """
        return dict(self._arguments)

    def set_params(self, **changes: Any) -> Self:
        """Set parameters, as in a grid search. An agent's basis is immutable and raises InputError.

        Parameters
        ----------
        **changes
            New values for any of the constructor's arguments.

        Returns
        -------
        Basis
            This basis, reset to its unfitted state.
        """
        self._check_not_frozen()
        for name in changes:
            check_choice("a parameter", name, self._arguments)
        self._rebuild_basis(self._arguments | changes)
        return self

    def freeze(self) -> Self:
        basis = copy.copy(self)
        basis._is_frozen = True
        return basis

    def __sklearn_clone__(self) -> Self:
        return type(self)(**self._arguments).set_output(transform=self._output)

    def __sklearn_tags__(self) -> Any:
        return self._columns.__sklearn_tags__()

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def _rebuild_basis(self, arguments: dict[str, Any], **overrides: Any) -> None:
        rebuilt = type(self)(**arguments | overrides)
        vars(self).pop("_shared_writer", None)
        vars(self).update(vars(rebuilt), _arguments=arguments, _columns=_ColumnMetadata())

    def _set_dimension(self, variables: int) -> None:
        low, high = self._arguments["low"], self._arguments["high"]
        if np.ndim(low) == np.ndim(high) == 0:
            self._rebuild_basis(self._arguments, low=np.full(variables, low))
        elif variables != len(self._low):
            raise InputError(f"X has {variables} columns, but low and high have length {len(self._low)}")

    def _check_not_frozen(self) -> None:
        if self._is_frozen:
            raise InputError(
                "this basis cannot be changed, because weights depend on it: create a new basis, or clone it"
            )

    def _check_columns(self, x: object) -> None:
        if hasattr(x, "columns") and hasattr(self._columns, "feature_names_in_"):
            self._validate_data(self._columns, x, reset=False)

    def _validate_data(self, columns: _ColumnMetadata, X: Any, *, reset: bool) -> np.ndarray:
        from sklearn.utils.validation import validate_data

        try:
            return validate_data(columns, X, reset=reset, dtype=np.float64)
        except ValueError as error:
            raise InputError(str(error).replace(_ColumnMetadata.__name__, type(self).__name__)) from None
