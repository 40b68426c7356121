"""Rejection sampling of a uniformly logged subset from a non-uniform or weighted log."""

import numpy as np

from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats
from fastabs.off_policy import support
from fastabs.off_policy.blocks import Block, LogMetadata, get_sample_weights, iter_blocks
from fastabs.off_policy.design import Survey
from fastabs.off_policy.estimates import Estimates
from fastabs.off_policy.estimators import SelfNormalizedInversePropensityScoring
from fastabs.off_policy.scorer import Scorer
from fastabs.off_policy.totals import UNIFORM

_MIN_MATCHES = 30


class RejectionSampler:
    """Accepts an event in proportion to its sample weight, over its propensity times its pool size."""

    def __init__(self, metadata: LogMetadata) -> None:
        self._design = design = Survey(iter_blocks(metadata.log)).fit_design(metadata, is_strict=True)
        self.needs_keys, self._max_weight, self._is_uniform = design.context_model is not None, 1.0, True
        self.is_needed = next(iter(metadata.log)).weights is not None
        if not self.is_needed and design.describe() == "uniform":
            self.needs_keys = False
            return
        scorer = Scorer([], SelfNormalizedInversePropensityScoring(), design=design)
        totals = scorer.compute_totals(metadata.iter_blocks(self.needs_keys))
        if violation := Estimates(totals, [], design.is_logged).get_support(UNIFORM).violation:
            raise InputError(f"replay needs a log that supports the uniform policy, but {violation}")
        self._is_uniform = support.is_uniform(totals)
        self.is_needed |= not self._is_uniform
        if not self.is_needed:
            return
        self._max_weight = max(self._compute_weights(block).max() for block in metadata.iter_blocks(self.needs_keys))
        expected_matches = totals.sums[0] * totals.min_propensity / totals.min_propensity_ratio / self._max_weight
        if expected_matches < _MIN_MATCHES:
            raise InputError(
                f"the log is too skewed to replay: with propensities down to {totals.min_propensity:.2g}, "
                f"rejection sampling would leave a policy about {expected_matches:.1f} events to learn from. "
                "A policy that does not learn can be scored with evaluate"
            )

    def _compute_weights(self, block: Block) -> Floats:
        if self._is_uniform:
            return get_sample_weights(block.events)
        parts = block.split_by_width(self._design.row_width)
        propensities = np.concatenate([self._design.get_propensities(p, self._design.predict(p)) for p in parts])
        return get_sample_weights(block.events) / (propensities * block.events.pool_sizes)

    def sample_indices(self, block: Block, rng: np.random.Generator) -> np.ndarray | None:
        """Return the accepted events, in which each action of a pool is equally likely, or None for all."""
        if not self.is_needed:
            return None
        return np.flatnonzero(rng.random(len(block.events)) * self._max_weight < self._compute_weights(block))
