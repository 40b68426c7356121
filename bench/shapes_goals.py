"""True nCTR of every method on synthetic days of several shapes: `python -m bench.shapes_goals [SHAPE]`."""

import sys

import numpy as np

from fastabs.clicklog.synthetic.days import SyntheticClicks
from fastabs.recommender.serving import Server
from fastabs.recommender.solvers.paper.baselines import DEFAULT, METHODS, PAPER, fit_baselines

DAY_COUNT = 8
COMPONENT_COUNTS = [1, 2, 3, 5, 8, 16]
SHAPES = {
    "r6b": {},
    "short": {"events": 300_000},
    "narrow": {"events": 800_000, "features": 32, "articles": 20, "pool_size": 15, "rank": 3},
    "wide": {"events": 1_600_000, "features": 64, "articles": 100, "pool_size": 85, "rank": 12},
    "r6a": {"events": 1_500_000, "format": "r6a"},
}


def compute_true_nctrs(day, counts):
    """Fit on the first 70%, and evaluate on a sample of the rest with the true click probabilities."""
    train, test = day.log().split(0.7)
    test = test[:: len(test) // 20_000 + 1]
    probabilities, baselines = day.click_probabilities(test), fit_baselines(train, counts)
    best_choices = day.best_choices(test)

    def sum_expected_clicks(choices):
        return probabilities[np.arange(len(test)), np.searchsorted(test.action_ids, choices)].sum()

    uniform_clicks = sum_expected_clicks(best_choices) / day.true_nctr(test, best_choices)
    result = {
        method: [
            sum_expected_clicks(Server(baselines.policies[method, n]).choose(test)) / uniform_clicks for n in counts
        ]
        for method in METHODS
    }
    result["best single action"] = [sum_expected_clicks(Server(baselines.best_single).choose(test)) / uniform_clicks]
    return result | {"best possible": [sum_expected_clicks(best_choices) / uniform_clicks]}


if __name__ == "__main__":
    for name in sys.argv[1:] or SHAPES:
        days = [
            compute_true_nctrs(SyntheticClicks(seed=seed, **SHAPES[name]), COMPONENT_COUNTS)
            for seed in range(DAY_COUNT)
        ]
        print(f"\n| {name}, mean of {DAY_COUNT} days |", " | ".join(map(str, COMPONENT_COUNTS)), "|")
        rows = {method: np.mean([day[method] for day in days], axis=0) for method in days[0]}
        rows["least lead over the paper's"] = np.min([np.subtract(d[DEFAULT], d[PAPER]) for d in days], axis=0)
        for method, row in rows.items():
            print(f"| {method} |", " | ".join(f"{value:.2f}" for value in row), "|", flush=True)
