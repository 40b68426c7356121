"""LinUCB on goals against LinUCB on all features, tuned in hindsight: `python -m bench.goals_in_replay`.

The goals are fitted on one synthetic day. The policies have a cold start two days later, when nearly every
article is new.
"""

from itertools import product

import numpy as np

from fastabs import LGA, UCB, EpsilonGreedy, LinUCB, SyntheticClicks, Thompson, replay

SEEDS = range(10, 18)  # None of them was used to set the defaults.
# The best α grows with the square root of the ridge, so the grid follows that curve.
GRID = [(round(width * ridge**0.5, 2), ridge) for width, ridge in product((0.035, 0.05, 0.07), (25, 75, 225))]


def measure_nctrs(seed):
    world = SyntheticClicks(days=3, seed=seed)
    model = LGA().fit(world.log(0))
    policies = {f"LinUCB({alpha}, {ridge})": LinUCB(alpha, ridge) for alpha, ridge in [(0.2, 1), *GRID]} | {
        "UCB()": UCB(),
        "EpsilonGreedy()": EpsilonGreedy(),
        "Thompson()": Thompson(),
        "LinUCB()": LinUCB(),
        "EpsilonGreedy(goals)": EpsilonGreedy(goals=model),
        "Thompson(goals)": Thompson(model),
        "LinUCB(goals)": LinUCB(goals=model),
    }
    reports = replay(policies, world.log(2), seed=0, workers=1).reports
    return {name: report.nctr for name, report in reports.items()}


if __name__ == "__main__":
    results = [measure_nctrs(seed) for seed in SEEDS]
    table = {name: np.array([result[name] for result in results]) for name in results[0]}
    tuned = max((f"LinUCB({alpha}, {ridge})" for alpha, ridge in GRID), key=lambda name: table[name].mean())
    print(f"policy | mean nCTR | over {tuned}: mean (min to max)")
    for name, nctrs in table.items():
        gains = nctrs / table[tuned] - 1
        print(f"{name} | {nctrs.mean():.2f} | {gains.mean():+.0%} ({gains.min():+.0%} to {gains.max():+.0%})")
