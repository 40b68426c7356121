"""A short version of the first paper: select one option's abstraction, then learn with and without it."""

from dataclasses import dataclass
from time import perf_counter

import numpy as np

from fastabs import SarsaLambda, Selection
from fastabs._utils.executors import run_jobs
from fastabs._utils.seeds import Seed, draw_run_seeds
from fastabs._utils.validation import Ints
from fastabs.envs import Playroom
from fastabs.experiments.option_learning import make_option_agent, select_abstraction

GOAL = "hand", "ball"


@dataclass(frozen=True, eq=False)
class SingleOptionResult:
    """`steps[curve]` has shape (runs, episodes). `agent` was trained with the selected abstraction."""

    selection: Selection
    steps: dict[str, Ints]
    agent: SarsaLambda
    selection_seconds: float
    learning_seconds: float


def select_and_learn(*, runs: int = 20, episodes: int = 200, seed: Seed = None) -> SingleOptionResult:
    selection_seed, *seeds = draw_run_seeds(seed, 1 + runs)
    start = perf_counter()
    selection = select_abstraction(Playroom(GOAL), None, selection_seed)
    selection_end = perf_counter()
    initializations = {
        "No abstraction": None,
        "Selected abstraction": selection.best,
        "Started from its fit": selection,
    }

    def run_trial(seed: int) -> tuple[list[Ints], SarsaLambda]:
        env = Playroom(GOAL)
        agents = [make_option_agent(env, initialization, seed) for initialization in initializations.values()]
        return [agent.learn(env, episodes).steps for agent in agents], agents[1]

    curves, agents = zip(*run_jobs(run_trial, seeds, "Learning the option"), strict=True)
    steps = dict(zip(initializations, np.swapaxes(curves, 0, 1), strict=True))
    return SingleOptionResult(selection, steps, agents[0], selection_end - start, perf_counter() - selection_end)
