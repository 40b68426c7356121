"""Benchmarks of abstraction selection against NumPy and BLAS."""

import subprocess
import sys
from functools import partial
from timeit import repeat

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from bench.peers import numpy_selection
from bench.selection.distractors import add_distractors
from fastabs import Abstraction, AbstractionSelector, discover_abstraction, rollouts
from fastabs.envs import Pendulum, Playroom
from fastabs.rl.selection.feature_products import MomentAccumulator

PEER = "NumPy and BLAS, a trajectory at a time"


def collect_playroom_data(optimal=False, episodes=12):
    env = Playroom(("hand", "ball"))
    trajectories = rollouts(env, episodes, policy=env.optimal_policy if optimal else None, seed=0)
    return [(trajectory.states, trajectory.rewards) for trajectory in trajectories if trajectory.terminated]


def add_trajectories(selector, trajectories):
    for states, rewards in trajectories:
        selector.add_trajectory(states, rewards)
    return selector


def assert_same_scores(ours, peer):
    np.testing.assert_allclose(ours.select().scores, peer.compute_scores(), rtol=1e-4)


def make_selectors(library, order):
    return AbstractionSelector(library, order, criterion="bic"), numpy_selection.Selector(library, order)


def benchmark_statistics(compare_with_peer, label, library, order, trajectories, goal):
    ours, peer = (partial(add_trajectories, selector, trajectories) for selector in make_selectors(library, order))
    compare_with_peer(
        label,
        ours=ours,
        peer=peer,
        peer_name=PEER,
        goal=goal,
        check_equal=lambda *_: assert_fresh_selectors_agree(library, order, trajectories),
    )


def assert_fresh_selectors_agree(library, order, trajectories):
    """Compare new selectors, since the timed ones accumulate the same trajectories repeatedly."""
    assert_same_scores(*(add_trajectories(selector, trajectories) for selector in make_selectors(library, order)))


@pytest.mark.parametrize(("order", "goal"), [(2, 4), (7, 8)])
def test_bic_statistics(compare_with_peer, order, goal):
    label = f"Selection statistics for BIC, order {order}"
    benchmark_statistics(compare_with_peer, label, Playroom.abstractions(), order, collect_playroom_data(), goal)


def test_bic_statistics_short_trajectories(compare_with_peer):
    label = "Selection statistics, order 2, optimal trajectories of about 11 steps"
    benchmark_statistics(compare_with_peer, label, Playroom.abstractions(), 2, collect_playroom_data(optimal=True), 1)


@pytest.mark.parametrize(
    ("variables", "order", "independent"),
    [
        (1, 1, False),
        (1, 15, False),
        (2, 15, False),
        (3, 3, False),
        (5, 2, False),
        (8, 1, False),
        (8, 3, True),
        (30, 7, True),
    ],
)
def test_bic_statistics_by_shape(compare_with_peer, variables, order, independent):
    rng = np.random.default_rng(0)
    trajectories = [(rng.random((700, variables + 2)), rng.normal(size=700)) for _ in range(3)]
    library = [Abstraction(str(i), range(i, i + variables), 0, 1, independent=independent) for i in range(3)]
    label = f"Selection statistics, {variables} {'independent ' * independent}variables, order {order}"
    benchmark_statistics(compare_with_peer, label, library, order, trajectories, 1)


def test_observe(compare_with_peer):
    library, (states, rewards) = (
        Playroom.abstractions(),
        max(collect_playroom_data(), key=lambda trajectory: len(trajectory[1])),
    )
    samples = list(zip(states, rewards.tolist(), strict=True))[-1500:]

    def observe_samples(selector):
        for state, reward in samples:
            selector.observe(state, reward)
        return selector

    def run_selector():
        selector = observe_samples(AbstractionSelector(library, criterion="bic"))
        selector.end_trajectory()
        return selector

    compare_with_peer(
        "Selection, `observe` one sample at a time",
        ours=run_selector,
        peer=lambda: observe_samples(numpy_selection.Selector(library, 2)),
        peer_name="Figure 1 in NumPy",
        goal=1,
        check_equal=assert_same_scores,
    )


@pytest.mark.parametrize("order", [2, 7])
def test_select(compare_with_peer, order):
    ours, peer = (
        add_trajectories(selector, collect_playroom_data())
        for selector in make_selectors(Playroom.abstractions(), order)
    )
    compare_with_peer(
        f"`select()` by BIC, order {order}",
        ours=ours.select,
        peer=peer.compute_scores,
        peer_name="LAPACK from Python, scores only",
        goal=1,
        check_equal=lambda choice, scores: np.testing.assert_allclose(choice.scores, scores, rtol=1e-4),
    )


def test_default_criterion(compare_with_peer):
    library, trajectories = Playroom.abstractions(), collect_playroom_data(episodes=20)
    compare_with_peer(
        "A whole selection by the default criterion, 20 random trajectories",
        ours=lambda: add_trajectories(AbstractionSelector(library), trajectories).select().scores,
        peer=lambda: add_trajectories(numpy_selection.Selector(library, 2), trajectories).compute_scores(),
        peer_name="BIC in NumPy and BLAS",
        goal=1,
        check_equal=lambda ours, peer: ours.argmax() == peer.argmax(),
    )


def test_discovery(record_metric):
    def time_discovery(distractor_count):
        trajectories = add_distractors(rollouts(Pendulum(), 100, seed=0), distractor_count, np.random.default_rng(0))[0]
        return min(repeat(lambda: discover_abstraction(trajectories), number=1, repeat=3))

    import_seconds = min(repeat(lambda: subprocess.run([sys.executable, "-c", "import numba"]), number=1, repeat=3))
    record_metric(
        "Discovery, 30 variables and 20,000 steps, over `import numba`", time_discovery(27) / import_seconds, "×"
    )
    record_metric("Discovery, 300 variables over 30", time_discovery(297) / time_discovery(27), "×")


def test_moments_throughput_relative_to_dgemm(record_metric):
    """The upper bound is the multiply-add throughput of BLAS on large matrices."""
    rng, size, samples = np.random.default_rng(0), 512, 1024
    accumulator = MomentAccumulator(Playroom.abstractions()[0].basis(7), np.arange(30).reshape(15, 2))
    accumulate = partial(accumulator.sum_products, rng.random((samples, 30)), rng.random((2, samples)))
    square = rng.random((size, size))
    with threadpool_limits(1):
        ours = accumulate().size * samples / min(repeat(accumulate, number=5, repeat=5))
        limit = size**3 / min(repeat(lambda: square @ square, number=5, repeat=5))
    record_metric(
        "Selection moments, order 7: multiply-adds a second, as a share of large DGEMM's", 100 * ours / limit, "%"
    )
