"""Semi-Markov (SMDP) learning of a policy over options."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastabs._numba.addresses import StructBuffer
from fastabs._numba.random import RandomState, make_random_state
from fastabs._utils.errors import InputError
from fastabs._utils.seeds import Seed, make_generator
from fastabs._utils.validation import Floats, check_choice
from fastabs.rl.agents.base import BaseAgent
from fastabs.rl.agents.linear import LinearAgent
from fastabs.rl.agents.td import LEARNERS
from fastabs.rl.core.episode_kernels import step_constant_policy
from fastabs.rl.core.episodes import AgentCallback
from fastabs.rl.core.spaces import Spaces
from fastabs.rl.features.abstraction import Abstraction
from fastabs.rl.features.feature_map import Basis
from fastabs.rl.options import kernels
from fastabs.rl.options.option import Condition, Option


def _delegate_property(name: str) -> Any:
    """Return a property that delegates to the policy over options."""
    delegate = getattr(LinearAgent, name)
    setter = delegate.fset and (lambda agent, value: delegate.fset(agent._option_policy, value))
    return property(lambda agent: delegate.fget(agent._option_policy), setter, doc=delegate.__doc__)


class OptionAgent(BaseAgent):
    """Learns a policy over options, while the options' policies also keep learning.

    An option's k steps are one SMDP transition, discounted by γᵏ. `History.steps` counts primitive steps.

    Parameters
    ----------
    basis : Basis
        The features of a state. Each option has a row of weights for them.
    options : list of Option
        The available options.
    alpha : float or None
        The learning rate (step size). With None it is adaptive.
    gamma, lam, epsilon, traces, scale_alpha
        As for `SarsaLambda`.
    learner : "sarsa", "expected-sarsa" or "q"
        The update rule.
    abstraction : Abstraction, optional
        A state abstraction, applied before the basis.
    seed : int, numpy.random.Generator or None
        Seeds the option selection, the option terminations and the environment's resets.

    Examples
    --------
    >>> from fastabs import FourierBasis, Option, OptionAgent
    >>> from fastabs.envs import MountainCar
    >>> env = MountainCar()
    >>> pushes = [Option("left", 0, max_steps=20), Option("right", 2, max_steps=20)]
    >>> agent = OptionAgent(FourierBasis.from_space(env.observation_space, 3), pushes, seed=0)
    >>> bool(agent.learn(env, episodes=100).terminated.any())
    True
    """

    alpha = _delegate_property("alpha")
    gamma = _delegate_property("gamma")
    lam = _delegate_property("lam")
    epsilon = _delegate_property("epsilon")
    weights = _delegate_property("weights")
    basis = _delegate_property("basis")
    abstraction = _delegate_property("abstraction")

    def __init__(
        self,
        basis: Basis,
        options: Sequence[Option],
        *,
        alpha: float | None = 0.001,
        gamma: float | None = None,
        lam: float = 0.9,
        epsilon: float = 0.05,
        traces: str | None = None,
        scale_alpha: bool = True,
        learner: str = "sarsa",
        abstraction: Abstraction | None = None,
        seed: Seed = None,
    ) -> None:
        self._options = tuple(options)
        if not self._options or not all(isinstance(option, Option) for option in self._options):
            raise InputError(f"options must be one or more Options, not {options!r}")
        if isinstance(abstraction, Abstraction) and abstraction.actions is not None:
            raise InputError(
                f"abstraction {abstraction.name!r} must have actions=None, not {abstraction.actions}; "
                "to restrict the agent, pass fewer options"
            )
        rng = make_generator(seed)
        self._random = make_random_state(rng)
        self._option_policy = LEARNERS[check_choice("learner", learner, LEARNERS)](
            basis, len(self._options), alpha=alpha, gamma=gamma, lam=lam, epsilon=epsilon,
            traces=traces, scale_alpha=scale_alpha, abstraction=abstraction, seed=rng,
        )  # fmt: skip

    @property
    def options(self) -> tuple[Option, ...]:
        """The available options."""
        return self._options

    def q_values(self, state: Any) -> Floats:
        """Compute the value of each option, regardless of its initiation set.

        Parameters
        ----------
        state : observation, or array of shape (n, d)
            One state or a batch.

        Returns
        -------
        ndarray of shape (len(options),) or (n, len(options))
        """
        return self._option_policy.q_values(state)

    def make_callback(
        self, spaces: Spaces, random: RandomState | None = None, *, greedy: bool = False
    ) -> AgentCallback:
        option_spaces = Spaces(spaces.n_variables, len(self._options))
        option_policy = self._option_policy.make_callback(option_spaces, random, greedy=greedy)
        policies = [_make_option_callback(option, spaces, random, greedy) for option in self._options]
        if any(actor.in_python for actor in (option_policy, *policies)):
            raise InputError("options run compiled, so each abstraction's project must be indices, a matrix or Angles")
        for option, actor in zip(self._options, policies, strict=True):
            if actor.emits_vector or actor.on_episode_end:  # The options' kernel supports neither.
                raise InputError(
                    f"the policy of {option.name!r} must be a value-based agent such as SarsaLambda, "
                    f"not {option.policy!r}"
                )
        parameters: list[float] = []

        def pack_condition(condition: Condition | None) -> tuple[int, int, int]:
            if condition is None:
                return kernels.NO_CONDITION, 0, 0
            condition.check_dimension(spaces.n_variables)
            parameters.extend(condition.parameters)
            return condition.address, len(parameters) - len(condition.parameters), len(parameters)

        table = [
            (
                actor.address,
                actor.handle,
                option.step_limit,
                *pack_condition(option.initiation),
                *pack_condition(option.termination),
            )
            for option, actor in zip(self._options, policies, strict=True)
        ]
        hierarchy = kernels.Hierarchy(
            options=np.array(table, np.int64),
            parameters=np.array(parameters, float),
            step_rewards=np.array([option.step_reward for option in self.options], float),
            random=self._random if random is None else random,
            option_state=np.zeros(kernels.DISCOUNT + 1),
            option_actions=np.array([_get_option_actions(option, spaces) for option in self._options], float),
            action_mask=spaces.action_mask,
            step_address=option_policy.address,
            handle=option_policy.handle,
            option_mask=option_spaces.action_mask,
            scalars=option_policy.keepalive.value.scalars,
        )

        def check_state(state: Floats) -> None:
            option_policy.check_observation(state)
            policies[int(hierarchy.option_state[kernels.OPTION])].check_observation(state)

        def end_episodes() -> None:
            for actor in (option_policy, *policies):
                actor.on_exit()

        buffer = StructBuffer(hierarchy, keeps=(option_policy, policies))
        return AgentCallback(
            kernels.agent_step, buffer.address, check_observation=check_state, on_exit=end_episodes, keepalive=buffer
        )

    def __repr__(self) -> str:
        return f"<OptionAgent of {len(self.options)} options × {self._option_policy.basis.size} features>"


def _make_option_callback(option: Option, spaces: Spaces, random: RandomState | None, greedy: bool) -> AgentCallback:
    if isinstance(option.policy, BaseAgent):
        return option.policy.make_callback(spaces, random, greedy=greedy)
    if hasattr(option.policy, "make_callback"):
        return option.policy.make_callback(spaces, random)
    return AgentCallback(step_constant_policy, spaces.check_action(option.policy, f"the action of {option.name!r}"))


def _get_option_actions(option: Option, spaces: Spaces) -> np.ndarray:
    """Return a boolean mask of the environment's actions that the option can take."""
    all_actions = spaces.first_action + np.arange(spaces.n_actions)
    if not hasattr(option.policy, "make_callback"):
        return all_actions == spaces.check_action(option.policy, f"the action of {option.name!r}")
    return np.isin(all_actions, (option.abstraction and option.abstraction.actions) or all_actions)
