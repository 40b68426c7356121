"""The users of synthetic days. Feature 1 is the constant."""

import numpy as np

from fastabs._utils.validation import Floats
from fastabs.clicklog.feature_matrix import FeatureMatrix, pack_bits
from fastabs.clicklog.feature_names import Features

_ANONYMOUS_FRACTION = 0.37
_SEGMENT_COUNT = 24


class BinaryUsers:
    """R6B users: a mixture of Bernoulli segments, with anonymous users and duplicate and unused features."""

    def __init__(self, features: Features, rng: np.random.Generator) -> None:
        self._features = features
        width = len(features)
        logits = rng.normal(-2.7 if width > 40 else -0.8, 0.9, width) + rng.normal(0, 1.1, (_SEGMENT_COUNT, width))
        degenerate = 1 + rng.permutation(width - 2)[: 3 * (width // 24)]
        unused, self._copies, self._originals = degenerate.reshape(3, -1)
        # A feature is 1 if a random byte is below its threshold. The last segment is the anonymous users.
        self._thresholds = np.zeros((_SEGMENT_COUNT + 1, width), np.uint8)
        self._thresholds[:-1] = np.clip(256 / (1 + np.exp(-logits)), 1, 255)
        self._thresholds[:, unused] = 0

    def sample(self, row_count: int, rng: np.random.Generator) -> FeatureMatrix:
        segments = np.where(
            rng.random(row_count) < _ANONYMOUS_FRACTION, _SEGMENT_COUNT, rng.integers(_SEGMENT_COUNT, size=row_count)
        )
        thresholds = self._thresholds[segments]
        random_bytes = rng.integers(2**64, size=-(-thresholds.size // 8), dtype=np.uint64).view(np.uint8)
        flags = random_bytes[: thresholds.size].reshape(thresholds.shape) < thresholds
        flags[:, 0] = True
        flags[:, self._copies] = flags[:, self._originals]
        return FeatureMatrix.from_bits(self._features, pack_bits(flags))


class MembershipUsers:
    """R6A users: soft memberships in a few clusters."""

    def __init__(self, features: Features, rng: np.random.Generator) -> None:
        self._features = features

    def sample(self, row_count: int, rng: np.random.Generator) -> FeatureMatrix:
        memberships = sample_memberships(row_count, len(self._features) - 1, rng)
        return FeatureMatrix.from_numbers(self._features, np.column_stack([np.ones(row_count), memberships]))


def sample_memberships(row_count: int, cluster_count: int, rng: np.random.Generator) -> Floats:
    """Sample rows that sum to 1, rounded to the six decimals of the text format."""
    weights = rng.standard_exponential((row_count, cluster_count)) ** 2
    edges = np.rint(1e6 * weights.cumsum(axis=1) / weights.sum(axis=1, keepdims=True))
    return np.diff(edges, axis=1, prepend=0) / 1e6
