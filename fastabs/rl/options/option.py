"""Options: policies with an initiation set and a termination condition."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastabs._numba.addresses import CONDITION
from fastabs._utils.errors import InputError
from fastabs._utils.readonly import ReadOnlyAttributes, as_readonly
from fastabs._utils.subclassing import has_overrides
from fastabs._utils.validation import Floats, as_finite_array, check_integer, check_real
from fastabs.rl.core.user_functions import CompiledFunction
from fastabs.rl.features.abstraction import Abstraction
from fastabs.rl.options.kernels import evaluate_condition_batch


class Condition(ReadOnlyAttributes):
    """An option's initiation set or termination condition, as a Numba function.

    Call it on one state or a batch.

    Parameters
    ----------
    function : function (state, parameters)
        Returns a boolean or a probability. Conditions that differ only in `parameters` share one
        compilation.
    parameters : vector
        Passed to the function.
    variables : int, optional
        The required state dimension. Other states raise InputError.

    Examples
    --------
    >>> from fastabs import Condition
    >>> def beyond(state, parameters):
    ...     return state[0] > parameters[0]
    >>> Condition(beyond, [0.5])([[0.2], [0.7]])
    array([0., 1.])
    """

    def __init__(
        self, function: Callable[[Floats, Floats], float], parameters: ArrayLike = (), *, variables: int | None = None
    ) -> None:
        self._variables = None if variables is None else check_integer("variables", variables, 1)
        self._function = CompiledFunction("the condition", function, CONDITION)
        self._parameters = as_finite_array("parameters", parameters, (None,)).copy()

    @property
    def parameters(self) -> Floats:
        """The vector that is passed to the function."""
        return as_readonly(self._parameters)

    @property
    def variables(self) -> int | None:
        """The required state dimension, or None for any."""
        return self._variables

    @property
    def address(self) -> int:
        """The address of the compiled function in this process."""
        return self._function.address

    def __call__(self, states: ArrayLike) -> Floats:
        """Evaluate the condition on one state or a batch."""
        array = as_finite_array("states", states)
        rows = as_finite_array("states", np.atleast_2d(array), (None, None))
        self.check_dimension(rows.shape[1])
        values = np.empty(len(rows))
        evaluate_condition_batch(self._function.address, self._parameters, rows, values)
        return values[0] if array.ndim == 1 else values

    def check_dimension(self, variables: int) -> None:
        """Raise InputError if the condition requires another state dimension.

        Parameters
        ----------
        variables : int
            The dimension of a state.
        """
        if self._variables not in (None, variables):
            raise InputError(f"the condition needs states of {self._variables} variables, not {variables}")


@dataclass(frozen=True, eq=False)
class Option:
    """A temporally extended action: a policy with an initiation set and a termination condition.

    It also terminates when the environment's action mask excludes all of its actions.

    Parameters
    ----------
    name : str
        The name shown in reports.
    policy : agent or action
        An agent, which uses its abstraction and keeps learning while the option runs, or one fixed action.
        Options run compiled, so the agent must be built in, and must not override `act`, `update` or `end_episode`.
    initiation : Condition, optional
        The initiation set. By default, all states whose termination probability is below 1.
    termination : Condition, optional
        The termination probability in each state.
    max_steps : int, optional
        The step limit: by default 100, or 1 for a fixed action without `termination`.
    step_reward : float or None
        The pseudo-reward that its policy receives at each step. With None it receives the environment's.

    Examples
    --------
    >>> from fastabs import Option
    >>> Option("push right", 2, max_steps=10).step_limit
    10
    """

    name: str
    policy: Any
    _: KW_ONLY
    initiation: Condition | None = None
    termination: Condition | None = None
    max_steps: int | None = None
    step_reward: float | None = -1.0

    def __post_init__(self) -> None:
        is_builtin = hasattr(self.policy, "make_callback")
        if has_overrides(self.policy, "act", "update", "end_episode") if is_builtin else hasattr(self.policy, "act"):
            raise InputError(
                f"options run compiled, so they cannot call the act, update or end_episode that the policy's class, "
                f"{type(self.policy).__name__}, defines; pass a built-in agent, with update_rule= for a custom update"
            )
        if not is_builtin and np.ndim(self.policy) == 0:  # A vector is validated against the action space.
            check_integer("policy, unless it is an agent,", self.policy, -(2**62), 2**62)
        for name in ("initiation", "termination"):
            if not isinstance(getattr(self, name), Condition | None):
                raise InputError(f"{name} must be a Condition, not {getattr(self, name)!r}")
        if self.max_steps is not None:
            check_integer("max_steps", self.max_steps, 1, 2**62)
        if self.step_reward is not None:
            check_real("step_reward", self.step_reward)

    @property
    def abstraction(self) -> Abstraction | None:
        """The policy's abstraction, if it has one."""
        return getattr(self.policy, "abstraction", None)

    @property
    def step_limit(self) -> int:
        """The maximum number of steps that the option runs."""
        is_primitive = self.termination is None and not hasattr(self.policy, "make_callback")
        return self.max_steps or (1 if is_primitive else 100)
