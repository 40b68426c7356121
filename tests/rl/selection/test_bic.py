import numba
import numpy as np
import pytest

from fastabs import Abstraction, AbstractionSelector
from fastabs.rl.selection.kernels.samples import update_fit_sums
from fastabs.rl.selection.least_squares import PivotedCholeskySolver
from tests.naive import selection as naive

LIBRARY = [
    Abstraction("function", lambda states: states[:, :2] ** 2, [0, 0], 1),
    Abstraction("one", [3], -1, 2),
    Abstraction("two", [0, 1], 0, 1),
    Abstraction("matrix", [[1, -1, 0, 0, 0], [0, 0, 0.5, 0.25, 0.25]], [-1, 0], 1),
    Abstraction("three", [4, 0, 2], 0, 1),
    Abstraction("independent", [0, 1, 2], 0, 1, independent=True),
]


def make_trajectories(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [(rng.random((m, 5)), rng.normal(-1, 1, m)) for m in lengths]


def run_selection(library, trajectories, order=2, **settings):
    selector = AbstractionSelector(library, order, criterion="bic", **settings)
    for states, rewards in trajectories:
        selector.add_trajectory(states, rewards)
    return selector.select()


@pytest.mark.parametrize("order", [0, 1, 2, 5])
@pytest.mark.parametrize(
    "settings", [{}, {"rho": 1.0}, {"rho": 0.999, "gamma": 0.998}, {"eta": 0.5}, {"gamma": 0.0, "eta": 2}]
)
def test_bic_matches_batch_least_squares(order, settings):
    trajectories = make_trajectories([1, 40, 300, 1024, 1025, 2500])
    selection = run_selection(LIBRARY, trajectories, order, **settings)
    scores, values = zip(
        *(naive.compute_bic(abstraction, order, trajectories, **settings) for abstraction in LIBRARY), strict=True
    )
    np.testing.assert_allclose(selection.scores, scores, rtol=1e-8)
    if order:
        assert selection.best is LIBRARY[np.argmax(scores)]
        states = np.concatenate([states for states, _ in trajectories])
        np.testing.assert_allclose(selection.fit(states), values[np.argmax(scores)], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("variables", "order"), [(1, 15), (4, 3), (5, 2), (8, 1)])
def test_moments_match_reference_for_any_basis_shape(variables, order):
    rng = np.random.default_rng(1)
    trajectories = [(rng.random((300, variables)), rng.normal(size=300)) for _ in range(4)]
    abstraction = Abstraction("all", range(variables), 0, 1)
    score, values = naive.compute_bic(abstraction, order, trajectories)
    selection = run_selection([abstraction], trajectories, order)
    assert selection.scores[0] == pytest.approx(score, rel=1e-9)
    np.testing.assert_allclose(selection.fit(trajectories[0][0]), values[:300], atol=1e-7)


@pytest.mark.parametrize("gamma", [1.0, 0.9])
def test_update_fit_sums_in_user_kernel_matches_selector(gamma):
    @numba.njit
    def accumulate_sums(features, rewards, gamma):
        q = features.shape[1]
        A, b, z, scalars = np.zeros((q, q)), np.zeros(q), np.zeros(q), np.zeros(3)
        for t in range(len(rewards)):
            update_fit_sums(A, b, z, scalars, features[t], rewards[t], 0.99, gamma)
        return A, b, scalars[0]

    trajectories = make_trajectories([1500])
    features, returns, weights = naive.make_regression_data(LIBRARY[2], 2, trajectories, 0.99, gamma)
    A, b, R_c = accumulate_sums(features, trajectories[0][1], gamma)
    np.testing.assert_allclose(A, features.T * weights @ features, atol=1e-10)
    np.testing.assert_allclose(b, features.T @ (weights * returns))
    assert R_c == pytest.approx(weights @ returns**2)
    fit = run_selection([LIBRARY[2]], trajectories, gamma=gamma).fit
    np.testing.assert_allclose(fit.weights, np.linalg.solve(A, b))
    with pytest.raises(ValueError, match="A must be"):
        update_fit_sums(A[1:], b, b, np.zeros(3), b, 1.0, 1.0, 1.0)


def test_update_fit_sums_respects_strided_views():
    buffer = np.zeros((8, 8))
    A, b, z, scalars = buffer[:4:2, :4:2], buffer[4:6, 0], buffer[7, 3:1:-1], buffer[:3, 7]
    update_fit_sums(A, b, z, scalars, np.array([1.0, 2.0]), 3.0, 1.0, 1.0)
    assert (A.tolist(), b.tolist(), z.tolist()) == ([[1, 2], [2, 4]], [3, 6], [1, 2])
    assert np.count_nonzero(buffer) == 11
    with pytest.raises(ValueError, match="must have a floating-point dtype"):
        update_fit_sums(np.zeros((2, 2), int), b, z, scalars, b, 1.0, 1.0, 1.0)


@pytest.mark.parametrize(("rank", "size"), [(4, 9), (100, 200)])  # LAPACK works in blocks on large ones.
def test_pivoted_cholesky_solves_singular_system(rank, size):
    rng = np.random.default_rng(2)
    features, returns = rng.normal(size=(300, rank)) @ rng.normal(size=(rank, size)), rng.normal(size=300)
    fitted = features @ np.linalg.lstsq(features, returns, rcond=None)[0]
    augmented = np.column_stack([features, returns])
    system = np.triu(augmented.T @ augmented)
    system[-1, -1] = 0
    solution = PivotedCholeskySolver(system, 0.0)
    np.testing.assert_allclose(features @ solution.compute_weights(), fitted)
    assert returns @ returns - solution.compute_explained_sum() == pytest.approx(((returns - fitted) ** 2).sum())


def test_bic_is_undecided_when_all_fits_are_exact():
    selection = run_selection(LIBRARY, make_trajectories([5]))
    assert selection.best is None
    assert "equally well" in selection.reason
    assert selection.probabilities.max() < 0.5


def test_bic_ridge_does_not_shrink_terminal_bonus():
    def make_with_terminal_reward(reward):
        return [(states, np.append(rewards[:-1], reward)) for states, rewards in make_trajectories([30, 50, 20])]

    baseline, bonus = (run_selection(LIBRARY, make_with_terminal_reward(reward), eta=0.5) for reward in (0, 1e5))
    np.testing.assert_allclose(bonus.scores, baseline.scores)
    assert bonus.fit(np.full(5, 0.5)) == pytest.approx(baseline.fit(np.full(5, 0.5)) + 1e5, abs=1e-6)
