"""CPU time of the episode loops: the Python loop against bare `env.step` calls, and the compiled loop per step.

Run it with `python bench/bench_episode_loop.py`.
"""

from collections.abc import Callable
from importlib.util import find_spec
from time import process_time

import gymnasium as gym

from fastabs import rollouts
from fastabs.envs import ContinuousMountainCar, ContinuousPendulum, MountainCar
from fastabs.rl.core.rollouts import run_policy


def measure_seconds(*functions: Callable[[], object]) -> list[float]:
    """Return the least CPU time of each function, from interleaved repeats."""
    seconds = [float("inf")] * len(functions)
    for _ in range(5):
        for index, function in enumerate(functions):
            start = process_time()
            function()
            seconds[index] = min(seconds[index], process_time() - start)
    return seconds


def compare_python_loop(env_id: str, steps: int = 3000) -> None:
    env = gym.make(env_id)
    episodes = [each.actions.astype(env.action_space.dtype) for each in rollouts(env, steps=steps, seed=0)]

    def run_bare_steps() -> None:
        for seed, actions in enumerate(episodes):
            env.reset(seed=seed)
            for action in actions:
                env.step(action)

    bare, loop = measure_seconds(run_bare_steps, lambda: run_policy(env, None, 0, False, None, steps))
    print(f"{env_id}: {1e6 * bare / steps:.1f} µs per bare step; the loop takes {loop / bare:.2f} times that")


def measure_compiled_loop(env: gym.Env, steps: int = 2_000_000) -> None:
    (seconds,) = measure_seconds(lambda: run_policy(env, None, 0, False, None, steps))
    print(f"{type(env).__name__}: {1e9 * seconds / steps:.0f} ns per step of the random policy")


if __name__ == "__main__":
    for name in ("Pendulum-v1", *(("InvertedDoublePendulum-v5", "HalfCheetah-v5") if find_spec("mujoco") else ())):
        compare_python_loop(name)
    for env_class in (MountainCar, ContinuousMountainCar, ContinuousPendulum):
        measure_compiled_loop(env_class())
