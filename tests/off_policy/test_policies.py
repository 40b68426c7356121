"""Every form of a policy or a reward model gives the same report as the equivalent array."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC

from fastabs import InputError, evaluate, read_clicks, scan_clicks
from fastabs.clicklog import log as log_module
from fastabs.off_policy.blocks import LogMetadata
from fastabs.off_policy.cross_fitting import assign_folds
from tests.naive import estimators as naive
from tests.recommender.simulations import simulate_log

COLUMNS = {"action": "offer", "reward": "won", "context": ["age", "city"], "time": "time"}
OFFERS = ["sms", "email", "call"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(log_module, "get_max_batch_rows", lambda cells_per_row: 177)


@pytest.fixture
def frame():
    """Return rows that are not in time order. `best` is the offer with the highest expected reward."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.integers(20, 80, 900), "city": rng.choice(["Oslo", "Rome"], 900)})
    frame["best"] = np.where(frame.age > 60, "call", np.where(frame.city == "Oslo", "sms", "email"))
    frame["offer"], frame["time"] = rng.choice(OFFERS, 900), rng.permutation(900)
    return frame.assign(won=1 * (rng.random(900) < 0.1 + 0.6 * (frame.offer == frame.best)))


def get_approx_metrics(report):
    return pytest.approx((report.value, report.nctr, *report.value_interval, report.matches))


def are_reports_close(first, second):
    return get_approx_metrics(first).expected == get_approx_metrics(second)


def test_id_function_and_constant_id_match_arrays():
    log = simulate_log(600).log
    chosen = np.where(log.contexts()[:, 0] > 0, 10, 30)
    assert evaluate(lambda contexts: np.where(contexts[:, 0] > 0, 10, 30), log) == evaluate(chosen, log)
    assert evaluate(20, log) == evaluate("20", log) == evaluate(np.full(600, 20), log)


def test_function_probabilities_are_renormalized_per_pool():
    log, odds = simulate_log(600, pools=True).log, np.arange(1, 7) / 21
    probabilities = naive.get_uniform_probabilities(log) * odds
    expected = evaluate(probabilities / probabilities.sum(axis=1, keepdims=True), log)
    assert are_reports_close(evaluate(lambda contexts: np.tile(odds, (len(contexts), 1)), log), expected)


def test_policy_object_receives_pools():
    class MaxIdPolicy:
        def probabilities(self, context, pool):
            return pool == pool.max()

    log = simulate_log(600, pools=True).log
    assert are_reports_close(evaluate(MaxIdPolicy(), log), evaluate([log.pool(e).max() for e in range(600)], log))


@pytest.mark.parametrize("estimator_class", [LogisticRegression, LinearSVC, Ridge])
def test_estimator_policy_chooses_argmax_in_pool(estimator_class):
    simulation = simulate_log(600, pools=True)
    log, contexts = simulation.log, simulation.log.contexts()
    fitted = estimator_class().fit(
        contexts, simulation.expected if estimator_class is Ridge else log.action_ids[simulation.expected.argmax(1)]
    )
    scores = np.full((600, 6), -1e9)
    columns = slice(None) if estimator_class is Ridge else log.action_ids.searchsorted(fitted.classes_)
    scores[:, columns] = (fitted.predict if estimator_class is Ridge else fitted.decision_function)(contexts)
    has_candidate = np.where(simulation.pool_mask, scores, -np.inf).max(axis=1) > -1e9
    best = log.action_ids[np.where(simulation.pool_mask, scores, -np.inf).argmax(axis=1)]
    assert evaluate(fitted, log[has_candidate]) == evaluate(best[has_candidate], log[has_candidate])


def test_pipeline_and_function_policies_accept_scan(frame, tmp_path):
    encoder = make_column_transformer((OneHotEncoder(), ["city"]), remainder="passthrough")
    fitted = make_pipeline(encoder, LogisticRegression(max_iter=999)).fit(frame[["city", "age"]], frame.best)
    frame = frame.sort_values("city")
    for index, (_, part) in enumerate(frame.groupby("city")):
        part.to_csv(tmp_path / f"{index}.csv", index=False)
    scan, log = scan_clicks(tmp_path, **COLUMNS), read_clicks(tmp_path, **COLUMNS)
    assert are_reports_close(evaluate(fitted, scan), evaluate(fitted.predict(frame[["city", "age"]]), log))
    rome_index = log.feature_names.index("city=Rome")
    expected = evaluate(np.where(frame.city == "Rome", "email", "sms"), log)
    assert are_reports_close(
        evaluate(lambda contexts: np.where(contexts[:, rome_index], "email", "sms"), scan), expected
    )


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame, dict])
def test_frame_columns_are_matched_by_name(frame, frame_class):
    log = read_clicks(frame, **COLUMNS)
    policy = frame_class({"sms": np.full(900, 0.9), "call": np.full(900, 0.1)})
    assert are_reports_close(evaluate(policy, log), evaluate(np.tile([0.1, 0, 0.9], (900, 1)), log))
    rewards = frame_class({offer: np.full(900, value) for offer, value in zip(OFFERS, [3.0, 2, 1], strict=True)})
    expected = evaluate("sms", log, reward_model=np.tile([1, 2, 3], (900, 1)))
    assert are_reports_close(evaluate("sms", log, reward_model=rewards), expected)


@pytest.mark.parametrize("read", [read_clicks, scan_clicks])
def test_frame_rows_are_aligned_after_split(frame, read):
    train, test = read(frame, **COLUMNS).split(0.7)
    expected = evaluate(frame.best.to_numpy()[test.source_rows], test)
    assert expected.nctr > 2
    later = frame[frame.time >= 630]
    for policy in (
        frame.best,
        frame[["best"]],
        pl.Series(frame.best.tolist()),
        later.best,
        frame.best.iloc[test.source_rows],
    ):
        assert evaluate(policy, test) == expected
    for policy, log in ((frame.best[630:], test), (frame.best[:630], train), (pl.Series([*frame.best[630:]]), test)):
        with pytest.raises(InputError, match="source_rows"):
            evaluate(policy, log)


def test_sorted_frame_slice_is_not_reordered(frame):
    frame = frame.sort_values("time", ignore_index=True)
    for log, part in zip(read_clicks(frame, **COLUMNS).split(0.7), (frame[:630], frame[630:]), strict=True):
        expected = evaluate(part.best.to_numpy(), log)
        assert evaluate(part.best, log) == evaluate(part.best.reset_index(drop=True), log) == expected


def test_reward_model_forms_match_array():
    simulation = simulate_log(600, noise=0.1)
    log, contexts = simulation.log, simulation.log.contexts()
    regressor = LinearRegression().fit(contexts, simulation.expected)
    expected = evaluate(10, log, reward_model=simulation.expected)
    assert are_reports_close(evaluate(10, log, reward_model=regressor), expected)
    assert are_reports_close(evaluate(10, log, reward_model=regressor.predict), expected)


@pytest.mark.parametrize("estimator_class", [Ridge, LogisticRegression])
def test_unfitted_reward_model_is_cross_fitted(estimator_class):
    log, table = simulate_log(601).log, np.empty((601, 6))
    pairs = np.hstack([log.contexts(), np.eye(6)[log.action_index]])
    folds = np.concatenate([assign_folds(block) for block in LogMetadata(log).iter_blocks()])
    for fold in (0, 1):
        fitted = estimator_class().fit(pairs[folds != fold], log.rewards[folds != fold])
        for action in range(6):
            inputs = np.hstack([log.contexts(), np.eye(6)[[action] * 601]])[folds == fold]
            table[folds == fold, action] = (
                fitted.predict(inputs) if estimator_class is Ridge else fitted.predict_proba(inputs)[:, 1]
            )
    assert are_reports_close(evaluate(10, log, reward_model=estimator_class()), evaluate(10, log, reward_model=table))


class UnnormalizedPolicy:
    def probabilities(self, context, pool):
        return np.ones(len(pool))


@pytest.mark.parametrize(
    "policy, reward_model, message",
    [
        (lambda contexts: ["sms"], None, "a row for each"),
        (lambda contexts: np.ones((len(contexts), 3)), None, "sum to 1"),
        (UnnormalizedPolicy(), None, "sum to 1"),
        (UnnormalizedPolicy, None, r"pass UnnormalizedPolicy\(\)"),
        (LogisticRegression(), None, "not fitted"),
        (Ridge().fit(np.eye(5), np.eye(5)), None, "5 features"),
        (Ridge().fit(pd.DataFrame({"income": [1, 2]}), np.eye(2)), None, "'income'"),
        ({"a": [0.5] * 900, "b": [0.5] * 900}, None, "named after the actions"),
        ({"sms": [0.5] * 900, "fax": [0.5] * 900}, None, "sum to 1"),
        (pd.Series(["sms"] * 901), None, "901 rows"),
        ("sms", {"sms": [0.5] * 900}, "no column for the actions 'call', 'email'"),
    ],
)
def test_bad_input_raises_input_error(frame, policy, reward_model, message):
    with pytest.raises(InputError, match=message):
        evaluate(policy, read_clicks(frame, **COLUMNS), reward_model=reward_model)


def test_evaluate_command_scores_policy_column(cli, frame, tmp_path):
    frame.to_csv(tmp_path / "log.csv", index=False)
    flags = ["--action", "offer", "--reward", "won", "--context", "age,city", "--time", "time", "--policy", "best"]
    command, log = ["clicks", "evaluate", tmp_path / "log.csv", *flags], read_clicks(frame, **COLUMNS)
    assert cli(*command, "--json").json["nctr"] == pytest.approx(evaluate(frame.best, log).nctr)
    later = evaluate(frame.best, log.split(0.5)[1])
    assert cli(*command, "--split", 0.5, "--json").json["nctr"] == pytest.approx(later.nctr)
    assert cli(*command, "--estimate-propensities", "--json").json["estimator"] == "dr"
    assert "leave out" in cli(*command, "-n", 2).err
