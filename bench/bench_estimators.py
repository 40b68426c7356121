"""The estimators against Open Bandit Pipeline's on the real logs, and the speed of estimated propensities."""

import numpy as np
import pytest

from fastabs import LGA, ClickLog, evaluate, read_clicks
from tests.recommender.simulations import OPEN_BANDIT, OPEN_BANDIT_COLUMNS, needs_open_bandit


@pytest.mark.peers
@needs_open_bandit
def test_estimators_match_open_bandit_pipeline(remote_peer, record_metric, tmp_path):
    obp, path, relative_errors = remote_peer("obp", "obp_estimators"), tmp_path / "inputs.npz", []
    for name in ("random", "bts"):
        log = read_clicks(OPEN_BANDIT / f"{name}-men.csv", **OPEN_BANDIT_COLUMNS, position="position")
        model = LGA().fit(log)
        rankings = np.array([model.rank(context, 3) for context in log.contexts()])
        ranked, predicted_rewards = 1.0 * (rankings[:, None] == log.action_ids[:, None]), model.predict(log)
        events = {"rewards": log.rewards, "actions": log.action_index, "propensities": log.propensities}
        events |= {"positions": log.positions - 1, "predicted_rewards": predicted_rewards}
        mixed, greedy = 0.7 * ranked + 0.3 / ranked.shape[1], ranked[:, :, :1].repeat(3, axis=2)
        for policy, probabilities in ((model, greedy), (model, ranked), (mixed, mixed)):
            np.savez(path, probabilities=probabilities, **events)
            # obp's replay counts only deterministic choices, and ours rejects a non-uniform log.
            for estimator in ["ips", "snips", "dr"] + ["replay"] * (name == "random" and policy is model):
                reward_model = model if estimator == "dr" else None
                report = evaluate(policy, log, estimator, reward_model, ranked=probabilities is not greedy)
                assert report.value > 0
                relative_errors.append(abs(report.value / obp.call("estimate_value", estimator, str(path)) - 1))
    assert max(relative_errors) < 1e-9
    record_metric(
        f"Largest relative gap to obp, of {len(relative_errors)} estimates on the Open Bandit logs",
        max(relative_errors),
        "",
        upper_limit=1e-9,
    )


@pytest.mark.parametrize(("events", "features", "actions"), [(20_000, 12, 80), (100_000, 20, 10)])
def test_estimated_propensities_speed(compare_with_peer, events, features, actions):
    from sklearn.linear_model import LogisticRegression

    rng = np.random.default_rng(0)
    contexts = rng.normal(size=(events, features))
    logits = contexts @ rng.normal(0, 0.7 / np.sqrt(features), (features, actions))
    logged_actions, clicks = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1), rng.random(events) < 0.1
    log = ClickLog.from_arrays(contexts, logged_actions, clicks)

    def run_peer():
        weights = np.empty(events)
        for fold in (0, 1):
            classifier = LogisticRegression().fit(contexts[1 - fold :: 2], logged_actions[1 - fold :: 2])
            weights[fold::2] = (logged_actions[fold::2] == 0) / classifier.predict_proba(contexts[fold::2])[:, 0]
        return weights @ clicks / weights.sum()

    compare_with_peer(
        f"`evaluate` with estimated propensities, {events:,} events and {actions} actions",
        ours=lambda: evaluate(0, log, propensities="estimate", workers=1),
        peer=run_peer,
        peer_name="two multinomial logistic regressions",
        goal=1,
        check_equal=lambda report, value: report.value_interval[0] < value < report.value_interval[1],
    )
