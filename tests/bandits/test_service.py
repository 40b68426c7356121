"""The bandits under the conditions of a service: delays, outliers, drift, new keys, turnover and copies."""

import datetime
import multiprocessing
import pickle
from collections import deque
from pathlib import Path

import numpy as np
import pytest

from fastabs import UCB, ClickLog, EpsilonGreedy, InputError, LinUCB, Thompson, load, replay
from fastabs.bandits import arms, priors
from fastabs.bandits.kernels import COUNT_INDEX

POOL = list(range(8))


def train_on_log(bandit, contexts, actions, rewards):
    """Update on every event in compiled code: a pool of one action always matches."""
    log = ClickLog.from_arrays(contexts, actions, rewards, pools=np.reshape(actions, (-1, 1)).tolist())
    return replay(bandit, log).policy


def make_events(count, seed=0):
    """Action 1 is the better one where the first feature is positive."""
    rng = np.random.default_rng(seed)
    contexts, actions = rng.normal(size=(count, 3)), rng.integers(2, size=count)
    return contexts, actions, 1.0 * (rng.random(count) < np.where(actions == (contexts[:, 0] > 0), 0.7, 0.2))


def measure_accuracy(bandit, make_context=lambda context: context):
    contexts = make_events(100, seed=1)[0]
    return np.mean([bandit.probabilities(make_context(context), [0, 1])[int(context[0] > 0)] for context in contexts])


def get_count(bandit, action):
    return bandit._learner.arms.get_sums(str(action))[COUNT_INDEX]


def save_and_load(bandit, directory):
    bandit.save(directory / "bandit.npz")
    return load(directory / "bandit.npz")


@pytest.mark.parametrize("delay, batch_size", [(0, 200), (200, 1)])
@pytest.mark.parametrize("make_bandit", [UCB, LinUCB, lambda: UCB(0.5)])
def test_upper_bounds_learn_from_delayed_rewards(make_bandit, delay, batch_size):
    rng, bandit, queue, actions = np.random.default_rng(0), make_bandit(), deque(), []
    for index in range(1, 801):
        actions.append(action := bandit.choose([1.0], POOL))
        queue.append(([1.0], action, rng.random() < (0.6 if action == 5 else 0.1)))
        while index % batch_size == 0 and len(queue) > delay:
            bandit.update(*queue.popleft())
    assert np.bincount(actions[:200]).max() < 50
    assert actions[400:].count(5) > 350


def test_ucb_samples_only_while_rewards_are_overdue():
    bandit = UCB()
    decisions = [bandit.explore(None, POOL) for _ in range(20)]
    assert decisions[:2] == [(0, 1.0), (0, 1.0)]
    assert [propensity for _, propensity in decisions[2:]] == pytest.approx([1 / 8] * 18)
    for action, _ in decisions:
        bandit.update(None, action, action == 3)
    action = bandit.choose(None, POOL)
    assert bandit.probabilities(None, POOL)[action] == 1


def test_published_ucb_stays_deterministic():
    bandit = UCB(1.0, 1.0)
    assert {bandit.choose(None, POOL) for _ in range(20)} == {0}


@pytest.mark.parametrize("indices", [[0], [7], [500], [500, 900]])
@pytest.mark.parametrize("column, outlier", [(None, 1e4), (None, -1e12), (0, 99999), (0, -1e10)])
def test_outliers_do_not_stop_learning(column, outlier, indices):
    contexts, actions, rewards = make_events(2000)
    (rewards if column is None else contexts[:, column])[indices] = outlier
    assert measure_accuracy(train_on_log(LinUCB(), contexts, actions, rewards)) > 0.9


def test_recurring_sentinel_does_not_stop_learning():
    contexts, actions, rewards = make_events(3000)
    contexts[::100, 0] = 99999
    assert measure_accuracy(train_on_log(LinUCB(), contexts, actions, rewards)) > 0.9


def test_outlier_before_first_click_is_removed():
    actions, rewards = np.arange(4000) % 2, np.zeros(4000)
    rewards[100], rewards[401::100], rewards[800::800] = 1e4, 1, 1
    bandit = train_on_log(EpsilonGreedy(0, context=False), np.ones((4000, 1)), actions, rewards)
    assert bandit.choose(None, [0, 1]) == 1


def test_recurring_large_rewards_are_not_clipped():
    actions, rewards = np.arange(4000) % 2, np.random.default_rng(0).random(4000)
    rewards[1::2], rewards[301::200] = 0, 1000
    assert train_on_log(EpsilonGreedy(0), np.ones((4000, 1)), actions, rewards).choose([1], [0, 1]) == 1


def test_change_of_units_is_not_clipped():
    contexts, actions, rewards = make_events(3000)
    contexts[300:] *= 1000
    assert measure_accuracy(train_on_log(LinUCB(), contexts, actions, rewards), lambda context: 1000 * context) > 0.9


def test_bandit_of_format_2_clips_outliers():
    bandit = load(Path(__file__).parents[1] / "data/format-2/bandit-ucb.npz")
    bandit.update(None, "new", 1e6)
    assert bandit._learner.arms.get_sums("new")[1] < 100


@pytest.mark.parametrize("bandit_class", [LinUCB, Thompson, EpsilonGreedy])
def test_half_life_follows_reversal(bandit_class):
    contexts, actions, rewards = make_events(4000)
    actions[:3000] = 1 - actions[:3000]
    assert measure_accuracy(train_on_log(bandit_class(), contexts, actions, rewards)) < 0.2
    assert measure_accuracy(train_on_log(bandit_class(half_life=200), contexts, actions, rewards)) > 0.8


def test_half_life_in_updates_decays_evicted_actions_and_deletes_them():
    bandit = UCB(half_life=8)
    for action in range(16):
        bandit.update(None, action, action % 2)
    assert [get_count(bandit, action) for action in (0, 8)] == pytest.approx([1 / 4, 1 / 2])
    for action in range(16, 200):
        bandit.update(None, action, action % 2)
    assert bandit.action_ids.min() > 25


def test_half_life_with_unit_uses_times(tmp_path):
    served = UCB(half_life=datetime.timedelta(hours=1))
    for action, time in enumerate([0, 3600, 7200]):
        served = save_and_load(served, tmp_path)
        served.update(None, action, 1, time=time)
    log = ClickLog.from_arrays(np.ones((3, 1)), [0, 1, 2], [1, 1, 1], pools=[[0], [1], [2]], timestamps=[0, 3600, 7200])
    for bandit in (served, replay(UCB(half_life="1h"), log).policy):
        assert bandit.half_life == "3600s"
        assert [get_count(bandit, action) for action in range(3)] == pytest.approx([1 / 4, 1 / 2, 1])
    served.update(None, 3, 1)  # By the system clock, decades later.
    assert served.action_ids.tolist() == [3]


def test_feature_may_be_constant_for_many_half_lives():
    contexts, actions, rewards = make_events(1500)
    contexts[0], contexts[100:1300, 0] = 0, 0
    bandit = train_on_log(LinUCB(half_life=10), contexts, actions, rewards)
    assert np.abs(bandit._learner.arms.posteriors.weights).max() < 10


@pytest.mark.parametrize("hybrid", [False, True])
def test_weight_equals_repetition(hybrid):
    weighted, repeated = LinUCB(0.5, 1.0, hybrid=hybrid), LinUCB(0.5, 1.0, hybrid=hybrid)
    for bandit in (weighted, repeated) if hybrid else ():
        bandit.describe({0: [1, 2], 1: [3, -1]})
    for bandit in (weighted, repeated):
        bandit.choose([0, 0, 0], [0, 1])
    for index, event in enumerate(zip(*make_events(30), strict=True)):
        weighted.update(*event, weight=index % 4)
        for _ in range(index % 4):
            repeated.update(*event)
    for actual, expected in zip(*(bandit._learner.arms.posteriors for bandit in (weighted, repeated)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize(
    "make_value", [lambda x: x, lambda x: 2000 + x, lambda x: x / 1e4, lambda x: x > 0, lambda x: "ab"[int(x > 0)]]
)
def test_new_key_is_learned_and_optional(make_value, tmp_path):
    bandit = LinUCB()
    for index, (context, action, reward) in enumerate(zip(*make_events(900), strict=True)):
        bandit = save_and_load(bandit, tmp_path) if index == 600 else bandit
        new_cells = {"late": make_value(context[0])} if index >= 400 and index % 10 else {}
        bandit.update({"first": context[1]} | new_cells, action, reward)
    assert measure_accuracy(bandit, lambda context: {"Late": make_value(context[0]), "first": context[1]}) > 0.88
    assert bandit.choose({"first": 0, "late": None, "other": None}, [0]) == 0
    with pytest.raises(InputError, match="lack the column 'first'"):
        bandit.choose({"frist": 0}, [0])


@pytest.mark.parametrize("make_bandit", [LinUCB, lambda: LinUCB(1.0, 1.0, hybrid=True)])
def test_retired_actions_add_no_work(make_bandit, monkeypatch):
    monkeypatch.setattr(arms, "MAX_INACTIVE_SAMPLE", 8)
    calls, compute_posterior = [], priors.compute_posterior
    monkeypatch.setattr(priors, "compute_posterior", lambda *args: calls.append(1) or compute_posterior(*args))
    bandit, rng, call_counts = make_bandit(), np.random.default_rng(0), []
    if bandit.ridge:
        bandit.describe(dict(enumerate(rng.random((400, 2)))))
    for index in range(300):
        bandit.choose(context := rng.random(2), [index, index + 1, index + 2])
        bandit.update(context, index, rng.random())
        call_counts.append(len(calls))
    assert np.diff(call_counts).max() < 40 and len(bandit._learner.arms.slots) <= 6


def test_recurring_actions_stay_active():
    bandit, rng = UCB(), np.random.default_rng(0)
    for _ in range(200):
        bandit.choose(None, rng.permutation(30)[:3].tolist())
    assert len(bandit._learner.arms.slots) == 30


def make_overdue_ucb():
    bandit = UCB()
    for _ in range(5):
        bandit.choose(None, POOL)
    return bandit


@pytest.mark.parametrize("make_bandit", [Thompson, lambda: EpsilonGreedy(1.0), make_overdue_ucb])
def test_copies_without_seed_draw_independently(make_bandit, tmp_path):
    (bandit := make_bandit()).save(path := tmp_path / "bandit.npz")
    for make_copy in (lambda: load(path), lambda: pickle.loads(pickle.dumps(bandit))):
        actions, propensities = zip(*(make_copy().explore([1.0], POOL) for _ in range(40)), strict=True)
        assert len(set(actions)) > 3  # A correct sampler fails with a probability under 1e-15.
        assert propensities == pytest.approx([1 / 8] * 40)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("make_bandit", [Thompson, make_overdue_ucb])
def test_forked_worker_draws_independently(make_bandit):
    (bandit := make_bandit()).choose([1.0], POOL)
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def draw_actions():
        return [bandit.choose([1.0], POOL) for _ in range(30)]

    worker = multiprocessing.get_context("fork").Process(target=lambda: sender.send(draw_actions()))
    worker.start()
    sender.close()
    assert receiver.recv() != draw_actions()
    worker.join()


def test_seed_gives_each_context_its_own_reproducible_draw():
    first, second = ([Thompson(seed=0).choose([x], POOL) for x in range(60)] for _ in range(2))
    assert first == second and len(set(first)) == 8


def test_subclass_is_saved_as_library_class(tmp_path):
    class ShopBandit(LinUCB):
        pass

    bandit = train_on_log(ShopBandit(), *make_events(50))
    loaded = save_and_load(bandit, tmp_path)
    assert type(loaded) is LinUCB and measure_accuracy(loaded) == measure_accuracy(bandit)
