"""The state of a compiled environment. Kernels do not validate it, so it is never exposed to users."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fastabs._numba.addresses import BOX_STEP, MULTI_DISCRETE_STEP, RESET, STEP
from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats, check_integer
from fastabs.rl.core.spaces import Spaces
from fastabs.rl.core.user_functions import CompiledFunction

NO_LIMIT = sys.maxsize


class Simulator:
    """`reset`, `step` and their `full_state`, whose first `observation_size` values are the observation."""

    def __init__(
        self,
        reset: Callable[..., None],
        step: Callable[..., tuple[float, bool]],
        full_state: Floats,
        spaces: Spaces,
    ) -> None:
        signature = STEP if spaces.vector_space is None else BOX_STEP if spaces.is_continuous else MULTI_DISCRETE_STEP
        self.reset, self.step = CompiledFunction("reset", reset, RESET), CompiledFunction("step", step, signature)
        self.full_state, self.observation_size, self.spaces = full_state, spaces.n_variables, spaces
        # `CompiledEnv.step` passes an int below this count to the kernel without further validation.
        self.scalar_action_count = spaces.n_actions if spaces.vector_space is None else 0
        self.random = np.zeros(1, np.uint64)
        self.step_limit = NO_LIMIT
        self.steps_taken: int | None = None
        if not self.step.is_builtin and not np.array_equal(
            self._run_trial_step(), self._run_trial_step(), equal_nan=True
        ):
            raise InputError(
                "reset and step are not deterministic for a fixed seed. Draw from their `random` argument, "
                "with fastabs.kernels.uniform, normal or integer, and not from np.random"
            )

    def get_addresses(self) -> tuple[int, int]:
        """Return the addresses of the compiled `reset` and `step` in this process."""
        return self.reset.address, self.step.address

    def check_action(self, action: Any) -> Any:
        """Validate `action`, and convert it to the argument of `step`."""
        check = self.spaces.check_action if self.scalar_action_count else self.spaces.check_action_vector
        return check(action, "action")

    def _run_trial_step(self) -> Floats:
        low, high = self.spaces.action_low, self.spaces.action_high
        action = self.check_action(0 if self.scalar_action_count else np.clip(0, low, high))
        state, random = self.full_state.copy(), np.zeros(1, np.uint64)
        self.reset.dispatcher(state, random)
        initial_state = state.copy()
        return np.concatenate([initial_state, self.step.dispatcher(state, action, random), state])


def check_step_limit(max_episode_steps: Any) -> int:
    """Validate `max_episode_steps`. None and Gymnasium's −1 both map to `NO_LIMIT`."""
    if max_episode_steps is None or max_episode_steps == -1:
        return NO_LIMIT
    return check_integer("max_episode_steps", max_episode_steps, 1, NO_LIMIT)


def as_optional_limit(step_limit: int) -> int | None:
    return None if step_limit == NO_LIMIT else int(step_limit)
