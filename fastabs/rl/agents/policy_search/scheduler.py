"""Allocates episodes to optimisers and to validation, and keeps the best validated policy."""

import math

import numpy as np

from fastabs._utils.validation import Floats
from fastabs.rl.agents.policy_search.kernels import REWARD
from fastabs.rl.agents.policy_search.optimizers import EpisodePlan, Optimizer, RandomSearch
from fastabs.rl.agents.policy_search.policy import LinearModel

# A validation has up to this many stages, each of as many episodes as fit in this many steps.
_VALIDATION_STAGES, _STAGE_STEPS, _MAX_STAGE_EPISODES = 3, 1000, 50
# An optimiser that trails in a race still gets this many steps, or this fraction of all steps if that is more.
_MIN_RACE_STEPS, _MIN_RACE_FRACTION = 48_000, 0.2
# Values of `Scheduler.phase`.
_TRAINING, _VALIDATING_CHALLENGER, _VALIDATING_INCUMBENT = range(3)


class Scheduler:
    """Alternates between training one optimiser and validating its policy, the challenger.

    The challenger runs on the same initial states as the best policy so far, the incumbent, and is rejected after
    the first stage that leaves it behind, as in FocusedILS (Hutter et al., 2009). No decision depends on the total
    budget, so training can stop and resume after any episode.
    """

    def __init__(self, optimizers: list[Optimizer], horizon: int, validation_interval: int, seed: int) -> None:
        self._validation_interval = validation_interval
        self._stage_episodes = min(math.ceil(_STAGE_STEPS / horizon), _MAX_STAGE_EPISODES)
        self.optimizers, self.seed = tuple(optimizers), seed
        self.phase, self.active_index, self.step_count, self.turn_step_count = _TRAINING, 0, 0, 0
        self.previous_cut_short = False
        # The return and the length of each validation episode, of which `result_count` are known.
        self.results, self.result_count = np.zeros((_VALIDATION_STAGES * self._stage_episodes, 2)), 0
        # The policy that each optimiser last made the incumbent. `incumbent_index` is −1 before any validation.
        self.best_policies = tuple(optimizer.policy for optimizer in optimizers)
        self.incumbent_index, self.incumbent_step_count = -1, 0
        self.incumbent_returns = np.zeros(len(self.results))
        # Each optimiser's mean return and length in its first stages, which forget a peak gradually.
        self.scores, self.has_score = np.zeros((len(optimizers), 2)), np.zeros(len(optimizers), bool)

    @property
    def best_policy(self) -> LinearModel:
        if self.incumbent_index < 0:
            return self.optimizers[self.active_index].policy
        return self.best_policies[self.incumbent_index]

    def plan_episode(self, seed_offset: int = 0) -> EpisodePlan:
        """`seed_offset` changes the initial states of training. Those of validation must stay comparable."""
        optimizer = self.optimizers[self.active_index]
        if self.phase == _TRAINING:
            plan = optimizer.plan_episode()
            return plan._replace(seed=(plan.seed + seed_offset) % 2**64)
        policy = optimizer.policy if self.phase == _VALIDATING_CHALLENGER else self.best_policy
        return EpisodePlan(policy, 0.0, self.seed + self.result_count, True)

    def add_episode(self, rows: Floats, cut_short: bool) -> None:
        """Receive the planned episode. `cut_short` is whether the caller's step budget ended it."""
        self.step_count += len(rows) - 1
        # A cut episode is repeated. If the repetition is cut too, the caller's budgets are the effective horizon.
        must_repeat = cut_short and not self.previous_cut_short and self.plan_episode().needs_full_episode
        self.previous_cut_short = cut_short
        if must_repeat:
            return
        if self.phase != _TRAINING:
            self._add_result(rows[:, REWARD].sum(), len(rows) - 1)
            return
        self.turn_step_count += len(rows) - 1
        is_updated = self.optimizers[self.active_index].add_episode(rows)
        if is_updated and self.turn_step_count >= self._validation_interval:
            # Wrappers and curricula change the task, so an incumbent's returns expire when the step count doubles.
            is_expired = self.incumbent_index >= 0 and self.step_count >= 2 * self.incumbent_step_count
            self.phase = _VALIDATING_INCUMBENT if is_expired else _VALIDATING_CHALLENGER

    def _add_result(self, episode_return: float, length: int) -> None:
        self.results[self.result_count] = episode_return, length
        self.result_count = count = self.result_count + 1
        if count % self._stage_episodes:
            return
        is_challenger, returns = self.phase == _VALIDATING_CHALLENGER, self.results[:count, 0]
        if is_challenger and count == self._stage_episodes:
            self._update_score(self.results[:count].mean(axis=0))
        if is_challenger and self.incumbent_index >= 0 and returns.sum() < self.incumbent_returns[:count].sum():
            self._start_turn()
        elif count == len(self.results):
            self.incumbent_returns, self.incumbent_step_count = returns.copy(), self.step_count
            self.phase, self.result_count = _VALIDATING_CHALLENGER, 0
            if is_challenger:
                policies = list(self.best_policies)
                policies[self.active_index] = self.optimizers[self.active_index].policy
                self.best_policies, self.incumbent_index = tuple(policies), self.active_index
                self._start_turn()

    def _update_score(self, result: Floats) -> None:
        index = self.active_index
        is_worse = self.has_score[index] and self._subtract_bonus(result) < self._subtract_bonus(self.scores[index])
        self.scores[index], self.has_score[index] = (self.scores[index] + result) / 2 if is_worse else result, True

    def _subtract_bonus(self, results: Floats) -> Floats:
        """Without the survival bonus, an optimiser that has only learned to stand still does not lead."""
        bonus = sum(optimizer.survival_bonus for optimizer in self.optimizers if isinstance(optimizer, RandomSearch))
        return results[..., 0] - bonus * results[..., 1]

    def _start_turn(self) -> None:
        step_counts = [optimizer.step_count for optimizer in self.optimizers]
        is_starved = min(step_counts) < max(_MIN_RACE_STEPS, _MIN_RACE_FRACTION * sum(step_counts))
        self.active_index = int(np.argmin(step_counts) if is_starved else np.argmax(self._subtract_bonus(self.scores)))
        self.phase, self.result_count, self.turn_step_count = _TRAINING, 0, 0
