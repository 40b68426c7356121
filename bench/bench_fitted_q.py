"""The return of `FittedQIteration` from 20,000 random steps, beside an online agent after 100,000 steps.

The method was developed on the tasks up to CliffWalking, with seeds below 20. Pinball and LunarLander are held out.
"""

import argparse
import time

import gymnasium as gym
import numpy as np

from fastabs import FittedQIteration, SarsaLambda, envs, rollouts
from fastabs.rl.agents.fitted_q import iteration

TASKS = {
    "CartPole": envs.CartPole,
    "MountainCar": envs.MountainCar,
    "Acrobot": envs.Acrobot,
    "Pendulum": envs.Pendulum,
    "PuddleWorld": envs.PuddleWorld,
    "FrozenLake": lambda: gym.make("FrozenLake-v1"),
    "Taxi": lambda: gym.make("Taxi-v4"),
    "CliffWalking": lambda: gym.make("CliffWalking-v1", max_episode_steps=200),
    "Pinball": envs.Pinball,
    "LunarLander": lambda: gym.make("LunarLander-v3"),
}
MEAN_HOLD_STEPS = 10


def make_holding_policy(action_count, rng):
    """Return a policy that repeats a random action for a geometric number of steps."""
    action = 0

    def select_action(state):
        nonlocal action
        if rng.random() < 1 / MEAN_HOLD_STEPS:
            action = int(rng.integers(action_count))
        return action

    return select_action


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", choices=list(TASKS), default=list(TASKS)[:-1])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(20, 25))
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--episodes", type=int, default=100, help="the number of evaluation episodes")
    parser.add_argument("--ridges", type=float, nargs="+", default=[None], help="fixed penalties to compare")
    parser.add_argument("--value-ridge", type=float, default=iteration.VALUE_RIDGE)
    arguments = parser.parse_args()
    iteration.VALUE_RIDGE = arguments.value_ridge
    for name in arguments.tasks:
        env = TASKS[name]()
        online = SarsaLambda.for_env(env, seed=0)
        online.learn(env, steps=100_000)
        print(f"{name}: online {online.evaluate(env, arguments.episodes, seed=0).returns.mean():.4g}")
        for behaviour in ("uniform", "held"):
            for ridge in arguments.ridges:
                returns, ridges, seconds = [], [], []
                for seed in arguments.seeds:
                    policy = make_holding_policy(env.action_space.n, np.random.default_rng(seed))
                    data = rollouts(
                        env, steps=arguments.steps, policy=policy if behaviour == "held" else None, seed=seed
                    )
                    start = time.process_time()
                    agent = FittedQIteration.for_env(env, seed=seed, ridge=ridge).fit(data)
                    seconds.append(time.process_time() - start)
                    returns.append(agent.evaluate(env, arguments.episodes, seed=0).returns.mean())
                    ridges.append(f"{agent.basis.type_name}, {agent.ridge:.3g}")
                runs = ", ".join(f"{value:.4g} ({r})" for value, r in zip(returns, ridges, strict=True))
                print(
                    f"  {behaviour}: median {np.median(returns):.4g} in {np.median(seconds):.1f} s; {runs}", flush=True
                )


if __name__ == "__main__":
    main()
