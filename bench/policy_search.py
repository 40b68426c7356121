"""Returns and overhead of policy search on Gymnasium's tasks: `python bench/policy_search.py [TASK ...]`.

The overhead is the CPU time of `learn` over that of the same `step` and `reset` calls alone. No default was tuned on
Walker2d or InvertedPendulum, or with the seeds from 100.
"""

import argparse
from time import process_time

import gymnasium as gym
import numpy as np

import fastabs

TASKS = [
    "fastabs.envs:fastabs/ContinuousPendulum-v0",
    "fastabs.envs:fastabs/ContinuousMountainCar-v0",
    *(f"{name}-v5" for name in ("HalfCheetah", "Reacher", "Swimmer", "InvertedDoublePendulum", "Hopper")),
    *(f"{name}-v5" for name in ("InvertedPendulum", "Walker2d")),
]
AGENTS = {"race": fastabs.make_agent, "ars": fastabs.ARS.for_env, "npg": fastabs.NaturalPolicyGradient.for_env}


def measure_overhead(task, make_agent, steps):
    """Return the CPU time of `learn` over that of replaying its episodes with bare `reset` and `step` calls."""
    env, seeds, trajectories = gym.make(task), [], []
    make_agent(env, seed=0).learn(env, steps=2000)  # Loads the kernels.
    reset = env.reset
    env.reset = lambda seed: seeds.append(seed) or reset(seed=seed)
    make_agent(env, seed=0).learn(env, steps=steps, record=trajectories)
    env.reset = reset
    episodes = [list(trajectory.actions.astype(env.action_space.dtype)) for trajectory in trajectories]
    start = process_time()
    make_agent(env, seed=0).learn(env, steps=steps)
    middle = process_time()
    for seed, actions in zip(seeds, episodes, strict=True):
        env.reset(seed=seed)
        for action in actions:
            env.step(action)
    return (middle - start) / (process_time() - middle)


def measure_return(task, make_agent, steps, seed):
    env = gym.make(task)
    agent = make_agent(env, seed=seed)
    agent.learn(env, steps=steps)
    return agent.evaluate(env, max(5, 20_000 // agent.horizon if agent.horizon < 500 else 0), seed=seed).returns.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS)
    parser.add_argument("--agent", choices=AGENTS, default="race")
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 105))
    parser.add_argument("--overhead", action="store_true", help="measure the overhead instead of the returns")
    options = parser.parse_args()
    for task in options.tasks:
        print(f"| {task} |", end=" ", flush=True)
        if options.overhead:
            print(f"{measure_overhead(task, AGENTS[options.agent], options.steps):.2f} |")
            continue
        returns, start = [], process_time()
        for seed in options.seeds:
            returns.append(measure_return(task, AGENTS[options.agent], options.steps, seed))
            print(f"{returns[-1]:.1f}", end=" ", flush=True)
        print(f"| median {np.median(returns):.1f} | {(process_time() - start) / len(returns):.1f} s |", flush=True)


if __name__ == "__main__":
    main()
