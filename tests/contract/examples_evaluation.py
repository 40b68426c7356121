from dataclasses import astuple

from fastabs import LGA, compare_policies, evaluate, evaluate_rolling
from tests.contract.example import Example
from tests.recommender.simulations import simulate_log


def make_comparison():
    return compare_policies({"first": 10, "second": 20}, simulate_log(300).log)


EXAMPLES = [
    Example(lambda: evaluate(10, simulate_log(300).log), astuple),
    Example(make_comparison, lambda reports: [*map(astuple, reports.values())]),
    Example(lambda: make_comparison().difference("first", "second"), astuple),
    Example(
        lambda: evaluate_rolling(LGA(2), simulate_log(300, features=3).log, 100),
        lambda result: (astuple(result.report), result.refits, result.model.outcomes),
    ),
]
