"""The immutable result of every fitter: a predictor, and its transform to goals and outcomes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastabs._utils.arrays import pad_to_length
from fastabs._utils.validation import Floats, Ints
from fastabs.clicklog.feature_names import Features
from fastabs.clicklog.ids import Ids
from fastabs.clicklog.ragged import as_readonly_contiguous
from fastabs.recommender.action_features import ActionFeatures, ActionMap
from fastabs.recommender.forms.remainders import RemainderTerms, fit_balancing_transform
from fastabs.recommender.landmarks import Landmarks, count_landmarks
from fastabs.recommender.predictor import Predictor


class Terms(NamedTuple):
    """For each logged action: its event count, effective sample size, and row (bias, goal weights)."""

    ids: Ids
    events: Ints
    sizes: Floats
    rows: Floats


@dataclass(frozen=True, eq=False)
class Solution:
    """Components beyond the predictor's rank, up to `n_components`, are zero.

    `singular_values` are those of K_ca, and `stds` the context features' standard deviations. `remainders` is
    the paper's T, or the inputs for fitting it. No action choice depends on T, so it is computed lazily.
    """

    predictor: Predictor
    n_components: int
    singular_values: Floats
    stds: Floats
    remainders: Floats | tuple[RemainderTerms, RemainderTerms]

    @classmethod
    def from_standardized_goals(
        cls,
        features: Features,
        landmarks: Landmarks | None,
        linear: Floats,
        offsets: Floats,
        terms: Terms,
        singular_values: Floats,
        stds: Floats,
        *,
        n_components: int,
        noise: float,
        last_time: float | None,
        action_map: ActionMap | None,
    ) -> Solution:
        """Row 0 of `linear` and `offsets` is the shared reward. The other rows are whitened goals."""
        values = singular_values[: len(linear) - 1]
        root = np.sqrt(values)
        rows, fractions = terms.rows / np.append(1, root), terms.sizes / terms.sizes.sum()
        predictor = Predictor(
            features,
            terms.ids,
            terms.events.astype(np.float64),
            linear[1:] * root[:, None],
            offsets[1:] * root,
            pad_to_length(rows, len(rows) + 1),
            linear[0],
            float(offsets[0]),
            float(np.sqrt(noise)),
            np.stack([0 * root, root]),
            landmarks,
            action_map=action_map and action_map._replace(weights=action_map.weights / np.append(1, root)),
            last_time=last_time,
        )
        # The remainder norms are taken over whitened contexts, and over actions weighted by exposure.
        context = RemainderTerms(0.0, np.zeros((len(values),) * 2), np.diag(values))
        action = RemainderTerms.from_block(fractions * rows[:, 0], rows[:, 1:].T * np.sqrt(fractions) / 2)
        return cls(predictor, n_components, singular_values, stds, (context, action))

    @cached_property
    def transform(self) -> Floats:
        return fit_balancing_transform(*self.remainders) if isinstance(self.remainders, tuple) else self.remainders

    def compute_goals(self, contexts: Any) -> Floats:
        """Return h(c), with shape (contexts, n_components)."""
        goals = self.transform @ self.predictor.compute_goals(self.predictor.encode(contexts))
        return np.ascontiguousarray(pad_to_length(goals, self.n_components).T)

    @property
    def outcomes(self) -> Floats:
        """f(a), with shape (actions, n_components)."""
        return as_readonly_contiguous(
            pad_to_length(self._compute_outcomes(self.predictor.action_terms.weights).T, self.n_components).T
        )

    @property
    def action_term(self) -> Floats:
        return as_readonly_contiguous(self.predictor.action_terms.bias + np.sum(self.outcomes**2, axis=1))

    def _compute_outcomes(self, weights: Floats) -> Floats:
        """Return f such that 2 h·f equals the product of `weights` and the predictor's goals."""
        return weights @ np.linalg.inv(self.transform) / 2

    def compute_sensitivities(self) -> Floats:
        """Return the change in the goal per standard deviation of each feature: (components, features).

        In a non-linear model, it is the root mean square over the landmarks, with the sign of the mean.
        """
        landmarks, weights = self.predictor.landmarks, self.transform @ self.predictor.goal_map
        linear_sensitivities = weights[:, count_landmarks(landmarks) :] * self.stds
        if landmarks is None:
            return linear_sensitivities
        sensitivities = linear_sensitivities + landmarks.compute_sensitivities(
            weights[:, : count_landmarks(landmarks)], len(self.stds)
        )
        return np.copysign(np.sqrt(np.mean(sensitivities**2, axis=0)), sensitivities.mean(axis=0))

    def add_actions(self, action_features: ActionFeatures | None) -> Solution:
        if action_features is None or self.predictor.action_map is None:
            return self
        return replace(self, predictor=self.predictor.add_actions(action_features))

    def drop_action_term(self) -> Predictor:
        """Return the predictor whose greedy action has the outcome nearest to the goal."""
        terms = self.predictor.terms.copy()
        terms[:, 0] = -np.sum(self._compute_outcomes(terms[:, 1:]) ** 2, axis=1)
        return replace(self.predictor, terms=terms, action_map=None)
