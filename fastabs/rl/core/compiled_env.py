"""`CompiledEnv`: a Gymnasium environment defined by two Numba functions."""

import copy
import secrets
from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from numpy.typing import ArrayLike

from fastabs._utils.errors import InputError
from fastabs._utils.subclassing import SubclassAttributes
from fastabs._utils.validation import Floats, as_finite_array, as_float_array, check_choice, check_integer
from fastabs.rl.core.env_generator import make_env_generator, sync_kernel_state
from fastabs.rl.core.simulator import Simulator, as_optional_limit, check_step_limit
from fastabs.rl.core.spaces import Spaces
from fastabs.rl.core.vector_kernels import compute_lookahead, step_batch

# Gymnasium and its users assign these attributes, so they are writable.
_GYMNASIUM_ATTRIBUTES = ("action_space", "observation_space", "metadata", "reset", "step", "render", "close")
# `lookahead` copies the full state for each observation, in blocks of about this many values.
_BLOCK_VALUES = 2**16


class CompiledEnv(SubclassAttributes, gym.Env):
    """A Gymnasium environment defined by two Numba functions. Agents run it in the compiled episode loop.

    The functions and their `@njit` helpers are compiled with bounds checks, and with the values that their
    globals have when the environment is constructed.

    Parameters
    ----------
    reset : function
        `reset(state, random)` fills `state`, a float64 vector: the observation, then the hidden values.
    step : function
        `step(state, action, random)` changes `state` and returns `(reward, terminated)`. In both functions,
        random numbers must come from `random`, through `fastabs.kernels.uniform`, `normal` or `integer`.
    low, high : array_like
        The observation's bounds, which may be infinite. A scalar applies to every variable.
    n_actions : int, optional
        Actions are 0 to `n_actions` − 1.
    action_space : gymnasium.spaces.Box or MultiDiscrete, optional
        The alternative to `n_actions`. `step` then gets a vector: float64 for a `Box`, and int64 for a
        `MultiDiscrete`. As in Gymnasium, a `Box` action is not clipped to its bounds before `step` gets it.
    hidden : array_like
        The initial values of any parameters or unobserved variables.
    max_episode_steps : int or None
        An episode is truncated after this many steps.
    render_mode : str or None
        "rgb_array", for a subclass that lists it in `metadata` and defines `draw`.

    Examples
    --------
    >>> from fastabs import CompiledEnv
    >>> def reset(state, random):
    ...     state[0] = 0
    >>> def step(state, action, random):
    ...     state[0] = max(state[0] + (0.5 if action else -0.5), 0)
    ...     return -1.0, state[0] == 1
    >>> corridor = CompiledEnv(reset, step, low=[0], high=[1], n_actions=2)
    >>> observation, info = corridor.reset(seed=0)
    >>> corridor.step(1)
    (array([0.5]), -1.0, False, False, {})
    """

    metadata: dict[str, Any] = {"render_modes": []}  # noqa: RUF012
    observation_space: gym.spaces.Box
    _observation_dtype: ClassVar[type] = np.float64
    # The slice of the full state that the `state` property exposes.
    _state_slice: ClassVar[slice] = slice(None)
    # The kernel of `CompiledVectorEnv.step`. A subclass may supply one with its step function inlined.
    _step_batch = staticmethod(step_batch)
    _spec: EnvSpec | None = None

    def __init__(
        self,
        reset: Callable[..., None],
        step: Callable[..., tuple[float, bool]],
        low: ArrayLike,
        high: ArrayLike,
        n_actions: int | None = None,
        *,
        action_space: gym.Space | None = None,
        hidden: ArrayLike = (),
        max_episode_steps: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        self.render_mode = render_mode
        self.observation_space = self._make_box(low, high)
        if (n_actions is None) == (action_space is None):
            raise InputError(f"pass either n_actions or action_space, not {n_actions=} and {action_space=}")
        if action_space is None:
            action_space = gym.spaces.Discrete(check_integer("n_actions", n_actions, 1))
        (observation_size,) = self.observation_space.shape
        self.action_space, spaces = (
            copy.deepcopy(action_space),
            Spaces.from_action_space(observation_size, action_space),
        )
        if spaces.first_action:
            raise InputError(f"a Discrete action_space must start at 0, not {action_space}")
        full_state = np.concatenate([np.zeros(observation_size), as_finite_array("hidden", hidden, (None,))])
        self._simulator = Simulator(reset, step, full_state, spaces)
        self.max_episode_steps = max_episode_steps
        self._state_copy: Floats | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _GYMNASIUM_ATTRIBUTES:
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def np_random(self) -> np.random.Generator:
        """The generator. As in Gymnasium, restoring its `bit_generator.state` repeats later resets and steps."""
        if self._np_random is None:
            self._set_seed(secrets.randbits(64))
        return super().np_random

    @np_random.setter
    def np_random(self, generator: np.random.Generator) -> None:
        if not isinstance(generator, np.random.Generator):
            raise InputError(f"np_random must be a numpy.random.Generator, not {generator!r}")
        self._simulator.random = sync_kernel_state(generator, self._simulator.random)
        self._np_random, self._np_random_seed = generator, -1

    @property
    def np_random_seed(self) -> int:
        """The seed of `np_random`, or −1 if that was assigned."""
        if self._np_random is None:
            self._set_seed(secrets.randbits(64))
        return super().np_random_seed

    @property
    def n_actions(self) -> int:
        """The number of actions, or of `MultiDiscrete` combinations. It is 0 if they cannot be enumerated."""
        return self._simulator.spaces.n_actions

    @property
    def steps_taken(self) -> int | None:
        """The number of `step` calls since `reset`; None before the first `reset`."""
        return self._simulator.steps_taken

    @property
    def max_episode_steps(self) -> int | None:
        """The number of steps after which an episode is truncated, or None. It may be assigned."""
        return as_optional_limit(self._simulator.step_limit)

    @max_episode_steps.setter
    def max_episode_steps(self, steps: int | None) -> None:
        self._simulator.step_limit = check_step_limit(steps)

    @property
    def render_mode(self) -> str | None:
        """The output format of `render`: None, or one of `metadata["render_modes"]`. It may be assigned."""
        return self._render_mode

    @render_mode.setter
    def render_mode(self, mode: str | None) -> None:
        self._render_mode = check_choice("render_mode", mode, [None, *self.metadata["render_modes"]])

    @property
    def spec(self) -> EnvSpec | None:
        """The `EnvSpec` from `gym.make`, with the effective `max_episode_steps`."""
        if self._spec is None or self.max_episode_steps is None:
            return self._spec
        return _LimitedSpec.from_spec(self._spec, self.max_episode_steps)

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        self._spec = spec

    @property
    def state(self) -> Floats:
        """The state, which may be assigned or modified in place.

        As in Gymnasium, writes to the array affect the environment until the next `step` or `reset`, and it
        keeps its values after that. It can therefore be stored, and assigned later to restore the state.
        """
        if self._state_copy is None:
            self._state_copy = self._simulator.full_state[self._state_slice].copy()
        return self._state_copy

    @state.setter
    def state(self, values: ArrayLike) -> None:
        self._set_state(as_float_array("state", values, self._simulator.full_state[self._state_slice].shape))
        self._state_copy = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start an episode.

        Parameters
        ----------
        seed : int or None
            Seeds this episode and the later ones.
        options : dict or None
            Passed to `apply_options`.

        Returns
        -------
        tuple
            The observation, and an empty dict.
        """
        super().reset()
        simulator = self._release_state_copy()
        if seed is None:
            simulator.random = sync_kernel_state(self.np_random, simulator.random)
        else:
            self._set_seed(check_integer("seed", seed))
        self.apply_options(simulator.full_state, options or {})
        simulator.reset.dispatcher(simulator.full_state, simulator.random)
        simulator.steps_taken = 0
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Take one step.

        Parameters
        ----------
        action : int or array_like
            From 0 to `n_actions` − 1, or a vector for a `Box` or `MultiDiscrete` space.

        Returns
        -------
        tuple
            The observation, the reward, `terminated`, `truncated`, and an empty dict.
        """
        simulator = self._simulator if self._state_copy is None else self._release_state_copy()
        if simulator.steps_taken is None:
            raise gym.error.ResetNeeded("call reset before step")
        if type(action) is not int or not 0 <= action < simulator.scalar_action_count:
            action = simulator.check_action(action)
        reward, terminated = simulator.step.dispatcher(simulator.full_state, action, simulator.random)
        simulator.steps_taken += 1
        truncated = simulator.steps_taken >= simulator.step_limit
        return self._get_observation(), float(reward), bool(terminated), truncated, {}

    def render(self) -> Any:
        """Render the current state.

        Returns
        -------
        ndarray or None
            An RGB image, or None without a `render_mode`.
        """
        if self.render_mode is None:
            return None
        self._sync_simulator()
        return self.picture(self._get_observation())

    def picture(self, observation: ArrayLike) -> np.ndarray:
        """Render any observation, such as a state of a trajectory.

        Parameters
        ----------
        observation : array_like
            One observation.

        Returns
        -------
        ndarray
            An RGB image, (height, width, 3).
        """
        return self.draw(as_finite_array("observation", observation, (self._simulator.observation_size,)))

    def lookahead(self, states: ArrayLike, action: Any) -> tuple[Floats, Floats]:
        """Predict the result of `action` without changing the state. Random draws use fixed seeds.

        Parameters
        ----------
        states : array_like
            Observations, (n, d) or (d,).
        action : int or array_like
            The action to take in each.

        Returns
        -------
        tuple
            The rewards, and the next observations.
        """
        simulator, observations = self._sync_simulator(), as_finite_array("states", states)
        rows = as_float_array("states", np.atleast_2d(observations), (None, simulator.observation_size))
        actions = np.array([simulator.check_action(action)]).repeat(len(rows), axis=0)
        block_size = _BLOCK_VALUES // len(simulator.full_state) + 1
        rewards, next_observations, random = np.empty(len(rows)), np.empty_like(rows), np.empty(1, np.uint64)
        for start in range(0, len(rows), block_size):
            block = slice(start, start + block_size)
            full_states = simulator.full_state[None].repeat(len(rows[block]), axis=0)
            self.infer_states(rows[block], full_states)
            compute_lookahead(
                simulator.step.address, full_states, actions[block], start, random,
                rewards[block], next_observations[block],
            )  # fmt: skip
        return (rewards[0], next_observations[0]) if observations.ndim == 1 else (rewards, next_observations)

    def copy_full_state(self) -> Floats:
        """Copy the vector that the kernels `reset` and `step` modify, to call them from your own Numba code.

        Returns
        -------
        ndarray
            The observation, then the hidden values. Those include the current parameters, and the default
            options of `reset`.
        """
        full_state = self._sync_simulator().full_state.copy()
        self.apply_options(full_state, {})
        return full_state

    def draw(self, observation: Floats) -> np.ndarray:
        """Subclass hook: render `observation` for `picture` and `render`.

        Parameters
        ----------
        observation : ndarray
            One observation, already validated.

        Returns
        -------
        ndarray
            An RGB image, (height, width, 3).
        """
        raise NotImplementedError(f"{type(self).__name__} does not define draw")

    def apply_options(self, full_states: Floats, options: dict[str, Any]) -> None:
        """Subclass hook: write the `options` of `reset` into the hidden values.

        Parameters
        ----------
        full_states : ndarray
            One full state, or a row for each copy in a vector environment.
        options : dict
            The options; an empty dict must restore the defaults.
        """

    def infer_states(self, observations: Floats, full_states: Floats) -> None:
        """Subclass hook for `lookahead`: set the hidden values that the observation determines.

        Parameters
        ----------
        observations : ndarray
            (n, d) observations.
        full_states : ndarray
            A copy of the current full state for each observation, modified in place.
        """
        full_states[:, : self._simulator.observation_size] = observations

    def _set_seed(self, seed: int) -> None:
        # The previous generator keeps its own state, so that it can be assigned again.
        self._simulator.random = np.empty(1, np.uint64)
        self._np_random, self._np_random_seed = make_env_generator(seed, self._simulator.random), seed

    def _set_state(self, state: Floats) -> None:
        self._simulator.full_state[self._state_slice] = state

    def _sync_simulator(self) -> Simulator:
        """Apply in-place writes to the `state` array, and return the simulator."""
        state_copy = self._state_copy
        if state_copy is not None and state_copy.tobytes() != self._simulator.full_state[self._state_slice].tobytes():
            self._state_copy = None  # Discard an invalid write, so that it raises only once.
            self._set_state(state_copy)
            self._state_copy = state_copy
        return self._simulator

    def _release_state_copy(self) -> Simulator:
        """Apply writes to the `state` array, detach it, and return the simulator, ready to be stepped."""
        if self._state_copy is not None:
            self._sync_simulator()
            self._state_copy = None
        return self._simulator

    def _get_observation(self) -> np.ndarray:
        return self._simulator.full_state[: self._simulator.observation_size].astype(self._observation_dtype)

    def _make_box(self, low: ArrayLike, high: ArrayLike) -> gym.spaces.Box:
        bounds = as_float_array("low", low), as_float_array("high", high)
        shape = next((bound.shape[:1] for bound in bounds if bound.ndim), (1,))
        low, high = (
            as_float_array(name, bound if bound.ndim else np.full(shape, bound), shape).astype(self._observation_dtype)
            for name, bound in zip(("low", "high"), bounds, strict=True)
        )
        if not (len(low) and np.all(low < high)):
            raise InputError(f"low and high must be non-empty with low < high, not {low} and {high}")
        return gym.spaces.Box(low, high, dtype=self._observation_dtype)


class _LimitedSpec(EnvSpec):
    """A spec whose `max_episode_steps` cannot exceed `step_limit`, even when a `TimeLimit` assigns it."""

    step_limit: int

    @classmethod
    def from_spec(cls, spec: EnvSpec, step_limit: int) -> EnvSpec:
        limited_spec = cls.__new__(cls)
        vars(limited_spec).update(vars(spec), step_limit=step_limit, max_episode_steps=step_limit)
        return limited_spec

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "max_episode_steps" and hasattr(self, "step_limit"):
            value = min(check_step_limit(value), self.step_limit)
        super().__setattr__(name, value)


def get_simulator(env: gym.Env) -> tuple[Simulator, int] | None:
    """Return the `Simulator` of `env` and its step limit, or None if bypassing `env` changes behaviour."""
    outer_env, limit = env, check_step_limit(None)
    while type(env) in (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker):
        if _is_patched(env):
            return None
        limit = min(limit, getattr(env, "_max_episode_steps", limit))
        env = env.env  # type: ignore[attr-defined]
    if not isinstance(env, CompiledEnv) or _is_patched(env):
        return None
    simulator = env._release_state_copy()
    if (
        (type(env).reset, type(env).step) != (CompiledEnv.reset, CompiledEnv.step)
        or outer_env.observation_space.shape != (simulator.observation_size,)
        or not simulator.spaces.has_action_space(outer_env.action_space)
    ):
        return None
    env.apply_options(simulator.full_state, {})
    return simulator, min(limit, simulator.step_limit)


def record_compiled_episode(env: Any, step_count: int) -> None:
    """Update `env` and the wrappers that the compiled loop bypassed, as a `reset` and `step_count` steps would."""
    attributes = {"_has_reset": True, "_elapsed_steps": step_count, "checked_step": True, "checked_data_reuse": True}
    while isinstance(env, gym.Wrapper):
        vars(env).update((name, value) for name, value in attributes.items() if name in vars(env))
        env = env.env
    env._simulator.steps_taken = step_count


def _is_patched(env: gym.Env) -> bool:
    return bool({"reset", "step"} & vars(env).keys())
