"""Each constant of the agent without settings, lowered and raised by a third, on the tasks that chose it.

    python -m bench.agents.sensitivity [--seeds N] [CONSTANT ...]

Each value runs in a new process with an empty kernel cache, since kernels compile their constants in.
"""

import argparse
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module

TASKS = {
    "dense": ["Playroom option", "Fourier Mountain Car", "Fourier Acrobot", "Fourier CartPole", "Fourier Pendulum"],
    "tiles": ["CartPole", "Mountain Car", "Acrobot", "Pendulum", "LunarLander-v3"],
    "table": ["FrozenLake-v1", "CliffWalking-v1", "Blackjack-v1", "Chain", "DeepSea 20", "MiniGrid Empty-5x5"],
}
# For each constant: its module below `fastabs.rl`, or None for a field of `DEFAULTS`, and the tasks that it affects.
CONSTANTS = {
    f"{group}.{field}": (None, group) for group in TASKS for field in ("horizon", "lam", "step_size", "decay_count")
} | {
    "_FREQUENCY_POWER": ("agents.hyperparameters", "dense"),
    "_LONG_EPISODE_RATIO": ("agents.kernels.policy", "dense"),
    "_LONG_EPISODE_EPSILON": ("agents.kernels.policy", "dense"),
    "_LENGTH_SMOOTHING": ("agents.kernels.policy", "dense"),
    "_INITIAL_EPSILON": ("agents.kernels.policy", "tiles"),
    "_EPSILON_DECAY_STEPS": ("agents.kernels.policy", "tiles"),
    "_MAX_REPEAT_STEPS": ("agents.kernels.policy", "tiles"),
    "_OPTIMISM_STEPS": ("agents.kernels.initial_value", "tiles"),
    "_WINDOW_STEPS": ("agents.kernels.initial_value", "table"),
    "_TABLE_COST_STEPS": ("agents.kernels.initial_value", "table"),
    "_VISITS_PER_EPISODE_STEP": ("agents.kernels.step_size", "table"),
    "_MIN_WIDTH": ("features.hashed_bases", "tiles"),
    "_MAX_WIDTH": ("features.hashed_bases", "tiles"),
    "_OBLIQUE_FRACTION": ("features.hashed_bases", "tiles"),
    "_LINEAR_RANGE": ("features.kernels.hashed", "tiles"),
}


def measure_variant(name, factor, seed_count, cache_directory):
    os.environ["NUMBA_CACHE_DIR"] = cache_directory
    from bench.agents.defaults import DEVELOPMENT, FOURIER, MISSING_PACKAGE_ERRORS, measure_scores
    from fastabs.rl.agents.hyperparameters import DEFAULTS

    module_name, group = CONSTANTS[name]
    if module_name is None:
        field = name.partition(".")[2]
        old = getattr(DEFAULTS[group], field)
        value = 1 - min((1 - old) * factor, 1.0) if field == "lam" else old * factor
        DEFAULTS[group] = DEFAULTS[group]._replace(**{field: value})
    else:
        module = import_module(f"fastabs.rl.{module_name}")
        setattr(module, name, value := getattr(module, name) * factor)
    scores = []
    for task in TASKS[group]:
        try:
            scores.append(f"{task} {measure_scores((DEVELOPMENT | FOURIER)[task], range(seed_count)).mean():.3g}")
        except MISSING_PACKAGE_ERRORS:
            scores.append(f"{task} skipped")
    return f"{name} = {value:.3g}: {'; '.join(scores)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CONSTANTS))
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
        for name in arguments.names:
            for factor in (2 / 3, 1.0, 4 / 3):
                with tempfile.TemporaryDirectory() as directory:
                    print(executor.submit(measure_variant, name, factor, arguments.seeds, directory).result())


if __name__ == "__main__":
    main()
