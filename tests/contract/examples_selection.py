from fastabs import AbstractionSelector, DiscoveringAgent, discover_abstraction, rollouts
from fastabs.envs import CartPole, Playroom
from tests.contract.example import Example

ENV = Playroom(("hand", "ball"))
TRAJECTORIES = rollouts(ENV, 12, policy=ENV.optimal_policy, seed=0)


def make_selector():
    selector = AbstractionSelector(Playroom.abstractions()[-3:])
    for trajectory in TRAJECTORIES:
        selector.add_trajectory(trajectory.states, trajectory.rewards)
    return selector


def use_selection(selection):
    return (
        selection.scores,
        selection.probabilities,
        selection.best(TRAJECTORIES[0].states),
        selection.fit(TRAJECTORIES[0].states),
    )


def use_discovery(discovery):
    return discovery.inclusion, discovery.best(TRAJECTORIES[0].states), discovery.fit(TRAJECTORIES[0].states)


def make_trained_agent():
    agent = DiscoveringAgent(seed=0)
    agent.learn(CartPole(), steps=1300)
    return agent


EXAMPLES = [
    Example(lambda: discover_abstraction(TRAJECTORIES), use_discovery),
    Example(make_trained_agent, lambda agent: (agent.learn(CartPole(), steps=5).steps, agent.learner.weights)),
    Example(make_selector, lambda selector: use_selection(selector.select())),
    Example(lambda: make_selector().select(), use_selection),
]
