"""Sarsa(λ), Expected Sarsa(λ) and Q(λ), which differ only in their bootstrap target."""

from fastabs.rl.agents.kernels.learner import EXPECTED, GREEDY, NEXT_ACTION
from fastabs.rl.agents.linear import LinearAgent

_PARAMETERS = """
    Without `alpha` the agent needs no tuning: it has an adaptive learning rate and an optimistic initial value, and
    explores by itself, whatever the unit of the rewards. With `alpha` it is the textbook algorithm. An agent is not
    thread-safe.

    Parameters
    ----------
    basis : FourierBasis, RandomTilings, TileCoding or another basis
        The features for linear function approximation. Each action has a row of weights.
    n_actions : int, gymnasium.spaces.Discrete or gymnasium.spaces.MultiDiscrete
        The number of actions in the environment, even if `abstraction` allows only a subset. Each combination of a
        `MultiDiscrete` space is one action.
    alpha : float, optional
        The learning rate (step size). By default it is normalised by the features, and decays with experience.
    gamma : float, optional
        The discount factor, from 0 to 1. By default it is inferred from the rewards and terminations, or 1
        if `alpha` is set.
    lam : float, optional
        λ, the eligibility trace decay rate, from 0 to 1. With 0 the update is one-step TD. By default it depends on
        the type of the basis, or is 0.9 if `alpha` is set.
    epsilon : float, optional
        The probability of a random action. By default 0, and an agent without `alpha` then explores by εz-greedy, or by
        upper confidence bounds on a table. With 0, Sarsa, Expected Sarsa and Q(λ)
        make the same updates.
    traces : "accumulating", "replacing", "clearing" or "dutch", optional
        The eligibility trace type. "dutch" is the true online algorithm. "replacing" requires a sparse basis,
        as does "clearing", which also zeroes the other actions' traces for the state. By default "dutch", or
        "accumulating" if `alpha` is set.
    true_online : bool, optional
        True is equivalent to `traces="dutch"`, and False to "accumulating".
    scale_alpha : bool
        Use smaller learning rates for Fourier terms of higher frequency: α / ‖c‖ if `alpha` is set.
    update_rule : Numba function (step, reward, discount, next_action), optional
        Your own update, which replaces the built-in one inside the compiled loop. See docs/update-rules.md.
    abstraction : Abstraction, optional
        A state abstraction, applied before the basis. Actions keep the environment's ids.
    seed : int, numpy.random.Generator or None
        Seeds the action selection and the environment's resets.

    Examples
    --------
    >>> from fastabs import {name}
    >>> from fastabs.envs import MountainCar
    >>> env = MountainCar()
    >>> agent = {name}.for_env(env, seed=0)
    >>> bool(agent.learn(env, episodes=200).returns[-20:].mean() > -180)
    True
    """


class SarsaLambda(LinearAgent):
    __doc__ = "Sarsa(λ): on-policy temporal-difference control, bootstrapped from the next action.\n"
    __doc__ += _PARAMETERS.format(name="SarsaLambda")
    _target = NEXT_ACTION


class ExpectedSarsa(LinearAgent):
    __doc__ = "Expected Sarsa(λ): Sarsa(λ) with the expectation over the next action as its target.\n"
    __doc__ += _PARAMETERS.format(name="ExpectedSarsa")
    _target = EXPECTED


class QLambda(LinearAgent):
    __doc__ = "Watkins's Q(λ): off-policy Q-learning that clears its traces after a non-greedy action.\n"
    __doc__ += _PARAMETERS.format(name="QLambda")
    _target = GREEDY


LEARNERS: dict[str, type[LinearAgent]] = {"sarsa": SarsaLambda, "expected-sarsa": ExpectedSarsa, "q": QLambda}
