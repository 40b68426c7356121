from functools import partial

from fastabs.envs import ContinuousPendulum
from fastabs.rl.agents.policy_search.agents import ARS, NaturalPolicyGradient, PolicySearchRace
from tests.contract.example import Example


def train_agent(agent):
    return agent.learn(ContinuousPendulum(), 6).returns, agent.act([1.0, 0.0, 0.5])


EXAMPLES = [
    Example(partial(agent_class.for_env, ContinuousPendulum(), seed=0), train_agent)
    for agent_class in (ARS, NaturalPolicyGradient, PolicySearchRace)
]
