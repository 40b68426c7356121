import pickle
import tracemalloc
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.selection import control
from bench.selection.domains import DOMAINS
from bench.selection.mixed import generate_trajectories, make_mixed_library
from fastabs import Abstraction, AbstractionSelector, InputError
from fastabs.rl.selection import step_sample
from fastabs.rl.selection.value_fit import SKETCH_SIZE
from tests.naive import selection as naive


def make_selector(library, trajectories, **settings):
    selector = AbstractionSelector(library, **settings)
    for trajectory in trajectories:
        selector.add_trajectory(*trajectory) if isinstance(trajectory, tuple) else selector.add_trajectory(trajectory)
    return selector


def make_data(domain, count=12, optimal_fraction=0.3, seed=0, include_actions=False):
    trajectories = generate_trajectories(DOMAINS[domain], count, optimal_fraction, np.random.default_rng(seed))
    return trajectories if include_actions else [(trajectory.states, trajectory.rewards) for trajectory in trajectories]


def test_step_sample_is_uniform_and_retains_rare_steps():
    length = 5 * step_sample.UNIFORM_STEPS
    states, rewards = np.linspace(0, 1, length)[:, None], np.zeros(length)
    rewards[[7, 30_000]] = 1
    steps = make_selector([Abstraction("x", [0], 0, 1)], [(states, rewards)])._scorer.sample.get_steps()
    assert len(steps.times) < step_sample.UNIFORM_STEPS + 10
    assert {0, 7, 30_000, *range(length - step_sample.TAIL_LENGTH, length)} <= set(steps.times)
    np.testing.assert_array_equal(steps.states, states[steps.times])
    np.testing.assert_array_equal(steps.next_states[:-1], states[steps.times[:-1] + 1])
    np.testing.assert_array_equal(steps.remaining_steps, length - 1 - steps.times)
    np.testing.assert_allclose(np.histogram(steps.times, 8)[0], step_sample.UNIFORM_STEPS / 8, rtol=0.08)


@pytest.mark.parametrize("gamma", [1.0, 0.9])
def test_value_fit_matches_weighted_least_squares(gamma):
    library, data = make_mixed_library("xy"), make_data("puddle", optimal_fraction=1)
    assert max(len(rewards) for _, rewards in data) <= SKETCH_SIZE
    fit = make_selector(library, data, rho=0.9, eta=0, gamma=gamma).select().fit
    _, values = naive.compute_bic(library[0], 2, data, rho=0.9, gamma=gamma)
    np.testing.assert_allclose(fit(np.concatenate([states for states, _ in data])), values)


def test_value_fit_from_sketches_approximates_exact_fit():
    library, data = make_mixed_library("xy")[:1], make_data("corner", 20)
    states = np.concatenate([states for states, _ in data])
    sketched, exact = (
        make_selector(library, data, criterion=name).select().fit(states) for name in ("predictive", "bic")
    )
    assert np.std(sketched - exact) < 0.1 * np.std(exact)


@pytest.mark.parametrize("include_actions", [True, False])
@pytest.mark.parametrize("domain", ["line", "slippery disc", "puck", "toll", "gear", "mark", "chase", "noisy toll"])
def test_predictive_selects_minimal_sufficient_abstraction(domain, include_actions):
    library = make_mixed_library(DOMAINS[domain].variables)
    selections = [
        make_selector(library, make_data(domain, 30, optimal_fraction, include_actions=include_actions)).select()
        for optimal_fraction in (1, 0.3, 0)
    ]
    assert [selection.best for selection in selections] == [library[0]] * 3


@pytest.mark.parametrize(
    ("domain", "optimal_fraction"),
    [("hypercube", 1), ("wind", 0)],
    ids=["variable solved first", "weak dynamics parent"],
)
def test_policy_hints_recover_variables_with_weak_goal_evidence(domain, optimal_fraction):
    library = make_mixed_library(DOMAINS[domain].variables)
    assert (
        make_selector(library, make_data(domain, 30, optimal_fraction, include_actions=True)).select().best
        is library[0]
    )


def append_column(trajectories, column):
    augmented = [
        np.column_stack([np.vstack([trajectory.states, trajectory.final_state]), column(trajectory)])
        for trajectory in trajectories
    ]
    return [
        replace(trajectory, states=states[:-1], final_state=states[-1])
        for trajectory, states in zip(trajectories, augmented, strict=True)
    ]


def test_policy_hints_ignore_autonomous_decay():
    rng = np.random.default_rng(0)
    trajectories = append_column(
        make_data("disc", 20, include_actions=True),
        lambda trajectory: rng.normal() * 0.7 ** np.arange(len(trajectory) + 1),
    )
    library = [Abstraction("minimal", [0, 1], -9, 9), Abstraction("superset", [0, 1, 9], -9, 9)]
    assert make_selector(library, trajectories).select().probabilities[0] > 0.9


def test_policy_hints_ignore_copy_of_repeated_action():
    trajectories = control.collect_random_trajectories(control.DEVELOPMENT["Mountain Car"], 20)
    trajectories = append_column(trajectories, lambda trajectory: np.append(1, trajectory.actions))
    library = [Abstraction("minimal", [0, 1], -9, 9), Abstraction("superset", [0, 1, 2], -9, 9)]
    assert make_selector(library, trajectories).select().probabilities[0] > 0.9


def test_predictive_score_is_independent_of_other_candidates():
    library, data = make_mixed_library(["x", "velocity"]), make_data("puck", include_actions=True)
    individual_scores = [make_selector([abstraction], data).select().scores[0] for abstraction in library]
    np.testing.assert_allclose(make_selector(library, data).select().scores, individual_scores)


def test_predictive_memory_is_linear_in_library_size():
    def measure_peak_memory(count):
        library = [Abstraction(str(subset), subset, 0, 1) for subset in list(combinations(range(9), 3))[:count]]
        tracemalloc.start()
        make_selector(library, data).select()
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    data = make_data("disc", optimal_fraction=1)
    assert measure_peak_memory(80) < 4 * measure_peak_memory(20)


def test_predictive_uses_rewards_of_truncated_trajectories():
    selection = make_selector(
        make_mixed_library(["x", "load"])[1:3], [(*trajectory, False) for trajectory in make_data("toll")]
    ).select()
    assert (selection.best.name, selection.fit, selection.trajectories, selection.truncated) == ("load", None, 0, 12)


def test_add_trajectory_rejects_invalid_argument_combinations():
    selector, (trajectory,) = (AbstractionSelector(make_mixed_library("x")), make_data("line", 1, include_actions=True))
    with pytest.raises(InputError, match="rewards and terminated must not be passed"):
        selector.add_trajectory(trajectory, trajectory.rewards)
    with pytest.raises(InputError, match="rewards is required"):
        selector.add_trajectory(trajectory.states)


def test_predictive_selects_nothing_among_distractors():
    library = [Abstraction(str(i), [i], 0, 1) for i in range(2, 7)]
    selection = make_selector(library, make_data("disc", 20)).select()
    assert selection.best is None
    assert selection.probabilities.max() < 0.5


def test_predictive_is_invariant_to_bounds_and_projection_type():
    data, library = make_data("puck"), make_mixed_library(["x", "velocity"])
    functions = [
        Abstraction(abstraction.name, lambda s, abstraction=abstraction: 3 * abstraction(s), abstraction.low - 50, 9)
        for abstraction in library
    ]
    actual, expected = make_selector(functions, data).select(), make_selector(library, data).select()
    assert actual.best.name == expected.best.name == "x+velocity"
    assert actual.scores[0] == pytest.approx(expected.scores[0], abs=0.5)


def test_predictive_handles_single_step_trajectories():
    states = np.random.default_rng(0).random((40, 1, 9))
    assert make_selector(make_mixed_library("xy"), [(s, s[:, 0] - s[:, 1]) for s in states]).select().best.name == "x+y"


def test_predictive_memory_is_bounded_in_trajectory_count():
    library, data = make_mixed_library("x"), make_data("line", 256, optimal_fraction=0)
    small_selector = make_selector(library, data)
    large_selector = make_selector(library, data * 4).merge(make_selector(library, data * 2))
    assert len(pickle.dumps(large_selector)) < 2 * len(pickle.dumps(small_selector))
    assert (large_selector.select().best.name, large_selector.trajectories) == ("x", 1536)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.integers(0, 1000), st.sampled_from([1e-300, 1, 1e99]))
def test_criteria_are_finite_on_small_discrete_data(lengths, seed, scale):
    rng = np.random.default_rng(seed)
    data = [(rng.integers(2, size=(m, 9)), scale * rng.integers(2, size=m)) for m in lengths]
    for criterion in ("predictive", "bic"):
        with np.errstate(invalid="raise", divide="raise", over="raise"):
            selection = make_selector(make_mixed_library("xy"), data, criterion=criterion).select()
        assert np.isfinite(selection.scores).all()
        assert selection.probabilities.sum() == pytest.approx(1)
        assert selection.best is None or np.isfinite(selection.fit.weights).all()
