import numpy as np

from fastabs import (
    Abstraction,
    Angles,
    Condition,
    FourierBasis,
    HashedTable,
    Option,
    OptionAgent,
    OptionDiscovery,
    RandomTilings,
    SwitchedBasis,
    ValueFunction,
    rollouts,
)
from fastabs.envs import MountainCar, Playroom
from fastabs.rl.agents.td import ExpectedSarsa, QLambda, SarsaLambda
from fastabs.rl.features.custom_basis import CustomBasis
from fastabs.rl.features.local_bases import RadialBasis, TableBasis, TileCoding
from tests.contract.example import Example

LOW, HIGH = [-1.2, -0.07], [0.6, 0.07]
STATES = np.array([[-0.5, 0.0], [0.3, 0.05]])


def make_car():
    return MountainCar(max_episode_steps=30)


def make_abstraction():
    return Abstraction("both", [0, 1], LOW, HIGH)


def write_monomials(x, out):
    out[0], out[1] = 1.0, x[0] * x[1]


def exceeds_threshold(state, parameters):
    return state[0] > parameters[0]


def train_agent(agent):
    return agent.learn(make_car(), 2).returns, agent.q_values(STATES)


def make_option():
    return Option("push", 2, termination=Condition(exceeds_threshold, [-0.4], variables=2), max_steps=5)


def make_option_agent(*options):
    return OptionAgent(FourierBasis(LOW, HIGH, 2), [Option("back", 0), *options], epsilon=0.5, seed=0)


def make_discovery():
    return OptionDiscovery({"reach": Playroom.subgoals()["hand-ball"]}, Playroom.abstractions()[-2:])


def discover_options(discovery):
    env = Playroom(("hand", "ball"))
    for episode in rollouts(env, 25, policy=env.optimal_policy, seed=0):
        discovery.add_episode(episode)
    return [option.policy.weights for option in discovery.options(13, order=1)]


def make_agent_factory(agent_class, basis, **settings):
    return lambda: agent_class(basis(LOW, HIGH, 2), 3, epsilon=0.5, abstraction=make_abstraction(), seed=0, **settings)


EXAMPLES = [
    Example(lambda: FourierBasis(LOW, HIGH, 2).fit(STATES), lambda basis: basis(STATES)),
    Example(lambda: SwitchedBasis(FourierBasis(0, 1, 2), 2), lambda basis: basis([0.3, 1])),
    Example(lambda: TileCoding(LOW, HIGH), lambda basis: basis(STATES)),
    Example(lambda: RandomTilings(LOW, HIGH, 8), lambda basis: basis.active(STATES)),
    Example(lambda: HashedTable(LOW, HIGH, 64), lambda basis: basis.active(STATES)),
    Example(lambda: RadialBasis(LOW, HIGH), lambda basis: basis(STATES)),
    Example(lambda: TableBasis([0, 1], [2, 3]), lambda basis: basis([1, 2])),
    Example(lambda: CustomBasis(write_monomials, LOW, HIGH, 2), lambda basis: basis(STATES)),
    Example(make_abstraction, lambda abstraction: abstraction(STATES)),
    Example(lambda: Angles([(0, 1)], [1]), lambda angles: Abstraction("a", angles, -4, 4)(STATES)),
    Example(
        lambda: ValueFunction(make_abstraction(), make_abstraction().basis(1), np.ones(4), STATES),
        lambda value: value(STATES),
    ),
    Example(make_agent_factory(SarsaLambda, FourierBasis), train_agent, {"alpha": 0.01}),
    Example(make_agent_factory(SarsaLambda, FourierBasis, alpha=0.01), train_agent),
    Example(make_agent_factory(ExpectedSarsa, TileCoding, alpha=0.1, traces="replacing"), train_agent),
    Example(make_agent_factory(QLambda, RadialBasis), train_agent, {"alpha": 0.01}),
    Example(lambda: make_agent_factory(SarsaLambda, FourierBasis)().learn(make_car(), 2), vars),
    Example(lambda: rollouts(make_car(), seed=0)[0], vars),
    Example(lambda: Condition(exceeds_threshold, [0.0], variables=2), lambda condition: condition(STATES)),
    Example(make_option, lambda option: train_agent(make_option_agent(option))),
    Example(lambda: make_option_agent(make_option()), train_agent),
    Example(make_discovery, discover_options),
]
