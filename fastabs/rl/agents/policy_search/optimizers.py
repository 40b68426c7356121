"""The two policy optimisers. Each plans one episode at a time and then receives its rows, so it can stop anywhere."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.special import erfcx

from fastabs._utils.blas import limit_blas_threads
from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats, check_integer, check_real
from fastabs.rl.agents.policy_search.kernels import EVENT, REWARD, STATE, compute_advantages
from fastabs.rl.agents.policy_search.policy import ActionMap, LinearModel, RunningMoments, make_zero_model
from fastabs.rl.core.episode_kernels import TERMINATED

# These constants and the default settings were chosen by hand, on the tasks that bench/policy_search.py lists.
# Exploration decays exponentially over this many steps, to this fraction of its initial value.
_NOISE_DECAY_STEPS, _FINAL_NOISE_FRACTION = 100_000, 0.3
# The gradient's initial action noise has this norm, but at least this deviation in each component.
_ACTION_NOISE_NORM, _MIN_ACTION_NOISE = 0.6, 0.4
# ARS first measures the states and rewards of a random policy, for this many steps and with this action noise.
_WARMUP_STEPS, _WARMUP_NOISE = 1000, 0.6
# Below 1, so that a task whose only reward is for survival still prefers long episodes.
_SURVIVAL_BONUS_FRACTION = 0.95
# The perturbation of an intercept, relative to that of a weight.
_INTERCEPT_SCALE = 0.3
# While all returns are equal the perturbations double, up to a factor that saturates the actions.
_MAX_NOISE_MULTIPLIER = 16.0
# The discount of earlier batches in the critic's fit, in the Fisher matrix, and in the average of the policies.
_CRITIC_MEMORY, _FISHER_MEMORY, _AVERAGE_MEMORY = 0.85, 0.7, 0.75
_CRITIC_RIDGE, _CRITIC_ITERATIONS, _REFIT_RIDGE = 1e-3, 4, 1e-4
# The weight of a quadratic penalty on outputs beyond ±1, where clipping leaves no gradient.
_BOUND_PENALTY = 0.1
# States are standardised again when the step count has grown by this factor, using this many recent batches.
_STANDARDIZATION_GROWTH, _REFIT_BATCHES = 1.3, 3
# Each batch factors Gram matrices of about this size.
_MAX_GRADIENT_VARIABLES = 2000


class EpisodePlan(NamedTuple):
    policy: LinearModel
    noise: Floats | float  # the standard deviation of each output
    seed: int  # equal seeds give equal initial states
    needs_full_episode: bool  # whether only the episode's return is used, which a shorter episode would bias


@dataclass(frozen=True)
class RandomSearchSettings:
    directions: int = 4
    top_directions: int | None = None
    parameter_noise: float = 0.5
    step_size: float = 0.7
    survival_bonus: float | None = None

    def __post_init__(self) -> None:
        checked: dict[str, Any] = vars(self)
        checked["directions"] = count = check_integer("directions", self.directions, 1)
        top_count = (count + 1) // 2 if self.top_directions is None else self.top_directions
        checked["top_directions"] = check_integer("top_directions", top_count, 1, count)
        for name in ("parameter_noise", "step_size"):
            checked[name] = _check_positive(name, checked[name])
        if self.survival_bonus is not None:
            checked["survival_bonus"] = check_real("survival_bonus", self.survival_bonus)


@dataclass(frozen=True)
class GradientSettings:
    batch_steps: int = 1000
    kl: float = 0.02
    gamma: float = 0.99
    lam: float = 0.92
    action_noise: float | None = None
    damping: float = 0.007
    policy_features: int = 128
    critic_features: int = 256

    def __post_init__(self) -> None:
        checked: dict[str, Any] = vars(self)
        for name, minimum in (("batch_steps", 2), ("policy_features", 0), ("critic_features", 0)):
            checked[name] = check_integer(name, checked[name], minimum)
        for name in ("kl", "damping"):
            checked[name] = _check_positive(name, checked[name])
        if self.action_noise is not None:
            checked["action_noise"] = _check_positive("action_noise", self.action_noise)
        for name in ("gamma", "lam"):
            checked[name] = check_real(name, checked[name], 0, 1)


def _check_positive(name: str, value: float) -> float:
    if check_real(name, value) <= 0:
        raise InputError(f"{name} must be positive, not {value}")
    return float(value)


class Optimizer:
    """Collects the rows of episodes into a batch. `policy` is the current deterministic policy."""

    settings_class: ClassVar[type]
    policy: LinearModel

    def __init__(self, variable_count: int, actions: ActionMap, rng: np.random.Generator, settings: Any) -> None:
        self._settings = settings
        self._actions, self._state_columns = actions, slice(STATE, STATE + variable_count)
        self.seed, self.step_count, self.episode_count = int(rng.integers(2**62)), 0, 0
        self.moments = RunningMoments(variable_count)
        self.batch: list[Floats] = []
        self.batch_step_count = 0

    def plan_episode(self) -> EpisodePlan:
        raise NotImplementedError

    def add_episode(self, rows: Floats) -> bool:
        """Receive the planned episode, and return whether it completed an iteration."""
        raise NotImplementedError

    def _store_episode(self, rows: Floats) -> None:
        self.batch.append(rows)
        self.batch_step_count += len(rows) - 1
        self.episode_count += 1

    def _pop_batch(self) -> Floats:
        rows = np.concatenate(self.batch)
        self.moments.add_states(rows[:, self._state_columns])
        self.batch, self.batch_step_count, self.step_count = [], 0, self.step_count + self.batch_step_count
        return rows

    def _compute_noise_decay(self) -> float:
        return _FINAL_NOISE_FRACTION + (1 - _FINAL_NOISE_FRACTION) * math.exp(-self.step_count / _NOISE_DECAY_STEPS)


class RandomSearch(Optimizer):
    """ARS V2-t (Mania, Guy and Recht, 2018)."""

    settings_class = RandomSearchSettings

    def __init__(
        self, variable_count: int, actions: ActionMap, rng: np.random.Generator, settings: RandomSearchSettings
    ) -> None:
        super().__init__(variable_count, actions, rng, settings)
        self.policy = make_zero_model(variable_count, actions.output_count, 0, rng)
        self.survival_bonus, self.noise_multiplier = settings.survival_bonus or 0.0, 1.0
        # The return of each direction's positive and negative perturbation, of which `return_count` are known.
        self.returns, self.return_count = np.zeros((settings.directions, 2)), 0
        self.perturbations = np.zeros((settings.directions, *self.policy.weights.shape))

    def plan_episode(self) -> EpisodePlan:
        if not self.step_count:
            return EpisodePlan(self.policy, _WARMUP_NOISE, self.seed + self.episode_count, False)
        direction, is_negative = divmod(self.return_count, 2)
        weights = self.policy.weights + (1 - 2 * is_negative) * self.perturbations[direction]
        seed = self.seed + self.episode_count - is_negative
        return EpisodePlan(replace(self.policy, weights=weights), 0.0, seed, True)

    def add_episode(self, rows: Floats) -> bool:
        self._store_episode(rows)
        if self.step_count:
            self.returns.flat[self.return_count] = (rows[:-1, REWARD] - self.survival_bonus).sum()
            self.return_count = (self.return_count + 1) % self.returns.size
            if not self.return_count:
                self._start_iteration(self._compute_new_weights())
            return not self.return_count
        if self.batch_step_count >= _WARMUP_STEPS:
            if self._settings.survival_bonus is None:
                batch = np.concatenate(self.batch)
                median_reward = float(np.median(batch[batch[:, EVENT] < TERMINATED, REWARD]))
                can_terminate = (batch[:, EVENT] == TERMINATED).any()
                self.survival_bonus = _SURVIVAL_BONUS_FRACTION * max(median_reward, 0.0) if can_terminate else 0.0
            self._start_iteration(self.policy.weights)
        return False

    def _compute_new_weights(self) -> Floats:
        top = np.argsort(-self.returns.max(axis=1), kind="stable")[: self._settings.top_directions]
        differences = self.returns[top, 0] - self.returns[top, 1]
        is_flat = (self.returns[:, 0] == self.returns[:, 1]).all()
        self.noise_multiplier = min(max(self.noise_multiplier * (2.0 if is_flat else 0.5), 1.0), _MAX_NOISE_MULTIPLIER)
        if not differences.any():
            return self.policy.weights
        coefficients = self._settings.step_size * differences / (len(top) * self.returns[top].std())
        return self.policy.weights + (coefficients[:, None, None] * self.perturbations[top]).sum(axis=0)

    def _start_iteration(self, weights: Floats) -> None:
        self._pop_batch()
        self.policy = replace(
            self.policy, mean=self.moments.mean, inverse_scale=self.moments.compute_inverse_scale(), weights=weights
        )
        noise = (
            self._settings.parameter_noise
            * self.noise_multiplier
            * self._compute_noise_decay()
            / weights.shape[1] ** 0.5
        )
        scales = noise * self._actions.compute_noise_scale(np.linalg.norm(weights, axis=1))
        rng = np.random.default_rng([self.seed, self.episode_count])
        self.perturbations = scales[:, None] * rng.standard_normal(self.perturbations.shape)
        self.perturbations[..., -1] *= _INTERCEPT_SCALE


class NaturalGradient(Optimizer):
    """The natural policy gradient with a normalised step (Rajeswaran et al., 2017).

    `iterate` is the policy that collects data, and `policy` the exponential average of its past values.
    """

    settings_class = GradientSettings

    def __init__(
        self, variable_count: int, actions: ActionMap, rng: np.random.Generator, settings: GradientSettings
    ) -> None:
        if variable_count > _MAX_GRADIENT_VARIABLES:
            raise InputError(
                f"the state has {variable_count:,} variables, and the natural policy gradient takes at most "
                f"{_MAX_GRADIENT_VARIABLES:,}. Pass abstraction= to reduce the dimension, or use ARS"
            )
        super().__init__(variable_count, actions, rng, settings)
        self.policy = make_zero_model(variable_count, actions.output_count, settings.policy_features, rng)
        self.iterate = self.policy
        self.critic = make_zero_model(variable_count, 1, settings.critic_features, rng)
        self.fisher = np.zeros((self.policy.weights.shape[1],) * 2)
        self.critic_gram = np.zeros((self.critic.weights.shape[1],) * 2)
        self._initial_noise = settings.action_noise or max(
            _ACTION_NOISE_NORM / len(actions.low) ** 0.5, _MIN_ACTION_NOISE
        )
        self.noise = np.full(actions.output_count, self._initial_noise)
        self.recent_states: list[Floats] = []
        self.standardized_step_count = 0

    def plan_episode(self) -> EpisodePlan:
        return EpisodePlan(self.iterate, self.noise, self.seed + self.episode_count, False)

    def add_episode(self, rows: Floats) -> bool:
        self._store_episode(rows)
        if self.batch_step_count < self._settings.batch_steps:
            return False
        rows = self._pop_batch()
        states = rows[:, self._state_columns]
        recent_states = np.concatenate([*self.recent_states, states])
        self.recent_states = [recent_states[-_REFIT_BATCHES * len(states) :]]
        with limit_blas_threads():
            if self.step_count >= _STANDARDIZATION_GROWTH * self.standardized_step_count:
                self._standardize_models(self.recent_states[0])
            self._update_policy(rows, self._update_critic(rows))
        return True

    def _standardize_models(self, states: Floats) -> None:
        """Adopt the current moments, and refit each model to its previous outputs on `states`."""
        self.policy, _ = _refit_model(self.policy, self.moments, states)
        self.iterate, self.fisher = _refit_model(self.iterate, self.moments, states)
        self.critic, critic_gram = _refit_model(self.critic, self.moments, states)
        if self.standardized_step_count:  # Before the first batch the critic has no data to remember.
            self.critic_gram = critic_gram
        self.standardized_step_count = self.step_count

    def _update_critic(self, rows: Floats) -> Floats:
        """Fit the critic to λ-returns by recursive least squares, and return the advantages from before the fit.

        Advantages from after the fit would be biased, since the critic absorbs part of the noise's effect.
        """
        gamma, lam = self._settings.gamma, self._settings.lam
        features = self.critic.compute_features(rows[:, self._state_columns])
        weights = self.critic.weights[0].copy()
        values = (features @ weights.astype(np.float32)).astype(float)
        # Advantages are affine in the intercept, so solve for the intercept that makes their mean zero.
        advantages = compute_advantages(rows, values, gamma, lam)
        slopes = compute_advantages(rows * (np.arange(rows.shape[1]) != REWARD), np.ones(len(rows)), gamma, lam)
        offset = -advantages.sum() / slopes.sum() if slopes.sum() else 0.0
        weights[len(self.critic.mean)] += offset
        values += offset
        advantages += offset * slopes

        prior = _CRITIC_MEMORY * self.critic_gram
        self.critic_gram = prior + features.T @ features / len(rows)
        factor, change = _factor_with_ridge(self.critic_gram, _CRITIC_RIDGE), np.zeros(len(weights))
        for iteration in range(_CRITIC_ITERATIONS):
            predicted_change = features @ change.astype(np.float32)
            errors = compute_advantages(rows, values + predicted_change, gamma, lam) if iteration else advantages
            targets = errors.astype(np.float32) + predicted_change
            change = cho_solve(factor, targets @ features / len(rows), check_finite=False)
        self.critic = replace(self.critic, weights=(weights + change)[None])
        return advantages

    def _update_policy(self, rows: Floats, advantages: Floats) -> None:
        is_step, settings = rows[:, EVENT] < TERMINATED, self._settings
        rows, advantages = rows[is_step], advantages[is_step]
        features = self.iterate.compute_features(rows[:, self._state_columns])
        outputs = (features @ self.iterate.weights.T.astype(np.float32)).astype(float)
        self.fisher = _FISHER_MEMORY * self.fisher + (1 - _FISHER_MEMORY) / len(rows) * (features.T @ features)
        scores = compute_clipped_scores(
            outputs, rows[:, self._state_columns.stop :], self.noise, self._actions.is_clipped
        )
        excess = (outputs - outputs.clip(-1, 1)) * self._actions.is_clipped
        targets = scores * (advantages / (advantages.std() or math.inf))[:, None] - _BOUND_PENALTY * excess
        gradient = features.T @ targets.astype(np.float32) / len(rows)
        # The gradient's variance grows with the number of state variables and of action components.
        ridge = settings.damping * len(self.iterate.mean) * len(self._actions.low)
        # The direction is in units of the noise, in which the KL divergence is half of its squared Fisher norm.
        direction = cho_solve(_factor_with_ridge(self.fisher, ridge), gradient, check_finite=False).T
        if (kl := np.sum(direction @ self.fisher * direction) / 2) > 0:
            weights = self.iterate.weights + math.sqrt(settings.kl / kl) * self.noise[:, None] * direction
            self.iterate = replace(self.iterate, weights=weights)
        average = _AVERAGE_MEMORY * self.policy.weights + (1 - _AVERAGE_MEMORY) * self.iterate.weights
        self.policy = replace(self.policy, weights=average)
        scales = self._actions.compute_noise_scale(np.sqrt(np.mean(outputs**2, axis=0)))
        self.noise = self._initial_noise * self._compute_noise_decay() * scales


def compute_clipped_scores(outputs: Floats, noise: Floats, deviations: Floats, is_clipped: np.ndarray) -> Floats:
    """Replace the `noise` of each action that was clipped to ±1 by its mean, given that it was clipped.

    This is the clipped action policy gradient (Fujita and Maeda, 2018), which is unbiased and has less variance.
    """
    actions, scores = outputs + deviations * noise, noise.copy()
    rows, columns = np.nonzero((np.abs(actions) > 1) & is_clipped)
    signs = np.sign(actions[rows, columns])
    thresholds = (1 - signs * outputs[rows, columns]) / deviations[columns]
    scores[rows, columns] = signs * math.sqrt(2 / math.pi) / erfcx(thresholds / math.sqrt(2))
    return scores


def _factor_with_ridge(gram: Floats, ridge: float) -> tuple[Floats, bool]:
    """The ridge is at least the rounding error of a single-precision Gram matrix, which may be indefinite."""
    matrix = gram.copy()
    matrix.flat[:: len(gram) + 1] += max(ridge, np.finfo(np.float32).eps * np.trace(gram))
    return cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)


def _refit_model(model: LinearModel, moments: RunningMoments, states: Floats) -> tuple[LinearModel, Floats]:
    """Return `model` on the z-scores of `moments`, and the Gram matrix of its new features."""
    targets = model.compute_features(states) @ model.weights.T
    model = replace(model, mean=moments.mean, inverse_scale=moments.compute_inverse_scale())
    features = model.compute_features(states).astype(float)
    gram, errors = features.T @ features / len(states), targets - features @ model.weights.T
    change = cho_solve(_factor_with_ridge(gram, _REFIT_RIDGE), features.T @ errors / len(states), check_finite=False)
    return replace(model, weights=model.weights + change.T), gram
