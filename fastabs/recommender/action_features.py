"""Action features, which score cold-start actions that have few or no impressions."""

from typing import NamedTuple

import numpy as np

from fastabs._utils.linalg import invert_nonzero
from fastabs._utils.validation import Floats
from fastabs.clicklog.encoding import Encoder
from fastabs.clicklog.feature_matrix import FeatureMatrix, stack_matrices
from fastabs.clicklog.feature_names import Features
from fastabs.clicklog.ids import Ids, find_ids, union_ids
from fastabs.clicklog.log import ClickLog
from fastabs.clicklog.ragged import find_unique_codes


class ActionFeatures(NamedTuple):
    """A feature matrix with one row for each of `ids`."""

    ids: Ids
    matrix: FeatureMatrix

    @classmethod
    def from_log(cls, chunk: ClickLog) -> ActionFeatures | None:
        matrix = chunk.action_features
        if matrix is None:
            return None
        # All rows of an action table are kept. Webscope features are parsed from the event lines, so a slice
        # of a log also holds those of articles that appear only later, and these are dropped.
        if any(feature.kind == "sparse" for feature in matrix.features):
            logged_actions = find_unique_codes(chunk.action_index)
            return cls(chunk.action_ids[logged_actions], matrix[logged_actions])
        return cls(chunk.action_ids, matrix)


class ActionMap(NamedTuple):
    """An affine function of an action's features."""

    features: Features
    centre: Floats
    weights: Floats

    def __call__(self, matrix: FeatureMatrix) -> Floats:
        return (Encoder(self.features)(matrix).to_dense() - self.centre) @ self.weights

    def compose_weights(self, weights: Floats) -> ActionMap:
        return self._replace(weights=self.weights @ weights)


def merge_action_features(old: ActionFeatures | None, new: ActionFeatures | None) -> ActionFeatures | None:
    """Return the union of the actions. For an id in both, `new` takes precedence."""
    if old is None or new is None or old.matrix is new.matrix:
        return new or old
    ids = union_ids([old.ids, new.ids])
    new_rows = find_ids(ids, new.ids)
    rows = np.where(new_rows >= 0, new_rows + len(old.ids), find_ids(ids, old.ids))
    return ActionFeatures(
        ids, stack_matrices([old.matrix, Encoder(old.matrix.features).encode_with_new_features(new.matrix)])[rows]
    )


def standardize_action_features(
    action_features: ActionFeatures | None, ids: Ids, exposure: Floats
) -> tuple[ActionMap | None, Floats]:
    """Return the standardizing map, and the standardized features of `ids`.

    They have mean 0 weighted by `exposure`, and unit total variance. Categorical features share one scale, so
    that a rare category is not inflated.
    """
    rows = find_ids(ids, ids[:0] if action_features is None else action_features.ids)
    if action_features is None or not exposure[rows >= 0].any():
        return None, np.zeros((len(ids), 0))
    features, values = action_features.matrix.features, action_features.matrix[rows[rows >= 0]].to_dense()
    centre = values[0] + np.average(values - values[0], axis=0, weights=exposure[rows >= 0])
    std = np.sqrt(np.mean((values - centre) ** 2, axis=0))
    is_category = np.array([feature.kind in ("category", "tag") for feature in features], bool)
    scale = np.where(is_category, 1.0 * (std > 0), invert_nonzero(std))
    scale = scale / (np.linalg.norm(scale * std) or 1)
    standardized = np.zeros((len(ids), np.count_nonzero(scale)))
    standardized[rows >= 0] = ((values - centre) * scale)[:, scale > 0]
    return ActionMap(features, centre, np.diag(scale)[:, scale > 0]), standardized
