import runpy
from pathlib import Path

import numpy as np
import pytest

from fastabs import FourierBasis, InputError, PolynomialFeatures, QuadraticForm
from fastabs.recommender.forms import quadratic

EXAMPLES = Path(__file__).parents[3] / "examples"


def make_random_form(p=5, m=4, seed=0):
    rng = np.random.default_rng(seed)
    return QuadraticForm(rng.normal(size=(p, p)), rng.normal(size=(p, m)), rng.normal(size=(m, m))), rng


def make_control_task(cost, noise=0.0):
    rng = np.random.default_rng(0)
    h, m = rng.normal(size=(2, 5)), rng.normal(size=(2, 4))
    c, a = rng.normal(size=(3000, 5)), rng.normal(size=(3000, 4))
    values = -np.sum((c @ h.T - a @ m.T) ** 2, axis=1) - cost * np.sum(a**2, axis=1)
    return h, m, c, a, values + noise * rng.normal(size=len(c))


@pytest.mark.parametrize("n_components", [1, 2, 4, 7])
def test_decompose_equals_truncated_form(n_components):
    form, rng = make_random_form()
    latent = form.decompose(n_components=n_components)
    left, values, right = np.linalg.svd(form.ca, full_matrices=False)
    truncated = QuadraticForm(form.cc, left[:, :n_components] * values[:n_components] @ right[:n_components], form.aa)
    assert latent.H.shape == (n_components, 5)
    np.testing.assert_allclose(latent.H.T @ latent.M, truncated.ca, atol=1e-10)
    c, a = rng.normal(size=(9, 5)), rng.normal(size=(9, 4))
    distances = np.sum((latent.goals(c) - latent.outcomes(a)) ** 2, axis=1)
    np.testing.assert_allclose(latent.context_term(c) + latent.action_term(a) - distances, truncated(c, a))


def test_decompose_minimizes_remainders():
    form, rng = make_random_form()
    latent = form.decompose(3)
    remainder_norm = np.linalg.norm(latent.R_c) + np.linalg.norm(latent.R_a)
    for size in np.repeat([0.01, 0.3], 100):
        t = np.eye(3) + size * rng.normal(size=(3, 3))
        h, m = t @ latent.H, np.linalg.solve(t.T, latent.M)
        assert np.linalg.norm(form.cc + h.T @ h) + np.linalg.norm(form.aa + m.T @ m) > remainder_norm - 1e-7


@pytest.mark.parametrize("scale", [1, 1e-8, 1e8])
def test_decompose_control_task_has_zero_remainder(scale):
    h, _, c, a, values = make_control_task(0)
    latent = QuadraticForm.fit(c, a, scale * values).decompose()
    assert latent.H.shape == (2, 5)
    np.testing.assert_allclose(latent.H.T @ latent.H / scale, h.T @ h, atol=1e-3)
    assert np.abs(latent.R_a).max() < 1e-3 * scale


@pytest.mark.parametrize("max_unknowns", [2500, 0])
def test_fit_recovers_form(max_unknowns, monkeypatch):
    monkeypatch.setattr(quadratic, "_MAX_DIRECT_UNKNOWNS", max_unknowns)
    form, rng = make_random_form()
    c, a = rng.normal(size=(300, 5)) * [1, 1e2, 1e-2, 1, 1], rng.normal(size=(300, 4))
    fitted = QuadraticForm.fit(c, a, form(c, a))
    for block in ("cc", "ca", "aa"):
        np.testing.assert_allclose(getattr(fitted, block), getattr(form, block), atol=1e-3)


def test_fit_raises_without_convergence(monkeypatch):
    monkeypatch.setattr(quadratic, "_MAX_DIRECT_UNKNOWNS", 0)
    monkeypatch.setattr(quadratic, "_MAX_ITERATIONS", 2)
    with pytest.raises(InputError, match="did not converge"):
        QuadraticForm.fit(*make_control_task(0)[2:])


def test_fit_q_values_on_fourier_features():
    rng, basis = np.random.default_rng(0), FourierBasis([0, 0], [1, 1], order=8)
    x = basis(rng.random((3000, 2)))
    weights = rng.normal(size=(81, 3))
    logged_actions = rng.integers(3, size=3000)
    form = QuadraticForm.fit(x, np.eye(3)[logged_actions], (x @ weights)[np.arange(3000), logged_actions])
    test_features = basis(rng.random((300, 2)))
    assert (
        np.mean(form.decompose().best_action(test_features).argmax(axis=1) == (test_features @ weights).argmax(axis=1))
        > 0.98
    )


def test_constant_features_preserve_rank_and_stay_fixed():
    h, m, c, a, values = make_control_task(0.5)
    psi_c, psi_a = PolynomialFeatures(5, 1)(c), PolynomialFeatures(4, 1)(a)
    latent = QuadraticForm.fit(psi_c, psi_a, values + 3 * a[:, 0] + c[:, 1] + 7).decompose()
    assert len(latent.H) == 2
    expected = np.linalg.solve(m.T @ m + 0.5 * np.eye(4), (c[:5] @ h.T @ m + [1.5, 0, 0, 0]).T).T
    np.testing.assert_allclose(latent.best_action(psi_c[:5]), np.insert(expected, 0, 1, axis=1), atol=1e-8)


@pytest.mark.parametrize("noise", [0, 0.3])
def test_best_action_has_minimum_norm_when_redundant(noise):
    h, m, c, a, values = make_control_task(0, noise)
    latent = QuadraticForm.fit(c, a, values).decompose(2)
    np.testing.assert_allclose(latent.best_action(c[0]), np.linalg.pinv(m) @ h @ c[0], atol=0.05)


def test_best_action_search_and_candidates_match_exact_maximum():
    _, _, c, a, values = make_control_task(0.5)
    latent = QuadraticForm.fit(c, a, values).decompose(2)
    exact = latent.best_action(c[:3])
    np.testing.assert_allclose(latent.best_action(c[:3], low=[-9] * 4, high=[9] * 4), exact, atol=1e-3)
    np.testing.assert_array_equal(latent.best_action(c[:3], candidates=np.vstack([a, exact])), exact)
    assert np.abs(latent.best_action(c[:3], low=[-0.1] * 4, high=[0.1] * 4)).max() == pytest.approx(0.1)


def test_best_action_preserves_one_hot_encoding():
    rng = np.random.default_rng(0)
    c, weights, logged_actions = rng.normal(size=(200, 3)), rng.normal(size=(3, 4)), rng.integers(4, size=200)
    latent = QuadraticForm.fit(c, np.eye(4)[logged_actions], (c @ weights)[np.arange(200), logged_actions]).decompose()
    np.testing.assert_array_equal(latent.best_action(c), np.eye(4)[(c @ weights).argmax(axis=1)])


def test_polynomial_features_lists_monomials_and_limits_size():
    assert PolynomialFeatures(2, 2)([2, 3]).tolist() == [1, 2, 3, 4, 6, 9]
    with pytest.raises(InputError, match="limit"):
        PolynomialFeatures(50, 10)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: QuadraticForm(np.eye(2), np.ones((2, 3)), np.eye(2)), r"aa must have shape \(3, 3\)"),
        (lambda: QuadraticForm.fit(np.eye(2), np.eye(2), [1, np.nan]), "finite"),
        (lambda: QuadraticForm.fit(np.eye(2), np.eye(3), [1, 2]), "psi_a"),
        (lambda: make_random_form()[0].decompose(0), "n_components"),
        (lambda: make_random_form()[0].decompose().goals(np.ones(4)), "psi_c"),
        (lambda: make_random_form()[0].decompose().best_action(np.ones(5)), "without bound"),
        (lambda: QuadraticForm([[0]], [[1]], [[0]]).decompose().best_action([1]), "without bound"),
        (lambda: make_random_form()[0].decompose().best_action(np.ones(5), low=np.zeros(4)), "both low and high"),
    ],
)
def test_quadratic_form_rejects_invalid_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_reaching_example_recovers_task():
    goals, outcomes, random_error, error = runpy.run_path(EXAMPLES / "reaching.py")["results"].values()
    assert min(goals, outcomes) > 0.99
    assert error < random_error / 10


def test_q_function_example_reconstructs_agent():
    results = runpy.run_path(EXAMPLES / "q_function.py")["results"]
    assert results[2][0] == 1 and results[2][1] < 1e-6 < results[1][1]
