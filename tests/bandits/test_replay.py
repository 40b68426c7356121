import pickle
from dataclasses import replace

import numpy as np
import pytest

from fastabs import (
    LGA,
    UCB,
    ClickLog,
    EpsilonGreedy,
    InputError,
    LinUCB,
    SyntheticClicks,
    Thompson,
    evaluate,
    load,
    read_clicks,
    replay,
)
from fastabs.plots import plot_replay
from tests.bandits.agreement import SimulatedDay
from tests.naive import bandits as naive
from tests.recommender.simulations import OPEN_BANDIT, OPEN_BANDIT_COLUMNS, needs_open_bandit, simulate_log


def make_skewed_log(events=30_000):
    """The logging policy favours the worst action, especially for the users who click most."""
    rng = np.random.default_rng(0)
    is_active_user = rng.random(events) < 0.5
    probabilities = np.where(is_active_user[:, None], [0.8, 0.1, 0.1], [0.2, 0.4, 0.4])
    logged_actions = (probabilities.cumsum(axis=1) > rng.random((events, 1))).argmax(axis=1)
    clicks = rng.random(events) < 0.1 + 0.1 * logged_actions + 0.4 * is_active_user
    return ClickLog.from_arrays(
        is_active_user[:, None], logged_actions, clicks, probabilities[np.arange(events), logged_actions]
    )


def test_replay_of_user_policy_matches_compiled_bandit():
    log, reference = simulate_log(600, 3, binary=False, pools=True).log, naive.LinUCB(0.3, 1.0, 3)
    result = replay({"reference": reference, "compiled": LinUCB(0.3, 1.0)}, log)
    assert result.reports["reference"] == result.reports["compiled"]
    assert not reference.A and len(result.policies["reference"].A) == 6


def test_replay_updates_stochastic_policy_in_proportion():
    class BiasedRandomPolicy:
        update_count = 0

        def probabilities(self, context, pool):
            return {10: 0.9, 20: 0.1}

        def update(self, context, action, reward):
            self.update_count += action == 10

    result = replay(BiasedRandomPolicy(), simulate_log(6000).log, seed=0)
    assert result.policy.update_count / result.report.matches == pytest.approx(0.9, abs=0.03)


def test_replay_of_static_policy_matches_evaluate():
    train, test = simulate_log(pools=True).log.split(0.5)
    model = LGA().fit(train)
    report, expected = replay(model, test, seeds=3).report, evaluate(model, test, "replay")
    assert (report.value, *report.value_interval, report.nctr, *report.nctr_interval) == pytest.approx(
        (expected.value, *expected.value_interval, expected.nctr, *expected.nctr_interval)
    )


def test_replay_sorts_events_by_time():
    log = simulate_log(2000).log
    assert replay(LinUCB(), log[::-1]).report == replay(LinUCB(), log).report
    with pytest.raises(InputError, match="in_time_order"):
        replay(log.actions, log[::-1])


def test_replay_averages_seeds_independently_of_workers():
    log, policies = simulate_log(3000).log, {"a": Thompson(), "b": LinUCB()}
    result = replay(policies, log, seeds=3, seed=5, workers=1)
    assert result.reports == replay(policies, log, seeds=3, seed=5, workers=3).reports
    assert result.runs["b"][0].value == replay(LinUCB(), log).report.value
    for name, runs in result.runs.items():
        assert len({run.value for run in runs}) == 3
        assert result.reports[name].nctr == pytest.approx(np.mean([run.nctr for run in runs]))
        np.testing.assert_allclose(result.curves[name].nctr[:, -1], [run.nctr for run in runs])
    assert policies["a"].updates == 0 and str(pickle.loads(pickle.dumps(result))) == str(result)
    with pytest.raises(InputError, match="2 policies"):
        _ = result.report


def test_replay_notes_depend_on_run_count():
    log, policies = simulate_log(100).log, {"bandit": UCB(), "constant": 10}
    assert any(note.startswith("A learning policy's interval") for note in replay(policies, log).notes())
    result = replay(policies, log, seeds=2, seed=0)
    *common_notes, interval_note = result.runs["bandit"][0].notes
    assert "includes 1" in interval_note and result.reports["bandit"].notes == tuple(common_notes)


@pytest.mark.parametrize("make_bandit", [lambda seed: LinUCB(0.3, 1.0), lambda seed: EpsilonGreedy(0.3, seed=seed)])
def test_replay_agrees_with_online_runs(make_bandit):
    day = SimulatedDay(3000, articles=5, pool_size=3, click_rate=0.3)
    online_nctrs = [day.run_online(make_bandit(seed)) for seed in range(10)]
    replay_nctrs = [replay(make_bandit(seed), day.sample_log(), seed=seed).report.nctr for seed in range(20)]
    error = np.hypot(np.std(online_nctrs) / np.sqrt(10), np.std(replay_nctrs) / np.sqrt(20))
    assert abs(np.mean(online_nctrs) - np.mean(replay_nctrs)) < 4 * error < np.mean(online_nctrs) - 1


def test_intervals_cover_the_mean_of_runs():
    day = SimulatedDay(4000, articles=5, pool_size=3, click_rate=0.2)
    reports = [replay(LinUCB(0.1, 1.0), day.sample_log(), seeds=4, seed=seed).report for seed in range(100)]
    mean_nctr = np.mean([report.nctr for report in reports])
    assert np.mean([r.nctr_interval[0] < mean_nctr < r.nctr_interval[1] for r in reports]) >= 0.93


def test_replay_counts_sample_weights():
    log = simulate_log(20_000).log
    is_kept = (log.rewards > 0) | (np.arange(len(log)) % 2 == 0)
    downsampled = replace(log, weights=2 - log.rewards)[is_kept]
    assert replay(10, downsampled, seed=0).report.uniform_value == pytest.approx(log.rewards.mean(), abs=0.015)


@pytest.mark.parametrize("changes", [{}, {"propensities": None}])
def test_replay_applies_rejection_sampling_to_skewed_log(changes):
    report = replay(UCB(), replace(make_skewed_log(), **changes), seed=0).report
    # Without rejection sampling, the best action is logged mostly for inactive users, and averages 0.38.
    assert report.value == pytest.approx(0.49, abs=0.03) and report.uniform_value == pytest.approx(0.4, abs=0.02)
    assert (
        report.events == pytest.approx(0.3 * 30_000, rel=0.1 if changes else 0.05) and "rejection" in report.notes[-1]
    )


def make_log_with_removed_action():
    rng = np.random.default_rng(0)
    pool_sizes = np.repeat([20, 19], 20_000)
    logged_actions = rng.integers(pool_sizes)
    return ClickLog.from_arrays(
        np.zeros((40_000, 1)), logged_actions, rng.random(40_000) < logged_actions**3 / 1e4, 1 / pool_sizes
    )


@pytest.mark.parametrize(
    "log, message",
    [
        (lambda: replace(make_skewed_log(), propensities=np.ones(30_000)), "do not overlap"),
        (lambda: make_skewed_log(200), "too skewed"),
        (lambda: make_skewed_log()[:0], "no events"),
        (make_log_with_removed_action, "pool="),
    ],
)
def test_replay_rejects_unsupported_log(log, message):
    with pytest.raises(InputError, match=message):
        replay(UCB(), log(), seed=0)


@needs_open_bandit
def test_replay_on_open_bandit_logs_reports_limits():
    uniform, skewed_log = (read_clicks(OPEN_BANDIT / f"{n}-men.csv", **OPEN_BANDIT_COLUMNS) for n in ("random", "bts"))
    assert "Too few clicks" in str(replay(LinUCB(), uniform))
    with pytest.raises(InputError, match="too skewed"):
        replay(LinUCB(), skewed_log)


@pytest.mark.parametrize("noise", [None, 1.0])
def test_plot_replay_ends_at_reported_value(noise):
    result = replay({"_a$": UCB(), "b": 10}, simulate_log(2000, noise=noise).log, seeds=2, seed=0)
    figure, report = plot_replay(result), result.reports["_a$"]
    assert figure.axes[0].lines[0].get_ydata()[-1] == pytest.approx(report.nctr or report.value)
    assert len(figure.legends[0].texts) == 3


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    path = tmp_path_factory.mktemp("day") / "day.gz"
    SyntheticClicks(6000, format="r6a", articles=8, pool_size=5, click_rate=0.2, seed=0).write(path)
    return path


def test_replay_command_matches_library(cli, day, tmp_path):
    text = cli("clicks", "replay", day, "--split", 0.3, "--seeds", 2, "--plot", tmp_path / "replay.png").out
    assert "4,200 events" in text and "linucb:goals" in text and (tmp_path / "replay.png").exists()
    name, saved = "linucb:alpha=0.2,ridge=1,hybrid", tmp_path / "bandit.npz"
    report = cli("clicks", "replay", day, "--policy", name, "-o", saved, "--json").json["reports"][name]
    assert report["nctr"] == pytest.approx(replay(LinUCB(0.2, 1, hybrid=True), read_clicks(day)).report.nctr)
    assert load(saved).updates == report["matches"]


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--policy", "best"], "'best'"),
        (["--policy", "ucb:goals"], "alpha, ridge"),
        (["--policy", "linucb:alpha=x"], "must be a number"),
        (["--policy", "linucb:hybrid=0"], "takes no value"),
        (["--policy", "linucb:goals"], "--split"),
        (["-o", "bandit.npz"], "one policy"),
    ],
)
def test_replay_command_reports_usage_error_in_one_line(cli, day, flags, message):
    result = cli("clicks", "replay", day, *flags)
    assert result.status == 2 and message in result.err and result.err.count("\n") == 1
