"""Nyström features: the kernel between a context and each of a set of landmark points.

The kernel is Cauchy's, 1 / (1 + ‖z − point‖²), at z = asinh((context − centre) / scale) @ metric. The inverse
hyperbolic sine keeps a column's outliers from dominating its scale.
"""

from typing import NamedTuple

import numpy as np

from fastabs._utils.cauchy_kernel import compute_cauchy_kernel
from fastabs._utils.validation import Floats, Ints


def compute_kernel_gradients(z: Floats, points: Floats, weights: Floats) -> Floats:
    """Return the gradient of `compute_cauchy_kernel(z, points) @ weights.T` with respect to `z`.

    Its shape is (len(z), len(weights), dimensions).
    """
    coefficients = 2 * compute_cauchy_kernel(z, points)[:, None, :] ** 2 * weights
    return coefficients @ points - coefficients.sum(axis=2, keepdims=True) * z[:, None, :]


class Landmarks(NamedTuple):
    """`columns` indexes the features in use, and `stds` are their standard deviations after asinh."""

    columns: Ints
    centre: Floats
    scale: Floats
    stds: Floats
    metric: Floats
    points: Floats

    def __call__(self, contexts: Floats, origin: Floats | None = None) -> Floats:
        """Return the kernel values of dense `contexts`, which are relative to `origin` if it is given."""
        centre = self.centre if origin is None else self.centre - origin[self.columns]
        compressed = np.arcsinh((contexts[:, self.columns] - centre) / self.scale)
        return compute_cauchy_kernel(compressed @ self.metric, self.points)

    def compute_sensitivities(self, weights: Floats, feature_count: int) -> Floats:
        """Return the change in `self(contexts) @ weights.T` per standard deviation of each feature.

        It is evaluated at each landmark, with shape (landmarks, len(weights), feature_count).
        """
        result = np.zeros((len(self.points), len(weights), feature_count))
        result[..., self.columns] = (
            compute_kernel_gradients(self.points, self.points, weights) @ self.metric.T * self.stds
        )
        return result


def count_landmarks(landmarks: Landmarks | None) -> int:
    return 0 if landmarks is None else len(landmarks.points)
