from dataclasses import astuple

from fastabs import UCB, EpsilonGreedy, LinUCB, Thompson, replay
from tests.contract.example import Example
from tests.recommender.simulations import simulate_log

LOG = simulate_log(200, features=3).log


def make_trained_example(bandit):
    return Example(lambda: replay(bandit, LOG).policy, lambda policy: astuple(replay(policy, LOG).report))


EXAMPLES = [
    *map(make_trained_example, [LinUCB(), LinUCB(0.5, 2.0), UCB(), Thompson(seed=0), EpsilonGreedy(seed=0)]),
    Example(lambda: replay(UCB(), LOG), str),
    Example(lambda: replay(UCB(), LOG).curves["UCB"], astuple),
]
