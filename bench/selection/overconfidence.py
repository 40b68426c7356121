"""Libraries on which a criterion is prone to confident errors: `python -m bench.selection.overconfidence`."""

import argparse
from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy as np

from bench.selection import control
from fastabs import Abstraction, AbstractionSelector, rollouts
from fastabs.envs import MountainCar, Playroom


def make_subset_library(names):
    subsets = (subset for size in range(len(names)) for subset in combinations(range(len(names)), size + 1))
    return [Abstraction("+".join(names[i] for i in subset), subset, -1000, 1000) for subset in subsets]


def append_column(trajectory, column, **changes):
    states = np.column_stack([np.vstack([trajectory.states, trajectory.final_state]), column])
    return replace(trajectory, states=states[:-1], final_state=states[-1], **changes)


def make_clock_case(rng):
    trajectories = rollouts(MountainCar(), 100, policy=lambda state: 2 * int(state[1] > 0), seed=rng)
    return make_subset_library(["x", "v", "time"]), [
        append_column(trajectory, range(len(trajectory) + 1)) for trajectory in trajectories
    ]


def make_lunar_lander_case(rng):
    names = ["x", "y", "vx", "vy", "angle", "spin", "left", "right"]
    return make_subset_library(names), control.sample_trajectories(
        control.collect_lunar_lander_trajectories(), 200, rng
    )


def make_random_termination_case(rng):
    library = [Abstraction(str(pair), pair, 0, 1) for pair in combinations(range(18), 2)]
    walks = [rollouts(Playroom(), steps=int(rng.geometric(1 / 300)), seed=rng)[0] for _ in range(12)]
    return library, [replace(trajectory, terminated=True) for trajectory in walks]


def make_battery_case(rng):
    trajectories = control.sample_trajectories(
        control.collect_random_trajectories(control.DEVELOPMENT["Pendulum"]), 20, rng
    )
    augmented = [
        append_column(trajectory, 1 - np.cumsum(np.append(0, np.abs(trajectory.actions))) / 400, terminated=True)
        for trajectory in trajectories
    ]
    return make_subset_library(["cos", "sin", "speed", "battery"]), augmented


CASES = {
    "clock": make_clock_case,
    "random_termination": make_random_termination_case,
    "battery": make_battery_case,
    control.LUNAR_LANDER: make_lunar_lander_case,
}


def main():
    parser = argparse.ArgumentParser(description="The default criterion's selections on misleading libraries.")
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--runs", type=int, default=10)
    arguments = parser.parse_args()
    for name, make_case in control.filter_runnable_cases({name: CASES[name] for name in arguments.cases}).items():
        for input_format in ("trajectories", "arrays"):
            choices = Counter()
            for run in range(arguments.runs):
                library, trajectories = make_case(np.random.default_rng(run))
                selector = AbstractionSelector(library)
                for trajectory in trajectories:
                    selector.add_trajectory(
                        *(
                            (trajectory.states, trajectory.rewards, trajectory.terminated)
                            if input_format == "arrays"
                            else (trajectory,)
                        )
                    )
                choice = selector.select()
                choices[choice.best and choice.best.name, "confident" * int(choice.probabilities.max() >= 0.9)] += 1
            print(f"{name}, as {input_format}: {dict(choices)}", flush=True)


if __name__ == "__main__":
    main()
