"""Discovery test cases: each generates trajectories and the expected variables."""

from functools import partial
from typing import NamedTuple

import numpy as np

from bench.selection import control, nulls
from bench.selection.distractors import add_distractors
from fastabs import rollouts
from fastabs.envs import Playroom


class Case(NamedTuple):
    trajectories: list
    relevant: tuple[int, ...]
    allows_superset: bool = False
    project: np.ndarray | None = None

    def is_correct(self, discovery):
        if self.allows_superset:
            return set(self.relevant) <= set(discovery.variables)
        if self.project is not None:
            return discovery.best is not None and np.array_equal(discovery.best.project, self.project)
        return discovery.variables == self.relevant


def make_control_case(task, distractor_count, family, rng):
    base = control.sample_trajectories(control.collect_random_trajectories(task), task.episodes, rng)
    trajectories, indices, _ = add_distractors(base, distractor_count, rng, family)
    return Case(trajectories, tuple(sorted(indices[list(task.relevant)])))


def make_option_case(optimal, rng):
    goal_index = rng.integers(len(Playroom.goals))
    env, project = Playroom(Playroom.goals[goal_index]), Playroom.abstractions()[goal_index].project
    trajectories = rollouts(env, 12, policy=env.optimal_policy if optimal else None, seed=rng)
    return Case(trajectories, tuple(np.flatnonzero(project.any(axis=0))), project=project)


def make_lunar_lander_case(rng):
    return Case(
        control.sample_trajectories(control.collect_lunar_lander_trajectories(), 30, rng), (4,), allows_superset=True
    )


def make_null_case(counts, family, rng):
    return Case(nulls.make_null_trajectories(rng.choice(list(nulls.NULL_MODELS)), rng.choice(counts), rng, family), ())


def make_control_cases(tasks, distractor_count, family):
    return {
        f"{name}, {distractor_count} {family} distractors": partial(make_control_case, task, distractor_count, family)
        for name, task in tasks.items()
    }


DEVELOPMENT = {
    **make_control_cases(control.DEVELOPMENT, 24, "basic"),
    **make_control_cases(control.DEVELOPMENT, 24, "temporal"),
    **make_control_cases(control.DEVELOPMENT, 24, "distorted"),
    "A Playroom option, optimal policy": partial(make_option_case, True),
    "A Playroom option, random policy": partial(make_option_case, False),
    control.LUNAR_LANDER: make_lunar_lander_case,
    "Null model, 2 to 5 trajectories": partial(make_null_case, (2, 3, 5), "basic"),
    "Null model, 12 to 200 trajectories": partial(make_null_case, (12, 40, 200), "basic"),
}
WIDE = make_control_cases(control.DEVELOPMENT, 200, "basic")
# Held out for the final evaluation. Do not tune on these.
HELD_OUT = make_control_cases(control.DEVELOPMENT | control.HELD_OUT, 24, "held-out") | {
    "Null model, 2 to 200 trajectories, held-out distractors": partial(
        make_null_case, (2, 3, 5, 12, 40, 200), "held-out"
    )
}
