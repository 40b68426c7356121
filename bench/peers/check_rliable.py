"""Compare `aggregate_suite` with rliable, which may be installed in another environment.

Usage: python bench/peers/check_rliable.py [PYTHON_WITH_RLIABLE]
"""

import json
import subprocess
import sys

import numpy as np

RESAMPLES, THRESHOLD = 2000, 0.7
SCORES = dict(zip("ab", np.random.default_rng(0).gamma(2, [[[0.3]], [[0.4]]], (2, 10, 5)).round(2), strict=True))


def compute_with_rliable():
    from rliable import library, metrics

    functions = {
        "iqm": metrics.aggregate_iqm,
        "median": metrics.aggregate_median,
        "mean": metrics.aggregate_mean,
        "optimality_gap": metrics.aggregate_optimality_gap,
    }
    scores, pair = {"a": SCORES["a"]}, {"a": (SCORES["a"], SCORES["b"])}
    results = {name: library.get_interval_estimates(scores, f, reps=RESAMPLES) for name, f in functions.items()}
    results["fraction"] = library.create_performance_profile(scores, np.array([THRESHOLD]), reps=RESAMPLES)
    results["probability"] = library.get_interval_estimates(pair, metrics.probability_of_improvement, reps=RESAMPLES)
    return {name: np.append(point["a"], interval["a"]).tolist() for name, (point, interval) in results.items()}


def compare_results(python):
    from fastabs import aggregate_suite

    rows = [
        {"env": env, "name": name, "seed": seed, "episode": 1, "return": value, "diverged": False}
        for name, matrix in SCORES.items()
        for (seed, env), value in np.ndenumerate(matrix)
    ]
    result = aggregate_suite(rows, normalize=False, thresholds=[THRESHOLD], resamples=RESAMPLES)
    row = result.metrics[0] | result.profiles[0] | result.improvements[0]
    for name, expected in json.loads(subprocess.check_output([python, __file__, "--rliable"])).items():
        actual = [row[name], row[f"{name}_low"], row[f"{name}_high"]]
        print(f"{name:15} fastabs {np.round(actual, 3)}  rliable {np.round(expected, 3)}", end="  ")
        print(f"difference of estimates {abs(actual[0] - expected[0]):.0e}")


if __name__ == "__main__":
    if sys.argv[1:] == ["--rliable"]:
        print(json.dumps(compute_with_rliable()))
    else:
        compare_results(sys.argv[1] if sys.argv[1:] else sys.executable)
