"""Figure 3 of Konidaris and Barto: selection accuracy against the number of trajectories."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fastabs import AbstractionSelector, rollouts
from fastabs._utils.executors import run_jobs
from fastabs._utils.seeds import Seed, draw_run_seeds
from fastabs._utils.validation import Ints, check_integer
from fastabs.envs import Playroom

POLICIES = ("optimal", "random")


@dataclass(frozen=True)
class SelectionCurves:
    """`right[label][policy][k - 1]` counts the `runs` that selected correctly from k trajectories."""

    runs: int
    right: dict[str, dict[str, Ints]]


def selection_curves(
    *,
    orders: Sequence[int] = (1, 2, 3, 5, 7),
    predictive: bool = True,
    trajectories: int = 12,
    runs: int = 100,
    seed: Seed = None,
    workers: int | None = None,
) -> SelectionCurves:
    """Evaluate BIC at each order and, if `predictive`, the default criterion, on the same trajectories.

    Runs cycle through the 15 options. Only terminated trajectories are used. No selection counts as an error.
    """
    settings: dict[str, dict[str, Any]] = {f"BIC, order {n}": {"criterion": "bic", "order": n} for n in orders}
    if predictive:
        settings["predictive"] = {}
    jobs = list(enumerate(draw_run_seeds(seed, check_integer("runs", runs, 1))))
    run_trial = partial(_run_trial, list(settings.values()), check_integer("trajectories", trajectories, 1))
    totals = np.sum(run_jobs(run_trial, jobs, "Selecting", workers=workers), axis=0)
    correct_counts = {
        label: dict(zip(POLICIES, counts, strict=True)) for label, counts in zip(settings, totals, strict=True)
    }
    return SelectionCurves(runs, correct_counts)


def _run_trial(settings: list[dict[str, Any]], trajectories: int, job: tuple[int, int]) -> Ints:
    goal_index, rng = job[0] % len(Playroom.goals), np.random.default_rng(job[1])
    env, library = Playroom(Playroom.goals[goal_index]), Playroom.abstractions()
    correct_counts = np.zeros((len(settings), len(POLICIES), trajectories), np.int64)
    for column, policy in enumerate((env.optimal_policy, None)):
        successful: list[Any] = []
        while len(successful) < trajectories:
            episodes = rollouts(env, trajectories - len(successful), policy=policy, seed=rng)
            successful += [trajectory for trajectory in episodes if trajectory.terminated]
        for row, setting in enumerate(settings):
            selector = AbstractionSelector(library, **setting)
            for k, trajectory in enumerate(successful):
                selector.add_trajectory(trajectory)
                correct_counts[row, column, k] = selector.select().best is library[goal_index]
    return correct_counts
