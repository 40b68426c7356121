"""The behavior of `AbstractionSelector` under both criteria."""

import multiprocessing
import pickle
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pytest

from fastabs import Abstraction, AbstractionSelector, InputError, rollouts
from fastabs.envs import Playroom
from fastabs.rl.selection import step_sample

LIBRARY = Playroom.abstractions()


@pytest.fixture(params=["predictive", "bic"])
def make_selector(request):
    return partial(AbstractionSelector, LIBRARY, criterion=request.param)


def collect_trajectories(goal=("hand", "ball"), episodes=12, optimal=False, seed=0):
    env = Playroom(goal)
    trajectories = rollouts(env, episodes, policy=env.optimal_policy if optimal else None, seed=seed)
    return [(trajectory.states, trajectory.rewards) for trajectory in trajectories if trajectory.terminated]


def add_trajectories(selector, trajectories):
    for states, rewards in trajectories:
        selector.add_trajectory(states, rewards)
    return selector


def add_terminal_bonus(trajectories, bonus, scale=1.0):
    return [(s, scale * np.append(r[:-1], r[-1] + bonus)) for s, r in trajectories]


def assert_same_selection(first, second, rtol=1e-9):
    assert first.best == second.best is not None
    assert (first.trajectories, first.samples) == (second.trajectories, second.samples)
    np.testing.assert_allclose(first.scores, second.scores, rtol=rtol)
    np.testing.assert_allclose(first.fit.weights, second.fit.weights, rtol=1e3 * rtol)
    np.testing.assert_array_equal(first.fit.states, second.fit.states)


@pytest.mark.parametrize("gamma", [1.0, 0.99])
def test_observe_equals_add_trajectory(make_selector, gamma):
    data = collect_trajectories()
    longest = max(data, key=lambda trajectory: len(trajectory[1]))
    assert len(longest[1]) > 2049
    data += [(longest[0][-m:], longest[1][-m:]) for m in (1, 1024, 1025, 2048, 2049)]
    streamed = make_selector(gamma=gamma)
    for states, rewards in data:
        for state, reward in zip(states, rewards, strict=True):
            streamed.observe(state, reward)
        streamed.end_trajectory()
    streamed.observe(longest[0][0], -1)  # An unfinished trajectory does not count.
    assert_same_selection(streamed.select(), add_trajectories(make_selector(gamma=gamma), data).select())


def test_merge_equals_single_selector(make_selector):
    data = collect_trajectories(optimal=True)
    data[6:] = add_terminal_bonus(data[6:], 3)
    first, second = add_trajectories(make_selector(), data[:6]), add_trajectories(make_selector(), data[6:])
    second.add_trajectory(*data[0], terminated=False)
    before = second.select()
    merged = make_selector().merge(first).merge(make_selector()).merge(second).select()
    single_selector = add_trajectories(make_selector(), data)
    single_selector.add_trajectory(*data[0], terminated=False)
    assert_same_selection(merged, single_selector.select())
    assert merged.truncated == 1
    assert_same_selection(second.select(), before)


@pytest.mark.parametrize("change", [{"order": 3}, {"gamma": 0.5}, {"rho": 0.5}, {"eta": 7}])
def test_merge_rejects_different_settings(make_selector, change):
    with pytest.raises(InputError, match=f"same {next(iter(change))}"):
        make_selector().merge(make_selector(**change))


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_selector_round_trips_through_subprocess(method):
    data = collect_trajectories(optimal=True)
    selectors = [AbstractionSelector(LIBRARY, criterion=name) for name in ("predictive", "bic")]
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context(method)) as pool:
        returned = list(pool.map(add_trajectories, selectors, [data, data]))
    for local, remote in zip(selectors, returned, strict=True):
        assert_same_selection(pickle.loads(pickle.dumps(remote.select())), add_trajectories(local, data).select())


def test_selector_resumes_mid_trajectory_after_pickling(make_selector):
    data = collect_trajectories(optimal=True)
    selector, (states, rewards) = add_trajectories(make_selector(), data[:-1]), data[-1]
    for state, reward in zip(states, rewards, strict=True):
        selector.observe(state, reward)
        selector = pickle.loads(pickle.dumps(selector))
    selector.end_trajectory()
    assert_same_selection(selector.select(), add_trajectories(make_selector(), data).select())


@pytest.mark.parametrize("optimal", [True, False])
@pytest.mark.parametrize(("bonus", "scale"), [(1e5, 1), (0, 1e-6), (1e9, 0.37), (0, 1e60)])
def test_select_is_invariant_to_reward_scale_and_terminal_bonus(make_selector, optimal, bonus, scale):
    data = collect_trajectories(optimal=optimal)
    baseline = add_trajectories(make_selector(), data).select()
    changed = add_trajectories(make_selector(), add_terminal_bonus(data, bonus, scale)).select()
    assert changed.best is baseline.best is not None
    np.testing.assert_allclose(changed.scores - changed.scores[0], baseline.scores - baseline.scores[0], atol=1e-4)
    np.testing.assert_allclose(changed.fit(data[0][0]) / scale - bonus, baseline.fit(data[0][0]), atol=1e-3)


def test_bic_only_counts_truncated_trajectories():
    make_selector = partial(AbstractionSelector, LIBRARY, criterion="bic")
    selector = make_selector()
    for states, rewards in collect_trajectories(("eye", "bell"), 3):
        selector.add_trajectory(states, rewards, terminated=np.False_)
    selector.observe(states[0], -1)
    selector.end_trajectory(terminated=False)
    assert selector.select().reason == "every trajectory was truncated"
    selection = add_trajectories(selector, collect_trajectories()).select()
    assert selection.truncated == len(collect_trajectories(("eye", "bell"), 3)) + 1
    assert_same_selection(selection, add_trajectories(make_selector(), collect_trajectories()).select())


def test_select_updates_with_more_data(make_selector):
    selector = add_trajectories(make_selector(), collect_trajectories(episodes=8, optimal=True))
    assert selector.select().best.name == "hand-ball"
    assert (
        add_trajectories(selector, collect_trajectories(("eye", "bell"), 600, optimal=True)).select().best.name
        == "eye-bell"
    )


def test_select_reports_reason_for_uninformative_data(make_selector):
    data = collect_trajectories(optimal=True)
    cases = {
        "no trajectory": [],
        "pass a gamma|rewards do not vary": [(states, 0 * rewards) for states, rewards in data[:1]],
        "constant|equally well": [(np.full_like(states, 0.5), rewards) for states, rewards in data],
    }
    for message, trajectories in cases.items():
        selection = add_trajectories(make_selector(), trajectories).select()
        assert selection.best is None and selection.fit is None
        assert any(fragment in selection.reason and fragment in repr(selection) for fragment in message.split("|"))
        np.testing.assert_allclose(selection.probabilities, 1 / 15)


def test_select_handles_sparse_reward_with_discount(make_selector):
    data = add_terminal_bonus([(states, 0 * rewards) for states, rewards in collect_trajectories()], 1)
    assert add_trajectories(make_selector(gamma=0.95), data).select().best.name == "hand-ball"


def test_prior_multiplies_odds(make_selector):
    data, prior = collect_trajectories(episodes=6, optimal=True), np.arange(1.0, 16)
    uniform = add_trajectories(make_selector(), data).select()
    weighted = add_trajectories(make_selector(prior=prior), data).select()
    np.testing.assert_array_equal(uniform.scores, weighted.scores)
    expected = uniform.probabilities * prior
    np.testing.assert_allclose(weighted.probabilities, expected / expected.sum(), atol=1e-3)
    np.testing.assert_allclose(make_selector(prior=prior).select().probabilities, prior / prior.sum())
    prior[LIBRARY.index(uniform.best)] = 0
    excluded = add_trajectories(make_selector(prior=prior), data).select()
    assert excluded.best is not uniform.best
    assert excluded.probabilities.sum() == pytest.approx(1)
    assert excluded.probabilities[prior == 0] == 0


def test_prior_breaks_tie_between_duplicates(make_selector):
    correct = next(abstraction for abstraction in LIBRARY if abstraction.name == "hand-ball")
    make_duplicate_selector = partial(
        make_selector.func,
        [correct, Abstraction("copy", correct.project, correct.low, correct.high)],
        **make_selector.keywords,
    )
    assert "hand-ball, copy" in add_trajectories(make_duplicate_selector(), collect_trajectories()).select().reason
    assert add_trajectories(
        make_duplicate_selector(prior=[1, 3]), collect_trajectories()
    ).select().probabilities == pytest.approx([0.25, 0.75])


def test_selector_memory_is_bounded_in_trajectory_length(make_selector, monkeypatch):
    monkeypatch.setattr(step_sample, "UNIFORM_STEPS", 256)

    def measure_memory(length):
        selector = make_selector()
        states = np.random.default_rng(0).random((length, 18))
        rewards = np.full(length, -1.0)
        tracemalloc.start()
        selector.add_trajectory(states, rewards)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        for state in states[: length // 4]:
            selector.observe(state, -1.0)
        return np.array([peak, len(pickle.dumps(selector))])

    assert (measure_memory(60_000) < 1.05 * measure_memory(6_000)).all()


def replace_element(array, index, value):
    array = array.copy()
    array[index] = value
    return array


STATES, REWARDS = np.full((3000, 18), 0.5), np.full(3000, -1.0)


@pytest.mark.parametrize(
    ("states", "rewards", "message"),
    [
        (replace_element(STATES, (2999, 17), np.nan), REWARDS, r"states\[2999\] must be finite"),
        (replace_element(STATES, (1500, 0), 9), REWARDS, "sample 1500, eye-.* outside its bounds"),
        (STATES, replace_element(REWARDS, 2000, np.nan), r"rewards\[2000\] is nan"),
        (STATES, replace_element(REWARDS, 7, -1e200), r"rewards\[7\] must be"),
        (STATES, REWARDS[1:], "Omit the final state from states"),
        (STATES[:0], REWARDS[:0], "one or more states"),
        (STATES[:, 1:], REWARDS, "states must have shape"),
        (STATES[0], REWARDS, "states must have shape"),
        ("text", REWARDS, "real numbers"),
    ],
)
def test_add_trajectory_rejects_invalid_input_without_side_effects(make_selector, states, rewards, message):
    selector = add_trajectories(make_selector(), collect_trajectories(optimal=True))
    before = pickle.dumps(selector)
    with pytest.raises(InputError, match=message):
        selector.add_trajectory(states, rewards)
    assert pickle.dumps(selector) == before
    selection = selector.select()
    expected = add_trajectories(make_selector(), collect_trajectories(optimal=True)).select()
    assert repr(selection) == repr(expected)
    np.testing.assert_array_equal(selection.scores, expected.scores)
    np.testing.assert_array_equal(selection.fit.weights, expected.fit.weights)


def test_observe_rejects_invalid_input_without_side_effects(make_selector):
    selector = make_selector()
    with pytest.raises(InputError, match="needs states of 18 variables"):
        selector.observe([0.5], -1)
    with pytest.raises(InputError, match="no trajectory to end"):
        selector.end_trajectory()
    selector.observe(STATES[0], -1)
    before = pickle.dumps(selector)
    for state, reward in [
        (STATES[0], np.nan),
        (STATES[0] * np.inf, -1),
        (replace_element(STATES[0], 0, 9), -1),
        ([1], -1),
    ]:
        with pytest.raises(InputError):
            selector.observe(state, reward)
    assert pickle.dumps(selector) == before


@pytest.mark.parametrize(
    "settings",
    [{"order": -1}, {"order": 300}, {"rho": 1.5}, {"eta": -1}, {"gamma": np.nan}, {"prior": [1]}, {"prior": [0] * 15}],
)
def test_selector_rejects_invalid_settings(make_selector, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        make_selector(**settings)


@pytest.mark.parametrize("library", [[], LIBRARY[0], ["hand-ball"]])
def test_selector_rejects_invalid_library(library):
    with pytest.raises(InputError, match="library must be"):
        AbstractionSelector(library)
