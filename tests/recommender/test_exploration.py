from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from sklearn.datasets import load_digits

from examples.closed_loop import learn_online, serve_users
from fastabs import LGA, InputError, evaluate
from fastabs.clicklog.pools import make_pools
from fastabs.recommender.exploration import (
    BONUS_COEFFICIENT,
    GAP_COEFFICIENT,
    UNIFORM_FRACTION,
    Explorer,
    draw_seed_bits,
)
from tests.naive import bandits as naive
from tests.recommender.simulations import simulate_log

EXPOSURE, NOISE = np.array([40.0, 3, 25, 12]), 0.4
SCORES, ROWS = np.array([0.5, 0.1, 0.45, -9.0, 0.0]), np.array([0, 1, 2, 3, 4])


def compute_expected_probabilities(indices=slice(None)):
    exposure = np.append(EXPOSURE, 0)[indices]
    return naive.compute_exploration_probabilities(
        SCORES[indices], exposure, EXPOSURE.sum(), NOISE, BONUS_COEFFICIENT, GAP_COEFFICIENT, UNIFORM_FRACTION
    )


def assert_frequencies_match(positions, propensities, expected):
    np.testing.assert_allclose(propensities, expected[positions], rtol=1e-12)
    frequencies = np.bincount(positions, minlength=len(expected)) / len(positions)
    assert (np.abs(frequencies - expected) < 6 * np.sqrt(expected * (1 - expected) / len(positions)) + 1e-12).all()


@pytest.mark.parametrize("seeds", ["fresh", "generator", "counting"])
def test_sample_action_frequencies_match_propensities(seeds):
    explorer, rng = Explorer(EXPOSURE, NOISE), np.random.default_rng(0)
    samples = [
        explorer.sample_action(SCORES.copy(), ROWS, draw_seed_bits({"fresh": None, "generator": rng}.get(seeds, n), 0))
        for n in range(20_000)
    ]
    assert_frequencies_match(*map(np.array, zip(*samples, strict=True)), compute_expected_probabilities())
    assert compute_expected_probabilities().min() > UNIFORM_FRACTION / 5


@pytest.mark.parametrize("is_fitted", [False, True])
def test_explore_with_integer_seed_draws_independently_for_each_context(is_fitted):
    log = simulate_log(200, features=1).log
    model = LGA().fit(replace(log, stored_rewards=np.zeros(200))) if is_fitted else LGA()  # Scores ignore the context.
    assert len({model.explore([1.0], [10, 20], 3) for _ in range(20)}) == 1
    samples = [model.explore([float(context)], [10, 20], 3) for context in range(2000)]
    for (_, propensity), count in Counter(samples).items():
        assert count / 2000 == pytest.approx(propensity, abs=0.04)
    with pytest.raises(InputError, match="seed"):
        model.explore([1.0], [10, 20], -1)


@pytest.mark.parametrize("k", [2, 3, 9])
def test_sample_rankings_frequencies_match_propensities(k):
    count, pools = 60_000, make_pools(np.array([5]), np.arange(5))
    arguments = np.tile(SCORES, (count, 1)), ROWS, pools, np.zeros(count, np.int32), k, np.random.default_rng(0)
    chosen, propensities = Explorer(EXPOSURE, 20 * NOISE).sample_rankings(*arguments)
    assert chosen.shape == (count, min(k, 5)) and np.diff(np.sort(chosen)).all()
    for actions, probabilities in zip(chosen.T, propensities.T, strict=True):
        expected = np.zeros(5)
        expected[actions] = probabilities
        assert expected.sum() == pytest.approx(1) and expected.min() > UNIFORM_FRACTION / 25
        assert_frequencies_match(actions, probabilities, expected)


def test_explore_returns_top_k_with_propensities():
    log = simulate_log().log
    for model in (LGA(), LGA().fit(log)):
        ids, propensities = model.explore(log.contexts()[0], [10, 20, 30, 40], 0, k=3)
        assert len(set(ids.tolist())) == len(propensities) == 3 and set(ids.tolist()) < {10, 20, 30, 40}


def test_sample_rankings_respects_each_pool():
    pool_actions, pool_index = [[0, 2, 4], [1], [0, 1, 2, 3, 4]], np.arange(30_000, dtype=np.int32) % 3
    pools = make_pools(np.array([3, 1, 5]), np.concatenate(pool_actions))
    scores = np.array([np.resize(SCORES[pool], 5) for pool in pool_actions])[pool_index]
    rows = np.array([0, 1, 2, 3, -1])
    samples = Explorer(EXPOSURE, NOISE).sample_rankings(scores, rows, pools, pool_index, 1, np.random.default_rng(0))
    chosen, propensities = (array[:, 0] for array in samples)
    for index, pool in enumerate(pool_actions):
        assert chosen[index::3].max() < len(pool)
        assert_frequencies_match(chosen[index::3], propensities[index::3], compute_expected_probabilities(pool))


def test_sample_action_is_uniform_without_events():
    assert Explorer(np.zeros(0), 0.0).sample_action(np.zeros(4), np.zeros(4, np.int64), 0)[1] == pytest.approx(0.25)


def test_explore_supports_online_learning_and_off_policy_evaluation():
    contexts, labels = load_digits(return_X_y=True)
    rewards, rng = np.eye(10)[labels], np.random.default_rng(0)
    model, mean_reward = learn_online(contexts, rewards, rng, events=2000)
    logs = [serve_users(model, contexts, rewards, 8000, rng) for _ in range(20)]
    assert mean_reward > 0.4 and min(log.propensities.min() for log in logs) >= UNIFORM_FRACTION / 10
    for policy, true_value in ((model, np.mean(model.choose(contexts) == labels)), (3, np.mean(labels == 3))):
        low, high = np.transpose([evaluate(policy, log).value_interval for log in logs])
        # A 95% interval misses five times or more in 20 with a probability of 0.003.
        assert np.sum((low < true_value) & (true_value < high)) >= 16 and np.median(high - low) < 0.2


def test_sample_action_ignores_low_bits_of_scores():
    explorer, rows = Explorer(np.ones(4), 1.0), np.arange(4)
    for seed, scores in enumerate(np.random.default_rng(0).normal(0, 0.01, (50, 4))):
        assert (
            explorer.sample_action(np.nextafter(scores, 1), rows, seed)[0]
            == explorer.sample_action(scores, rows, seed)[0]
        )
