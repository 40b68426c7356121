"""The full Playroom task, from primitive actions: discover options, then learn a policy over them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fastabs import Abstraction, OptionAgent, OptionDiscovery, SarsaLambda, rollouts
from fastabs._utils.executors import run_jobs
from fastabs._utils.seeds import Seed, draw_run_seeds
from fastabs._utils.validation import Ints, check_integer
from fastabs.envs import Playroom
from fastabs.experiments.option_learning import ABSTRACTION_SETTINGS, ORDER

MAX_EXPLORATION_STEPS = 5_000
SOLVED_STEPS = 150
FINAL_EPISODE_COUNT = 50
# A lower learning rate than the paper's, at which a good initialisation is often lost.
_OPTION_SETTINGS: dict[str, Any] = {"alpha": 0.001, "epsilon": 0.01, "scale_alpha": False}
_TOP_LEVEL_SETTINGS: dict[str, Any] = {"alpha": 0.001, "epsilon": 0.05, "lam": 0.8}


@dataclass(frozen=True, eq=False)
class TaskRun:
    """`steps` has a count per episode. The first `exploration_episodes` were random and truncated."""

    steps: Ints
    exploration_episodes: int
    selected: dict[str, Abstraction]
    agent: OptionAgent | None

    @property
    def correct_count(self) -> int:
        """The number of options whose abstraction is the offset between their effector and object."""
        expected = {abstraction.name: abstraction.project for abstraction in Playroom.abstractions()}
        return sum(np.array_equal(abstraction.project, expected[name]) for name, abstraction in self.selected.items())

    @property
    def final_median(self) -> float:
        return float(np.median(self.steps[-FINAL_EPISODE_COUNT:]))


@dataclass(frozen=True, eq=False)
class FullTaskResult:
    """`hand_coded`, `flat` and `steps` have shape (runs, episodes)."""

    runs: list[TaskRun]
    hand_coded: Ints
    flat: Ints

    @property
    def steps(self) -> Ints:
        return np.array([run.steps for run in self.runs])

    @property
    def solved_count(self) -> int:
        return sum(run.final_median < SOLVED_STEPS for run in self.runs)

    @property
    def curves(self) -> dict[str, Ints]:
        curves = {"Learned options": self.steps, "Flat Sarsa(λ)": self.flat, "Hand-coded": self.hand_coded}
        return {name: steps for name, steps in curves.items() if len(steps)}


def solve_playroom(
    *,
    runs: int = 10,
    episodes: int = 500,
    flat_runs: int = 0,
    discover: bool = False,
    seed: Seed = None,
    workers: int | None = None,
) -> FullTaskResult:
    """Run the option agent and the hand-coded policy `runs` times, and flat Sarsa(λ) `flat_runs` times.

    With `discover`, each option's abstraction is discovered from the raw state, without a library.
    """
    runs, episodes = check_integer("runs", runs, 1), check_integer("episodes", episodes, 1)
    seeds = draw_run_seeds(seed, runs + check_integer("flat_runs", flat_runs))
    # Flat runs are by far the longest, so they start first.
    jobs: list[Any] = [partial(_run_flat_agent, episodes, run_seed) for run_seed in seeds[runs:]]
    jobs += [partial(run_task, episodes, run_seed, discover) for run_seed in seeds[:runs]]
    results = run_jobs(lambda job: job(), jobs, "Solving the Playroom", workers=workers)
    env = Playroom()
    hand_coded_steps = [
        [len(episode) for episode in rollouts(env, episodes, policy=env.optimal_policy, seed=run_seed)]
        for run_seed in seeds[:runs]
    ]
    return FullTaskResult(results[flat_runs:], np.array(hand_coded_steps), np.array(results[:flat_runs]))


def run_task(episodes: int, seed: int, discover: bool = False) -> TaskRun:
    rng, env = np.random.default_rng(seed), Playroom()
    discovery = OptionDiscovery(Playroom.subgoals(), None if discover else Playroom.abstractions())
    exploration_env = Playroom(max_episode_steps=MAX_EXPLORATION_STEPS)
    exploration_steps: list[int] = []
    while len(exploration_steps) < episodes and not discovery.complete:
        (episode,) = rollouts(exploration_env, seed=rng)
        discovery.add_episode(episode)
        exploration_steps.append(len(episode))
    selected = {name: selection.best for name, selection in discovery.choices.items() if selection.best}
    if not discovery.complete:
        return TaskRun(np.array(exploration_steps), episodes, selected, None)

    options = discovery.options(env.n_actions, order=ORDER, lookahead=env.lookahead, seed=rng, **_OPTION_SETTINGS)
    basis, variables = Playroom.task_features()
    agent = OptionAgent(
        basis, [*options, Playroom.interaction()], abstraction=variables, seed=rng, **_TOP_LEVEL_SETTINGS
    )
    history = agent.learn(env, episodes - len(exploration_steps))
    return TaskRun(np.concatenate([exploration_steps, history.steps]), len(exploration_steps), selected, agent)


def render_episode(agent: OptionAgent, *, max_steps: int = 400, seed: Seed = None) -> list[np.ndarray]:
    """Render each state of one episode of `agent`, truncated at `max_steps`."""
    env = Playroom(max_episode_steps=max_steps)
    (episode,) = rollouts(env, policy=agent, seed=seed)
    return [env.picture(state) for state in (*episode.states, episode.final_state)]


def _run_flat_agent(episodes: int, seed: int) -> Ints:
    env, (basis, variables) = Playroom(), Playroom.task_features()
    agent = SarsaLambda(basis, env.n_actions, abstraction=variables, seed=seed, **ABSTRACTION_SETTINGS)
    return agent.learn(env, episodes).steps
