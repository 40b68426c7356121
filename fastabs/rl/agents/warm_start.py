"""Warm starts: initial action values Q from a fitted V or from another agent."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats, as_finite_array
from fastabs.rl.features.abstraction import Abstraction
from fastabs.rl.features.feature_map import Basis
from fastabs.rl.features.fourier_basis import FourierBasis
from fastabs.rl.features.value_function import ValueFunction

type Lookahead = Callable[[Floats, int], tuple[ArrayLike, ArrayLike]]

_MAX_SAMPLES = 2000
_ROUGHNESS_PENALTY = 1e-4
# The maximum mean action gap of a warm start, in mean absolute rewards. Measured by bench/fit_tuning.py.
_MAX_ACTION_GAP = 5.0


def compute_initial_weights(
    fit: ValueFunction,
    basis: Basis,
    abstraction: Abstraction | None,
    actions: Sequence[int],
    gamma: float,
    lookahead: Lookahead | None,
    shrink: bool,
) -> Floats:
    """Copy the weights of terms common to both bases, and fit the residual of Q on `fit.states`."""
    if not isinstance(fit, ValueFunction):
        reason = ": the selection chose no abstraction" if fit is None else ""
        raise InputError(f"fit must be a ValueFunction, not {fit!r}{reason}")
    prior = _compute_prior_weights(fit, basis, abstraction)
    states = subsample_states(fit.states)
    variables = states if abstraction is None else abstraction(states)
    if lookahead is None:
        return fit_weights(basis, variables, np.tile(fit(states)[:, None], len(actions)), prior)
    rewards, values = np.transpose([_apply_lookahead(fit, lookahead, states, action) for action in actions], (1, 2, 0))
    targets = rewards + gamma * values
    weights = fit_weights(basis, variables, targets, prior)
    return _shrink_action_gaps(weights, basis, targets, rewards) if shrink else weights


def _shrink_action_gaps(weights: Floats, basis: Basis, targets: Floats, rewards: Floats) -> Floats:
    """Shrink all values toward the maximum, which preserves the greedy policy.

    V is the behaviour policy's value. If that policy is poor, V is far below the optimal value, and a greedy
    agent never retries an action that it underestimates.
    """
    gap, max_gap = (np.mean(targets.max(axis=1) - targets.mean(axis=1)), _MAX_ACTION_GAP * np.abs(rewards).mean())
    factor = max_gap / gap if 0 < max_gap < gap else 1.0
    return factor * weights + (1 - factor) * max(targets.max(), 0.0) * basis.compute_constant_weights()


def subsample_states(states: Floats) -> Floats:
    return states[:: 1 + len(states) // _MAX_SAMPLES]


def fit_weights(basis: Basis, variables: Floats, targets: Floats, prior: Floats) -> Floats:
    """Fit a row of weights to each column of `targets`, by ridge regression centred on `prior`.

    The penalty grows with frequency, so that the fit extrapolates smoothly outside the samples.
    """
    features = _compute_sparse_features(basis, variables) if basis.sparse else basis(variables)
    residuals = targets - (features @ prior)[:, None]
    prior_scale = 1 / (1e-3 + np.square(basis.compute_frequencies()))
    scaled, ridge = features * prior_scale, _ROUGHNESS_PENALTY * len(variables)
    is_tall = len(variables) >= basis.size
    gram = scaled.T @ scaled if is_tall else scaled @ scaled.T
    gram = gram + ridge * np.eye(gram.shape[0])
    weights = np.linalg.solve(gram, scaled.T @ residuals) if is_tall else scaled.T @ np.linalg.solve(gram, residuals)
    return prior + weights.T * prior_scale


def _compute_sparse_features(basis: Basis, variables: Floats) -> Any:
    from scipy.sparse import csr_array

    active = basis.active(variables).ravel()
    row_starts = np.arange(0, len(active) + 1, basis.active_count)
    return csr_array((np.ones(len(active)), active, row_starts), (len(variables), basis.size))


def _apply_lookahead(fit: ValueFunction, lookahead: Lookahead, states: Floats, action: int) -> tuple[Floats, Floats]:
    rewards, next_states = lookahead(states.copy(), action)
    rewards = as_finite_array("lookahead's rewards", rewards, (len(states),) if np.ndim(rewards) else ())
    variables = fit.abstraction(as_finite_array("lookahead's next states", next_states, states.shape))
    # Clip, since a terminal transition may leave the bounds.
    values = fit.basis(variables.clip(fit.basis.low, fit.basis.high)) @ fit.weights
    return np.broadcast_to(rewards, values.shape), values


def _compute_prior_weights(fit: ValueFunction, basis: Basis, abstraction: Abstraction | None) -> Floats:
    if basis.compute_frequencies().all():  # There is no constant term to fit the mean without a penalty.
        return np.mean(fit(fit.states)) * basis.compute_constant_weights()
    weights = np.zeros(basis.size)
    same_bounds = np.array_equal([basis.low, basis.high], [fit.basis.low, fit.basis.high])
    variables = fit.states if abstraction is None else abstraction(fit.states)
    if (
        isinstance(basis, FourierBasis)
        and same_bounds
        and np.array_equal(basis.focus, fit.basis.focus)  # type: ignore[arg-type]
        and np.array_equal(variables, fit.abstraction(fit.states))
    ):
        term_indices = {term.tobytes(): index for index, term in enumerate(basis.coefficients)}
        for term, weight in zip(fit.basis.coefficients, fit.weights, strict=True):
            if term.tobytes() in term_indices:
                weights[term_indices[term.tobytes()]] += weight
    return weights
