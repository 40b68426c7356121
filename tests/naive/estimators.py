"""Per-event reference estimators. `probabilities` and `predicted_rewards` are (events, actions)."""

import numpy as np


def estimate_value(estimator, probabilities, log, predicted_rewards=None):
    total = weight_sum = 0.0
    for event, (action, reward) in enumerate(zip(log.action_index, log.rewards, strict=True)):
        propensity = 1 / len(log.pool(event)) if log.propensities is None else log.propensities[event]
        weight = probabilities[event, action] / (1 if estimator == "replay" else propensity)
        weight_sum += weight
        if estimator == "dr":
            total += probabilities[event] @ predicted_rewards[event] + weight * (
                reward - predicted_rewards[event, action]
            )
        else:
            total += weight * reward
    return total / (weight_sum if estimator in ("replay", "snips") else len(log))


def get_uniform_probabilities(log):
    return np.array([np.isin(log.action_ids, log.pool(e)) / len(log.pool(e)) for e in range(len(log))])


def estimate_nctr(estimator, probabilities, log, predicted_rewards=None):
    if estimator != "replay":
        return estimate_value(estimator, probabilities, log, predicted_rewards) / estimate_value(
            estimator, get_uniform_probabilities(log), log, predicted_rewards
        )
    matched_reward = sum(probabilities[e, log.action_index[e]] * log.rewards[e] for e in range(len(log)))
    return matched_reward / sum(log.rewards[e] / len(log.pool(e)) for e in range(len(log)))
