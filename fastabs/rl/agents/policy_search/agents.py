"""The public policy-search agents."""

from fastabs.rl.agents.policy_search.base import PolicySearchAgent
from fastabs.rl.agents.policy_search.optimizers import NaturalGradient, RandomSearch

_PARAMETERS = """Parameters
----------
n_variables : int
    The number of variables in an observation.
action_space : gymnasium.Space
    A `Box`, `MultiDiscrete`, `MultiBinary` or `Discrete` space.
horizon : int
    The step limit of a training episode. `for_env` takes the environment's time limit, if it has one.
validation_interval : int
    The minimum number of training steps between validations. The agent acts with the best validated policy.
abstraction : Abstraction, optional
    A state abstraction, whose variables the policy takes.
seed : int, numpy.random.Generator or None
    Seeds the exploration and the environment's resets."""


def _document_parameters[Class: type](cls: Class) -> Class:
    cls.__doc__ = cls.__doc__ and cls.__doc__.replace("{parameters}", _PARAMETERS)
    return cls


@_document_parameters
class ARS(PolicySearchAgent):
    """Augmented random search (Mania, Guy and Recht, 2018), with a linear policy of the standardised state.

    It compares the undiscounted returns of perturbed policies, so it suits long horizons and sparse rewards.

    {parameters}
    **settings
        `directions` (4) is the number of perturbations in an iteration, each run with both signs, and
        `top_directions` (half of them) the number that are used. `parameter_noise` (0.5) is their initial effect
        on an action, as a fraction of half of its range, and `step_size` (0.7) the step relative to them.
        `survival_bonus` is subtracted from each reward. By default it is estimated from random steps.

    Examples
    --------
    >>> from fastabs import ARS
    >>> from fastabs.envs import ContinuousMountainCar
    >>> env = ContinuousMountainCar()
    >>> agent = ARS.for_env(env, seed=0)
    >>> history = agent.learn(env, steps=100_000)
    >>> bool(agent.evaluate(env, seed=0).returns.mean() > 90)
    True
    """

    _optimizer_classes = (RandomSearch,)


@_document_parameters
class NaturalPolicyGradient(PolicySearchAgent):
    """The natural policy gradient (Rajeswaran et al., 2017), with a Gaussian policy on random Fourier features.

    It assigns credit to each step with a critic, so it suits dense rewards and nonlinear policies.

    {parameters}
    **settings
        `batch_steps` (1000) is the minimum number of steps in an update, and `kl` (0.02) its mean KL divergence.
        `gamma` (0.99) and `lam` (0.92) are those of generalised advantage estimation. `action_noise` is the
        initial standard deviation of an action, as a fraction of half of its range: by default 0.6 for one
        component, falling to 0.4 for three or more. `damping` (0.007) is the ridge of the Fisher matrix for each
        pair of a state variable and an action component. `policy_features` (128) and `critic_features` (256) are
        the numbers of random features, and 0 gives a linear model.

    Examples
    --------
    >>> from fastabs import NaturalPolicyGradient
    >>> from fastabs.envs import ContinuousPendulum
    >>> env = ContinuousPendulum()
    >>> agent = NaturalPolicyGradient.for_env(env, seed=0)
    >>> history = agent.learn(env, steps=10_000)
    >>> agent.act([1.0, 0.0, 0.0]).shape
    (1,)
    """

    _optimizer_classes = (NaturalGradient,)


@_document_parameters
class PolicySearchRace(PolicySearchAgent):
    """A race between `NaturalPolicyGradient` and `ARS`, which `make_agent` returns for continuous actions.

    They take turns until each has had 48,000 steps. Then the one with the better validation returns gets the
    steps, except that the other keeps a fifth of the total.

    {parameters}
    **settings
        The settings of `ARS` and of `NaturalPolicyGradient`.

    Examples
    --------
    >>> from fastabs import PolicySearchRace
    >>> from fastabs.envs import ContinuousPendulum
    >>> agent = PolicySearchRace.for_env(ContinuousPendulum(), seed=0)
    >>> agent.learn(ContinuousPendulum(), steps=2000)
    <History of 10 episodes and 2,000 steps>
    """

    _optimizer_classes = (NaturalGradient, RandomSearch)
