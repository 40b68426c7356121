import gymnasium as gym
import numpy as np
import pytest

from fastabs import (
    ARS,
    Abstraction,
    Condition,
    FourierBasis,
    InputError,
    Option,
    OptionAgent,
    OptionDiscovery,
    SarsaLambda,
    rollouts,
)
from fastabs.envs import MountainCar, Playroom
from tests.naive import rl as naive

LOW, HIGH = [-1.2, -0.07], [0.6, 0.07]
BASIS = FourierBasis(LOW, HIGH, 2, out_of_bounds="clip")


def exceeds_threshold(state, parameters):
    """Return the probability parameters[2] if parameters[0] × position exceeds parameters[1], else 0."""
    return parameters[2] if parameters[0] * state[0] > parameters[1] else 0.0


def compute_features(state):
    return naive.compute_fourier_features(np.clip(state.astype(float), LOW, HIGH), LOW, HIGH, 2)


@pytest.mark.parametrize("gamma", [1.0, 0.9])
def test_option_agent_matches_reference(gamma):
    left, right, stochastic = (Condition(exceeds_threshold, p) for p in ([-1, 0.55, 1], [1, -0.45, 1], [1, -0.5, 0.3]))
    settings = {"gamma": gamma, "epsilon": 0.2}
    policy = SarsaLambda(BASIS, 3, alpha=0.001, scale_alpha=False, seed=5, **settings)
    options = [
        Option("learned", policy, termination=left, max_steps=15),
        Option("push", 2, initiation=right, termination=stochastic),
        Option("one step", 0),
    ]
    agent = OptionAgent(BASIS, options, scale_alpha=False, seed=7, **settings)

    rng = np.random.default_rng(7)
    random = naive.SplitMix.from_seed(rng)
    option_policy, reference_policy = (
        naive.Sarsa(compute_features, 9, range(3), 0.001, seed, **settings) for seed in (rng, 5)
    )
    reference_options = [
        (reference_policy, lambda state: left(state) < 1, left, 15),
        (2, right, stochastic, 100),
        (0, lambda state: True, lambda state: 0, 1),
    ]
    env = MountainCar(max_episode_steps=150)
    assert agent.learn(env, 6).steps.tolist() == naive.learn_over_options(
        env, 6, option_policy, reference_options, random
    )
    assert np.abs(agent.weights).max(axis=1).all()
    np.testing.assert_allclose(agent.weights, option_policy.weights, atol=1e-10)
    np.testing.assert_allclose(policy.weights, reference_policy.weights, atol=1e-10)


def train_with_options(*options):
    return OptionAgent(BASIS, options).learn(MountainCar(), 1)


def make_python_projection_agent():
    abstraction = Abstraction("mine", lambda states: states, LOW, HIGH)
    return SarsaLambda(BASIS, 3, abstraction=abstraction)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: train_with_options(), "one or more Options"),
        (lambda: train_with_options(Option("far", 3)), "the action of 'far'"),
        (
            lambda: train_with_options(Option("a", 0, initiation=Condition(exceeds_threshold, [1, 9, 1]))),
            "no option may start",
        ),
        (
            lambda: train_with_options(Option("a", 0, termination=Condition(exceeds_threshold, [1, -9, 2]))),
            "from 0 to 1",
        ),
        (lambda: train_with_options(Option("a", make_python_projection_agent())), "run compiled"),
        (lambda: train_with_options(Option("a", ARS.for_env(MountainCar()))), "value-based agent"),
        (lambda: train_with_options(Option("a", [0, 1])), "the action of 'a'"),
        (lambda: Option("a", 0, termination=exceeds_threshold), "must be a Condition"),
    ],
)
def test_options_reject_invalid_input(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()


@pytest.mark.parametrize("condition", [Playroom.subgoals()["hand-ball"], Playroom.interaction().initiation])
def test_playroom_conditions_reject_wrong_dimension(condition):
    with pytest.raises(InputError, match="18 variables, not 2"):
        condition([0.0, 0.0])
    with pytest.raises(InputError, match="18 variables, not 2"):
        train_with_options(Option("a", 0, initiation=condition))


def test_discovery_creates_option_for_each_reached_subgoal():
    subgoals = {name: Playroom.subgoals()[name] for name in ("eye-red", "hand-ball")}
    discovery, env = OptionDiscovery(subgoals, Playroom.abstractions()), Playroom(("hand", "ball"))
    for episode in rollouts(env, 25, policy=env.optimal_policy, seed=0):
        discovery.add_episode(episode)
    (option,) = discovery.options(13, lookahead=env.lookahead, seed=0)
    assert not discovery.complete
    assert option.name == option.abstraction.name == "hand-ball"
    assert np.median([len(episode) for episode in rollouts(env, 30, policy=option.policy, seed=1)]) < 30


@pytest.mark.parametrize("method", ["act", "update", "end_episode"])
def test_option_rejects_policy_with_overrides(method):
    subclass = type("Custom", (SarsaLambda,), {method: lambda self: None})
    with pytest.raises(InputError, match="Custom, defines"):
        Option("a", subclass(BASIS, 3))


def test_option_rejects_protocol_agent():
    with pytest.raises(InputError, match="Custom, defines"):
        Option("a", type("Custom", (), {"act": lambda self, state: 0})())


def test_option_trains_subclass_without_overrides():
    policy = type("Custom", (SarsaLambda,), {})(BASIS, 3, alpha=0.01)
    train_with_options(Option("a", policy))
    assert policy.weights.any()


def test_option_takes_fixed_multidiscrete_action():
    action_space = gym.spaces.MultiDiscrete([2, 2], start=[0, -1])
    env = gym.wrappers.TransformAction(MountainCar(), lambda action: int(action[0]), action_space)
    (trajectory,) = rollouts(env, steps=3, policy=OptionAgent(BASIS, [Option("a", [1, -1])]))
    assert trajectory.actions.tolist() == [[1, -1]] * 3
