"""The registry of basis types: serialization, and construction of a default basis."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats, check_choice
from fastabs.rl.features.custom_basis import CustomBasis
from fastabs.rl.features.feature_map import Basis
from fastabs.rl.features.fourier_basis import FourierBasis, SwitchedBasis, count_fourier_features
from fastabs.rl.features.hashed_bases import HashedTable, RandomTilings
from fastabs.rl.features.local_bases import RadialBasis, TableBasis, TileCoding

BASES: dict[str, type[Basis]] = {
    basis_class.type_name: basis_class
    for basis_class in (FourierBasis, TileCoding, RadialBasis, TableBasis, RandomTilings, HashedTable)
}
# The constructor parameters of each basis type, excluding `low` and `high`.
BASIS_PARAMETERS = {
    basis_type: tuple(inspect.signature(basis_class).parameters)[2:] for basis_type, basis_class in BASES.items()
}
# A default basis has at most this many features, unless every candidate is larger.
_MAX_DEFAULT_FEATURES = 1024
# Candidate (order, coupling) pairs, in order of preference.
_FOURIER_CANDIDATES = ((7, None), (5, None), (3, None), (3, 2), (2, 2), (7, 1), (3, 1))
_MAX_TABLE_SIZE = 2**20


def serialize_basis(basis: Basis) -> dict[str, Any]:
    return {"kind": basis.type_name} | basis.settings()


def deserialize_basis(serialized: dict[str, Any], features: Callable[..., None] | None) -> Basis:
    settings = dict(serialized)
    # Format 1 has no "kind" key.
    basis_type = settings.pop("kind", SwitchedBasis.type_name if "blocks" in settings else FourierBasis.type_name)
    if basis_type == SwitchedBasis.type_name:
        return SwitchedBasis(FourierBasis(**settings["basis"]), settings["blocks"])
    if basis_type == CustomBasis.type_name:
        if features is None:
            raise InputError("the function of a CustomBasis is not saved: pass it again as features=")
        return CustomBasis(features, **settings)
    return BASES[check_choice("basis type", basis_type, BASES)](**settings)


def make_default_basis(
    low: Floats,
    high: Floats,
    is_integer: bool,
    basis_type: str | None,
    settings: dict[str, Any],
    focus: Floats | None = None,
) -> Basis:
    """Create a basis over the bounds. If `basis_type` is None, infer it from `settings` and `is_integer`."""
    if basis_type is None:
        use_table = is_integer and fits_table(low, high) and not settings
        matching_types = (name for name, parameters in BASIS_PARAMETERS.items() if settings.keys() <= set(parameters))
        basis_type = TableBasis.type_name if use_table else next(matching_types, FourierBasis.type_name)
    for name in settings.keys() - BASIS_PARAMETERS[check_choice("basis", basis_type, BASES)]:
        raise InputError(
            f"{name} is not a setting of basis={basis_type!r}, which takes {list(BASIS_PARAMETERS[basis_type])}"
        )
    defaults: dict[str, Any] = (
        {"out_of_bounds": "clip", "focus": focus} if "focus" in BASIS_PARAMETERS[basis_type] else {}
    )
    if basis_type == FourierBasis.type_name and "order" not in settings:
        defaults |= _select_fourier_shape(len(low), settings)
    elif basis_type == RadialBasis.type_name:
        defaults["centers"] = int(np.clip(_MAX_DEFAULT_FEATURES ** (1 / len(low)), 2, 8))
    return BASES[basis_type](low, high, **defaults | settings)


def fits_table(low: Floats, high: Floats) -> bool:
    return bool(np.log(high - low + 1).sum() <= np.log(_MAX_TABLE_SIZE))


def _select_fourier_shape(variables: int, settings: dict[str, Any]) -> dict[str, Any]:
    for order, coupling in _FOURIER_CANDIDATES:
        coupling = 1 if settings.get("independent") else settings.get("coupling", coupling)
        if count_fourier_features(variables, order, coupling) <= _MAX_DEFAULT_FEATURES:
            break
    return {"order": order, "coupling": coupling}
