"""Open Bandit Pipeline's estimators."""

import numpy as np
from obp.ope import DoublyRobust, InverseProbabilityWeighting, ReplayMethod, SelfNormalizedInverseProbabilityWeighting

ESTIMATORS = {
    "replay": ReplayMethod,
    "ips": InverseProbabilityWeighting,
    "snips": SelfNormalizedInverseProbabilityWeighting,
    "dr": DoublyRobust,
}


def estimate_value(estimator, path):
    with np.load(path) as saved:
        return float(
            ESTIMATORS[estimator]().estimate_policy_value(
                reward=saved["rewards"],
                action=saved["actions"],
                position=saved["positions"],
                pscore=saved["propensities"],
                action_dist=saved["probabilities"],
                estimated_rewards_by_reg_model=saved["predicted_rewards"][:, :, None].repeat(3, axis=2),
            )
        )
