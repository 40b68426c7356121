"""Tree Backup(λ) (Precup, Sutton and Singh, 2000) as an update rule inside the compiled loop."""

import numpy as np
from numba import njit

from fastabs import SarsaLambda
from fastabs.envs import MountainCar


@njit
def tree_backup(step, reward, discount, next_action):
    values, epsilon = step.get_next_values(), step.scalars.epsilon
    best, total, count = -np.inf, 0.0, 0
    for value in values:
        if value > -np.inf:  # The others are masked.
            best, total, count = max(best, value), total + value, count + 1
    delta = reward + discount * ((1 - epsilon) * best + epsilon * total / count) - step.compute_value()
    step.add_to_traces(1.0)
    step.update_weights(delta)
    probability = epsilon / count + (1 - epsilon) * (values[next_action] == best)
    step.decay_traces(discount * step.scalars.lam * probability)


if __name__ == "__main__":
    env = MountainCar()
    agent = SarsaLambda.for_env(env, order=5, alpha=0.003, epsilon=0.05, update_rule=tree_backup, seed=0)
    print(f"The last 100 episodes returned {agent.learn(env, episodes=500).returns[-100:].mean():.0f}")
