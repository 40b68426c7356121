"""Base classes of environments whose physical parameters are attributes stored in the hidden state."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
import numpy as np

from fastabs._numba.decorators import helper
from fastabs._utils.errors import InputError
from fastabs._utils.readonly import as_readonly
from fastabs._utils.validation import Floats, as_finite_array, check_choice, check_real
from fastabs.rl.core.compiled_env import CompiledEnv
from fastabs.rl.core.spaces import Spaces

# Far above any realistic parameter, and small enough that the product of a few fits in a float32.
_MAX_MAGNITUDE = 1e6


class Dynamics(NamedTuple):
    reset: Callable[..., None]
    step: Callable[..., tuple[float, bool]]
    observation_size: int


class Parameter(property):
    """A descriptor for the scalar at `index` of the full state."""

    def __init__(
        self, index: int, default: Any, doc: str, low: float = -_MAX_MAGNITUDE, high: float = _MAX_MAGNITUDE
    ) -> None:
        super().__init__()
        self.index, self.default, self.__doc__, self.low, self.high = index, default, doc, low, high

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, env: Any, owner: type | None = None) -> Any:
        return self if env is None else self.read(env._simulator.full_state)

    def __set__(self, env: PhysicsEnv, value: Any) -> None:
        env._update_parameters({self.name: value})

    fset: Any = __set__

    def read(self, full_state: Floats) -> Any:
        return float(full_state[self.index])

    def write(self, full_state: Floats, value: Any) -> None:
        full_state[self.index] = check_real(self.name, value, self.low, self.high)


class PositiveParameter(Parameter):
    def __init__(self, index: int, default: float, doc: str, high: float = _MAX_MAGNITUDE) -> None:
        super().__init__(index, default, doc, 1 / _MAX_MAGNITUDE, high)


class ChoiceParameter(Parameter):
    """One of `choices`, the first by default, stored as its index in `choices`."""

    def __init__(self, index: int, choices: Sequence[Any], doc: str) -> None:
        super().__init__(index, choices[0], doc)
        self.choices = choices

    def read(self, full_state: Floats) -> Any:
        return self.choices[int(full_state[self.index])]

    def write(self, full_state: Floats, value: Any) -> None:
        full_state[self.index] = self.choices.index(check_choice(self.name, value, self.choices))


class VectorParameter(Parameter):
    """A vector with the length of `default`, which is assigned as a whole."""

    def read(self, full_state: Floats) -> Floats:
        return as_readonly(full_state[self.index :][: len(self.default)].copy())

    def write(self, full_state: Floats, value: Any) -> None:
        for offset, element in enumerate(as_finite_array(self.name, value, (len(self.default),))):
            full_state[self.index + offset] = check_real(self.name, element, self.low, self.high)


class PhysicsEnv(CompiledEnv):
    """A built-in environment. Each `Parameter` of its class is also a keyword of its constructor."""

    _dynamics: ClassVar[Dynamics]

    def __init__(
        self,
        actions: int | gym.spaces.Box,
        full_state: Floats,
        physics: dict[str, Any],
        max_episode_steps: int | None,
        render_mode: str | None,
    ) -> None:
        reset, step, observation_size = self._dynamics
        super().__init__(
            reset, step, np.zeros(observation_size), 1,
            action_space=actions if isinstance(actions, gym.Space) else gym.spaces.Discrete(actions),
            hidden=full_state[observation_size:],
            max_episode_steps=max_episode_steps, render_mode=render_mode,
        )  # fmt: skip
        parameters = self._get_parameters()
        for name in physics:
            check_choice(f"a setting of {type(self).__name__}", name, parameters)
        self._last_bounds: Any = None
        self._update_parameters({name: parameter.default for name, parameter in parameters.items()} | physics)

    def __init_subclass__(cls) -> None:
        # As with Gymnasium's Acrobot, a subclass may override a parameter's default with a constant.
        for name, value in list(vars(cls).items()):
            inherited = getattr(super(cls, cls), name, None)
            if isinstance(inherited, Parameter) and not isinstance(value, property):
                parameter = type(inherited).__new__(type(inherited))
                vars(parameter).update(vars(inherited), default=value)
                setattr(cls, name, parameter)

    @classmethod
    def _get_parameters(cls) -> dict[str, Parameter]:
        return {name: parameter for name in dir(cls) if isinstance(parameter := getattr(cls, name), Parameter)}

    def _set_state(self, state: Floats) -> None:
        super()._set_state(as_finite_array("state", state))

    def _update_parameters(self, physics: dict[str, Any]) -> None:
        """Assign `physics` atomically: if any value is invalid, restore the previous state."""
        full_state = self._simulator.full_state
        previous_state = full_state.copy()
        try:
            for name, value in physics.items():
                getattr(type(self), name).write(full_state, value)
            self._apply_constraints(physics)
            if (bounds := self._get_bounds()) != self._last_bounds:
                self.observation_space, self._last_bounds = self._make_box(*bounds), bounds
        except InputError:
            full_state[...] = previous_state
            raise

    def _apply_constraints(self, changed: dict[str, Any]) -> None:
        """Update the parameters that depend on `changed`, or raise InputError if they are inconsistent."""

    def _set_action_bounds(self, low: float, high: float) -> None:
        """Make the `Box` of a scalar action follow the parameters."""
        if not np.float32(low) < np.float32(high):
            raise InputError(f"the action's lower bound {low} must be below its upper bound {high}")
        box = gym.spaces.Box(low, high, (1,), np.float32)
        if not np.array_equal(
            [box.low, box.high], [self._simulator.spaces.action_low, self._simulator.spaces.action_high]
        ):
            self.action_space, self._simulator.spaces = (
                box,
                Spaces.from_action_space(self._dynamics.observation_size, box),
            )

    def _get_bounds(self) -> tuple[list[float], list[float]]:
        raise NotImplementedError


class ClassicEnv(PhysicsEnv):
    """A Gymnasium classic control task. The float32 observation is followed by the float64 state."""

    _observation_dtype = np.float32
    _write_state: ClassVar[Callable[..., None]]
    # The default (low, high) of the initial state, and the index of that pair in the full state.
    _start_range: ClassVar[tuple[float, float]]
    _start_range_index: ClassVar[int]

    def apply_options(self, full_states: Floats, options: dict[str, Any]) -> None:
        low = get_start_option(options, "low", self._start_range[0])
        high = get_start_option(options, "high", self._start_range[1], low)
        full_states[..., self._start_range_index] = low
        full_states[..., self._start_range_index + 1] = high

    def infer_states(self, observations: Floats, full_states: Floats) -> None:
        full_states[:, self._state_slice] = observations

    def _set_state(self, state: Floats) -> None:
        type(self)._write_state(self._simulator.full_state, *as_finite_array("state", state))


@helper
def round_to_float32(value: float, is_enabled: bool) -> float:
    return np.float64(np.float32(value)) if is_enabled else value


def get_start_option(options: dict[str, Any], name: str, default: float, low: float = -_MAX_MAGNITUDE) -> float:
    return check_real(f'options["{name}"]', options.get(name, default), low, _MAX_MAGNITUDE)


def make_symmetric_bounds(*high: float) -> tuple[list[float], list[float]]:
    return [-bound for bound in high], list(high)
