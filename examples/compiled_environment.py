"""A custom environment compiled with Numba: reach the far corner, while an irrelevant variable drifts."""

from numba import njit

from fastabs import Abstraction, AbstractionSelector, CompiledEnv, SarsaLambda, rollouts
from fastabs.kernels import uniform


@njit
def reset(state, rng):
    for i in range(3):  # x, y, drift
        state[i] = uniform(rng, 0, 1)


@njit
def step(state, action, rng):
    axis = action // 2
    state[axis] = min(max(state[axis] + (0.1 if action % 2 else -0.1), 0), 1)
    state[2] = min(max(state[2] + uniform(rng, -0.05, 0.05), 0), 1)
    return -1.0, state[0] > 0.85 and state[1] > 0.85


env = CompiledEnv(reset, step, low=[0, 0, 0], high=[1, 1, 1], n_actions=4, max_episode_steps=5000)
library = [Abstraction("x, y", [0, 1], 0, 1), Abstraction("x, drift", [0, 2], 0, 1)]
selector = AbstractionSelector(library)
for trajectory in rollouts(env, episodes=20, seed=0):
    selector.add_trajectory(trajectory.states, trajectory.rewards, terminated=trajectory.terminated)
best = selector.select().best
history = SarsaLambda(best.basis(order=3), 4, abstraction=best, seed=0).learn(env, episodes=500)
print(f"Selected {best.name}; the last 100 episodes took {history.steps[-100:].mean():.0f} steps on average")
